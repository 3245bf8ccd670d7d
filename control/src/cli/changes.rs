//! `diff` and `apply`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use clap::Args;
use openchia::{
    Error,
    terminal::escape_lines,
    workspace::apply::{self, Options},
};
use serde_json::json;

use super::{Exit, Shell, evidence, print, verify::Subject};

#[derive(Args)]
pub struct Diff {
    #[command(flatten)]
    subject: Subject,
    /// The changes as they were when this Episode ended, by the name that `evidence` shows
    #[arg(long, value_name = "NAME")]
    episode: Option<String>,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    subject: Subject,
    /// The new branch; openchia/RUN unless given
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
    /// Make it in this checkout, and not in the run's own
    #[arg(long, value_name = "DIR")]
    repo: Option<PathBuf>,
    /// Branch from the commit that the run started at, and not from HEAD
    #[arg(long)]
    on_base: bool,
}

impl Diff {
    pub fn run(self, shell: &Shell) -> Exit {
        let run = evidence::open(shell, &self.subject.run, &self.subject.trust)?;
        evidence::warn_if_unverified(&run);
        let changes = match (&self.episode, apply::changes_of(&run)?) {
            (None, (_, changes)) => changes,
            (Some(name), _) => {
                let none = || {
                    Error::input(format_args!("no Episode named `{name}` wrote to the workspace"))
                        .next("`openchia evidence` lists them")
                };
                Some(openchia::store::logs::episode_named(&run.summary, name)?.changes.as_ref().ok_or_else(none)?)
            }
        };
        let patch = changes.map(|changes| run.evidence.blobs.read(changes.patch)).transpose()?.unwrap_or_default();
        if shell.json {
            let files = changes.map_or(0, |changes| changes.files);
            print::json(&json!({"run": run.started().run, "files": files, "patch": String::from_utf8_lossy(&patch)}))
        } else if io::stdout().is_terminal() {
            // Not even colours: a patch is read to be judged.
            print::text(escape_lines(&String::from_utf8_lossy(&patch)) + if patch.is_empty() { "" } else { "\n" })
        } else {
            print::text(patch)
        }
    }
}

impl Apply {
    pub fn run(self, shell: &Shell) -> Exit {
        let run = evidence::open(shell, &self.subject.run, &self.subject.trust)?;
        let applied =
            apply::apply(&run, Options { branch: self.branch, folder: self.repo.as_deref(), on_base: self.on_base })?;
        let said = format!(
            "made the branch {} with {} changed; your checkout is as it was",
            applied.branch,
            print::count(applied.files, "file")
        );
        print::either(shell.json, &applied, said)
    }
}
