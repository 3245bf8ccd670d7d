//! A run's evidence as one tar file. It is read in place: nothing in it is ever unpacked.
//!
//! `seal.json` and `journal.jsonl` are at its root. With content it also has `blobs/DIGEST`, and for
//! the package and each input `snapshots/DIGEST`, a JSON list of paths whose files are among the blobs.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::Path,
    sync::Arc,
};

use openchia_protocol::{
    Digest,
    evidence::{Blob, seal},
    tree::{Node, Tree},
};

use super::{
    blobs::{Blobs, Extent},
    verify::Evidence,
};
use crate::{Error, OnFile, Result, home::Home, package::snapshot};

const MAX_ENTRIES: usize = 2_000_000;
const MAX_LISTING_BYTES: u64 = 256 << 20;

pub fn append<W: Write>(archive: &mut tar::Builder<W>, name: &str, bytes: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_ustar();
    header.set_size(bytes);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    archive.append_data(&mut header, name, content)
}

/// What to put in beside the seal and the journal.
#[derive(Default)]
pub struct Content {
    pub blobs: Vec<Blob>,
    pub snapshots: Vec<Digest>,
}

/// Returns how many blobs and snapshots are no longer kept, and so were left out.
pub fn export(home: &Home, evidence: &Evidence, content: &Content, to: impl Write) -> Result<usize> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(256 << 10, to));
    for (name, part) in
        evidence.seal.iter().map(|seal| (seal::FILE_NAME, seal)).chain([(seal::JOURNAL_FILE_NAME, &evidence.journal)])
    {
        append(&mut archive, name, part.bytes, part.open()?)?;
    }
    let (mut written, mut absent) = (BTreeSet::new(), 0);
    for blob in content.blobs.iter().filter(|blob| blob.bytes > 0 && written.insert(blob.digest)) {
        match evidence.blobs.open(*blob) {
            Ok(bytes) => append(&mut archive, &format!("blobs/{}", blob.digest.hex()), blob.bytes, bytes)?,
            Err(_) => absent += 1,
        }
    }
    for digest in content.snapshots.iter().collect::<BTreeSet<_>>() {
        let folder = snapshot::folder(home, *digest);
        let Some(tree) = Tree::scan(&folder).ok().filter(|tree| tree.digest() == *digest) else {
            absent += 1;
            continue;
        };
        let listing = tree.to_listing();
        append(&mut archive, &format!("snapshots/{}", digest.hex()), listing.len() as u64, &listing[..])?;
        for (path, node) in &tree.0 {
            if let Node::File { digest, .. } = node
                && written.insert(*digest)
            {
                let file = File::open(folder.join(path)).on("read", folder.join(path))?;
                append(&mut archive, &format!("blobs/{}", digest.hex()), file.metadata()?.len(), file)?;
            }
        }
    }
    archive.into_inner()?.flush()?;
    Ok(absent)
}

pub fn open(path: &Path) -> Result<Evidence> {
    let refuse = |problem: &dyn std::fmt::Display| {
        Error::evidence(format_args!("{} is not a bundle: {problem}", path.display()))
            .next("get it again, as `openchia export` wrote it")
    };
    let file = File::open(path).on("read", path)?;
    let (size, shared) = (file.metadata()?.len(), Arc::new(path.to_owned()));
    let (mut seal, mut journal, mut blobs, mut snapshots) = (None, None, Blobs::default(), HashMap::new());
    let mut archive = tar::Archive::new(file);
    let (mut end, unreadable) = (0, |_| refuse(&"it is not a plain tar file, or is cut short"));
    // Raw, so that a long name or an extended header is never read into memory.
    for (index, entry) in archive.entries_with_seek().map_err(unreadable)?.raw(true).enumerate() {
        let entry = entry.map_err(unreadable)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let extent = Extent { file: shared.clone(), offset: entry.raw_file_position(), bytes: entry.size() };
        end = extent.offset.saturating_add(extent.bytes);
        if index == MAX_ENTRIES {
            return Err(refuse(&format_args!("it has more than {MAX_ENTRIES} entries")));
        }
        let digest_under = |folder: &str| {
            name.strip_prefix(folder).and_then(|hex| hex.parse::<Digest>().ok().filter(|digest| digest.hex() == hex))
        };
        let kind = entry.header().entry_type();
        let is_new = match (name.as_str(), digest_under("blobs/"), digest_under("snapshots/")) {
            ("blobs/" | "snapshots/", ..) if kind.is_dir() => true,
            _ if !kind.is_file() => return Err(refuse(&format_args!("`{name}` is not a regular file"))),
            _ if end > size => return Err(refuse(&format_args!("it is cut short in `{name}`"))),
            (seal::FILE_NAME, ..) if extent.bytes <= seal::MAX_BYTES => seal.replace(extent).is_none(),
            (seal::JOURNAL_FILE_NAME, ..) => journal.replace(extent).is_none(),
            (_, Some(digest), _) => blobs.places.insert(digest, extent).is_none(),
            (_, _, Some(digest)) if extent.bytes <= MAX_LISTING_BYTES => snapshots.insert(digest, extent).is_none(),
            _ => return Err(refuse(&format_args!("`{name}` does not belong in it, or is too large"))),
        };
        if !is_new {
            return Err(refuse(&format_args!("it has `{name}` twice")));
        }
    }
    // A cut between two entries would otherwise pass for absent content.
    if size < end.next_multiple_of(512) + 1024 {
        return Err(refuse(&"it is cut short"));
    }
    let (seal, journal) = seal.zip(journal).ok_or_else(|| refuse(&"it lacks seal.json or journal.jsonl"))?;
    Ok(Evidence { expected_id: None, seal: Some(seal), journal, blobs, snapshots })
}

impl Evidence {
    /// A snapshot that a bundle carries, checked against its digest.
    pub fn snapshot(&self, digest: Digest) -> Result<Option<Tree>> {
        let Some(listing) = self.snapshots.get(&digest) else { return Ok(None) };
        let is_whole = |tree: &Tree| {
            tree.0
                .values()
                .all(|node| !matches!(node, Node::File { digest, .. } if !self.blobs.places.contains_key(digest)))
        };
        let tree = Tree::from_listing(io::BufReader::new(listing.open()?))
            .filter(|tree| tree.digest() == digest && is_whole(tree));
        tree.map(Some).ok_or_else(|| Error::evidence(format_args!("the bundle's copy of {digest} has been changed")))
    }
}
