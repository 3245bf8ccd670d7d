//! A journal folded into what a reviewer asks first.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::*;
use crate::{text::Name, units::Usd, wire::Usage};

/// A receipt names this many different denials and counts the rest.
const MAX_DENIAL_KINDS: usize = 20;

/// Its size does not grow with the number of requests.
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
    open: HashMap<u64, (Request, Option<Attempt>)>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    pub requests: u64,
    pub failed: u64,
    pub bytes_received: u64,
}

/// Requests that were denied for the same reason.
#[derive(Clone, Debug, Serialize)]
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
        match record.event {
            Event::Started(started) => self.started = Some((record.time, *started)),
            Event::Launched(launched) => self.launched = Some(*launched),
            Event::Request(request) => self.on_request(request),
            Event::Attempt(attempt) => self.on_attempt(attempt),
            Event::Settlement(settlement) => self.on_settlement(&settlement),
            Event::Response(response) => self.on_response(response),
            Event::Result(result) => self.result = Some(result),
            Event::Log { stream, content, complete } => {
                self.logs.insert(stream, content);
                self.cut_logs.extend((!complete).then_some(stream));
            }
            Event::Output(output) => self.outputs.push(output),
            Event::Skipped { path } => self.skipped.push(path),
            Event::Exited(usage) => self.usage = Some(usage),
            Event::Ended(ending) => self.ended = Some((record.time, ending)),
            Event::Reconfigured(_) | Event::Upload(_) => {}
        }
    }

    pub fn duration(&self) -> Option<std::time::Duration> {
        self.ended.as_ref()?.0.duration_since(self.started.as_ref()?.0).try_into().ok()
    }

    pub fn total_spend(&self) -> Spend {
        let mut total = Spend::default();
        self.models.values().for_each(|spend| total.absorb(spend));
        total
    }

    fn on_request(&mut self, request: Request) {
        match (request.allowed, request.kind, &request.rule) {
            (true, Kind::Http, _) => self.hosts.entry(request.host.clone()).or_default().requests += 1,
            (true, Kind::Model, Some(slot)) if request.is_metered() => {
                self.models.entry(slot.clone()).or_default().calls += 1
            }
            _ => {}
        }
        self.replayed += u64::from(request.replayed.is_some() && request.kind != Kind::Local);
        self.open.insert(request.exchange, (request, None));
    }

    fn on_attempt(&mut self, attempt: Attempt) {
        if let Some((Request { rule: Some(slot), .. }, latest)) = self.open.get_mut(&attempt.exchange) {
            self.models.entry(slot.clone()).or_default().reserve(attempt.reserved);
            self.by_model.entry(attempt.model.clone()).or_default().reserve(attempt.reserved);
            self.hosts.entry(attempt.host.clone()).or_default().requests += 1;
            *latest = Some(attempt);
        }
    }

    fn on_settlement(&mut self, settlement: &Settlement) {
        if let Some((Request { rule: Some(slot), .. }, Some(attempt))) = self.open.get(&settlement.exchange) {
            self.models.entry(slot.clone()).or_default().settle(attempt.reserved, settlement);
            self.by_model.entry(attempt.model.clone()).or_default().settle(attempt.reserved, settlement);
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
