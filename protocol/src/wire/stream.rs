//! The two halves of a stream.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll},
};

use bytes::Bytes;

use super::{
    Frame, MAX_DATA_BYTES, ResponseHead, StreamId,
    frame::encode_data,
    state::{State, wake},
};

/// Senders wait at this many queued bytes, whatever credit a peer that does not read has granted.
const OUTBOX_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(super) struct Shared(pub Arc<Mutex<State>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }

    pub fn halves(&self, id: StreamId) -> (Outgoing, Incoming) {
        (Outgoing { shared: self.clone(), id, error: Some("abandoned".into()) }, Incoming { shared: self.clone(), id })
    }
}

/// The peer ended the stream before it was complete.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Aborted(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the other side stopped reading")]
pub struct Unheard;

/// Dropping it tells the peer to stop sending.
pub struct Incoming {
    shared: Shared,
    id: StreamId,
}

impl Incoming {
    pub async fn head(&mut self) -> Result<ResponseHead, Aborted> {
        poll_fn(|context| {
            let mut state = self.shared.lock();
            let stream = state.stream(self.id);
            match (stream.head.take(), &stream.ended) {
                (Some(head), _) => Poll::Ready(Ok(head)),
                (None, Some(end)) => Poll::Ready(Err(Aborted(end.clone().err().unwrap_or_default()))),
                (None, None) => {
                    stream.reader = Some(context.waker().clone());
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// All the bytes that have arrived, or `None` at a clean end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Aborted> {
        poll_fn(|context| self.poll_next(context)).await
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Aborted>> {
        let mut state = self.shared.lock();
        let window = state.side.window();
        let stream = state.stream(self.id);
        if stream.inbox.is_empty() {
            let Some(end) = stream.ended.clone() else {
                stream.reader = Some(context.waker().clone());
                return Poll::Pending;
            };
            return Poll::Ready(end.map(|()| None).map_err(Aborted));
        }
        let bytes = std::mem::take(&mut stream.inbox).freeze();
        if stream.owed >= window / 4 && stream.ended.is_none() {
            let credit = Frame::Credit { stream: self.id, bytes: std::mem::take(&mut stream.owed) as u32 };
            state.send(&credit);
        }
        Poll::Ready(Ok(Some(bytes)))
    }

    /// Makes bytes that were read the next to be read.
    pub fn put_back(&mut self, bytes: &[u8]) {
        let mut state = self.shared.lock();
        let inbox = &mut state.stream(self.id).inbox;
        *inbox = [bytes, inbox].concat()[..].into();
    }

    pub fn is_complete(&self) -> bool {
        let mut state = self.shared.lock();
        let stream = state.stream(self.id);
        stream.inbox.is_empty() && stream.ended == Some(Ok(()))
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        let stream = state.stream(self.id);
        stream.reader_gone = true;
        if stream.ended.is_none() {
            state.send(&Frame::Cancel { stream: self.id });
        }
        state.release_if_done(self.id);
    }
}

/// Dropping it without [`Outgoing::finish`] ends the stream as incomplete.
pub struct Outgoing {
    shared: Shared,
    id: StreamId,
    error: Option<String>,
}

impl Outgoing {
    pub fn reply(&mut self, head: ResponseHead) {
        self.shared.lock().send(&Frame::Reply { stream: self.id, head });
    }

    pub async fn send(&mut self, mut bytes: &[u8]) -> Result<(), Unheard> {
        poll_fn(|context| {
            let mut state = self.shared.lock();
            let window = state.peer_window();
            while !bytes.is_empty() {
                let crowded = state.outbox.len() >= OUTBOX_BYTES;
                let stream = state.stream(self.id);
                if stream.cancelled {
                    return Poll::Ready(Err(Unheard));
                }
                let length = bytes.len().min(window - stream.in_flight).min(MAX_DATA_BYTES);
                if length == 0 || crowded {
                    stream.writer = Some(context.waker().clone());
                    if crowded {
                        state.waiting.push(context.waker().clone());
                    }
                    return Poll::Pending;
                }
                stream.in_flight += length;
                encode_data(self.id, &bytes[..length], &mut state.outbox);
                wake(&mut state.driver);
                bytes = &bytes[length..];
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Completes when the peer stops reading.
    pub async fn cancelled(&mut self) {
        poll_fn(|context| {
            let mut state = self.shared.lock();
            let stream = state.stream(self.id);
            stream.writer = Some(context.waker().clone());
            if stream.cancelled { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    pub fn finish(mut self) {
        self.error = None;
    }

    pub fn abort(mut self, error: impl Into<String>) {
        self.error = Some(error.into());
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.send(&Frame::End { stream: self.id, error: self.error.take() });
        state.stream(self.id).writer_done = true;
        state.release_if_done(self.id);
    }
}
