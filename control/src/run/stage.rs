//! What the sandboxes of one run share, and the life of each: launch, attend, remove.

use std::{
    ffi::OsString,
    io,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use futures_util::FutureExt;
use openchia_broker::{Broker, Progress};
use openchia_protocol::{
    episode::Access,
    evidence::{Ending, Input, MAIN_SANDBOX, Status},
    manifest::Manifest,
};
use tokio::task::JoinHandle;

use super::{
    Console, Request,
    context::Context,
    endings::cannot_write,
    episode::{self, Live},
    handshake::{self, Failure},
    opening,
    permit::Permit,
    plan,
    session::{self, Attendance},
    venue::Venue,
};
use crate::{
    Error, Fault, Result,
    config::Config,
    home::Home,
    launch::{self, Demand, Order, Supply, choice::Candidates},
    lock,
    runtime::HostRuntime,
    store::{
        journal::Journal,
        ledger::Ledger,
        live::{Marker, Note},
    },
    workspace,
};

/// Where a run is written down.
pub struct Records {
    pub journal: Arc<Journal>,
    pub marker: Marker,
    pub ledger: Ledger,
}

pub struct Stage {
    pub home: Home,
    pub config: Config,
    pub request: Request,
    pub journal: Arc<Journal>,
    pub marker: Marker,
    pub ledger: Ledger,
    pub permit: Permit,
    pub progress: Arc<dyn Fn(Progress) + Send + Sync>,
    pub tree: episode::Shared,
    pub workspace: Option<workspace::State>,
    supply: Supply,
    /// Once the first sandbox is up, only its launcher.
    candidates: Mutex<Candidates>,
    runtimes: Vec<HostRuntime>,
    broker: Arc<openchia_broker::Run>,
    begun: OnceLock<Result<()>>,
    /// Whom to tell once it has begun.
    tell: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    launches: AtomicU64,
    removals: Mutex<Vec<JoinHandle<bool>>>,
}

/// One sandbox's place in the run.
pub struct Role {
    pub context: Arc<Context>,
    /// Its part of the manifest.
    pub part: usize,
    pub command: Vec<OsString>,
    pub inputs: Vec<Input>,
    pub episode: Option<Arc<Live>>,
    /// Given up when nothing of the sandbox is left.
    pub place: Option<tokio::sync::OwnedSemaphorePermit>,
}

impl Stage {
    pub fn new(
        home: &Home,
        config: &Config,
        request: Request,
        Venue { candidates, runtimes, broker }: Venue,
        Records { journal, marker, ledger }: Records,
        supply: &Supply,
        console: &mut Console,
    ) -> Arc<Self> {
        Arc::new(Self {
            home: home.clone(),
            config: config.clone(),
            permit: Permit::new(config, &request.admitted),
            progress: console.progress.clone(),
            tree: episode::Shared::new(&request.admitted.package.manifest),
            workspace: request
                .workspace
                .as_ref()
                .map(|origin| workspace::State::new(home, origin, journal.run.scratch())),
            request,
            journal,
            marker,
            ledger,
            supply: supply.clone(),
            candidates: candidates.into(),
            runtimes,
            broker,
            begun: OnceLock::new(),
            tell: console.started.take().into(),
            launches: 0.into(),
            removals: Mutex::default(),
        })
    }

    pub fn manifest(&self) -> &Manifest {
        &self.request.admitted.package.manifest
    }

    /// Writes the first record, if that has not been tried yet. It must come before any other.
    pub fn begin(&self) -> Result<()> {
        let tell = |()| lock(&self.tell).take().into_iter().for_each(|tell| tell());
        self.begun.get_or_init(|| opening::record_start(self).map(tell)).clone()
    }

    /// Runs the first sandbox, and with it all that it starts. Also says why, if it could not be started.
    pub async fn perform(self: &Arc<Self>, console: Console) -> (Ending, Option<Error>) {
        let (command, inputs) = (self.request.command.clone(), self.request.inputs.clone());
        let role = Role {
            context: Context::new(self, MAIN_SANDBOX.into()),
            part: 0,
            command,
            inputs,
            episode: None,
            place: None,
        };
        let (ending, refusal) = match self.manifest().episodes.is_empty() {
            true => self.host(role, console).await,
            false => match self.begin() {
                Ok(()) => episode::root(role, console).await,
                Err(error) => failed(error),
            },
        };
        let delivered = self
            .workspace
            .as_ref()
            .filter(|_| self.begin().is_ok())
            .map_or(Ok(()), |workspace| workspace.deliver(&self.journal));
        if self.workspace.is_some() || !self.manifest().episodes.is_empty() {
            let _ = std::fs::remove_dir_all(self.journal.run.scratch());
        }
        (delivered.err().or(self.journal.failure()).map_or(ending, cannot_write), refusal)
    }

    /// One sandbox, from its launch until its removal has begun.
    pub async fn host(self: &Arc<Self>, mut role: Role, mut console: Console) -> (Ending, Option<Error>) {
        let (part, admitted, context) = (self.manifest().part(role.part), &self.request.admitted, role.context.clone());
        let (limits, authority) = (admitted.limits(&part), admitted.authority(part.authority.clone()));
        let access = self
            .workspace
            .as_ref()
            .map_or(Access::None, |_| part.episode.map_or(Access::Write, |episode| episode.workspace));
        let workspace = self.workspace.as_ref().filter(|_| access != Access::None);
        match workspace.filter(|_| part.episode.is_some()).map(|workspace| workspace.diff_input()).transpose() {
            Ok(diff) => role.inputs.extend(diff),
            Err(error) => return failed(error),
        }
        let plan = plan::plan(
            self,
            &role,
            &limits,
            workspace.map(|workspace| (workspace.snapshot(), access)),
            console.is_watched,
        );
        let number = self.launches.fetch_add(1, Ordering::Relaxed);
        let name = if number == 0 { self.request.id.clone() } else { format!("{}-{number}", self.request.id) };
        let is_parent = part
            .episode
            .is_some_and(|own| self.manifest().episodes.iter().any(|it| it.parent.as_ref() == Some(&own.local_id)));
        let order = Order {
            home: &self.home,
            config: &self.config,
            marker: &self.marker,
            name: &name,
            limits,
            time: plan.time,
            demand: Demand { is_elastic: self.request.is_elastic, is_parent },
            snapshots: &plan.snapshots,
            image: admitted.package.image.as_ref(),
            default_image: &self.request.site.default_image,
            supply: &self.supply,
            host_runtime: self.runtimes.get(role.part),
        };
        // While the first worker builds its sandbox, the run's first record is written and synced.
        let establishing = context.is_first().then(|| self.clone()).map(|stage| {
            tokio::task::spawn_blocking(move || {
                stage.begin().map_err(io::Error::other).and_then(|()| stage.journal.establish())
            })
        });
        let candidates = lock(&self.candidates).clone();
        let launched = {
            let stop = std::pin::pin!(session::stop_request(&mut console.stops, &context));
            handshake::launch(&order, candidates, &plan, &authority, stop).await
        };
        let established = match establishing {
            Some(syncing) => syncing.await.expect("a sync does not panic"),
            None => Ok(()),
        };
        let mut ready = match launched {
            Ok(ready) => ready,
            Err(failure) => {
                // What a launch that was cut short asked for may yet appear, so the next command looks again.
                let left: Vec<_> = self.marker.leftovers().into_iter().filter(|it| it.is_of(&name)).collect();
                self.remove(async move { left.is_empty() & launch::remove_all(left).await }, None);
                return match failure {
                    Failure::Ended(ending) => (ending, None),
                    Failure::Refused(error) => failed(error),
                };
            }
        };
        *lock(&self.candidates) = Candidates { to_try: vec![ready.record.executor], passed_over: Default::default() };

        let may_outlive_us = ready.record.executor.takes_an_image();
        let ending = match established {
            Err(error) => {
                drop(ready.link);
                cannot_write(error)
            }
            Ok(()) => {
                let names = role.inputs.iter().map(|input| input.name.clone()).collect();
                let account = part.episode.map(|episode| &episode.local_id);
                let mut broker = Broker::new(self.broker.clone(), context.clone(), account, authority, names);
                if let Some(again) = &self.request.again {
                    broker.follow(again.record.of(&context.sandbox));
                }
                let changes = workspace
                    .filter(|_| access == Access::Write)
                    .map(|workspace| workspace.collector(&context.sandbox));
                let attendance = Attendance { context, broker: broker.into(), episode: role.episode, changes, console };
                session::attend(ready.link, &mut *ready.sandbox, ready.record, ready.is_remote, attendance).await
            }
        };
        // Or after a crash, the next command would look for every child that a tree ever had.
        let (stage, gone) = (self.clone(), may_outlive_us.then(|| Note::Gone(launch::leftover_name(&name))));
        let note = move |()| gone.iter().try_for_each(|gone| stage.marker.note(gone));
        self.remove(ready.sandbox.remove().map(|removed| removed.and_then(note).is_ok()), role.place);
        (ending, None)
    }

    fn remove(
        &self,
        removal: impl Future<Output = bool> + Send + 'static,
        place: Option<tokio::sync::OwnedSemaphorePermit>,
    ) {
        lock(&self.removals).push(tokio::spawn(async move {
            let _place = place;
            removal.await
        }));
    }

    /// Completes when every removal has ended. False if something may be left.
    pub async fn is_removed(&self) -> bool {
        let removals = std::mem::take(&mut *lock(&self.removals));
        futures_util::future::join_all(removals).await.into_iter().all(|removed| removed.unwrap_or(false))
    }
}

fn failed(error: Error) -> (Ending, Option<Error>) {
    let status = if error.fault == Fault::Lost { Status::Interrupted } else { Status::Failed };
    (Ending::because(status, error.in_full()), Some(error))
}
