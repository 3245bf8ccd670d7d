//! One sandbox's earlier exchanges, matched against the requests of a replay or a resume.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use openchia_broker::recorded::{Answer, Found};
use openchia_protocol::{
    Digest, Hasher,
    evidence::{Exchange, Kind, Outcome},
    text::matches_pattern,
    wire::{RequestHead, ResponseHead},
};
use serde::Serialize;
use tokio::sync::Notify;

use crate::{Result, lock, review::difference, store::blobs::Blobs};

/// Headers that differ between two runs of the same program, and that no answer depends on.
const VOLATILE_HEADERS: [&str; 14] = [
    "x-stainless-*",
    "x-codex-*",
    "*session*id",
    "*thread*id",
    "*request-id",
    "idempotency-key",
    "traceparent",
    "tracestate",
    "baggage",
    "date",
    "user-agent",
    "accept-encoding",
    "connection",
    "content-length",
];
/// How long an answer waits for the requests that finished before it in the record.
const TURN_PATIENCE: Duration = Duration::from_secs(1);
/// Lets the program take in one answer before the next arrives.
const TURN_GAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Replay,
    Resume { resend: bool },
}

struct Entry {
    exchange: Exchange,
    blobs: Arc<Blobs>,
    /// It was in flight when the one before it finished.
    overlapped: bool,
}

pub struct Matcher {
    mode: Mode,
    /// In the order in which they finished.
    entries: Vec<Entry>,
    state: Mutex<State>,
    progress: Notify,
}

#[derive(Default)]
struct State {
    /// By head, and then by body. A record that kept no body is under `None`, and matches any.
    unused: HashMap<Digest, HashMap<Option<Digest>, VecDeque<usize>>>,
    longest_body: HashMap<Digest, u64>,
    /// Answers that later ones still wait for.
    awaited: BTreeSet<usize>,
    divergence: Option<Divergence>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    pub what: String,
    pub diff: String,
}

/// The request line, and the headers that matter in a fixed order.
pub fn stable_head(content: &[u8]) -> Vec<u8> {
    let mut lines = content.split_inclusive(|byte| *byte == b'\n');
    let (first, mut lines) = (lines.next().unwrap_or_default(), lines.collect::<Vec<_>>());
    let name =
        |line: &[u8]| String::from_utf8_lossy(line.split(|byte| *byte == b':').next().unwrap_or_default()).into_owned();
    lines.retain(|line| !VOLATILE_HEADERS.iter().any(|pattern| matches_pattern(pattern, &name(line))));
    lines.sort();
    [first, &lines.concat()].concat()
}

fn head_key(content: &[u8]) -> Digest {
    Hasher::labelled("head").field(stable_head(content)).finish()
}

/// Whether a resumed run can use it. A failure is worth another try.
fn is_answered(exchange: &Exchange) -> bool {
    let is_post = exchange.kind == Kind::Http && exchange.method == "POST";
    exchange.outcome == Outcome::Ok && exchange.status.is_some_and(|status| is_post || (status != 429 && status < 500))
}

impl Matcher {
    /// Takes the exchanges of each run in a line of resumes, oldest first.
    pub fn new(mode: Mode, runs: Vec<(Vec<Exchange>, Arc<Blobs>)>) -> Result<Self> {
        let mut entries = Vec::new();
        for (mut exchanges, blobs) in runs {
            exchanges.sort_by_key(|exchange| exchange.finished.unwrap_or(u64::MAX));
            let mut last_finish = 0;
            for exchange in exchanges.into_iter().filter(|exchange| {
                mode == Mode::Replay || (exchange.replayed.is_none() && exchange.outcome != Outcome::Denied)
            }) {
                let overlapped = exchange.began < std::mem::replace(&mut last_finish, exchange.finished.unwrap_or(0));
                entries.push(Entry { exchange, blobs: blobs.clone(), overlapped });
            }
        }

        let mut state = State::default();
        let mut in_order_sent: Vec<_> = (0..entries.len()).collect();
        in_order_sent.sort_by_key(|index| entries[*index].exchange.time);
        for index in in_order_sent {
            let Entry { exchange, blobs, .. } = &entries[index];
            // A result or a progress report is this run's own.
            if exchange.kind == Kind::Local && exchange.method == "POST" {
                continue;
            }
            exchange
                .response_head
                .into_iter()
                .chain(exchange.response_body)
                .try_for_each(|blob| blobs.require(blob))?;
            let (head, body) = (head_key(&blobs.read(exchange.request_head)?), exchange.request_body);
            let longest = state.longest_body.entry(head).or_default();
            *longest = body.map_or(0, |body| body.bytes).max(*longest);
            // What a denied request held never mattered, and telemetry differs every time.
            let body = body
                .filter(|_| exchange.outcome != Outcome::Denied || exchange.kind == Kind::Model)
                .map(|body| body.digest);
            let equal = state.unused.entry(head).or_default().entry(body).or_default();
            // A failed try is superseded by the next.
            equal.pop_back_if(|last| mode != Mode::Replay && !is_answered(&entries[*last].exchange));
            equal.push_back(index);
            state.awaited.extend((exchange.kind != Kind::Local && exchange.outcome == Outcome::Ok).then_some(index));
        }
        Ok(Self { mode, entries, state: state.into(), progress: Notify::new() })
    }

    /// Where the run first left the record. Call it when the run is over.
    pub fn divergence(&self) -> Option<Divergence> {
        let state = lock(&self.state);
        state.divergence.clone().or_else(|| {
            let missed = self
                .unused(&state)
                .filter(|entry| entry.exchange.outcome != Outcome::Denied)
                .min_by_key(|entry| entry.exchange.time)?;
            Some(Divergence {
                what: format!("exchange {} ({}) was never asked for", missed.exchange.id, missed.exchange.line()),
                diff: String::new(),
            })
        })
    }

    fn unused<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Entry> {
        let indices = state.unused.values().flat_map(HashMap::values).flatten();
        indices.map(|index| &self.entries[*index]).filter(|entry| entry.exchange.kind != Kind::Local)
    }

    fn diverge(&self, state: &mut State, head: &RequestHead, body: Option<&[u8]>) {
        if state.divergence.is_some() {
            return;
        }
        let line = format!("{} {}{}", head.method, head.authority, head.path());
        let nearest = self.unused(state).min_by_key(|entry| (entry.exchange.path != head.path(), entry.exchange.time));
        let read = |entry: &Entry, blob| entry.blobs.excerpt(blob, difference::MAX_BYTES).unwrap_or_default();
        let then = nearest.map(|entry| {
            (
                stable_head(&read(entry, entry.exchange.request_head)),
                entry.exchange.request_body.map(|body| read(entry, body)),
            )
        });
        let (old_head, old_body) = then.unwrap_or_default();
        state.divergence = Some(Divergence {
            what: nearest.map_or(format!("{line} came after the record's end"), |entry| {
                format!("{line} differs from exchange {}", entry.exchange.id)
            }),
            diff: difference::of_messages(
                (&old_head, &old_body.unwrap_or_default()),
                (&stable_head(&head.content()), body.unwrap_or_default()),
            ),
        });
    }

    async fn wait_for_turn(&self, index: usize) {
        loop {
            let progress = self.progress.notified();
            if lock(&self.state).awaited.range(..index).next().is_none() {
                break;
            }
            if tokio::time::timeout(TURN_PATIENCE, progress).await.is_err() {
                // They are not coming, or not before this one. Nothing waits for them again.
                lock(&self.state).awaited.retain(|other| *other >= index);
            }
        }
        if self.entries[index].overlapped {
            // Many turns share a second, so that a large concurrent run is not slowed to a crawl.
            tokio::time::sleep(TURN_GAP.min(Duration::from_secs(2) / self.entries.len() as u32)).await;
        }
    }

    fn answer(&self, index: usize) -> Result<Answer> {
        let Entry { exchange, blobs, .. } = &self.entries[index];
        let head = exchange.response_head.map(|head| blobs.read(head)).transpose()?;
        Ok(Answer {
            exchange: exchange.id,
            turn: index,
            kind: exchange.kind,
            rule: exchange.rule.clone(),
            head: head.as_deref().and_then(ResponseHead::from_content),
            body: Box::new(blobs.open(exchange.response_body.unwrap_or(openchia_protocol::evidence::Blob::of(&[])))?),
            outcome: exchange.outcome,
            reason: exchange.reason.clone(),
            complete: exchange.complete,
            took: Duration::from_secs_f64(exchange.duration_ms.unwrap_or(0.0).max(0.0) / 1000.0),
        })
    }
}

impl openchia_broker::recorded::Recording for Matcher {
    fn longest_body(&self, head: &RequestHead) -> Option<u64> {
        lock(&self.state).longest_body.get(&head_key(&head.content())).copied()
    }

    fn take<'a>(&'a self, head: &'a RequestHead, body: Option<&'a [u8]>) -> BoxFuture<'a, io::Result<Found>> {
        async move {
            let index = {
                let mut state = lock(&self.state);
                let same_head = state.unused.entry(head_key(&head.content())).or_default();
                let key = [body.map(Digest::of), None].into_iter().find(|key| same_head.get(key).is_some_and(|equal| !equal.is_empty()));
                let Some(equal) = key.and_then(|key| same_head.get_mut(&key)) else {
                    if self.mode != Mode::Replay || head.path().starts_with("/openchia/") {
                        return Ok(Found::Nothing);
                    }
                    self.diverge(&mut state, head, body);
                    return Ok(Found::Refusal("this request is not in the record that is being replayed".into()));
                };
                let exchange = &self.entries[equal[0]].exchange;
                if let (Mode::Resume { resend }, false) = (self.mode, is_answered(exchange)) {
                    // It stays unused, so that the program's own retry is refused as well.
                    if exchange.kind == Kind::Http && exchange.method == "POST" && !resend {
                        return Ok(Found::Refusal("this POST left before and got no answer, so it may have taken effect: resume with --resend to send it again".into()));
                    }
                    equal.pop_front();
                    return Ok(Found::Nothing);
                }
                equal.pop_front().expect("it is not empty")
            };
            self.wait_for_turn(index).await;
            self.answer(index).map(Found::Answer).map_err(io::Error::other)
        }
        .boxed()
    }

    fn served(&self, answer: &Answer) {
        lock(&self.state).awaited.remove(&answer.turn);
        self.progress.notify_waiters();
    }
}
