//! Episodes: a fixed tree of loops, each of which goes on while the numbers say that another unit is worth it.

mod functions;
mod handoff;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use functions::{Band, Continuation, Counts, Estimate, Rarefaction};
pub use handoff::{Handoff, HandoffType, Ids, Rejection, check_ids};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use tally::{Decision, End, Id, Judgement, Method, Tally, UnitOutcome};

use crate::{
    Digest, Hasher, keywords,
    limits::{self, Count, SomeLimits},
    manifest::{self, Slot, distinct},
    rule::Rule,
    text::{Name, Variable, one_or_many, or_default, parse_scalar},
    units::Span,
};

pub const MAX_EPISODES: usize = 64;
pub const MAX_DEPTH: usize = 8;
pub const MAX_COLUMNS: usize = 16;
pub const MAX_UNITS: u64 = 1_000_000;
/// Sandboxes of one run at one time.
pub const MAX_ALIVE: u32 = 256;
pub const MAX_IDS_PER_UNIT: usize = 50_000;
pub const MAX_ID_BYTES: usize = 200;
const MAX_TEXT_CHARS: usize = 500;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Episode {
    pub local_id: Name,
    pub parent: Option<Name>,
    pub goal: String,
    /// What one unit of its work is, in words.
    #[serde(default)]
    pub unit: String,
    /// What it gives, in words.
    #[serde(default)]
    pub result: String,
    #[serde(deserialize_with = "manifest::command")]
    pub command: Vec<String>,
    /// The kinds of result that its units report ids for.
    #[serde(default, deserialize_with = "one_or_many")]
    pub columns: Vec<Name>,
    pub rarefaction: Option<Rarefaction>,
    pub continuation: Option<Continuation>,
    #[serde(default = "default_units", deserialize_with = "parse_scalar")]
    pub max_units: u64,
    /// How many of it may be alive at once.
    pub max_parallel: Option<Count>,
    /// How long it has to end once it is told to stop.
    #[serde(default = "default_grace")]
    pub grace: Span,
    #[serde(default, deserialize_with = "or_default")]
    pub receives: HandoffType,
    #[serde(default, deserialize_with = "or_default")]
    pub returns: HandoffType,
    #[serde(default)]
    pub workspace: Access,
    #[serde(default, deserialize_with = "or_default")]
    pub env: BTreeMap<Variable, String>,
    #[serde(default, deserialize_with = "limits::checked")]
    pub limits: SomeLimits,
    #[serde(default, deserialize_with = "manifest::rules")]
    pub egress_allowlist: Vec<Rule>,
    #[serde(default, deserialize_with = "manifest::slots")]
    pub models: BTreeMap<Name, Slot>,
}

keywords!(
    /// What a sandbox gets of the run's workspace.
    #[derive(Default)] Access, "a kind of access" {
    #[default] None = "none",
    Read = "read",
    /// A writable copy, whose changes are thrown away.
    Copy = "copy",
    Write = "write",
});

fn default_units() -> u64 {
    1000
}

fn default_grace() -> Span {
    Span::seconds(10)
}

impl Episode {
    pub fn method(&self) -> Method {
        let usual = if self.columns.is_empty() { Continuation::UNTIL_BOUND } else { Continuation::USUAL };
        Method {
            columns: self.columns.clone(),
            rarefaction: self.rarefaction.unwrap_or(Rarefaction::USUAL),
            continuation: self.continuation.unwrap_or(usual),
            max_units: self.max_units,
        }
    }

    pub fn parallel(&self) -> u32 {
        match (&self.parent, self.workspace) {
            (None, _) | (_, Access::Write) => 1,
            _ => self.max_parallel.map_or(4, Count::get),
        }
    }

    /// The digest of its contract: what it is for, how it is judged and what crosses its edge.
    /// Its code, its budgets and other Episodes have no part in it.
    pub fn identity(&self) -> Digest {
        let Self { local_id, parent, goal, unit, result, receives, returns, .. } = self;
        let Method { columns, rarefaction, continuation, .. } = self.method();
        let contract = serde_json::json!([
            local_id,
            parent,
            goal,
            unit,
            result,
            columns,
            rarefaction,
            continuation,
            receives,
            returns
        ]);
        Hasher::labelled("openchia episode 1").field(contract.to_string()).finish()
    }

    fn check(&self, parent: Option<&Self>) -> Result<(), String> {
        if [&self.goal, &self.unit, &self.result].iter().any(|text| text.chars().count() > MAX_TEXT_CHARS) {
            return Err(format!("has over {MAX_TEXT_CHARS} characters of `goal`, `unit` or `result`: shorten it"));
        }
        self.method().check()?;
        self.receives.check().and(self.returns.check())?;
        if !self.receives.columns.is_empty() {
            return Err("has `receives.columns`, but ids only travel up: remove it".into());
        }
        let Some(parent) = parent else {
            let is_alone = self.receives == HandoffType::default() && self.returns == HandoffType::default();
            return is_alone
                .then_some(())
                .ok_or("is the root, so nothing is handed to it or by it: remove `receives` and `returns`".into());
        };
        for (whose, columns) in [(&self.local_id, &self.columns), (&parent.local_id, &parent.columns)] {
            if let Some(column) = self.returns.columns.iter().find(|column| !columns.contains(column)) {
                return Err(format!(
                    "returns the column `{column}`, which `{whose}` does not have: add it to its `columns`"
                ));
            }
        }
        if self.workspace != Access::None
            && self.receives.artifacts.iter().any(|role| &**role == crate::layout::DIFF_INPUT)
        {
            return Err("gets the workspace's changes as the input `diff`: give that artifact another role".into());
        }
        Ok(())
    }
}

/// Checks the tree, and puts it in the order in which it is drawn: each Episode, then those below it.
pub fn arrange(episodes: Vec<Episode>) -> Result<Vec<Episode>, String> {
    if episodes.len() > MAX_EPISODES {
        return Err(format!("more than {MAX_EPISODES} Episodes: split the workflow"));
    }
    distinct("Episodes", episodes.iter().map(|episode| &episode.local_id))?;
    for episode in &episodes {
        let problem = |problem| format!("the Episode `{}` {problem}", episode.local_id);
        let find = |id: &Name| {
            episodes
                .iter()
                .find(|other| other.local_id == *id)
                .ok_or_else(|| problem(format!("has the parent `{id}`, which is not declared")))
        };
        episode.check(episode.parent.as_ref().map(find).transpose()?).map_err(problem)?;
    }
    let below = |parent: Option<Name>| episodes.iter().rev().filter(move |episode| episode.parent == parent);
    let mut ahead: Vec<_> = below(None).map(|root| (root, 1)).collect();
    if ahead.len() != 1 && !episodes.is_empty() {
        return Err(format!("{} Episodes have no `parent`, and exactly one must be the root", ahead.len()));
    }
    let mut arranged = Vec::new();
    while let Some((episode, depth)) = ahead.pop() {
        if depth > MAX_DEPTH {
            return Err(format!(
                "the Episode `{}` is more than {MAX_DEPTH} levels deep: flatten the tree",
                episode.local_id
            ));
        }
        let mut above = std::iter::successors(parent_of(&episodes, episode), |it| parent_of(&episodes, it));
        if let Some(writer) = above.find(|it| it.workspace == Access::Write && episode.workspace == Access::Write) {
            return Err(format!(
                "`{}` and `{}` above it would write to the workspace at once: give one `workspace: read`",
                episode.local_id, writer.local_id
            ));
        }
        ahead.extend(below(Some(episode.local_id.clone())).map(|child| (child, depth + 1)));
        arranged.push(episode.clone());
    }
    if let Some(apart) = episodes.iter().find(|episode| !arranged.contains(episode)) {
        return Err(format!("the parents of `{}` form a cycle: lead them to the root", apart.local_id));
    }
    if arranged.iter().map(Episode::parallel).sum::<u32>() > MAX_ALIVE {
        return Err(format!("more than {MAX_ALIVE} Episodes could be alive at once: lower a `max_parallel`"));
    }
    Ok(arranged)
}

fn parent_of<'a>(episodes: &'a [Episode], episode: &Episode) -> Option<&'a Episode> {
    episodes.iter().find(|other| Some(&other.local_id) == episode.parent.as_ref())
}

/// How many parents are above it.
pub fn depth(episodes: &[Episode], episode: &Episode) -> usize {
    std::iter::successors(Some(episode), |it| parent_of(episodes, it)).count() - 1
}
