//! A run's content, by digest.
//!
//! Small blobs are appended to one pack, since a file for each would cost more than the request.
//! A pack is a header, then for each blob its digest, its length and its bytes.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use openchia_broker::Sink;
use openchia_protocol::{Digest, Hasher, evidence::Blob};

use crate::{
    Error, OnFile, Result,
    home::{if_present, in_private_folder, names_in, open_log, random_id},
    lock,
};

pub const PACK: &str = "blobs.pack";
pub const LARGE: &str = "blobs";
const HEADER: &[u8; 16] = b"openchia pack 1\n";
/// A stream is held in memory up to this size, and then gets a file.
const SMALL_BYTES: usize = 64 << 10;
/// Enough to catch a loop's repeats without growing with the run.
const REMEMBERED: usize = 2048;

pub struct BlobWriter {
    folder: PathBuf,
    /// False when the operator keeps digests only.
    keeps_content: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pack: Option<(File, u64)>,
    synced_pack_bytes: u64,
    recent: HashSet<Digest>,
    unsynced: HashSet<PathBuf>,
}

impl BlobWriter {
    pub fn new(folder: &Path, keeps_content: bool) -> Arc<Self> {
        Arc::new(Self { folder: folder.into(), keeps_content, state: Mutex::default() })
    }

    pub fn keep(&self, content: &[u8]) -> io::Result<Blob> {
        let blob = Blob::of(content);
        self.pack(blob, if self.keeps_content { content } else { &[] }).map(|()| blob)
    }

    fn pack(&self, blob: Blob, content: &[u8]) -> io::Result<()> {
        let mut state = lock(&self.state);
        if content.is_empty() || state.recent.contains(&blob.digest) {
            return Ok(());
        }
        let (pack, length) = match &mut state.pack {
            Some(open) => open,
            closed => closed.insert((open_log(&self.folder.join(PACK))?, 0)),
        };
        let entry =
            [if *length == 0 { &HEADER[..] } else { &[] }, &blob.digest.0, &blob.bytes.to_be_bytes(), content].concat();
        // Half an entry would hide every later one.
        pack.write_all(&entry).inspect_err(|_| drop(pack.set_len(*length)))?;
        *length += entry.len() as u64;
        if state.recent.len() == REMEMBERED {
            state.recent.clear();
        }
        state.recent.insert(blob.digest);
        Ok(())
    }

    pub fn sink(self: &Arc<Self>) -> BlobSink {
        BlobSink {
            writer: self.clone(),
            keeps: self.keeps_content,
            hasher: Hasher::default(),
            bytes: 0,
            held: Vec::new(),
            name: None,
            file: None,
            partial: None,
        }
    }

    /// Outputs are what the run is for, so they are kept under any setting.
    pub fn output_sink(self: &Arc<Self>) -> BlobSink {
        BlobSink { keeps: true, ..self.sink() }
    }

    /// A sink that is on disk under `name` from its first byte, so that it can be followed and outlives a crash.
    pub fn named_sink(self: &Arc<Self>, name: &str) -> BlobSink {
        BlobSink { name: Some(self.folder.join(name)), ..self.sink() }
    }

    /// Takes over a whole file as a blob.
    pub fn adopt(&self, file: &Path, blob: Blob) -> io::Result<()> {
        let place = self.folder.join(LARGE).join(blob.digest.hex());
        in_private_folder(&place, || fs::rename(file, &place))?;
        lock(&self.state).unsynced.extend([self.folder.join(LARGE), place]);
        Ok(())
    }

    /// The files that are not yet known to be on disk.
    pub fn take_unsynced(&self) -> impl Iterator<Item = io::Result<File>> + use<> {
        let mut state = lock(&self.state);
        let State { pack, synced_pack_bytes, .. } = &mut *state;
        let pack = pack.as_ref().filter(|(_, length)| std::mem::replace(synced_pack_bytes, *length) < *length);
        let pack = pack.map(|(pack, _)| pack.try_clone());
        pack.into_iter().chain(std::mem::take(&mut state.unsynced).into_iter().map(File::open))
    }
}

pub struct BlobSink {
    writer: Arc<BlobWriter>,
    keeps: bool,
    hasher: Hasher,
    bytes: u64,
    held: Vec<u8>,
    name: Option<PathBuf>,
    file: Option<File>,
    partial: Option<Partial>,
}

impl BlobSink {
    pub fn fill(mut self, mut content: impl Read) -> io::Result<Blob> {
        let mut buffer = vec![0; 128 << 10];
        while let length @ 1.. = content.read(&mut buffer)? {
            self.write(&buffer[..length])?;
        }
        Box::new(self).finish()
    }
}

/// Content that was cut off is named by no record, so nothing else would ever remove it.
struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Sink for BlobSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.bytes += bytes.len() as u64;
        if !self.keeps {
            return Ok(());
        }
        let is_small = self.bytes <= SMALL_BYTES as u64;
        if self.file.is_none() && (self.name.is_some() || !is_small) {
            let partial = || Partial(self.writer.folder.join(format!("partial-{}", random_id())));
            let name = self.name.get_or_insert_with(|| self.partial.insert(partial()).0.clone());
            self.file.insert(open_log(name)?).write_all(&self.held)?;
        }
        if is_small {
            self.held.extend_from_slice(bytes);
        } else {
            self.held = Vec::new();
        }
        self.file.as_mut().map_or(Ok(()), |file| file.write_all(bytes))
    }

    fn finish(self: Box<Self>) -> io::Result<Blob> {
        let blob = Blob { digest: self.hasher.finish(), bytes: self.bytes };
        match self.name.as_ref().filter(|_| self.file.is_some()) {
            Some(name) if self.bytes > SMALL_BYTES as u64 => self.writer.adopt(name, blob)?,
            name => self.writer.pack(blob, &self.held).and_then(|()| name.map_or(Ok(()), fs::remove_file))?,
        }
        Ok(blob)
    }
}

/// A stretch of a file.
#[derive(Clone, Debug)]
pub struct Extent {
    pub file: Arc<PathBuf>,
    pub offset: u64,
    pub bytes: u64,
}

impl Extent {
    pub fn whole(file: PathBuf) -> io::Result<Self> {
        Ok(Self { bytes: fs::metadata(&file)?.len(), file: file.into(), offset: 0 })
    }

    pub fn is_true(&self, digest: Digest) -> Result<bool> {
        Ok(Digest::of_reader(self.open()?)? == digest)
    }

    pub fn check(&self, digest: Digest) -> Result<()> {
        self.is_true(digest)?
            .then_some(())
            .ok_or_else(|| Error::evidence(format_args!("the content {digest} has been changed")))
    }

    pub fn open(&self) -> Result<io::Take<File>> {
        let mut file = File::open(&*self.file).on("read", &*self.file)?;
        file.seek(SeekFrom::Start(self.offset)).on("read", &*self.file)?;
        Ok(file.take(self.bytes))
    }
}

/// Where each blob of a run or a bundle is.
#[derive(Debug, Default)]
pub struct Blobs {
    pub places: HashMap<Digest, Extent>,
    /// Further copies of a blob, which must be true as well.
    pub repeats: Vec<(Digest, Extent)>,
    /// The pack ends in something that is not a whole entry.
    pub is_torn: bool,
}

impl Blobs {
    pub fn of_run(folder: &Path) -> Result<Self> {
        let mut blobs = Self::default();
        let pack = folder.join(PACK);
        if let Some(file) = if_present(File::open(&pack)).on("read", &pack)? {
            match blobs.index_pack(file, pack.clone().into()) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => blobs.is_torn = true,
                other => other.on("read", &pack)?,
            }
        }
        for name in names_in(&folder.join(LARGE))? {
            let digest =
                name.parse().map_err(|_| Error::evidence(format_args!("`{name}` does not belong among the blobs")))?;
            blobs.add(digest, Extent::whole(folder.join(LARGE).join(name))?);
        }
        Ok(blobs)
    }

    pub fn add(&mut self, digest: Digest, extent: Extent) {
        self.repeats.extend(self.places.insert(digest, extent).map(|earlier| (digest, earlier)));
    }

    fn index_pack(&mut self, file: File, path: Arc<PathBuf>) -> io::Result<()> {
        let (size, mut pack) = (file.metadata()?.len(), BufReader::with_capacity(64 << 10, file));
        let (mut header, mut digest, mut length) = ([0; HEADER.len()], Digest::default(), [0; 8]);
        pack.read_exact(&mut header)?;
        let mut offset = HEADER.len() as u64;
        while offset < size {
            pack.read_exact(&mut digest.0).and_then(|()| pack.read_exact(&mut length))?;
            let bytes = u64::from_be_bytes(length);
            offset += 40;
            if header != *HEADER || bytes > size.saturating_sub(offset) {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.add(digest, Extent { file: path.clone(), offset, bytes });
            pack.seek_relative(bytes as i64)?;
            offset += bytes;
        }
        Ok(())
    }

    pub fn has(&self, blob: Blob) -> bool {
        blob.bytes == 0 || self.places.contains_key(&blob.digest)
    }

    pub fn require(&self, blob: Blob) -> Result<()> {
        let absent = || Error::evidence(format_args!("the content {} is not kept here", blob.digest));
        if self.has(blob) {
            Ok(())
        } else {
            Err(absent().next("it was pruned or never kept; a bundle needs `export --with-content`"))
        }
    }

    /// The start of the content, if it is here.
    pub fn excerpt(&self, blob: Blob, most: u64) -> Option<Vec<u8>> {
        let mut content = Vec::new();
        self.open(blob).ok()?.take(most).read_to_end(&mut content).ok().map(|_| content)
    }

    /// Fails at the end of the content if it is not what its digest says.
    pub fn open(&self, blob: Blob) -> Result<impl Read + Send + use<>> {
        self.require(blob)?;
        let content = self.places.get(&blob.digest).map(Extent::open).transpose()?;
        Ok(Checked { content, hasher: Hasher::default(), expected: blob.digest })
    }

    /// From the start it is checked as it is read. From elsewhere it cannot be.
    pub fn open_from(&self, blob: Blob, offset: u64) -> Result<Box<dyn Read + Send>> {
        let Some(Extent { file, offset: start, bytes }) = self.places.get(&blob.digest).filter(|_| offset > 0).cloned()
        else {
            return Ok(Box::new(self.open(blob)?));
        };
        Ok(Box::new(Extent { file, offset: start + offset.min(bytes), bytes: bytes.saturating_sub(offset) }.open()?))
    }

    pub fn read_by_digest(&self, digest: Digest) -> Result<Vec<u8>> {
        self.read(Blob { digest, bytes: u64::from(digest != Digest::of([])) })
    }

    pub fn json(&self, blob: Blob) -> Option<serde_json::Value> {
        serde_json::from_slice(&self.read(blob).ok()?).ok()
    }

    pub fn read(&self, blob: Blob) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.open(blob)?.read_to_end(&mut content)?;
        Ok(content)
    }
}

struct Checked {
    content: Option<io::Take<File>>,
    hasher: Hasher,
    expected: Digest,
}

impl Read for Checked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.content.as_mut().map_or(Ok(0), |content| content.read(buffer))?;
        self.hasher.update(&buffer[..length]);
        if length == 0 && !buffer.is_empty() && self.hasher.finish() != self.expected {
            return Err(io::Error::other(format!("the content {} has been changed", self.expected)));
        }
        Ok(length)
    }
}
