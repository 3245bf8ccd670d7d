//! Decides and performs each request of a sandbox: rules, budgets, credentials and model routes.
//!
//! It knows nothing of launchers or of the store. It reaches the journal through [`Host`].
#![forbid(unsafe_code)]

mod address;
mod client;
mod credentials;
mod denial;
mod egress;
mod exchange;
mod headers;
mod host;
mod local;
pub mod model;
mod readiness;
pub mod recorded;
mod redact;
pub mod settings;

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex, MutexGuard},
};

pub use client::causes;
pub use credentials::{Credentials, Unavailable};
pub use host::{Host, Progress, Sink};
pub use local::is_origin;
use openchia_protocol::{
    evidence::{Carried, Spend},
    manifest::Authority,
    text::Name,
    units::Usd,
    wire::{Incoming, Outgoing, RequestHead},
};
pub use readiness::{Unready, check_authority};
use tokio::sync::Semaphore;

use crate::{client::Clients, exchange::Exchange, model::budget::Books};

/// What a run may put in the journal without any rule's budget paying for it.
pub const MAX_DENIALS: u64 = 10_000;
pub const MAX_LOCAL_CALLS: u64 = 100_000;

/// Why the run cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Fatal {
    #[error("the evidence cannot be written: {0}")]
    Journal(#[from] io::Error),
    #[error("more than {MAX_DENIALS} requests were denied")]
    Denials,
}

/// A budget in dollars, for one run or for all the runs of a batch.
#[derive(Clone)]
pub struct Purse(Arc<Books>);

impl Purse {
    pub fn new(budget: Option<Usd>) -> Self {
        Self(Arc::new(Books::new(budget)))
    }

    pub fn budget(&self) -> Option<Usd> {
        self.0.budget
    }

    /// Takes out what earlier runs have spent.
    pub fn charge(&self, spend: &Spend) {
        self.0.charge(spend.usd.unwrap_or_default());
    }
}

/// What the sandboxes of one run share.
pub struct Run {
    pub credentials: Credentials,
    clients: Clients,
    id: String,
    books: Arc<Books>,
    /// By account, and then by rule.
    requests_made: Mutex<BTreeMap<String, BTreeMap<Name, u64>>>,
    /// Bytes of model requests that are held in memory.
    buffers: Semaphore,
    /// Bytes of any requests that were read to be compared with a record.
    compared: Semaphore,
    cooling: model::Cooling,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    exchanges: u64,
    denials: u64,
    local_calls: u64,
}

impl Run {
    pub fn new(purse: &Purse, id: &str) -> Self {
        Self {
            credentials: Credentials::default(),
            clients: Clients::default(),
            id: id.into(),
            books: purse.0.clone(),
            requests_made: Mutex::default(),
            buffers: Semaphore::new(4 * model::MAX_REQUEST_BYTES),
            compared: Semaphore::new(recorded::HELD_BYTES as usize),
            cooling: model::Cooling::default(),
            counts: Mutex::default(),
        }
    }

    /// All starts of one Episode draw on the same rules and slots.
    fn account(&self, episode: Option<&Name>) -> String {
        format!("{}/{}", self.id, episode.map_or("", |id| id))
    }

    /// Starts each rule and slot from what earlier runs have used.
    pub fn carry(&self, carried: &Carried) {
        for (episode, used) in carried.episodes.iter().map(|(id, used)| (Some(id), used)).chain([(None, carried)]) {
            lock(&self.requests_made).insert(self.account(episode), used.requests.clone());
            used.spend.iter().for_each(|(slot, spend)| self.books.carry(&self.account(episode), slot, spend));
        }
    }
}

/// Serves one sandbox.
pub struct Broker {
    run: Arc<Run>,
    host: Arc<dyn Host>,
    account: String,
    authority: Authority,
    inputs: Vec<Name>,
    recording: Option<Arc<dyn recorded::Recording>>,
}

impl Broker {
    pub fn new(
        run: Arc<Run>,
        host: Arc<dyn Host>,
        episode: Option<&Name>,
        authority: Authority,
        inputs: Vec<Name>,
    ) -> Self {
        Self { account: run.account(episode), run, host, authority, inputs, recording: None }
    }

    /// Answers from a record where it can.
    pub fn follow(&mut self, recording: Arc<dyn recorded::Recording>) {
        self.recording = Some(recording);
    }

    fn requests_made(&self, rule: &Name) -> u64 {
        lock(&self.run.requests_made).get(&self.account).and_then(|made| made.get(rule)).copied().unwrap_or(0)
    }

    /// Loads the trusted roots, so that the first request need not wait for them.
    pub async fn warm_up(&self) {
        if let Ok(settings) = self.host.settings() {
            let _ = self.run.clients.get(&settings, &self.run.credentials).await;
        }
    }

    pub async fn serve(&self, head: RequestHead, mut body: Incoming, reply: Outgoing) -> Result<(), Fatal> {
        let mut exchange = Exchange::new(self, head, reply);
        // What was read for a record that has no answer stays in memory until it has been served live.
        let mut room = None;
        if let Some(recording) = &self.recording
            && let Some(result) = recorded::answer(&mut exchange, &**recording, &mut body, &mut room).await
        {
            return exchange.close(result).await;
        }
        if let Some(operation) = model::Operation::requested(self, &exchange.head) {
            model::serve(exchange, operation, body).await
        } else if local::is_for_us(self, &exchange.head) {
            local::serve(exchange, body).await
        } else {
            egress::serve(exchange, body).await
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
