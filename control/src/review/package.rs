//! All that a person is told about a package before deciding on it.

use std::collections::BTreeMap;

use openchia_protocol::{
    Digest,
    dependencies::{Component, Layer},
    episode::{Episode, depth},
    evidence::Approval,
    limits::Limits,
    manifest::{Check, Slot, Workdir},
    receipt::{CheckResult, Finding},
    rule::Rule,
    text::{Name, Variable},
};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    Result,
    approval::{Standing, waiting::Refusal},
    config::Config,
    home::Home,
    launch::choice::Site,
    package::{ImageLock, Package, approval_reasons, excesses, receipt, unreadiness},
    runtime::{HostRuntime, pin},
};

#[derive(Serialize, JsonSchema)]
pub struct PackageView {
    pub package: Digest,
    pub name: Name,
    pub files: usize,
    pub command: Vec<String>,
    pub workdir: Workdir,
    pub accepts_args: bool,
    pub image: Option<ImageLock>,
    pub pin_runtime: bool,
    pub env: BTreeMap<Variable, String>,
    pub limits: Limits,
    pub egress_allowlist: Vec<Rule>,
    pub models: BTreeMap<Name, Slot>,
    pub episodes: Vec<EpisodeView>,
    pub dependencies: Vec<Component>,
    pub layers: Vec<Layer>,
    pub findings: Vec<Finding>,
    pub checks: Vec<Check>,
    pub check_results: Vec<CheckResult>,
    /// Why a person has to approve it. Empty if nobody does.
    pub needs_approval: Vec<String>,
    /// Present once it has all the approvals that it needs.
    pub approval: Option<Approval>,
    pub approvals: Vec<Approval>,
    /// Why its approvals are not enough, and who refused it.
    pub objections: Vec<String>,
    /// What this machine's config cannot give it.
    pub problems: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct EpisodeView {
    pub identity: Digest,
    pub depth: usize,
    pub settled_limits: Limits,
    #[serde(flatten)]
    pub episode: Episode,
}

impl PackageView {
    pub async fn of(home: &Home, config: &Config, site: &Site, package: &Package) -> Result<Self> {
        let (manifest, standing) = (package.manifest.clone(), Standing::of(home, config, package.id)?);
        let receipt = receipt::current(home, config, site, package, receipt::Additions::default()).await?;
        let refusal = Refusal::in_force(home, package.id)?.map(|refusal| refusal.describe());
        Ok(Self {
            package: package.id,
            files: package.file_count(),
            image: package.image.clone(),
            pin_runtime: pin::is_wanted(config, package),
            limits: manifest.limits.settle(&config.host.limits),
            needs_approval: approval_reasons(&manifest, config),
            problems: problems(home, config, site, package, &receipt.layers),
            episodes: manifest
                .parts()
                .filter_map(|part| {
                    let (episode, limits) = (part.episode?.clone(), part.limits.settle(&config.host.limits));
                    Some(EpisodeView {
                        identity: episode.identity(),
                        depth: depth(&manifest.episodes, &episode),
                        settled_limits: limits,
                        episode,
                    })
                })
                .collect(),
            objections: standing.shortfall().into_iter().chain(refusal).collect(),
            approval: standing.valid.first().filter(|_| standing.is_met()).cloned(),
            approvals: standing.valid,
            dependencies: receipt.components,
            layers: receipt.layers,
            findings: receipt.scan.findings,
            check_results: receipt.checks,
            name: manifest.name,
            command: manifest.command,
            workdir: manifest.workdir,
            accepts_args: manifest.accepts_args,
            env: manifest.env,
            egress_allowlist: manifest.egress_allowlist,
            models: manifest.models,
            checks: manifest.checks,
        })
    }
}

fn problems(home: &Home, config: &Config, site: &Site, package: &Package, layers: &[Layer]) -> Vec<String> {
    let manifest = &package.manifest;
    let mut found: Vec<_> = unreadiness(manifest, config, None).iter().map(ToString::to_string).collect();
    let above = excesses(manifest, &config.host.limits).into_iter();
    found
        .extend(above.map(|excess| {
            format!("`{}: {}` is above the operator's {}", excess.ceiling, excess.asked, excess.allowed)
        }));
    // A layer that is yet to be made may bring the command.
    let awaits_layer = crate::dependencies::lock_digests(home, package).is_ok_and(|locks| locks.len() > layers.len());
    match site.takes_container(home, config, package.image.is_some()) {
        Ok(false) if !awaits_layer => {
            let resolve = |words: &Vec<String>| HostRuntime::resolve(home, config, package, layers, words[0].as_ref());
            found.extend(manifest.commands().filter_map(|words| resolve(words).err()).map(|error| error.in_full()));
        }
        other => found.extend(other.err().map(|error| error.in_full())),
    }
    found
}
