//! Reads a sandbox's stdout, stderr and outputs, while the run is live and afterwards.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    sync::Arc,
};

use openchia_protocol::evidence::{Blob, EpisodeSummary, LogStream, MAIN_SANDBOX, Summary};

use super::{StoredRun, blobs::Blobs};
use crate::{Error, Result, home::if_present};

/// The file in which a stream is kept while it is open.
pub fn file_name(stream: LogStream, sandbox: &str) -> String {
    if sandbox == MAIN_SANDBOX { stream.to_string() } else { format!("{stream}.{sandbox}") }
}

/// What a run's journal names, and where it is. Making one reads the whole journal.
pub struct Kept {
    pub summary: Summary,
    blobs: Blobs,
    outputs: HashMap<String, Blob>,
}

impl Kept {
    pub fn of(run: &StoredRun) -> Result<Arc<Self>> {
        let summary = run.summary()?;
        let outputs = summary.outputs.iter().map(|output| (output.path.clone(), output.content)).collect();
        Ok(Arc::new(Self { summary, outputs, blobs: Blobs::of_run(&run.folder)? }))
    }

    pub fn sandbox_named(&self, child: &str) -> Result<String> {
        Ok(episode_named(&self.summary, child)?.sandbox.clone())
    }

    pub fn output(&self, path: &str, offset: u64) -> Option<Result<Box<dyn Read + Send>>> {
        Some(self.blobs.open_from(*self.outputs.get(path)?, offset))
    }

    pub fn result(&self, most_bytes: u64) -> Option<serde_json::Value> {
        self.blobs.json(self.summary.result.filter(|it| it.bytes <= most_bytes)?)
    }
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

/// What a stream has beyond `offset`: from its own file while it is open, and else from what is `kept`, if that is given.
pub fn unread(
    run: &StoredRun,
    (sandbox, stream): (&str, LogStream),
    offset: u64,
    kept: Option<impl FnOnce() -> Result<Arc<Kept>>>,
) -> Result<Box<dyn Read + Send>> {
    if let Some(mut file) = if_present(File::open(run.folder.join(file_name(stream, sandbox))))? {
        file.seek(SeekFrom::Start(offset.min(file.metadata()?.len())))?;
        return Ok(Box::new(file));
    }
    let Some(kept) = kept.map(|find| find()).transpose()? else { return Ok(Box::new(io::empty())) };
    let logs = kept.summary.episode(sandbox).map_or(&kept.summary.logs, |episode| &episode.logs);
    logs.get(&stream).map_or(Ok(Box::new(io::empty())), |blob| kept.blobs.open_from(*blob, offset))
}
