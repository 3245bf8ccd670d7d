//! Reads a sandbox's stdout or stderr, while the run is live and afterwards.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use openchia_protocol::evidence::{EpisodeSummary, LogStream, MAIN_SANDBOX, Summary};

use super::{StoredRun, blobs::Blobs};
use crate::{Error, Result, home::if_present};

/// The file in which a stream is kept while it is open.
pub fn file_name(stream: LogStream, sandbox: &str) -> String {
    if sandbox == MAIN_SANDBOX { stream.to_string() } else { format!("{stream}.{sandbox}") }
}

/// Without a child's name it is the first sandbox.
pub fn sandbox_named(run: &StoredRun, child: Option<String>) -> Result<String> {
    let Some(name) = child else { return Ok(MAIN_SANDBOX.into()) };
    Ok(episode_named(&run.summary()?, &name)?.sandbox.clone())
}

/// By its sandbox's name, or by its `local_id` if it was started once.
pub fn episode_named<'a>(summary: &'a Summary, name: &str) -> Result<&'a EpisodeSummary> {
    let is_meant = |it: &&EpisodeSummary| it.sandbox == name || it.began.local_id.to_string() == name;
    match summary.episodes.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => {
            Err(Error::input(format_args!("the run has no Episode named `{name}`"))
                .next("`openchia evidence` lists them"))
        }
        [.., last] => Err(Error::input(format_args!("`{name}` was started more than once"))
            .next(format_args!("name one start, such as the last: {}", last.sandbox))),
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
