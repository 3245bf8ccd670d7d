//! One request from its record to its answer. Every path through the broker records and replies here.

use std::{io, time::Duration};

use bytes::Bytes;
use openchia_protocol::{
    endpoint::Endpoint,
    evidence::{Blob, Event, Kind, Outcome, Request, Response, request_hash},
    text::Name,
    units::Span,
    wire::{Incoming, Outgoing, RequestHead, ResponseHead},
};

use crate::{Broker, Fatal, MAX_DENIALS, Sink, client, denial::Failure, headers, lock, model::Api, redact::Redactor};

/// How long the program may pause within a request's body.
pub const BODY_PATIENCE: Duration = Duration::from_secs(120);
/// A denied body is kept too, so a large one counts as several denials.
const BYTES_PER_DENIAL: u64 = 256 << 10;
/// The longest text from a refused request that enters the journal itself.
const MAX_FACT_CHARS: usize = 512;

pub struct Exchange<'a> {
    pub broker: &'a Broker,
    pub head: RequestHead,
    pub kind: Kind,
    pub api: Option<Api>,
    /// The rule or slot, once one is found.
    pub rule: Option<Name>,
    pub credential: Option<Name>,
    pub body: Option<Blob>,
    /// Its id in the record that answers it.
    pub replayed: Option<u64>,
    pub reply: Outgoing,
    recorded: Option<(u64, Blob)>,
    answer: Option<Answer>,
}

/// What the program has been given so far.
struct Answer {
    status: u16,
    head: Blob,
    body: Box<dyn Sink>,
}

/// Looks at a response's body on its way through, and may change it.
pub trait Filter {
    fn pass(&mut self, bytes: Bytes) -> Result<Bytes, Failure>;
}

pub struct Unfiltered;

impl Filter for Unfiltered {
    fn pass(&mut self, bytes: Bytes) -> Result<Bytes, Failure> {
        Ok(bytes)
    }
}

/// An exchange stops with a failure that the program is told of, or with one that ends the run.
pub enum Stop {
    Failed(Failure),
    Journal(io::Error),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Journal(error)
    }
}

pub fn clip(text: &str) -> String {
    text.chars().take(MAX_FACT_CHARS).collect()
}

impl<'a> Exchange<'a> {
    pub fn new(broker: &'a Broker, head: RequestHead, reply: Outgoing) -> Self {
        let (kind, api, rule, credential, body) = (Kind::Http, None, None, None, None);
        Self { broker, head, kind, api, rule, credential, body, replayed: None, reply, recorded: None, answer: None }
    }

    /// Reads the whole body and keeps it, or gives `None` as soon as it passes `most`.
    pub async fn read_body(&mut self, from: &mut Incoming, most: usize) -> Result<Option<Bytes>, Stop> {
        let stated = self.head.length.unwrap_or(0);
        if stated > most as u64 {
            return Ok(None);
        }
        let mut body = Vec::with_capacity(stated as usize);
        while let Some(bytes) = next_piece(from).await? {
            body.extend_from_slice(&bytes);
            if body.len() > most {
                return Ok(None);
            }
        }
        self.body = Some(self.broker.host.keep(&body)?);
        Ok(Some(body.into()))
    }

    /// Journals the request, once. Returns its id and its head.
    pub fn record(&mut self, allowed: bool) -> io::Result<(u64, Blob)> {
        if let Some(recorded) = self.recorded {
            return Ok(recorded);
        }
        let head = self.broker.host.keep(&self.head.content())?;
        let host = self
            .head
            .authority
            .parse::<Endpoint>()
            .map_or_else(|_| clip(&self.head.authority), |known| known.to_string());
        let mut counts = lock(&self.broker.run.counts);
        let exchange = counts.exchanges + 1;
        self.broker.host.record(Event::Request(Request {
            exchange,
            kind: self.kind,
            method: clip(&self.head.method),
            host,
            path: if allowed && self.kind != Kind::Local { self.head.path().into() } else { clip(self.head.path()) },
            allowed,
            replayed: self.replayed,
            rule: self.rule.clone(),
            credential: self.credential.clone().filter(|_| allowed),
            head,
            body: self.body,
            request_hash: request_hash(head, self.body),
        }))?;
        counts.exchanges = exchange;
        if !allowed && self.replayed.is_none() {
            counts.denials += 1 + self.body.map_or(0, |body| body.bytes / BYTES_PER_DENIAL);
        }
        Ok(*self.recorded.insert((exchange, head)))
    }

    /// A run that is ending waits for each exchange, so nothing may outlast the program that asked.
    pub async fn unless_abandoned<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.reply.cancelled() => Err(Failure::abandoned()),
        }
    }

    /// Waits for a server, unless it is silent for too long or the program leaves.
    pub async fn unless_stalled<T>(&mut self, patience: Span, work: impl Future<Output = T>) -> Result<T, Failure> {
        self.unless_abandoned(tokio::time::timeout(patience.0, work)).await?.map_err(|_| Failure::timeout(patience))
    }

    pub fn begin_answer(&mut self, head: ResponseHead) -> io::Result<()> {
        let host = &self.broker.host;
        self.answer = Some(Answer { status: head.status, head: host.keep(&head.content())?, body: host.sink() });
        self.reply.reply(head);
        Ok(())
    }

    pub async fn deliver(&mut self, bytes: &[u8]) -> Result<(), Stop> {
        self.answer.as_mut().expect("the head goes first").body.write(bytes)?;
        self.reply.send(bytes).await.map_err(|_| Failure::abandoned().into())
    }

    /// Answers in a server's place. An error here is final, and SDKs are told not to retry it.
    pub async fn answer_json(&mut self, status: u16, body: &[u8], retry: bool) -> Result<(), Stop> {
        let mut headers =
            vec![("content-type", "application/json".to_owned()), ("content-length", body.len().to_string())];
        headers.extend((!retry).then(|| ("x-should-retry", "false".into())));
        let headers = headers.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        self.begin_answer(ResponseHead { status, headers })?;
        self.deliver(if self.head.method == "HEAD" { &[] } else { body }).await
    }

    /// Forwards a server's answer as it arrives, without secrets, up to `most` decoded bytes.
    pub async fn relay(
        &mut self,
        mut response: reqwest::Response,
        (most, too_large): (u64, impl Fn() -> Failure),
        patience: Span,
        filter: &mut impl Filter,
    ) -> Result<(), Stop> {
        let secrets = self.broker.run.credentials.secrets();
        let has_body = self.head.method != "HEAD" && ![204, 304].contains(&response.status().as_u16());
        let length = response.content_length().filter(|_| has_body);
        if length > Some(most) {
            return Err(too_large().into());
        }
        let encoded =
            |name| response.headers().get_all(name).iter().any(|coding| coding != "identity" && coding != "chunked");
        if has_body && !secrets.is_empty() && (encoded("content-encoding") || encoded("transfer-encoding")) {
            return Err(Failure::transport(
                "the server used an encoding that was not asked for, which could hide a credential",
            )
            .into());
        }
        let headers = headers::for_program(response.headers(), &secrets);
        self.begin_answer(ResponseHead { status: response.status().as_u16(), headers })?;

        let (mut redactor, mut received) = (Redactor::new(secrets), 0);
        // A client may hang up on the last promised byte, which is no cancellation.
        while length != Some(received) {
            let chunk = self.unless_stalled(patience, response.chunk()).await?;
            let Some(chunk) = chunk.map_err(|error| Failure::transport(client::describe(&error)))? else { break };
            received += chunk.len() as u64;
            if received > most {
                return Err(too_large().into());
            }
            self.deliver(&filter.pass(redactor.push(chunk))?).await?;
        }
        self.deliver(&filter.pass(redactor.finish())?).await
    }

    /// A reason can quote a server, so it is cleaned like a body.
    pub fn fit_to_record(&self, reason: &str) -> String {
        clip(&String::from_utf8_lossy(&self.broker.run.credentials.secrets().remove(reason.to_owned().into())))
    }

    /// Records how the exchange ended, and only then ends it for the program.
    pub async fn close(mut self, result: Result<(), Stop>) -> Result<(), Fatal> {
        let mut failure = match result {
            Ok(()) => None,
            Err(Stop::Failed(failure)) => Some(failure),
            Err(Stop::Journal(error)) => return Err(error.into()),
        };
        let (exchange, _) = self.record(false)?;
        let mut cut_short = None;
        if let Some(failure) = &mut failure {
            failure.reason = self.fit_to_record(&failure.reason);
            if self.answer.is_some() || failure.status == Failure::ABANDONED {
                cut_short = (failure.status != Failure::ALREADY_TOLD).then(|| failure.reason.clone());
            } else if let Err(Stop::Journal(error)) = self
                .answer_json(failure.status, &failure.body(self.api), failure.outcome == Outcome::TransportError)
                .await
            {
                return Err(error.into());
            }
        }
        let (status, head, body) = match self.answer {
            Some(answer) => (Some(answer.status), Some(answer.head), answer.body.finish()?),
            None => (None, None, Blob::of(&[])),
        };
        let outcome = failure.as_ref().map_or(Outcome::Ok, |failure| failure.outcome);
        let (reason, complete) = (failure.map(|failure| failure.reason), cut_short.is_none());
        self.broker.host.record(Event::Response(Response {
            exchange,
            outcome,
            status,
            reason,
            head,
            body,
            complete,
        }))?;
        match cut_short {
            Some(reason) => self.reply.abort(reason),
            None => self.reply.finish(),
        }
        if lock(&self.broker.run.counts).denials > MAX_DENIALS { Err(Fatal::Denials) } else { Ok(()) }
    }
}

pub async fn next_piece(from: &mut Incoming) -> Result<Option<Bytes>, Failure> {
    if from.is_complete() {
        return Ok(None);
    }
    let piece = tokio::time::timeout(BODY_PATIENCE, from.next()).await;
    piece.map_err(|_| Failure::transport("the program stopped sending its request"))?.map_err(|_| Failure::abandoned())
}
