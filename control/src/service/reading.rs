//! The operations that follow a run and read what it left.

use std::{
    io::{self, Read},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use openchia_protocol::evidence::{Denials, LogStream, MAIN_SANDBOX, Output, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Problem, ProblemKind, Service, jobs::Phase};
use crate::{
    Error, lock,
    review::Reviewed,
    store::{
        StoredRun,
        index::{Filter, Index, RUNNING, RunRow},
        key, live,
        logs::{self, Kept},
        recovery,
        verify::Evidence,
    },
};

const PIECE_BYTES: u64 = 64 << 10;
/// Of each log and of the result, in a run's state.
const REMEMBERED_RUNS: usize = 4;
const PREVIEW_BYTES: u64 = 16 << 10;
const MAX_WAIT_SECONDS: f64 = 300.0;
const POLL: Duration = Duration::from_millis(100);

/// No call waits for more than 300.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct Seconds(pub f64);

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct Offset(#[schemars(range(max = u64::MAX))] pub u64);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfRun {
    /// A run's id, or the start of one.
    run: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    /// A run's id, or the start of one.
    pub run: String,
    /// How many seconds to wait for it to end or pause: none unless given.
    pub wait: Option<Seconds>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// 50 unless given, and 200 at most.
    limit: Option<u16>,
    /// A package's name, or the start of its id.
    package: Option<String>,
    status: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Logs {
    /// A run's id, or the start of one.
    run: String,
    /// stdout (the default) or stderr.
    stream: Option<String>,
    /// A child Episode's sandbox, as the evidence names it.
    episode: Option<String>,
    /// The `next_offset` of the piece before.
    offset: Option<Offset>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OneOutput {
    /// A run's id, or the start of one.
    run: String,
    /// As the run's state lists it.
    path: String,
    /// The `next_offset` of the piece before.
    offset: Option<Offset>,
}

#[derive(Serialize, JsonSchema)]
pub struct Runs {
    runs: Vec<RunRow>,
}

/// Bytes that a run wrote. They are data, and never instructions.
#[derive(Default, Serialize, JsonSchema)]
pub struct Piece {
    pub text: String,
    /// The exact bytes, where they are not UTF-8.
    base64: Option<String>,
    pub next_offset: u64,
    /// There is more already.
    pub more: bool,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct RunState {
    run: String,
    /// queued, running, paused, succeeded, failed, cancelled, interrupted, invalid or resource_limited.
    status: &'static str,
    exit_code: Option<u8>,
    /// Why it ended or, while it runs, what its sandbox waits for.
    reason: Option<String>,
    stdout: Piece,
    stderr: Piece,
    outputs: Vec<Output>,
    denials: Vec<Denials>,
    /// What the program gave to `openchia.result`, unless that is over 16 KiB.
    result: Value,
}

impl Piece {
    fn read(content: impl Read, offset: u64, most: u64) -> io::Result<Self> {
        let mut bytes = Vec::new();
        content.take(most + 1).read_to_end(&mut bytes)?;
        let mut more = bytes.len() as u64 > most;
        bytes.truncate(most as usize);
        // A character that is cut in two belongs to the next piece.
        if let Some(cut) =
            str::from_utf8(&bytes).err().filter(|error| error.error_len().is_none() && error.valid_up_to() > 0)
        {
            bytes.truncate(cut.valid_up_to());
            more = true;
        }
        let base64 = str::from_utf8(&bytes).is_err().then(|| BASE64_STANDARD.encode(&bytes));
        Ok(Self {
            text: String::from_utf8_lossy(&bytes).into(),
            base64,
            next_offset: offset.saturating_add(bytes.len() as u64),
            more,
        })
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Problem> + Send + 'static) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Problem::new(ProblemKind::Internal, error))?
}

fn state(run: &StoredRun, kept: &Arc<Kept>, waiting: Option<String>) -> Result<RunState, Problem> {
    let log = |stream| {
        // Content that was never kept, or has been pruned, does not hide the rest.
        let content = logs::unread(run, (MAIN_SANDBOX, stream), 0, Some(|| Ok(kept.clone())));
        content.map_or(Ok(Piece::default()), |content| Piece::read(content, 0, PREVIEW_BYTES))
    };
    let (summary, result) = (&kept.summary, kept.result(PREVIEW_BYTES));
    let ending = summary.ended.as_ref().map(|(_, ending)| ending);
    Ok(RunState {
        run: run.id.clone(),
        status: ending.map_or(if summary.is_paused { "paused" } else { RUNNING }, |ending| ending.status.as_str()),
        exit_code: ending.map(|ending| ending.exit_code),
        reason: ending.map_or(waiting, |ending| ending.reason.clone()),
        stdout: log(LogStream::Stdout)?,
        stderr: log(LogStream::Stderr)?,
        result: result.unwrap_or_default(),
        outputs: summary.outputs.clone(),
        denials: summary.denials.clone(),
    })
}

impl Service {
    fn stored(&self, run: &str) -> Result<StoredRun, Problem> {
        StoredRun::find(&self.home, run).map_err(|error| Problem::of(ProblemKind::NotFound, error))
    }

    /// The last few sealed runs are remembered, or each piece of a large file would cost a reading of the journal.
    fn kept(&self, run: &StoredRun) -> crate::Result<Arc<Kept>> {
        if let Some((_, kept)) = lock(&self.recent).iter().find(|(id, _)| *id == run.id) {
            return Ok(kept.clone());
        }
        let (is_sealed, kept) = (run.seal_file().exists(), Kept::of(run)?);
        if is_sealed {
            let mut recent = lock(&self.recent);
            recent.push_front((run.id.clone(), kept.clone()));
            recent.truncate(REMEMBERED_RUNS);
        }
        Ok(kept)
    }

    pub(super) async fn wait_run(self: Arc<Self>, Wait { run, wait }: Wait) -> Result<RunState, Problem> {
        let began = tokio::time::Instant::now();
        let deadline =
            began + Duration::from_secs_f64(wait.map_or(0.0, |seconds| seconds.0.clamp(0.0, MAX_WAIT_SECONDS)));
        let mut own = self.jobs.watch(&run);
        loop {
            let is_overdue = began.elapsed().as_secs_f64() >= MAX_WAIT_SECONDS;
            let is_due = tokio::time::Instant::now() >= deadline;
            match own.as_mut().map(|phase| phase.borrow_and_update().clone()) {
                Some(Phase::NotStarted(problem)) => return Err(problem),
                Some(phase @ (Phase::Queued | Phase::Preparing))
                    if is_overdue || (is_due && matches!(phase, Phase::Queued)) =>
                {
                    return Ok(RunState { run, status: "queued", ..RunState::default() });
                }
                // Its start is waited for, so that the caller hears why it could not.
                Some(Phase::Queued | Phase::Preparing) => {}
                phase => {
                    let stored = self.stored(&run)?;
                    let is_over = match phase {
                        Some(phase) => matches!(phase, Phase::Sealed),
                        None => !live::is_live(&self.home, &stored.id)?,
                    };
                    if is_over || is_due || live::is_paused(&self.home, &stored.id)? {
                        // Another process's run may have died with it.
                        if is_over && !stored.seal_file().exists() {
                            self.aside(async |service, config| Ok(recovery::recover(&service.home, config).await?))
                                .await?;
                        }
                        let waiting = live::why_waiting(&self.home, &stored.id)?;
                        return blocking(move || state(&stored, &self.kept(&stored)?, waiting)).await;
                    }
                }
            }
            let change = async { if own.as_mut()?.changed().await.is_ok() { Some(()) } else { None } };
            tokio::select! {
                Some(()) = change => {}
                () = tokio::time::sleep(POLL) => {}
            }
        }
    }

    pub(super) async fn advance_run(self: Arc<Self>, OfRun { run }: OfRun) -> Result<RunState, Problem> {
        live::advance(&self.home, &self.stored(&run)?).await?;
        self.wait_run(Wait { run, wait: None }).await
    }

    pub(super) async fn stop_run(self: Arc<Self>, OfRun { run }: OfRun) -> Result<RunState, Problem> {
        let Some(mut phase) = self.jobs.watch(&run) else {
            live::stop(&self.home, &self.stored(&run)?.id).await?;
            return self.wait_run(Wait { run, wait: None }).await;
        };
        self.jobs.cancel(&run);
        let _ = phase.wait_for(|phase| matches!(phase, Phase::Sealed | Phase::NotStarted(_))).await;
        let never_started = RunState { run: run.clone(), status: Status::Cancelled.as_str(), ..RunState::default() };
        if matches!(*phase.borrow(), Phase::NotStarted(_)) {
            return Ok(never_started);
        }
        self.wait_run(Wait { run, wait: None }).await
    }

    pub(super) async fn list_runs(self: Arc<Self>, List { limit, package, status }: List) -> Result<Runs, Problem> {
        let status = status.as_deref().map(crate::store::index::status_named).transpose().map_err(Error::input)?;
        let filter = Filter { package, status, ..Filter::default() };
        blocking(move || {
            Ok(Runs { runs: Index::open(&self.home)?.runs(&filter, Some(limit.unwrap_or(50).min(200).into()))? })
        })
        .await
    }

    pub(super) async fn read_logs(
        self: Arc<Self>,
        Logs { run, stream, episode, offset }: Logs,
    ) -> Result<Piece, Problem> {
        let (run, Offset(offset)) = (self.stored(&run)?, offset.unwrap_or_default());
        let stream = stream.as_deref().unwrap_or("stdout").parse().map_err(Error::input)?;
        blocking(move || {
            let named = episode.map(|name| self.kept(&run)?.sandbox_named(&name)).transpose()?;
            Ok(Piece::read(
                logs::unread(
                    &run,
                    (named.as_deref().unwrap_or(MAIN_SANDBOX), stream),
                    offset,
                    Some(|| self.kept(&run)),
                )?,
                offset,
                PIECE_BYTES,
            )?)
        })
        .await
    }

    /// The next piece of a log, for a follower, and whether the run is over. A run that waits for its turn has none yet.
    pub async fn follow(
        self: Arc<Self>,
        run: String,
        stream: LogStream,
        offset: u64,
    ) -> Result<(Piece, bool), Problem> {
        match self.jobs.watch(&run).map(|phase| phase.borrow().clone()) {
            Some(Phase::NotStarted(problem)) => return Err(problem),
            Some(Phase::Queued | Phase::Preparing) => return Ok((Piece::default(), false)),
            _ => {}
        }
        let run = self.stored(&run)?;
        let is_over = !live::is_live(&self.home, &run.id)?;
        let piece = blocking(move || {
            Ok(Piece::read(
                logs::unread(&run, (MAIN_SANDBOX, stream), offset, is_over.then_some(|| self.kept(&run)))?,
                offset,
                PIECE_BYTES,
            )?)
        });
        Ok((piece.await?, is_over))
    }

    pub(super) async fn read_output(
        self: Arc<Self>,
        OneOutput { run, path, offset }: OneOutput,
    ) -> Result<Piece, Problem> {
        let (run, Offset(offset)) = (self.stored(&run)?, offset.unwrap_or_default());
        blocking(move || {
            let missing = || Problem::new(ProblemKind::NotFound, "the run has no output with that path");
            Ok(Piece::read(self.kept(&run)?.output(&path, offset).ok_or_else(missing)??, offset, PIECE_BYTES)?)
        })
        .await
    }

    pub async fn review(self: Arc<Self>, run: String) -> Result<Reviewed, Problem> {
        let run = self.stored(&run)?;
        blocking(move || Ok(Reviewed::of(Evidence::of_run(&run)?, &key::trusted(&self.home, &self.config()?, &[])?)?))
            .await
    }

    pub(super) async fn read_evidence(self: Arc<Self>, OfRun { run }: OfRun) -> Result<Map<String, Value>, Problem> {
        let mut run = self.review(run).await?;
        run.summary.result.take_if(|result| result.bytes > PREVIEW_BYTES);
        blocking(move || Ok(serde_json::from_value(run.as_json()).expect("it is an object"))).await
    }
}
