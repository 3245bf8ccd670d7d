//! A journal's records, joined into exchanges.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::*;
use crate::{Digest, text::Name};

/// The records of one exchange, joined.
#[derive(Clone, Debug, Serialize)]
pub struct Exchange {
    pub id: u64,
    pub sandbox: String,
    pub time: Timestamp,
    pub kind: Kind,
    pub method: String,
    pub host: String,
    pub path: String,
    pub rule: Option<Name>,
    pub credential: Option<Name>,
    pub allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replayed: Option<u64>,
    /// The numbers of its first and last records, which give the order of completion.
    pub began: u64,
    pub finished: Option<u64>,
    pub complete: bool,
    pub outcome: Outcome,
    pub status: Option<u16>,
    pub reason: Option<String>,
    pub duration_ms: Option<f64>,
    pub request_hash: Digest,
    pub response_hash: Option<Digest>,
    pub response_body_sha256: Option<String>,
    pub request_head: Blob,
    pub request_body: Option<Blob>,
    pub response_head: Option<Blob>,
    pub response_body: Option<Blob>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<Attempt>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub settlements: Vec<Settlement>,
}

/// Every exchange of a run, by id.
#[derive(Debug, Default)]
pub struct Exchanges(pub BTreeMap<u64, Exchange>);

impl Exchanges {
    pub fn add(&mut self, record: &Record) {
        match &record.event {
            Event::Request(request) => drop(self.0.insert(request.exchange, Exchange::new(record, request.clone()))),
            Event::Upload(upload) => self.update(upload.exchange, |exchange| {
                (exchange.request_body, exchange.request_hash) = (Some(upload.body), upload.request_hash);
            }),
            Event::Attempt(attempt) => {
                self.update(attempt.exchange, |exchange| exchange.attempts.push(attempt.clone()))
            }
            Event::Settlement(settled) => {
                self.update(settled.exchange, |exchange| exchange.settlements.push(settled.clone()))
            }
            Event::Response(response) => self.update(response.exchange, |exchange| exchange.close(record, response)),
            _ => {}
        }
    }

    fn update(&mut self, id: u64, change: impl FnOnce(&mut Exchange)) {
        self.0.get_mut(&id).map(change);
    }
}

impl Exchange {
    pub fn line(&self) -> String {
        format!("{} {}{}", self.method, self.host, self.path)
    }

    /// What it cost. An attempt that was never settled stands at its reservation.
    pub fn charge(&self) -> Charge {
        let mut total = Spend::default();
        for (index, attempt) in self.attempts.iter().enumerate() {
            total.reserve(self.settlements.get(index).map_or(attempt.reserved, |settled| settled.charged));
        }
        Charge { tokens: total.tokens, usd: total.usd }
    }

    fn new(record: &Record, request: Request) -> Self {
        Self {
            id: request.exchange,
            sandbox: record.sandbox.clone().unwrap_or_default(),
            time: record.time,
            allowed: request.allowed,
            replayed: request.replayed,
            began: record.seq,
            finished: None,
            complete: false,
            kind: request.kind,
            method: request.method,
            host: request.host,
            path: request.path,
            rule: request.rule,
            credential: request.credential,
            outcome: if request.allowed { Outcome::TransportError } else { Outcome::Denied },
            status: None,
            reason: Some("no answer was recorded".into()),
            duration_ms: None,
            request_hash: request.request_hash,
            response_hash: None,
            response_body_sha256: None,
            request_head: request.head,
            request_body: request.body,
            response_head: None,
            response_body: None,
            attempts: Vec::new(),
            settlements: Vec::new(),
        }
    }

    fn close(&mut self, record: &Record, response: &Response) {
        (self.finished, self.complete) = (Some(record.seq), response.complete);
        self.outcome = response.outcome;
        self.status = response.status;
        self.reason = response.reason.clone();
        self.duration_ms = Some(record.time.duration_since(self.time).as_micros() as f64 / 1000.0);
        self.response_hash = Some(response.hash());
        self.response_body_sha256 = Some(response.body.digest.hex());
        self.response_head = response.head;
        self.response_body = Some(response.body);
    }
}
