//! Makes the worker PID 1 of seven new namespaces.
//!
//! The process that was started stays outside as the keeper. It maps the user, waits, and on
//! SIGTERM kills the sandbox, so that its own exit means that nothing is left.

use std::{
    fs,
    io::{self, PipeReader, Read, Write},
};

use nix::{
    errno::Errno,
    sched::CloneFlags,
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
    },
    unistd::{Gid, Pid, Uid, getegid, geteuid, setgroups, sethostname, setresgid, setresuid, setsid},
};

use openchia_protocol::wire::{Exceeded, OUT_OF_MEMORY};

use crate::{
    cgroup::Cgroup,
    step::{Refused, Step},
    sys,
};

/// The program's user and group inside.
pub const INSIDE_ID: u32 = 1000;
/// Whom root's sandboxes run as. Root itself would own the host's files and pass `RLIMIT_NPROC`.
const NOBODY: u32 = 65534;
pub const HOSTNAME: &str = "sandbox";

/// Brings the keeper's word that the user is mapped. Nothing waits for it until it has to.
pub struct Mapping(PipeReader);

pub enum Isolation {
    /// The worker made the namespaces, and builds its own view.
    Own(Mapping),
    /// An engine did both.
    Engine,
}

/// Returns only in the new PID 1, or with the reason that there is none.
pub fn enter(cgroup: &Cgroup) -> Result<Isolation, Refused> {
    let namespaces = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWCGROUP;
    let refused = |errno: Errno| Refused::Namespaces(io::Error::from(errno).to_string());
    if geteuid().is_root() {
        setgroups(&[]).step("drop root's groups")?;
    }
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGCHLD]);
    signals.thread_block().step("block signals")?;
    let (mapped, mut announce) = io::pipe().step("make a pipe")?;

    if let Some(init) = sys::fork(namespaces).map_err(refused)? {
        let errno = map_user(init).err().map_or(0, |error| error.raw_os_error().unwrap_or(Errno::EIO as i32));
        let _ = announce.write_all(&[errno as u8]);
        keep(init, &signals, cgroup);
    }
    // Ubuntu's AppArmor lets the namespaces be made, and withholds the capabilities in them.
    sethostname(HOSTNAME).and_then(|()| sys::loopback_up()).map_err(refused)?;
    setsid().step("leave the host's session")?;
    Ok(Isolation::Own(Mapping(mapped)))
}

fn map_user(init: Pid) -> io::Result<()> {
    let (uid, gid) = if geteuid().is_root() { (NOBODY, NOBODY) } else { (geteuid().as_raw(), getegid().as_raw()) };
    fs::write(format!("/proc/{init}/setgroups"), "deny")?;
    fs::write(format!("/proc/{init}/gid_map"), format!("{INSIDE_ID} {gid} 1"))?;
    fs::write(format!("/proc/{init}/uid_map"), format!("{INSIDE_ID} {uid} 1"))
}

fn keep(init: Pid, signals: &SigSet, cgroup: &Cgroup) -> ! {
    loop {
        if signals.wait() != Ok(Signal::SIGCHLD) {
            let _ = kill(init, Signal::SIGKILL);
        }
        if let Ok(Some((_, status))) = sys::reap(false) {
            // Files in scratch belong to no process, so the kernel may have picked the worker to kill.
            let is_out_of_memory = status != 0 && cgroup.exceeded() == Some(Exceeded::Memory);
            sys::exit_now(if is_out_of_memory { OUT_OF_MEMORY } else { i32::from(status != 0) });
        }
    }
}

/// Under root this gives up the right to read the store, so the view's sources are opened first.
pub fn become_mapped_user(Mapping(mut keeper): Mapping) -> Result<(), Refused> {
    let mut errno = [0];
    keeper.read_exact(&mut errno).step("hear from the keeper")?;
    if errno != [0] {
        return Err(Refused::Namespaces(io::Error::from_raw_os_error(errno[0].into()).to_string()));
    }
    let (uid, gid) = (Uid::from_raw(INSIDE_ID), Gid::from_raw(INSIDE_ID));
    setresgid(gid, gid, gid).and_then(|()| setresuid(uid, uid, uid)).step("become the sandbox's user")?;
    // A change of user clears this, so it comes after.
    prctl::set_pdeathsig(Signal::SIGKILL).step("follow the keeper")
}
