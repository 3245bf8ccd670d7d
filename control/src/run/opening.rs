//! What is stored before a run's program may start: its claim on the run that it resumes, and its first record.

use openchia_protocol::{
    Digest,
    evidence::{Event, FORMAT, Predecessor, Started},
};

use super::{Request, stage::Stage};
use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, user_name, write_once},
    store::{StoredRun, journal::Journal, ledger::Fact, live},
};

const POLICIES: Digest = Digest(*include_bytes!(concat!(env!("OUT_DIR"), "/policies.sha256")));

/// An empty journal for the run.
pub fn journal(home: &Home, config: &Config, request: &Request) -> Result<Journal> {
    if let Some(Predecessor::Resumed { run: earlier, .. }) = request.again.as_ref().map(|again| &again.predecessor) {
        claim_resume(home, earlier, &request.id)?;
    }
    Journal::create(StoredRun::at(home, &request.id), !config.host.digests_only)
}

pub fn record_start(Stage { config, request, journal, ledger, .. }: &Stage) -> Result<()> {
    let (Request { admitted, command, .. }, run) = (request, &journal.run);
    let words: Vec<u8> = command.iter().flat_map(|word| word.as_encoded_bytes().iter().copied().chain([0])).collect();
    let workspace = request.workspace.as_ref().map(|origin| origin.record(&journal.blobs)).transpose();
    let started = Started {
        format: FORMAT,
        run: run.id.clone(),
        openchia: crate::VERSION.into(),
        user: user_name(),
        package: admitted.package.id,
        name: admitted.package.manifest.name.clone(),
        approval: admitted.approvals.first().cloned(),
        co_approvals: admitted.approvals.iter().skip(1).cloned().collect(),
        layers: request.layers.clone(),
        command: journal.blobs.keep(&words).on("write to", &run.folder)?,
        inputs: request.inputs.clone(),
        workspace: workspace.on("write to", &run.folder)?,
        config: config.record(&admitted.authority(admitted.package.manifest.authority())),
        policies: POLICIES,
        budget_usd: request.purse.budget(),
        own_words: admitted.package.manifest.command.len() as u32,
        predecessor: request.again.as_ref().map(|again| again.predecessor.clone()),
    };
    journal.record(None, Event::Started(started.into())).on("write to", &run.folder)?;
    ledger.append(Fact::Started { run: run.id.clone(), package: admitted.package.id }).map(drop)
}

/// Two resumes of one run would each get the whole of its remaining budget.
fn claim_resume(home: &Home, earlier: &str, run: &str) -> Result<()> {
    // A claimant that died before its first record has spent nothing, and the next claim is made beside its own.
    for attempt in 0.. {
        let claim = StoredRun::at(home, earlier).folder.join(resume_claim(attempt));
        if write_once(&claim, run.as_bytes(), 0o600)? {
            break;
        }
        let other = std::fs::read_to_string(&claim).on("read", &claim)?;
        if live::is_live(home, &other)? || crate::store::ledger::has_started(home, &other)? {
            return Err(Error::input(format_args!("run {earlier} was already resumed, as run {other}"))
                .next(format_args!("go on with `openchia resume {other}`")));
        }
    }
    Ok(())
}

fn resume_claim(attempt: u32) -> String {
    if attempt == 0 { "resumed-by".into() } else { format!("resumed-by-{attempt}") }
}
