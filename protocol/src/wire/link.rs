//! One end of the pipe: it moves frames, and hands out streams.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::{Control, Frame, Incoming, MAX_STREAMS, Opening, Outgoing, Side, Violation, state::State, stream::Shared};

const READ_BYTES: usize = 128 << 10;

pub enum Event {
    Control(Control),
    Opened(Opening, Outgoing, Incoming),
}

#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error("the pipe closed")]
    Closed,
    #[error("the pipe failed: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Violation(#[from] Violation),
}

/// Bytes move in either direction only while [`Link::next`] is being awaited.
pub struct Link {
    reader: Pin<Box<dyn AsyncRead + Send>>,
    writer: Pin<Box<dyn AsyncWrite + Send>>,
    input: BytesMut,
    shared: Shared,
}

impl Link {
    pub fn new(side: Side, reader: impl AsyncRead + Send + 'static, writer: impl AsyncWrite + Send + 'static) -> Self {
        let shared = Shared(Arc::new(Mutex::new(State::new(side))));
        Self { reader: Box::pin(reader), writer: Box::pin(writer), input: BytesMut::new(), shared }
    }

    pub fn handle(&self) -> Handle {
        Handle(self.shared.clone())
    }

    pub fn send(&self, message: Control) {
        self.shared.lock().send(&Frame::Control(message));
    }

    /// The next message or new stream. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Event, Broken> {
        poll_fn(|context| {
            // After a failed write the peer's last words may still be waiting, so reading goes on.
            let _ = self.poll_flush(context);
            loop {
                if let Some(event) = self.take_event()? {
                    return Poll::Ready(Ok(event));
                }
                if self.input.capacity() - self.input.len() < READ_BYTES / 2 {
                    self.input.reserve(READ_BYTES);
                }
                if ready!(pin!(self.reader.read_buf(&mut self.input)).poll(context))? == 0 {
                    return Poll::Ready(Err(Broken::Closed));
                }
            }
        })
        .await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|context| self.poll_flush(context)).await
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.shared.lock();
        state.driver = Some(context.waker().clone());
        while !state.outbox.is_empty() {
            let written = ready!(self.writer.as_mut().poll_write(context, &state.outbox));
            let gone = written.as_ref().map_or(state.outbox.len(), |length| *length);
            state.outbox.advance(gone);
            state.wake_waiting();
            written?;
        }
        self.writer.as_mut().poll_flush(context)
    }

    fn take_event(&mut self) -> Result<Option<Event>, Violation> {
        let mut state = self.shared.lock();
        while let Some(frame) = Frame::decode(&mut self.input, state.side.max_frame())? {
            match (frame, state.side) {
                (Frame::Control(message), _) => return Ok(Some(Event::Control(message))),
                (Frame::Open { stream, opening }, Side::Host) => {
                    state.open(stream)?;
                    let (outgoing, incoming) = self.shared.halves(stream);
                    return Ok(Some(Event::Opened(opening, outgoing, incoming)));
                }
                (Frame::Open { .. }, Side::Worker) => return Err(Violation::OutOfTurn("open")),
                (Frame::Reply { stream, head }, Side::Worker) => state.on_reply(stream, head)?,
                (Frame::Reply { .. }, Side::Host) => return Err(Violation::OutOfTurn("reply")),
                (Frame::Data { stream, bytes }, _) => state.on_data(stream, &bytes)?,
                (Frame::End { stream, error }, _) => state.on_end(stream, error)?,
                (Frame::Credit { stream, bytes }, _) => state.on_credit(stream, bytes)?,
                (Frame::Cancel { stream }, _) => state.on_cancel(stream)?,
            }
        }
        Ok(None)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.closed = true;
        state.abort_streams();
    }
}

/// Opens streams on the worker's side.
#[derive(Clone)]
pub struct Handle(Shared);

impl Handle {
    /// Waits while [`MAX_STREAMS`] are open.
    pub async fn open(&self, opening: Opening) -> (Outgoing, Incoming) {
        poll_fn(|context| {
            let mut state = self.0.lock();
            if state.streams.len() < MAX_STREAMS {
                return Poll::Ready(());
            }
            state.openers.push(context.waker().clone());
            Poll::Pending
        })
        .await;
        let mut state = self.0.lock();
        let stream = state.last_opened + 1;
        state.open(stream).expect("the next id is free");
        state.send(&Frame::Open { stream, opening });
        self.0.halves(stream)
    }
}
