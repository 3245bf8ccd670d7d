//! A run's evidence, read for people.

mod curves;
pub mod difference;
pub mod package;
pub mod report;
pub mod transcript;
pub mod versions;

use curves::Curves;
use ed25519_dalek::VerifyingKey;
use openchia_protocol::evidence::{Exchange, Exchanges, Kind, Record, Started, Summary};
use serde_json::{Value, json};

use crate::{
    Error, Result,
    store::verify::{Evidence, Verified},
};

pub struct Reviewed {
    pub evidence: Evidence,
    pub summary: Summary,
    pub exchanges: Exchanges,
    curves: Curves,
    /// Evidence that does not verify is still shown, as far as it can be read.
    pub verdict: Result<Verified>,
}

impl Reviewed {
    pub fn of(evidence: Evidence, trusted: &[VerifyingKey]) -> Result<Self> {
        fn add((summary, exchanges, curves): &mut (Summary, Exchanges, Curves), record: Record) {
            curves.add(&record);
            exchanges.add(&record);
            summary.add(record);
        }
        let mut read = Default::default();
        let verdict = evidence.verify(trusted, |record| add(&mut read, record));
        if verdict.is_err() {
            read = Default::default();
            let _ = crate::store::follow(evidence.journal.open()?, |record| add(&mut read, record))?;
        }
        let (summary, exchanges, curves) = read;
        if summary.started.is_none() {
            return Err(verdict.err().unwrap_or_else(|| Error::evidence("the journal is empty")));
        }
        Ok(Self { evidence, summary, exchanges, curves, verdict })
    }

    pub fn started(&self) -> &Started {
        &self.summary.started.as_ref().expect("it was checked on reading").1
    }

    /// It is still live, so failing to verify is no fault.
    pub fn is_unsealed(&self) -> bool {
        self.evidence.seal.is_none() && self.summary.ended.is_none()
    }

    pub fn as_json(&self) -> Value {
        let mut whole = overview(&self.summary);
        whole["verified"] = self.verdict.is_ok().into();
        if self.evidence.seal.is_some() && self.summary.ended.is_none() {
            whole["status"] = "unreadable".into();
        }
        whole["result"] = self.summary.result.and_then(|result| self.evidence.blobs.json(result)).unwrap_or_default();
        whole["exchanges"] = json!(self.outward().collect::<Vec<_>>());
        whole
    }

    /// All but the calls to openchia's own API.
    pub fn outward(&self) -> impl Iterator<Item = &Exchange> {
        self.exchanges.0.values().filter(|exchange| exchange.kind != Kind::Local)
    }
}

/// Content as it is best read: JSON indented, other text as it is, and of binary data only the size.
pub fn readable(bytes: &[u8]) -> String {
    if let Ok(json) = serde_json::from_slice::<serde_json::Value>(bytes) {
        return format!("{json:#}\n");
    }
    if bytes.contains(&0) {
        return format!("(binary, {})\n", openchia_protocol::Digest::of(bytes));
    }
    String::from_utf8_lossy(bytes).into()
}

/// Everything but the exchanges.
pub fn overview(summary: &Summary) -> Value {
    let (started, ending, launched) =
        (summary.started.as_ref(), summary.ended.as_ref().map(|(_, ending)| ending), summary.launched.as_ref());
    let mut overview = json!({
        "run": null,
        "status": ending.map_or(crate::store::index::RUNNING, |ending| ending.status.as_str()),
        "exit_code": null,
        "executor": "none",
        "started": started.map(|(time, _)| time),
        "ended": summary.ended.as_ref().map(|(time, _)| time),
    });
    let rest = json!({
        "replay_of": started.and_then(|(_, started)| started.replay_of()), "usage": summary.usage, "hosts": summary.hosts, "spend": summary.models, "denied": summary.denied, "denials": summary.denials,
        "episodes": summary.episodes, "changes": summary.changes, "paused": summary.is_paused,
        "logs": summary.logs, "outputs": summary.outputs, "skipped_outputs": summary.skipped,
    });
    for part in [json!(started.map(|(_, started)| started)), json!(ending), json!(launched), rest] {
        if let (Value::Object(whole), Value::Object(part)) = (&mut overview, part) {
            whole.extend(part);
        }
    }
    overview
}
