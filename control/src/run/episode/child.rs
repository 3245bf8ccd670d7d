//! A parent's call of a child: one whole Episode in a sandbox of its own, as one unit of the parent.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use openchia_broker::Host;
use openchia_protocol::{
    Hasher,
    episode::{Access, Decision, Handoff, Rejection, UnitOutcome},
    evidence::{Ending, Event, Returned, Status},
};
use serde_json::{Map, Value, json};

use super::{Console, Context, Live, MAX_CHILDREN, Refusal, Return, Role, spend};
use crate::{
    lock,
    run::{endings::cancelled, recording::Finished},
};

/// How long a child's result waits for one that came before it in the record and has not been called.
const TURN_PATIENCE: Duration = Duration::from_secs(1);

impl Live {
    pub(super) async fn call(self: &Arc<Self>, local_id: &str, body: &Map<String, Value>) -> Result<Value, Refusal> {
        let stage = &self.context.stage;
        let is_it = |child: &openchia_protocol::episode::Episode| {
            &*child.local_id == local_id && child.parent.as_ref() == Some(&self.episode().local_id)
        };
        let part = stage.manifest().episodes.iter().position(is_it);
        let part = part.ok_or_else(|| {
            Rejection::new(format_args!("children.{local_id}"), "is not a declared child of this Episode")
        })?;
        let handoff = stage.manifest().episodes[part].receives.read(body, |digest| self.artifacts.holds(digest))?;
        self.pauses.wait().await;

        let name = self.enlist(local_id, &handoff)?;
        let called = self.run_child(part, &name, handoff).await;
        let judged = async {
            let Return { record, ids } = called?;
            if record.ending.status == Status::Invalid {
                return Err(Refusal::Fatal(record.ending));
            }
            // It was stopped with its parent, which says nothing about the source.
            if *self.stops.borrow() > 0 {
                return Err(Refusal::Stopped);
            }
            self.wait_for_turn(&name).await;
            let outcome = if record.handoff.is_some() { UnitOutcome::Observed } else { UnitOutcome::Failed };
            record.handoff.iter().for_each(|handoff| self.artifacts.receive(handoff));
            Ok((self.add_unit(outcome, &ids, Some(&name))?, record, ids))
        };
        let judged = judged.await;
        lock(&self.state).calls.remove(&name);
        self.moved.notify_waiters();

        let (judgement, Returned { end, ending, handoff, reused, .. }, ids) = judged?;
        self.pause_if(judgement.decision == Decision::GoOn && reused.is_none()).await?;
        // The reason for a failure is free text, so it stays in the evidence.
        Ok(
            json!({"ok": handoff.is_some(), "status": ending.status, "end": end, "handoff": handoff, "ids": ids, "unit": judgement}),
        )
    }

    /// Names the child by what it was called with and not by when, so that a replay finds its record.
    fn enlist(&self, local_id: &str, handoff: &Handoff) -> Result<String, Refusal> {
        let stage = &self.context.stage;
        let call = Hasher::labelled("openchia call 1")
            .field(&self.context.sandbox)
            .field(local_id)
            .field(json!(handoff).to_string())
            .finish();
        let mut state = lock(&self.state);
        let repeat = state.repeats.get(&call).copied().unwrap_or(0);
        let name = format!(
            "{local_id}-{}",
            &Hasher::labelled("repeat").field(call.0).field(repeat.to_be_bytes()).finish().hex()[..16]
        );
        let turn = stage.request.again.as_ref().and_then(|again| again.record.turn_of(&name));
        // In the record it was under way before the stop, however the calls are timed now.
        if turn.is_none() || state.tally.units + state.calls.len() as u64 >= state.tally.method.max_units {
            Self::admit(&state)?;
        }
        spend(&stage.tree.children, 1, MAX_CHILDREN, "children")?;
        state.repeats.insert(call, repeat + 1);
        state.calls.insert(name.clone(), turn);
        Ok(name)
    }

    /// Boxed, since a child's sandbox serves calls like this one.
    fn run_child<'a>(
        self: &'a Arc<Self>,
        part: usize,
        name: &'a str,
        handoff: Handoff,
    ) -> BoxFuture<'a, Result<Return, Refusal>> {
        async move {
            let (stage, mut stops) = (&self.context.stage, self.stops.subscribe());
            let episode = &stage.manifest().episodes[part];
            let room = async {
                let place = stage.tree.places[part].clone().acquire_owned().await.ok();
                (place, if episode.workspace == Access::Write { Some(stage.tree.writing.lock().await) } else { None })
            };
            let (place, _writing) = tokio::select! {
                biased;
                _ = stops.wait_for(|count| *count > 0) => return Err(Refusal::Stopped),
                room = room => room,
            };
            // It may have waited for its place while a sibling brought the stop.
            let is_too_late = {
                let state = lock(&self.state);
                state.tally.end.is_some() && state.calls[name].is_none()
            };
            if is_too_late {
                return Err(Refusal::Stopped);
            }

            let child = Self::begin(Context::new(stage, name.into()), part, Some(self), handoff)?;
            if let Some(finished) = stage.request.again.as_ref().and_then(|again| again.record.finished(name))
                && let Some(taken) = child.take_over(finished)?
            {
                return Ok(taken);
            }
            let inputs =
                child.received.artifacts.iter().map(|(role, digest)| child.artifacts.as_input(role, *digest)).collect();
            let ending = match inputs {
                _ if *stops.borrow() > 0 => cancelled(),
                Err::<_, crate::Error>(error) => Ending::because(Status::Failed, error.in_full()),
                Ok(inputs) => {
                    let command = episode.command.iter().map(Into::into).collect();
                    let role = Role {
                        context: child.context.clone(),
                        part,
                        command,
                        inputs,
                        episode: Some(child.clone()),
                        place,
                    };
                    stage.host(role, Console { stops, ..Console::unattended() }).await.0
                }
            };
            Ok(child.finish(ending)?)
        }
        .boxed()
    }

    /// Gives what this child gave in an earlier run. `None` if too little of that is kept, and it must run again.
    fn take_over(&self, finished: &Finished) -> Result<Option<Return>, Refusal> {
        let (Finished { run, returned, outputs, changes, blobs }, stage) = (finished, &self.context.stage);
        let artifacts = returned.handoff.iter().flat_map(|handoff| handoff.artifacts.values());
        let artifacts: Option<Vec<_>> = artifacts
            .filter(|digest| !self.artifacts.holds(**digest))
            .map(|digest| blobs.read_by_digest(*digest).ok())
            .collect();
        let ids = blobs.read(returned.ids).ok().and_then(|text| Some((serde_json::from_slice(&text).ok()?, text)));
        let (Some(artifacts), Some((ids, text))) = (artifacts, ids) else { return Ok(None) };
        if !outputs.iter().all(|output| blobs.has(output.content)) {
            return Ok(None);
        }
        if let Some((workspace, changes)) = stage.workspace.as_ref().zip(changes.as_ref()) {
            let Ok(changes) = workspace.adopt(changes, &stage.journal.blobs) else { return Ok(None) };
            self.context.record(Event::Changes(changes))?;
        }
        artifacts.iter().try_for_each(|content| self.artifacts.keep(content).map(drop))?;
        for output in outputs {
            stage.journal.blobs.output_sink().fill(blobs.open(output.content).map_err(std::io::Error::other)?)?;
            self.context.record(Event::Output(output.clone()))?;
        }
        let reused = returned.reused.clone().or(Some(run.clone()));
        let record = Returned { ids: self.context.keep(&text)?, reused, ..returned.clone() };
        self.context.record(Event::Returned(record.clone().into()))?;
        Ok(Some(Return { record, ids }))
    }

    /// The order of units can change a decision, so children that follow a record return in its order.
    async fn wait_for_turn(&self, name: &str) {
        loop {
            let moved = self.moved.notified();
            let awaits_a_sibling = {
                let state = lock(&self.state);
                let Some(turn) = state.calls[name].filter(|turn| *turn > state.tally.units) else { return };
                state.calls.values().flatten().any(|other| *other < turn)
            };
            if tokio::time::timeout(TURN_PATIENCE, moved).await.is_err() && !awaits_a_sibling {
                return;
            }
        }
    }
}
