//! The runs of one server: a bounded number at once, and a bounded number waiting.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Instant,
};

use openchia_protocol::evidence::Status;
use tokio::sync::{Semaphore, watch};
use tokio_util::task::TaskTracker;

use super::{Problem, ProblemKind, Service};
use crate::{
    Result,
    config::Config,
    home::random_id,
    lock,
    run::{self, Console, Request},
    threads::on_own_thread,
};

/// Runs that could not start leave no evidence, so the reasons for the latest are kept here.
const MAX_FAILURES: usize = 1000;
/// In seconds.
pub const DURATION_BUCKETS: [f64; 8] = [0.025, 0.1, 0.5, 2.0, 10.0, 60.0, 600.0, 3600.0];

#[derive(Clone, Default)]
pub struct Counts {
    pub queued: usize,
    pub running: usize,
    pub turned_away: u64,
    pub not_started: u64,
    pub ended: BTreeMap<Status, u64>,
    /// How many runs took no longer than each bucket.
    pub durations: [u64; DURATION_BUCKETS.len()],
    pub seconds: f64,
}

#[derive(Clone)]
pub enum Phase {
    Queued,
    Preparing,
    /// It is in the store.
    Started,
    Sealed,
    NotStarted(Problem),
}

pub struct Jobs {
    room: (usize, usize),
    places: Arc<Semaphore>,
    work: TaskTracker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    live: HashMap<String, (watch::Sender<Phase>, watch::Sender<u32>)>,
    failures: VecDeque<(String, Problem)>,
    counts: Counts,
}

impl Jobs {
    pub fn new(room: (usize, usize)) -> Self {
        Self { room, places: Semaphore::new(room.0).into(), work: TaskTracker::new(), state: Mutex::default() }
    }

    pub fn counts(&self) -> Counts {
        let state = lock(&self.state);
        let queued = state.live.values().filter(|(phase, _)| matches!(*phase.borrow(), Phase::Queued)).count();
        Counts { queued, running: state.live.len() - queued, ..state.counts.clone() }
    }

    /// `None` for a run that only the store knows.
    pub fn watch(&self, id: &str) -> Option<watch::Receiver<Phase>> {
        let state = lock(&self.state);
        let failed = || {
            state
                .failures
                .iter()
                .find(|(run, _)| run == id)
                .map(|(_, why)| watch::channel(Phase::NotStarted(why.clone())).1)
        };
        state.live.get(id).map(|(phase, _)| phase.subscribe()).or_else(failed)
    }

    pub fn cancel(&self, id: &str) {
        lock(&self.state).live.get(id).iter().for_each(|(_, stops)| stops.send_modify(|count| *count += 1));
    }

    pub fn cancel_all(&self) {
        lock(&self.state).live.values().for_each(|(_, stops)| stops.send_modify(|count| *count += 1));
    }

    pub async fn drain(&self) {
        self.places.close();
        self.work.close();
        self.work.wait().await;
    }
}

impl Service {
    /// Queues a run, and returns its id. `prepare` is called when its turn has come, so that it is admitted then.
    pub(super) fn submit(
        self: &Arc<Self>,
        stdin: Option<String>,
        prepare: impl AsyncFnOnce(&Self, &Config) -> Result<Request> + Send + 'static,
    ) -> Result<String, Problem> {
        let (jobs, id) = (&self.jobs, random_id());
        let mut state = lock(&jobs.state);
        if state.live.len() >= jobs.room.0 + jobs.room.1 || jobs.places.is_closed() {
            state.counts.turned_away += 1;
            let why = if jobs.places.is_closed() { "the server is stopping" } else { "the queue is full" };
            return Err(Problem {
                next_step: Some("try again in a moment".into()),
                ..Problem::new(ProblemKind::Busy, why)
            });
        }
        let free = jobs.places.clone().try_acquire_owned().ok();
        let (phase, (ask, mut stops)) =
            (watch::Sender::new(if free.is_some() { Phase::Preparing } else { Phase::Queued }), watch::channel(0));
        state.live.insert(id.clone(), (phase.clone(), ask));

        let (service, run, told) = (self.clone(), id.clone(), phase.clone());
        let work = async move {
            let _place = tokio::select! {
                biased;
                _ = stops.wait_for(|count| *count > 0) => None,
                place = async { match free { None => service.jobs.places.clone().acquire_owned().await.ok(), free => free } } => place,
            }
            .ok_or_else(|| Problem::new(ProblemKind::Refused, "it was stopped before it started"))?;
            told.send_replace(Phase::Preparing);
            let began = Instant::now();
            let status = on_own_thread(async move || {
                let config = service.config()?;
                let request = Request { id: run, ..prepare(&service, &config).await? };
                let console = Console {
                    stdin: stdin.map(|text| Box::new(std::io::Cursor::new(text)) as _),
                    started: Some(Box::new(move || drop(told.send_replace(Phase::Started)))),
                    stops,
                    ..Console::unattended()
                };
                Ok(run::run(&service.home, &config, request, console, &service.supply).await?.ending.status)
            });
            Ok((status.await?, began.elapsed().as_secs_f64()))
        };
        let (service, run) = (self.clone(), id.clone());
        jobs.work.spawn(async move {
            let outcome: Result<_, Problem> = work.await;
            let mut state = lock(&service.jobs.state);
            state.live.remove(&run);
            phase.send_replace(outcome.clone().map_or_else(Phase::NotStarted, |_| Phase::Sealed));
            match outcome {
                Ok((status, seconds)) => {
                    *state.counts.ended.entry(status).or_default() += 1;
                    state.counts.seconds += seconds;
                    state
                        .counts
                        .durations
                        .iter_mut()
                        .zip(DURATION_BUCKETS)
                        .for_each(|(count, most)| *count += u64::from(seconds <= most));
                }
                Err(problem) => {
                    state.counts.not_started += 1;
                    state.failures.push_front((run, problem));
                    state.failures.truncate(MAX_FAILURES);
                }
            }
        });
        Ok(id)
    }
}
