//! Where things are inside every sandbox.

pub const PACKAGE: &str = "/package";
pub const INPUTS: &str = "/inputs";
pub const OUT: &str = "/out";
pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/tmp/home";
/// The only writable places, each a tmpfs.
pub const SCRATCH: [&str; 4] = ["/tmp", "/dev/shm", OUT, WORKSPACE];

pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
pub const PYTHON_MODULES: &str = "/run/openchia/python";
/// Folders that the worker fills before the program starts. An engine or a cluster mounts an empty one on each.
pub const FURNISHED: [&str; 3] = ["/run/openchia", "/etc/ssl/certs", "/etc/pki/tls/certs"];
/// The worker, in a container or a pod.
pub const WORKER_FOLDER: &str = "/.openchia/worker";
pub const WORKER: &str = "/.openchia/worker/openchia-worker";
/// An engine mounts only folders, so it puts a single file's snapshot under here.
pub const FILE_INPUTS: &str = "/.openchia/inputs";
/// The name of the file in the snapshot of a single file.
pub const SINGLE_FILE: &str = "content";

/// Where the workspace's snapshot is, for a sandbox that gets a copy of it.
pub const WORKSPACE_BASE: &str = "/.openchia/workspace";
/// The input in which an Episode with a workspace finds the changes so far.
pub const DIFF_INPUT: &str = "diff";

/// Where the model APIs and openchia's own API answer.
pub const API_ORIGIN: &str = "http://127.0.0.1";

/// The slack lets the sampler tell a full tmpfs from one at its ceiling.
pub fn scratch_size(bytes: u64) -> u64 {
    bytes + 4096
}

pub fn scratch_options(bytes: u64) -> String {
    format!("mode=1777,size={}", scratch_size(bytes))
}
