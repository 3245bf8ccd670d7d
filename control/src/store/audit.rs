//! Checks the whole home against its ledger, so that what was deleted shows as well as what was changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use ed25519_dalek::VerifyingKey;
use openchia_protocol::{
    Digest,
    evidence::{Entry, Head},
};
use serde::Serialize;

use super::{
    StoredRun,
    ledger::{self, Fact, Position},
    live, runs_folder,
    verify::Evidence,
};
use crate::{
    Error, OnFile, Result,
    approval::{self, Record},
    home::{Home, names_in},
    terminal::Meter,
};

#[derive(Default, Serialize)]
pub struct Audit {
    pub entries: u64,
    pub runs_verified: usize,
    pub runs_live: usize,
    pub runs_removed_by_gc: usize,
    pub blobs_absent: usize,
    pub problems: Vec<String>,
}

enum State {
    Started,
    Sealed(Digest),
    Removed,
}

/// The head that a checkpoint vouches for.
pub fn read_checkpoint(path: &Path, trusted: &[VerifyingKey]) -> Result<Head> {
    let line = fs::read_to_string(path).on("read", path)?.trim_start_matches('\u{feff}').trim().to_owned() + "\n";
    match serde_json::from_str::<Entry<Fact>>(&line) {
        Ok(Entry { event: Fact::Checkpoint(head), .. }) if ledger::is_signed(line.as_bytes(), trusted) => Ok(head),
        _ => Err(Error::evidence(format_args!("{} is not a checkpoint signed by a trusted key", path.display()))
            .next("use what `openchia ledger head` printed, unchanged")),
    }
}

pub fn audit(home: &Home, trusted: &[VerifyingKey], checkpoint: Option<Head>) -> Result<Audit> {
    // Listed before the ledger is read, so that a run that starts or ends meanwhile is not taken for a fault.
    let stored: BTreeSet<_> = names_in(&runs_folder(home))?.into_iter().collect();
    let mut live: BTreeSet<_> = names_in(&live::folder(home))?.into_iter().collect();
    let (mut audit, mut position) = (Audit::default(), Position::default());
    let (mut runs, mut approvals) = (BTreeMap::new(), BTreeMap::<_, Record>::new());
    let mut meter = Meter::of_bytes("verifying the ledger", fs::metadata(ledger::file(home)).ok().map(|it| it.len()));
    ledger::read(home, &mut position, |entry, line| {
        meter.add(line.len() as u64);
        if !ledger::is_signed(line, trusted) {
            return Err(Error::evidence(format_args!(
                "entry {} of the ledger was changed, or is not signed by a trusted key",
                entry.seq
            )));
        }
        if checkpoint.is_some_and(|head| head.records == entry.seq + 1 && head.last != Digest::of(line)) {
            return Err(Error::evidence(format_args!(
                "the ledger was rewritten: entry {} is not the checkpoint's",
                entry.seq
            )));
        }
        match entry.event {
            Fact::Started { run, .. } => drop(runs.insert(run, State::Started)),
            Fact::Sealed { run, seal } => drop(runs.insert(run, State::Sealed(seal))),
            Fact::Removed { run } => drop(runs.insert(run, State::Removed)),
            Fact::Approved(approval) => approvals.entry(approval.package).or_default().add(approval),
            Fact::Revoked { package, .. } | Fact::Declined { package, .. } => drop(approvals.remove(&package)),
            Fact::KeyRotated { .. } | Fact::Checkpoint(_) => {}
        }
        Ok(())
    })?;
    drop(meter);
    audit.entries = position.chain.0.records;
    if let Some(head) = checkpoint.filter(|head| head.records > audit.entries) {
        audit.problems.push(format!(
            "the ledger was cut short: it had {} entries at the checkpoint, and has {}",
            head.records, audit.entries
        ));
    }
    live.extend(names_in(&live::folder(home))?);

    let unlisted = stored.iter().filter(|id| !runs.contains_key(*id) && !live.contains(*id));
    audit.problems.extend(unlisted.map(|id| format!("run {id} is in the store and not in the ledger")));
    for (id, state) in Meter::over("verifying runs", &runs) {
        let run = StoredRun::at(home, id);
        match state {
            State::Removed => audit.runs_removed_by_gc += 1,
            _ if !run.folder.exists() => {
                audit.problems.push(format!("run {id} is in the ledger, and has been deleted"))
            }
            State::Started if live.contains(id) || !stored.contains(id) => audit.runs_live += 1,
            State::Started => audit.problems.push(format!("run {id} started, and the ledger has no seal for it")),
            State::Sealed(seal) => match Evidence::of_run(&run).and_then(|evidence| evidence.verify(trusted, drop)) {
                Ok(verified) if verified.seal == *seal => {
                    audit.runs_verified += 1;
                    audit.blobs_absent += verified.blobs_absent;
                }
                Ok(_) => audit.problems.push(format!("run {id} has another seal than the ledger's")),
                Err(error) => audit.problems.push(format!("run {id}: {error}")),
            },
        }
    }
    for package in approval::all(home)?.into_iter().chain(approvals.keys().copied()).collect::<BTreeSet<_>>() {
        if Record::read(home, package)?.approvals != approvals.remove(&package).unwrap_or_default().approvals {
            audit.problems.push(format!("the approval of {package} is not what the ledger says"));
        }
    }
    Ok(audit)
}
