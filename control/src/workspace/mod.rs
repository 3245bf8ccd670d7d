//! A copy of a git checkout for a sandbox to work in, and the way of its changes back to a branch.

pub mod apply;
mod changes;
#[cfg(fuzzing)]
pub mod fuzz;
mod git;
mod patch;
mod screen;

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

pub use changes::{Collector, State};
use git::Git;
use openchia_protocol::{Digest, evidence::Workspace, tree::Tree};

use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, create_private_folder},
    package::{
        is_private,
        snapshot::{self, Draft},
    },
    store::blobs::{BlobWriter, Blobs},
};

/// Enough for `git log` and `git blame` to be of use, without a large project's whole past.
const DEPTH: &str = "--depth=50";
const GIT: &str = ".git";

/// A checkout as it was when a run was asked for.
#[derive(Clone)]
pub struct Origin {
    snapshot: Digest,
    tree: std::sync::Arc<Tree>,
    folder: String,
    commit: Option<String>,
    uncommitted: Vec<u8>,
}

fn names(listing: &[u8]) -> impl Iterator<Item = &Path> {
    listing.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(|name| Path::new(OsStr::from_bytes(name)))
}

impl Origin {
    /// Of the working tree as it is or, with a `branch`, of that alone.
    pub fn of(home: &Home, config: &Config, folder: &Path, branch: Option<&str>) -> Result<Self> {
        let folder = fs::canonicalize(folder).on("read the workspace", folder)?;
        let theirs = || Git::theirs(&folder);
        let top = theirs().line(["rev-parse", "--show-toplevel"]).map_err(|error| {
            Error::input(format_args!("{} is not a git checkout ({error})", folder.display()))
                .next("run `git init` there, or pass it with --input")
        })?;
        if fs::canonicalize(&top).on("read", &top)? != folder {
            return Err(Error::input(format_args!(
                "{} is only a part of a checkout, whose history would come along",
                folder.display()
            ))
            .next(format_args!("name {top}, or pass the folder with --input")));
        }
        let found = theirs().line([
            "rev-parse",
            "--verify",
            "--end-of-options",
            &format!("{}^{{commit}}", branch.unwrap_or("HEAD")),
        ]);
        let commit = if branch.is_some() { Some(found?) } else { found.ok() };
        let name = branch
            .map(Into::into)
            .or_else(|| theirs().line(["symbolic-ref", "--short", "HEAD"]).ok())
            .unwrap_or("main".into());
        let history = history(home, &folder, commit.as_deref(), &name)?;

        let scratch = create_private_folder(&home.cache(""))
            .and_then(|()| tempfile::tempdir_in(home.cache("")))
            .on("write to", home.cache(""))?;
        let (mut draft, mut changed) = (Draft::new(home, config, &folder), Vec::new());
        if branch.is_some() {
            let files = scratch.path().join("files");
            fs::create_dir(&files).on("write", &files)?;
            Git::ours(&history).within(&files).run(["checkout-index", "--all"])?;
            draft.add_listed(&files, names(&Git::ours(&history).within(&files).run(["ls-files", "-z"])?))?;
        } else {
            let status = Git::without_own_filters(&folder)?.run([
                "status",
                "--porcelain",
                "-z",
                "--no-renames",
                "--untracked-files=all",
                "--ignore-submodules=all",
            ])?;
            // Each entry is two letters, a space and a path. Secrets that nobody committed stay behind, ignored or not.
            let entries = status.split(|byte| *byte == 0).filter(|entry| entry.len() > 3 && !entry.ends_with(b"/"));
            let entries = entries.map(|entry| (entry.starts_with(b"??"), Path::new(OsStr::from_bytes(&entry[3..]))));
            changed = entries
                .filter(|(is_new, path)| !(*is_new && path.iter().any(is_private)))
                .map(|(_, path)| path.to_owned())
                .collect();
            let tracked = theirs().run(["ls-files", "-z"])?;
            draft.add_listed(&folder, names(&tracked).chain(changed.iter().map(PathBuf::as_path)))?;
        }
        draft.add_folder(&history, GIT.as_ref(), false)?;
        let stored = draft.store()?;
        let uncommitted =
            uncommitted(&history, &snapshot::folder(home, stored.digest), scratch.path(), commit.as_deref(), &changed)?;
        Ok(Self {
            snapshot: stored.digest,
            tree: stored.tree.into(),
            folder: folder.to_string_lossy().into(),
            commit,
            uncommitted,
        })
    }

    /// The one that an earlier run had.
    pub fn recorded(home: &Home, record: &Workspace, blobs: &Blobs) -> Result<Self> {
        let Workspace { snapshot, folder, commit, uncommitted } = record.clone();
        let uncommitted = uncommitted.map(|blob| blobs.read(blob)).transpose()?.unwrap_or_default();
        Ok(Self { snapshot, tree: snapshot::open(home, snapshot)?.into(), folder, commit, uncommitted })
    }

    pub fn record(&self, blobs: &std::sync::Arc<BlobWriter>) -> io::Result<Workspace> {
        let uncommitted =
            (!self.uncommitted.is_empty()).then(|| blobs.output_sink().fill(&self.uncommitted[..])).transpose()?;
        Ok(Workspace { snapshot: self.snapshot, folder: self.folder.clone(), commit: self.commit.clone(), uncommitted })
    }
}

/// Every folder that a checkout's history comes from.
pub fn stores(checkout: &Path) -> Result<Vec<PathBuf>> {
    let own =
        Git::theirs(checkout).line(["rev-parse", "--path-format=absolute", "--git-dir", "--git-path", "objects"])?;
    let borrowed = Git::theirs(checkout).line(["-c", "core.quotePath=false", "count-objects", "-v"])?;
    Ok(own
        .lines()
        .chain(borrowed.lines().filter_map(|line| line.strip_prefix("alternate: ")))
        .map(Into::into)
        .collect())
}

/// A repository with the last commits of one branch, and no hook, remote, stash or setting of the user's.
/// It is kept, so that an unchanged checkout gives the snapshot that the store has already.
fn history(home: &Home, checkout: &Path, commit: Option<&str>, branch: &str) -> Result<PathBuf> {
    let folder = home.cache("histories");
    let place = folder.join(Digest::of(format!("{commit:?} {branch}")).hex());
    if fs::File::open(&place).and_then(|kept| kept.set_modified(std::time::SystemTime::now())).is_ok() {
        return Ok(place);
    }
    let staging =
        create_private_folder(&folder).and_then(|()| tempfile::tempdir_in(&folder)).on("write to", &folder)?;
    let (ours, head) = (|| Git::ours(staging.path()), format!("refs/heads/{branch}"));
    Git::init(staging.path(), commit)?;
    ours().run(["symbolic-ref", "HEAD", &head])?;
    if let Some(commit) = commit {
        let serve = "--upload-pack=git -c uploadpack.allowAnySHA1InWant=true -c 'safe.directory=*' upload-pack";
        let words = [
            "-c",
            "fetch.unpackLimit=1",
            "fetch",
            "-q",
            DEPTH,
            "--no-tags",
            "--no-write-fetch-head",
            "--no-auto-gc",
            serve,
        ];
        ours().run(
            words.map(OsStr::new).into_iter().chain([checkout.as_os_str(), format!("{commit}:{head}").as_ref()]),
        )?;
        ours().run(["read-tree", "HEAD"])?;
    }
    // So that an agent can commit.
    for (key, value) in [("core.bare", "false"), ("user.name", "agent"), ("user.email", "agent@sandbox.invalid")] {
        ours().run(["config", key, value])?;
    }
    // If a parallel run got there first, its copy serves as well.
    fs::rename(staging.path(), &place)
        .or_else(|error| if place.exists() { Ok(()) } else { Err(error) })
        .on("write", &place)?;
    Ok(place)
}

/// How the snapshot differs from its commit, worked out without writing to either repository.
fn uncommitted(
    history: &Path,
    snapshot: &Path,
    scratch: &Path,
    commit: Option<&str>,
    changed: &[PathBuf],
) -> Result<Vec<u8>> {
    if changed.is_empty() {
        return Ok(Vec::new());
    }
    let git = || {
        let git = Git::ours(history).within(snapshot).env("GIT_INDEX_FILE", scratch.join("index"));
        git.env("GIT_OBJECT_DIRECTORY", scratch).env("GIT_ALTERNATE_OBJECT_DIRECTORIES", history.join("objects"))
    };
    git().run(["read-tree", commit.unwrap_or("--empty")])?;
    let before = git().line(["write-tree"])?;
    git().feed(["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], |to| {
        changed.iter().try_for_each(|path| to.write_all(&[path.as_os_str().as_bytes(), b"\0"].concat()))
    })?;
    git().run(["diff-index", "--cached", "-p", "--binary", "--full-index", &before])
}
