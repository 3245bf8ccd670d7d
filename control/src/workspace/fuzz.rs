//! What the fuzz target checks of code that is private to this crate.

use std::{collections::BTreeMap, path::PathBuf};

use openchia_protocol::{
    Digest,
    tree::{Node, Tree},
};

use super::screen::{is_git, screen};
use crate::package::resolve_link;

/// A line is `PATH` for a file, `PATH>TARGET` for a link or `-PATH` for a removal.
fn parse(text: &str) -> BTreeMap<PathBuf, Option<Node>> {
    let change = |line: &str| match (line.strip_prefix('-'), line.split_once('>')) {
        (Some(path), _) => (path.into(), None),
        (_, Some((path, target))) => (path.into(), Some(Node::Link { target: target.into() })),
        _ => (line.into(), Some(Node::File { digest: Digest::of(line), executable: false })),
    };
    text.lines().filter(|line| line.len() < 200).map(change).collect()
}

/// Whatever a sandbox says that it changed, `.git` stays as it was and nothing leads there or out of the tree.
pub fn changes(text: &str) {
    let mut before = Tree::default();
    for (path, node) in parse(".git/config\ndir/file\nold>dir/../dir/file\nup/link>..") {
        before.add_with_folders(path, node.unwrap()).unwrap();
    }
    let (after, _) = screen(&before, parse(text), |_, _| None);
    let in_git =
        |tree: &Tree| tree.0.clone().into_iter().filter(|(path, _)| path.iter().any(is_git)).collect::<Vec<_>>();
    assert_eq!(in_git(&after), in_git(&before));
    for path in after.0.keys() {
        assert!(
            resolve_link(&after, path).is_some_and(|end| path.starts_with(".git") || !end.iter().any(is_git)),
            "{path:?}"
        );
    }
}
