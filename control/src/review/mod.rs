//! A run's evidence, read for people.

pub mod difference;
pub mod package;
pub mod report;
pub mod transcript;
pub mod versions;

use ed25519_dalek::VerifyingKey;
use openchia_protocol::evidence::{Exchange, Exchanges, Kind, Record, Started, Summary};

use crate::{
    Error, Result,
    store::verify::{Evidence, Verified},
};

pub struct Reviewed {
    pub evidence: Evidence,
    pub summary: Summary,
    pub exchanges: Exchanges,
    /// Evidence that does not verify is still shown, as far as it can be read.
    pub verdict: Result<Verified>,
}

impl Reviewed {
    pub fn of(evidence: Evidence, trusted: &[VerifyingKey]) -> Result<Self> {
        fn add((summary, exchanges): &mut (Summary, Exchanges), record: Record) {
            exchanges.add(&record);
            summary.add(record);
        }
        let mut read = Default::default();
        let verdict = evidence.verify(trusted, |record| add(&mut read, record));
        if verdict.is_err() {
            read = Default::default();
            let _ = crate::store::follow(evidence.journal.open()?, |record| add(&mut read, record))?;
        }
        let (summary, exchanges) = read;
        if summary.started.is_none() {
            return Err(verdict.err().unwrap_or_else(|| Error::evidence("the journal is empty")));
        }
        Ok(Self { evidence, summary, exchanges, verdict })
    }

    pub fn started(&self) -> &Started {
        &self.summary.started.as_ref().expect("it was checked on reading").1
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
