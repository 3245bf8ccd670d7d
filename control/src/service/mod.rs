//! What other programs may ask of openchia. MCP and HTTP both offer exactly these operations, and none approves.

mod jobs;
mod operations;
mod reading;
mod roots;
mod starting;

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use jobs::Jobs;
pub use jobs::{Counts, DURATION_BUCKETS};
use openchia_protocol::keywords;
pub use operations::{OPERATIONS, Operation};
use roots::Roots;
use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    Error, Fault, Result,
    config::Config,
    home::Home,
    launch::{Supply, choice::Site},
    store::logs::Kept,
};

/// The most that one request may hold.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;

pub struct Service {
    pub home: Home,
    site: Site,
    roots: Roots,
    supply: Supply,
    jobs: Jobs,
    /// For builds and the like, which have no queue.
    turns: tokio::sync::Semaphore,
    /// By run, the latest first.
    recent: Mutex<VecDeque<(String, Arc<Kept>)>>,
}

keywords!(ProblemKind, "a kind of problem" {
    Malformed = "malformed",
    TooLarge = "too_large",
    Unauthorized = "unauthorized",
    Forbidden = "forbidden",
    NeedsApproval = "needs_approval",
    NotFound = "not_found",
    WrongMethod = "wrong_method",
    /// It was understood, and cannot be done as things are.
    Refused = "refused",
    Busy = "busy",
    Internal = "internal",
});

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Problem {
    pub kind: ProblemKind,
    pub message: String,
    pub next_step: Option<String>,
}

impl Problem {
    const MAX_CHARS: usize = 4000;

    pub fn new(kind: ProblemKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string().chars().take(Self::MAX_CHARS).collect(), next_step: None }
    }

    fn of(kind: ProblemKind, error: Error) -> Self {
        Self { next_step: error.next_step, ..Self::new(kind, error.cause) }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::of(if error.fault == Fault::Approval { ProblemKind::NeedsApproval } else { ProblemKind::Refused }, error)
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        Error::from(error).into()
    }
}

impl Service {
    /// `room` is how many runs go at once, and how many more may wait.
    pub fn new(home: &Home, site: Site, roots: &[PathBuf], supply: Supply, room: (usize, usize)) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            home: home.clone(),
            site,
            roots: Roots::new(roots)?,
            supply,
            jobs: Jobs::new(room),
            recent: Mutex::default(),
            turns: tokio::sync::Semaphore::new(room.0.max(4)),
        }))
    }

    /// As it is now, and for a caller that is not a person.
    fn config(&self) -> Result<Config> {
        let mut config = Config::load(&self.home)?;
        config.host.forbids_fetching = !config.host.allows_agent_fetches;
        Ok(config)
    }

    pub fn counts(&self) -> Counts {
        self.jobs.counts()
    }

    /// Takes no more runs, and drops those that wait. Completes when the rest have ended.
    pub async fn drain(&self) {
        self.jobs.drain().await;
    }

    /// Cancels every run, and completes when each is sealed and nothing is left.
    pub async fn close(&self) {
        self.jobs.cancel_all();
        self.jobs.drain().await;
        self.supply.close().await;
    }
}
