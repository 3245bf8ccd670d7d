//! Makes the worker PID 1 of new namespaces, and takes it off the network.
//!
//! The process that was started stays outside as the keeper. It maps the user, waits, and on
//! SIGTERM kills the sandbox, so that its own exit means that nothing is left.

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs,
    io::{self, PipeReader, Read, Write},
};

use nix::{
    errno::Errno,
    ifaddrs::getifaddrs,
    net::if_::InterfaceFlags,
    sched::{CloneFlags, unshare},
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
    },
    unistd::{Pid, getegid, geteuid, setgroups, sethostname, setsid},
};

use openchia_protocol::wire::{Exceeded, OUT_OF_MEMORY};

use crate::{
    cgroup::Cgroup,
    helper::Helper,
    step::{Refusal, Step},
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
    /// The worker makes the namespaces, and builds its own view.
    Own(Mapping, Helper),
    /// An engine did both.
    Engine,
    /// A cluster did both, and the worker has left the pod's network for one of its own.
    Pod,
}

impl Isolation {
    pub fn has_own_user_namespace(&self) -> bool {
        !matches!(self, Self::Engine)
    }
}

pub fn refused(cause: impl Into<io::Error>) -> Refusal {
    Refusal::Namespaces(cause.into().to_string())
}

/// Ubuntu's AppArmor lets the namespaces be made, and withholds the capabilities in them, which shows here.
fn name_host() -> Result<(), Refusal> {
    sethostname(HOSTNAME).map_err(refused)
}

/// It mounts nothing, since the usual AppArmor profile of a container forbids that.
pub fn leave_network() -> Result<Isolation, Refusal> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS)
        .map_err(refused)?;
    write_maps("self", (uid, uid), (gid, gid)).map_err(refused)?;
    name_host()?;
    sys::loopback_up().map(|_| Isolation::Pod).map_err(refused)
}

/// The network interfaces that are up.
pub fn interfaces() -> nix::Result<BTreeSet<String>> {
    Ok(getifaddrs()?.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP)).map(|it| it.interface_name).collect())
}

/// Returns only in the new PID 1, or with the reason that there is none.
pub fn enter(cgroup: &Cgroup) -> Result<Isolation, Refusal> {
    let namespaces = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWCGROUP;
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
    name_host()?;
    setsid().step("leave the host's session")?;
    Ok(Isolation::Own(Mapping(mapped), Helper::start()?))
}

fn map_user(init: Pid) -> io::Result<()> {
    let (uid, gid) = if geteuid().is_root() { (NOBODY, NOBODY) } else { (geteuid().as_raw(), getegid().as_raw()) };
    write_maps(init, (INSIDE_ID, uid), (INSIDE_ID, gid))
}

/// Each pair is an id inside, and what it is outside.
fn write_maps(process: impl Display, user: (u32, u32), group: (u32, u32)) -> io::Result<()> {
    fs::write(format!("/proc/{process}/setgroups"), "deny")?;
    fs::write(format!("/proc/{process}/gid_map"), format!("{} {} 1", group.0, group.1))?;
    fs::write(format!("/proc/{process}/uid_map"), format!("{} {} 1", user.0, user.1))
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
pub fn become_mapped_user(Mapping(mut keeper): Mapping) -> Result<(), Refusal> {
    let mut errno = [0];
    keeper.read_exact(&mut errno).step("hear from the keeper")?;
    if errno != [0] {
        return Err(refused(Errno::from_raw(errno[0].into())));
    }
    sys::become_user(INSIDE_ID).step("become the sandbox's user")?;
    // A change of user clears this, so it comes after.
    prctl::set_pdeathsig(Signal::SIGKILL).step("follow the keeper")
}
