//! Calls a cluster's API: patiently when it throttles, and with its own words when it refuses.

use std::{
    fmt,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use http::{Method, StatusCode, header};
use kube::{Client, client::Body};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{runtime::Handle, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::login::{self, log_in};
use crate::{Error, Result, home::random_bytes, launch::worker::architecture_named, lock, terminal::note_rarely};

/// How long one call may take, and how long a failing API is borne.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long an API that says "too many requests" is borne.
const THROTTLE_PATIENCE: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// A connection ends with the thread that made it, and these are shared by runs on many threads.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime starts");
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

/// By the context that was asked for, so that changing the current one does not move a batch that is under way.
type Known = Vec<(Option<String>, Arc<Cluster>)>;
static KNOWN: tokio::sync::Mutex<Known> = tokio::sync::Mutex::const_new(Vec::new());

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
    client: Mutex<Client>,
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
        if let Some((_, cluster)) = known.iter().find(|(asked, it)| *asked == context || it.address.context == context)
        {
            return Ok(cluster.clone());
        }
        let login = apart(log_in(context.clone())).await.expect("it does not panic")?;
        let mut cluster = Self {
            default_namespace: login.client.default_namespace().into(),
            client: login.client.into(),
            address: Address { context: login.context, server: login.server },
            version: String::new(),
            architecture: String::new(),
        };
        let about = cluster.call(Method::GET, "/version", None).await.map_err(cluster.failed("give its version"))?;
        let text = |key: &str| about[key].as_str().unwrap_or_default();
        (cluster.version, cluster.architecture) =
            (text("gitVersion").into(), architecture_named(text("platform").trim_start_matches("linux/")));
        let cluster = Arc::new(cluster);
        known.push((context, cluster.clone()));
        Ok(cluster)
    }

    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, Trouble> {
        self.patiently(|client| answer(client, request(method.clone(), path, body))).await
    }

    /// Tries again when the API throttles or stumbles, and logs in again once if it is refused.
    pub async fn patiently<T, F>(&self, attempt: impl Fn(Client) -> F) -> Result<T, Trouble>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Trouble>> + Send + 'static,
    {
        // A cluster that has never answered is not waited for.
        let (is_known, began) = (!self.version.is_empty(), Instant::now());
        let (mut backoff, mut may_log_in) = (Backoff::new(), is_known);
        loop {
            let work = attempt(lock(&self.client).clone());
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
                let login = apart(log_in(self.address.context.clone())).await.expect("it does not panic");
                let Some(login) = login.ok().filter(|it| it.server == self.address.server) else { return Err(trouble) };
                *lock(&self.client) = login.client;
            } else if !(has_stumbled && is_known && began.elapsed() < PATIENCE) {
                return Err(trouble);
            }
            backoff.pause(trouble.retry_after.min(4 * LONGEST_PAUSE)).await;
        }
    }

    pub fn failed<'a>(&'a self, action: &'a str) -> impl FnOnce(Trouble) -> Error + 'a {
        move |Trouble { status, message, .. }| match status {
            None => Error::machine(format_args!("{} does not answer: {message}", self.address))
                .next("check the network and the kubeconfig, until `kubectl version` works"),
            Some(StatusCode::UNAUTHORIZED) => login::refused(format_args!("{} says: {message}", self.address)),
            Some(_) => Error::machine(format_args!("{} would not {action}: {message}", self.address))
                .next("`openchia doctor --executor kubernetes` names each missing permission"),
        }
    }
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
