//! Reads from the kernel what is true of the process that is about to become the program.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use openchia_protocol::{
    evidence::Source::Inspected,
    layout,
    limits::{Ceiling, Limits},
    policy,
};

use crate::{Error, Result, config::FLOOR, launch::Inspection};

/// One read is enough for most. `take` keeps it from asking for their size, which is zero.
pub fn read(pid: u32, name: &str) -> Result<String> {
    let mut bytes = Vec::with_capacity(8 << 10);
    let read =
        fs::File::open(format!("/proc/{pid}/{name}")).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    read.map_err(|error| Error::machine(format_args!("cannot inspect the sandbox's {name}: {error}")))?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn namespace(process: impl std::fmt::Display, kind: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{process}/ns/{kind}")).ok()
}

static OUR_NAMESPACES: LazyLock<BTreeMap<&str, Option<PathBuf>>> =
    LazyLock::new(|| policy::words(FLOOR, "namespace").map(|kind| (kind, namespace("self", kind))).collect());

pub fn note_own_namespaces() {
    LazyLock::force(&OUR_NAMESPACES);
}

pub fn has_own_namespace(pid: u32, kind: &str) -> bool {
    namespace(pid, kind).is_some_and(|theirs| Some(theirs) != OUR_NAMESPACES[kind])
}

/// The mount points that are writable.
pub fn writable_mounts(mountinfo: &str) -> impl Iterator<Item = &str> {
    mountinfo.lines().filter_map(|line| {
        let mut columns = line.split(' ').skip(4);
        columns.next().filter(|_| columns.next().is_some_and(|options| options.starts_with("rw")))
    })
}

/// The worker's own word is not taken for which process it is: it is the last in the line of children.
fn held_process(mut pid: u32) -> Result<u32> {
    loop {
        match read(pid, &format!("task/{pid}/children"))?.split_whitespace().map(str::parse).collect::<Vec<_>>()[..] {
            [] => return Ok(pid),
            [Ok(child)] => pid = child,
            _ => return Err(Error::machine("the worker has started more than the program's process")),
        }
    }
}

/// Adds to what has been `found` already.
pub fn sandbox(keeper: u32, limits: &Limits, mut found: Inspection) -> Result<Inspection> {
    let pid = held_process(keeper)?;
    let kinds: Vec<_> = policy::words(FLOOR, "namespace").collect();
    found.require(Inspected, "namespaces", kinds.join(" "), kinds.iter().all(|kind| has_own_namespace(pid, kind)))?;
    found.check_status(Inspected, &read(pid, "status")?, limits.cpus.get())?;

    // A kernel with tunnel modules gives every namespace idle devices, so it is the routes that tell.
    found.require(Inspected, "network", "loopback only", read(pid, "net/route")?.lines().count() <= 1)?;
    let is_private = |mount: &str| layout::SCRATCH.contains(&mount) || ["/proc", "/dev/pts"].contains(&mount);
    found.require(
        Inspected,
        "filesystem",
        "private root, read-only but for scratch",
        writable_mounts(&read(pid, "mountinfo")?).all(is_private),
    )?;
    let scratch = nix::sys::statvfs::statvfs(Path::new(&format!("/proc/{pid}/root/tmp")));
    let is_capped = scratch
        .is_ok_and(|space| (1..=limits.scratch.0 + (128 << 10)).contains(&(space.blocks() * space.fragment_size())));
    found.require(Inspected, "scratch", format_args!("tmpfs of {}", limits.scratch), is_capped)?;

    let rlimits = read(pid, "limits")?;
    let most = rlimits
        .lines()
        .find_map(|line| line.strip_prefix("Max processes")?.split_whitespace().nth(1)?.parse::<u32>().ok());
    found.held_by_kernel(Ceiling::Processes, most.is_some_and(|most| most <= limits.processes.get() + 2));
    Ok(found)
}
