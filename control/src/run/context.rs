//! What the broker sees of the host: the journal, and the approval and config of this moment.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::{FutureExt, future::BoxFuture};
use openchia_broker::{Host, Progress, Sink, model::budget::Account, settings::Settings};
use openchia_protocol::{
    evidence::{Blob, Event},
    manifest::Authority,
};

use super::day;
use crate::{
    config::Config,
    home::Home,
    lock,
    package::{Admitted, Stamp, approval},
    store::journal::Journal,
};

pub struct Context {
    pub journal: Arc<Journal>,
    home: Home,
    sandbox: &'static str,
    authority: Authority,
    approval_file: Option<PathBuf>,
    config: Mutex<(Option<Stamp>, Arc<Settings>)>,
    is_withdrawn: AtomicBool,
    progress: Box<dyn Fn(Progress) + Send + Sync>,
}

impl Context {
    pub fn new(
        home: &Home,
        config: &Config,
        admitted: &Admitted,
        journal: Arc<Journal>,
        sandbox: &'static str,
        progress: Box<dyn Fn(Progress) + Send + Sync>,
    ) -> Self {
        Self {
            journal,
            home: home.clone(),
            sandbox,
            authority: admitted.authority.clone(),
            approval_file: admitted.approval.as_ref().map(|approval| approval::file(home, approval.package)),
            config: Mutex::new((config.stamp, config.broker.clone())),
            is_withdrawn: false.into(),
            progress,
        }
    }

    pub fn withdraw(&self) {
        self.is_withdrawn.store(true, Ordering::Relaxed);
    }
}

impl Host for Context {
    fn settings(&self) -> Result<Arc<Settings>, String> {
        if self.is_withdrawn.load(Ordering::Relaxed) {
            return Err("the run is ending".into());
        }
        if self.approval_file.as_ref().is_some_and(|file| !file.exists()) {
            return Err("the package's approval has been revoked".into());
        }
        // The program reads this message, so it quotes nothing of the config.
        let broken = |_| "config.yaml has changed and has an error: `openchia doctor` shows it".to_owned();
        let mut current = lock(&self.config);
        if Stamp::of_path(&self.home.config_file).map_err(broken)? != current.0 {
            let config = Config::load(&self.home).map_err(broken)?;
            self.journal
                .record(None, Event::Reconfigured(config.record(&self.authority)))
                .map_err(|error| error.to_string())?;
            *current = (config.stamp, config.broker);
        }
        Ok(current.1.clone())
    }

    fn record(&self, event: Event) -> io::Result<()> {
        // Once a record is lost, nothing more may leave.
        self.journal.record(Some(self.sandbox), event).inspect_err(|_| self.withdraw())
    }

    fn sync(&self) -> BoxFuture<'_, io::Result<()>> {
        self.journal.sync().boxed()
    }

    fn keep(&self, content: &[u8]) -> io::Result<Blob> {
        self.journal.blobs.keep(content)
    }

    fn sink(&self) -> Box<dyn Sink> {
        Box::new(self.journal.blobs.sink())
    }

    fn with_day(&self, change: &mut dyn FnMut(&mut Account)) -> io::Result<()> {
        day::update(&self.home, &self.journal.run.id, change)
    }

    fn progress(&self, progress: Progress) {
        (self.progress)(progress);
    }
}
