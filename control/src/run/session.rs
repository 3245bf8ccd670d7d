//! From `start` to the worker's last word. The worker is not trusted, so every way out of here has an ending.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use openchia_broker::{Broker, Fatal, Host};
use openchia_protocol::{
    evidence::{self, Ending, Launched, LogStream, Status},
    limits::Limits,
    wire::*,
};
use tokio::{sync::watch, task::JoinSet, time::interval_at};

use super::{
    Console,
    context::Context,
    endings::{at_ceiling, cancelled, cannot_write, invalid},
    episode::{self, Live},
    streams::{OutputNames, Streams},
};
use crate::{
    launch::{Death, Sandbox},
    workspace::Collector,
};

/// How often the journal is synced, and the clocks and the stop request are looked at.
const TICK: Duration = Duration::from_millis(100);
/// From asking the program to end until killing it.
const GRACE: Duration = Duration::from_secs(3);
/// From killing the program until giving up on the worker.
const WORKER_PATIENCE: Duration = Duration::from_secs(8);
/// By now the worker has enforced the time limit, unless it is stuck.
const TIME_SLACK: Duration = Duration::from_secs(1);
/// A run shorter than this never pays for loading the trusted roots.
const WARM_UP_DELAY: Duration = Duration::from_millis(8);

struct Session {
    context: Arc<Context>,
    broker: Arc<Broker>,
    episode: Option<Arc<Live>>,
    changes: Option<Arc<Collector>>,
    limits: Limits,
    streams: Arc<Streams>,
    console: Console,
    names: OutputNames,
    logs_opened: Vec<LogStream>,
    tasks: JoinSet<Result<(), Ending>>,
    /// Why the host is ending the run. The first reason stands.
    verdict: Option<Ending>,
    asked_at: Option<Instant>,
    killed_at: Option<Instant>,
}

/// How the conversation with the worker ended.
enum Parting {
    Finished(Finish),
    Died,
    CutOff(Ending),
}

pub struct Attendance {
    pub context: Arc<Context>,
    pub broker: Arc<Broker>,
    pub episode: Option<Arc<Live>>,
    /// Where the sandbox's changes to the workspace count.
    pub changes: Option<Arc<Collector>>,
    pub console: Console,
}

pub async fn attend(
    mut link: Link,
    sandbox: &mut dyn Sandbox,
    record: Launched,
    is_remote: bool,
    attendance: Attendance,
) -> Ending {
    let Attendance { context, broker, episode, changes, console } = attendance;
    let (limits, has_authority) = (record.limits, !record.authority.is_empty());
    if let Err(error) = context.record(evidence::Event::Launched(record.into())) {
        return cannot_write(error);
    }
    link.send(Control::Start);
    let warming = has_authority.then(|| broker.clone()).map(|broker| {
        tokio::spawn(async move {
            tokio::time::sleep(WARM_UP_DELAY).await;
            broker.warm_up().await;
        })
    });
    let streams = Streams::new(context.clone(), limits);
    let (names, logs_opened, tasks) = Default::default();
    let mut session = Session {
        context,
        broker,
        episode,
        changes,
        limits,
        streams,
        console,
        names,
        logs_opened,
        tasks,
        verdict: None,
        asked_at: None,
        killed_at: None,
    };

    let parting = session.converse(&mut link, is_remote).await;
    if matches!(parting, Parting::Finished(_)) {
        link.send(Control::Acknowledged);
        let _ = tokio::time::timeout(GRACE, link.flush()).await;
    }
    // Ends every stream, so that each open exchange is recorded as cut short.
    drop(link);
    warming.inspect(|task| task.abort());
    session.conclude(parting, sandbox).await
}

impl Session {
    async fn converse(&mut self, link: &mut Link, is_remote: bool) -> Parting {
        let began = Instant::now();
        let (mut heard, mut spoke) = (began, began);
        let mut ticks = interval_at((began + TICK).into(), TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                Ok(()) = self.console.stops.changed() => {
                    let insists = *self.console.stops.borrow() > 1;
                    self.stop(link, cancelled(), insists);
                }
                _ = ticks.tick() => {
                    if self.killed_at.is_some_and(|at| at.elapsed() > WORKER_PATIENCE) {
                        return Parting::CutOff(cancelled());
                    }
                    if is_remote && spoke.elapsed() > HEARTBEAT {
                        // After this process was itself suspended, silence proves nothing.
                        heard = if spoke.elapsed() > 2 * HEARTBEAT { Instant::now() } else { heard };
                        spoke = Instant::now();
                        link.send(Control::Heartbeat);
                        if heard.elapsed() > SILENCE {
                            return Parting::CutOff(Ending::because(Status::Interrupted, "the connection to the sandbox went silent"));
                        }
                    }
                    self.tick(link, began);
                }
                Some(done) = self.tasks.join_next() => match done.expect("no task panics") {
                    Ok(()) => {}
                    Err(ending) if matches!(ending.status, Status::Invalid | Status::Interrupted) => return Parting::CutOff(ending),
                    Err(ending) => self.stop(link, ending, true),
                },
                event = link.next() => {
                    heard = Instant::now();
                    if let Some(parting) = self.on_event(link, event) {
                        return parting;
                    }
                }
            }
        }
    }

    fn tick(&mut self, link: &Link, began: Instant) {
        if self.asked_at.is_none() && is_asked_to_stop(&self.context) {
            self.stop(link, cancelled(), false);
        }
        if self.asked_at.is_some_and(|at| at.elapsed() > GRACE) {
            self.stop(link, cancelled(), true);
        }
        if let Some(ending) = self.episode.as_ref().and_then(|episode| episode.overstay()) {
            self.stop(link, ending, true);
        }
        if let Some(observer) = &mut self.console.observer {
            self.context.stage.journal.with_summary(observer);
        }
        let paused = self.episode.as_ref().map(|episode| episode.paused_for()).unwrap_or_default();
        if began.elapsed() > self.limits.time.0 + paused + TIME_SLACK {
            self.stop(link, at_ceiling(Exceeded::Time, &self.limits, None), true);
        }
        if self.context.stage.journal.needs_sync() {
            let context = self.context.clone();
            self.tasks.spawn(async move { context.stage.journal.sync().await.map_err(cannot_write) });
        }
    }

    fn stop(&mut self, link: &Link, why: Ending, force: bool) {
        self.verdict.get_or_insert(why);
        // Whatever the program does with its last moments, no new request leaves.
        self.withdraw(force);
        let since = if force { &mut self.killed_at } else { &mut self.asked_at };
        if since.is_none() {
            *since = Some(Instant::now());
            link.send(Control::Stop { force });
        }
        if force {
            self.streams.hurry();
        }
    }

    fn withdraw(&self, force: bool) {
        self.context.withdraw("the run is ending");
        self.episode.iter().for_each(|episode| episode.stop_children(force));
    }

    fn on_event(&mut self, link: &Link, event: Result<Event, Broken>) -> Option<Parting> {
        let ending = match event {
            Ok(Event::Control(Control::Heartbeat)) => return None,
            Ok(Event::Control(Control::Finished(finish))) if self.logs_opened.len() == 2 => {
                return Some(Parting::Finished(finish));
            }
            Ok(Event::Control(Control::Refused(refusal))) if self.logs_opened.is_empty() => Ending::because(
                Status::Failed,
                format!("{refusal}: check `command`, and that the runtime or the image has it"),
            ),
            Ok(Event::Control(other)) => invalid(Violation::OutOfTurn(other.name())),
            Ok(Event::Opened(opening, to, from)) => match self.open(opening, to, from) {
                Ok(()) => return None,
                Err(ending) if ending.status == Status::ResourceLimited => {
                    self.stop(link, ending, true);
                    return None;
                }
                Err(ending) => ending,
            },
            Err(Broken::Violation(violation)) => invalid(violation),
            Err(Broken::Closed | Broken::Io(_)) => return Some(Parting::Died),
        };
        Some(Parting::CutOff(ending))
    }

    fn open(&mut self, opening: Opening, to: Outgoing, from: Incoming) -> Result<(), Ending> {
        let streams = self.streams.clone();
        match opening {
            Opening::Stdio => {
                let stdout = self.open_log(LogStream::Stdout)?;
                self.tasks.spawn(streams.clone().log(LogStream::Stdout, from, stdout));
                match self.console.stdin.take() {
                    Some(stdin) => drop(self.tasks.spawn(streams.feed(stdin, to))),
                    None => to.finish(),
                }
            }
            Opening::Stderr => {
                let stderr = self.open_log(LogStream::Stderr)?;
                self.tasks.spawn(streams.log(LogStream::Stderr, from, stderr));
            }
            Opening::Request(head) if !head.is_well_formed() => return Err(invalid(Violation::Malformed)),
            // The run is being killed, and the journal must not grow while it is.
            Opening::Request(_) if self.killed_at.is_some() => {}
            Opening::Request(head) => {
                if let Some(episode) = self.episode.clone().filter(|_| episode::is_for_us(&head)) {
                    self.tasks.spawn(episode::serve(episode, head, from, to));
                    return Ok(());
                }
                let broker = self.broker.clone();
                self.tasks.spawn(async move {
                    broker.serve(head, from, to).await.map_err(|fatal| match fatal {
                        Fatal::Journal(error) => cannot_write(error),
                        Fatal::Denials => Ending::because(Status::ResourceLimited, fatal.to_string()),
                    })
                });
            }
            Opening::Output { path, executable } => {
                self.names.claim(&path, &self.limits)?;
                self.tasks.spawn(streams.output(path, executable, from, to));
            }
            Opening::Change(path, change) => {
                let collector = self.changes.clone().ok_or_else(|| invalid(Violation::OutOfTurn("a change")))?;
                self.names.count(&self.limits)?;
                self.tasks.spawn(streams.change(collector, path, change, from, to));
            }
            Opening::Skipped { path } => {
                self.names.count(&self.limits)?;
                self.context
                    .record(evidence::Event::Skipped { path: path.chars().take(256).collect() })
                    .map_err(cannot_write)?;
            }
        }
        Ok(())
    }

    fn open_log(&mut self, stream: LogStream) -> Result<Box<dyn io::Write + Send>, Ending> {
        if self.logs_opened.contains(&stream) {
            return Err(invalid(Violation::OutOfTurn(stream.as_str())));
        }
        self.logs_opened.push(stream);
        let writer = if stream == LogStream::Stdout { &mut self.console.stdout } else { &mut self.console.stderr };
        Ok(std::mem::replace(writer, Box::new(io::sink())))
    }

    /// Lets every task record its end, and weighs what the host saw against what the worker said.
    async fn conclude(mut self, parting: Parting, sandbox: &mut dyn Sandbox) -> Ending {
        self.withdraw(true);
        if !matches!(parting, Parting::Finished(_)) {
            self.streams.hurry();
        }
        let mut failures = Vec::new();
        loop {
            tokio::select! {
                biased;
                done = self.tasks.join_next() => match done {
                    Some(done) => failures.extend(done.expect("no task panics").err()),
                    None => break,
                },
                // Only a reader of stdout that has stalled keeps a task this long.
                () = stop_request(&mut self.console.stops, &self.context), if self.verdict.is_none() => {
                    self.verdict = Some(cancelled());
                    self.streams.hurry();
                }
            }
        }
        if let Parting::Finished(finish) = &parting {
            // Half of the changes would be a patch that the program never made.
            if let Some(collector) =
                self.changes.take().filter(|_| self.names.is_within_limit() && self.streams.has_all_changes())
            {
                failures.extend(settle(&self.context, collector).await.err());
            }
            failures.extend(self.context.record(evidence::Event::Exited(finish.usage)).err().map(cannot_write));
        }
        // An exchange that could not be recorded to its end allows no other status.
        if let Some(unwritten) = failures.iter().find(|ending| ending.status == Status::Interrupted) {
            return unwritten.clone();
        }
        match parting {
            Parting::CutOff(ending) if matches!(ending.status, Status::Invalid | Status::Interrupted) => ending,
            Parting::CutOff(ending) => self.verdict.unwrap_or(ending),
            Parting::Died => match self.verdict {
                Some(verdict) => verdict,
                None => match sandbox.cause_of_death().await {
                    Death::Ceiling(exceeded) => at_ceiling(exceeded, &self.limits, None),
                    Death::Lost(cause) | Death::Other(cause) => {
                        Ending::because(Status::Interrupted, format!("the worker ended without its end frame: {cause}"))
                    }
                },
            },
            Parting::Finished(finish) => self.verdict.or(failures.into_iter().next()).unwrap_or_else(|| match finish {
                Finish { exceeded: Some(exceeded), usage, .. } => at_ceiling(exceeded, &self.limits, Some(usage)),
                Finish { exit: Exit::Code(code), .. } => Ending::exited(code),
                Finish { exit: Exit::Signal(signal), .. } => Ending {
                    reason: Some(format!("signal {signal} ended the program")),
                    ..Ending::exited(signal | 128)
                },
            }),
        }
    }
}

async fn settle(context: &Context, collector: Arc<Collector>) -> Result<(), Ending> {
    // Only other Episodes need the changed workspace as a snapshot.
    let (is_kept, blobs) = (!context.stage.manifest().episodes.is_empty(), context.stage.journal.blobs.clone());
    let settled =
        tokio::task::spawn_blocking(move || collector.settle(is_kept, &blobs)).await.expect("it does not panic");
    let (changes, left_out) = settled.map_err(|error| {
        Ending::because(Status::Failed, format!("its changes could not be made into a patch: {}", error.in_full()))
    })?;
    let skipped = left_out
        .iter()
        .map(|path| evidence::Event::Skipped { path: path.to_string_lossy().chars().take(256).collect() });
    skipped.chain([evidence::Event::Changes(changes)]).try_for_each(|event| context.record(event)).map_err(cannot_write)
}

/// Children hear it from their parents.
fn is_asked_to_stop(context: &Context) -> bool {
    context.is_first() && context.stage.marker.is_asked_to_stop()
}

pub async fn stop_request(stops: &mut watch::Receiver<u32>, context: &Context) {
    loop {
        tokio::select! {
            Ok(()) = stops.changed() => return,
            () = tokio::time::sleep(TICK) => if is_asked_to_stop(context) { return },
        }
    }
}
