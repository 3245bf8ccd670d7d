//! JSON Lines in which each line names the digest of the one before.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Digest;

pub const MAX_LINE_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Entry<E> {
    pub seq: u64,
    /// The digest of the previous line's stored bytes, newline included. Zeros on the first line.
    pub prev: Digest,
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// Absent on entries about more than one sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    pub event: E,
}

/// The end of a chain, which fixes all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Head {
    pub records: u64,
    pub last: Digest,
}

#[derive(Debug, thiserror::Error)]
pub enum ChainError {
    #[error("record {seq} cannot be read: {cause}")]
    Unreadable { seq: u64, cause: serde_json::Error },
    #[error("record {seq} is cut short")]
    Torn { seq: u64 },
    #[error("record {found} stands where record {seq} should")]
    Misplaced { seq: u64, found: u64 },
    #[error("record {} was changed, or record {seq} no longer names it", seq.saturating_sub(1))]
    Unlinked { seq: u64 },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Chain(pub Head);

impl Chain {
    /// The next entry and its line. The chain moves on only with [`Chain::advance`], once that is stored.
    pub fn next<E: Serialize>(&self, time: Timestamp, sandbox: Option<&str>, event: E) -> (Entry<E>, Vec<u8>) {
        let entry = Entry { seq: self.0.records, prev: self.0.last, time, sandbox: sandbox.map(Into::into), event };
        let mut line = Vec::with_capacity(1024);
        serde_json::to_writer(&mut line, &entry).expect("entries are plain data");
        line.push(b'\n');
        (entry, line)
    }

    pub fn advance(&mut self, line: &[u8]) {
        self.0 = Head { records: self.0.records + 1, last: Digest::of(line) };
    }

    /// Reads a stored line, and checks that it comes next.
    pub fn follow<E: DeserializeOwned>(&mut self, line: &[u8]) -> Result<Entry<E>, ChainError> {
        let seq = self.0.records;
        if !line.ends_with(b"\n") {
            return Err(ChainError::Torn { seq });
        }
        let entry: Entry<E> = serde_json::from_slice(line).map_err(|cause| ChainError::Unreadable { seq, cause })?;
        if entry.seq != seq {
            return Err(ChainError::Misplaced { seq, found: entry.seq });
        }
        if entry.prev != self.0.last {
            return Err(ChainError::Unlinked { seq });
        }
        self.advance(line);
        Ok(entry)
    }
}
