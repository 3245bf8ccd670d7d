//! What the worker is told to run.

use openchia_protocol::{
    dependencies::Ecosystem,
    layout,
    manifest::{FILE_NAME, Workdir},
    wire::{Plan, Snapshot},
};

use super::Request;
use crate::{
    home::Home,
    package::{Admitted, snapshot},
};

/// For clients that will not start without a key. The broker drops it.
const PLACEHOLDER: &str = "openchia-placeholder";

/// The launcher adds its runtime's paths and variables.
pub fn plan(home: &Home, request: &Request, is_watched: bool) -> Plan {
    let Request { admitted: Admitted { package, limits, .. }, command, inputs, layers, .. } = request;
    // The manifest's, since a replay has no authority and must still look the same from inside.
    let rules = &package.manifest.egress_allowlist;
    let snapshot = |digest, at: String, single_file| Snapshot {
        digest,
        at,
        single_file,
        is_layer: false,
        source: snapshot::folder(home, digest).into(),
    };
    let mut snapshots: Vec<_> = inputs
        .iter()
        .map(|input| snapshot(input.snapshot, format!("{}/{}", layout::INPUTS, input.name), input.file.is_some()))
        .collect();
    // A bare `exec` has nothing to show, and an engine is spared a volume for each command.
    if package.manifest.workdir != Workdir::Files || package.tree.0.len() > 1 {
        snapshots.push(snapshot(package.id, layout::PACKAGE.into(), false));
    }

    snapshots.extend(
        layers.iter().map(|layer| Snapshot {
            is_layer: true,
            ..snapshot(layer.snapshot, layer.ecosystem.place().into(), false)
        }),
    );
    let mut search_paths = Vec::new();
    for ecosystem in layers.iter().map(|layer| layer.ecosystem) {
        search_paths.push(("PATH".into(), format!("{}/{}", ecosystem.place(), ecosystem.programs())));
        search_paths.extend((ecosystem == Ecosystem::Python).then(|| ("PYTHONPATH".into(), ecosystem.place().into())));
    }

    let mut env = vec![
        ("OPENCHIA_API", layout::API_ORIGIN.to_owned()),
        ("OPENAI_BASE_URL", format!("{}/v1", layout::API_ORIGIN)),
        ("ANTHROPIC_BASE_URL", layout::API_ORIGIN.into()),
        ("OPENAI_API_KEY", PLACEHOLDER.into()),
        ("ANTHROPIC_API_KEY", PLACEHOLDER.into()),
        // Or a copied package's bytecode would come back among the outputs.
        ("PYTHONDONTWRITEBYTECODE", "1".into()),
    ];
    env.extend(is_watched.then(|| ("PYTHONUNBUFFERED", "1".into())));
    env.extend(rules.iter().filter_map(|rule| Some((&**rule.placeholder_env.as_ref()?, PLACEHOLDER.into()))));
    env.extend(package.manifest.env.iter().map(|(name, value)| (&**name, value.clone())));

    let mut tls_ports: Vec<_> = rules.iter().map(|rule| rule.port.get()).chain([443]).collect();
    tls_ports.sort_unstable();
    tls_ports.dedup();
    let copy_package_except = match package.manifest.workdir {
        Workdir::Package => None,
        Workdir::Copy => Some(Vec::new()),
        Workdir::Files => Some([FILE_NAME].into_iter().chain(package.declarations()).map(Into::into).collect()),
    };
    Plan {
        command: command.clone(),
        search_paths,
        env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        workdir: if copy_package_except.is_some() { layout::WORKSPACE } else { layout::PACKAGE }.into(),
        copy_package_except,
        snapshots,
        tls_ports,
        memory_bytes: limits.memory.0,
        scratch_bytes: limits.scratch.0,
        cpus: limits.cpus.get(),
        processes: limits.processes.get(),
        time: limits.time.0,
        ..Plan::default()
    }
}
