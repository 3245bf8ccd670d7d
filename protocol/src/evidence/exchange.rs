//! What a journal says about one request and its answer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Blob;
use crate::{
    Digest, Hasher, keywords,
    text::Name,
    units::Usd,
    wire::{Headers, RequestHead, ResponseHead},
};

keywords!(Kind, "a kind of exchange" {
    Http = "http",
    Model = "model",
    /// A call to openchia's own API, which leaves nowhere.
    Local = "local",
});

keywords!(Outcome, "an outcome" {
    Ok = "ok",
    Denied = "denied",
    TransportError = "transport_error",
    Oversize = "oversize",
});

/// Written before anything leaves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Request {
    pub exchange: u64,
    pub kind: Kind,
    pub method: String,
    pub host: String,
    pub path: String,
    /// Whether the broker went on to perform it.
    pub allowed: bool,
    /// Its id in the predecessor's record, when that gave the answer and nothing left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replayed: Option<u64>,
    /// The rule or the slot that it fell under.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<Name>,
    /// The request line with its query, and the headers.
    pub head: Blob,
    /// Absent when the body is streamed, and an `upload` record follows, or was refused unread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<Blob>,
    /// An `upload` record replaces it with one that covers the streamed body.
    pub request_hash: Digest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Upload {
    pub exchange: u64,
    pub body: Blob,
    pub request_hash: Digest,
}

/// One try of a model call on one route, written before it leaves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attempt {
    pub exchange: u64,
    pub route: Name,
    pub host: String,
    pub api: String,
    pub credential: Option<Name>,
    pub model_asked: String,
    pub model: String,
    pub reserved: Charge,
    pub output_cap_asked: Option<u64>,
    pub output_cap: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped_betas: Vec<String>,
}

/// What the latest attempt cost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Settlement {
    pub exchange: u64,
    pub charged: Charge,
    pub basis: Basis,
    pub usage: Option<Tokens>,
    pub model_served: Option<String>,
    pub failure: Option<String>,
}

keywords!(Basis, "a basis" {
    /// The provider reported its usage.
    Reported = "reported",
    /// It did not, so the worst case stands.
    Reservation = "reservation",
    /// The request never arrived, was turned away, or is free.
    Unbilled = "unbilled",
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Charge {
    pub tokens: u64,
    /// Absent when the route has no price.
    pub usd: Option<Usd>,
}

/// Tokens by price. No token is in two fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    pub input: u64,
    pub cached_input: u64,
    pub cache_write: u64,
    pub cache_write_1h: u64,
    pub output: u64,
    pub reasoning: u64,
}

impl Tokens {
    pub fn total(&self) -> u64 {
        let counts =
            [self.input, self.cached_input, self.cache_write, self.cache_write_1h, self.output, self.reasoning];
        counts.into_iter().fold(0, u64::saturating_add)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Response {
    pub exchange: u64,
    pub outcome: Outcome,
    /// Absent when the program left before any answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The status line and headers that the program got.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<Blob>,
    /// The bytes that the program got.
    pub body: Blob,
    /// False when the program saw its connection break.
    pub complete: bool,
}

impl Response {
    pub fn hash(&self) -> Digest {
        let head = self.head.map(|head| head.digest).unwrap_or_default();
        Hasher::labelled("openchia response 1").field(head.0).field(self.body.digest.0).finish()
    }
}

/// The digest of what the program sent. It is taken before any credential is added.
pub fn request_hash(head: Blob, body: Option<Blob>) -> Digest {
    let body = body.map(|body| body.digest).unwrap_or_default();
    Hasher::labelled("openchia request 1").field(head.digest.0).field(body.0).finish()
}

fn head_content(first_line: String, headers: &Headers) -> Vec<u8> {
    let mut content = first_line.into_bytes();
    for (name, value) in headers {
        for part in [name.as_bytes(), b": ", value, b"\n"] {
            content.extend_from_slice(part);
        }
    }
    content
}

impl RequestHead {
    /// As kept in a blob: `METHOD URL`, then a header on each line.
    pub fn content(&self) -> Vec<u8> {
        let scheme = if self.tls { "https" } else { "http" };
        head_content(format!("{} {scheme}://{}{}\n", self.method, self.authority, self.target), &self.headers)
    }
}

impl ResponseHead {
    pub fn from_content(content: &[u8]) -> Option<Self> {
        let mut lines = content.strip_suffix(b"\n")?.split(|byte| *byte == b'\n');
        let status = str::from_utf8(lines.next()?).ok()?.parse().ok()?;
        let header = |line: &[u8]| {
            let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
            Some((str::from_utf8(name).ok()?.into(), value.get(2..)?.to_vec().into()))
        };
        Some(Self { status, headers: lines.map(header).collect::<Option<_>>()? })
    }

    /// As kept in a blob: the status, then a header on each line.
    pub fn content(&self) -> Vec<u8> {
        head_content(format!("{}\n", self.status), &self.headers)
    }
}
