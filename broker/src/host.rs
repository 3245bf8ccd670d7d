//! What the broker needs from whoever runs it.

use std::{io, sync::Arc};

use futures_util::future::BoxFuture;
use openchia_protocol::evidence::{Blob, Event};
use serde::Deserialize;

use crate::{model::budget::Account, settings::Settings};

pub trait Host: Send + Sync {
    /// The operator's settings at this moment, or why the sandbox has lost its authority.
    fn settings(&self) -> Result<Arc<Settings>, String>;

    /// Appends to the journal. After it returns, the record outlives this process.
    fn record(&self, event: Event) -> io::Result<()>;

    /// Completes when all that has been recorded is on disk.
    fn sync(&self) -> BoxFuture<'_, io::Result<()>>;

    fn keep(&self, content: &[u8]) -> io::Result<Blob>;

    /// For content that arrives in pieces.
    fn sink(&self) -> Box<dyn Sink>;

    /// Reads and changes what all runs have spent today, as one step.
    fn with_day(&self, change: &mut dyn FnMut(&mut Account)) -> io::Result<()>;

    fn progress(&self, progress: Progress);
}

pub trait Sink: Send {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()>;

    fn finish(self: Box<Self>) -> io::Result<Blob>;
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Progress {
    pub message: String,
    pub done: Option<f64>,
    pub total: Option<f64>,
}
