//! A second thread, which makes the network namespace and writes the root's files while the first one mounts.

use std::{
    os::fd::OwnedFd,
    sync::mpsc,
    thread::{self, JoinHandle},
};

use nix::{
    sched::{CloneFlags, setns, unshare},
    sys::signal::kill,
    unistd::{Pid, gettid},
};

use crate::{
    furnish,
    isolate::{INSIDE_ID, refused},
    step::{Refusal, Step},
    sys,
};

pub struct Helper {
    thread: JoinHandle<Result<(OwnedFd, Pid), Refusal>>,
    root_is_new: mpsc::Sender<()>,
}

impl Helper {
    pub fn start() -> Result<Self, Refusal> {
        let (root_is_new, new_root) = mpsc::channel();
        let help = move || {
            let network = unshare(CloneFlags::CLONE_NEWNET).and_then(|()| sys::network_of(sys::loopback_up()?));
            let network = network.map_err(refused)?;
            new_root.recv().step("wait for the root")?;
            sys::become_user(INSIDE_ID).step("become the sandbox's user")?;
            furnish::login().and_then(|()| furnish::python_module()).step("write the root's files")?;
            Ok((network, gettid()))
        };
        thread::Builder::new().spawn(help).map(|thread| Self { thread, root_is_new }).step("start a thread")
    }

    /// Only once the host's root is out of sight.
    pub fn furnish(&self) {
        // If it has failed already, `finish` says why.
        let _ = self.root_is_new.send(());
    }

    /// Leaves the worker in the new network, and with one thread.
    pub fn finish(self) -> Result<(), Refusal> {
        let (network, thread) = self.thread.join().expect("a panic aborts")?;
        // A joined thread counts against the ceiling of processes until the kernel has let go of it.
        while kill(thread, None).is_ok() {
            thread::yield_now();
        }
        setns(network, CloneFlags::CLONE_NEWNET).map_err(refused)
    }
}
