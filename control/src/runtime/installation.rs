//! Finds the real installation behind a shim or a link, and tells it from a folder that holds other things.

use std::{
    env, fs,
    path::{Component, Path, PathBuf},
    process::{Command, Stdio},
};

use openchia_protocol::policy;

use super::POLICY;
use crate::home::names_in;

/// What only the root of a Python, venv, conda, Node, Java, Ruby or Go installation has.
const MARKERS: [&str; 7] =
    ["pyvenv.cfg", "conda-meta", "include/node", "lib/node_modules/npm", "lib/modules", "lib/ruby", "pkg/tool"];

pub fn root_of(program: &Path) -> Option<PathBuf> {
    let root = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
    let has_python = || {
        names_in(&root.join("lib"))
            .is_ok_and(|names| names.iter().any(|name| root.join("lib").join(name).join("os.py").exists()))
    };
    let is_installation = MARKERS.iter().any(|marker| root.join(marker).exists()) || has_python();
    (is_installation && !is_shared(root)).then(|| root.into())
}

fn is_shared(folder: &Path) -> bool {
    let home = env::home_dir().unwrap_or_default();
    let is_usual = policy::words(POLICY, "shared")
        .any(|name| folder == home.join(name) || (name.starts_with('.') && folder.ends_with(name)));
    // A venv made in a project's own folder would bring the project along.
    is_usual || home.starts_with(folder) || folder.components().count() <= 1 || folder.join(".git").exists()
}

pub fn venv_base(program: &Path) -> Option<PathBuf> {
    let settings = fs::read_to_string(program.parent()?.with_file_name("pyvenv.cfg")).ok()?;
    let (_, folder) = settings.lines().filter_map(|line| line.split_once('=')).find(|(key, _)| key.trim() == "home")?;
    root_of(&Path::new(folder.trim()).join("python"))
}

/// The program itself if it is no shim. `None` if its manager has no version of it selected.
pub fn behind_shim(program: PathBuf) -> Option<PathBuf> {
    let Some(root) = program.parent().filter(|folder| folder.ends_with("shims")).and_then(Path::parent) else {
        return Some(program);
    };
    let (manager, name) = (root.file_name()?.to_str()?.trim_start_matches('.'), program.file_name()?);
    let (variable, file) = match manager {
        "rbenv" => ("RBENV_VERSION", ".ruby-version"),
        "nodenv" => ("NODENV_VERSION", ".node-version"),
        "asdf" | "mise" => {
            // Asked from `/`, so that no file of a package can configure the manager.
            let answer =
                Command::new(manager).arg("which").arg(name).current_dir("/").stdin(Stdio::null()).output().ok()?;
            return answer.status.success().then(|| String::from_utf8_lossy(&answer.stdout).trim().into());
        }
        _ => ("PYENV_VERSION", ".python-version"),
    };
    // These three are read and not asked: asking takes ten times as long as a whole run.
    let local = || env::current_dir().ok()?.ancestors().find_map(|folder| fs::read_to_string(folder.join(file)).ok());
    let selected = env::var(variable)
        .ok()
        .filter(|value| !value.is_empty())
        .or_else(local)
        .or_else(|| fs::read_to_string(root.join("version")).ok())?;
    let versions = root.join("versions");
    let newest = |wanted: &str| {
        let numbers = |version: &String| version.split('.').map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
        let installed = names_in(&versions)
            .ok()?
            .into_iter()
            .filter(|version| version == wanted || version.starts_with(&format!("{wanted}.")));
        installed.max_by_key(|version| (version == wanted, numbers(version)))
    };
    selected
        .split([':', '\n', '\r', ' '])
        .filter_map(newest)
        .map(|version| versions.join(version).join("bin").join(name))
        .find(|file| file.exists())
}

pub fn without_dots(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        if component != Component::ParentDir || !clean.pop() {
            clean.push(component);
        }
    }
    clean
}
