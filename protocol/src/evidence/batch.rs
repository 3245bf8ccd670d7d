//! The signed summary of a batch.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Spend, seal::Predicate};
use crate::{Digest, keywords, text::Name, units::Usd};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BatchSummary {
    pub format: u32,
    pub batch: String,
    pub name: Name,
    /// The digest of what its file said, whatever the layout.
    pub plan: Digest,
    pub budget_usd: Option<Usd>,
    pub spend: Spend,
    pub tasks: Vec<TaskSummary>,
}

keywords!(TaskStatus, "a task's status" { Succeeded = "succeeded", Failed = "failed", Skipped = "skipped" });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskSummary {
    pub id: Name,
    pub status: TaskStatus,
    pub reason: Option<String>,
    /// Oldest first. All but the last were interrupted, or failed and were tried again.
    pub runs: Vec<SealedRun>,
    pub branch: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SealedRun {
    pub run: String,
    pub seal: Digest,
}

impl Predicate for BatchSummary {
    fn predicate_type(&self) -> &'static str {
        "urn:openchia:batch:v1"
    }

    fn subject(&self) -> (&str, Digest) {
        (&self.name, self.plan)
    }

    fn format(&self) -> u32 {
        self.format
    }
}
