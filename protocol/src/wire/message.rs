//! What the frames say.

use std::{collections::BTreeSet, ffi::OsString, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Digest;

/// Messages about the sandbox as a whole, in the order in which they occur.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Control {
    /// Worker. Its encoding is the same in every version.
    Hello { version: u32 },
    /// Host: what to run.
    Prepare(Box<Plan>),
    /// Worker: the program's process exists, confined, and has run none of the package's code.
    Ready(Confinement),
    /// Worker, in place of `Ready`, or when the program cannot be executed.
    Refused(Refusal),
    /// Host: the inspection passed.
    Start,
    /// Host: ask the program to end, or with `force` end it.
    Stop { force: bool },
    /// Worker: nothing is running, and the logs and outputs are complete.
    Finished(Finish),
    /// Host: the worker may exit without losing the tail of the stream.
    Acknowledged,
    /// Either side, so that a dead remote pipe is noticed.
    Heartbeat,
}

impl Control {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Hello { .. } => "hello",
            Self::Prepare(_) => "prepare",
            Self::Ready(_) => "ready",
            Self::Refused(_) => "refused",
            Self::Start => "start",
            Self::Stop { .. } => "stop",
            Self::Finished(_) => "finished",
            Self::Acknowledged => "acknowledged",
            Self::Heartbeat => "heartbeat",
        }
    }
}

/// How often each end of a remote pipe speaks, and how long it bears the other's silence.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
pub const SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub command: Vec<OsString>,
    pub env: Vec<(String, OsString)>,
    /// Folders that go first in variables such as `PATH`.
    pub search_paths: Vec<(String, String)>,
    pub workdir: String,
    pub copy: Option<WorkingCopy>,
    pub snapshots: Vec<Snapshot>,
    /// Host paths to show read-only at the same place. Empty where an engine built the view.
    pub host_paths: Vec<OsString>,
    pub tls_ports: Vec<u16>,
    pub memory_bytes: u64,
    pub scratch_bytes: u64,
    pub cpus: u32,
    pub processes: u32,
    pub time: Duration,
    pub heartbeats: bool,
}

/// What the workspace starts as.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkingCopy {
    /// The place of a snapshot.
    pub of: String,
    pub except: Vec<String>,
    pub is_writable: bool,
    pub afterwards: Afterwards,
}

/// What becomes of the files that differ when the program has ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Afterwards {
    Outputs,
    Changes,
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Its content is the stream.
    File {
        executable: bool,
    },
    Link {
        target: OsString,
    },
    Removed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub digest: Digest,
    /// Where the program finds it.
    pub at: String,
    pub single_file: bool,
    /// A layer is checked when it is made or imported, so that its size adds nothing to a start.
    pub is_layer: bool,
    /// Its folder in the store, for a worker that builds its own view.
    pub source: OsString,
}

/// What the worker found when it looked at the program's process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Confinement {
    pub landlock_abi: u32,
    pub kernel: String,
    pub architecture: String,
    /// The process's `/proc/PID/status`, in a container or a pod.
    pub status: String,
    /// Whether the worker can see a cgroup that holds this ceiling, and at what value.
    pub cgroup_memory: Option<u64>,
    pub cgroup_processes: Option<u64>,
    /// Those that are up, where the host cannot look at the sandbox's network itself.
    pub interfaces: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("cannot create user namespaces: {0}")]
    Namespaces(String),
    #[error("cannot {step}: {cause}")]
    Confinement { step: String, cause: String },
    #[error("the stored copy of {at} does not match its digest")]
    Damaged { at: String },
    #[error("cannot run `{program}` in the sandbox: {cause}")]
    Program { program: String, cause: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finish {
    pub exit: Exit,
    pub exceeded: Option<Exceeded>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

/// The exit code of a keeper whose worker the kernel killed for memory.
pub const OUT_OF_MEMORY: i32 = 137;

/// The ceilings that the worker watches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exceeded {
    Memory,
    Processes,
    Scratch,
    Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Usage {
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
    /// How much of the memory was files in scratch, at most.
    pub peak_scratch_bytes: u64,
    pub peak_processes: u64,
}

/// What a new stream carries. Only the worker opens streams.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    /// stdout one way and stdin the other.
    Stdio,
    Stderr,
    Request(RequestHead),
    Output {
        path: String,
        executable: bool,
    },
    /// Something in the outputs that is not a regular file, and so stays behind.
    Skipped {
        path: String,
    },
    /// A path of the workspace that is no longer as it was.
    Change(OsString, Change),
}

pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const MAX_OUTPUT_FILES: usize = 200_000;
pub const MAX_OUTPUT_PATH_BYTES: usize = 2048;

pub type Headers = Vec<(String, Bytes)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestHead {
    pub tls: bool,
    pub method: String,
    /// `host[:port]`, as the program wrote it.
    pub authority: String,
    /// The path and query, as the program wrote them.
    pub target: String,
    pub headers: Headers,
    /// The body's length, when the program stated it.
    pub length: Option<u64>,
}

impl RequestHead {
    /// Its size, as [`MAX_HEAD_BYTES`] counts it.
    pub fn bytes(&self) -> usize {
        let headers: usize = self.headers.iter().map(|(name, value)| name.len() + value.len() + 32).sum();
        self.method.len() + self.authority.len() + self.target.len() + headers
    }

    /// Whether an HTTP parser could have produced it. Its stored form depends on there being no line breaks.
    pub fn is_well_formed(&self) -> bool {
        let lines = [&self.method, &self.authority, &self.target].map(String::as_bytes).into_iter();
        let mut parts = lines.chain(self.headers.iter().flat_map(|(name, value)| [name.as_bytes(), value]));
        self.bytes() <= MAX_HEAD_BYTES && parts.all(|part| !part.iter().any(|byte| b"\r\n\0".contains(byte)))
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers.iter().find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| &value[..])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResponseHead {
    pub status: u16,
    pub headers: Headers,
}
