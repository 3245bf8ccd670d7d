//! A journal folded into what a reviewer asks first.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::*;
use crate::{text::Name, units::Usd, wire::Usage};

/// A receipt names this many different denials and counts the rest.
const MAX_DENIAL_KINDS: usize = 20;

/// It grows with outputs and starts of Episodes, and not with requests.
/// Where it says nothing else, it is about the first sandbox.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub started: Option<(Timestamp, Started)>,
    pub launched: Option<Launched>,
    pub ended: Option<(Timestamp, Ending)>,
    pub usage: Option<Usage>,
    pub hosts: BTreeMap<String, Traffic>,
    pub models: BTreeMap<Name, Spend>,
    /// The same spending, by the model that each route named.
    pub by_model: BTreeMap<String, Spend>,
    pub denied: u64,
    pub denials: Vec<Denials>,
    pub logs: BTreeMap<LogStream, Blob>,
    /// Logs whose stream had not ended when the run did.
    pub cut_logs: Vec<LogStream>,
    /// How many answers came from a predecessor's record.
    pub replayed: u64,
    pub outputs: Vec<Output>,
    pub skipped: Vec<String>,
    pub result: Option<Blob>,
    /// In the order in which they began.
    pub episodes: Vec<EpisodeSummary>,
    pub changes: Option<Changes>,
    pub is_paused: bool,
    /// What a run without Episodes has used of its budgets.
    used: Carried,
    places: HashMap<String, usize>,
    open: HashMap<u64, (Request, Option<Attempt>)>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    pub requests: u64,
    pub failed: u64,
    pub bytes_received: u64,
}

/// Requests that were denied for the same reason.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Denials {
    /// The first of them.
    pub request: String,
    pub reason: String,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Spend {
    pub calls: u64,
    pub tokens: u64,
    /// Absent when no route that served the slot has a price.
    pub usd: Option<Usd>,
    /// The part of `tokens` that is a reservation, because no usage was reported.
    pub reserved_tokens: u64,
}

impl Spend {
    pub fn absorb(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.reserved_tokens = self.reserved_tokens.saturating_add(other.reserved_tokens);
        self.add(Charge { tokens: other.tokens, usd: other.usd });
    }

    pub(super) fn reserve(&mut self, charge: Charge) {
        self.reserved_tokens = self.reserved_tokens.saturating_add(charge.tokens);
        self.add(charge);
    }

    pub(super) fn settle(&mut self, reserved: Charge, settlement: &Settlement) {
        if settlement.basis != Basis::Reservation {
            self.reserved_tokens = self.reserved_tokens.saturating_sub(reserved.tokens);
            self.tokens = self.tokens.saturating_sub(reserved.tokens);
            self.usd = self.usd.map(|usd| Usd(usd.0.saturating_sub(reserved.usd.unwrap_or_default().0)));
            self.add(settlement.charged);
        }
    }

    fn add(&mut self, charge: Charge) {
        self.tokens = self.tokens.saturating_add(charge.tokens);
        if let Some(usd) = charge.usd {
            self.usd = Some(Usd(self.usd.unwrap_or_default().0.saturating_add(usd.0)));
        }
    }
}

impl Summary {
    pub fn add(&mut self, record: Record) {
        let place = record.sandbox.as_ref().and_then(|name| self.places.get(name)).copied();
        let is_first = place.is_none_or(|place| place == 0);
        place.into_iter().for_each(|place| self.episodes[place].add(&record.event));
        match record.event {
            Event::Started(started) => self.started = Some((record.time, *started)),
            Event::Launched(launched) if is_first => self.launched = Some(*launched),
            Event::Request(request) => self.on_request(place, request),
            Event::Attempt(attempt) => self.on_attempt(place, attempt),
            Event::Settlement(settlement) => self.on_settlement(place, &settlement),
            Event::Response(response) => self.on_response(response),
            Event::Result(result) if is_first => self.result = Some(result),
            Event::Log { stream, content, complete } if is_first => {
                self.logs.insert(stream, content);
                self.cut_logs.extend((!complete).then_some(stream));
            }
            Event::Output(output) => {
                place.into_iter().for_each(|place| self.episodes[place].outputs.push(self.outputs.len()));
                self.outputs.push(output);
            }
            Event::Skipped { path } => self.skipped.push(path),
            Event::Exited(usage) if is_first => self.usage = Some(usage),
            Event::Ended(ending) => (self.ended, self.is_paused) = (Some((record.time, ending)), false),
            Event::Began(began) => {
                let name = record.sandbox.unwrap_or_default();
                self.places.insert(name.clone(), self.episodes.len());
                self.episodes.push(EpisodeSummary::new(name, *began));
            }
            Event::Unit(unit) => {
                if let Some(place) = unit.child.and_then(|child| self.places.get(&child)) {
                    self.episodes[*place].unit_index = Some(unit.judgement.index);
                }
            }
            Event::Changes(changes) => self.changes = Some(changes),
            Event::Paused(is_paused) => self.is_paused = is_paused,
            _ => {}
        }
    }

    pub fn episode(&self, sandbox: &str) -> Option<&EpisodeSummary> {
        self.places.get(sandbox).map(|place| &self.episodes[*place])
    }

    /// All that this run and those that it resumes have used. A call that was never answered counts at its reservation.
    pub fn carried(&self) -> Carried {
        let mut carried = self.started.as_ref().and_then(|(_, started)| started.carried()).cloned().unwrap_or_default();
        carried.absorb(&self.used);
        for episode in &self.episodes {
            carried.episodes.entry(episode.began.local_id.clone()).or_default().absorb(&episode.used);
        }
        carried
    }

    /// Changes what a slot has spent, in the whole run and in the sandbox's own account.
    fn spend(&mut self, place: Option<usize>, slot: &Name, change: impl Fn(&mut Spend)) {
        change(self.models.entry(slot.clone()).or_default());
        change(self.account(place).spend.entry(slot.clone()).or_default());
    }

    fn account(&mut self, place: Option<usize>) -> &mut Carried {
        place.map_or(&mut self.used, |place| &mut self.episodes[place].used)
    }

    pub fn duration(&self) -> Option<std::time::Duration> {
        self.ended.as_ref()?.0.duration_since(self.started.as_ref()?.0).try_into().ok()
    }

    pub fn total_spend(&self) -> Spend {
        let mut total = Spend::default();
        self.models.values().for_each(|spend| total.absorb(spend));
        total
    }

    fn on_request(&mut self, place: Option<usize>, request: Request) {
        match (request.allowed, request.kind, &request.rule) {
            (true, Kind::Http, Some(rule)) => {
                self.hosts.entry(request.host.clone()).or_default().requests += 1;
                *self.account(place).requests.entry(rule.clone()).or_default() += 1;
            }
            (true, Kind::Model, Some(slot)) if request.is_metered() => {
                self.spend(place, slot, |spend| spend.calls += 1)
            }
            _ => {}
        }
        self.replayed += u64::from(request.replayed.is_some() && request.kind != Kind::Local);
        self.open.insert(request.exchange, (request, None));
    }

    fn on_attempt(&mut self, place: Option<usize>, attempt: Attempt) {
        if let Some((Request { rule: Some(slot), .. }, latest)) = self.open.get_mut(&attempt.exchange) {
            let (slot, reserved) = (slot.clone(), attempt.reserved);
            self.by_model.entry(attempt.model.clone()).or_default().reserve(reserved);
            self.hosts.entry(attempt.host.clone()).or_default().requests += 1;
            if let Some(passed_over) = latest.replace(attempt).and_then(|earlier| self.hosts.get_mut(&earlier.host)) {
                passed_over.failed += 1;
            }
            self.spend(place, &slot, |spend| spend.reserve(reserved));
        }
    }

    fn on_settlement(&mut self, place: Option<usize>, settlement: &Settlement) {
        if let Some((Request { rule: Some(slot), .. }, Some(attempt))) = self.open.get(&settlement.exchange) {
            let (slot, reserved) = (slot.clone(), attempt.reserved);
            self.by_model.entry(attempt.model.clone()).or_default().settle(reserved, settlement);
            self.spend(place, &slot, |spend| spend.settle(reserved, settlement));
        }
    }

    fn on_response(&mut self, response: Response) {
        let Some((request, attempt)) = self.open.remove(&response.exchange) else { return };
        let host = attempt
            .map(|attempt| attempt.host)
            .or_else(|| (request.kind == Kind::Http && request.allowed).then(|| request.host.clone()));
        if response.outcome == Outcome::Denied {
            self.denied += 1;
            let reason = response.reason.unwrap_or_default();
            if let Some(known) = self.denials.iter_mut().find(|known| known.reason == reason) {
                known.count += 1;
            } else if self.denials.len() < MAX_DENIAL_KINDS {
                let request = format!("{} {}{}", request.method, request.host, request.path);
                self.denials.push(Denials { request, reason, count: 1 });
            }
        } else if let Some(traffic) = host.and_then(|host| self.hosts.get_mut(&host)) {
            traffic.failed += u64::from(response.outcome != Outcome::Ok);
            traffic.bytes_received = traffic.bytes_received.saturating_add(response.body.bytes);
        }
    }
}

impl Request {
    /// Whether it counts against a slot's `max_calls`. Counting tokens is free.
    pub fn is_metered(&self) -> bool {
        !self.path.ends_with("/count_tokens")
    }
}
