//! What is found out before anything is recorded, so that what is missing starts no run.

use std::sync::Arc;

use openchia_protocol::{
    episode::Access,
    manifest::{Manifest, Workdir},
};

use super::Request;
use crate::{Error, Result, config::Config, home::Home, launch::choice::Candidates, runtime::HostRuntime};

pub struct Venue {
    pub candidates: Candidates,
    /// For each part, if a launcher that uses the host's own files may be tried.
    pub runtimes: Vec<HostRuntime>,
    pub broker: Arc<openchia_broker::Run>,
}

impl Venue {
    pub async fn check(home: &Home, config: &Config, request: &Request) -> Result<Self> {
        let Request { admitted, layers, .. } = request;
        let package = &admitted.package;
        check_options(&package.manifest, request)?;
        let mut candidates = request.site.executor.candidates(home, config, package.image.is_some())?;
        let uses_host = !candidates.to_try[0].takes_an_image();
        // Layers and pins are for one runtime, so `auto` must not go on from the host's to an image.
        if uses_host && (admitted.is_pinned || !layers.is_empty()) {
            candidates.to_try.retain(|executor| !executor.takes_an_image());
        }
        let others = package.manifest.commands().skip(1).map(|words| words[0].as_ref());
        let programs = [request.command[0].as_os_str()].into_iter().chain(others).filter(|_| uses_host);
        let runtimes = programs
            .map(|program| HostRuntime::resolve(home, config, package, layers, program))
            .collect::<Result<_>>()?;

        let broker = Arc::new(openchia_broker::Run::new(&request.purse, &request.id));
        let authority = admitted.authority(package.manifest.authority());
        for name in config.broker.credentials_for(&authority) {
            let unavailable =
                |error| Error::input(error).next(format_args!("it is set up in {}", home.config_file.display()));
            broker.credentials.check(&config.broker, name).await.map_err(unavailable)?;
        }
        if !authority.is_empty() {
            config.broker.egress.extra_roots().map_err(Error::input)?;
        }
        if let Some(carried) = request.again.as_ref().and_then(|again| again.predecessor.carried()) {
            broker.carry(carried);
        }
        Ok(Self { candidates, runtimes, broker })
    }
}

fn check_options(manifest: &Manifest, request: &Request) -> Result<()> {
    let is_bare_command = request.admitted.package.is_bare_command();
    let wants_workspace = manifest.episodes.iter().any(|episode| episode.workspace != Access::None);
    let (cause, next) = match request.workspace.is_some() {
        true if manifest.workdir != Workdir::Package && !is_bare_command => {
            ("this package's own copy is in /workspace", "remove `workdir` from openchia.yaml, or --workspace")
        }
        true if !manifest.episodes.is_empty() && !wants_workspace => {
            ("no Episode asks for the workspace", "give one `workspace: write`")
        }
        false if wants_workspace => ("this package works on a git repository", "name one with --workspace DIR"),
        _ if request.step.is_some() && manifest.episodes.is_empty() => {
            ("only Episodes have rounds to pause after", "leave out --step")
        }
        _ => return Ok(()),
    };
    Err(Error::input(cause).next(next))
}
