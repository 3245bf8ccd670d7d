//! Keeps stdin, stdout, stderr and the output files as they cross the pipe.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use openchia_broker::{Host, Sink};
use openchia_protocol::{
    evidence::{Blob, Ending, Event, LogStream, Output, Status},
    limits::{Ceiling, Limits},
    tree::Node,
    wire::{Change, Incoming, MAX_OUTPUT_FILES, MAX_OUTPUT_PATH_BYTES, Outgoing, Violation},
};
use tokio::sync::{mpsc, watch};

use super::{
    context::Context,
    endings::{cannot_write, invalid, passed},
};

use crate::{
    store::{blobs::BlobSink, logs},
    workspace::Collector,
};

/// How long a run that is being killed waits for a reader of its output.
const READER_PATIENCE: Duration = Duration::from_millis(500);

pub struct Streams {
    context: Arc<Context>,
    limits: Limits,
    written: AtomicU64,
    /// Changes to the workspace that have begun to arrive, and are not whole.
    open_changes: AtomicU64,
    hurried: watch::Sender<bool>,
}

impl Streams {
    pub fn new(context: Arc<Context>, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            context,
            limits,
            written: 0.into(),
            open_changes: 0.into(),
            hurried: watch::Sender::new(false),
        })
    }

    /// From now on a stalled reader is left behind. The evidence still gets everything.
    pub fn hurry(&self) {
        self.hurried.send_replace(true);
    }

    /// Cuts `bytes` to what the output ceiling has room for. False if it did.
    fn admit(&self, bytes: &mut Bytes) -> bool {
        let room = self.limits.output.0.saturating_sub(self.written.fetch_add(bytes.len() as u64, Ordering::Relaxed));
        let fits = bytes.len() as u64 <= room;
        bytes.truncate(room.try_into().unwrap_or(usize::MAX));
        fits
    }

    fn close_log(&self, stream: LogStream, sink: Box<dyn Sink>, complete: bool) -> Result<(), Ending> {
        let content = sink.finish().map_err(cannot_write)?;
        if content.bytes == 0 {
            Ok(())
        } else {
            self.context.record(Event::Log { stream, content, complete }).map_err(cannot_write)
        }
    }

    pub async fn log(
        self: Arc<Self>,
        stream: LogStream,
        mut from: Incoming,
        reader: Box<dyn Write + Send>,
    ) -> Result<(), Ending> {
        let mut sink =
            Box::new(self.context.stage.journal.blobs.named_sink(&logs::file_name(stream, &self.context.sandbox)));
        let mut reader = Some(reader);
        let copy = async {
            while let Some(mut bytes) =
                from.next().await.map_err(|_| invalid(Violation::Incomplete(stream.as_str())))?
            {
                let fits = self.admit(&mut bytes);
                sink.write(&bytes).map_err(cannot_write)?;
                if let Some(writer) = reader.take() {
                    reader = self.pass_on(writer, bytes).await.map_err(|error| {
                        Ending::because(Status::Cancelled, format!("its {stream} was closed ({error})"))
                    })?;
                }
                if !fits {
                    return Err(passed(Ceiling::Output, &self.limits, ""));
                }
            }
            Ok(())
        };
        let copied = copy.await;
        self.close_log(stream, sink, copied.is_ok()).and(copied)
    }

    /// Writes on another thread, so that a slow reader holds up this stream and no other.
    async fn pass_on(
        &self,
        mut writer: Box<dyn Write + Send>,
        bytes: Bytes,
    ) -> std::io::Result<Option<Box<dyn Write + Send>>> {
        let writing = tokio::task::spawn_blocking(move || writer.write_all(&bytes).map(|()| Some(writer)));
        let given_up = async {
            let _ = self.hurried.subscribe().wait_for(|hurried| *hurried).await;
            tokio::time::sleep(READER_PATIENCE).await;
        };
        tokio::select! {
            biased;
            written = writing => written?,
            () = given_up => Ok(None),
        }
    }

    pub async fn feed(self: Arc<Self>, mut stdin: Box<dyn Read + Send>, mut to: Outgoing) -> Result<(), Ending> {
        let (pieces, mut queue) = mpsc::channel(1);
        // A read of stdin cannot be cancelled, so this thread is left to end with the process.
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            loop {
                let piece = stdin.read(&mut buffer).map(|length| Bytes::copy_from_slice(&buffer[..length]));
                if piece.as_ref().is_ok_and(Bytes::is_empty) || pieces.blocking_send(piece).is_err() {
                    return;
                }
            }
        });
        let (mut sink, mut total) =
            (Box::new(self.context.stage.journal.blobs.named_sink(LogStream::Stdin.as_str())), 0);
        let copy = async {
            loop {
                let piece = tokio::select! {
                    () = to.cancelled() => return Ok(false),
                    piece = queue.recv() => piece,
                };
                let Some(piece) = piece else { return Ok(true) };
                let bytes =
                    piece.map_err(|error| Ending::because(Status::Failed, format!("cannot read stdin: {error}")))?;
                total += bytes.len() as u64;
                if total > self.limits.output.0 {
                    return Err(passed(Ceiling::Output, &self.limits, ", which also bounds the stdin that is kept"));
                }
                sink.write(&bytes).map_err(cannot_write)?;
                let _ = to.send(&bytes).await;
            }
        };
        let copied = copy.await;
        to.finish();
        self.close_log(LogStream::Stdin, sink, copied == Ok(true)).and(copied.map(drop))
    }

    /// `_open` keeps the stream counted, which is what paces the worker through many small files.
    pub async fn output(
        self: Arc<Self>,
        path: String,
        executable: bool,
        from: Incoming,
        _open: Outgoing,
    ) -> Result<(), Ending> {
        let content = self.receive(from, self.context.stage.journal.blobs.output_sink()).await?;
        let path =
            if self.context.is_first() { path } else { super::recording::outputs_of(&self.context.sandbox) + &path };
        self.context.record(Event::Output(Output { path, executable, content })).map_err(cannot_write)
    }

    pub async fn change(
        self: Arc<Self>,
        to: Arc<Collector>,
        path: OsString,
        change: Change,
        from: Incoming,
        _open: Outgoing,
    ) -> Result<(), Ending> {
        self.open_changes.fetch_add(1, Ordering::Relaxed);
        let digest = self.receive(from, to.sink()).await?.digest;
        let (node, target) = match change {
            Change::File { executable } => (Some(Node::File { digest, executable }), 0),
            Change::Link { target } => (Some(Node::Link { target: target.clone().into() }), target.len()),
            Change::Removed => (None, 0),
        };
        if !is_safe_name(&path.to_string_lossy()) || target > 2 * MAX_OUTPUT_PATH_BYTES {
            return Err(invalid(Violation::OutputName(path.to_string_lossy().chars().take(100).collect())));
        }
        to.add(path.into(), node);
        self.open_changes.fetch_sub(1, Ordering::Relaxed);
        Ok(())
    }

    /// The worker gives up at the first file that the output ceiling has no room for.
    pub fn has_all_changes(&self) -> bool {
        self.open_changes.load(Ordering::Relaxed) == 0 && self.written.load(Ordering::Relaxed) <= self.limits.output.0
    }

    async fn receive(&self, mut from: Incoming, mut sink: BlobSink) -> Result<Blob, Ending> {
        while let Some(mut bytes) = from.next().await.map_err(|_| invalid(Violation::Incomplete("an output")))? {
            if !self.admit(&mut bytes) {
                return Err(passed(Ceiling::Output, &self.limits, ""));
            }
            sink.write(&bytes).map_err(cannot_write)?;
        }
        Box::new(sink).finish().map_err(cannot_write)
    }
}

/// The host's own check that outputs stay inside a folder and do not collide.
#[derive(Default)]
pub struct OutputNames {
    taken: BTreeSet<PathBuf>,
    count: usize,
}

pub fn is_safe_name(name: &str) -> bool {
    name.len() <= MAX_OUTPUT_PATH_BYTES
        && !name.contains('\0')
        && name.split('/').all(|part| !["", ".", ".."].contains(&part))
}

impl OutputNames {
    pub fn is_within_limit(&self) -> bool {
        self.count <= MAX_OUTPUT_FILES
    }

    pub fn count(&mut self, limits: &Limits) -> Result<(), Ending> {
        self.count += 1;
        if self.count <= MAX_OUTPUT_FILES {
            return Ok(());
        }
        let reason = format!("it left more than {MAX_OUTPUT_FILES} output files: pack them into an archive");
        Err(Ending { reason: Some(reason), ..passed(Ceiling::Output, limits, "") })
    }

    pub fn claim(&mut self, name: &str, limits: &Limits) -> Result<(), Ending> {
        self.count(limits)?;
        let path = Path::new(name);
        let is_below_a_file = path.ancestors().any(|above| self.taken.contains(above));
        let is_a_folder = self.taken.range(path.to_owned()..).next().is_some_and(|next| next.starts_with(path));
        if !is_safe_name(name) || is_below_a_file || is_a_folder {
            return Err(invalid(Violation::OutputName(name.chars().take(100).collect())));
        }
        self.taken.insert(path.into());
        Ok(())
    }
}
