//! Runs a tree of Episodes. The program reports units and calls children, and the host decides.

mod api;
mod artifacts;
mod child;
mod pause;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

pub use api::{is_for_us, serve};
use artifacts::Artifacts;
use openchia_broker::Host;
use openchia_protocol::{
    episode::{End, Episode, Handoff, Id, Ids, Judgement, MAX_IDS_PER_UNIT, Rejection, Tally, UnitOutcome},
    evidence::{Began, Ending, Event, Returned, Status, Unit},
    manifest::Manifest,
    text::Name,
};
use pause::Pauses;
use tokio::sync::{Notify, Semaphore, watch};

use super::{Console, context::Context, endings::cannot_write, stage::Role};
use crate::{Error, lock};

/// What one run's journal and the host's memory hold at most.
const MAX_CHILDREN: u64 = 100_000;
const MAX_UNITS: u64 = 10_000_000;
const MAX_IDS: u64 = 20_000_000;
const MAX_REJECTIONS: u64 = 10_000;

/// What all Episodes of a run share.
pub struct Shared {
    /// For each Episode, room for its `max_parallel`. None waits for one above it, so they cannot deadlock.
    places: Vec<Arc<Semaphore>>,
    /// Held by the one that may write to the workspace.
    writing: tokio::sync::Mutex<()>,
    children: AtomicU64,
    units: AtomicU64,
    ids: AtomicU64,
    rejections: AtomicU64,
}

impl Shared {
    pub fn new(manifest: &Manifest) -> Self {
        let places =
            manifest.episodes.iter().map(|episode| Semaphore::new(episode.parallel() as usize).into()).collect();
        let [children, units, ids, rejections] = Default::default();
        Self { places, writing: Default::default(), children, units, ids, rejections }
    }
}

/// Why a call was not answered as asked.
enum Refusal {
    Rejected(Rejection),
    /// The Episode has been told to stop. It is no fault, since calls made side by side can cross.
    Stopped,
    Fatal(Ending),
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Fatal(cannot_write(error))
    }
}

fn spend(counter: &AtomicU64, amount: usize, most: u64, what: &str) -> Result<(), Refusal> {
    match counter.fetch_add(amount as u64, Ordering::Relaxed) + amount as u64 > most {
        true => Err(Refusal::Fatal(Ending::because(
            Status::ResourceLimited,
            format!("the run has more than {most} {what}"),
        ))),
        false => Ok(()),
    }
}

/// One start of one Episode.
pub struct Live {
    context: Arc<Context>,
    part: usize,
    received: Handoff,
    artifacts: Artifacts,
    pauses: Pauses,
    state: Mutex<State>,
    /// Passes a stop on to the children.
    stops: watch::Sender<u32>,
    /// A unit has been added, or a child is no longer under way.
    moved: Notify,
}

struct State {
    tally: Tally,
    /// The ids of the columns that go up, as the program wrote them.
    found: BTreeMap<Name, BTreeSet<String>>,
    /// Children that are under way, each with its turn in the record that is being followed.
    calls: HashMap<String, Option<u64>>,
    /// How often each child has been called with each handoff.
    repeats: HashMap<openchia_protocol::Digest, u64>,
    result: Option<(Handoff, Ids)>,
    source_failed: bool,
    /// When it last had reason to be alive after the stop.
    told_at: Option<Instant>,
}

/// What a child leaves its parent.
struct Return {
    record: Returned,
    ids: Ids,
}

pub async fn root(role: Role, console: Console) -> (Ending, Option<Error>) {
    let live = match Live::begin(role.context.clone(), 0, None, Handoff::default()) {
        Ok(live) => live,
        Err(error) => return (cannot_write(error), None),
    };
    let (ending, refusal) =
        role.context.stage.clone().host(Role { episode: Some(live.clone()), ..role }, console).await;
    (live.finish(ending).map_or_else(cannot_write, |returned| returned.record.ending), refusal)
}

impl Live {
    fn begin(context: Arc<Context>, part: usize, parent: Option<&Self>, handoff: Handoff) -> io::Result<Arc<Self>> {
        let episode = &context.stage.manifest().episodes[part];
        let began = Began {
            local_id: episode.local_id.clone(),
            identity: episode.identity(),
            goal: episode.goal.clone(),
            parent: parent.map(|parent| parent.context.sandbox.clone()),
            method: episode.method(),
            receives: episode.receives.clone(),
            returns: episode.returns.clone(),
            handoff: handoff.clone(),
        };
        let state = State {
            tally: Tally::new(began.method.clone()),
            found: episode.returns.columns.iter().map(|column| (column.clone(), BTreeSet::new())).collect(),
            calls: HashMap::new(),
            repeats: HashMap::new(),
            result: None,
            source_failed: false,
            told_at: None,
        };
        context.record(Event::Began(began.into()))?;
        let artifacts = Artifacts::new(
            context.clone(),
            context.stage.request.admitted.limits(&context.stage.manifest().part(part)).output,
        );
        artifacts.receive(&handoff);
        let (pauses, stops, moved) = (Pauses::default(), watch::Sender::new(0), Notify::new());
        Ok(Arc::new(Self { context, part, received: handoff, artifacts, pauses, state: state.into(), stops, moved }))
    }

    fn episode(&self) -> &Episode {
        &self.context.stage.manifest().episodes[self.part]
    }

    /// Whether there is room for another unit beside those that are under way.
    fn admit(state: &State) -> Result<(), Refusal> {
        let has_room = state.tally.units + (state.calls.len() as u64) < state.tally.method.max_units;
        if state.tally.end.is_none() && has_room { Ok(()) } else { Err(Refusal::Stopped) }
    }

    fn add_unit(&self, outcome: UnitOutcome, ids: &Ids, child: Option<&str>) -> Result<Judgement, Refusal> {
        let tree = &self.context.stage.tree;
        spend(&tree.units, 1, MAX_UNITS, "units")?;
        spend(&tree.ids, ids.values().map(Vec::len).sum(), MAX_IDS, "ids")?;
        let digests =
            ids.iter().map(|(column, ids)| (column.clone(), ids.iter().map(|id| Id::of(id)).collect())).collect();
        let mut state = lock(&self.state);
        if child.is_none() {
            Self::admit(&state)?;
        }
        for (column, found) in &mut state.found {
            // One past the limit is enough to know that they cannot all go up.
            found.extend(
                ids.get(column)
                    .into_iter()
                    .flatten()
                    .take_while({
                        let is_full = found.len() > MAX_IDS_PER_UNIT;
                        move |_| !is_full
                    })
                    .cloned(),
            );
        }
        let judgement = state.tally.add(outcome, &digests);
        if judgement.end.is_some() {
            self.context.withdraw("the Episode has been told to stop");
            state.told_at = Some(Instant::now());
        }
        let unit = Unit { outcome, ids: digests, child: child.map(Into::into), judgement: judgement.clone() };
        self.context.record(Event::Unit(unit.into()))?;
        self.moved.notify_waiters();
        Ok(judgement)
    }

    pub fn stop_children(&self, force: bool) {
        self.stops.send_replace(1 + u32::from(force));
    }

    pub fn paused_for(&self) -> Duration {
        self.pauses.total()
    }

    /// Why it must end now, if it was told to stop and has not.
    pub fn overstay(&self) -> Option<Ending> {
        let (state, grace) = (lock(&self.state), self.episode().grace);
        (state.calls.is_empty() && state.told_at?.elapsed() > grace.0).then(|| {
            let reason = format!(
                "the Episode `{}` went on for {grace} after it was told to stop: end it there, or raise `grace`",
                self.episode().local_id
            );
            Ending::because(Status::ResourceLimited, reason)
        })
    }

    /// What it hands up. With nothing said, that is every id that it found in the columns that it returns.
    fn result(&self, state: &mut State) -> Result<(Handoff, Ids), Rejection> {
        let (handoff, mut ids) = match state.result.take() {
            Some(given) => given,
            None => (self.episode().returns.read(&Default::default(), |_| false)?, Ids::new()),
        };
        for (column, found) in std::mem::take(&mut state.found) {
            ids.entry(column).or_insert_with(|| found.into_iter().collect());
        }
        if ids.values().map(Vec::len).sum::<usize>() > MAX_IDS_PER_UNIT {
            return Err(Rejection::new(
                "ids",
                format_args!("has more than {MAX_IDS_PER_UNIT}, which is too many for one unit of its parent"),
            ));
        }
        Ok((handoff, ids))
    }

    fn finish(&self, mut ending: Ending) -> io::Result<Return> {
        let mut state = lock(&self.state);
        let kept: Ids = state
            .found
            .iter()
            .map(|(column, ids)| {
                (column.clone(), ids.iter().take(MAX_IDS_PER_UNIT / state.found.len()).cloned().collect())
            })
            .collect();
        let source_failed = state.source_failed || (state.tally.observed == 0 && state.tally.failed > 0);
        let (handoff, ids) = match self.result(&mut state) {
            _ if ending.status != Status::Succeeded || source_failed => (None, kept),
            Ok((handoff, ids)) => (Some(handoff), ids),
            Err(rejection) => {
                ending = Ending::because(
                    Status::Failed,
                    format!("it ended without the result that it declares: {rejection}"),
                );
                self.context.record(Event::Rejected(rejection))?;
                (None, kept)
            }
        };
        let end = match (state.tally.end, source_failed) {
            (Some(end), _) => end,
            (None, true) => End::SourceFailed,
            (None, false) if ending.status == Status::Succeeded => End::Exhausted,
            (None, false) => End::Incomplete,
        };
        let (units, distinct) = (state.tally.units, state.tally.distinct());
        let record = Returned {
            end,
            ending,
            handoff,
            ids: self.context.keep(&serde_json::to_vec(&ids)?)?,
            units,
            distinct,
            reused: None,
        };
        self.context.record(Event::Returned(record.clone().into()))?;
        Ok(Return { record, ids })
    }
}
