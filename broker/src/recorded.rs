//! Answers requests from an earlier run's record, for replay and resume.

use std::{
    io::{self, Read},
    time::Duration,
};

use futures_util::future::BoxFuture;
use openchia_protocol::{
    evidence::{Blob, Kind, Outcome},
    text::Name,
    wire::{Incoming, RequestHead, ResponseHead},
};
use tokio::sync::SemaphorePermit;

use crate::{
    denial::Failure,
    exchange::{Exchange, Stop, next_piece},
};

pub trait Recording: Send + Sync {
    /// The longest body among the unused records that have this head. `None` if none has.
    fn longest_body(&self, head: &RequestHead) -> Option<u64>;

    /// Completes when it is this answer's turn. `body` is absent if it was not read whole.
    fn take<'a>(&'a self, head: &'a RequestHead, body: Option<&'a [u8]>) -> BoxFuture<'a, io::Result<Found>>;

    /// The answer has been given, so those that came after it may be.
    fn served(&self, answer: &Answer);
}

pub enum Found {
    Answer(Answer),
    /// The request must not leave.
    Refusal(String),
    /// The request is treated as in any other run.
    Nothing,
}

pub struct Answer {
    /// Its id in the record.
    pub exchange: u64,
    pub turn: usize,
    pub kind: Kind,
    pub rule: Option<Name>,
    pub head: Option<ResponseHead>,
    pub body: Box<dyn Read + Send>,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub complete: bool,
    pub took: Duration,
}

/// A body that matches no record is still read up to this size, so that the difference can be shown.
const COMPARED_BYTES: u64 = 4 << 20;
/// Of all such bodies together. Further requests wait, unread.
pub(crate) const HELD_BYTES: u32 = 128 << 20;

/// `None` if the request is to be served live, with its body still to be read.
pub(crate) async fn answer<'a>(
    exchange: &mut Exchange<'a>,
    recording: &dyn Recording,
    from: &mut Incoming,
    room: &mut Option<SemaphorePermit<'a>>,
) -> Option<Result<(), Stop>> {
    let longest = recording.longest_body(&exchange.head).map_or(0, |longest| longest.max(COMPARED_BYTES));
    let most = exchange.head.length.map_or(longest, |length| length.min(longest.max(COMPARED_BYTES)));
    let mut reserved = None;
    // Waiting is by turns, so a request with nothing to hold does not join the queue.
    if most > 0 {
        reserved = exchange.broker.run.compared.acquire_many(most.min(HELD_BYTES.into()) as u32).await.ok();
    }
    let mut body = Vec::new();
    let is_whole = loop {
        match next_piece(from).await {
            Ok(None) => break true,
            Ok(Some(bytes)) => body.extend_from_slice(&bytes),
            Err(failure) => return Some(Err(failure.into())),
        }
        // A streamed upload that no record can match must not be held back.
        if body.len() as u64 > most {
            break false;
        }
    };
    *room = reserved.and_then(|mut all| all.split(body.len().min(all.num_permits())));
    let found = match recording.take(&exchange.head, is_whole.then_some(&body)).await {
        Ok(Found::Nothing) => {
            from.put_back(&body);
            return None;
        }
        found => found,
    };
    Some(give(exchange, recording, found, is_whole.then_some(body)).await)
}

async fn give(
    exchange: &mut Exchange<'_>,
    recording: &dyn Recording,
    found: io::Result<Found>,
    body: Option<Vec<u8>>,
) -> Result<(), Stop> {
    let keep = |exchange: &Exchange<'_>| -> io::Result<Option<Blob>> {
        body.as_ref().map(|body| exchange.broker.host.keep(body)).transpose()
    };
    let mut answer = match found? {
        Found::Answer(answer) => answer,
        Found::Refusal(reason) => return Err(Failure::denied(reason).into()),
        Found::Nothing => unreachable!("the caller serves it live"),
    };
    exchange.body = keep(exchange)?;
    (exchange.kind, exchange.rule, exchange.replayed) = (answer.kind, answer.rule.clone(), Some(answer.exchange));
    let given = async {
        exchange.record(false)?;
        if let Some(head) = answer.head.take() {
            exchange.begin_answer(head)?;
            let mut buffer = vec![0; 64 << 10];
            while let length @ 1.. = answer.body.read(&mut buffer)? {
                exchange.deliver(&buffer[..length]).await?;
            }
        }
        Ok::<_, Stop>(())
    };
    let given = given.await;
    recording.served(&answer);
    given?;
    let Some(reason) = answer.reason else { return Ok(()) };
    // The program hung up first then, and is given the time to do so again.
    if reason == Failure::abandoned().reason {
        let _ = tokio::time::timeout(answer.took + Duration::from_secs(1), exchange.reply.cancelled()).await;
    }
    let status = if answer.complete { Failure::ALREADY_TOLD } else { Failure::ABANDONED };
    Err(Failure { outcome: answer.outcome, status, reason }.into())
}
