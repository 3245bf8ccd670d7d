//! Spares hashing a file again while its inode, size and change time stay the same.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use openchia_protocol::Digest;
use serde::{Deserialize, Serialize};

use crate::{
    OnFile, Result,
    home::{Home, if_present, read_cache, write_cache},
};

/// A file changed this recently could change again within one tick of a coarse clock.
const SETTLED_SECONDS: i64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn of_path(path: &Path) -> Result<Option<Self>> {
        Ok(if_present(fs::metadata(path)).on("read", path)?.as_ref().map(Self::of))
    }
}

/// The digests of one folder's files. Saving keeps only those that were asked for.
pub struct Digests {
    file: PathBuf,
    known: Option<HashMap<Stamp, Digest>>,
    used: HashMap<Stamp, Digest>,
}

impl Digests {
    pub fn new(home: &Home, subject: &Path) -> Self {
        let subject = std::path::absolute(subject).unwrap_or_default();
        let file = home.cache("digests").join(Digest::of(subject.as_os_str().as_encoded_bytes()).short());
        Self { file, known: None, used: HashMap::new() }
    }

    pub fn of(&mut self, path: &Path, metadata: &Metadata) -> Result<Digest> {
        let stamp = Stamp::of(metadata);
        let digest = match self.known.get_or_insert_with(|| read_cache(&self.file).unwrap_or_default()).get(&stamp) {
            Some(digest) => *digest,
            None => File::open(path).and_then(Digest::of_reader).on("read", path)?,
        };
        if stamp.changed.0 + SETTLED_SECONDS <= Timestamp::now().as_second() {
            self.used.insert(stamp, digest);
        }
        Ok(digest)
    }

    pub fn save(self) {
        if self.known.is_some_and(|known| known != self.used) {
            write_cache(&self.file, &self.used);
        }
    }
}
