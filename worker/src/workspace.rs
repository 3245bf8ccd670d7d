//! The writable copy in `/workspace`, and which of its files are no longer as they were copied.

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    io,
    os::unix::fs::{OpenOptionsExt, symlink},
    path::{Path, PathBuf},
};

use openchia_protocol::{
    layout,
    tree::{Node, Tree},
};

#[derive(Default)]
pub struct Workspace {
    pub tree: Tree,
    sizes: HashMap<PathBuf, u64>,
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
                    workspace.sizes.insert(path.clone(), bytes);
                }
            }
        }
        Ok(Self { tree, ..workspace })
    }

    /// Times prove nothing: on a tmpfs, a write through a mapping moves none of them.
    pub fn is_unchanged(&self, path: &Path, now: &Metadata) -> io::Result<bool> {
        let place = Path::new(layout::WORKSPACE).join(path);
        Ok(match (self.tree.0.get(path), self.sizes.get(path)) {
            (Some(Node::Link { target }), _) => fs::read_link(place).is_ok_and(|now| now == *target),
            // The size spares hashing a file that has grown, which a sparse one can do without bound.
            (Some(node), Some(size)) if now.is_file() && now.len() == *size => *node == Node::of_file(&place)?,
            _ => false,
        })
    }
}
