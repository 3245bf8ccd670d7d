//! Packages: from a folder to a digest, and from a digest to an admitted package.

mod admission;
pub mod approval;
mod image_lock;
pub mod snapshot;
mod stamp;
mod walk;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

pub use admission::{Admitted, admit, admit_for_replay, approval_reasons};
pub use image_lock::ImageLock;
use openchia_protocol::{
    Digest,
    limits::SomeLimits,
    manifest::{FILE_NAME, Manifest},
    tree::{Node, Tree},
};
use snapshot::Draft;
pub(crate) use stamp::{Digests, Stamp};

use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, find_by_prefix},
    yaml,
};

/// A snapshot in the store, with the manifest that its id covers.
#[derive(Clone, Debug)]
pub struct Package {
    pub id: Digest,
    pub manifest: Manifest,
    pub image: Option<ImageLock>,
    pub tree: Tree,
    pub folder: PathBuf,
}

impl Package {
    /// A folder is built. Anything else is an id or a prefix of one.
    pub async fn find(home: &Home, config: &Config, name: &Path) -> Result<Self> {
        if name.is_dir() {
            return Self::build(home, config, name).await;
        }
        if name.ends_with(FILE_NAME) && name.is_file() {
            return Self::build(home, config, &name.with_file_name(".")).await;
        }
        let prefix = name.to_string_lossy();
        match find_by_prefix(&snapshot::root(home), prefix.strip_prefix("sha256:").unwrap_or(&prefix), "package")? {
            Some(id) => Self::open(home, id.parse().map_err(Error::input)?),
            None => {
                Err(Error::input(format_args!("{} is neither a folder nor the id of a built package", name.display()))
                    .next("name a folder with an openchia.yaml, or start one with `openchia init`"))
            }
        }
    }

    pub async fn build(home: &Home, config: &Config, source: &Path) -> Result<Self> {
        let manifest_file = source.join(FILE_NAME);
        if !manifest_file.is_file() {
            return Err(Error::input(format_args!("there is no {FILE_NAME} in {}", source.display()))
                .next(format_args!("start a package with `openchia init {}`", source.display())));
        }
        let text = yaml::read_text(&manifest_file)?;
        let manifest: Manifest = yaml::parse(&text, &manifest_file)?;
        if let Some(reference) = &manifest.image {
            ImageLock::pin(config, source, reference).await?;
        }
        let mut draft = Draft::new(home, config, source);
        draft.add_package(source)?;
        // The very bytes that were parsed, whatever an editor has done since.
        draft.add_content(FILE_NAME, text.into_bytes());
        let stored = draft.store()?;
        Self::assemble(stored.digest, manifest, stored.tree, snapshot::folder(home, stored.digest))
    }

    /// The package of `openchia exec`: one command, and the files that it starts with.
    pub fn for_command(
        home: &Home,
        config: &Config,
        command: &[OsString],
        files: &[PathBuf],
        limits: SomeLimits,
    ) -> Result<Self> {
        limits.check().map_err(Error::input)?;
        let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
        let manifest = serde_json::json!({"name": "exec", "command": words, "workdir": "files", "limits": limits});
        let mut draft = Draft::new(home, config, Path::new("."));
        draft.add_content(FILE_NAME, format!("{manifest:#}\n").into_bytes());
        files.iter().try_for_each(|file| draft.add_named(file))?;
        let manifest = serde_json::from_value(manifest).map_err(Error::input)?;
        let stored = draft.store()?;
        Self::assemble(stored.digest, manifest, stored.tree, snapshot::folder(home, stored.digest))
    }

    pub fn open(home: &Home, id: Digest) -> Result<Self> {
        let folder = snapshot::folder(home, id);
        let tree = Tree::scan(&folder).on("read the package", &folder)?;
        if tree.digest() != id {
            return Err(snapshot::damaged(home, id));
        }
        if !tree.0.contains_key(Path::new(FILE_NAME)) {
            return Err(Error::input(format_args!("{id} is an input, not a package"))
                .next("`openchia runs` lists packages that ran"));
        }
        let file = folder.join(FILE_NAME);
        let text = std::fs::read_to_string(&file).on("read", &file)?;
        // `exec` writes JSON, which may hold characters that YAML forbids.
        let manifest = serde_json::from_str(&text).or_else(|_| yaml::parse(&text, &file))?;
        Self::assemble(id, manifest, tree, folder)
    }

    fn assemble(id: Digest, manifest: Manifest, tree: Tree, folder: PathBuf) -> Result<Self> {
        let image = manifest.image.as_ref().map(|reference| ImageLock::of_package(&folder, reference)).transpose()?;
        Ok(Self { id, manifest, image, tree, folder })
    }

    pub fn file_count(&self) -> usize {
        self.tree.0.values().filter(|node| **node != Node::Folder).count()
    }
}
