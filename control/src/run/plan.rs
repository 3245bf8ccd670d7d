//! What the worker is told to run.

use std::ffi::OsString;

use openchia_protocol::{
    evidence::Input,
    layout,
    manifest::{FILE_NAME, Workdir},
    wire::{Plan, Snapshot},
};

use crate::{
    home::Home,
    package::{Admitted, snapshot},
};

/// For clients that will not start without a key. The broker drops it.
const PLACEHOLDER: &str = "openchia-placeholder";

/// The launcher adds its runtime's paths and variables.
pub fn plan(home: &Home, admitted: &Admitted, command: &[OsString], inputs: &[Input], is_watched: bool) -> Plan {
    let Admitted { package, limits, .. } = admitted;
    // The manifest's, since a replay has no authority and must still look the same from inside.
    let rules = &package.manifest.egress_allowlist;
    let snapshot = |digest, at: String, single_file| Snapshot {
        digest,
        at,
        single_file,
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
        Workdir::Files => Some(vec![FILE_NAME.into()]),
    };
    Plan {
        command: command.into(),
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
