//! Sends the regular files of `/out`, and what has changed in the workspace.
//! Nothing else is running by now, so nothing can swap a file for a link.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Metadata},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use openchia_protocol::{
    layout,
    tree::{Node, is_executable},
    wire::{Afterwards, Change, Handle, MAX_OUTPUT_PATH_BYTES, Opening, Plan},
};

use crate::workspace::Workspace;

/// What to open, and the file to send on it.
type Parcel = (Opening, Option<PathBuf>);
/// By output name.
type Found = BTreeMap<PathBuf, Parcel>;

pub async fn send(link: &Handle, plan: &Plan, workspace: &Workspace) -> io::Result<()> {
    let (mut found, mut changes) = (Found::new(), Vec::new());
    collect(layout::OUT, &Workspace::default(), &mut found)?;
    match plan.copy.as_ref().map(|copy| copy.afterwards) {
        Some(Afterwards::Outputs) => collect(layout::WORKSPACE, workspace, &mut found)?,
        Some(Afterwards::Changes) => changes = changes_in(workspace)?,
        Some(Afterwards::Nothing) | None => {}
    }
    let mut buffer = Vec::new();
    for (opening, file) in found.into_values().chain(changes) {
        let (mut to, _) = link.open(opening).await;
        if let Some(mut file) = file.map(File::open).transpose()? {
            buffer.resize(64 << 10, 0);
            while let length @ 1.. = file.read(&mut buffer)? {
                // The host has had enough.
                if to.send(&buffer[..length]).await.is_err() {
                    return Ok(());
                }
            }
        }
        to.finish();
    }
    Ok(())
}

/// Visits all below `root` but the folders, after making it readable. A folder whose path is too long is visited too.
fn walk(
    root: &str,
    skipped: Option<&str>,
    mut visit: impl FnMut(PathBuf, Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        // An engine's mount point belongs to root, and is open already.
        let _ = fs::set_permissions(Path::new(root).join(&folder), fs::Permissions::from_mode(0o700));
        for entry in fs::read_dir(Path::new(root).join(&folder))? {
            let entry = entry?;
            let (path, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
            if metadata.is_file() && metadata.permissions().mode() & 0o400 == 0 {
                fs::set_permissions(entry.path(), fs::Permissions::from_mode(metadata.permissions().mode() | 0o400))?;
            }
            if skipped.is_some_and(|skipped| path == Path::new(skipped)) {
                continue;
            } else if metadata.is_dir() && fits(&path) {
                folders.push(path);
            } else {
                visit(path, metadata)?;
            }
        }
    }
    Ok(())
}

fn fits(path: &Path) -> bool {
    text_name(path).len() <= MAX_OUTPUT_PATH_BYTES
}

fn collect(root: &str, before: &Workspace, found: &mut Found) -> io::Result<()> {
    walk(root, None, |path, metadata| {
        if !before.is_unchanged(&path, &metadata)? {
            let name = free_name(text_name(&path).into(), found);
            let text = name.to_string_lossy().into_owned();
            let parcel = match metadata.is_file() && fits(&name) {
                true => (
                    Opening::Output { path: text, executable: is_executable(&metadata) },
                    Some(Path::new(root).join(path)),
                ),
                false => (Opening::Skipped { path: text }, None),
            };
            found.insert(name, parcel);
        }
        Ok(())
    })
}

fn changes_in(before: &Workspace) -> io::Result<Vec<Parcel>> {
    const GIT: &str = ".git";
    let mut gone: BTreeSet<_> = before
        .tree
        .0
        .iter()
        .filter(|(path, node)| **node != Node::Folder && !path.starts_with(GIT))
        .map(|(path, _)| path)
        .collect();
    let mut changes = Vec::new();
    walk(layout::WORKSPACE, Some(GIT), |path, metadata| {
        let place = Path::new(layout::WORKSPACE).join(&path);
        if !fits(&path) || !(metadata.is_file() || metadata.is_symlink()) {
            changes.push((Opening::Skipped { path: text_name(&path) }, None));
        } else if gone.remove(&path) && before.is_unchanged(&path, &metadata)? {
        } else if metadata.is_file() {
            changes.push((
                Opening::Change(path.into(), Change::File { executable: is_executable(&metadata) }),
                Some(place),
            ));
        } else {
            changes.push((Opening::Change(path.into(), Change::Link { target: fs::read_link(place)?.into() }), None));
        }
        Ok(())
    })?;
    changes.extend(gone.into_iter().map(|path| (Opening::Change(path.into(), Change::Removed), None)));
    Ok(changes)
}

/// Evidence is text, so a byte that is not UTF-8 is written as `%XX`.
fn text_name(path: &Path) -> String {
    let mut name = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        name.push_str(chunk.valid());
        name.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    name
}

/// A name that `/out` has taken, as a file or as a folder, moves to `workspace/`.
fn free_name(name: PathBuf, found: &Found) -> PathBuf {
    let is_free = |name: &PathBuf| {
        !name.ancestors().any(|above| found.contains_key(above))
            && found.range(name.clone()..).next().is_none_or(|(next, _)| !next.starts_with(name))
    };
    let moved = (1..).map(|count| {
        Path::new(&if count == 1 { "workspace".into() } else { format!("workspace-{count}") }).join(&name)
    });
    std::iter::once(name.clone()).chain(moved).find(is_free).expect("the names never run out")
}
