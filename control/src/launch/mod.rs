//! Launchers start, inspect and stop a worker. Everything else about a run is written once, elsewhere.

pub mod choice;
mod container;
mod facts;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod kernel;
mod pool;
pub mod worker;

use std::{
    ffi::OsString,
    sync::{Arc, Mutex},
    time::Duration,
};

pub use container::{WORKER_FILE as WORKER_IN_CONTAINER, default_image, image_digest, remove_unused_volumes};
pub use facts::Inspection;
use futures_util::future::BoxFuture;
use openchia_protocol::{
    Digest,
    evidence::{Executor, Runtime},
    limits::Limits,
    wire::{Confinement, Exceeded, Link, Snapshot},
};
use serde::{Deserialize, Serialize};

use crate::{Result, config::Config, home::Home, package::ImageLock, runtime::HostRuntime, store::live::Marker};

/// What a launcher is asked for.
pub struct Order<'a> {
    pub home: &'a Home,
    pub config: &'a Config,
    pub marker: &'a Marker,
    /// Unique to this sandbox.
    pub name: &'a str,
    pub limits: Limits,
    /// The time limit, with any pauses.
    pub lifetime: Duration,
    pub snapshots: &'a [Snapshot],
    pub image: Option<&'a ImageLock>,
    pub default_image: &'a str,
    pub supply: &'a Supply,
    /// Resolved whenever a launcher that uses the host's own files may be tried.
    pub host_runtime: Option<&'a HostRuntime>,
}

/// Whom a container or a pod belongs to, and where it is noted before it is made.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub home: &'a Home,
    pub marker: &'a Marker,
    pub name: &'a str,
}

impl<'a> Order<'a> {
    pub fn owner(&self) -> Owner<'a> {
        Owner { home: self.home, marker: self.marker, name: self.name }
    }
}

/// Workers that were started before they were needed.
#[derive(Clone, Default)]
pub struct Supply {
    /// One whose start overlaps admission.
    head_start: Arc<Mutex<Option<kernel::HeadStart>>>,
    pool: Option<pool::Pool>,
}

impl Supply {
    /// Empty if a container is the first to be tried. A failure shows when it is tried in earnest.
    pub fn with_head_start(home: &Home, config: &Config, choice: choice::Choice) -> Self {
        let first = choice.candidates(home, config, false).map(|candidates| candidates.to_try[0]);
        Self {
            head_start: Arc::new(first.ok().and_then(|executor| kernel::head_start(home, config, executor)).into()),
            pool: None,
        }
    }

    /// The id that the run must have for its worker, which is named already, to serve.
    pub fn run_id(&self) -> Option<String> {
        crate::lock(&self.head_start).as_ref()?.run_id()
    }

    /// For a process with many runs, which keeps `warm` sandboxes of each kind waiting.
    pub fn for_many_runs(home: &Home, warm: usize) -> Result<Self> {
        Ok(Self { pool: Some(pool::Pool::new(home, warm)?), ..Self::default() })
    }

    pub fn is_for_many_runs(&self) -> bool {
        self.pool.is_some()
    }

    /// A waiting sandbox of the kind that `key` stands for, or else a new one for this order.
    async fn start(&self, order: &Order<'_>, key: Digest, is_common: bool, recipe: pool::Recipe) -> Result<Started> {
        if let Some(pool) = &self.pool
            && let Some(started) = pool.take(key, is_common, recipe.clone()).await
        {
            return Ok(started);
        }
        recipe(order.owner()).await
    }

    pub async fn close(&self) {
        if let Some(pool) = &self.pool {
            pool.close().await;
        }
    }

    pub fn take_head_start(&self) -> Option<kernel::HeadStart> {
        crate::lock(&self.head_start).take()
    }
}

/// A worker that has been started, and will say `hello`.
pub struct Started {
    pub link: Link,
    pub sandbox: Box<dyn Sandbox>,
    pub worker: Digest,
    pub runtime: Runtime,
    /// The runtime's own variables, such as `PATH`.
    pub env: Vec<(String, OsString)>,
    pub host_paths: Vec<OsString>,
    /// The pipe can die without closing.
    pub is_remote: bool,
}

pub trait Sandbox: Send {
    /// Reads the facts from the kernel or the engine, and refuses if a protection is missing.
    fn inspect<'a>(&'a mut self, reported: &'a Confinement) -> BoxFuture<'a, Result<Inspection>>;

    /// Whether one that was started ahead is still there.
    fn is_waiting(&mut self) -> BoxFuture<'_, bool> {
        Box::pin(async { true })
    }

    /// Why the pipe closed early. Asked before [`Sandbox::remove`] takes the answer away.
    fn cause_of_death(&mut self) -> BoxFuture<'_, Death>;

    /// Completes when nothing of the sandbox is left.
    fn remove(self: Box<Self>) -> BoxFuture<'static, Result<()>>;
}

pub enum Death {
    Ceiling(Exceeded),
    Other(String),
}

/// Something that outlives a killed host. A process or a unit does not: it ends with the pipe.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leftover {
    Container { engine: String, name: String },
}

impl Leftover {
    pub async fn remove(&self) -> Result<()> {
        match self {
            Self::Container { engine, name } => container::remove_leftover(engine, name).await,
        }
    }
}

pub async fn start(executor: Executor, order: &Order<'_>) -> Result<Started> {
    match executor {
        Executor::Native => kernel::native::start(order),
        Executor::Systemd => kernel::systemd::start(order).await,
        Executor::Container => container::start(order).await,
    }
}

/// Why a launcher cannot work here, if that is known without starting anything.
pub fn obstacle(executor: Executor) -> Option<crate::Error> {
    match executor {
        Executor::Native => kernel::native::obstacle(),
        Executor::Systemd => kernel::systemd::obstacle(),
        Executor::Container => None,
    }
}
