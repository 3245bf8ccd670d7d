//! A run's evidence as one archive: `seal.json` and `journal.jsonl`, and with content the blobs and snapshots.

use std::{collections::BTreeSet, io::Write, path::Path};

use openchia_protocol::{
    Digest,
    evidence::{Blob, seal},
    tree::Tree,
};

use super::{
    archive::{Archive, Writer},
    verify::Evidence,
};
use crate::{Result, home::Home, package::snapshot};

/// What to put in beside the seal and the journal.
#[derive(Default)]
pub struct Content {
    pub blobs: Vec<Blob>,
    pub snapshots: Vec<Digest>,
}

/// Returns how many blobs and snapshots are no longer kept, and so were left out.
pub fn export(home: &Home, evidence: &Evidence, content: &Content, to: impl Write) -> Result<usize> {
    let (mut archive, mut seen, mut absent) = (Writer::new(to), BTreeSet::new(), 0);
    for (name, part) in
        evidence.seal.iter().map(|seal| (seal::FILE_NAME, seal)).chain([(seal::JOURNAL_FILE_NAME, &evidence.journal)])
    {
        archive.named(name, part.bytes, part.open()?)?;
    }
    for blob in content.blobs.iter().filter(|blob| blob.bytes > 0 && seen.insert(blob.digest)) {
        match evidence.blobs.open(*blob) {
            Ok(bytes) => archive.blob(*blob, bytes)?,
            Err(_) => absent += 1,
        }
    }
    for digest in content.snapshots.iter().collect::<BTreeSet<_>>() {
        match evidence.snapshot(*digest)? {
            Some(tree) => archive.tree(&tree, |_, digest| evidence.blobs.places[&digest].open())?,
            None => absent += usize::from(!archive.snapshot(home, *digest)?),
        }
    }
    archive.finish().map(|()| absent)
}

pub fn open(path: &Path) -> Result<Evidence> {
    let names = [(seal::FILE_NAME, seal::MAX_BYTES), (seal::JOURNAL_FILE_NAME, u64::MAX)];
    let Archive { mut named, blobs, snapshots } = Archive::open(path, ("bundle", "export"), &names)?;
    let journal = named.remove(seal::JOURNAL_FILE_NAME).expect("opening checked it");
    Ok(Evidence {
        expected_id: None,
        seal: named.remove(seal::FILE_NAME),
        journal,
        blobs,
        snapshots,
        is_watched: false,
    })
}

impl Evidence {
    /// A snapshot that a bundle carries, checked against its digest.
    pub fn snapshot(&self, digest: Digest) -> Result<Option<Tree>> {
        snapshot::carried(&self.snapshots, &self.blobs, digest)
    }
}
