//! The writable copy in `/workspace`, and which of its files are no longer as they were copied.

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt, symlink},
    path::{Path, PathBuf},
};

use openchia_protocol::{
    layout,
    tree::{Node, Tree},
};

#[derive(Default)]
pub struct Workspace {
    pub tree: Tree,
    copied: HashMap<PathBuf, Copied>,
    /// The change time of the last copy. One from that same tick of the clock proves nothing.
    done: (i64, i64),
}

struct Copied {
    inode: u64,
    bytes: u64,
    changed: (i64, i64),
}

fn changed(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

impl Workspace {
    pub fn copy(from: &Path, tree: Tree) -> io::Result<Self> {
        let mut workspace = Self::default();
        for (path, node) in &tree.0 {
            let place = Path::new(layout::WORKSPACE).join(path);
            match node {
                Node::Folder => fs::create_dir(place)?,
                Node::Link { target } => symlink(target, place)?,
                Node::File { executable, .. } => {
                    let mut copy = fs::File::options()
                        .write(true)
                        .create_new(true)
                        .mode(if *executable { 0o755 } else { 0o644 })
                        .open(place)?;
                    let bytes = io::copy(&mut fs::File::open(from.join(path))?, &mut copy)?;
                    let metadata = copy.metadata()?;
                    workspace.done = changed(&metadata);
                    workspace
                        .copied
                        .insert(path.clone(), Copied { inode: metadata.ino(), bytes, changed: workspace.done });
                }
            }
        }
        Ok(Self { tree, ..workspace })
    }

    /// A program cannot set a change time, so most files are not read again.
    pub fn is_unchanged(&self, path: &Path, now: &Metadata) -> io::Result<bool> {
        let place = Path::new(layout::WORKSPACE).join(path);
        Ok(match (self.tree.0.get(path), self.copied.get(path)) {
            (Some(Node::Link { target }), _) => fs::read_link(place).is_ok_and(|now| now == *target),
            // The size spares hashing a file that has grown, which a sparse one can do without bound.
            (Some(node), Some(copied)) if now.is_file() && now.len() == copied.bytes => {
                (now.ino() == copied.inode && changed(now) == copied.changed && copied.changed < self.done)
                    || *node == Node::of_file(&place)?
            }
            _ => false,
        })
    }
}
