//! What a journal says about Episodes, and that folded for a reviewer.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Blob, Carried, Ending, Event, LogStream, Spend};
use crate::{
    Digest,
    episode::{End, Handoff, HandoffType, Id, Judgement, Method, UnitOutcome},
    text::Name,
};

/// The first record of an Episode's sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Began {
    pub local_id: Name,
    pub identity: Digest,
    pub goal: String,
    /// The sandbox that called it.
    pub parent: Option<String>,
    pub method: Method,
    pub receives: HandoffType,
    pub returns: HandoffType,
    pub handoff: Handoff,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Unit {
    pub outcome: UnitOutcome,
    pub ids: BTreeMap<Name, BTreeSet<Id>>,
    /// The sandbox of the child that was this unit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child: Option<String>,
    pub judgement: Judgement,
}

/// The last record of an Episode's sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Returned {
    pub end: End,
    pub ending: Ending,
    /// Absent if it failed, which makes it a failed unit of its parent.
    pub handoff: Option<Handoff>,
    /// The ids that it handed up, as JSON.
    pub ids: Blob,
    pub units: u64,
    pub distinct: Vec<u64>,
    /// The earlier run in which it really ran.
    pub reused: Option<String>,
}

/// One start of one Episode.
#[derive(Clone, Debug, Serialize)]
pub struct EpisodeSummary {
    pub sandbox: String,
    #[serde(flatten)]
    pub began: Began,
    pub units: u64,
    pub failed_units: u64,
    pub excluded_units: u64,
    /// Distinct ids by column.
    pub results: BTreeMap<Name, u64>,
    pub last: Option<Judgement>,
    /// `incomplete` until it has returned.
    pub end: End,
    pub returned: Option<Returned>,
    /// Its place among its parent's units.
    pub unit_index: Option<u64>,
    pub rejections: u64,
    pub used: Carried,
    pub logs: BTreeMap<LogStream, Blob>,
    pub artifacts: Vec<Blob>,
    /// Places among the run's outputs.
    #[serde(skip)]
    pub outputs: Vec<usize>,
    /// What the workspace's changes were when it ended, if it could write there.
    pub changes: Option<super::Changes>,
}

impl EpisodeSummary {
    pub(super) fn new(sandbox: String, began: Began) -> Self {
        Self {
            sandbox,
            results: began.method.columns.iter().map(|column| (column.clone(), 0)).collect(),
            began,
            units: 0,
            failed_units: 0,
            excluded_units: 0,
            last: None,
            end: End::Incomplete,
            returned: None,
            unit_index: None,
            rejections: 0,
            used: Carried::default(),
            logs: BTreeMap::new(),
            artifacts: Vec::new(),
            outputs: Vec::new(),
            changes: None,
        }
    }

    pub(super) fn add(&mut self, event: &Event) {
        let mut count = |units, distinct: &[u64]| {
            self.units = units;
            self.began.method.columns.iter().zip(distinct).for_each(|(column, count)| {
                self.results.insert(column.clone(), *count);
            });
        };
        match event {
            Event::Unit(unit) => {
                count(unit.judgement.index + 1, &unit.judgement.distinct);
                self.failed_units += u64::from(unit.outcome == UnitOutcome::Failed);
                self.excluded_units += u64::from(unit.outcome == UnitOutcome::Excluded);
                self.last = Some(unit.judgement.clone());
            }
            Event::Returned(returned) => {
                count(returned.units, &returned.distinct);
                (self.end, self.returned) = (returned.end, Some(Returned::clone(returned)));
            }
            Event::Artifact(blob) => self.artifacts.push(*blob),
            Event::Rejected(_) => self.rejections += 1,
            Event::Log { stream, content, .. } => drop(self.logs.insert(*stream, *content)),
            Event::Changes(changes) => self.changes = Some(changes.clone()),
            _ => {}
        }
    }

    pub fn spend(&self) -> Spend {
        self.used.total()
    }
}
