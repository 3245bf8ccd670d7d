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

pub use credentials::{Credentials, Unavailable};
pub use host::{Host, Progress, Sink};
use openchia_protocol::{
    evidence::Carried,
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

/// What the sandboxes of one run share.
pub struct Run {
    pub credentials: Credentials,
    clients: Clients,
    books: Books,
    /// Bytes of model requests that are held in memory.
    buffers: Semaphore,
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
    pub fn new(budget: Option<Usd>) -> Self {
        Self {
            credentials: Credentials::default(),
            clients: Clients::default(),
            books: Books::new(budget),
            buffers: Semaphore::new(4 * model::MAX_REQUEST_BYTES),
            cooling: model::Cooling::default(),
            counts: Mutex::default(),
        }
    }
}

/// Serves one sandbox.
pub struct Broker {
    run: Arc<Run>,
    host: Arc<dyn Host>,
    sandbox: String,
    authority: Authority,
    inputs: Vec<Name>,
    requests_made: Mutex<BTreeMap<Name, u64>>,
    recording: Option<Arc<dyn recorded::Recording>>,
}

impl Broker {
    pub fn new(run: Arc<Run>, host: Arc<dyn Host>, sandbox: &str, authority: Authority, inputs: Vec<Name>) -> Self {
        Self { run, host, sandbox: sandbox.into(), authority, inputs, requests_made: Mutex::default(), recording: None }
    }

    /// Answers from a record where it can, and starts from what earlier runs have used.
    pub fn follow(&mut self, recording: Arc<dyn recorded::Recording>, carried: Carried) {
        self.recording = Some(recording);
        self.requests_made = carried.requests.into();
        carried.spend.iter().for_each(|(slot, spend)| self.run.books.carry(&self.sandbox, slot, spend));
    }

    /// Loads the trusted roots, so that the first request need not wait for them.
    pub async fn warm_up(&self) {
        if let Ok(settings) = self.host.settings() {
            let _ = self.run.clients.get(&settings, &self.run.credentials).await;
        }
    }

    pub async fn serve(&self, head: RequestHead, mut body: Incoming, reply: Outgoing) -> Result<(), Fatal> {
        let mut exchange = Exchange::new(self, head, reply);
        if let Some(recording) = &self.recording
            && let Some(result) = recorded::answer(&mut exchange, &**recording, &mut body).await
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
