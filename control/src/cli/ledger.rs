//! `ledger` and `key`.

use clap::{Args, Subcommand};
use openchia::{
    Error,
    store::{
        key,
        ledger::{self, Fact, Ledger, Position},
    },
};
use openchia_protocol::evidence::seal;
use serde_json::json;

use super::{Exit, Shell, print};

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
        Fact::Revoked { package, by, reason } | Fact::Declined { package, by, reason } => {
            let verb = if matches!(fact, Fact::Revoked { .. }) { "revoked" } else { "declined" };
            format!(
                "{by} {verb} {}{}",
                package.short(),
                reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
            )
        }
        Fact::KeyRotated { new_key } => format!("the key became {}", new_key.short()),
        Fact::Started { run, package } => format!("run {run} of {} started", package.short()),
        Fact::Sealed { run, seal } => format!("run {run} was sealed, {}", seal.short()),
        Fact::Removed { run } => format!("gc removed run {run}"),
        Fact::Checkpoint(head) => format!("checkpoint at {}", head.records),
    }
}
