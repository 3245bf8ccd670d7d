//! The digest of a folder: its paths, contents and executable bits, and nothing else.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs, io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::PermissionsExt,
    },
    path::{Path, PathBuf},
};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use crate::{Digest, Hasher};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Folder,
    File { digest: Digest, executable: bool },
    Link { target: PathBuf },
}

/// Nodes by relative path, parents before their children.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree(pub BTreeMap<PathBuf, Node>);

impl Tree {
    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::labelled("openchia tree 1");
        for (path, node) in &self.0 {
            hasher.field(path.as_os_str().as_bytes());
            match node {
                Node::Folder => hasher.field("folder"),
                Node::File { digest, executable: true } => hasher.field("executable").field(digest.0),
                Node::File { digest, executable: false } => hasher.field("file").field(digest.0),
                Node::Link { target } => hasher.field("link").field(target.as_os_str().as_bytes()),
            };
        }
        hasher.finish()
    }

    /// Reads and hashes everything below `root`.
    pub fn scan(root: &Path) -> io::Result<Self> {
        let mut tree = Self::default();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(root.join(&folder))? {
                let entry = entry?;
                let (path, kind) = (folder.join(entry.file_name()), entry.file_type()?);
                let node = if kind.is_dir() {
                    folders.push(path.clone());
                    Node::Folder
                } else if kind.is_symlink() {
                    Node::Link { target: fs::read_link(entry.path())? }
                } else if kind.is_file() {
                    Node::of_file(&entry.path())?
                } else {
                    return Err(io::Error::other(format!("{} is not a file, folder or link", path.display())));
                };
                tree.0.insert(path, node);
            }
        }
        Ok(tree)
    }
}

/// One node in a listing. Paths are percent-encoded, since they need not be UTF-8.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Listed {
    Folder { path: String },
    File { path: String, digest: Digest, executable: bool },
    Link { path: String, target: String },
}

impl Tree {
    pub fn to_listing(&self) -> Vec<u8> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        let text = |path: &Path| percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string();
        let list = self.0.iter().map(|(path, node)| match node {
            Node::Folder => Listed::Folder { path: text(path) },
            Node::File { digest, executable } => {
                Listed::File { path: text(path), digest: *digest, executable: *executable }
            }
            Node::Link { target } => Listed::Link { path: text(path), target: text(target) },
        });
        serde_json::to_vec(&list.collect::<Vec<_>>()).expect("a listing is plain data")
    }

    pub fn from_listing(listing: impl io::Read) -> Option<Self> {
        let bytes = |text: String| PathBuf::from(OsString::from_vec(percent_decode_str(&text).collect()));
        let mut tree = Self::default();
        for listed in serde_json::from_reader::<_, Vec<Listed>>(listing).ok()? {
            let (path, node) = match listed {
                Listed::Folder { path } => (bytes(path), Node::Folder),
                Listed::File { path, digest, executable } => (bytes(path), Node::File { digest, executable }),
                Listed::Link { path, target } => (bytes(path), Node::Link { target: bytes(target) }),
            };
            tree.add(path, node)?;
        }
        Some(tree)
    }

    /// `None` unless the path is plain, new, and directly in one of the tree's folders.
    pub fn add(&mut self, path: PathBuf, node: Node) -> Option<()> {
        let is_plain =
            path.as_os_str().as_bytes().split(|byte| *byte == b'/').all(|part| !matches!(part, b"" | b"." | b".."));
        let has_folder =
            path.parent().is_some_and(|parent| parent == Path::new("") || self.0.get(parent) == Some(&Node::Folder));
        (is_plain && has_folder && !self.0.contains_key(&path)).then(|| drop(self.0.insert(path, node)))
    }

    /// Like [`Tree::add`], and makes the folders on the way.
    pub fn add_with_folders(&mut self, path: PathBuf, node: Node) -> Option<()> {
        if let Some(parent) = path.parent().filter(|parent| *parent != Path::new("") && !self.0.contains_key(*parent)) {
            self.add_with_folders(parent.into(), Node::Folder)?;
        }
        self.add(path, node)
    }

    pub fn files(&self) -> impl Iterator<Item = (&Path, Digest)> {
        self.0.iter().filter_map(|(path, node)| match node {
            Node::File { digest, .. } => Some((path.as_path(), *digest)),
            _ => None,
        })
    }
}

impl Node {
    pub fn of_file(path: &Path) -> io::Result<Self> {
        let file = fs::File::open(path)?;
        let executable = is_executable(&file.metadata()?);
        Ok(Self::File { digest: Digest::of_reader(file)?, executable })
    }
}

/// The owner's bit, which a umask leaves alone.
pub fn is_executable(metadata: &fs::Metadata) -> bool {
    metadata.permissions().mode() & 0o100 != 0
}
