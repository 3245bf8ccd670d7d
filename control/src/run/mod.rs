//! A run from its first record to its seal.

pub mod again;
mod context;
mod day;
pub mod deliver;
mod handshake;
mod plan;
pub mod recording;
mod session;
mod streams;

use std::{
    ffi::OsString,
    io::{Read, Write},
    sync::Arc,
};

use context::Context;
use handshake::Failure;
use openchia_broker::{Broker, Progress};
use openchia_protocol::{
    Digest,
    dependencies::Layer,
    evidence::{Ending, Event, Executor, FORMAT, Input, MAIN_SANDBOX, Predecessor, Started, Status, Summary},
    units::Usd,
};
use tokio::sync::watch;

use crate::{
    Error, OnFile, Result,
    config::Config,
    dependencies::{self, Workshop},
    home::{Home, random_id, user_name, write_once},
    launch::{self, choice::Site},
    package::Admitted,
    runtime::{HostRuntime, pin},
    store::{
        StoredRun,
        journal::Journal,
        ledger::{Fact, Ledger},
        live::{Marker, Note},
    },
};

const POLICIES: Digest = Digest(*include_bytes!(concat!(env!("OUT_DIR"), "/policies.sha256")));

pub struct Request {
    pub admitted: Admitted,
    /// The whole command line.
    pub command: Vec<OsString>,
    pub inputs: Vec<Input>,
    pub layers: Vec<Layer>,
    pub site: Site,
    pub budget: Option<Usd>,
    /// For a replay or a resume.
    pub again: Option<again::Again>,
}

impl Request {
    pub(crate) fn new(admitted: Admitted, site: Site) -> Self {
        let command = admitted.package.manifest.command.iter().map(Into::into).collect();
        Self { admitted, command, inputs: Vec::new(), layers: Vec::new(), site, budget: None, again: None }
    }

    /// Installs the package's dependencies if need be, and checks a pinned runtime.
    pub async fn prepare(home: &Home, config: &Config, admitted: Admitted, site: Site) -> Result<Self> {
        let package = &admitted.package;
        if admitted.is_pinned {
            pin::check(home, config, &site, package, &admitted.approvals).await?;
        }
        let layers = dependencies::provide(&Workshop::for_package(home, config, &site, package), package, None).await?;
        Ok(Self { layers, ..Self::new(admitted, site) })
    }
}

/// Whoever is attending the run.
pub struct Console {
    pub stdin: Option<Box<dyn Read + Send>>,
    pub stdout: Box<dyn Write + Send>,
    pub stderr: Box<dyn Write + Send>,
    /// A person is watching stdout, so output should not wait in buffers.
    pub is_watched: bool,
    pub progress: Box<dyn Fn(Progress) + Send + Sync>,
    /// How many times they have asked to stop. The second time does not wait.
    pub stops: watch::Receiver<u32>,
}

impl Console {
    pub fn unattended() -> Self {
        let (stdout, stderr) = (Box::new(std::io::sink()), Box::new(std::io::sink()));
        Self { stdin: None, stdout, stderr, is_watched: false, progress: Box::new(drop), stops: watch::channel(0).1 }
    }
}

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
    head_start: &launch::HeadStart,
) -> Result<Sealed> {
    let Request { admitted, command, .. } = &request;
    let package = &admitted.package;
    let mut candidates = request.site.executor.candidates(home, config, package.image.is_some())?;
    let uses_host = candidates.to_try[0] != Executor::Container;
    // Layers and pins are for one runtime, so `auto` must not go on from the host's to an image.
    if uses_host && (admitted.is_pinned || !request.layers.is_empty()) {
        candidates.to_try.retain(|executor| *executor != Executor::Container);
    }
    let host_runtime =
        uses_host.then(|| HostRuntime::resolve(home, config, package, &request.layers, &command[0])).transpose()?;
    let inputs = request.inputs.clone();
    let shared = Arc::new(openchia_broker::Run::new(request.budget));
    for name in config.broker.credentials_for(&admitted.authority) {
        let unavailable =
            |error| Error::input(error).next(format_args!("it is set up in {}", home.config_file.display()));
        shared.credentials.check(&config.broker, name).await.map_err(unavailable)?;
    }
    if !admitted.authority.is_empty() {
        config.broker.egress.extra_roots().map_err(Error::input)?;
    }
    let ledger = Ledger::open(home, config).await?;

    let run = StoredRun::at(home, &random_id());
    let predecessor = request.again.as_ref().map(|again| again.predecessor.clone());
    if let Some(Predecessor::Resumed { run: earlier, .. }) = &predecessor {
        claim_resume(home, earlier, &run.id)?;
    }
    let marker = Marker::create(home, &run.id)?;
    let journal = Arc::new(Journal::create(run.clone(), !config.host.digests_only)?);
    let words: Vec<u8> = command.iter().flat_map(|word| word.as_encoded_bytes().iter().copied().chain([0])).collect();
    let started = Started {
        format: FORMAT,
        run: run.id.clone(),
        openchia: crate::VERSION.into(),
        user: user_name(),
        package: package.id,
        name: package.manifest.name.clone(),
        approval: admitted.approvals.first().cloned(),
        co_approvals: admitted.approvals.iter().skip(1).cloned().collect(),
        layers: request.layers.clone(),
        command: journal.blobs.keep(&words).on("write to", &run.folder)?,
        inputs: inputs.clone(),
        config: config.record(&admitted.authority),
        policies: POLICIES,
        budget_usd: request.budget,
        own_words: package.manifest.command.len() as u32,
        predecessor,
    };
    let carried = started.carried().cloned().unwrap_or_default();
    journal.record(None, Event::Started(started.into())).on("write to", &run.folder)?;
    ledger.append(Fact::Started { run: run.id.clone(), package: package.id })?;

    let progress = std::mem::replace(&mut console.progress, Box::new(drop));
    let context = Arc::new(Context::new(home, config, admitted, journal.clone(), MAIN_SANDBOX, progress));
    let input_names = inputs.iter().map(|input| input.name.clone()).collect();
    let mut broker = Broker::new(shared, context.clone(), MAIN_SANDBOX, admitted.authority.clone(), input_names);
    if let Some(again) = &request.again {
        broker.follow(again.recording.clone(), carried);
    }
    let broker = Arc::new(broker);
    let plan = plan::plan(home, &request, console.is_watched);
    let order = launch::Order {
        home,
        config,
        marker: &marker,
        name: run.id.clone(),
        limits: admitted.limits,
        snapshots: &plan.snapshots,
        image: package.image.as_ref(),
        default_image: &request.site.default_image,
        head_start,
        host_runtime: host_runtime.as_ref(),
    };

    // The host has nothing else to do while the worker builds the sandbox, so it syncs then.
    let establishing = tokio::task::spawn_blocking({
        let journal = journal.clone();
        move || journal.establish()
    });
    let launched = handshake::launch(&order, candidates, &plan, &admitted.authority, &mut console.stops).await;
    let established = establishing.await.expect("a sync does not panic");

    let mut refusal = None;
    let (ending, removal) = match (launched, established) {
        (Err(Failure::Ended(ending)), _) => (ending, None),
        (Err(Failure::Refused(error)), _) => (Ending::because(Status::Failed, refusal.insert(error).in_full()), None),
        (Ok(ready), Err(error)) => {
            drop(ready.link);
            (session::cannot_write(error), Some(ready.sandbox.remove()))
        }
        (Ok(mut ready), Ok(())) => {
            let attendance = session::Attendance { context: &context, broker: &broker, marker: &marker, console };
            let ending =
                session::attend(ready.link, &mut *ready.sandbox, ready.record, ready.is_remote, attendance).await;
            (ending, Some(ready.sandbox.remove()))
        }
    };
    // The sandbox is torn down while the evidence goes to disk.
    let sealed = journal
        .record(None, Event::Ended(ending.clone()))
        .on("write to", &run.folder)
        .and_then(|()| journal.seal(&ledger));
    let is_removed = match removal {
        Some(removal) => removal.await.is_ok(),
        // A launch that was cut short may have left something, which the next command looks for.
        None => !marker.notes().any(|note| matches!(note, Note::Leftover(_))),
    };
    let summary = sealed.map_err(|error| error.next("the next openchia command seals this run, once there is room"))?;
    if is_removed { marker.remove() } else { marker.note(&Note::Sealed) }?;
    Ok(Sealed { run, ending, summary, refusal })
}

/// Two resumes of one run would each get the whole of its remaining budget.
fn claim_resume(home: &Home, earlier: &str, run: &str) -> Result<()> {
    let claim = StoredRun::at(home, earlier).folder.join("resumed-by");
    if write_once(&claim, run.as_bytes(), 0o600)? {
        return Ok(());
    }
    let other = std::fs::read_to_string(&claim).on("read", &claim)?;
    Err(Error::input(format_args!("run {earlier} was already resumed, as run {other}"))
        .next(format_args!("go on with `openchia resume {other}`")))
}
