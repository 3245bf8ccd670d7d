//! What the broker sees of the host: the journal, and the approval and config of this moment.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use openchia_broker::{Host, Progress, Sink, model::budget::Account, settings::Settings};
use openchia_protocol::{
    Digest,
    evidence::{Blob, Event},
    manifest::Authority,
};

use super::day;
use crate::{
    approval::{self, Standing},
    config::Config,
    home::Home,
    lock,
    package::{Admitted, Stamp},
    store::journal::Journal,
};

pub struct Context {
    pub journal: Arc<Journal>,
    home: Home,
    sandbox: &'static str,
    authority: Authority,
    /// The package whose approvals the authority rests on.
    approved: Option<Digest>,
    current: Mutex<Current>,
    is_withdrawn: AtomicBool,
    progress: Box<dyn Fn(Progress) + Send + Sync>,
}

/// What was last read, and found to allow the run.
struct Current {
    config: Config,
    approvals: Option<Stamp>,
    until: Option<Timestamp>,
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
            approved: admitted.approvals.first().map(|approval| approval.package),
            current: Mutex::new(Current { config: config.clone(), approvals: None, until: None }),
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
        // The program reads this message, so it quotes nothing of the config.
        let broken = |_| "config.yaml has changed and has an error: `openchia doctor` shows it".to_owned();
        let mut current = lock(&self.current);
        if !current.config.is_current(&self.home).map_err(broken)? {
            let config = Config::load(&self.home).map_err(broken)?;
            self.journal
                .record(None, Event::Reconfigured(config.record(&self.authority)))
                .map_err(|error| error.to_string())?;
            *current = Current { config, approvals: None, until: None };
        }
        if let Some(package) = self.approved {
            let revoked = || "the package's approval has been revoked, has expired or no longer counts".to_owned();
            let stamp = Stamp::of_path(&approval::file(&self.home, package)).ok().flatten().ok_or_else(revoked)?;
            if current.approvals != Some(stamp) || current.until.is_some_and(|until| until <= Timestamp::now()) {
                let standing = Standing::of(&self.home, &current.config, package)
                    .ok()
                    .filter(Standing::is_met)
                    .ok_or_else(revoked)?;
                (current.approvals, current.until) =
                    (Some(stamp), standing.valid.iter().filter_map(|it| it.expires).min());
            }
        }
        Ok(current.config.broker.clone())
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
        day::update(&self.home, lock(&self.current).config.host.day_is_shared, &self.journal.run.id, change)
    }

    fn progress(&self, progress: Progress) {
        (self.progress)(progress);
    }
}
