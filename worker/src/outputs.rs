//! Sends the regular files of `/out`, and those of a copied package that changed.
//! Nothing else is running by now, so nothing can swap a file for a link.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use openchia_protocol::{
    layout,
    tree::{Node, Tree, is_executable},
    wire::{Handle, MAX_OUTPUT_PATH_BYTES, Opening, Plan},
};

/// Files by output name. `None` marks something that is not a regular file.
type Found = BTreeMap<PathBuf, Option<PathBuf>>;

pub async fn send(link: &Handle, plan: &Plan, workspace: &Tree) -> io::Result<()> {
    let mut found = Found::new();
    collect(layout::OUT, &Tree::default(), &mut found)?;
    if plan.copy_package_except.is_some() {
        collect(layout::WORKSPACE, workspace, &mut found)?;
    }
    let mut buffer = Vec::new();
    for (name, file) in found {
        let path = name.to_string_lossy().into_owned();
        let Some(file) = file else {
            link.open(Opening::Skipped { path }).await.0.finish();
            continue;
        };
        let mut file = File::open(file)?;
        let (mut to, _) = link.open(Opening::Output { path, executable: is_executable(&file.metadata()?) }).await;
        buffer.resize(64 << 10, 0);
        loop {
            match file.read(&mut buffer)? {
                0 => break to.finish(),
                // The host has had enough.
                length if to.send(&buffer[..length]).await.is_err() => return Ok(()),
                _ => {}
            }
        }
    }
    Ok(())
}

fn collect(root: &str, before: &Tree, found: &mut Found) -> io::Result<()> {
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        // An engine's mount point belongs to root, and is open already.
        let _ = fs::set_permissions(Path::new(root).join(&folder), fs::Permissions::from_mode(0o700));
        for entry in fs::read_dir(Path::new(root).join(&folder))? {
            let entry = entry?;
            let (path, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
            let name = text_name(&path);
            let file = if name.len() > MAX_OUTPUT_PATH_BYTES {
                None
            } else if metadata.is_dir() {
                folders.push(path);
                continue;
            } else if metadata.is_file() {
                if metadata.permissions().mode() & 0o400 == 0 {
                    fs::set_permissions(
                        entry.path(),
                        fs::Permissions::from_mode(metadata.permissions().mode() | 0o400),
                    )?;
                }
                Some(entry.path())
            } else {
                None
            };
            let unchanged = match (before.0.get(&path), &file) {
                (Some(old @ Node::File { .. }), Some(file)) => {
                    same_size(&path, &metadata) && *old == Node::of_file(file)?
                }
                (Some(Node::Link { target }), None) => fs::read_link(entry.path()).is_ok_and(|now| now == *target),
                _ => false,
            };
            if !unchanged {
                found.insert(free_name(name.into(), found), file);
            }
        }
    }
    Ok(())
}

/// Spares hashing a file that has grown, which a sparse one can do without bound.
fn same_size(path: &Path, now: &fs::Metadata) -> bool {
    fs::metadata(Path::new(layout::PACKAGE).join(path)).is_ok_and(|old| old.len() == now.len())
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
