//! Calls a cluster's API: patiently when it throttles, and with its own words when it refuses.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use http::{Method, StatusCode, header};
use kube::{Client, client::Body};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{runtime::Handle, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::login::{self, log_in};
use crate::{Error, Fault, Result, home::random_bytes, launch::worker::rust_name, terminal::note_rarely, threads};

/// How long one call may take.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long an API that has answered before is tried again.
pub const OUTAGE_PATIENCE: Duration = Duration::from_secs(60);
/// For how long one that never has is not asked again, or each task of a batch would wait in turn.
const FAILURE_STANDS: Duration = Duration::from_secs(10);
/// How long an API that says "too many requests" is borne.
const THROTTLE_PATIENCE: Duration = Duration::from_secs(300);
/// A login command may open a browser.
const LOGIN_PATIENCE: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// A connection ends with the thread that made it, and these are shared by runs on many threads.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| threads::background().expect("a runtime starts"));

/// By the context that was asked for, so that changing the current one does not move a batch that is under way.
type Known = BTreeMap<Option<String>, Result<Arc<Cluster>, (Instant, Error)>>;
static KNOWN: tokio::sync::Mutex<Known> = tokio::sync::Mutex::const_new(BTreeMap::new());

pub fn apart<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(RUNTIME.spawn(work))
}

/// Enough to find a cluster again, and to tell it from another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub context: Option<String>,
    pub server: String,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.context.as_deref().unwrap_or("this pod's cluster"), self.server)
    }
}

pub struct Cluster {
    /// With the number of logins so far.
    client: tokio::sync::Mutex<(u64, Client)>,
    pub address: Address,
    pub default_namespace: String,
    pub version: String,
    /// The API server's, as Rust names it.
    pub architecture: String,
}

/// Why a call failed.
pub struct Trouble {
    /// `None` if no answer came.
    pub status: Option<StatusCode>,
    pub message: String,
    retry_after: Duration,
}

impl Trouble {
    fn unanswered(message: String) -> Self {
        Self { status: None, message, retry_after: Duration::ZERO }
    }

    pub fn is(&self, status: StatusCode) -> bool {
        self.status == Some(status)
    }
}

impl From<kube::Error> for Trouble {
    fn from(error: kube::Error) -> Self {
        let is_login = |error: &(dyn std::error::Error + 'static)| error.is::<kube::client::AuthError>();
        let (status, message) = match &error {
            kube::Error::Api(answer) => (StatusCode::from_u16(answer.code).ok(), answer.message.clone()),
            kube::Error::Auth(cause) => (Some(StatusCode::UNAUTHORIZED), login::describe(cause)),
            kube::Error::Service(cause) if is_login(&**cause) => {
                (Some(StatusCode::UNAUTHORIZED), login::describe(&error))
            }
            other => (None, login::describe(other)),
        };
        Self { status, ..Self::unanswered(message) }
    }
}

/// Pauses that double, with chance in them so that many sandboxes do not come back together.
pub struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(Duration::from_millis(200))
    }

    pub async fn pause(&mut self, at_least: Duration) {
        let share = 0.5 + f64::from(random_bytes::<1>()[0]) / 512.0;
        tokio::time::sleep(self.0.mul_f64(share).max(at_least)).await;
        self.0 = (self.0 * 2).min(LONGEST_PAUSE);
    }
}

pub fn request(method: Method, path: &str, body: Option<&Value>) -> http::Request<Vec<u8>> {
    let request = http::Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, "application/json");
    request.body(body.map(Value::to_string).unwrap_or_default().into()).expect("each part of the path is encoded")
}

impl Cluster {
    pub async fn reach(context: Option<&str>) -> Result<Arc<Self>> {
        let (context, mut known) = (context.map(String::from), KNOWN.lock().await);
        if let Some(cluster) = known.values().flatten().find(|it| context.is_some() && it.address.context == context) {
            return Ok(cluster.clone());
        }
        let found = match known.remove(&context) {
            Some(Err((when, error))) if when.elapsed() < FAILURE_STANDS => Err((when, error)),
            Some(Ok(cluster)) => Ok(cluster),
            _ => Self::meet(context.clone()).await.map(Arc::new).map_err(|error| (Instant::now(), error)),
        };
        known.entry(context).or_insert(found).clone().map_err(|(_, error)| error)
    }

    async fn meet(context: Option<String>) -> Result<Self> {
        let login = log_in_apart(context).await?;
        let mut cluster = Self {
            default_namespace: login.client.default_namespace().into(),
            client: (0, login.client).into(),
            address: Address { context: login.context, server: login.server },
            version: String::new(),
            architecture: String::new(),
        };
        let about = cluster.call(Method::GET, "/version", None).await.map_err(cluster.failed("give its version"))?;
        let text = |key: &str| about[key].as_str().unwrap_or_default();
        (cluster.version, cluster.architecture) =
            (text("gitVersion").into(), rust_name(text("platform").trim_start_matches("linux/")).into());
        Ok(cluster)
    }

    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, Trouble> {
        // What is not removed now, the next command removes, so nobody is kept waiting for it.
        let patience = if method == Method::DELETE { PATIENCE / 2 } else { OUTAGE_PATIENCE };
        self.patiently(patience, |client| answer(client, request(method.clone(), path, body))).await
    }

    /// Tries again when the API throttles or stumbles, and logs in again once if it is refused.
    pub async fn patiently<T, F>(&self, patience: Duration, attempt: impl Fn(Client) -> F) -> Result<T, Trouble>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Trouble>> + Send + 'static,
    {
        // A cluster that has never answered is not waited for.
        let (is_known, began) = (!self.version.is_empty(), Instant::now());
        let (mut backoff, mut may_log_in, mut stumbling_since) = (Backoff::new(), is_known, None);
        loop {
            let ((logins, client), asked) = (self.client.lock().await.clone(), Instant::now());
            let work = attempt(client);
            let trouble = match timeout(PATIENCE, apart(work)).await.map(|done| done.expect("it does not panic")) {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(trouble)) => trouble,
                Err(_) => Trouble::unanswered(format!("no answer came in {} s", PATIENCE.as_secs())),
            };
            let has_stumbled = trouble.status.is_none_or(|status| status.is_server_error())
                // Two pods at once were counted against a quota.
                || trouble.message.starts_with("Operation cannot be fulfilled on resourcequotas");
            if trouble.is(StatusCode::TOO_MANY_REQUESTS) && began.elapsed() < THROTTLE_PATIENCE {
                note_rarely(format!("waiting: {} throttles its API: {}", self.address, trouble.message));
            } else if trouble.is(StatusCode::UNAUTHORIZED) && std::mem::take(&mut may_log_in) {
                // Of many calls that were refused together, the first logs in for all.
                let mut current = self.client.lock().await;
                if current.0 == logins {
                    let login = log_in_apart(self.address.context.clone()).await.ok();
                    let Some(login) = login.filter(|it| it.server == self.address.server) else { return Err(trouble) };
                    *current = (logins + 1, login.client);
                }
            } else if !(has_stumbled && is_known && stumbling_since.get_or_insert(asked).elapsed() < patience) {
                return Err(trouble);
            }
            backoff.pause(trouble.retry_after.min(4 * LONGEST_PAUSE)).await;
        }
    }

    pub fn failed<'a>(&'a self, action: &'a str) -> impl FnOnce(Trouble) -> Error + 'a {
        move |Trouble { status, message, .. }| match status {
            // It has answered before, so a batch may go on when it is back. A conflict is our own lost answer.
            _ if !self.version.is_empty()
                && status.is_none_or(|it| it.is_server_error() || it == StatusCode::CONFLICT) =>
            {
                Error::new(Fault::Lost, format_args!("{} failed to {action}: {message}", self.address))
                    .next("try again when `kubectl version` works")
            }
            None => Error::machine(format_args!("{} does not answer: {message}", self.address))
                .next("check the network and the kubeconfig, until `kubectl version` works"),
            Some(StatusCode::UNAUTHORIZED) => login::refused(format_args!("{} says: {message}", self.address)),
            Some(_) => Error::machine(format_args!("{} would not {action}: {message}", self.address))
                .next("`openchia doctor --executor kubernetes` names each missing permission"),
        }
    }
}

/// A login command blocks its thread, which must not be the one that carries every pod's pipe.
async fn log_in_apart(context: Option<String>) -> Result<login::Login> {
    let login = RUNTIME.spawn_blocking(|| RUNTIME.block_on(log_in(context)));
    timeout(LOGIN_PATIENCE, login)
        .await
        .map_err(|_| login::refused("its login command does not end"))?
        .expect("it does not panic")
}

async fn answer(client: Client, request: http::Request<Vec<u8>>) -> Result<Value, Trouble> {
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    let body = body.collect_bytes().await?;
    let value = serde_json::from_slice::<Value>(&body).ok();
    if let Some(value) = value.as_ref().filter(|_| head.status.is_success()) {
        return Ok(value.clone());
    }
    let plain = || String::from_utf8_lossy(&body).trim().chars().take(300).collect();
    let seconds = head.headers.get(header::RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
    Err(Trouble {
        status: Some(head.status),
        message: value.and_then(|value| Some(value["message"].as_str()?.into())).unwrap_or_else(plain),
        retry_after: Duration::from_secs(seconds.unwrap_or(0)),
    })
}
