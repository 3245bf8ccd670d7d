//! The launchers whose worker runs on this machine's own kernel and makes its own namespaces.

mod inspect;
pub mod native;
pub mod systemd;

use std::{io, os::fd::OwnedFd, path::Path, time::Duration};

use nix::fcntl::{FcntlArg, fcntl};
use openchia_protocol::{
    evidence::Executor,
    limits::SomeLimits,
    wire::{Link, Side},
};
use tokio::{io::AsyncReadExt, net::unix::pipe};

use super::{LastWords, Order, Sandbox, Started, worker::Worker};
use crate::{
    Result,
    config::Config,
    home::{Home, random_id},
};

/// A worker that is starting before it is known what it will run. Dropped, it exits.
pub enum HeadStart {
    Native(Box<native::Spawned>),
    /// A failure is kept, since a manager that does not answer would take as long again.
    Systemd(Result<Box<systemd::Ordered>>),
}

impl HeadStart {
    pub fn run_id(&self) -> Option<String> {
        if let Self::Systemd(Ok(ordered)) = self { Some(ordered.name.clone()) } else { None }
    }
}

pub fn native_head_start(home: &Home, named_worker: Option<&Path>) -> Option<HeadStart> {
    native::spawn(home, named_worker).ok().map(Box::new).map(HeadStart::Native)
}

pub async fn head_start(home: &Home, config: &Config, executor: Executor) -> Option<HeadStart> {
    match executor {
        Executor::Native => native_head_start(home, config.host.worker.as_deref()),
        Executor::Systemd => {
            let limits = SomeLimits::default().settle(&config.host.limits);
            Some(HeadStart::Systemd(
                systemd::Ordered::place(home, config, &random_id(), limits, limits.time.0).await.map(Box::new),
            ))
        }
        _ => None,
    }
}

/// The worker's stdin, stdout and stderr.
struct WorkerEnds(OwnedFd, OwnedFd, OwnedFd);

/// The worker's stderr. It closes when the last process of the sandbox is gone.
struct Stderr(pipe::Receiver);

fn pipes() -> io::Result<(Link, Stderr, WorkerEnds)> {
    let ((its_input, to_worker), (from_worker, its_output), (errors, its_errors)) =
        (io::pipe()?, io::pipe()?, io::pipe()?);
    // Fewer wake-ups for large bodies. A user who is over the kernel's quota keeps the default.
    let _ = fcntl(&to_worker, FcntlArg::F_SETPIPE_SZ(256 << 10));
    let link = Link::new(
        Side::Host,
        pipe::Receiver::from_owned_fd(from_worker.into())?,
        pipe::Sender::from_owned_fd(to_worker.into())?,
    );
    let ends = WorkerEnds(its_input.into(), its_output.into(), its_errors.into());
    Ok((link, Stderr(pipe::Receiver::from_owned_fd(errors.into())?), ends))
}

impl Stderr {
    /// `None` if something still holds the pipe after `patience`.
    async fn until_closed(&mut self, patience: Duration) -> Option<String> {
        let (mut start, mut words) = ((&mut self.0).take(LastWords::MAX_BYTES as u64), LastWords::default());
        tokio::time::timeout(patience, start.read_to_end(&mut words.0)).await.ok()?.ok()?;
        Some(words.to_string())
    }
}

fn started(order: &Order<'_>, worker: &Worker, link: Link, sandbox: Box<dyn Sandbox>) -> Result<Started> {
    let runtime = order.host_runtime.expect("it is resolved before a host launcher is tried");
    Ok(Started {
        link,
        sandbox,
        worker: worker.digest,
        runtime: runtime.record(order.home)?,
        env: vec![("PATH".into(), runtime.path.clone())],
        host_paths: runtime.trees.iter().map(Into::into).collect(),
        is_remote: false,
    })
}
