//! The operator's word: the built-in floor, the system's config and the user's, each narrowing the one above.

mod kubernetes;
mod layer;
mod narrow;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use kubernetes::Kubernetes;
pub use layer::{File, Registry};
use layer::{Layer, Text};
pub use narrow::{Origin, Setting};
use openchia_broker::settings::Settings;
use openchia_protocol::{
    Digest, endpoint::Endpoint, evidence::Configuration, limits::SomeLimits, manifest::Authority, policy, text::Name,
    units::Span,
};

use crate::{Error, OnFile, Result, approval::SshKey, home::Home, package::Stamp};

pub const FLOOR: &str = include_str!("../../../policies/floor.policy");
pub const SOURCES: &str = include_str!("../../../policies/sources.policy");
const DEFAULT_PAUSE: Span = Span::seconds(24 * 3600);
/// No flag or variable moves it.
pub const SYSTEM_FILE: &str = "/etc/openchia/config.yaml";

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub host: HostSettings,
    pub broker: Arc<Settings>,
    pub digest: Option<Digest>,
    pub system_digest: Option<Digest>,
    /// The files as they were just before they were read.
    stamps: [Option<Stamp>; 2],
}

#[derive(Clone, Debug, Default)]
pub struct HostSettings {
    pub limits: SomeLimits,
    pub runtimes: Vec<PathBuf>,
    pub require_approval: bool,
    pub require_cgroups: bool,
    pub require_checks: bool,
    pub pin_runtime: bool,
    pub forbids_unreviewed: bool,
    pub allows_agent_fetches: bool,
    /// Set while serving a caller that is not a person, unless the operator allows it.
    pub forbids_fetching: bool,
    /// Where this is set, only these keys approve, even if it is empty.
    pub approvers: Option<Vec<SshKey>>,
    pub approvals_required: usize,
    pub digests_only: bool,
    pub min_landlock_abi: u32,
    pub worker: Option<PathBuf>,
    pub worker_builder: Option<String>,
    pub kubernetes: Kubernetes,
    pub registries: Registries,
    pub signing_key: Option<Name>,
    pub trusted_keys: Vec<PathBuf>,
    pub max_pause: Option<Span>,
    /// The system sets the daily cap, so another home must not start another count.
    pub day_is_shared: bool,
}

/// `None` stands for the default.
#[derive(Clone, Debug, Default)]
pub struct Registries {
    pub images: Option<Vec<String>>,
    pub pypi: Option<Vec<Registry>>,
    pub npm: Option<Vec<Registry>>,
    pub downloads: Vec<Endpoint>,
    pub credentials: Vec<Name>,
}

impl HostSettings {
    pub fn landlock_floor(&self) -> u32 {
        policy::words(FLOOR, "landlock_abi").filter_map(|word| word.parse().ok()).fold(self.min_landlock_abi, u32::max)
    }

    pub fn may_fetch(&self, what: impl std::fmt::Display) -> Result<()> {
        if !self.forbids_fetching {
            return Ok(());
        }
        Err(Error::input(format_args!("the operator does not let this server's callers fetch {what}"))
            .next("have a person run `openchia build`, or set openchia.allow_agent_fetches in config.yaml"))
    }

    pub fn pause_ceiling(&self) -> Span {
        self.max_pause.unwrap_or(DEFAULT_PAUSE)
    }

    pub fn allows_registry(&self, registry: &str) -> bool {
        match &self.registries.images {
            Some(listed) => listed.iter().any(|listed| listed.eq_ignore_ascii_case(registry)),
            None => policy::words(SOURCES, "registry").any(|listed| listed == registry),
        }
    }
}

impl Config {
    pub fn load(home: &Home) -> Result<Self> {
        Self::read(home, None)
    }

    /// Each effective value, and where it came from.
    pub fn explain(home: &Home) -> Result<Vec<Setting>> {
        let mut settings = Vec::new();
        Self::read(home, Some(&mut settings)).map(|_| settings)
    }

    fn stamps(home: &Home) -> Result<[Option<Stamp>; 2]> {
        Ok([Stamp::of_path(SYSTEM_FILE.as_ref())?, Stamp::of_path(&home.config_file)?])
    }

    pub fn is_current(&self, home: &Home) -> Result<bool> {
        Ok(Self::stamps(home)? == self.stamps)
    }

    fn read(home: &Home, trace: Option<&mut Vec<Setting>>) -> Result<Self> {
        let stamps = Self::stamps(home)?;
        let system = stamps[0].map(|_| check_owner(SYSTEM_FILE.as_ref()).and(Text::read(SYSTEM_FILE.as_ref())));
        let user = stamps[1].map(|_| Text::read(&home.config_file));
        Ok(Self { stamps, ..Self::of(system.transpose()?, user.transpose()?, trace)? })
    }

    /// A user's config alone.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        Self::of(None, Some(Text { text: text.into(), path: path.into() }), None)
    }

    fn of(system: Option<Text>, user: Option<Text>, trace: Option<&mut Vec<Setting>>) -> Result<Self> {
        let layer = |text: &Option<Text>| text.as_ref().map(Text::layer).transpose();
        let (host, broker) = narrow::effective(layer(&system)?, layer(&user)?.unwrap_or_else(Layer::default), trace);
        let texts = || user.iter().chain(&system);
        broker.check().map_err(|contradiction| match &contradiction.route {
            Some(route) => layer::blame(texts(), "models:", &format!("{route}:"), &contradiction.to_string()),
            None => layer::blame(texts(), "", "proxy:", &contradiction.to_string()),
        })?;
        if let Some(name) =
            host.registries.credentials.iter().find(|name| !broker.egress.credentials.contains_key(*name))
        {
            let problem =
                format!("the registries name the credential `{name}`: add it under openchia.egress.credentials");
            return Err(layer::blame(texts(), "registries:", "credentials:", &problem));
        }
        if host.approvals_required > 1 && host.approvers.is_none() {
            let problem = "several approvals need several people: list their keys under openchia.approvers";
            return Err(layer::blame(texts(), "", "approvals_required", problem));
        }
        let digest = |text: Option<Text>| text.map(|file| Digest::of(file.text));
        Ok(Self { host, broker: broker.into(), digest: digest(user), system_digest: digest(system), stamps: [None; 2] })
    }

    /// What the evidence says of it.
    pub fn record(&self, authority: &Authority) -> Configuration {
        let named = |host: &&_| authority.rules.iter().any(|rule| rule.endpoint() == **host);
        Configuration {
            digest: self.digest,
            system: self.system_digest,
            allowed_hosts: self.broker.egress.allowed_hosts.iter().filter(named).cloned().collect(),
        }
    }
}

/// A file that anyone but root could change or replace binds nobody.
fn check_owner(file: &Path) -> Result<()> {
    let real = fs::canonicalize(file).on("read", file)?;
    for path in file.ancestors().chain(real.ancestors()) {
        let found = fs::metadata(path).on("read", path)?;
        if found.uid() != 0 || found.mode() & 0o022 != 0 {
            let path = path.display();
            return Err(Error::input(format_args!(
                "the system's config binds nobody while others than root can change {path}"
            ))
            .next(format_args!("run `sudo chown root {path} && sudo chmod go-w {path}`")));
        }
    }
    Ok(())
}
