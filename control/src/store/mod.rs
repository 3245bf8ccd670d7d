//! Runs as they are kept: journals, blobs, seals and the ledger.

pub mod archive;
pub mod audit;
pub mod blobs;
pub mod bundle;
pub mod gc;
pub mod index;
pub mod journal;
pub mod key;
pub mod ledger;
pub mod live;
pub mod logs;
pub mod recovery;
pub mod verify;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
};

use openchia_protocol::evidence::{Chain, ChainError, MAX_LINE_BYTES, Record, Summary, seal};

use crate::{
    Error, OnFile, Result,
    home::{Home, find_by_prefix},
};

/// One run's folder.
#[derive(Clone, Debug)]
pub struct StoredRun {
    pub id: String,
    pub folder: PathBuf,
}

pub fn runs_folder(home: &Home) -> PathBuf {
    home.records.join("runs")
}

impl StoredRun {
    pub fn at(home: &Home, id: &str) -> Self {
        Self { id: id.into(), folder: runs_folder(home).join(id) }
    }

    /// An id, a unique prefix or `last`.
    pub fn find(home: &Home, name: &str) -> Result<Self> {
        let id = if name.eq_ignore_ascii_case("last") {
            ledger::last_run(home)?
        } else {
            find_by_prefix(&runs_folder(home), name, "run")?
        };
        let run = id.map(|id| Self::at(home, &id)).filter(|run| run.folder.exists());
        run.ok_or_else(|| {
            Error::input(format_args!("there is no run `{name}` in {}", home.records.display()))
                .next("`openchia runs` lists them")
        })
    }

    pub fn journal_file(&self) -> PathBuf {
        self.folder.join(seal::JOURNAL_FILE_NAME)
    }

    /// For what a live run needs and its evidence does not.
    pub fn scratch(&self) -> PathBuf {
        self.folder.join("partial-scratch")
    }

    pub fn seal_file(&self) -> PathBuf {
        self.folder.join(seal::FILE_NAME)
    }

    /// Follows the chain. A live run's last line may still be on its way.
    pub fn read(&self, each: impl FnMut(Record)) -> Result<()> {
        let path = self.journal_file();
        match follow(File::open(&path).on("read", &path)?, each).on("read", &path)? {
            Err(ChainError::Torn { .. }) if !self.seal_file().exists() => Ok(()),
            other => other
                .map_err(|broken| Error::evidence(format_args!("the journal of run {} is damaged: {broken}", self.id))),
        }
    }

    pub fn summary(&self) -> Result<Summary> {
        let mut summary = Summary::default();
        self.read(|record| summary.add(record))?;
        Ok(summary)
    }
}

/// Reads records for as long as their chain holds.
pub fn follow(journal: impl Read, mut each: impl FnMut(Record)) -> io::Result<Result<(), ChainError>> {
    let (mut lines, mut chain) = (Lines::new(journal), Chain::default());
    while let Some(line) = lines.next()? {
        match chain.follow(line) {
            Ok(record) => each(record),
            Err(broken) => return Ok(Err(broken)),
        }
    }
    Ok(Ok(()))
}

/// Lines with their newline. One that is too long comes cut short, and so fails as torn.
pub struct Lines<R> {
    reader: BufReader<R>,
    line: Vec<u8>,
}

impl<R: Read> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, reader), line: Vec::new() }
    }

    #[allow(clippy::should_implement_trait, reason = "each line borrows the reader")]
    pub fn next(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        (&mut self.reader).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut self.line)?;
        Ok(Some(&self.line[..]).filter(|line| !line.is_empty()))
    }
}
