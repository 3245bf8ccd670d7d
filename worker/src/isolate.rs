//! Makes the worker PID 1 of seven new namespaces.
//!
//! The process that was started stays outside as the keeper. It maps the user, waits, and on
//! SIGTERM kills the sandbox, so that its own exit means that nothing is left.

use std::{
    fs,
    io::{self, Read, Write},
};

use nix::{
    sched::CloneFlags,
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
    },
    unistd::{Gid, Pid, Uid, getegid, geteuid, setgroups, sethostname, setresgid, setresuid, setsid},
};

use crate::{
    step::{Refused, Step},
    sys,
};

/// The program's user and group inside.
pub const INSIDE_ID: u32 = 1000;
/// Whom root's sandboxes run as. Root itself would own the host's files and pass `RLIMIT_NPROC`.
const NOBODY: u32 = 65534;
pub const HOSTNAME: &str = "sandbox";

#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    /// The worker made the namespaces, and builds its own view.
    Own,
    /// An engine did both.
    Engine,
}

/// Returns only in the new PID 1, or with the reason that there is none.
pub fn enter() -> Result<Isolation, Refused> {
    let namespaces = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWCGROUP;
    let refused = |cause: io::Error| Refused::Namespaces(cause.to_string());
    if geteuid().is_root() {
        setgroups(&[]).step("drop root's groups")?;
    }
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGCHLD]);
    signals.thread_block().step("block signals")?;
    let (mut mapped, mut announce) = io::pipe().step("make a pipe")?;

    if let Some(init) = sys::fork(namespaces).map_err(|errno| refused(errno.into()))? {
        map_user(init).and_then(|()| announce.write_all(&[1])).map_err(refused)?;
        keep(init, &signals);
    }
    drop(announce);
    if mapped.read_exact(&mut [0]).is_err() {
        sys::exit_now(1);
    }
    // Ubuntu's AppArmor lets the namespaces be made, and withholds the capabilities in them.
    sethostname(HOSTNAME).and_then(|()| sys::loopback_up()).map_err(|errno| refused(errno.into()))?;
    setsid().step("leave the host's session")?;
    Ok(Isolation::Own)
}

fn map_user(init: Pid) -> io::Result<()> {
    let (uid, gid) = if geteuid().is_root() { (NOBODY, NOBODY) } else { (geteuid().as_raw(), getegid().as_raw()) };
    fs::write(format!("/proc/{init}/setgroups"), "deny")?;
    fs::write(format!("/proc/{init}/gid_map"), format!("{INSIDE_ID} {gid} 1"))?;
    fs::write(format!("/proc/{init}/uid_map"), format!("{INSIDE_ID} {uid} 1"))
}

fn keep(init: Pid, signals: &SigSet) -> ! {
    loop {
        if signals.wait() != Ok(Signal::SIGCHLD) {
            let _ = kill(init, Signal::SIGKILL);
        }
        if let Ok(Some((_, status))) = sys::reap(false) {
            sys::exit_now(i32::from(status != 0));
        }
    }
}

/// Under root this gives up the right to read the store, so the view's sources are opened first.
pub fn become_mapped_user() -> Result<(), Refused> {
    let (uid, gid) = (Uid::from_raw(INSIDE_ID), Gid::from_raw(INSIDE_ID));
    setresgid(gid, gid, gid).and_then(|()| setresuid(uid, uid, uid)).step("become the sandbox's user")?;
    // A change of user clears this, so it comes after.
    prctl::set_pdeathsig(Signal::SIGKILL).step("follow the keeper")
}
