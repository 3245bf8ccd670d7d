//! What earlier runs recorded, sandbox by sandbox, for a replay or a resume to follow.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use openchia_protocol::evidence::{Changes, Exchange, Output, Returned, Summary};

use super::matching::Matcher;
pub use super::matching::{Divergence, Mode, stable_head};
use crate::{Result, lock, store::blobs::Blobs};

/// One run of a line of resumes.
pub struct Past<'a> {
    pub summary: &'a Summary,
    pub exchanges: Vec<Exchange>,
    pub blobs: Arc<Blobs>,
}

/// A child that succeeded, with all that it and those below it left.
pub struct Finished {
    pub run: String,
    pub returned: Returned,
    pub outputs: Vec<Output>,
    pub changes: Option<Changes>,
    pub blobs: Arc<Blobs>,
}

pub struct Record {
    mode: Mode,
    matchers: Mutex<HashMap<String, Arc<Matcher>>>,
    /// Each child's place among its parent's units.
    turns: HashMap<String, u64>,
    finished: HashMap<String, Finished>,
}

/// The folder of the run's outputs that holds a child's.
pub fn outputs_of(sandbox: &str) -> String {
    format!("episodes/{sandbox}/")
}

impl Record {
    /// The runs come oldest first.
    pub fn new(mode: Mode, runs: Vec<Past<'_>>) -> Result<Self> {
        let (mut by_sandbox, mut turns, mut finished) = (HashMap::<_, Vec<_>>::new(), HashMap::new(), HashMap::new());
        for Past { summary, exchanges, blobs } in runs {
            let mut own = HashMap::<_, Vec<_>>::new();
            exchanges.into_iter().for_each(|exchange| own.entry(exchange.sandbox.clone()).or_default().push(exchange));
            own.into_iter()
                .for_each(|(name, exchanges)| by_sandbox.entry(name).or_default().push((exchanges, blobs.clone())));
            turns.extend(
                summary.episodes.iter().filter_map(|episode| Some((episode.sandbox.clone(), episode.unit_index?))),
            );
            if mode != Mode::Replay {
                finished.extend(finished_children(summary, &blobs));
            }
        }
        let matchers = by_sandbox.into_iter().map(|(name, runs)| Ok((name, Matcher::new(mode, runs)?.into())));
        Ok(Self { mode, matchers: Mutex::new(matchers.collect::<Result<_>>()?), turns, finished })
    }

    pub(super) fn of(&self, sandbox: &str) -> Arc<Matcher> {
        let empty = || Matcher::new(self.mode, Vec::new()).expect("it has nothing to read").into();
        lock(&self.matchers).entry(sandbox.into()).or_insert_with(empty).clone()
    }

    pub(super) fn turn_of(&self, child: &str) -> Option<u64> {
        self.turns.get(child).copied()
    }

    pub(super) fn finished(&self, child: &str) -> Option<&Finished> {
        self.finished.get(child)
    }

    /// Where the run left the record, in the sandbox nearest the root. Call it when the run is over.
    pub fn divergence(&self, replay: &Summary) -> Option<Divergence> {
        let matchers = lock(&self.matchers);
        let in_order = [openchia_protocol::evidence::MAIN_SANDBOX]
            .into_iter()
            .chain(replay.episodes.iter().map(|it| it.sandbox.as_str()));
        in_order.chain(matchers.keys().map(String::as_str)).find_map(|name| matchers.get(name)?.divergence())
    }
}

fn finished_children(summary: &Summary, blobs: &Arc<Blobs>) -> HashMap<String, Finished> {
    let run = summary.started.as_ref().map(|(_, started)| started.run.clone()).unwrap_or_default();
    let mut finished = HashMap::new();
    for episode in summary.episodes.iter().skip(1) {
        if let Some(returned) = episode.returned.clone().filter(|returned| returned.handoff.is_some()) {
            finished.insert(
                episode.sandbox.clone(),
                Finished { run: run.clone(), returned, outputs: Vec::new(), changes: None, blobs: blobs.clone() },
            );
        }
    }
    for episode in &summary.episodes {
        for above in std::iter::successors(Some(episode), |it| summary.episode(it.began.parent.as_ref()?)) {
            if let Some(found) = finished.get_mut(&above.sandbox) {
                found.outputs.extend(episode.outputs.iter().map(|place| summary.outputs[*place].clone()));
                found.changes = episode.changes.clone().or(found.changes.take());
            }
        }
    }
    finished
}
