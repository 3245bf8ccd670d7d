//! From asking for a pod until it runs, which may mean waiting for room.

use std::time::{Duration, Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use openchia_protocol::{Digest, units::Span};
use serde_json::{Value, json};

use super::{
    Kind,
    cluster::{Backoff, Trouble},
    image::Image,
    pod::Pod,
    seat::{self, Seat},
    spec::{self, STUB_NAME},
    status::{self, Phase},
};
use crate::{
    Error, Fault, Result,
    launch::{Inspection, Leftover, Owner, leftover_name},
    store::live::Note,
};

/// However many of this process's own pods are in the way.
const LONGEST_WAIT: Span = Span::seconds(12 * 3600);
/// A start that takes longer than this is reported, with the pod's latest warning.
const SLOW: Duration = Duration::from_secs(10);
pub const PROFILE_FIX: &str = "put the profile from `openchia kubernetes seccomp` on the nodes, and name it in \
                               openchia.kubernetes.seccomp_profile";

pub struct Running {
    pub pod: Pod,
    pub asked: Value,
    pub shown: Value,
    pub digest: Digest,
    pub seat: Seat,
}

/// Keeps the time of one start.
struct Wait<'a> {
    owner: Owner<'a>,
    limit: Span,
    began: Instant,
    /// Since when no pod of our own has been in the way.
    counted: Instant,
    told: Option<String>,
}

impl Wait<'_> {
    fn has_run_out(&self) -> bool {
        self.counted.elapsed() > self.limit.0 || self.began.elapsed() > LONGEST_WAIT.0
    }

    fn check(&self, reason: &str, next: &str) -> Result<()> {
        if !self.has_run_out() {
            return Ok(());
        }
        let limit = if self.began.elapsed() > LONGEST_WAIT.0 { LONGEST_WAIT } else { self.limit };
        Err(Error::machine(format_args!("its pod did not start within {limit}: {reason}"))
            .next(format_args!("{next}, or raise openchia.kubernetes.start_timeout")))
    }

    fn tell(&mut self, reason: &str) -> Result<()> {
        if self.told.as_deref() != Some(reason) {
            self.owner.wait(Some(reason))?;
            self.told = Some(reason.into());
        }
        Ok(())
    }

    fn for_place(&mut self, reason: &str, next: &str) -> Result<()> {
        let is_for_room = ["exceeded quota", "Insufficient", "Too many pods"].iter().any(|sign| reason.contains(sign));
        self.owner.make_room(reason)?;
        if is_for_room {
            self.counted = Instant::now() - seat::empty_for().min(self.counted.elapsed());
        }
        self.check(reason, next).and_then(|()| self.tell(reason))
    }
}

enum Failure {
    NoImage(String),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// A failure leaves no pod.
pub async fn start(kind: &Kind, owner: Owner<'_>) -> Result<Running> {
    let (limit, now) = (kind.shape.settings.start_timeout(), Instant::now());
    let mut wait = Wait { owner, limit, began: now, counted: now, told: None };
    let mut outcome = attempt(kind, &kind.image, leftover_name(owner.name), &mut wait).await;
    if let (Err(Failure::NoImage(_)), Some(image)) = (&outcome, kind.image.by_tag()) {
        match attempt(kind, &image, leftover_name(owner.name) + "-by-tag", &mut wait).await {
            Err(Failure::NoImage(_)) => {}
            other => outcome = other,
        }
    }
    if wait.told.is_some() {
        owner.wait(None)?;
    }
    outcome.map_err(|failure| match failure {
        Failure::NoImage(cause) => kind.image.missing(&cause),
        Failure::Other(error) => error,
    })
}

async fn attempt(kind: &Kind, image: &Image, name: String, wait: &mut Wait<'_>) -> Result<Running, Failure> {
    let (pod, owner) = (Pod { cluster: kind.cluster.clone(), namespace: kind.namespace.clone(), name }, wait.owner);
    let asked = kind.shape.pod(&pod.name, &owner.home.id()?, owner.name, image);
    owner.marker.note(&Note::Leftover(Leftover::Pod(pod.place())))?;
    let admitted = match within_quota(wait, || pod.create(&asked)).await? {
        Ok(admitted) => admitted,
        Err(trouble) => {
            // A login that may not make it may not remove it either.
            if trouble.status.is_some_and(|status| status.is_client_error()) {
                owner.marker.note(&Note::Gone(pod.name.clone()))?;
            }
            return Err(rejected(&pod, trouble).into());
        }
    };
    let started = async {
        spec::check_admitted(&mut Inspection::default(), &asked, &admitted)?;
        let files = json!({STUB_NAME: BASE64_STANDARD.encode(kind.stub)});
        within_quota(wait, || pod.add_files(&admitted, &files))
            .await?
            .map_err(pod.cluster.failed("create a ConfigMap"))?;
        let (shown, seat) = until_running(&pod, admitted, kind.is_parent, wait).await?;
        Ok((image.confirm(&shown)?, shown, seat))
    };
    match started.await {
        Ok((digest, shown, seat)) => Ok(Running { pod, asked, shown, digest, seat }),
        Err(failure) => {
            if pod.remove().await.is_ok() {
                owner.marker.note(&Note::Gone(pod.name))?;
            }
            Err(failure)
        }
    }
}

/// Tries again for as long as a quota is full. Any other refusal is the inner error.
async fn within_quota<F: Future<Output = Result<Value, Trouble>>>(
    wait: &mut Wait<'_>,
    create: impl Fn() -> F,
) -> Result<Result<Value, Trouble>> {
    let mut backoff = Backoff::new();
    loop {
        let made = create().await;
        // It begins with the pod's name, which would make each run's reason look new.
        let said = made.as_ref().err().map_or("", |trouble| &trouble.message);
        let Some(quota) = said.find("exceeded quota").map(|start| &said[start..]) else { return Ok(made) };
        wait.for_place(quota, "raise the namespace's quota, lower the package's `limits`")?;
        tokio::select! {
            () = backoff.pause(Duration::ZERO) => {}
            () = seat::VACATED.notified() => backoff = Backoff::new(),
        }
    }
}

fn rejected(pod: &Pod, trouble: Trouble) -> Error {
    let says = |words| trouble.message.contains(words);
    let next = match trouble.status.map(|status| status.as_u16()) {
        _ if says("PodSecurity") && says("seccomp") => Some(PROFILE_FIX),
        _ if says("cannot create resource") => None,
        Some(404) => Some("create the namespace, or name another in openchia.kubernetes.namespace"),
        Some(400 | 403 | 422) => {
            Some("change openchia.kubernetes in config.yaml or the package's `limits`, or that rule")
        }
        _ => None,
    };
    next.into_iter().fold(pod.cluster.failed("admit the pod")(trouble), Error::next)
}

async fn until_running(
    pod: &Pod,
    admitted: Value,
    is_parent: bool,
    wait: &mut Wait<'_>,
) -> Result<(Value, Seat), Failure> {
    let (mut follower, mut seat, mut looked) = (pod.follow(admitted), None, Instant::now());
    loop {
        if follower.latest.as_ref().is_some_and(|latest| latest["spec"]["nodeName"].is_string()) && seat.is_none() {
            (seat, looked) = (Some(Seat::new(!is_parent)), Instant::now());
        }
        match status::phase(follower.latest.as_ref()) {
            Phase::Running => return Ok(follower.latest.zip(seat).expect("it runs on a node")),
            Phase::NoImage(cause) => return Err(Failure::NoImage(cause)),
            Phase::Lost(cause) => return Err(Error::new(Fault::Lost, cause).into()),
            Phase::Broken(cause) => {
                let next =
                    if cause.contains("seccomp") { PROFILE_FIX } else { "check the image, and the node's runtime" };
                return Err(Error::machine(format_args!("its pod cannot start: {cause}")).next(next).into());
            }
            Phase::Unscheduled(reason) => wait.for_place(
                &reason,
                "add a node, lower the package's `limits`, check node_selector and tolerations in openchia.kubernetes",
            )?,
            Phase::Pulling(reason) => wait.check(&reason, "use a nearer registry").and_then(|()| wait.tell(&reason))?,
            Phase::Coming if looked.elapsed() > SLOW || wait.has_run_out() => {
                looked = Instant::now();
                let reason = pod.last_warning().await.unwrap_or("the pod is being set up, or its image pulled".into());
                wait.check(&reason, "look at the namespace's events").and_then(|()| wait.tell(&reason))?;
            }
            Phase::Coming => {}
        }
        follower.advance().await.map_err(pod.cluster.failed("let a pod be watched"))?;
    }
}
