//! The package of `openchia exec`: one command, the files that it starts with, and what it needs installed.

use std::{collections::BTreeMap, ffi::OsString, fs, path::PathBuf};

use openchia_protocol::{
    dependencies::Ecosystem,
    limits::SomeLimits,
    manifest::{FILE_NAME, Installer, Manifest, ONE_OFF, Workdir},
};
use serde_json::json;

use super::{Package, snapshot::Draft};
use crate::{
    Error, OnFile, Result,
    config::Config,
    dependencies::{self, Workshop},
    home::{Home, names_in},
    launch::choice::Site,
};

#[derive(Default)]
pub struct OneOff {
    pub command: Vec<OsString>,
    pub files: Vec<PathBuf>,
    /// More files, by relative path.
    pub contents: BTreeMap<String, String>,
    pub limits: SomeLimits,
    /// Requirements, each for PyPI or, after `npm:`, for npm.
    pub with: Vec<String>,
}

impl OneOff {
    pub async fn package(&self, home: &Home, config: &Config, site: &Site) -> Result<Package> {
        self.limits.check().map_err(Error::input)?;
        let words: Vec<_> = self.command.iter().map(|word| word.to_string_lossy()).collect();
        let mut text = json!({"name": ONE_OFF, "command": words, "workdir": "files", "limits": self.limits});
        let wanted = self.wanted();
        if !wanted.is_empty() {
            text["dependencies"] =
                json!(wanted.iter().map(|(ecosystem, _)| ecosystem).collect::<std::collections::BTreeSet<_>>());
        }
        let manifest: Manifest = serde_json::from_value(text.clone()).map_err(Error::input)?;

        let mut draft = Draft::new(home, config, ".".as_ref());
        draft.add_content(FILE_NAME, format!("{text:#}\n").into_bytes());
        if !wanted.is_empty() {
            let shop = Workshop { home, config, site, manifest: &manifest, image: None };
            let mut targets = String::new();
            for ecosystem in Ecosystem::ALL.iter().filter(|ecosystem| manifest.installs(**ecosystem)) {
                targets += &dependencies::target::of_runtime(&shop, *ecosystem).await?.to_string();
            }
            let folder = dependencies::declare_one_off(home, &wanted, &targets)?;
            dependencies::lock(&shop, &folder).await?;
            for name in names_in(&folder)? {
                draft.add_content(&name, fs::read(folder.join(&name)).on("read", &folder)?);
            }
        }
        self.contents.iter().try_for_each(|(name, text)| draft.add_text(name, text))?;
        self.files.iter().try_for_each(|file| draft.add_named(file))?;
        Package::store(home, draft, manifest)
    }

    fn wanted(&self) -> Vec<(Ecosystem, String)> {
        let is_node = self.command.first().is_some_and(|program| program == "node" || program == "npx");
        let sort = |name: &String| match name.split_once(':') {
            Some(("npm", name)) => (Ecosystem::Node, name.to_owned()),
            Some(("pypi", name)) => (Ecosystem::Python, name.to_owned()),
            _ => (if is_node { Ecosystem::Node } else { Ecosystem::Python }, name.clone()),
        };
        let mut wanted: Vec<_> = self.with.iter().map(sort).collect();
        wanted.sort();
        wanted
    }
}

impl Package {
    /// A command that brings no file.
    pub fn is_bare_command(&self) -> bool {
        self.manifest.workdir == Workdir::Files && self.tree.0.len() == 1
    }

    /// The files of a one-off command that stand for its `--with`, and are not its data.
    pub fn declarations(&self) -> impl Iterator<Item = &'static str> {
        let named = self.manifest.dependencies.iter().filter(|_| &*self.manifest.name == ONE_OFF);
        named
            .flat_map(|installer| match installer {
                Installer::Python => &dependencies::PYTHON_FILES[..],
                Installer::Node => &dependencies::NODE_FILES,
                Installer::None => &[],
            })
            .copied()
    }
}
