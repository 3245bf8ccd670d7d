//! The worker's pipe, over one `exec` of the courier.
//!
//! `attach` would copy the stream to the node's log.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use http::Method;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    time::timeout,
};
use tokio_util::{io::ReaderStream, task::AbortOnDropHandle};

use super::{
    cluster::{OUTAGE_PATIENCE, Trouble, apart, request},
    pod::Pod,
    spec::{COURIER, STUB},
};
use crate::{launch::LastWords, lock};

/// The first byte of a message names its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const CLOSE: u8 = 255;

const BUFFER_BYTES: usize = 64 << 10;
/// Load balancers drop a connection that is idle for a minute.
const KEEP_ALIVE: Duration = Duration::from_secs(20);
const STALL: Duration = Duration::from_secs(60);

pub struct Pipe {
    /// All of this is sent before any of `frames`.
    pub prologue: DuplexStream,
    pub frames: DuplexStream,
    pub from_pod: DuplexStream,
    pub last_words: Arc<Mutex<LastWords>>,
    /// Ends when the courier has, or the connection.
    pub pump: AbortOnDropHandle<()>,
}

pub async fn open(pod: &Pod) -> Result<Pipe, Trouble> {
    let path = pod.path(format_args!(
        "pods/{}/exec?container={COURIER}&stdin=true&stdout=true&stderr=true&command={STUB}&command=load&command=courier",
        pod.name
    ));
    let connect = |client: kube::Client| {
        let request = request(Method::GET, &path, None);
        async move { Ok(client.connect(request).await?) }
    };
    let connection = pod.cluster.patiently(OUTAGE_PATIENCE, connect).await?;
    let can_half_close = connection.supports_stream_close();
    let (mut sink, mut messages) = connection.into_stream().split();
    let [(prologue, first), (frames, second), (from_pod, mut to_host)] = [(); 3].map(|()| duplex(BUFFER_BYTES));

    let send = async move {
        let mut pieces = ReaderStream::with_capacity(first.chain(second), BUFFER_BYTES);
        while let Some(piece) = timeout(KEEP_ALIVE, pieces.next()).await.unwrap_or(Some(Ok(Default::default()))) {
            timeout(STALL, sink.send([&[STDIN], &piece?[..]].concat().into())).await?.map_err(io::Error::other)?;
        }
        // The worker ends with its stdin, and the rest of the pod with the worker.
        let closed = if can_half_close { sink.send(vec![CLOSE, STDIN].into()).await } else { sink.close().await };
        closed.map_err(io::Error::other)
    };
    let last_words = Arc::<Mutex<LastWords>>::default();
    let words = last_words.clone();
    let receive = async move {
        while let Some(Ok(message)) = messages.next().await {
            match Some(message).filter(|it| it.is_binary()).map(|it| it.into_data()).unwrap_or_default().split_first() {
                Some((&STDOUT, bytes)) => drop(to_host.write_all(bytes).await),
                Some((&STDERR, bytes)) => lock(&words).add(bytes),
                // Why the runtime could not start the courier. Of one that ran there is only the exit code.
                Some((&STATUS, bytes)) => {
                    let status = serde_json::from_slice::<serde_json::Value>(bytes).unwrap_or_default();
                    let message = status["message"].as_str().filter(|_| status["reason"] != "NonZeroExitCode");
                    lock(&words).add(message.unwrap_or_default().as_bytes());
                }
                _ => {}
            }
        }
    };
    let pump = apart(async {
        tokio::select! {
            () = receive => {}
            // After any other failure, the worker's last words may still be on their way.
            true = async { send.await.is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) } => {}
        }
    });
    Ok(Pipe { prologue, frames, from_pod, last_words, pump })
}
