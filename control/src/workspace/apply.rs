//! Makes a branch of a run's changes. The working tree, the index and HEAD stay as they are.

use std::{io, path::Path};

use openchia_protocol::evidence::{Blob, Changes, Workspace};
use serde::Serialize;

use super::git::Git;
use crate::{Error, Result, review::Reviewed};

#[derive(Serialize)]
pub struct Applied {
    pub run: String,
    pub branch: String,
    pub commit: String,
    pub files: u64,
}

#[derive(Default)]
pub struct Options<'a> {
    pub branch: Option<String>,
    /// Another checkout than the run's own.
    pub folder: Option<&'a Path>,
    /// Start from the commit that the run had, and not from HEAD.
    pub on_base: bool,
}

/// What a run with a workspace began from and, unless it changed nothing, its changes.
pub fn changes_of(run: &Reviewed) -> Result<(&Workspace, Option<&Changes>)> {
    let none = || {
        Error::input(format_args!("run {} had no workspace", run.started().run))
            .next("start one with `openchia run --workspace DIR`")
    };
    Ok((
        run.started().workspace.as_ref().ok_or_else(none)?,
        run.summary.changes.as_ref().filter(|changes| changes.files > 0),
    ))
}

/// Whether the branch is there, and ends in this run's commit.
pub fn is_applied(run: &Reviewed, branch: &str) -> bool {
    let message =
        |folder: &str| Git::theirs(folder.as_ref()).line(["cat-file", "commit", &format!("refs/heads/{branch}")]).ok();
    let started = run.started();
    started
        .workspace
        .as_ref()
        .and_then(|it| message(&it.folder))
        .is_some_and(|text| text.contains(&format!("Openchia-Run: {}", started.run)))
}

pub fn apply(run: &Reviewed, options: Options<'_>) -> Result<Applied> {
    let (started, verified) = (run.started(), run.verdict.as_ref().map_err(Clone::clone)?);
    let (workspace, changes) = changes_of(run)?;
    let changes =
        changes.ok_or_else(|| Error::input(format_args!("run {} changed nothing in its workspace", started.run)))?;
    let (folder, scratch) = (options.folder.unwrap_or(workspace.folder.as_ref()), tempfile::tempdir()?);
    let git = || Git::theirs(folder).env("GIT_INDEX_FILE", scratch.path().join("index"));

    let branch = options.branch.unwrap_or_else(|| format!("openchia/{}", &started.run[..8]));
    let reference = format!("refs/heads/{branch}");
    if branch.starts_with('-') || git().run(["check-ref-format", &reference]).is_err() {
        git().run(["rev-parse", "--git-dir"]).map_err(|error| error.next("name the checkout with --repo"))?;
        return Err(Error::input(format_args!("`{branch}` cannot be a branch's name")).next("give --branch another"));
    }
    if git().run(["show-ref", "--verify", "--quiet", &reference]).is_ok() {
        return Err(Error::input(format_args!("the branch {branch} already exists")).next("give --branch another name"));
    }
    let mut parent =
        if options.on_base { workspace.commit.clone() } else { git().line(["rev-parse", "--verify", "HEAD"]).ok() };
    git().run(
        parent.as_ref().map_or(vec!["read-tree", "--empty"], |commit| vec!["read-tree", "--end-of-options", commit]),
    )?;

    let has_identity = git().run(["var", "GIT_COMMITTER_IDENT"]).is_ok();
    let commit = |parent: Option<String>, patch: Blob, message: String| {
        let mut content = run.evidence.blobs.open(patch)?;
        let words =
            ["-c", "core.protectHFS=true", "-c", "core.protectNTFS=true", "apply", "--cached", "--whitespace=nowarn"];
        git().feed(words, |to| io::copy(&mut content, to).map(drop)).map_err(|error| {
            Error::input(format_args!("the patch no longer applies, and nothing was changed: {error}"))
                .next("`--on-base` branches from the commit that the run started at, for you to merge")
        })?;
        let identity =
            ["-c", "user.name=openchia", "-c", "user.email=openchia@localhost"].into_iter().filter(|_| !has_identity);
        let tree = git().line(["write-tree"])?;
        git().line(
            identity
                .chain(["commit-tree", &tree, "-m", &message])
                .chain(parent.iter().flat_map(|parent| ["-p", parent])),
        )
    };
    // Once HEAD has moved, what was uncommitted has been committed or given up.
    if let Some(patch) = workspace.uncommitted.filter(|_| parent == workspace.commit) {
        parent = Some(commit(parent, patch, format!("Keep what was uncommitted when run {} started", started.run))?);
    }
    let kind = if verified.replay_of.is_some() { "replay" } else { "run" };
    let trailers = format!(
        "Openchia-Run: {}\nOpenchia-Package: {}\nOpenchia-Seal: {}",
        started.run, started.package, verified.seal
    );
    let message = format!(
        "Apply the changes of {}, {kind} {}\n\nIts status: {}.\n\n{trailers}",
        started.name, started.run, verified.status
    );
    let commit = commit(parent, changes.patch, message)?;
    git().run(["update-ref", &reference, &commit, ""])?;
    Ok(Applied { run: started.run.clone(), branch, commit, files: changes.files })
}
