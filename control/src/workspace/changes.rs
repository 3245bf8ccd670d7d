//! The workspace of a live run: what it began as, and what its sandboxes have made of it.
//!
//! A sandbox sends single files. Its `.git` never comes back, and nothing that it names is written under that name.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use openchia_protocol::{
    Digest,
    evidence::{Changes, Event, Input, Output},
    layout,
    tree::{Node, Tree},
};

use super::{Origin, patch, screen::screen};
use crate::{
    Error, Result,
    home::Home,
    lock,
    package::snapshot,
    store::{
        blobs::{BlobSink, BlobWriter, Blobs, Extent},
        journal::Journal,
    },
};

const PATCH_NAME: &str = "changes.patch";
const MAX_IGNORE_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct State(Arc<Inner>);

struct Inner {
    home: Home,
    origin: Origin,
    scratch: PathBuf,
    now: Mutex<Now>,
}

#[derive(Clone)]
struct Now {
    tree: Arc<Tree>,
    /// The last that was stored, which has every file that no blob has.
    snapshot: Digest,
    changes: Option<Changes>,
    patch: Option<PathBuf>,
}

/// Takes in one sandbox's changes.
pub struct Collector {
    state: State,
    folder: PathBuf,
    spool: Arc<BlobWriter>,
    /// `None` for what was removed.
    changed: Mutex<BTreeMap<PathBuf, Option<Node>>>,
}

impl State {
    pub fn new(home: &Home, origin: &Origin, scratch: PathBuf) -> Self {
        let now = Now { tree: origin.tree.clone(), snapshot: origin.snapshot, changes: None, patch: None };
        Self(Arc::new(Inner { home: home.clone(), origin: origin.clone(), scratch, now: now.into() }))
    }

    pub fn snapshot(&self) -> Digest {
        lock(&self.0.now).snapshot
    }

    pub fn diff_input(&self) -> Result<Input> {
        let patch = lock(&self.0.now).patch.as_ref().map(std::fs::read).transpose()?;
        snapshot::of_content(
            &self.0.home,
            &layout::DIFF_INPUT.parse().expect("it is a name"),
            patch.unwrap_or_default(),
        )
    }

    pub fn collector(&self, sandbox: &str) -> Arc<Collector> {
        let folder = self.0.scratch.join(format!("changes-{sandbox}"));
        Arc::new(Collector {
            state: self.clone(),
            spool: BlobWriter::new(&folder, true),
            folder,
            changed: Mutex::default(),
        })
    }

    /// Goes on from where a child of an earlier run left the workspace.
    pub fn adopt(&self, earlier: &Changes, evidence: &Arc<BlobWriter>) -> Result<Changes> {
        let digest = earlier.snapshot.ok_or_else(|| Error::evidence("the workspace was not kept"))?;
        self.advance(snapshot::open(&self.0.home, digest)?, digest, &Blobs::default(), true, evidence)
    }

    /// `stored` and `blobs` have the files of `tree` between them.
    fn advance(
        &self,
        tree: Tree,
        stored: Digest,
        blobs: &Blobs,
        is_kept: bool,
        evidence: &Arc<BlobWriter>,
    ) -> Result<Changes> {
        let Inner { home, origin, scratch, now } = &*self.0;
        let none = Blobs::default();
        let sources = [(origin.snapshot, &none), (stored, blobs)]
            .map(|(digest, blobs)| Files { folder: snapshot::folder(home, digest), blobs });
        let (file, files) =
            patch::write(scratch, origin.commit.as_deref(), (&origin.tree, &sources[0]), (&tree, &sources[1]))?;
        let snapshot = if is_kept { snapshot::derive(home, stored, tree.clone(), blobs)? } else { stored };
        let patch = evidence.output_sink().fill(std::fs::File::open(&file)?)?;
        let changes = Changes { patch, files, snapshot: is_kept.then_some(snapshot) };
        *lock(now) = Now { tree: tree.into(), snapshot, changes: Some(changes.clone()), patch: Some(file) };
        Ok(changes)
    }

    /// Puts the patch among the run's outputs, under a name that the program did not take.
    pub fn deliver(&self, journal: &Journal) -> io::Result<()> {
        let Some(changes) = lock(&self.0.now).changes.clone().filter(|changes| changes.files > 0) else {
            return Ok(());
        };
        let names = (0..).map(|tries| "_".repeat(tries) + PATCH_NAME);
        let path = journal.with_summary(|summary| {
            names
                .into_iter()
                .find(|name| !summary.outputs.iter().any(|output| Path::new(&output.path).starts_with(name)))
        });
        journal.record(
            None,
            Event::Output(Output {
                path: path.expect("the names never run out"),
                executable: false,
                content: changes.patch,
            }),
        )
    }
}

/// Where the files of one version of the workspace are.
pub(super) struct Files<'a> {
    folder: PathBuf,
    blobs: &'a Blobs,
}

impl Files<'_> {
    pub fn find(&self, path: &Path, digest: Digest) -> Result<Option<Extent>> {
        match self.blobs.places.get(&digest) {
            Some(extent) => Ok(Some(extent.clone())),
            None if digest == Digest::of([]) => Ok(None),
            None => Ok(Some(Extent::whole(self.folder.join(path))?)),
        }
    }
}

impl Collector {
    pub fn sink(&self) -> BlobSink {
        self.spool.sink()
    }

    pub fn add(&self, path: PathBuf, node: Option<Node>) {
        lock(&self.changed).insert(path, node);
    }

    /// Returns the run's changes so far, and the paths that were left out of them for where they lead.
    pub fn settle(&self, is_kept: bool, evidence: &Arc<BlobWriter>) -> Result<(Changes, Vec<PathBuf>)> {
        let (before, blobs) = (lock(&self.state.0.now).clone(), Blobs::of_run(&self.folder)?);
        let files = Files { folder: snapshot::folder(&self.state.0.home, before.snapshot), blobs: &blobs };
        let read = |path: &Path, digest| {
            let mut text = Vec::new();
            files
                .find(path, digest)
                .ok()??
                .open()
                .ok()?
                .take(MAX_IGNORE_BYTES)
                .read_to_end(&mut text)
                .ok()
                .map(|_| text)
        };
        let (tree, left_out) = screen(&before.tree, std::mem::take(&mut *lock(&self.changed)), read);
        let changes = self.state.advance(tree, before.snapshot, &blobs, is_kept, evidence)?;
        let _ = std::fs::remove_dir_all(&self.folder);
        Ok((changes, left_out))
    }
}
