//! One digest for the whole runtime, for approvals that bind it.

use std::{fs, path::PathBuf};

use openchia_protocol::{Digest, Hasher, evidence::Approval, tree::is_executable};

use super::HostRuntime;
use crate::{
    Error, Fault, Result,
    config::Config,
    dependencies::{self, Workshop},
    home::Home,
    launch::choice::Site,
    package::{Digests, Package},
    terminal::Meter,
};

pub fn is_wanted(config: &Config, package: &Package) -> bool {
    package.manifest.pin_runtime || config.host.pin_runtime
}

/// `None` unless the package or the operator pins the runtime.
pub async fn digest(home: &Home, config: &Config, site: &Site, package: &Package) -> Result<Option<Digest>> {
    if !is_wanted(config, package) {
        return Ok(None);
    }
    if let Some(image) = site.image_digest(home, config, package.image.as_ref()).await? {
        return Ok(Some(image));
    }
    let layers =
        Box::pin(dependencies::provide(&Workshop::for_package(home, config, site, package), package, None)).await?;
    let mut trees = Vec::new();
    for command in package.manifest.commands() {
        trees.extend(HostRuntime::resolve(home, config, package, &layers, command[0].as_ref())?.trees);
    }
    // The kernel's own files describe the machine, and change by themselves.
    trees.retain(|tree| !tree.starts_with("/sys"));
    trees.sort();
    trees.dedup();
    let mut hasher = Hasher::labelled("openchia runtime 1");
    trees.into_iter().try_for_each(|tree| add_tree(home, &mut hasher, tree))?;
    Ok(Some(hasher.finish()))
}

/// Only files whose inode, size or change time differs from last time are read.
fn add_tree(home: &Home, hasher: &mut Hasher, tree: PathBuf) -> Result<()> {
    let (mut digests, mut meter) =
        (Digests::new(home, &tree), Meter::of_bytes(format!("checking {}", tree.display()), None));
    let mut ahead: Vec<_> = fs::symlink_metadata(&tree).map(|found| (tree, found)).into_iter().collect();
    while let Some((path, found)) = ahead.pop() {
        hasher.field(path.as_os_str().as_encoded_bytes());
        // What this user cannot read, the sandbox cannot either.
        if found.is_dir() {
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            let mut entries: Vec<_> =
                entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect();
            entries.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
            hasher.field("folder");
            ahead.extend(entries);
        } else if found.is_symlink() {
            hasher.field("link").field(fs::read_link(&path)?.as_os_str().as_encoded_bytes());
        } else {
            let digest = found.is_file().then(|| digests.of(&path, &found).ok()).flatten().unwrap_or_default();
            hasher.field(if is_executable(&found) { "executable" } else { "file" }).field(digest.0);
            meter.add(found.len());
        }
    }
    digests.save();
    Ok(())
}

/// Refuses unless each approval was given for the runtime as it is now.
pub async fn check(home: &Home, config: &Config, site: &Site, package: &Package, approvals: &[Approval]) -> Result<()> {
    let now = digest(home, config, site, package).await?;
    if now.is_none()
        || approvals.iter().filter(|approval| approval.runtime == now).count() >= config.host.approvals_required.max(1)
    {
        return Ok(());
    }
    crate::approval::waiting::ask(home, package, Some("its pinned runtime has changed".into()))?;
    Err(Error::new(
        Fault::Approval,
        format_args!("{} pins its runtime, and this is not the one that was approved", package.manifest.name),
    )
    .next(format_args!("if the change is expected, review it again with `openchia approve {}`", package.id.short())))
}
