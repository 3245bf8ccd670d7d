//! What a run is asked to do, and who is attending it.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    sync::Arc,
};

use openchia_broker::{Progress, Purse};
use openchia_protocol::{
    dependencies::Layer,
    evidence::{Input, Summary},
    units::Span,
};
use tokio::sync::watch;

use super::again::Again;
use crate::{
    Result,
    config::Config,
    dependencies::{self, Workshop},
    home::{Home, random_id},
    launch::choice::Site,
    package::Admitted,
    runtime::pin,
    workspace,
};

pub struct Request {
    /// The run's id, which is known before it starts.
    pub id: String,
    pub admitted: Admitted,
    /// The whole command line.
    pub command: Vec<OsString>,
    pub inputs: Vec<Input>,
    pub workspace: Option<workspace::Origin>,
    pub layers: Vec<Layer>,
    pub site: Site,
    pub purse: Purse,
    /// Pause after each of the root's units, for this long in all.
    pub step: Option<Span>,
    /// Its limit of memory is far above its usual need, so a cluster sets less aside.
    pub is_elastic: bool,
    /// For a replay or a resume.
    pub again: Option<Again>,
}

impl Request {
    pub(crate) fn new(admitted: Admitted, site: Site) -> Self {
        Self {
            id: random_id(),
            command: admitted.package.manifest.command.iter().map(Into::into).collect(),
            admitted,
            inputs: Vec::new(),
            workspace: None,
            layers: Vec::new(),
            site,
            purse: Purse::new(None),
            step: None,
            is_elastic: false,
            again: None,
        }
    }

    /// Installs the package's dependencies if need be, and checks a pinned runtime.
    pub async fn prepare(home: &Home, config: &Config, admitted: Admitted, site: Site) -> Result<Self> {
        let package = &admitted.package;
        if admitted.is_pinned {
            pin::check(home, config, &site, package, &admitted.approvals).await?;
        }
        let layers = dependencies::provide(&Workshop::for_package(home, config, &site, package), package, None).await?;
        Ok(Self { layers, ..Self::new(admitted, site) })
    }
}

/// Is shown the run as it stands, several times a second.
pub type Observer = Box<dyn FnMut(&Summary) + Send>;

/// Whoever is attending the run.
pub struct Console {
    pub stdin: Option<Box<dyn Read + Send>>,
    pub stdout: Box<dyn Write + Send>,
    pub stderr: Box<dyn Write + Send>,
    /// A person is watching stdout, so output should not wait in buffers.
    pub is_watched: bool,
    pub progress: Arc<dyn Fn(Progress) + Send + Sync>,
    pub observer: Option<Observer>,
    /// Called once other commands can find the run.
    pub started: Option<Box<dyn FnOnce() + Send>>,
    /// How many times they have asked to stop. The second time does not wait.
    pub stops: watch::Receiver<u32>,
}

impl Console {
    pub fn unattended() -> Self {
        Self {
            stdin: None,
            stdout: Box::new(io::sink()),
            stderr: Box::new(io::sink()),
            is_watched: false,
            progress: Arc::new(drop),
            observer: None,
            started: None,
            stops: watch::channel(0).1,
        }
    }
}
