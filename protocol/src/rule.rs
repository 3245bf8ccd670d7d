//! A package's egress rules, and which of them a request fits.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    endpoint::{Endpoint, Host, Path},
    keywords,
    text::{Name, Variable, one_or_many, parse_scalar},
    units::Size,
};

keywords!(Method, "a method that only reads" { Get = "GET", Head = "HEAD", Post = "POST" });

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: Name,
    pub host: Host,
    #[serde(default = "https_port")]
    pub port: NonZeroU16,
    #[serde(deserialize_with = "one_or_many")]
    pub path_prefix: Vec<Path>,
    #[serde(deserialize_with = "one_or_many")]
    pub methods: Vec<Method>,
    pub read_only: Option<bool>,
    #[serde(default)]
    pub allow_encoded_slash: bool,
    #[serde(default = "default_requests", deserialize_with = "parse_scalar")]
    pub max_requests: u64,
    #[serde(default = "default_request_bytes")]
    pub max_request_bytes: Size,
    #[serde(default = "default_response_bytes")]
    pub max_response_bytes: Size,
    pub credential: Option<Name>,
    pub placeholder_env: Option<Variable>,
}

fn https_port() -> NonZeroU16 {
    const { NonZeroU16::new(443).unwrap() }
}

fn default_requests() -> u64 {
    1000
}

fn default_request_bytes() -> Size {
    Size(16 << 20)
}

fn default_response_bytes() -> Size {
    Size(64 << 20)
}

#[derive(Debug, thiserror::Error)]
pub enum BadRule {
    #[error("rule `{0}` allows POST: add `read_only: true` if these requests change nothing, or drop POST")]
    UndeclaredPost(Name),
    #[error("rule `{0}` says `read_only: false`, but only reading is supported: remove that line")]
    Writes(Name),
    #[error("rule `{0}` can match nothing: give it at least one method and one path_prefix")]
    Empty(Name),
    #[error("rule `{0}` uses port {1}, which the sandbox keeps for DNS or plain HTTP: rules are https only")]
    ReservedPort(Name, u16),
}

impl Rule {
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { host: self.host.clone(), port: self.port.get() }
    }

    pub fn check(&self) -> Result<(), BadRule> {
        let name = self.name.clone();
        match self.read_only {
            Some(false) => Err(BadRule::Writes(name)),
            None if self.methods.contains(&Method::Post) => Err(BadRule::UndeclaredPost(name)),
            _ if self.methods.is_empty() || self.path_prefix.is_empty() => Err(BadRule::Empty(name)),
            _ if [53, 80].contains(&self.port.get()) => Err(BadRule::ReservedPort(name, self.port.get())),
            _ => Ok(()),
        }
    }

    /// Whether the request fits, or the first thing that stands in its way.
    pub fn fit(&self, method: &str, endpoint: &Endpoint, path: &Path) -> Result<(), Mismatch> {
        if self.host != endpoint.host || self.port.get() != endpoint.port {
            Err(Mismatch::Host)
        } else if !self.path_prefix.iter().any(|prefix| path.starts_with(prefix)) {
            Err(Mismatch::Path)
        } else if !self.methods.iter().any(|allowed| allowed.as_str() == method) {
            Err(Mismatch::Method)
        } else if path.has_encoded_slash() && !self.allow_encoded_slash {
            Err(Mismatch::EncodedSlash)
        } else {
            Ok(())
        }
    }
}

/// Ordered from the farthest miss to the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    Host,
    Path,
    Method,
    EncodedSlash,
}
