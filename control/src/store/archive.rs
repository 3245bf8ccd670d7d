//! The tar files that carry evidence and packages. They are read in place: nothing in one is ever unpacked.
//!
//! Beside a few named files at the root there are `blobs/DIGEST`, and `snapshots/DIGEST`: a JSON list of
//! paths, whose files are among the blobs.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::Path,
    sync::Arc,
};

use openchia_protocol::{Digest, evidence::Blob, tree::Tree};

use super::blobs::{Blobs, Extent};
use crate::{Error, OnFile, Result, home::Home, package::snapshot, terminal::Meter};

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

pub struct Writer<W: Write> {
    archive: tar::Builder<BufWriter<W>>,
    written: BTreeSet<Digest>,
    meter: Meter,
}

impl<W: Write> Writer<W> {
    pub fn new(to: W) -> Self {
        Self {
            archive: tar::Builder::new(BufWriter::with_capacity(256 << 10, to)),
            written: BTreeSet::new(),
            meter: Meter::of_bytes("writing", None),
        }
    }

    pub fn named(&mut self, name: &str, bytes: u64, content: impl Read) -> Result<()> {
        self.meter.add(bytes);
        Ok(append(&mut self.archive, name, bytes, content)?)
    }

    pub fn blob(&mut self, blob: Blob, content: impl Read) -> Result<()> {
        if !self.written.insert(blob.digest) {
            return Ok(());
        }
        self.named(&format!("blobs/{}", blob.digest.hex()), blob.bytes, content)
    }

    /// False if the store no longer has it whole.
    pub fn snapshot(&mut self, home: &Home, digest: Digest) -> Result<bool> {
        let folder = snapshot::folder(home, digest);
        let Some(tree) = Tree::scan(&folder).ok().filter(|tree| tree.digest() == digest) else { return Ok(false) };
        self.tree(&tree, |path, _| Extent::whole(folder.join(path)).on("read", folder.join(path))?.open())
            .map(|()| true)
    }

    pub fn tree(&mut self, tree: &Tree, open: impl Fn(&Path, Digest) -> Result<io::Take<File>>) -> Result<()> {
        let listing = tree.to_listing();
        self.named(&format!("snapshots/{}", tree.digest().hex()), listing.len() as u64, &listing[..])?;
        tree.files().try_for_each(|(path, digest)| {
            open(path, digest).and_then(|content| self.blob(Blob { digest, bytes: content.limit() }, content))
        })
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.archive.into_inner()?.flush()?)
    }
}

#[derive(Default)]
pub struct Archive {
    pub named: HashMap<String, Extent>,
    pub blobs: Blobs,
    pub snapshots: HashMap<Digest, Extent>,
}

impl Archive {
    /// `kind` is what it should be and the command that writes one. It must have all of `names`, each within its size.
    pub fn open(path: &Path, kind: (&str, &str), names: &[(&str, u64)]) -> Result<Self> {
        let refuse = |problem: &dyn std::fmt::Display| {
            Error::evidence(format_args!("{} is not a {}: {problem}", path.display(), kind.0))
                .next(format_args!("get it again, as `openchia {}` wrote it", kind.1))
        };
        let file = File::open(path).on("read", path)?;
        let (size, shared, mut found) = (file.metadata()?.len(), Arc::new(path.to_owned()), Self::default());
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
                name.strip_prefix(folder)
                    .and_then(|hex| hex.parse::<Digest>().ok().filter(|digest| digest.hex() == hex))
            };
            let (kind, is_named) = (
                entry.header().entry_type(),
                names.iter().any(|(known, most)| *known == name && extent.bytes <= *most),
            );
            let is_new = match (name.as_str(), digest_under("blobs/"), digest_under("snapshots/")) {
                ("blobs/" | "snapshots/", ..) if kind.is_dir() => true,
                _ if !kind.is_file() => return Err(refuse(&format_args!("`{name}` is not a regular file"))),
                _ if end > size => return Err(refuse(&format_args!("it is cut short in `{name}`"))),
                _ if is_named => found.named.insert(name.clone(), extent).is_none(),
                (_, Some(digest), _) => found.blobs.places.insert(digest, extent).is_none(),
                (_, _, Some(digest)) if extent.bytes <= MAX_LISTING_BYTES => {
                    found.snapshots.insert(digest, extent).is_none()
                }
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
        match names.iter().find(|(name, _)| !found.named.contains_key(*name)) {
            Some((name, _)) => Err(refuse(&format_args!("it lacks {name}"))),
            None => Ok(found),
        }
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.named[name].open()?.read_to_end(&mut content)?;
        Ok(content)
    }

    pub fn check_blobs(&self) -> Result<()> {
        self.blobs.places.iter().try_for_each(|(digest, place)| place.check(*digest))
    }
}
