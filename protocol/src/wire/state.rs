//! The bookkeeping of one end of a link: which streams are open, and what each may still send.

use std::{collections::HashMap, task::Waker};

use bytes::BytesMut;

use super::{Frame, MAX_FRAME_BYTES, MAX_HEAD_BYTES, ResponseHead, StreamId, Violation};

/// The worker opens no more streams than this at once.
pub const MAX_STREAMS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Worker,
}

impl Side {
    /// How many unread bytes of one stream this side will hold.
    pub(super) fn window(self) -> usize {
        match self {
            Self::Host => 128 << 10,
            Self::Worker => 512 << 10,
        }
    }

    pub(super) fn max_frame(self) -> usize {
        match self {
            Self::Host => self.window() + MAX_HEAD_BYTES,
            Self::Worker => MAX_FRAME_BYTES,
        }
    }

    fn peer(self) -> Self {
        if self == Self::Host { Self::Worker } else { Self::Host }
    }
}

pub(super) struct State {
    pub side: Side,
    pub outbox: BytesMut,
    /// The task that moves the outbox to the pipe.
    pub driver: Option<Waker>,
    /// Tasks that wait for room in the outbox, and those that wait for a free stream.
    pub waiting: Vec<Waker>,
    pub openers: Vec<Waker>,
    pub streams: HashMap<StreamId, Stream>,
    pub last_opened: StreamId,
    pub closed: bool,
}

#[derive(Default)]
pub(super) struct Stream {
    pub head: Option<ResponseHead>,
    pub inbox: BytesMut,
    /// Bytes received and not yet credited back.
    pub owed: usize,
    pub ended: Option<Result<(), String>>,
    pub reader: Option<Waker>,
    pub reader_gone: bool,
    /// Bytes sent and not yet credited back.
    pub in_flight: usize,
    pub cancelled: bool,
    pub writer: Option<Waker>,
    pub writer_done: bool,
}

pub(super) fn wake(slot: &mut Option<Waker>) {
    if let Some(waker) = slot.take() {
        waker.wake();
    }
}

impl State {
    pub fn new(side: Side) -> Self {
        let (outbox, streams) = (BytesMut::new(), HashMap::new());
        Self {
            side,
            outbox,
            driver: None,
            waiting: Vec::new(),
            openers: Vec::new(),
            streams,
            last_opened: 0,
            closed: false,
        }
    }

    pub fn peer_window(&self) -> usize {
        self.side.peer().window()
    }

    pub fn send(&mut self, frame: &Frame) {
        if !self.closed {
            frame.encode(&mut self.outbox);
            wake(&mut self.driver);
        }
    }

    pub fn stream(&mut self, id: StreamId) -> &mut Stream {
        self.streams.get_mut(&id).expect("a stream lives as long as its halves")
    }

    pub fn open(&mut self, id: StreamId) -> Result<(), Violation> {
        if Some(id) != self.last_opened.checked_add(1) {
            return Err(Violation::StreamOrder(id));
        }
        // The host lets go of a stream a moment after the worker does.
        if self.streams.len() >= 2 * MAX_STREAMS {
            return Err(Violation::TooManyStreams);
        }
        self.last_opened = id;
        self.streams.insert(id, Stream::default());
        Ok(())
    }

    pub fn release_if_done(&mut self, id: StreamId) {
        let stream = self.stream(id);
        if stream.ended.is_some() && stream.reader_gone && stream.writer_done {
            self.streams.remove(&id);
            self.openers.drain(..).for_each(Waker::wake);
        }
    }

    pub fn wake_waiting(&mut self) {
        self.waiting.drain(..).for_each(Waker::wake);
    }

    fn receiving(&mut self, id: StreamId) -> Result<&mut Stream, Violation> {
        self.streams.get_mut(&id).filter(|stream| stream.ended.is_none()).ok_or(Violation::UnknownStream(id))
    }

    /// Credit and cancellation can cross our own end on the wire, so a closed stream is no fault.
    fn sending(&mut self, id: StreamId) -> Result<Option<&mut Stream>, Violation> {
        if id == 0 || id > self.last_opened {
            return Err(Violation::UnknownStream(id));
        }
        Ok(self.streams.get_mut(&id))
    }

    pub fn on_reply(&mut self, id: StreamId, head: ResponseHead) -> Result<(), Violation> {
        let stream = self.receiving(id)?;
        stream.head = Some(head);
        wake(&mut stream.reader);
        Ok(())
    }

    pub fn on_data(&mut self, id: StreamId, bytes: &[u8]) -> Result<(), Violation> {
        let window = self.side.window();
        let stream = self.receiving(id)?;
        stream.owed += bytes.len();
        if stream.owed > window {
            return Err(Violation::Window(id));
        }
        if !stream.reader_gone {
            stream.inbox.extend_from_slice(bytes);
            wake(&mut stream.reader);
        }
        Ok(())
    }

    pub fn on_end(&mut self, id: StreamId, error: Option<String>) -> Result<(), Violation> {
        let stream = self.receiving(id)?;
        stream.ended = Some(error.map_or(Ok(()), Err));
        wake(&mut stream.reader);
        self.release_if_done(id);
        Ok(())
    }

    pub fn on_credit(&mut self, id: StreamId, bytes: u32) -> Result<(), Violation> {
        if let Some(stream) = self.sending(id)? {
            stream.in_flight = stream.in_flight.checked_sub(bytes as usize).ok_or(Violation::Window(id))?;
            wake(&mut stream.writer);
        }
        Ok(())
    }

    pub fn on_cancel(&mut self, id: StreamId) -> Result<(), Violation> {
        if let Some(stream) = self.sending(id)? {
            stream.cancelled = true;
            wake(&mut stream.writer);
        }
        Ok(())
    }

    /// Ends every stream in both directions. What has arrived can still be read.
    pub fn abort_streams(&mut self) {
        for stream in self.streams.values_mut() {
            stream.ended.get_or_insert_with(|| Err("the sandbox ended".into()));
            stream.cancelled = true;
            wake(&mut stream.reader);
            wake(&mut stream.writer);
        }
        self.wake_waiting();
        self.openers.drain(..).for_each(Waker::wake);
    }
}
