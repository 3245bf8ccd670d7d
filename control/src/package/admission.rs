//! Decides whether a package may run here. None of its code is loaded.

use openchia_broker::{Unready, check_authority};
use openchia_protocol::{
    evidence::Approval,
    limits::{Excess, Limits, SomeLimits},
    manifest::{Authority, Check, Manifest, Part},
    units::Usd,
};

use super::Package;
use crate::{
    Error, Fault, Result,
    approval::{Standing, waiting},
    config::Config,
    home::Home,
};

const FOR_EVERYTHING: &str = "the operator requires approval for everything";

/// Proof that a package passed admission.
#[non_exhaustive]
pub struct Admitted {
    pub package: Package,
    pub approvals: Vec<Approval>,
    /// Whether its runtime must be the one that the approvals name.
    pub is_pinned: bool,
    has_authority: bool,
    /// The operator's.
    ceilings: SomeLimits,
}

impl Admitted {
    fn new(package: Package, config: &Config, approvals: Vec<Approval>, has_authority: bool) -> Self {
        Self { package, approvals, is_pinned: false, has_authority, ceilings: config.host.limits }
    }

    /// For a program of openchia's own, whose rules the operator's config gave it.
    pub(crate) fn of_our_own(package: Package, config: &Config) -> Self {
        Self::new(package, config, Vec::new(), true)
    }

    pub fn limits(&self, part: &Part<'_>) -> Limits {
        part.limits.settle(&self.ceilings)
    }

    /// What is granted of what the manifest asks for.
    pub fn authority(&self, asked: Authority) -> Authority {
        if self.has_authority { asked } else { Authority::default() }
    }
}

/// Why a person has to approve the package. Empty if nobody does.
pub fn approval_reasons(manifest: &Manifest, config: &Config) -> Vec<String> {
    reasons(manifest, config, &manifest.authority())
}

fn reasons(manifest: &Manifest, config: &Config, authority: &Authority) -> Vec<String> {
    let asks = [
        (!authority.rules.is_empty(), "it makes requests"),
        (!authority.models.is_empty(), "it calls models"),
        (manifest.image.is_some(), "it brings an image"),
        // Each has limits of its own, so together they pass the defaults.
        (manifest.episodes.len() > 1, "it starts further sandboxes"),
        (manifest.pin_runtime || config.host.pin_runtime, "its runtime is pinned"),
        (config.host.require_approval, FOR_EVERYTHING),
    ];
    let raised = excesses(manifest, &SomeLimits::defaults()).into_iter();
    let raised =
        raised.map(|Excess { ceiling, asked, allowed }| format!("it raises `{ceiling}` from {allowed} to {asked}"));
    asks.into_iter().filter(|(applies, _)| *applies).map(|(_, reason)| reason.into()).chain(raised).collect()
}

/// Each limit that some part asks more of, once.
pub fn excesses(manifest: &Manifest, most: &SomeLimits) -> Vec<Excess> {
    let mut found: Vec<_> = manifest.parts().flat_map(|part| part.limits.above(most)).collect();
    found.sort_by_key(|excess| (excess.ceiling, excess.asked.clone()));
    found.dedup_by_key(|excess| (excess.ceiling, excess.asked.clone()));
    found
}

/// All that stands between the manifest and the operator's settings.
pub fn unreadiness(manifest: &Manifest, config: &Config, budget: Option<Usd>) -> Vec<Unready> {
    manifest.parts().flat_map(|part| check_authority(&config.broker, &part.authority, budget)).collect()
}

pub fn admit(home: &Home, config: &Config, package: Package, has_args: bool, budget: Option<Usd>) -> Result<Admitted> {
    let (manifest, authority) = (&package.manifest, package.manifest.authority());
    check_limits(home, config, manifest)?;
    if has_args && !manifest.accepts_args && !authority.is_empty() {
        return Err(Error::input(
            "arguments could steer this package's requests and model calls, and it does not say that it takes any",
        )
        .next("add `accepts_args: true` to openchia.yaml, and approve that"));
    }
    let approvals =
        require_approval(home, Standing::of(home, config, package.id)?, &package, approval_reasons(manifest, config))?;
    // A host outside the operator's ceiling is denied request by request, on the record.
    if let Some(unready) =
        unreadiness(manifest, config, budget).into_iter().find(|found| !matches!(found, Unready::Host(_)))
    {
        return Err(Error::input(unready).next(format_args!("the config is {}", home.config_file.display())));
    }
    Ok(Admitted {
        is_pinned: crate::runtime::pin::is_wanted(config, &package),
        ..Admitted::new(package, config, approvals, true)
    })
}

/// A replay has no authority, so rules and slots need no approval. `vouched` are those in trusted evidence.
pub fn admit_for_replay(home: &Home, config: &Config, package: Package, vouched: Vec<Approval>) -> Result<Admitted> {
    check_limits(home, config, &package.manifest)?;
    let mut standing = Standing::of(home, config, package.id)?;
    if !standing.is_met() && !config.host.require_approval && !vouched.is_empty() {
        standing = Standing { valid: vouched, ..Standing::default() };
    }
    let approvals =
        require_approval(home, standing, &package, reasons(&package.manifest, config, &Authority::default()))?;
    Ok(Admitted::new(package, config, approvals, false))
}

/// A check comes before approval, so it gets no authority, and until then no limit above the defaults.
pub(super) fn admit_for_check(home: &Home, config: &Config, mut package: Package, check: &Check) -> Result<Admitted> {
    let standing = Standing::of(home, config, package.id)?;
    if !standing.is_met() {
        package.manifest.limits = SomeLimits::from(package.manifest.limits.settle(&SomeLimits::defaults()));
    }
    // An operator who requires checks has said that they may run first.
    let is_needed = config.host.require_approval && !config.host.require_checks;
    let approvals =
        require_approval(home, standing, &package, is_needed.then(|| FOR_EVERYTHING.into()).into_iter().collect())?;
    // The rules only make the sandbox look as it would.
    (package.manifest.egress_allowlist, package.manifest.episodes) = (package.manifest.authority().rules, Vec::new());
    package.manifest.command.clone_from(&check.command);
    Ok(Admitted::new(package, config, approvals, false))
}

fn check_limits(home: &Home, config: &Config, manifest: &Manifest) -> Result<()> {
    let Some(Excess { ceiling, asked, allowed }) = excesses(manifest, &config.host.limits).pop() else {
        return Ok(());
    };
    Err(Error::input(format_args!("the package asks for `{ceiling}: {asked}`, and the operator allows {allowed}"))
        .next(format_args!("ask for less, or raise openchia.limits.{ceiling} in {}", home.config_file.display())))
}

/// A package that asks for nothing still needs approval once someone has declined it.
fn needs_a_person(reasons: &[String], refusal: Option<&waiting::Refusal>) -> bool {
    !reasons.is_empty() || refusal.is_some_and(|refusal| refusal.is_decline)
}

impl Package {
    pub fn needs_approval(&self, home: &Home, config: &Config) -> Result<bool> {
        let refusal = waiting::Refusal::in_force(home, self.id)?;
        Ok(needs_a_person(&approval_reasons(&self.manifest, config), refusal.as_ref()))
    }

    /// Puts it before the approvers, if it needs an approval that it lacks.
    pub fn ask_if_needed(&self, home: &Home, config: &Config) -> Result<()> {
        if self.needs_approval(home, config)? && !Standing::of(home, config, self.id)?.is_met() {
            waiting::ask(home, self, None)?;
        }
        Ok(())
    }
}

fn require_approval(home: &Home, standing: Standing, package: &Package, reasons: Vec<String>) -> Result<Vec<Approval>> {
    if standing.is_met() {
        return Ok(standing.valid);
    }
    let refusal = waiting::Refusal::in_force(home, package.id)?;
    if !needs_a_person(&reasons, refusal.as_ref()) {
        return Ok(Vec::new());
    }
    waiting::ask(home, package, None)?;
    let refusal = refusal.map(|refusal| refusal.describe());
    let reasons = Some(reasons.join(", ")).filter(|reasons| !reasons.is_empty());
    let why: Vec<_> = reasons.into_iter().chain(standing.shortfall()).chain(refusal).collect();
    let why = why.join("; ");
    let (name, id) = (&package.manifest.name, package.id.short());
    Err(Error::new(Fault::Approval, format_args!("{name} ({id}) needs approval: {why}"))
        .next(format_args!("review it with `openchia approve {id}`")))
}
