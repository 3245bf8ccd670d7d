//! `gc`.

use clap::Args;
use jiff::Timestamp;
use openchia::{
    launch,
    store::{
        gc::{self, Retention},
        ledger::Ledger,
    },
    terminal::note,
};
use openchia_protocol::units::Size;

use super::{Exit, Shell, print, search::when};

/// With no option it removes only copies of packages and inputs that no run or approval uses.
#[derive(Args)]
pub struct Gc {
    /// Drop the content of runs older than this, such as 30d. They still verify
    #[arg(long, value_name = "AGE", value_parser = when)]
    older_than: Option<Timestamp>,
    /// Remove runs older than this altogether
    #[arg(long, value_name = "AGE", value_parser = when)]
    remove_older_than: Option<Timestamp>,
    /// Drop content, oldest first, and then whole runs, until the store is this small
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
    /// Only say what would go
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl Gc {
    pub async fn run(self, shell: &Shell) -> Exit {
        let retention = Retention {
            drop_content_before: self.older_than,
            remove_runs_before: self.remove_older_than,
            max_size: self.max_size,
        };
        let sweep = gc::plan(&shell.home, &retention)?;
        if !self.dry_run {
            gc::apply(&shell.home, &Ledger::open(&shell.home, &shell.config).await?, &sweep)?;
            if let Err(error) = launch::remove_unused_volumes(&shell.home).await {
                note(format!("an engine's volumes were left as they are: {error}"));
            }
        }
        if self.max_size.is_some_and(|most| sweep.bytes_left > most.0) {
            note(
                "the store stays above --max-size: live runs, approved packages and snapshots used in the last hour are kept",
            );
        }
        let said = format!(
            "{} {}: the content of {}, {} and {}; {} is left",
            if self.dry_run { "would free" } else { "freed" },
            Size(sweep.bytes_freed).approximate(),
            print::count(sweep.pruned.len(), "run"),
            print::count(sweep.removed.len(), "whole run"),
            print::count(sweep.snapshots.len(), "snapshot"),
            Size(sweep.bytes_left).approximate()
        );
        print::either(shell.json, &sweep, said)
    }
}
