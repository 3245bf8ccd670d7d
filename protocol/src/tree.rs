//! The digest of a folder: its paths, contents and executable bits, and nothing else.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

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
