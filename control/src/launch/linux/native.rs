//! The worker as a plain child process, so that a bare machine needs no set-up.

use std::{path::Path, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use openchia_protocol::{
    limits::Limits,
    wire::{Confinement, Link},
};
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use super::{Stderr, WorkerEnds, inspect};
use crate::{
    Error, Result,
    home::Home,
    launch::{Death, Inspection, Order, Sandbox, Started, worker::Worker},
};

struct Native {
    keeper: Child,
    stderr: Stderr,
    limits: Limits,
}

pub fn obstacle() -> Option<Error> {
    None
}

/// A worker that is making its namespaces, which takes no knowledge of the package. Dropped, it exits.
pub struct Spawned {
    worker: Worker,
    link: Link,
    keeper: Child,
    stderr: Stderr,
}

pub fn spawn(home: &Home, named_worker: Option<&Path>) -> Result<Spawned> {
    let worker = Worker::for_this_machine(home, named_worker)?;
    let (link, stderr, WorkerEnds(input, output, errors)) = super::pipes()?;
    let mut command = Command::new(&worker.file);
    // In a group of its own, Ctrl-C reaches only the host, which then ends the run in order.
    command.arg("native").env_clear().process_group(0).stdin(input).stdout(output).stderr(errors);
    let keeper = command.spawn().map_err(|error| {
        Error::machine(format_args!("cannot start {}: {error}", worker.file.display()))
            .next("put OPENCHIA_HOME where programs may run")
    })?;
    Ok(Spawned { worker, link, keeper, stderr })
}

pub async fn start(order: &Order<'_>) -> Result<Started> {
    let Spawned { worker, link, keeper, stderr } = match order.supply.take_head_start() {
        Some(super::HeadStart::Native(spawned)) => *spawned,
        _ => spawn(order.home, order.config.host.worker.as_deref())?,
    };
    super::started(order, &worker, link, Box::new(Native { keeper, stderr, limits: order.limits }))
}

impl Sandbox for Native {
    fn look_ahead(&mut self) -> BoxFuture<'_, ()> {
        async { inspect::note_own_namespaces() }.boxed()
    }

    fn inspect<'a>(&'a mut self, _: &'a Confinement) -> BoxFuture<'a, Result<Inspection>> {
        async {
            let keeper = self.keeper.id().ok_or_else(|| Error::machine("the worker is gone"))?;
            inspect::sandbox(keeper, &self.limits, Inspection::default())
        }
        .boxed()
    }

    fn cause_of_death(&mut self) -> BoxFuture<'_, Death> {
        async {
            let words = self.stderr.until_closed(Duration::from_secs(1)).await.filter(|words| !words.is_empty());
            Death::Other(words.unwrap_or_else(|| "it was killed".into()))
        }
        .boxed()
    }

    fn remove(mut self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        // The keeper kills PID 1 and exits only when the namespace is empty.
        let _ = self.keeper.id().map(|keeper| kill(Pid::from_raw(keeper as i32), Signal::SIGTERM));
        async move {
            if timeout(Duration::from_secs(10), self.keeper.wait()).await.is_err() {
                self.keeper.kill().await?;
            }
            Ok(())
        }
        .boxed()
    }
}
