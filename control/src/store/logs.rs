//! Reads a sandbox's stdout or stderr, while the run is live and afterwards.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use openchia_protocol::evidence::{LogStream, MAIN_SANDBOX};

use super::{StoredRun, blobs::Blobs};
use crate::{Error, Result, home::if_present};

/// The file in which a stream is kept while it is open.
pub fn file_name(stream: LogStream, sandbox: &str) -> String {
    if sandbox == MAIN_SANDBOX { stream.to_string() } else { format!("{stream}.{sandbox}") }
}

/// Checks that the run has a child of that name. Without one it is the first sandbox.
pub fn sandbox_named(run: &StoredRun, child: Option<String>) -> Result<String> {
    match child {
        Some(name) if run.summary()?.episode(&name).is_none() => {
            Err(Error::input(format_args!("run {} has no Episode named `{name}`", run.id))
                .next("`openchia evidence` lists them"))
        }
        other => Ok(other.unwrap_or(MAIN_SANDBOX.into())),
    }
}

/// What a stream has beyond `offset`: from its own file while it is open and, if it `may_be_closed`, else from the blobs.
pub fn unread(
    run: &StoredRun,
    sandbox: &str,
    stream: LogStream,
    offset: u64,
    may_be_closed: bool,
) -> Result<Box<dyn Read + Send>> {
    if let Some(mut file) = if_present(File::open(run.folder.join(file_name(stream, sandbox))))? {
        file.seek(SeekFrom::Start(offset.min(file.metadata()?.len())))?;
        return Ok(Box::new(file));
    }
    let summary = may_be_closed.then(|| run.summary()).transpose()?.unwrap_or_default();
    let Some(blob) = summary.episode(sandbox).map_or(&summary.logs, |episode| &episode.logs).get(&stream) else {
        return Ok(Box::new(io::empty()));
    };
    Blobs::of_run(&run.folder)?.open_from(*blob, offset)
}
