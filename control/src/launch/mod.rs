//! Launchers start, inspect and stop a worker. Everything else about a run is written once, elsewhere.

pub mod choice;
mod container;
mod facts;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod kernel;
mod kubernetes;
mod leftover;
mod packing;
mod pool;
mod reference;
mod supply;
pub mod worker;

use std::{ffi::OsString, fmt, time::Duration};

pub use container::{default_image, remove_unused_volumes};
pub use facts::Inspection;
use futures_util::future::BoxFuture;
pub use kubernetes::{SECCOMP_PROFILE, missing_permissions, role};
pub use leftover::{Leftover, leftover_name, remove_all};
use openchia_protocol::{
    Digest,
    evidence::{Executor, Runtime},
    limits::Limits,
    wire::{Confinement, Exceeded, Link, Snapshot},
};
pub use supply::Supply;

use crate::{
    Error, Fault, Result,
    config::Config,
    home::Home,
    package::ImageLock,
    runtime::{HostRuntime, SYSTEM_PATH},
    store::live::{Marker, Note},
    terminal::note_rarely,
};

/// What systemd and a cluster allow past the time limit, for files to go in and out. The host and the worker keep the time.
const TRANSFER_ALLOWANCE: Duration = Duration::from_secs(3600);

/// What a launcher is asked for.
pub struct Order<'a> {
    pub home: &'a Home,
    pub config: &'a Config,
    pub marker: &'a Marker,
    /// Unique to this sandbox.
    pub name: &'a str,
    pub limits: Limits,
    /// The time limit, with any pauses.
    pub time: Duration,
    pub demand: Demand,
    pub snapshots: &'a [Snapshot],
    pub image: Option<&'a ImageLock>,
    pub default_image: &'a str,
    pub supply: &'a Supply,
    /// Resolved whenever a launcher that uses the host's own files may be tried.
    pub host_runtime: Option<&'a HostRuntime>,
}

/// How a sandbox will use its place, for a launcher that has only so many.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// Its limit of memory is a bound far above its usual need.
    pub is_elastic: bool,
    /// It holds its place while it waits for its children.
    pub is_parent: bool,
}

/// Whom a container or a pod belongs to, and where it is noted before it is made.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub home: &'a Home,
    pub marker: &'a Marker,
    pub name: &'a str,
    /// `None` for one that is started ahead, which nobody waits for.
    supply: Option<&'a Supply>,
}

impl<'a> Order<'a> {
    pub fn owner(&self) -> Owner<'a> {
        Owner { home: self.home, marker: self.marker, name: self.name, supply: Some(self.supply) }
    }

    fn image_reference(&self) -> &'a str {
        self.image.map_or(self.default_image, |lock| &lock.reference)
    }
}

impl Owner<'_> {
    /// Shows why its sandbox has not started, or with `None` that the wait is over.
    fn wait(&self, reason: Option<&str>) -> Result<()> {
        reason.inspect(|reason| note_rarely(format!("waiting: {reason}")));
        self.marker.note(&Note::Waiting(reason.map(Into::into)))
    }

    /// Sandboxes that are started ahead give way to those that a run waits for.
    fn make_room(&self, reason: &str) -> Result<()> {
        self.supply.map(Supply::make_room).ok_or_else(|| Error::machine(reason))
    }
}

/// An image's `NAME=VALUE` entries, as a program gets them.
fn image_variables<'a>(entries: impl Iterator<Item = &'a str>) -> Vec<(String, OsString)> {
    let own = entries.filter_map(|entry| entry.split_once('=')).filter(|(name, _)| *name != "HOME");
    [("PATH", SYSTEM_PATH)].into_iter().chain(own).map(|(name, value)| (name.into(), value.into())).collect()
}

/// The start of what a worker wrote to its stderr.
#[derive(Default)]
struct LastWords(Vec<u8>);

impl LastWords {
    const MAX_BYTES: usize = 1024;

    fn add(&mut self, more: &[u8]) {
        self.0.extend(more.iter().take(Self::MAX_BYTES - self.0.len()));
    }
}

impl fmt::Display for LastWords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(&self.0).trim().fmt(f)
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
    /// Sends the snapshots, to a sandbox that was made without them.
    fn deliver<'a>(&'a mut self, _: &'a [Snapshot]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// What to do when the worker may not make namespaces.
    fn namespace_fix(&self) -> String {
        "`openchia doctor` says how to allow them".into()
    }

    /// Does the part of the inspection that need not wait for `ready`, while the worker prepares.
    fn look_ahead(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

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
    /// It was taken away, or the way to it was, so another may do better.
    Lost(String),
    Other(String),
}

impl Death {
    pub fn before_ready(self) -> Error {
        match self {
            Self::Lost(cause) => Error::new(Fault::Lost, cause),
            Self::Other(cause) => Error::machine(format_args!("the worker ended before it was ready: {cause}")),
            Self::Ceiling(_) => Error::input("the worker itself does not fit the limits").next("raise `limits.memory`"),
        }
    }
}

pub async fn start(executor: Executor, order: &Order<'_>) -> Result<Started> {
    match executor {
        Executor::Native => kernel::native::start(order).await,
        Executor::Systemd => kernel::systemd::start(order).await,
        Executor::Container => container::start(order).await,
        Executor::Kubernetes => kubernetes::start(order).await,
    }
}

/// Why a launcher cannot work here, if that is known without starting anything.
pub fn obstacle(executor: Executor) -> Option<Error> {
    match executor {
        Executor::Native => kernel::native::obstacle(),
        Executor::Systemd => kernel::systemd::obstacle(),
        Executor::Container | Executor::Kubernetes => None,
    }
}
