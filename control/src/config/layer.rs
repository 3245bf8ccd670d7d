//! One `config.yaml`, as it was written.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use openchia_broker::settings::{Credential, Proxy, Route, Source};
use openchia_protocol::{
    endpoint::{Endpoint, Host},
    limits::{self, Count, SomeLimits},
    manifest::known_version,
    serde_as_text,
    text::{Invalid, Name, one_or_many, or_default},
    units::{Span, Usd},
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use url::Url;

use super::Kubernetes;
use crate::{Error, Result, approval::SshKey, yaml};

/// Other programs share the file, so other top-level keys are not ours to judge.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Config")]
pub struct File {
    openchia: Option<Layer>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Layer {
    #[serde(deserialize_with = "known_version")]
    #[schemars(with = "u32")]
    version: (),
    /// No package gets more.
    #[serde(deserialize_with = "limits::checked")]
    pub limits: SomeLimits,
    /// More trees to show, read-only.
    #[serde(deserialize_with = "listed")]
    pub runtimes: Option<Vec<PathBuf>>,
    pub require_approval: Option<bool>,
    pub require_cgroups: Option<bool>,
    /// A package's checks must pass before it is approved.
    pub require_checks: Option<bool>,
    /// Every approval also binds the whole runtime.
    pub pin_runtime: Option<bool>,
    /// Whether `approve --yes` and `run --approve` count.
    pub allow_unreviewed: Option<bool>,
    /// Whether callers of `mcp` and `serve` may have dependencies and images fetched.
    pub allow_agent_fetches: Option<bool>,
    /// The SSH public keys that alone may approve.
    #[serde(deserialize_with = "listed")]
    pub approvers: Option<Vec<SshKey>>,
    pub approvals_required: Option<Count>,
    /// Keep no bodies, logs or arguments.
    pub digests_only: Option<bool>,
    pub min_landlock_abi: Option<u32>,
    /// A worker to run in place of the one that openchia carries.
    pub worker: Option<PathBuf>,
    /// An image with Rust, in which the engine builds its worker.
    pub worker_builder: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub kubernetes: Kubernetes,
    #[serde(deserialize_with = "or_default")]
    pub registries: Registries,
    /// A credential that holds the signing key.
    pub signing_key: Option<Name>,
    #[serde(deserialize_with = "listed")]
    pub trusted_keys: Option<Vec<PathBuf>>,
    #[serde(deserialize_with = "or_default")]
    pub egress: Egress,
    pub models: Option<BTreeMap<Name, Route>>,
    pub max_usd_per_day: Option<Usd>,
    /// How long a run may wait for `openchia next`, in all.
    pub max_pause: Option<Span>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Registries {
    pub images: Option<Vec<String>>,
    #[serde(deserialize_with = "listed")]
    pub pypi: Option<Vec<Registry>>,
    #[serde(deserialize_with = "listed")]
    pub npm: Option<Vec<Registry>>,
    /// Further hosts that those registries keep their files on.
    #[serde(deserialize_with = "listed")]
    pub downloads: Option<Vec<Endpoint>>,
    /// Each goes to those registries that are among its `hosts`.
    #[serde(deserialize_with = "listed")]
    pub credentials: Option<Vec<Name>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Egress {
    #[serde(deserialize_with = "listed")]
    pub allowed_hosts: Option<Vec<Endpoint>>,
    #[serde(deserialize_with = "listed")]
    pub private_hosts: Option<Vec<Host>>,
    #[serde(deserialize_with = "listed")]
    pub ca_files: Option<Vec<PathBuf>>,
    #[serde(deserialize_with = "or_default")]
    pub credentials: BTreeMap<Name, Credential>,
    pub proxy: Option<Proxy>,
    /// How long a server may be silent.
    pub timeout: Option<Span>,
}

/// A key with nothing after it lists nothing, which is not the same as leaving the key out.
fn listed<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<Vec<T>>, D::Error> {
    one_or_many(deserializer).map(Some)
}

/// A URL, or for the packages of one npm scope `@scope=URL`.
#[derive(Clone, Debug, PartialEq)]
pub struct Registry {
    pub scope: Option<String>,
    pub url: Url,
}

impl FromStr for Registry {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let scoped = text.split_once('=').filter(|_| text.starts_with('@'));
        let url = Url::parse(&format!("{}/", scoped.map_or(text, |(_, url)| url).trim_end_matches('/'))).ok();
        match url.filter(|url| ["http", "https"].contains(&url.scheme())) {
            Some(url) if !url.username().is_empty() || url.password().is_some() => {
                let fix = "it must not hold a password; name one under registries.credentials";
                Err(Invalid::new(url.host_str().unwrap_or_default(), "a registry's URL", fix))
            }
            Some(url) => Ok(Self { scope: scoped.map(|(scope, _)| scope.into()), url }),
            None => Err(Invalid::new(text, "a registry's URL", "start it with https:// or http://")),
        }
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scope.iter().try_for_each(|scope| write!(f, "{scope}=")).and(self.url.fmt(f))
    }
}

serde_as_text!(Registry);

pub struct Text {
    pub text: String,
    pub path: PathBuf,
}

impl Text {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { text: yaml::read_text(path)?, path: path.into() })
    }

    pub fn layer(&self) -> Result<Layer> {
        let file = yaml::parse::<Option<File>>(&self.text, &self.path)?;
        let mut layer = file.and_then(|file| file.openchia).unwrap_or_default();
        let secrets = layer.egress.credentials.values_mut().filter_map(|credential| match &mut credential.source {
            Source::File(file) => Some(file),
            _ => None,
        });
        let lists = [&mut layer.egress.ca_files, &mut layer.runtimes, &mut layer.trusted_keys];
        for file in secrets.chain(lists.into_iter().flatten().flatten()).chain(&mut layer.worker) {
            *file = self.resolve(file);
        }
        Ok(layer)
    }

    /// `~` is the user's home folder, and a relative path starts beside the config.
    fn resolve(&self, path: &Path) -> PathBuf {
        crate::home::expand_tilde(path).unwrap_or_else(|| self.path.with_file_name("").join(path))
    }
}

/// An error at the first line, in any of the files, that has `key` and does not come before `section`.
pub fn blame<'a>(files: impl Iterator<Item = &'a Text> + Clone, section: &str, key: &str, problem: &str) -> Error {
    let line_in = |file: &Text| {
        let start = file.text.lines().position(|line| line.trim_start().starts_with(section)).unwrap_or(0);
        file.text.lines().enumerate().skip(start).find(|(_, line)| line.contains(key)).map(|(index, _)| index + 1)
    };
    let file = files.clone().find(|file| line_in(file).is_some()).or(files.clone().next()).expect("a file said it");
    yaml::problem(&file.path, &file.text, line_in(file), problem)
}
