//! One chained, signed log for the home, so that a deleted run or approval shows.
//!
//! Each line is a journal entry whose last member, `sig`, signs the stored bytes before it.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use jiff::Timestamp;
use openchia_protocol::{
    Digest,
    evidence::{Approval, Chain, Entry, Head, seal::key_id},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Lines, key};
use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, if_present, open_log},
};

const SIGNATURE_LABEL: &[u8] = b"openchia ledger 1\n";
const SIGNATURE_OPENING: &[u8] = b",\"sig\":\"";
const SIGNATURE_CLOSING: &[u8] = b"\"}\n";
const SIGNATURE_BYTES: usize = SIGNATURE_OPENING.len() + 88 + SIGNATURE_CLOSING.len();
/// More than any line.
const TAIL_BYTES: u64 = 16 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "LedgerFact")]
pub enum Fact {
    Approved(Approval),
    Revoked {
        package: Digest,
        by: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Declined {
        package: Digest,
        by: String,
        reason: Option<String>,
    },
    KeyRotated {
        new_key: Digest,
    },
    Started {
        run: String,
        package: Digest,
    },
    Sealed {
        run: String,
        seal: Digest,
    },
    /// `gc` removed the run.
    Removed {
        run: String,
    },
    /// Only in a checkpoint: the ledger had this head.
    Checkpoint(Head),
}

pub struct Ledger {
    file: PathBuf,
    pub(crate) key: SigningKey,
}

pub fn file(home: &Home) -> PathBuf {
    home.records.join("ledger-1.jsonl")
}

impl Ledger {
    pub async fn open(home: &Home, config: &Config) -> Result<Self> {
        Ok(Self { file: file(home), key: key::signing_key(home, config).await? })
    }

    pub fn public_key(&self) -> VerifyingKey {
        self.key.verifying_key()
    }

    /// Returns the file, for a caller that needs the line on disk.
    pub fn append(&self, fact: Fact) -> Result<File> {
        let append = || {
            let mut file = open_log(&self.file)?;
            file.lock()?;
            let line = self.signed_line(Chain(repaired_head(&file)?), fact);
            file.write_all(&line).and_then(|()| file.unlock()).map(|()| file)
        };
        append().on("write", &self.file)
    }

    /// A signed line that names the ledger's present end.
    pub fn checkpoint(&self) -> Result<Vec<u8>> {
        let head = open_log(&self.file)
            .and_then(|file| file.lock().and_then(|()| repaired_head(&file)))
            .on("read", &self.file)?;
        Ok(self.signed_line(Chain::default(), Fact::Checkpoint(head)))
    }

    /// The old key vouches for the new one, and stays trusted for what it signed.
    pub fn rotate_key(&mut self, home: &Home) -> Result<()> {
        let new_key = key::generate();
        self.append(Fact::KeyRotated { new_key: key_id(&new_key.verifying_key()) })?.sync_data()?;
        key::install(home, &new_key)?;
        self.key = new_key;
        Ok(())
    }

    fn signed_line(&self, chain: Chain, fact: Fact) -> Vec<u8> {
        let (_, line) = chain.next(Timestamp::now(), None, fact);
        let body = &line[..line.len() - "}\n".len()];
        let signature = BASE64_STANDARD.encode(self.key.sign(&[SIGNATURE_LABEL, body].concat()).to_bytes());
        [body, SIGNATURE_OPENING, signature.as_bytes(), SIGNATURE_CLOSING].concat()
    }
}

pub fn is_signed(line: &[u8], trusted: &[VerifyingKey]) -> bool {
    let check = || {
        let (body, rest) = line.split_at_checked(line.len().checked_sub(SIGNATURE_BYTES)?)?;
        let signature =
            BASE64_STANDARD.decode(rest.strip_prefix(SIGNATURE_OPENING)?.strip_suffix(SIGNATURE_CLOSING)?).ok()?;
        let (signature, message) = (Signature::from_slice(&signature).ok()?, [SIGNATURE_LABEL, body].concat());
        trusted.iter().find(|key| key.verify_strict(&message, &signature).is_ok())
    };
    check().is_some()
}

/// The last `most` bytes, and where they start.
fn tail(file: &File, most: u64) -> io::Result<(u64, Vec<u8>)> {
    let length = file.metadata()?.len();
    let start = length.saturating_sub(most);
    let mut bytes = vec![0; (length - start) as usize];
    file.read_exact_at(&mut bytes, start)?;
    Ok((start, bytes))
}

/// Drops the half line that a crash or a full disk can leave.
fn repaired_head(file: &File) -> io::Result<Head> {
    let (start, bytes) = tail(file, TAIL_BYTES)?;
    let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
    if whole == 0 && start > 0 {
        return Err(io::Error::other("its end is not a ledger's"));
    }
    if whole < bytes.len() {
        file.set_len(start + whole as u64)?;
    }
    let Some(line) = bytes[..whole].split_inclusive(|byte| *byte == b'\n').next_back() else {
        return Ok(Head::default());
    };
    let last: Entry<serde::de::IgnoredAny> = serde_json::from_slice(line)?;
    Ok(Head { records: last.seq + 1, last: Digest::of(line) })
}

pub fn last_run(home: &Home) -> Result<Option<String>> {
    let path = file(home);
    let Some(file) = if_present(File::open(&path)).on("read", &path)? else { return Ok(None) };
    let mut most = TAIL_BYTES;
    loop {
        let (start, bytes) = tail(&file, most).on("read", &path)?;
        let mut facts =
            bytes.rsplit(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Entry<Fact>>(line).ok());
        let run = facts.find_map(|entry| if let Fact::Started { run, .. } = entry.event { Some(run) } else { None });
        if run.is_some() || start == 0 {
            return Ok(run);
        }
        most *= 8;
    }
}

pub fn has_started(home: &Home, run: &str) -> Result<bool> {
    let mut found = super::StoredRun::at(home, run).journal_file().metadata().is_ok_and(|journal| journal.len() > 0);
    if !found {
        read(home, &mut Position::default(), |entry, _| {
            found |= matches!(entry.event, Fact::Started { run: started, .. } if started == run);
            Ok(())
        })?;
    }
    Ok(found)
}

/// Where a reader has got to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub offset: u64,
    pub chain: Chain,
}

/// Follows the chain from a position to the last whole line.
pub fn read(home: &Home, from: &mut Position, mut each: impl FnMut(Entry<Fact>, &[u8]) -> Result<()>) -> Result<()> {
    let path = file(home);
    let Some(mut file) = if_present(File::open(&path)).on("read", &path)? else { return Ok(()) };
    file.seek(SeekFrom::Start(from.offset)).on("read", &path)?;
    let mut lines = Lines::new(file);
    while let Some(line) = lines.next().on("read", &path)?.filter(|line| line.ends_with(b"\n")) {
        let entry = from
            .chain
            .follow(line)
            .map_err(|broken| Error::evidence(format_args!("the ledger is damaged: {broken}")))?;
        from.offset += line.len() as u64;
        each(entry, line)?;
    }
    Ok(())
}
