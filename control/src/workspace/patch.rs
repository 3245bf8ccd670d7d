//! Has git write the difference between two trees. The files reach it as a stream, and are never laid out on disk.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use openchia_protocol::tree::{Node, Tree};

use super::{changes::Files, git::Git};
use crate::{
    OnFile, Result,
    home::{create_private_folder, random_id},
};

type Version<'a> = (&'a Tree, &'a Files<'a>);

/// Returns the patch's file, and how many paths it changes.
pub fn write(scratch: &Path, commit: Option<&str>, before: Version<'_>, after: Version<'_>) -> Result<(PathBuf, u64)> {
    let (repository, file) = (scratch.join(random_id()), scratch.join(random_id()));
    let mut patch = create_private_folder(scratch).and_then(|()| File::create_new(&file)).on("write", &file)?;
    let only_in = |tree: &Tree, other: &Tree| {
        let differing = tree.0.iter().filter(|(path, node)| **node != Node::Folder && other.0.get(*path) != Some(node));
        differing.map(|(path, node)| (path.clone(), node.clone())).collect::<std::collections::BTreeMap<_, _>>()
    };
    let (old, new) = (only_in(before.0, after.0), only_in(after.0, before.0));
    let count = new.len() + old.keys().filter(|path| !new.contains_key(*path)).count();
    if count > 0 {
        Git::init(&repository, commit)?;
        Git::ours(&repository).feed(["fast-import", "--quiet", "--done"], |to| {
            for (branch, nodes, files) in [("before", &old, before.1), ("after", &new, after.1)] {
                write!(to, "commit refs/heads/{branch}\ncommitter - <-> 0 +0000\ndata 0\n")?;
                nodes.iter().try_for_each(|(path, node)| add(to, path, node, files))?;
            }
            to.write_all(b"done\n")
        })?;
        let words = ["diff-tree", "-r", "-p", "--binary", "--full-index", "--find-renames", "before", "after"];
        Git::ours(&repository).stream(words, |_| Ok(()), |from| io::copy(from, &mut patch))?;
        let _ = std::fs::remove_dir_all(&repository);
    }
    Ok((file, count as u64))
}

fn add(to: &mut dyn Write, path: &Path, node: &Node, files: &Files<'_>) -> io::Result<()> {
    // Every byte in octal, so that no name can end its line.
    let name: String = path.as_os_str().as_bytes().iter().map(|byte| format!("\\{byte:03o}")).collect();
    match node {
        Node::Link { target } => {
            write!(to, "M 120000 inline \"{name}\"\ndata {}\n", target.as_os_str().len())?;
            to.write_all(target.as_os_str().as_bytes())
        }
        Node::File { digest, executable } => {
            let extent = files.find(path, *digest).map_err(io::Error::other)?;
            let (mode, bytes) =
                (if *executable { 100755 } else { 100644 }, extent.as_ref().map_or(0, |extent| extent.bytes));
            write!(to, "M {mode} inline \"{name}\"\ndata {bytes}\n")?;
            extent.iter().try_for_each(|extent| io::copy(&mut extent.open().map_err(io::Error::other)?, to).map(drop))
        }
        Node::Folder => Ok(()),
    }
}
