//! What the worker is told to run.

use openchia_protocol::{
    Digest,
    dependencies::Ecosystem,
    episode::Access,
    layout,
    limits::Limits,
    manifest::{FILE_NAME, Workdir},
    wire::{Afterwards, Plan, Snapshot, WorkingCopy},
};

use super::stage::{Role, Stage};
use crate::package::snapshot;

/// For clients that will not start without a key. The broker drops it.
const PLACEHOLDER: &str = "openchia-placeholder";

/// The launcher adds its runtime's paths and variables.
pub fn plan(
    stage: &Stage,
    role: &Role,
    limits: &Limits,
    workspace: Option<(Digest, Access)>,
    is_watched: bool,
) -> Plan {
    let (package, layers) = (&stage.request.admitted.package, &stage.request.layers);
    // The manifest's, since a replay has no authority and must still look the same from inside.
    let part = package.manifest.part(role.part);
    let rules = &part.authority.rules;
    let snapshot = |digest, at: &str| Snapshot {
        digest,
        at: at.into(),
        single_file: false,
        is_layer: false,
        source: snapshot::folder(&stage.home, digest).into(),
    };
    let inputs = role.inputs.iter().map(|input| Snapshot {
        single_file: input.file.is_some(),
        ..snapshot(input.snapshot, &format!("{}/{}", layout::INPUTS, input.name))
    });
    let mut snapshots: Vec<_> = inputs.collect();
    // It has nothing to show, and an engine is spared a volume for each command.
    if !package.is_bare_command() {
        snapshots.push(snapshot(package.id, layout::PACKAGE));
    }
    snapshots.extend(workspace.map(|(digest, _)| snapshot(digest, layout::WORKSPACE_BASE)));
    snapshots.extend(
        layers.iter().map(|layer| Snapshot { is_layer: true, ..snapshot(layer.snapshot, layer.ecosystem.place()) }),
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
    let own = package.manifest.env.iter().chain(part.episode.into_iter().flat_map(|episode| &episode.env));
    env.extend(own.map(|(name, value)| (&**name, value.clone())));

    let mut tls_ports: Vec<_> = rules.iter().map(|rule| rule.port.get()).chain([443]).collect();
    tls_ports.sort_unstable();
    tls_ports.dedup();
    let of_package =
        |except| WorkingCopy { of: layout::PACKAGE.into(), except, is_writable: true, afterwards: Afterwards::Outputs };
    let copy = match (workspace, package.manifest.workdir) {
        (Some((_, access)), _) => Some(WorkingCopy {
            of: layout::WORKSPACE_BASE.into(),
            except: Vec::new(),
            is_writable: access != Access::Read,
            afterwards: if access == Access::Write { Afterwards::Changes } else { Afterwards::Nothing },
        }),
        (None, Workdir::Package) => None,
        (None, Workdir::Copy) => Some(of_package(Vec::new())),
        (None, Workdir::Files) => {
            Some(of_package([FILE_NAME].into_iter().chain(package.declarations()).map(Into::into).collect()))
        }
    };
    // The host keeps the time that is not a pause, and the worker only the outer bound.
    let pauses = stage.request.step.filter(|_| role.context.is_first()).map(|span| span.0).unwrap_or_default();
    Plan {
        command: role.command.clone(),
        env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        search_paths,
        workdir: if package.manifest.workdir == Workdir::Package { layout::PACKAGE } else { layout::WORKSPACE }.into(),
        copy,
        snapshots,
        tls_ports,
        memory_bytes: limits.memory.0,
        scratch_bytes: limits.scratch.0,
        cpus: limits.cpus.get(),
        processes: limits.processes.get(),
        time: limits.time.0 + pauses,
        ..Plan::default()
    }
}
