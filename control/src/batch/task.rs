//! Brings one task to its end: from nothing, from an interrupted run, or from one that has ended already.

use openchia_protocol::{
    evidence::{Ending, Input, Status, Summary, TaskStatus},
    text::Name,
};
use tokio::sync::watch;

use super::{Batch, Fact, Task};
use crate::{
    Fault, Result,
    launch::Supply,
    lock,
    package::{Package, admit, snapshot},
    review::Reviewed,
    run::{self, Console, Request, again::Earlier},
    store::{StoredRun, blobs::Blobs, key, verify::Evidence},
    workspace::{Origin, apply},
};

/// How often one command goes on with a task whose sandbox was lost, as when its pod is evicted.
const MAX_RESUMES: usize = 3;

pub struct Outcome {
    pub status: TaskStatus,
    pub reason: Option<String>,
    /// It had ended before this command.
    pub is_old: bool,
}

fn failed(reason: String, is_old: bool) -> Option<Outcome> {
    Some(Outcome { status: TaskStatus::Failed, reason: Some(reason), is_old })
}

fn describe(ending: &Ending) -> String {
    ending.reason.clone().unwrap_or_else(|| format!("it exited with {}", ending.exit_code))
}

impl Batch {
    /// `None` if the batch was asked to stop. An error is the store's, and no task's.
    pub(super) async fn perform(
        &self,
        place: usize,
        supply: &Supply,
        stops: watch::Receiver<u32>,
    ) -> Result<Option<Outcome>> {
        let task = &self.file.tasks[place];
        for attempt in 0.. {
            let last = self.runs_of(task).pop().map(|run| run.summary().map(|summary| (run, summary))).transpose()?;
            let (ending, is_old) =
                (last.as_ref().and_then(|(_, summary)| summary.ended.as_ref()).map(|(_, ending)| ending), attempt == 0);
            let is_cut_short = ending.is_some_and(|ending| {
                ending.status == Status::Interrupted || (ending.status == Status::Cancelled && is_old)
            });
            match (&last, ending) {
                (Some((run, summary)), Some(Ending { status: Status::Succeeded, .. })) => {
                    let kept = self.keep_branch(task, run, summary);
                    let succeeded = Some(Outcome { status: TaskStatus::Succeeded, reason: None, is_old });
                    return Ok(kept.map_or_else(
                        |error| failed(format!("its changes could not be made a branch: {error}"), is_old),
                        |()| succeeded,
                    ));
                }
                _ if *stops.borrow() > 0 => return Ok(None),
                (_, Some(ending)) if attempt > MAX_RESUMES || !(is_cut_short || (self.is_retry && is_old)) => {
                    return Ok(failed(describe(ending), is_old));
                }
                _ => {}
            }
            let earlier = last.as_ref().map(|(run, _)| run).filter(|_| is_cut_short);
            let started = async {
                let request =
                    Request { purse: self.purse.clone(), ..self.request(task, &self.packages[place], earlier).await? };
                self.state.note(&task.id, Fact::Run(request.id.clone()))?;
                run::run(
                    &self.home,
                    &self.config,
                    request,
                    Console { stops: stops.clone(), ..Console::unattended() },
                    supply,
                )
                .await
            };
            match started.await {
                Err(error) if error.fault == Fault::Storage => return Err(error),
                Err(error) => return Ok(failed(error.in_full(), false)),
                Ok(_) => {}
            }
        }
        unreachable!("the attempts are bounded")
    }

    async fn request(&self, task: &Task, package: &Package, earlier: Option<&StoredRun>) -> Result<Request> {
        let Self { home, config, site, .. } = self;
        // Each time, so that revoking a package stops the tasks that have not started.
        let admitted = admit(home, config, package.clone(), !task.args.is_empty(), self.file.budget)?;
        // Without its content a run cannot be followed, and starts again.
        if let Some(run) = earlier.filter(|_| !config.host.digests_only) {
            let earlier = Earlier::open(home, Evidence::of_run(run)?, &key::trusted(home, config, &[])?)?;
            if earlier.started().package == package.id {
                return earlier.resume(home, config, admitted, site.clone(), false).await;
            }
        }
        let mut request = Request::prepare(home, config, admitted, site.clone()).await?;
        request.command.extend(task.args.iter().map(Into::into));
        request.inputs = snapshot::inputs(home, config, &task.inputs.clone().into_iter().collect::<Vec<_>>())?;
        for other in &task.outputs_of {
            request.inputs.push(self.outputs_of(other)?);
        }
        request.workspace = self.workspace(task)?;
        Ok(request)
    }

    fn task(&self, id: &Name) -> &Task {
        &self.file.tasks[self.graph.places[id]]
    }

    fn outputs_of(&self, id: &Name) -> Result<Input> {
        let run = self.runs_of(self.task(id)).pop().expect("it has succeeded");
        snapshot::of_outputs(&self.home, id, &run.summary()?.outputs, &Blobs::of_run(&run.folder)?)
    }

    fn workspace(&self, task: &Task) -> Result<Option<Origin>> {
        // A task that changed nothing has no branch, and passes on what it was given.
        let line = || std::iter::successors(Some(task), |task| task.branch_of.as_ref().map(|id| self.task(id)));
        let Some(folder) = line().find_map(|task| task.workspace.clone()) else { return Ok(None) };
        let key = (folder, line().skip(1).find_map(|task| self.state.of(&task.id).branch));
        let mut checkouts = lock(&self.checkouts);
        let origin = checkouts
            .get(&key)
            .cloned()
            .map_or_else(|| Origin::of(&self.home, &self.config, &key.0, key.1.as_deref()), Ok)?;
        if key.1.is_none() {
            checkouts.insert(key, origin.clone());
        }
        Ok(Some(origin))
    }

    fn keep_branch(&self, task: &Task, run: &StoredRun, summary: &Summary) -> Result<()> {
        if self.state.of(&task.id).branch.is_some() || summary.changes.as_ref().is_none_or(|changes| changes.files == 0)
        {
            return Ok(());
        }
        let run = Reviewed::of(Evidence::of_run(run)?, &key::own_public(&self.home)?)?;
        let branch = format!("openchia/{}-{}/{}", self.file.name, &self.id()[..8], task.id).replace('.', "-");
        // A crash can come between making it and noting it.
        if !apply::is_applied(&run, &branch) {
            apply::apply(&run, apply::Options { branch: Some(branch.clone()), folder: None, on_base: true })?;
        }
        self.state.note(&task.id, Fact::Branch(branch))
    }
}
