//! The launchers whose worker runs on this machine's own kernel and makes its own namespaces.

mod inspect;
pub mod native;
pub mod systemd;

use std::{io, os::fd::OwnedFd, time::Duration};

use nix::fcntl::{FcntlArg, fcntl};
use openchia_protocol::{
    evidence::Executor,
    limits::SomeLimits,
    wire::{Link, Side},
};
use tokio::{io::AsyncReadExt, net::unix::pipe};

use super::{Order, Sandbox, Started, worker::Worker};
use crate::{
    Result,
    config::Config,
    home::{Home, random_id},
};

/// A worker that is starting before it is known what it will run. Dropped, it exits.
pub enum HeadStart {
    Native(native::Spawned),
    Systemd(systemd::Ordered),
}

impl HeadStart {
    pub fn run_id(&self) -> Option<String> {
        if let Self::Systemd(ordered) = self { Some(ordered.name.clone()) } else { None }
    }
}

pub fn head_start(home: &Home, config: &Config, executor: Executor) -> Option<HeadStart> {
    match executor {
        Executor::Native => native::spawn(home, config).ok().map(HeadStart::Native),
        Executor::Systemd => {
            let limits = SomeLimits::default().settle(&config.host.limits);
            systemd::Ordered::place(home, config, &random_id(), limits, limits.time.0).ok().map(HeadStart::Systemd)
        }
        _ => None,
    }
}

/// The worker's stdin, stdout and stderr.
struct WorkerEnds(OwnedFd, OwnedFd, OwnedFd);

/// The worker's stderr. It closes when the last process of the sandbox is gone.
struct LastWords(pipe::Receiver);

fn pipes() -> io::Result<(Link, LastWords, WorkerEnds)> {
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
    Ok((link, LastWords(pipe::Receiver::from_owned_fd(errors.into())?), ends))
}

impl LastWords {
    /// `None` if something still holds the pipe after `patience`.
    async fn until_closed(&mut self, patience: Duration) -> Option<String> {
        let mut words = Vec::new();
        tokio::time::timeout(patience, (&mut self.0).take(1024).read_to_end(&mut words)).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(&words).trim().into())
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
