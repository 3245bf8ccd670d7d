//! Which files of a folder go into a snapshot.

use std::path::{Component, Path};

use ignore::WalkBuilder;
use openchia_protocol::tree::{Node, Tree};

use crate::{Error, Result};

const MAX_LINK_HOPS: usize = 40;

/// `.env`, `.env.local` and the like.
pub fn is_private(name: &std::ffi::OsStr) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    name == ".git" || name == ".env" || name.starts_with(".env.")
}

/// For a package the folder's own ignore files apply. Those of its parents, of git's
/// `info/exclude` and of the user do not, since they would make the id differ between machines.
pub fn walk(root: &Path, as_package: bool, store: Option<&Path>) -> ignore::Walk {
    let mut builder = WalkBuilder::new(root);
    builder.standard_filters(false).require_git(false).git_ignore(as_package);
    if as_package {
        builder.add_custom_ignore_filename(".openchiaignore");
    }
    let store = store.map(Path::to_owned);
    builder.filter_entry(move |entry| {
        let litter = as_package && ["__pycache__", ".DS_Store"].iter().any(|name| entry.file_name() == *name);
        !(litter || (as_package && is_private(entry.file_name())) || Some(entry.path()) == store.as_deref())
    });
    builder.build()
}

/// Follows each link through the tree as the kernel would.
pub fn check_links(tree: &Tree, shown_root: &Path) -> Result<()> {
    for (path, node) in &tree.0 {
        if let Node::Link { target } = node
            && resolve_link(tree, path).is_none()
        {
            let (path, target) = (shown_root.join(path), target.display());
            return Err(Error::input(format_args!(
                "{} is a link to {target}, which leaves the folder or loops",
                path.display()
            ))
            .next("copy the file in, make the link relative, or list it in .openchiaignore"));
        }
    }
    Ok(())
}

/// Where it leads. `None` if that is outside the tree, or it loops.
pub fn resolve_link(tree: &Tree, link: &Path) -> Option<std::path::PathBuf> {
    let (mut here, mut hops) = (std::path::PathBuf::new(), 0);
    let mut ahead: Vec<_> = link.components().rev().collect();
    while let Some(component) = ahead.pop() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if here.pop() => {}
            Component::Normal(name) => match tree.0.get(&here.join(name)) {
                Some(Node::Link { .. }) if hops == MAX_LINK_HOPS => return None,
                Some(Node::Link { target }) => {
                    hops += 1;
                    ahead.extend(target.components().rev());
                }
                _ => here.push(name),
            },
            _ => return None,
        }
    }
    Some(here)
}
