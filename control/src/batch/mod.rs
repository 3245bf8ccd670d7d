//! Many runs with declared dependencies, side by side, under one budget.

mod file;
mod state;
mod task;

use std::{
    collections::{BTreeSet, HashMap},
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use ed25519_dalek::VerifyingKey;
pub use file::File;
use file::{Graph, Task};
use futures_util::{StreamExt, stream::FuturesUnordered};
use openchia_broker::Purse;
use openchia_protocol::{
    Digest,
    evidence::{BatchSummary, FORMAT, SealedRun, Spend, TaskStatus, TaskSummary, seal},
    text::Name,
};
pub use state::Start;
use state::{Fact, State};
use tokio::sync::watch;

use crate::{
    Error, OnFile, Result,
    config::Config,
    home::Home,
    launch::{Supply, choice::Site},
    package::{OneOff, Package, snapshot},
    store::{StoredRun, key, verify::Evidence},
    threads::on_own_thread,
    workspace::Origin,
};

const MAX_SUMMARY_BYTES: u64 = 64 << 20;

pub struct Batch {
    home: Home,
    config: Config,
    site: Site,
    pub file: File,
    graph: Graph,
    plan: Digest,
    state: State,
    /// For each task.
    packages: Vec<Arc<Package>>,
    purse: Purse,
    /// Tasks that name one checkout all start from one copy of it.
    checkouts: Mutex<HashMap<(PathBuf, Option<String>), Origin>>,
    is_retry: bool,
}

/// What a front end is told as it goes.
pub enum News<'a> {
    Started(&'a Name),
    /// The flag says that it had ended before this command.
    Ended(&'a TaskSummary, bool),
}

pub struct Finished {
    pub summary: BatchSummary,
    pub file: PathBuf,
}

impl Batch {
    /// Builds every package and looks for every input, so that a mistake is found before anything starts.
    pub async fn open(home: &Home, config: &Config, site: Site, path: &Path, start: Start) -> Result<Self> {
        let (file, graph) = File::read(path)?;
        let (mut built, mut packages) = (HashMap::new(), Vec::new());
        for task in &file.tasks {
            task.inputs.values().chain(&task.workspace).try_for_each(|path| {
                std::fs::metadata(path).map(drop).on(&format!("find, for the task `{}`,", task.id), path)
            })?;
        }
        let plan = Digest::of(serde_json::to_vec(&file).map_err(Error::input)?);
        let state = State::open(home, path, plan, start)?;
        for task in &file.tasks {
            let known = state.of(&task.id);
            // A retry is for what has been mended since.
            let pinned = known.package.filter(|id| start != Start::Retry && snapshot::require(home, *id).is_ok());
            let key = serde_json::json!([pinned, task.package, task.command, task.limits]).to_string();
            if !built.contains_key(&key) {
                let package = match (pinned, &task.package) {
                    (Some(id), _) => Package::open(home, id),
                    (None, Some(name)) => Package::find(home, config, &site, name).await,
                    (None, None) => task.one_off().package(home, config, &site).await,
                };
                built.insert(key.clone(), Arc::new(package?));
            }
            let package: Arc<Package> = built[&key].clone();
            if known.package != Some(package.id) {
                state.note(&task.id, Fact::Package(package.id))?;
            }
            packages.push(package);
        }
        let (purse, is_retry) = (Purse::new(file.budget), start == Start::Retry);
        Ok(Self {
            home: home.clone(),
            config: config.clone(),
            site,
            file,
            graph,
            plan,
            state,
            packages,
            purse,
            checkouts: Mutex::default(),
            is_retry,
        })
    }

    pub fn id(&self) -> &str {
        &self.state.id
    }

    pub fn is_resumed(&self) -> bool {
        self.state.is_resumed
    }

    /// Each package once, with whether any task gives it arguments.
    pub fn packages(&self) -> Vec<(&Package, bool)> {
        let mut distinct = std::collections::BTreeMap::new();
        for (task, package) in self.file.tasks.iter().zip(&self.packages) {
            distinct.entry(package.id).or_insert((&**package, false)).1 |= !task.args.is_empty();
        }
        distinct.into_values().collect()
    }

    /// The runs of a task that did begin, oldest first.
    fn runs_of(&self, task: &Task) -> Vec<StoredRun> {
        let runs = self.state.of(&task.id).runs.into_iter().map(|id| StoredRun::at(&self.home, &id));
        runs.filter(|run| run.journal_file().exists()).collect()
    }

    fn spend(&self) -> Result<Spend> {
        let mut total = Spend::default();
        for run in self.file.tasks.iter().flat_map(|task| self.runs_of(task)) {
            total.absorb(&run.summary()?.total_spend());
        }
        Ok(total)
    }

    fn summarize(&self, task: &Task, status: TaskStatus, reason: Option<String>) -> Result<TaskSummary> {
        let sealed = |run: StoredRun| {
            let seal = std::fs::read(run.seal_file()).on("read", run.seal_file())?;
            Ok(SealedRun { run: run.id, seal: Digest::of(seal) })
        };
        let runs = self.runs_of(task).into_iter().map(sealed).collect::<Result<_>>()?;
        Ok(TaskSummary { id: task.id.clone(), status, reason, runs, branch: self.state.of(&task.id).branch })
    }

    /// `None` if it was asked to stop, and can be resumed.
    pub async fn run(
        self,
        jobs: usize,
        supply: &Supply,
        stops: watch::Receiver<u32>,
        mut tell: impl FnMut(News<'_>),
    ) -> Result<Option<Finished>> {
        self.purse.charge(&self.spend()?);
        let batch = Arc::new(self);
        let (tasks, mut waits) = (&batch.file.tasks, batch.graph.waits.clone());
        let mut ready: BTreeSet<_> = (0..tasks.len()).filter(|place| waits[*place] == 0).collect();
        let (mut ended, mut running, mut fault) =
            (vec![None::<TaskSummary>; tasks.len()], FuturesUnordered::new(), None);
        loop {
            let may_start = running.len() < jobs && *stops.borrow() == 0 && fault.is_none();
            let (place, outcome) = if let Some(place) = may_start.then(|| ready.pop_first()).flatten() {
                let has_failed = |id: &&Name| {
                    ended[batch.graph.places[*id]].as_ref().is_some_and(|it| it.status != TaskStatus::Succeeded)
                };
                let Some(failed) = tasks[place].dependencies().into_iter().find(has_failed) else {
                    tell(News::Started(&tasks[place].id));
                    let (batch, supply, stops) = (batch.clone(), supply.clone(), stops.clone());
                    let work = on_own_thread(async move || batch.perform(place, &supply, stops).await);
                    running.push(async move { (place, work.await) });
                    continue;
                };
                (
                    place,
                    Ok(Some(task::Outcome {
                        status: TaskStatus::Skipped,
                        reason: Some(format!("it needs `{failed}`")),
                        is_old: false,
                    })),
                )
            } else {
                let Some(done) = running.next().await else { break };
                done
            };
            // The store itself has failed. Those that are running end first, and then the batch can be resumed.
            let summarize = |it: task::Outcome| Ok((batch.summarize(&tasks[place], it.status, it.reason)?, it.is_old));
            match outcome.and_then(|outcome| outcome.map(summarize).transpose()) {
                Err(error) => fault = fault.or(Some(error)),
                Ok(None) => {}
                Ok(Some((summary, is_old))) => {
                    tell(News::Ended(ended[place].insert(summary), is_old));
                    for dependant in &batch.graph.dependants[place] {
                        waits[*dependant] -= 1;
                        ready.extend((waits[*dependant] == 0).then_some(*dependant));
                    }
                }
            }
        }
        fault.map_or(Ok(()), Err)?;
        let Some(tasks) = ended.into_iter().collect() else { return Ok(None) };
        let (name, budget_usd) = (batch.file.name.clone(), batch.file.budget);
        let summary = BatchSummary {
            format: FORMAT,
            batch: batch.id().into(),
            name,
            plan: batch.plan,
            budget_usd,
            spend: batch.spend()?,
            tasks,
        };
        let file = batch.state.finish(&seal::sign(&summary, &key::signing_key(&batch.home, &batch.config).await?))?;
        Ok(Some(Finished { summary, file }))
    }
}

impl Task {
    fn one_off(&self) -> OneOff {
        OneOff { command: self.command.iter().map(Into::into).collect(), limits: self.limits, ..OneOff::default() }
    }
}

/// Checks a summary's signature, and every run that it names and that this store has. Also returns how many it lacks.
pub fn verify(home: &Home, name: &Path, trusted: &[VerifyingKey]) -> Result<(BatchSummary, usize)> {
    let (file, mut envelope, mut absent) = (state::find_summary(home, name)?, Vec::new(), 0);
    std::fs::File::open(&file)
        .and_then(|file| file.take(MAX_SUMMARY_BYTES).read_to_end(&mut envelope))
        .on("read", &file)?;
    let (summary, _) = seal::open::<BatchSummary>(&envelope, trusted).map_err(Error::evidence)?;
    for SealedRun { run, seal } in summary.tasks.iter().flat_map(|task| &task.runs) {
        match StoredRun::find(home, run) {
            Err(_) => absent += 1,
            Ok(stored) => {
                let fault = |problem: &dyn std::fmt::Display| Error::evidence(format_args!("run {run}: {problem}"));
                if Evidence::of_run(&stored)?.verify(trusted, drop).map_err(|error| fault(&error))?.seal != *seal {
                    return Err(fault(&"it has another seal than the summary's"));
                }
            }
        }
    }
    Ok((summary, absent))
}
