//! A run from its first record to its seal.

pub mod again;
mod context;
mod day;
pub mod deliver;
mod endings;
mod episode;
mod handshake;
mod matching;
mod permit;
mod plan;
pub mod recording;
mod request;
mod session;
mod stage;
mod streams;

use std::sync::Arc;

use openchia_protocol::{
    Digest,
    evidence::{Ending, Event, FORMAT, Predecessor, Started, Summary},
};
pub use request::{Console, Request};
use stage::{Stage, Venue};

use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, user_name, write_once},
    launch::Supply,
    store::{
        StoredRun,
        journal::Journal,
        ledger::{Fact, Ledger},
        live::{self, Marker, Note},
    },
};

const POLICIES: Digest = Digest(*include_bytes!(concat!(env!("OUT_DIR"), "/policies.sha256")));

pub struct Sealed {
    pub run: StoredRun,
    pub ending: Ending,
    pub summary: Summary,
    /// Why no sandbox could be started, if none was.
    pub refusal: Option<Error>,
}

/// An error means that nothing was started, or that the evidence could not be sealed.
pub async fn run(
    home: &Home,
    config: &Config,
    request: Request,
    mut console: Console,
    supply: &Supply,
) -> Result<Sealed> {
    let venue = Venue::check(home, config, &request).await?;
    let (ledger, run) = (Ledger::open(home, config).await?, StoredRun::at(home, &request.id));
    let marker = Marker::create(home, &run.id)?;
    if supply.is_for_many_runs() {
        marker.note(&Note::Shared)?;
    }
    let journal = match begin(home, config, &request, &run, &ledger) {
        Ok(journal) => journal,
        Err(error) if run.folder.exists() => return Err(error),
        Err(error) => return marker.remove().and(Err(error)),
    };
    console.started.take().into_iter().for_each(|tell| tell());

    let stage = Stage::new(home, config, request, venue, (journal, marker), supply, &mut console);
    let (ending, refusal) = stage.perform(console).await;

    // The sandboxes are torn down while the evidence goes to disk.
    let Stage { journal, marker, .. } = &*stage;
    let sealed = journal
        .record(None, Event::Ended(ending.clone()))
        .on("write to", &run.folder)
        .and_then(|()| journal.seal(&ledger));
    let is_removed = stage.is_removed().await;
    let summary = sealed.map_err(|error| error.next("the next openchia command seals this run, once there is room"))?;
    if is_removed { marker.remove() } else { marker.note(&Note::Sealed) }?;
    Ok(Sealed { run, ending, summary, refusal })
}

fn begin(home: &Home, config: &Config, request: &Request, run: &StoredRun, ledger: &Ledger) -> Result<Arc<Journal>> {
    let Request { admitted, command, .. } = request;
    let predecessor = request.again.as_ref().map(|again| again.predecessor.clone());
    if let Some(Predecessor::Resumed { run: earlier, .. }) = &predecessor {
        claim_resume(home, earlier, &run.id)?;
    }
    let journal = Journal::create(run.clone(), !config.host.digests_only)?;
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
        predecessor,
    };
    journal.record(None, Event::Started(started.into())).on("write to", &run.folder)?;
    ledger.append(Fact::Started { run: run.id.clone(), package: admitted.package.id })?;
    Ok(journal.into())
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
