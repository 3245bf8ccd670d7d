//! A running pod as a sandbox: it is sent the worker, and later the snapshots.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use openchia_protocol::{
    evidence::{Runtime, Source},
    layout,
    limits::Limits,
    wire::{Confinement, Link, Side, Snapshot},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Kind,
    pending::{PROFILE_FIX, Running},
    pipe::{self, Pipe},
    pod::{items, text},
    spec::{self, COURIER, SANDBOX, named},
    status::{self, Phase},
};
use crate::{
    Error, Fault, OnFile, Result,
    launch::{Death, Inspection, LastWords, Sandbox, Started, image_variables, packing},
    lock,
    terminal::Meter,
};

const MAX_VARIABLES_BYTES: u32 = 1 << 20;
const LOAD_PATIENCE: Duration = Duration::from_secs(300);
/// The stream ends a moment before the status says why.
const STATUS_PATIENCE: Duration = Duration::from_secs(8);
const END_PATIENCE: Duration = Duration::from_secs(3);
/// A pod's deadline leaves it this long to wait in the pool.
pub const MAX_WAIT_IN_POOL: Duration = Duration::from_secs(600);

struct InPod {
    running: Running,
    limits: Limits,
    since: Instant,
    /// Open until the snapshots have been sent.
    prologue: Option<DuplexStream>,
    last_words: Arc<Mutex<LastWords>>,
    pump: AbortOnDropHandle<()>,
}

/// Sends the worker. A failure leaves no pod.
pub async fn load(kind: &Kind, running: Running) -> Result<Started> {
    let pod = running.pod.clone();
    let Pipe { mut prologue, frames, mut from_pod, last_words, pump } = match pipe::open(&pod).await {
        Ok(pipe) => pipe,
        Err(trouble) => {
            let error = match status::taken_away(pod.read().await.unwrap_or(Some(running.shown)).as_ref()) {
                Some(cause) => Error::new(Fault::Lost, cause),
                None => pod.cluster.failed("run a command in the pod")(trouble),
            };
            let _ = pod.remove().await;
            return Err(error);
        }
    };
    let exchange = async {
        prologue.write_u64_le(kind.program.len() as u64).await?;
        prologue.write_all(kind.program).await?;
        let mut variables = vec![0; from_pod.read_u32().await?.min(MAX_VARIABLES_BYTES) as usize];
        from_pod.read_exact(&mut variables).await.map(|_| variables)
    };
    let variables = timeout(LOAD_PATIENCE, exchange).await.ok().and_then(io::Result::ok);
    let env = variables.map(|variables| own_variables(&running, &variables));
    let runtime = Runtime::Image { reference: kind.image.reference.clone(), digest: running.digest };
    let (limits, since, prologue) = (kind.shape.limits, Instant::now(), Some(prologue));
    let mut sandbox = Box::new(InPod { running, limits, since, prologue, last_words, pump });
    let Some(env) = env else {
        let error = sandbox.cause_of_death().await.before_ready();
        let _ = sandbox.remove().await;
        return Err(error);
    };
    let link = Link::new(Side::Host, from_pod, frames);
    Ok(Started { link, sandbox, worker: kind.worker, runtime, env, host_paths: Vec::new(), is_remote: true })
}

/// The image's variables, without what the kubelet and admission add, which may be credentials.
fn own_variables(running: &Running, environment: &[u8]) -> Vec<(String, OsString)> {
    let added = &named(&running.shown["spec"]["containers"], COURIER)["env"];
    let is_added = |name: &str| {
        name == "HOSTNAME" || name.starts_with("KUBERNETES_") || items(added).any(|variable| variable["name"] == name)
    };
    let mut variables = image_variables(String::from_utf8_lossy(environment).split('\0'));
    variables.retain(|(name, _)| !is_added(name));
    variables
}

/// The folder that a snapshot's volume is mounted on.
pub fn place_of(snapshot: &Snapshot) -> &str {
    if snapshot.at.starts_with(layout::INPUTS) { layout::INPUTS } else { &snapshot.at }
}

/// In the form that the courier reads.
fn pack(snapshots: &[Snapshot], mut to: impl Write) -> io::Result<()> {
    for snapshot in snapshots {
        let source = PathBuf::from(&snapshot.source);
        let (folder, name) =
            snapshot.at.rsplit_once('/').filter(|_| snapshot.single_file).unwrap_or((&snapshot.at, ""));
        write!(to, "{folder}\0")?;
        packing::write_tar(&mut to, &if name.is_empty() { source } else { source.join(layout::SINGLE_FILE) }, name)?;
    }
    to.write_all(&[0])
}

impl Sandbox for InPod {
    fn deliver<'a>(&'a mut self, snapshots: &'a [Snapshot]) -> BoxFuture<'a, Result<()>> {
        let (mut prologue, snapshots) = (self.prologue.take().expect("it is used once"), snapshots.to_vec());
        async move {
            let (mut packed, packing) = packing::stream(move |to| pack(&snapshots, to));
            let (mut meter, mut piece) = (Meter::of_bytes("sending files to the pod", None), vec![0; 64 << 10]);
            // If the pod has gone, the handshake finds out why.
            while let length @ 1.. = packed.read(&mut piece).await? {
                if prologue.write_all(&piece[..length]).await.is_err() {
                    return Ok(());
                }
                meter.add(length as u64);
            }
            packing.await.on("read", "a snapshot")
        }
        .boxed()
    }

    fn inspect<'a>(&'a mut self, reported: &'a Confinement) -> BoxFuture<'a, Result<Inspection>> {
        async {
            let Running { pod, asked, .. } = &self.running;
            let shown = pod.read().await.map_err(pod.cluster.failed("show a pod"))?;
            if let Some(cause) = status::taken_away(shown.as_ref()) {
                return Err(Error::new(Fault::Lost, cause));
            }
            let shown = shown.unwrap_or_default();
            let mut found = spec::check(asked, &shown, &self.limits, reported)?;
            found.note(
                Source::Inspected,
                "cluster",
                format_args!("{}, Kubernetes {}", pod.cluster.address, pod.cluster.version),
            );
            found.note(
                Source::Inspected,
                "image",
                text(&named(&shown["status"]["containerStatuses"], SANDBOX)["imageID"]),
            );
            Ok(found)
        }
        .boxed()
    }

    fn namespace_fix(&self) -> String {
        format!("the nodes must allow them, and if their default seccomp profile does not, {PROFILE_FIX}")
    }

    fn is_waiting(&mut self) -> BoxFuture<'_, bool> {
        async {
            !self.pump.is_finished()
                && self.since.elapsed() < MAX_WAIT_IN_POOL
                && self
                    .running
                    .pod
                    .read()
                    .await
                    .is_ok_and(|shown| matches!(status::phase(shown.as_ref()), Phase::Running))
        }
        .boxed()
    }

    fn cause_of_death(&mut self) -> BoxFuture<'_, Death> {
        async {
            let (pod, words) = (&self.running.pod, lock(&self.last_words).to_string());
            let told = async {
                let Some(shown) = pod.read().await.ok()? else { return status::death(None, &words) };
                let mut follower = pod.follow(shown);
                loop {
                    match status::death(follower.latest.as_ref(), &words) {
                        None => follower.advance().await.ok()?,
                        death => return death,
                    }
                }
            };
            match timeout(STATUS_PATIENCE, told).await.ok().flatten() {
                // A worker says why it fails, so a silent one has lost its stream.
                Some(Death::Other(cause)) if words.is_empty() => {
                    Death::Lost(format!("the stream to its pod ended; {cause}"))
                }
                Some(death) => death,
                None => {
                    Death::Lost(format!("the connection to {} was lost. {words}", pod.cluster.address).trim().into())
                }
            }
        }
        .boxed()
    }

    /// The API forgets the pod before the node has stopped it, so the end of the stream is waited for too.
    fn remove(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        let Self { running: Running { pod, seat, .. }, pump, .. } = *self;
        async move {
            let (removed, _) = tokio::join!(pod.remove(), timeout(END_PATIENCE, pump));
            drop(seat);
            removed
        }
        .boxed()
    }
}
