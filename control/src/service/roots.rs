//! The folders that the user named. A caller's paths are read only below them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use openchia_protocol::manifest::FILE_NAME;

use super::{Problem, ProblemKind};
use crate::{OnFile, Result, home::expand_tilde, package::IMAGE_LOCK_FILE, workspace};

pub struct Roots(Vec<PathBuf>);

impl Roots {
    pub fn new(named: &[PathBuf]) -> Result<Self> {
        let real =
            |root: &PathBuf| fs::canonicalize(expand_tilde(root).as_ref().unwrap_or(root)).on("find the root", root);
        named.iter().map(real).collect::<Result<_>>().map(Self)
    }

    /// A relative path starts in the first root. One answer serves for what is missing and for what
    /// is outside, so that it tells nothing of the rest of the host.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf, Problem> {
        let real = self.0.first().and_then(|first| fs::canonicalize(first.join(&path)).ok());
        real.filter(|real| self.0.iter().any(|root| real.starts_with(root))).ok_or_else(|| Problem {
            next_step: Some("the user names the folders that may be read, with --root".into()),
            ..Problem::new(
                ProblemKind::Forbidden,
                match &self.0[..] {
                    [] => "this server may read no folder".into(),
                    roots => format!("there is no {} below the roots {roots:?}", path.as_ref().display()),
                },
            )
        })
    }

    /// An error in these files quotes a line, so they must not be links to others.
    pub fn package(&self, path: &str) -> Result<PathBuf, Problem> {
        let folder = self.resolve(path)?;
        let present =
            [FILE_NAME, IMAGE_LOCK_FILE, ".gitignore", ".openchiaignore"].map(|name| folder.join(name)).into_iter();
        present.filter(|file| file.is_symlink()).try_for_each(|file| self.resolve(file).map(drop))?;
        Ok(folder)
    }

    /// A checkout can keep its history elsewhere.
    pub fn workspace(&self, path: &str) -> Result<PathBuf, Problem> {
        let folder = self.resolve(path)?;
        workspace::stores(&folder)?.iter().try_for_each(|store| self.resolve(store).map(drop))?;
        Ok(folder)
    }
}
