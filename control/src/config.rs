//! The operator's `config.yaml`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use openchia_broker::settings::{Egress, Route, Settings, Source};
use openchia_protocol::{
    Digest,
    evidence::Configuration,
    limits::{self, SomeLimits},
    manifest::{Authority, known_version},
    policy,
    text::{Name, one_or_many, or_default},
    units::Usd,
};
use serde::Deserialize;

use crate::{Result, home::Home, package::Stamp, yaml};

pub const FLOOR: &str = include_str!("../../policies/floor.policy");

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub host: HostSettings,
    pub broker: Arc<Settings>,
    pub digest: Option<Digest>,
    /// The file as it was just before it was read.
    pub(crate) stamp: Option<Stamp>,
}

/// Other programs share the file, so other top-level keys are not ours to judge.
#[derive(Deserialize)]
struct File {
    openchia: Option<HostSettings>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct HostSettings {
    #[serde(deserialize_with = "known_version")]
    version: (),
    #[serde(deserialize_with = "limits::checked")]
    pub limits: SomeLimits,
    #[serde(deserialize_with = "one_or_many")]
    pub runtimes: Vec<PathBuf>,
    pub require_approval: bool,
    pub require_cgroups: bool,
    /// Keep no bodies, logs or arguments.
    pub digests_only: bool,
    min_landlock_abi: u32,
    /// A worker to run in place of the one that openchia carries.
    pub worker: Option<PathBuf>,
    /// An image with Rust, in which the engine builds its worker.
    pub worker_builder: Option<String>,
    #[serde(deserialize_with = "or_default")]
    registries: Registries,
    /// A credential that holds the signing key.
    pub signing_key: Option<Name>,
    #[serde(deserialize_with = "one_or_many")]
    pub trusted_keys: Vec<PathBuf>,
    egress: Option<Egress>,
    #[serde(deserialize_with = "or_default")]
    models: BTreeMap<Name, Route>,
    max_usd_per_day: Option<Usd>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Registries {
    images: Option<Vec<String>>,
}

impl HostSettings {
    pub fn landlock_floor(&self) -> u32 {
        policy::words(FLOOR, "landlock_abi").filter_map(|word| word.parse().ok()).fold(self.min_landlock_abi, u32::max)
    }

    pub fn allows_registry(&self, registry: &str) -> bool {
        match &self.registries.images {
            Some(listed) => listed.iter().any(|listed| listed.eq_ignore_ascii_case(registry)),
            None => policy::words(FLOOR, "registry").any(|listed| listed == registry),
        }
    }
}

impl Config {
    pub fn load(home: &Home) -> Result<Self> {
        let path = &home.config_file;
        let Some(stamp) = Stamp::of_path(path)? else { return Ok(Self::default()) };
        Ok(Self { stamp: Some(stamp), ..Self::parse(&yaml::read_text(path)?, path)? })
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut host = yaml::parse::<Option<File>>(text, path)?.and_then(|file| file.openchia).unwrap_or_default();
        let mut broker = Settings {
            egress: host.egress.take().unwrap_or_default(),
            models: std::mem::take(&mut host.models),
            max_usd_per_day: host.max_usd_per_day,
        };
        let secrets = broker.egress.credentials.values_mut().filter_map(|credential| match &mut credential.source {
            Source::File(file) => Some(file),
            _ => None,
        });
        for file in secrets
            .chain(&mut broker.egress.ca_files)
            .chain(&mut host.runtimes)
            .chain(&mut host.worker)
            .chain(&mut host.trusted_keys)
        {
            *file = resolve(file, path);
        }
        broker.check().map_err(|contradiction| {
            let key = contradiction.route.as_ref().map_or("proxy:".into(), |route| format!("{route}:"));
            let section =
                text.lines().position(|line| contradiction.route.is_some() && line.trim_start().starts_with("models:"));
            let line = text.lines().enumerate().skip(section.unwrap_or(0)).find(|(_, line)| line.contains(&key));
            yaml::problem(path, text, line.map(|(index, _)| index + 1), &contradiction.to_string())
        })?;
        Ok(Self { host, broker: broker.into(), digest: Some(Digest::of(text)), stamp: None })
    }

    /// What the evidence says of it.
    pub fn record(&self, authority: &Authority) -> Configuration {
        let named = |host: &&_| authority.rules.iter().any(|rule| rule.endpoint() == **host);
        Configuration {
            digest: self.digest,
            allowed_hosts: self.broker.egress.allowed_hosts.iter().filter(named).cloned().collect(),
        }
    }
}

/// `~` is the user's home folder, and a relative path starts beside the config.
fn resolve(path: &Path, config_file: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => config_file.with_file_name("").join(path),
    }
}
