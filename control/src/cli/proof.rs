//! `verify` and `key`.

use std::path::PathBuf;

use clap::Args;
use openchia::store::{
    StoredRun, key,
    ledger::Ledger,
    verify::{Evidence, Verified},
};
use openchia_protocol::evidence::seal::key_id;
use serde_json::json;

use super::{Exit, Shell, print};

#[derive(Args)]
pub struct Verify {
    /// A run's id, the start of one, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Trust only this public key
    #[arg(long = "key", value_name = "PEM")]
    keys: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Key {}

impl Verify {
    pub fn run(self, shell: &Shell) -> Exit {
        let evidence = Evidence::of_run(&StoredRun::find(&shell.home, &self.run)?)?;
        let verified = evidence.verify(&key::trusted(&shell.home, &shell.config, &self.keys)?, drop)?;
        print::either(shell.json, &verified, format_args!("run {} {}", verified.run, describe(&verified)))
    }
}

impl Key {
    pub async fn run(self, shell: &Shell) -> Exit {
        let key = Ledger::open(&shell.home, &shell.config).await?.public_key();
        let pem = key::public_pem(&key);
        if shell.json { print::json(&json!({"key": key_id(&key), "pem": pem})) } else { print::text(pem) }
    }
}

pub fn describe(verified: &Verified) -> String {
    let absent = if verified.blobs_absent > 0 {
        format!("; the content of {} is absent", print::count(verified.blobs_absent, "more blob"))
    } else {
        String::new()
    };
    format!(
        "verified: {} and {}, signed by key {}{absent}",
        print::count(verified.records, "record"),
        print::count(verified.blobs_checked, "blob"),
        verified.key.short()
    )
}
