//! The files that one Episode made or was given. Knowing a digest is not enough to read one.

use std::{
    collections::HashSet,
    fs, io,
    path::PathBuf,
    sync::{Arc, Mutex, atomic::AtomicU64},
};

use openchia_broker::Host;
use openchia_protocol::{
    Digest,
    episode::{Handoff, Rejection},
    evidence::{Event, Input},
    text::Name,
    units::Size,
};

use super::{Context, Refusal, spend};
use crate::{OnFile, home::in_private_folder, lock, package::snapshot};

/// So that empty files have a bound too.
const BYTES_PER_FILE: usize = 4096;

pub struct Artifacts {
    context: Arc<Context>,
    held: Mutex<HashSet<Digest>>,
    written: AtomicU64,
    most: Size,
}

impl Artifacts {
    pub fn new(context: Arc<Context>, most: Size) -> Self {
        Self { context, held: Mutex::default(), written: 0.into(), most }
    }

    /// Beside the evidence, which may keep digests only.
    fn file(&self, digest: Digest) -> PathBuf {
        self.context.stage.journal.run.scratch().join(digest.hex())
    }

    pub fn holds(&self, digest: Digest) -> bool {
        lock(&self.held).contains(&digest)
    }

    pub fn receive(&self, handoff: &Handoff) {
        lock(&self.held).extend(handoff.artifacts.values());
    }

    pub(super) fn make(&self, content: &[u8]) -> Result<Digest, Refusal> {
        spend(
            &self.written,
            content.len() + BYTES_PER_FILE,
            self.most.0,
            "bytes of artifacts from one Episode: raise its `limits.output`",
        )?;
        Ok(self.keep(content)?)
    }

    pub fn keep(&self, content: &[u8]) -> io::Result<Digest> {
        let blob = self.context.keep(content)?;
        let file = self.file(blob.digest);
        in_private_folder(&file, || fs::write(&file, content))?;
        lock(&self.held).insert(blob.digest);
        self.context.record(Event::Artifact(blob)).map(|()| blob.digest)
    }

    pub(super) fn read(&self, name: &str) -> Result<Vec<u8>, Refusal> {
        let digest = name.parse().ok().filter(|digest| self.holds(*digest));
        let digest = digest.ok_or_else(|| {
            Rejection::new("artifacts", "has none with that digest that this Episode made or was given")
        })?;
        Ok(fs::read(self.file(digest))?)
    }

    pub fn as_input(&self, role: &Name, digest: Digest) -> crate::Result<Input> {
        snapshot::of_content(&self.context.stage.home, role, fs::read(self.file(digest)).on("read", self.file(digest))?)
    }
}
