//! `verify`, and the arguments that say whose evidence to believe.

use std::{fs::File, path::PathBuf};

use clap::Args;
use ed25519_dalek::VerifyingKey;
use openchia::{
    Error, OnFile, Result,
    approval::{SshKey, signer_of},
    store::{
        audit, key,
        verify::{Evidence, Verified},
    },
    terminal::note,
};
use openchia_protocol::{
    Digest,
    evidence::{Event, LogStream, MAIN_SANDBOX, Record},
};
use serde_json::json;

use super::{Exit, Shell, print};

/// Which evidence, and whose signature to accept.
#[derive(Args)]
pub struct Subject {
    /// A run's id, the start of one, `last`, or a bundle
    #[arg(default_value = "last", value_name = "RUN|FILE")]
    pub run: PathBuf,
    #[command(flatten)]
    pub trust: Trust,
}

#[derive(Args)]
pub struct Trust {
    /// Trust only this public key, and not the home's own or its config's
    #[arg(long = "key", value_name = "PEM")]
    keys: Vec<PathBuf>,
}

impl Trust {
    pub fn keys(&self, shell: &Shell) -> Result<Vec<VerifyingKey>> {
        key::trusted(&shell.home, &shell.config, &self.keys)
    }
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    subject: Subject,
    /// Fail unless this package ran
    #[arg(long, value_name = "ID")]
    package: Option<Digest>,
    /// Fail unless this file is one of the run's outputs, or its stdout
    #[arg(long = "output", value_name = "FILE")]
    outputs: Vec<PathBuf>,
    /// Fail unless this key's approval was in force when the run started: an SSH public key, or a file with one
    #[arg(long = "require-approver", value_name = "KEY")]
    approvers: Vec<String>,
    /// Fail if any content is absent
    #[arg(long)]
    require_content: bool,
    /// Check the ledger, and every run and approval in it
    #[arg(long, conflicts_with_all = ["run", "package", "outputs", "approvers"])]
    all: bool,
    /// Check a batch's summary, by its file or the batch's id, and the runs that it names
    #[arg(long, value_name = "FILE|ID", conflicts_with_all = ["run", "package", "outputs", "approvers", "all", "require_content"])]
    batch: Option<PathBuf>,
    /// With --all: fail unless the ledger still holds what `ledger head` vouched for
    #[arg(long, value_name = "FILE", requires = "all")]
    checkpoint: Option<PathBuf>,
}

pub fn describe(verified: &Verified) -> String {
    let absent = match verified.blobs_absent {
        0 => String::new(),
        absent => {
            format!("; the content of {} is absent (pruned, left out or never kept)", print::count(absent, "blob"))
        }
    };
    let replay =
        verified.replay_of.as_ref().map(|run| format!(" as a REPLAY of {run}, not a live run")).unwrap_or_default();
    let (records, blobs) = (print::count(verified.records, "record"), print::count(verified.blobs_checked, "blob"));
    format!("verified{replay}: {records} and {blobs}, signed by key {}{absent}", verified.key.short())
}

impl Verify {
    pub fn run(self, shell: &Shell) -> Exit {
        let outcome = match &self.batch {
            Some(summary) => self.batch(shell, summary),
            None if self.all => self.everything(shell),
            None => self.one(shell),
        };
        if let (Err(error), true) = (&outcome, shell.json) {
            print::json(&json!({"verified": false, "error": error.cause}))?;
        }
        outcome
    }

    fn one(&self, shell: &Shell) -> Exit {
        let mut made = std::collections::HashMap::new();
        let mut approvers = Vec::new();
        let collect = |record: Record| match record.event {
            Event::Started(started) => {
                let in_force =
                    started.approvals().filter(|it| it.package == started.package && !it.has_expired(record.time));
                approvers.extend(in_force.filter(|_| !self.approvers.is_empty()).filter_map(signer_of));
            }
            Event::Output(output) => drop(made.insert(output.content.digest, output.path)),
            Event::Log { stream: LogStream::Stdout, content, .. }
                if record.sandbox.as_deref() == Some(MAIN_SANDBOX) =>
            {
                drop(made.insert(content.digest, "(stdout)".into()))
            }
            _ => {}
        };
        let verified =
            Evidence::find(&shell.home, &self.subject.run)?.verify(&self.subject.trust.keys(shell)?, collect)?;
        if verified.replay_of.is_some()
            && (self.package.is_some() || !self.outputs.is_empty() || !self.approvers.is_empty())
        {
            return Err(Error::evidence("this is a replay, which proves nothing about a live run")
                .next("verify the run that it replays"));
        }
        if let Some(wanted) = self.package.filter(|wanted| *wanted != verified.package) {
            return Err(Error::evidence(format_args!("the package that ran is {}, not {wanted}", verified.package)));
        }
        for name in &self.approvers {
            let key = SshKey::named(name)?;
            if !approvers.contains(&key) {
                return Err(Error::evidence(format_args!(
                    "run {} has no approval by the key {}",
                    verified.run,
                    key.fingerprint()
                )));
            }
        }
        self.check_content(verified.blobs_absent)?;
        let mut proven = Vec::new();
        for file in &self.outputs {
            let name = made.get(&File::open(file).and_then(Digest::of_reader).on("read", file)?);
            proven.push((
                file,
                name.ok_or_else(|| {
                    Error::evidence(format_args!("{} did not come from run {}", file.display(), verified.run))
                })?,
            ));
        }
        let mut said = format!("run {} {}", verified.run, describe(&verified));
        said.extend(proven.iter().map(|(file, name)| format!("; {} is its output {name}", file.display())));
        let mut whole = json!(verified);
        whole["verified"] = true.into();
        print::either(shell.json, &whole, said)
    }

    fn batch(&self, shell: &Shell, name: &std::path::Path) -> Exit {
        let (summary, absent) = openchia::batch::verify(&shell.home, name, &self.subject.trust.keys(shell)?)?;
        let runs = summary.tasks.iter().map(|task| task.runs.len()).sum::<usize>();
        let missing = if absent > 0 { format!("; {absent} more are not in this store") } else { String::new() };
        let said = format!(
            "batch {} verified, with {}{missing}: {}",
            summary.batch,
            print::count(runs - absent, "run"),
            super::batch::tally(&summary)
        );
        print::either(
            shell.json,
            &json!({"verified": true, "runs_verified": runs - absent, "runs_absent": absent, "summary": summary}),
            said,
        )
    }

    fn check_content(&self, absent: usize) -> Result<()> {
        if self.require_content && absent > 0 {
            return Err(Error::evidence(format_args!("the content of {} is absent", print::count(absent, "blob")))
                .next("export it with --with-content"));
        }
        Ok(())
    }

    fn everything(&self, shell: &Shell) -> Exit {
        let trusted = self.subject.trust.keys(shell)?;
        let checkpoint = self.checkpoint.as_ref().map(|file| audit::read_checkpoint(file, &trusted)).transpose()?;
        let mut audit = audit::audit(&shell.home, &trusted, checkpoint)?;
        audit.problems.extend(self.check_content(audit.blobs_absent).err().map(|error| error.cause));
        audit.problems.iter().for_each(note);
        let said = format!(
            "{}: the ledger has {} entries; {} verified, {} live, {} removed by gc",
            if audit.problems.is_empty() { "verified" } else { "DOES NOT VERIFY" },
            audit.entries,
            print::count(audit.runs_verified, "run"),
            audit.runs_live,
            audit.runs_removed_by_gc
        );
        let mut whole = json!(audit);
        whole["verified"] = audit.problems.is_empty().into();
        print::either(shell.json, &whole, said).map(|_| u8::from(!audit.problems.is_empty()))
    }
}
