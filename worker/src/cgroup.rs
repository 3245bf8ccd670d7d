//! Watches the cgroup that a launcher made for this sandbox, in either version of the interface.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use openchia_protocol::wire::Exceeded;

use crate::sampler::field;

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Default)]
pub struct Cgroup {
    pub memory_max: Option<u64>,
    pub tasks_max: Option<u64>,
    memory_events: Option<File>,
    task_events: Option<File>,
}

impl Cgroup {
    /// A new cgroup namespace hides this process's folder, so it is asked for first.
    pub fn of_service() -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let folder = own.lines().find_map(|line| line.strip_prefix("0::/"));
        folder.map(|folder| Self::open(&Path::new(ROOT).join(folder))).unwrap_or_default()
    }

    /// An engine mounts the container's own cgroup at the root.
    pub fn of_container() -> Self {
        Self::open(ROOT.as_ref())
    }

    /// A controller that was not delegated has no files, and is left to the sampler.
    fn open(folder: &Path) -> Self {
        let open = |names: [&str; 2]| names.into_iter().find_map(|name| File::open(folder.join(name)).ok());
        let number = |names| open(names).and_then(|file| read(&file).trim().parse().ok());
        Self {
            memory_max: number(["memory.max", "memory/memory.limit_in_bytes"]),
            tasks_max: number(["pids.max", "pids/pids.max"]),
            memory_events: open(["memory.events", "memory/memory.oom_control"]),
            task_events: open(["pids.events", "pids/pids.events"]),
        }
    }

    /// The kernel kills one process, or fails one fork, and tells nobody but these counters.
    pub fn exceeded(&self) -> Option<Exceeded> {
        let happened = |file: &Option<File>, key| file.as_ref().is_some_and(|file| field(&read(file), key) > Some(0));
        if happened(&self.memory_events, "oom_kill ") {
            Some(Exceeded::Memory)
        } else {
            happened(&self.task_events, "max ").then_some(Exceeded::Processes)
        }
    }
}

fn read(file: &File) -> String {
    let mut buffer = [0; 512];
    let length = file.read_at(&mut buffer, 0).unwrap_or(0);
    String::from_utf8_lossy(&buffer[..length]).into()
}

/// While it lives, what this process forks is what the kernel kills first for memory, so that the worker can report it.
pub struct FirstToDie(File, String);

impl FirstToDie {
    pub fn for_children() -> Option<Self> {
        let file = File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok()?;
        let before = read(&file);
        file.write_at(b"1000", 0).ok().map(|_| Self(file, before))
    }
}

impl Drop for FirstToDie {
    fn drop(&mut self) {
        let _ = self.0.write_at(self.1.as_bytes(), 0);
    }
}
