//! A package's dependencies: from the files that declare them to a lock, and from a lock to a read-only layer.
//!
//! pip and npm do the work, in sandboxes on the runtime that will run the package. The step that
//! fetches reaches only the registries and runs no package code. The step that runs it reaches nothing.

pub mod layers;
mod node;
mod python;
mod registries;
mod requirements;
mod step;
pub mod target;

use std::{
    fs,
    path::{Path, PathBuf},
};

use openchia_protocol::{
    Digest, Hasher,
    dependencies::{Component, Ecosystem, Layer},
    manifest::Manifest,
};
pub use requirements::Requirement;
use serde_json::Value;
pub use step::Workshop;
use target::Platform;

use crate::{
    Error, OnFile, Result,
    home::{Home, if_present, read_cache, write_cache},
    package::{Package, snapshot},
};

/// These go into a package even where its ignore files would keep them out.
pub const LOCK_FILES: [&str; 3] = [python::LOCK_FILE, python::UV_LOCK_FILE, node::LOCK_FILE];
pub const PYTHON_FILES: [&str; 2] = [requirements::FILE, python::LOCK_FILE];
pub const NODE_FILES: [&str; 2] = [node::FILE, node::LOCK_FILE];
const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_COMPONENTS: usize = 20_000;

/// Exact dependencies, in a form that the layout of their file does not change.
pub struct Lock {
    pub ecosystem: Ecosystem,
    pub components: Vec<Component>,
    /// All that the installing steps are told, so nothing else can shape a layer.
    job: Value,
}

impl Lock {
    fn new(ecosystem: Ecosystem, mut components: Vec<Component>, job: Value) -> Result<Option<Self>> {
        if components.len() > MAX_COMPONENTS {
            return Err(Error::input(format_args!("the {ecosystem} lock has more than {MAX_COMPONENTS} dependencies"))
                .next("bring them in an image"));
        }
        components.sort();
        components.dedup();
        Ok((!components.is_empty()).then_some(Self { ecosystem, components, job }))
    }

    pub fn digest(&self) -> Digest {
        Hasher::labelled("openchia lock 1").field(self.ecosystem.as_str()).field(self.job.to_string()).finish()
    }
}

/// Resolves what is declared in `source` and not locked yet, and writes each lock there.
pub async fn lock(shop: &Workshop<'_>, source: &Path) -> Result<()> {
    if shop.manifest.installs(Ecosystem::Python) {
        python::lock(shop, source).await?;
    }
    if shop.manifest.installs(Ecosystem::Node) {
        node::lock(shop, source).await?;
    }
    Ok(())
}

pub fn locks(package: &Package) -> Result<Vec<Lock>> {
    ecosystems(package).filter_map(|ecosystem| read_lock(package, ecosystem).transpose()).collect()
}

/// Those that the package may have a lock for, told from its names alone.
fn ecosystems(package: &Package) -> impl Iterator<Item = Ecosystem> {
    let has = |name: &&str| package.tree.0.contains_key(Path::new(name));
    Ecosystem::ALL.iter().copied().filter(move |ecosystem| {
        package.manifest.installs(*ecosystem)
            && match ecosystem {
                Ecosystem::Python => [python::LOCK_FILE, python::UV_LOCK_FILE, requirements::FILE].iter().any(has),
                // Modules that came with the package are the ones that Node would find.
                Ecosystem::Node => has(&node::LOCK_FILE) && !has(&"node_modules"),
            }
    })
}

fn read_lock(package: &Package, ecosystem: Ecosystem) -> Result<Option<Lock>> {
    match ecosystem {
        Ecosystem::Python => python::read_lock(&package.folder, &package.manifest),
        Ecosystem::Node => node::read_lock(&package.folder),
    }
}

/// Remembered by the package's id, so that a start does not parse a large lock.
pub fn lock_digests(home: &Home, package: &Package) -> Result<Vec<(Ecosystem, Digest)>> {
    if ecosystems(package).next().is_none() {
        return Ok(Vec::new());
    }
    let cache = home.cache("locks").join(package.id.hex());
    let known: Vec<(usize, Digest)> = match read_cache(&cache) {
        Some(known) => known,
        None => {
            let found: Vec<_> = locks(package)?.iter().map(|lock| (lock.ecosystem as usize, lock.digest())).collect();
            write_cache(&cache, &found);
            found
        }
    };
    Ok(known.into_iter().map(|(index, digest)| (Ecosystem::ALL[index], digest)).collect())
}

/// The package's layers for the runtime that will run it, or for another platform. Those that are missing are made.
pub async fn provide(shop: &Workshop<'_>, package: &Package, platform: Option<&Platform>) -> Result<Vec<Layer>> {
    let mut provided = Vec::new();
    for (ecosystem, digest) in lock_digests(shop.home, package)? {
        let own = target::of_runtime(shop, ecosystem).await?;
        let target = platform.map_or_else(|| own.clone(), |platform| platform.target(ecosystem, &own));
        if let Some(layer) = layers::find(shop.home, [digest, package.id], ecosystem, &target)? {
            provided.push(layer);
            continue;
        }
        let lock = read_lock(package, ecosystem)?.ok_or_else(|| snapshot::damaged(shop.home, package.id))?;
        let count = lock.components.len();
        crate::terminal::note(format!("installing the {ecosystem} dependencies ({count}) for {target}, once"));
        let foreign = Some(&target).filter(|target| **target != own);
        let snapshot = match ecosystem {
            Ecosystem::Python => python::install(shop, &lock, foreign).await?,
            Ecosystem::Node => node::install(shop, &lock, foreign).await?,
        };
        provided.push(layers::keep(shop.home, digest, Layer { ecosystem, lock: digest, target, snapshot })?);
    }
    Ok(provided)
}

/// The program that a layer is made for and run by.
pub fn interpreter(manifest: &Manifest, ecosystem: Ecosystem) -> &str {
    let is_python = |program: &&str| {
        program.rsplit('/').next().is_some_and(|name| {
            name.strip_prefix("python").is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
        }) && (program.starts_with('/') || !program.contains('/'))
    };
    match ecosystem {
        Ecosystem::Python => manifest.commands().map(|words| words[0].as_str()).find(is_python).unwrap_or("python3"),
        Ecosystem::Node => "node",
    }
}

/// A file of the folder as text. A package's files must not make the host read any other.
fn read_inside(folder: &Path, name: impl AsRef<Path>) -> Result<Option<String>> {
    let path = folder.join(name);
    let Some(real) = if_present(fs::canonicalize(&path)).on("read", &path)? else { return Ok(None) };
    let found = fs::metadata(&real).on("read", &path)?;
    if !real.starts_with(fs::canonicalize(folder).on("read", folder)?) || !found.is_file() {
        return Err(Error::input(format_args!("{} is not a file inside the package's folder", path.display()))
            .next("copy it in"));
    }
    if found.len() > MAX_FILE_BYTES {
        return Err(Error::input(format_args!("{} is over 32MiB", path.display())).next("bring them in an image"));
    }
    // It goes by a BOM, since PowerShell saves `pip freeze >` as UTF-16.
    Ok(Some(encoding_rs::UTF_8.decode(&fs::read(&real).on("read", &path)?).0.into_owned()))
}

/// The folder in which the dependencies of one-off commands are declared and, once, locked.
pub fn declare_one_off(home: &Home, wanted: &[(Ecosystem, String)], runtime: &str) -> Result<PathBuf> {
    let folder = home.cache("one-off").join(Digest::of(format!("{wanted:?} {runtime}")).short());
    for ecosystem in Ecosystem::ALL {
        let names: Vec<_> = wanted.iter().filter(|(its, _)| its == ecosystem).map(|(_, name)| name.as_str()).collect();
        let (file, text) = match ecosystem {
            _ if names.is_empty() => continue,
            Ecosystem::Python => (requirements::FILE, requirements::declare(&names)?),
            Ecosystem::Node => (node::FILE, node::declare(&names)),
        };
        if !folder.join(file).exists() {
            crate::home::write_once(&folder.join(file), text.as_bytes(), 0o644)?;
        }
    }
    Ok(folder)
}
