//! What one sandbox's broker sees of the host.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use futures_util::{FutureExt, future::BoxFuture};
use openchia_broker::{Host, Progress, Sink, model::budget::Account, settings::Settings};
use openchia_protocol::evidence::{Blob, Event, MAIN_SANDBOX};

use super::{day, stage::Stage};

pub struct Context {
    pub stage: Arc<Stage>,
    pub sandbox: String,
    /// Why it has lost its authority.
    withdrawn: OnceLock<&'static str>,
}

impl Context {
    pub fn new(stage: &Arc<Stage>, sandbox: String) -> Arc<Self> {
        Arc::new(Self { stage: stage.clone(), sandbox, withdrawn: OnceLock::new() })
    }

    pub fn is_first(&self) -> bool {
        self.sandbox == MAIN_SANDBOX
    }

    pub fn withdraw(&self, why: &'static str) {
        let _ = self.withdrawn.set(why);
    }
}

impl Host for Context {
    fn settings(&self) -> Result<Arc<Settings>, String> {
        // Once a record is lost, nothing more may leave.
        let lost = self.stage.journal.failure().map(|_| &"the evidence cannot be written");
        match self.withdrawn.get().or(lost) {
            Some(why) => Err((*why).into()),
            None => self.stage.permit.settings(&self.stage.home, &self.stage.journal),
        }
    }

    fn record(&self, event: Event) -> io::Result<()> {
        self.stage.journal.record(Some(&self.sandbox), event)
    }

    fn sync(&self) -> BoxFuture<'_, io::Result<()>> {
        self.stage.journal.sync().boxed()
    }

    fn keep(&self, content: &[u8]) -> io::Result<Blob> {
        self.stage.journal.blobs.keep(content)
    }

    fn sink(&self) -> Box<dyn Sink> {
        Box::new(self.stage.journal.blobs.sink())
    }

    fn with_day(&self, change: &mut dyn FnMut(&mut Account)) -> io::Result<()> {
        day::update(&self.stage.home, self.stage.config.host.day_is_shared, &self.stage.request.id, change)
    }

    fn progress(&self, progress: Progress) {
        (self.stage.progress)(progress);
    }
}
