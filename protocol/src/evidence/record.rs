//! What a journal says about a run and its sandboxes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Approval, Attempt, Began, Entry, Request, Response, Returned, Settlement, Spend, Unit, Upload};
use crate::{
    Digest,
    dependencies::Layer,
    endpoint::Endpoint,
    episode::Rejection,
    keywords,
    limits::{Ceiling, Limits},
    manifest::Authority,
    text::Name,
    units::Usd,
    wire::Usage,
};

pub type Record = Entry<Event>;

/// The name of a run's first sandbox.
pub const MAIN_SANDBOX: &str = "main";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Started(Box<Started>),
    /// The operator's config changed while the run was live.
    Reconfigured(Configuration),
    /// A sandbox passed inspection, and is about to start.
    Launched(Box<Launched>),
    Request(Request),
    Upload(Upload),
    Attempt(Attempt),
    Settlement(Settlement),
    Response(Response),
    /// The program's structured result, as JSON.
    Result(Blob),
    Log {
        stream: LogStream,
        content: Blob,
        complete: bool,
    },
    Output(Output),
    /// A link, socket or device among the outputs.
    Skipped {
        path: String,
    },
    Began(Box<Began>),
    Unit(Box<Unit>),
    /// A file that an Episode made, to hand on.
    Artifact(Blob),
    Rejected(Rejection),
    Returned(Box<Returned>),
    /// The run waits for `next`, or with false has stopped waiting.
    Paused(bool),
    Changes(Changes),
    /// What the worker measured.
    Exited(Usage),
    Ended(Ending),
}

/// Content that is kept beside the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Blob {
    pub digest: Digest,
    pub bytes: u64,
}

impl Blob {
    pub fn of(content: &[u8]) -> Self {
        Self { digest: Digest::of(content), bytes: content.len() as u64 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Started {
    pub format: u32,
    pub run: String,
    pub openchia: String,
    pub user: String,
    pub package: Digest,
    pub name: Name,
    pub approval: Option<Approval>,
    /// Those of further approvers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub co_approvals: Vec<Approval>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<Layer>,
    /// The command and its arguments, each ended by NUL.
    pub command: Blob,
    pub inputs: Vec<Input>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<Workspace>,
    pub config: Configuration,
    pub policies: Digest,
    pub budget_usd: Option<Usd>,
    /// How many words of the command are the manifest's. The rest are arguments.
    pub own_words: u32,
    pub predecessor: Option<Predecessor>,
}

/// A copy of a git checkout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Workspace {
    pub snapshot: Digest,
    /// The checkout, on the host.
    pub folder: String,
    /// Absent in a repository without one.
    pub commit: Option<String>,
    /// How the copy differs from that commit, as a patch.
    pub uncommitted: Option<Blob>,
}

/// How the workspace differs from what the run began with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    pub patch: Blob,
    pub files: u64,
    /// The workspace with those changes, where another Episode may need it.
    pub snapshot: Option<Digest>,
}

/// The run whose record answers this one's requests, and the digest of its seal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Predecessor {
    Replayed { run: String, seal: Digest },
    Resumed { run: String, seal: Digest, carried: Carried },
}

/// What earlier runs have used of the budgets that a resumed run shares with them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Carried {
    pub requests: BTreeMap<Name, u64>,
    pub spend: BTreeMap<Name, Spend>,
    /// The same for each Episode, whose budgets are its own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub episodes: BTreeMap<Name, Carried>,
}

impl Carried {
    pub fn of(&self, episode: Option<&Name>) -> Self {
        episode.map_or(Some(self), |id| self.episodes.get(id)).cloned().unwrap_or_default()
    }

    pub fn total(&self) -> Spend {
        let mut total = Spend::default();
        self.spend
            .values()
            .copied()
            .chain(self.episodes.values().map(Self::total))
            .for_each(|spend| total.absorb(&spend));
        total
    }

    pub fn absorb(&mut self, other: &Self) {
        other.requests.iter().for_each(|(rule, count)| *self.requests.entry(rule.clone()).or_default() += count);
        other.spend.iter().for_each(|(slot, spend)| self.spend.entry(slot.clone()).or_default().absorb(spend));
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Input {
    pub name: Name,
    /// The digest of its snapshot.
    pub snapshot: Digest,
    /// For a single file, the digest of its bytes.
    pub file: Option<Digest>,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Configuration {
    /// The digest of the file, if there is one.
    pub digest: Option<Digest>,
    /// The same for the system's config.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<Digest>,
    /// Those of the operator's allowed hosts that the package's rules name.
    pub allowed_hosts: Vec<Endpoint>,
}

keywords!(Executor, "an executor" { Systemd = "systemd", Native = "native", Container = "container", Kubernetes = "kubernetes" });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Launched {
    pub executor: Executor,
    /// The launchers that `auto` tried first, and why each would not do.
    pub passed_over: BTreeMap<Executor, String>,
    pub worker: Digest,
    pub runtime: Runtime,
    pub protections: BTreeMap<String, Fact>,
    pub limits: Limits,
    pub enforcement: BTreeMap<Ceiling, Enforcement>,
    pub authority: Authority,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    Image {
        reference: String,
        digest: Digest,
    },
    Host {
        /// The command's executable and its libraries.
        files: BTreeMap<String, Digest>,
        /// Trees that were visible, whose content no digest covers.
        observed: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fact {
    pub value: String,
    pub source: Source,
}

keywords!(Source, "a source" {
    /// The host read it from the kernel, the engine or the cluster's API.
    Inspected = "inspected",
    /// The worker said so, before any package code ran.
    Reported = "reported",
});

keywords!(Enforcement, "a kind of enforcement" { Kernel = "kernel", Sampled = "sampled" });

keywords!(LogStream, "a stream" { Stdin = "stdin", Stdout = "stdout", Stderr = "stderr" });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Output {
    pub path: String,
    pub executable: bool,
    pub content: Blob,
}

keywords!(Status, "a status" {
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
    Interrupted = "interrupted",
    Invalid = "invalid",
    ResourceLimited = "resource_limited",
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ending {
    pub status: Status,
    pub exit_code: u8,
    pub reason: Option<String>,
    pub ceiling: Option<Ceiling>,
    /// A later command sealed the run, after the host crashed.
    pub recovered: bool,
}

impl Predecessor {
    pub fn carried(&self) -> Option<&Carried> {
        if let Self::Resumed { carried, .. } = self { Some(carried) } else { None }
    }
}

impl Executor {
    /// Otherwise its runtime is the host's own.
    pub fn takes_an_image(self) -> bool {
        matches!(self, Self::Container | Self::Kubernetes)
    }
}

impl Started {
    pub fn replay_of(&self) -> Option<&str> {
        if let Some(Predecessor::Replayed { run, .. }) = &self.predecessor { Some(run) } else { None }
    }

    pub fn carried(&self) -> Option<&Carried> {
        self.predecessor.as_ref()?.carried()
    }

    pub fn approvals(&self) -> impl Iterator<Item = &Approval> {
        self.approval.iter().chain(&self.co_approvals)
    }

    /// The package's, the layers', the workspace's and the inputs'.
    pub fn snapshots(&self) -> impl Iterator<Item = Digest> {
        let layers = self.layers.iter().map(|layer| layer.snapshot).chain(self.workspace.iter().map(|it| it.snapshot));
        [self.package].into_iter().chain(layers).chain(self.inputs.iter().map(|input| input.snapshot))
    }
}

impl Ending {
    /// The exit code when openchia itself refuses or fails.
    pub const OUR_FAILURE: u8 = 125;

    /// The program ended by itself.
    pub fn exited(exit_code: u8) -> Self {
        let status = if exit_code == 0 { Status::Succeeded } else { Status::Failed };
        Self { status, exit_code, reason: None, ceiling: None, recovered: false }
    }

    /// Something other than the program ended the run.
    pub fn because(status: Status, reason: impl Into<String>) -> Self {
        let exit_code = match status {
            Status::Cancelled => 130,
            Status::ResourceLimited => 137,
            _ => Self::OUR_FAILURE,
        };
        Self { status, exit_code, reason: Some(reason.into()), ceiling: None, recovered: false }
    }

    pub fn at_ceiling(ceiling: Ceiling, reason: String) -> Self {
        let exit_code = if ceiling == Ceiling::Time { 124 } else { 137 };
        Self { exit_code, ceiling: Some(ceiling), ..Self::because(Status::ResourceLimited, reason) }
    }
}

impl Event {
    /// Every blob that this event names.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> + use<> {
        let blobs = match self {
            Self::Started(started) => [Some(started.command), started.workspace.as_ref().and_then(|it| it.uncommitted)],
            Self::Returned(returned) => [Some(returned.ids), None],
            Self::Changes(changes) => [Some(changes.patch), None],
            Self::Request(request) => [Some(request.head), request.body],
            Self::Upload(upload) => [Some(upload.body), None],
            Self::Response(response) => [response.head, Some(response.body)],
            Self::Result(content)
            | Self::Artifact(content)
            | Self::Log { content, .. }
            | Self::Output(Output { content, .. }) => [Some(*content), None],
            _ => [None, None],
        };
        blobs.into_iter().flatten()
    }
}
