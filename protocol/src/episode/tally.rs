//! Keeps an Episode's incidence counts, and decides after each unit. The host and the verifier both use it.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    str::FromStr,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Continuation, Counts, Estimate, MAX_COLUMNS, MAX_UNITS, Rarefaction,
    functions::{Estimator, realized},
};
use crate::{
    Digest, keywords,
    manifest::distinct,
    serde_as_text,
    text::{Invalid, Name},
};

/// How an Episode is judged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Method {
    pub columns: Vec<Name>,
    pub rarefaction: Rarefaction,
    pub continuation: Continuation,
    pub max_units: u64,
}

keywords!(UnitOutcome, "a unit's outcome" {
    Observed = "observed",
    /// It was tried and gave no fair sample, which makes the next unit look less promising.
    Failed = "failed",
    /// It says nothing about the source.
    Excluded = "excluded",
});

keywords!(Decision, "a decision" { GoOn = "go_on", Stop = "stop" });

keywords!(End, "an end" {
    YieldStop = "yield_stop",
    /// The program ran out of work.
    Exhausted = "exhausted",
    BoundHit = "bound_hit",
    SourceFailed = "source_failed",
    Incomplete = "incomplete",
});

/// The first half of an id's SHA-256, so that a journal can be recomputed without the ids themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u128);

impl Id {
    pub fn of(text: &str) -> Self {
        Self(u128::from_be_bytes(*Digest::of(text).0.first_chunk().expect("a digest is longer")))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for Id {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        u128::from_str_radix(text, 16)
            .map(Self)
            .map_err(|_| Invalid::new(text, "an id's digest", "write 32 hex digits"))
    }
}

serde_as_text!(Id);

/// All that follows from one unit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Judgement {
    pub index: u64,
    /// For each column, its results so far.
    pub distinct: Vec<u64>,
    pub realized_credit: f64,
    pub estimate: Option<Estimate>,
    pub decision: Decision,
    /// Why it stops.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
}

pub struct Tally {
    pub method: Method,
    estimator: Estimator,
    /// For each column, in how many observed units each id was seen, up to three.
    seen: Vec<HashMap<Id, u8>>,
    counts: Vec<Counts>,
    estimate: Option<Estimate>,
    pub units: u64,
    pub observed: u64,
    pub failed: u64,
    /// Once it has been told to stop, that stands.
    pub end: Option<End>,
}

impl Method {
    pub fn check(&self) -> Result<(), String> {
        if self.columns.len() > MAX_COLUMNS {
            return Err(format!("has more than {MAX_COLUMNS} columns: merge some"));
        }
        if !(1..=MAX_UNITS).contains(&self.max_units) {
            return Err(format!("has `max_units: {}`: give it 1 to {MAX_UNITS}", self.max_units));
        }
        distinct("columns", &self.columns).map_err(|problem| format!("has a problem: {problem}"))?;
        self.rarefaction.check().and(self.continuation.check(self.columns.len()))
    }
}

impl Tally {
    pub fn new(method: Method) -> Self {
        let width = method.columns.len();
        Self {
            estimator: method.rarefaction.estimator(width),
            seen: vec![HashMap::new(); width],
            counts: vec![Counts::default(); width],
            estimate: None,
            units: 0,
            observed: 0,
            failed: 0,
            end: None,
            method,
        }
    }

    /// Its cost depends on this unit's ids alone. Their order, and repeats among them, change nothing.
    pub fn add(&mut self, outcome: UnitOutcome, ids: &BTreeMap<Name, std::collections::BTreeSet<Id>>) -> Judgement {
        let before = self.counts.clone();
        for ((column, seen), counts) in self.method.columns.iter().zip(&mut self.seen).zip(&mut self.counts) {
            for id in ids.get(column).into_iter().flatten() {
                let times = seen.entry(*id).or_default();
                if outcome == UnitOutcome::Observed && *times < 3 {
                    *times += 1;
                    counts.once = counts.once + u64::from(*times == 1) - u64::from(*times == 2);
                    counts.twice = counts.twice + u64::from(*times == 2) - u64::from(*times == 3);
                }
            }
            counts.distinct = seen.len() as u64;
        }
        self.units += 1;
        self.observed += u64::from(outcome == UnitOutcome::Observed);
        self.failed += u64::from(outcome == UnitOutcome::Failed);
        let realized_credit = realized(&before, self.estimate.as_ref(), &self.counts);
        self.estimate = self.estimator.estimate(&self.counts, self.observed, self.failed);

        let is_spent = outcome != UnitOutcome::Excluded
            && self.estimate.as_ref().is_some_and(|estimate| self.method.continuation.stops(&self.counts, estimate));
        let bound = (self.units >= self.method.max_units).then_some(End::BoundHit);
        self.end = self.end.or(is_spent.then_some(End::YieldStop)).or(bound);
        Judgement {
            index: self.units - 1,
            distinct: self.distinct(),
            realized_credit,
            estimate: self.estimate.clone(),
            decision: self.decision(),
            end: self.end,
        }
    }

    pub fn distinct(&self) -> Vec<u64> {
        self.counts.iter().map(|counts| counts.distinct).collect()
    }

    pub fn decision(&self) -> Decision {
        if self.end.is_some() { Decision::Stop } else { Decision::GoOn }
    }
}
