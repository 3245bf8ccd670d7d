//! `verify`, `export`, `ledger`, `key` and `schema`.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use ed25519_dalek::VerifyingKey;
use openchia::{
    Error, OnFile, Result,
    store::{
        audit, bundle, key,
        ledger::{self, Fact, Ledger, Position},
        verify::{Evidence, Verified},
    },
    terminal::note,
};
use openchia_protocol::{
    Digest,
    evidence::{Entry, Event, LogStream, Record, seal},
    keywords,
    schemars::schema_for,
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
    /// Fail if any content is absent
    #[arg(long)]
    require_content: bool,
    /// Check the ledger, and every run and approval in it
    #[arg(long, conflicts_with_all = ["run", "package", "outputs"])]
    all: bool,
    /// With --all: fail unless the ledger still holds what `ledger head` vouched for
    #[arg(long, value_name = "FILE", requires = "all")]
    checkpoint: Option<PathBuf>,
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    subject: Subject,
    /// The bundle to write, or - for stdout
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Add bodies, logs, outputs, the package and the inputs. Without it the bundle has only their digests
    #[arg(long)]
    with_content: bool,
}

#[derive(Args)]
pub struct Key {
    #[command(subcommand)]
    action: Option<KeyAction>,
    /// Print every key that this home has signed with
    #[arg(long)]
    all: bool,
}

#[derive(Subcommand)]
enum KeyAction {
    /// Sign with a new key from now on. Earlier evidence stays valid
    Rotate,
}

#[derive(Args)]
pub struct LedgerCommand {
    #[command(subcommand)]
    action: Option<LedgerAction>,
}

#[derive(Subcommand)]
enum LedgerAction {
    /// Print a signed checkpoint, to keep somewhere else
    Head,
}

keywords!(Format, "a format" { Journal = "journal", Seal = "seal", Statement = "statement", Ledger = "ledger" });

#[derive(Args)]
pub struct Schema {
    /// journal, seal, statement or ledger
    format: Format,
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
        let outcome = if self.all { self.everything(shell) } else { self.one(shell) };
        if let (Err(error), true) = (&outcome, shell.json) {
            print::json(&json!({"verified": false, "error": error.cause}))?;
        }
        outcome
    }

    fn one(&self, shell: &Shell) -> Exit {
        let mut made = std::collections::HashMap::new();
        let collect = |record: Record| match record.event {
            Event::Output(output) => drop(made.insert(output.content.digest, output.path)),
            Event::Log { stream: LogStream::Stdout, content, .. } => {
                drop(made.insert(content.digest, "(stdout)".into()))
            }
            _ => {}
        };
        let verified =
            Evidence::find(&shell.home, &self.subject.run)?.verify(&self.subject.trust.keys(shell)?, collect)?;
        if verified.replay_of.is_some() && (self.package.is_some() || !self.outputs.is_empty()) {
            return Err(Error::evidence("this is a replay, which proves nothing about a live run")
                .next("verify the run that it replays"));
        }
        if let Some(wanted) = self.package.filter(|wanted| *wanted != verified.package) {
            return Err(Error::evidence(format_args!("the package that ran is {}, not {wanted}", verified.package)));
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
        let audit = audit::audit(&shell.home, &trusted, checkpoint)?;
        self.check_content(audit.blobs_absent)?;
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

/// The file appears whole or not at all, and is private, since it may hold what a run saw.
pub fn write_file<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    if path == Path::new("-") {
        return write(&mut io::stdout().lock());
    }
    // A device or a pipe must not be replaced by a file.
    if path.exists() && !path.is_file() {
        return write(&mut File::create(path).on("write", path)?);
    }
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(".")).on("write", path)?;
    let written = write(&mut file)?;
    file.persist(path).map_err(io::Error::from).on("write", path).map(|_| written)
}

impl Export {
    pub fn run(self, shell: &Shell) -> Exit {
        let (evidence, mut content) = (Evidence::find(&shell.home, &self.subject.run)?, bundle::Content::default());
        let verified = evidence.verify(&self.subject.trust.keys(shell)?, |record| {
            content.blobs.extend(record.event.blobs().filter(|_| self.with_content));
            if let (Event::Started(started), true) = (&record.event, self.with_content) {
                content.snapshots.extend(started.snapshots());
            }
        })?;
        let absent = write_file(&self.output, |file| bundle::export(&shell.home, &evidence, &content, file))?;
        if absent > 0 {
            note(format!("{} no longer kept, and left out", print::count(absent, "piece")));
        }
        if self.output == Path::new("-") {
            return Ok(0);
        }
        let holds = if self.with_content { "with its content" } else { "with digests and no content" };
        let said = format!(
            "wrote run {} to {}, {holds}; a verifier also needs `openchia key`",
            verified.run,
            self.output.display()
        );
        print::either(
            shell.json,
            &json!({"run": verified.run, "bundle": self.output, "key": verified.key, "absent": absent}),
            said,
        )
    }
}

impl Key {
    pub async fn run(self, shell: &Shell) -> Exit {
        let mut ledger = Ledger::open(&shell.home, &shell.config).await?;
        if let Some(KeyAction::Rotate) = self.action {
            if let Some(name) = &shell.config.host.signing_key {
                return Err(Error::input(format_args!("the key is the credential `{name}`"))
                    .next("put a new key in that credential"));
            }
            ledger.rotate_key(&shell.home)?;
        }
        let keys = if self.all { key::own_public(&shell.home)? } else { vec![ledger.public_key()] };
        let pem: String = keys.iter().map(key::public_pem).collect();
        if shell.json {
            print::json(&json!({"key": seal::key_id(&ledger.public_key()), "pem": pem}))
        } else {
            print::text(pem)
        }
    }
}

impl LedgerCommand {
    pub async fn run(self, shell: &Shell) -> Exit {
        if let Some(LedgerAction::Head) = self.action {
            return print::text(Ledger::open(&shell.home, &shell.config).await?.checkpoint()?);
        }
        let mut entries = Vec::new();
        ledger::read(&shell.home, &mut Position::default(), |entry, _| {
            entries.push(entry);
            Ok(())
        })?;
        let mut table = print::Table::default();
        entries
            .iter()
            .for_each(|entry| table.row([entry.seq.to_string(), print::time(entry.time), fact(&entry.event)]));
        if shell.json { print::json(&entries) } else { print::text(table.render()) }
    }
}

fn fact(fact: &Fact) -> String {
    match fact {
        Fact::Approved(approval) => {
            format!("{} approved {}, {}", approval.by, approval.package.short(), approval.review)
        }
        Fact::Revoked { package, by } => format!("{by} revoked {}", package.short()),
        Fact::KeyRotated { new_key } => format!("the key became {}", new_key.short()),
        Fact::Started { run, package } => format!("run {run} of {} started", package.short()),
        Fact::Sealed { run, seal } => format!("run {run} was sealed, {}", seal.short()),
        Fact::Removed { run } => format!("gc removed run {run}"),
        Fact::Checkpoint(head) => format!("checkpoint at {}", head.records),
    }
}

impl Schema {
    pub fn print(&self) -> Exit {
        print::json(&match self.format {
            Format::Journal => schema_for!(Record),
            Format::Seal => schema_for!(seal::Envelope),
            Format::Statement => schema_for!(seal::Statement<seal::Claim>),
            Format::Ledger => schema_for!(Entry<Fact>),
        })
    }
}
