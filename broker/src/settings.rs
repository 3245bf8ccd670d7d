//! The operator's word on egress, credentials and model routes.

use std::{collections::BTreeMap, num::NonZeroU64, path::PathBuf};

use http::HeaderName;
use openchia_protocol::{
    endpoint::{Endpoint, Host},
    keywords,
    text::{Name, Variable, one_or_many},
    units::{Span, Usd},
};
use schemars::JsonSchema;
use secrecy::SecretString;
use serde::{Deserialize, Deserializer, de::Error};
use url::Url;

use crate::{
    address,
    model::{Api, Price},
};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub egress: Egress,
    pub models: BTreeMap<Name, Route>,
    pub max_usd_per_day: Option<Usd>,
}

#[derive(Clone, Debug)]
pub struct Egress {
    pub allowed_hosts: Vec<Endpoint>,
    pub private_hosts: Vec<Host>,
    /// Registries that the operator named with `http://`. No package's rule ever reaches one.
    pub plain_http: Vec<Endpoint>,
    pub ca_files: Vec<PathBuf>,
    pub credentials: BTreeMap<Name, Credential>,
    pub proxy: Option<Proxy>,
    /// How long a server may be silent.
    pub timeout: Span,
}

impl Default for Egress {
    fn default() -> Self {
        Self {
            allowed_hosts: Vec::new(),
            private_hosts: Vec::new(),
            plain_http: Vec::new(),
            ca_files: Vec::new(),
            credentials: BTreeMap::new(),
            proxy: None,
            timeout: Span::seconds(120),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    #[serde(deserialize_with = "web_url")]
    #[schemars(with = "String")]
    pub url: Url,
    pub credential: Option<Name>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub bypass: Vec<Host>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "CredentialKeys")]
#[schemars(with = "CredentialKeys")]
pub struct Credential {
    pub source: Source,
    pub hosts: Vec<Endpoint>,
    pub header: Option<HeaderName>,
    pub scheme: Option<String>,
    /// Makes it a Basic credential, whose password is the secret.
    pub username: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// Read from the settings of the user's own pip or npm.
    Known(SecretString),
    File(PathBuf),
    Variable(Variable),
    Command {
        words: Vec<String>,
        refresh: Span,
    },
}

keywords!(SourceKind, "a kind of credential" { File = "bearer_token_file", Variable = "env", Command = "command" });

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CredentialKeys {
    kind: SourceKind,
    path: Option<PathBuf>,
    variable: Option<Variable>,
    command: Option<Vec<String>>,
    refresh: Option<Span>,
    #[serde(deserialize_with = "one_or_many")]
    hosts: Vec<Endpoint>,
    header: Option<String>,
    scheme: Option<String>,
    username: Option<String>,
}

impl TryFrom<CredentialKeys> for Credential {
    type Error = &'static str;

    fn try_from(keys: CredentialKeys) -> Result<Self, Self::Error> {
        let source = match (keys.kind, keys.path, keys.variable, keys.command, keys.refresh) {
            (SourceKind::File, Some(path), None, None, None) => Source::File(path),
            (SourceKind::Variable, None, Some(variable), None, None) => Source::Variable(variable),
            (SourceKind::Command, None, None, Some(words), refresh) if !words.is_empty() => {
                Source::Command { words, refresh: refresh.unwrap_or(Span::seconds(300)) }
            }
            (SourceKind::File, ..) => return Err("a bearer_token_file credential takes `path`, and no other source"),
            (SourceKind::Variable, ..) => return Err("an env credential takes `variable`, and no other source"),
            (SourceKind::Command, ..) => return Err("a command credential takes `command`, such as [gh, auth, token]"),
        };
        let header =
            keys.header.map(HeaderName::try_from).transpose().map_err(|_| "`header` is not a header's name")?;
        Ok(Self { source, hosts: keys.hosts, header, scheme: keys.scheme, username: keys.username })
    }
}

keywords!(CapField, "a field that caps output" { MaxTokens = "max_tokens", MaxCompletionTokens = "max_completion_tokens" });

/// Where the slot of the same name is served.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    #[serde(deserialize_with = "one_or_many")]
    pub api_mode: Vec<Api>,
    #[serde(deserialize_with = "web_url")]
    #[schemars(with = "String")]
    pub base_url: Url,
    pub model: String,
    pub credential: Option<Name>,
    pub price: Option<Price>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub fallbacks: Vec<Name>,
    /// Fields, types and betas to let through beside those of the policy.
    #[serde(default, deserialize_with = "one_or_many")]
    pub admit: Vec<String>,
    pub max_output_tokens: Option<NonZeroU64>,
    pub output_cap_field: Option<CapField>,
    #[serde(default = "model_timeout")]
    pub timeout: Span,
}

fn model_timeout() -> Span {
    Span::seconds(600)
}

fn web_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Url, D::Error> {
    let url = Url::parse(&String::deserialize(deserializer)?).ok();
    let url = url.filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or_else(|| D::Error::custom("write a whole URL that starts with https:// or http://"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(D::Error::custom("a URL must not hold a password: name a `credential` instead"));
    }
    Ok(url)
}

pub fn endpoint_of(url: &Url) -> Endpoint {
    Endpoint::of(url).expect("a web URL has a host and a port")
}

impl Route {
    pub fn endpoint(&self) -> Endpoint {
        endpoint_of(&self.base_url)
    }
}

/// Settings that contradict each other.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct Contradiction {
    /// The route at fault, or else it is the proxy.
    pub route: Option<Name>,
    problem: String,
}

impl Settings {
    pub fn check(&self) -> Result<(), Contradiction> {
        for (name, route) in &self.models {
            let contradiction =
                |problem| Contradiction { route: Some(name.clone()), problem: format!("route `{name}` {problem}") };
            self.check_route(name, route).map_err(contradiction)?;
        }
        let Some(proxy) = &self.egress.proxy else { return Ok(()) };
        self.check_credential(proxy.credential.as_ref(), &proxy.url)
            .map_err(|problem| Contradiction { route: None, problem: format!("the proxy {problem}") })
    }

    fn check_route(&self, name: &Name, route: &Route) -> Result<(), String> {
        let host = route.endpoint().host;
        if route.api_mode.is_empty() {
            return Err("has an empty `api_mode`: name at least one API".into());
        }
        if route.base_url.scheme() == "http"
            && !address::is_plainly_local(&host)
            && !self.egress.private_hosts.contains(&host)
        {
            return Err(format!("uses plain http to {host}: use https, or add it to openchia.egress.private_hosts"));
        }
        if let Some(unknown) = route.fallbacks.iter().find(|other| *other == name || !self.models.contains_key(*other))
        {
            return Err(format!("falls back to `{unknown}`, which is not another route under openchia.models"));
        }
        self.check_credential(route.credential.as_ref(), &route.base_url)
    }

    fn check_credential(&self, name: Option<&Name>, url: &Url) -> Result<(), String> {
        let (Some(name), endpoint) = (name, endpoint_of(url)) else { return Ok(()) };
        match self.egress.credentials.get(name) {
            None => Err(format!("names the credential `{name}`: add it under openchia.egress.credentials")),
            Some(credential) if credential.hosts.contains(&endpoint) => Ok(()),
            Some(_) => Err(format!(
                "sends the credential `{name}` to {endpoint}: add \"{endpoint}\" to that credential's `hosts`"
            )),
        }
    }

    /// A slot's own route, then its fallbacks in order.
    pub fn routes_for<'a>(&'a self, slot: &'a Name) -> impl Iterator<Item = (&'a Name, &'a Route)> {
        let fallbacks = self.models.get(slot).into_iter().flat_map(|route| &route.fallbacks);
        [slot].into_iter().chain(fallbacks).filter_map(|name| self.models.get_key_value(name))
    }
}
