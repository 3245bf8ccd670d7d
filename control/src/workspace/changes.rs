//! The workspace of a live run: what it began as, and what its sandboxes have made of it.
//!
//! A sandbox sends single files. Its `.git` never comes back, and nothing that it names is written under that name.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use openchia_protocol::{
    Digest,
    evidence::{Changes, Event, Input, Output},
    layout,
    tree::{Node, Tree},
};

use super::{GIT, Origin, patch};
use crate::{
    Error, Result,
    home::Home,
    lock,
    package::{resolve_link, snapshot},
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

/// Any name that some file system takes for `.git`.
fn is_git(name: &std::ffi::OsStr) -> bool {
    let plain: String = name.to_string_lossy().chars().filter(char::is_ascii).collect::<String>().to_lowercase();
    plain.split(['\\', ':']).any(|part| [GIT, "git~1"].contains(&part.trim_end_matches([' ', '.'])))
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
        let (mut changed, mut left_out) = (std::mem::take(&mut *lock(&self.changed)), Vec::new());
        left_out.extend(changed.extract_if(.., |path, _| path.iter().any(is_git)).map(|(path, _)| path));

        // Folders are made again from the files, but for those that git itself needs.
        let is_kept_as_is = |(path, node): &(&PathBuf, &Node)| {
            !changed.contains_key(*path) && (**node != Node::Folder || path.starts_with(GIT))
        };
        let unchanged = before.tree.0.iter().filter(is_kept_as_is);
        let mut tree = Tree::default();
        for (path, node) in unchanged.chain(changed.iter().filter_map(|(path, node)| Some((path, node.as_ref()?)))) {
            if tree.add_with_folders(path.clone(), node.clone()).is_none() {
                left_out.push(path.clone());
            }
        }

        let files = Files { folder: snapshot::folder(&self.state.0.home, before.snapshot), blobs: &blobs };
        let mut ignores = Ignores { tree: &tree, files: &files, known: HashMap::new() };
        let ignored: Vec<_> =
            changed.keys().filter(|path| !before.tree.0.contains_key(*path) && ignores.covers(path)).collect();
        ignored.into_iter().for_each(|path| drop(tree.0.remove(path)));
        // One link can change where another leads, so they are looked at until all that remain stay inside.
        while let escaping @ [_, ..] = &escaping_links(&tree, &before.tree)[..] {
            escaping.iter().for_each(|path| drop(tree.0.remove(path)));
            left_out.extend_from_slice(escaping);
        }
        let changes = self.state.advance(tree, before.snapshot, &blobs, is_kept, evidence)?;
        let _ = std::fs::remove_dir_all(&self.folder);
        Ok((changes, left_out))
    }
}

/// Links that lead out of the tree or into `.git`. Where a new one has turned an old one, the new ones go.
fn escaping_links(tree: &Tree, before: &Tree) -> Vec<PathBuf> {
    let links = || tree.0.iter().filter(|(_, node)| matches!(node, Node::Link { .. }));
    let is_new = |(path, node): &(&PathBuf, &Node)| before.0.get(*path) != Some(node);
    let is_unfit = |link: &(&PathBuf, &Node)| match resolve_link(tree, link.0) {
        Some(end) => {
            is_new(link)
                && (end.iter().any(is_git)
                    || link.0.file_name().is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b".gitmodules")))
        }
        None => true,
    };
    let (new, old): (Vec<_>, Vec<_>) = links().filter(is_unfit).partition(is_new);
    let turned: Vec<_> = links().filter(is_new).filter(|_| new.is_empty() && !old.is_empty()).collect();
    [new, turned, old]
        .into_iter()
        .find(|links| !links.is_empty())
        .unwrap_or_default()
        .into_iter()
        .map(|(path, _)| path.clone())
        .collect()
}

/// The tree's own `.gitignore` files, as they are after the changes.
struct Ignores<'a> {
    tree: &'a Tree,
    files: &'a Files<'a>,
    known: HashMap<PathBuf, Gitignore>,
}

impl Ignores<'_> {
    fn covers(&mut self, path: &Path) -> bool {
        let Self { tree, files, known } = self;
        let mut verdict_of = |folder: &Path| {
            let rules = known
                .entry(folder.into())
                .or_insert_with(|| read_ignores(tree, files, folder).unwrap_or_else(Gitignore::empty));
            let verdict = rules.matched_path_or_any_parents(path.strip_prefix(folder).unwrap_or(path), false);
            (!verdict.is_none()).then_some(verdict.is_ignore())
        };
        path.ancestors().skip(1).find_map(&mut verdict_of).unwrap_or(false)
    }
}

fn read_ignores(tree: &Tree, files: &Files<'_>, folder: &Path) -> Option<Gitignore> {
    let path = folder.join(".gitignore");
    let Node::File { digest, .. } = tree.0.get(&path)? else { return None };
    let (mut text, mut rules) = (Vec::new(), GitignoreBuilder::new(""));
    files.find(&path, *digest).ok()??.open().ok()?.take(MAX_IGNORE_BYTES).read_to_end(&mut text).ok()?;
    // Git passes over a line that it cannot read, too.
    String::from_utf8_lossy(&text)
        .trim_start_matches('\u{feff}')
        .lines()
        .for_each(|line| drop(rules.add_line(None, line)));
    rules.build().ok()
}
