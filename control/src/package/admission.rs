//! Decides whether a package may run here. None of its code is loaded.

use openchia_broker::{Unready, check_authority};
use openchia_protocol::{
    evidence::Approval,
    limits::{Excess, Limits, SomeLimits},
    manifest::{Authority, Manifest},
    units::Usd,
};

use super::{Package, approval};
use crate::{Error, Fault, Result, config::Config, home::Home};

/// Proof that a package passed admission.
#[non_exhaustive]
pub struct Admitted {
    pub package: Package,
    pub approval: Option<Approval>,
    pub limits: Limits,
    pub authority: Authority,
}

/// Why a person has to approve the package. Empty if nobody does.
pub fn approval_reasons(manifest: &Manifest, config: &Config) -> Vec<String> {
    let asks = [
        (!manifest.egress_allowlist.is_empty(), "it makes requests"),
        (!manifest.models.is_empty(), "it calls models"),
        (manifest.image.is_some(), "it brings an image"),
        (config.host.require_approval, "the operator requires approval for everything"),
    ];
    let raised = manifest.limits.above(&SomeLimits::defaults()).into_iter();
    let raised =
        raised.map(|Excess { ceiling, asked, allowed }| format!("it raises `{ceiling}` from {allowed} to {asked}"));
    asks.into_iter().filter(|(applies, _)| *applies).map(|(_, reason)| reason.into()).chain(raised).collect()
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
    let approval = require_approval(approval::find(home, package.id)?, &package, approval_reasons(manifest, config))?;
    // A host outside the operator's ceiling is denied request by request, on the record.
    if let Some(unready) =
        check_authority(&config.broker, &authority, budget).into_iter().find(|found| !matches!(found, Unready::Host(_)))
    {
        return Err(Error::input(unready).next(format_args!("the config is {}", home.config_file.display())));
    }
    Ok(Admitted { limits: manifest.limits.settle(&config.host.limits), package, approval, authority })
}

/// A replay has no authority, so rules and slots need no approval. `vouched` is the one in trusted evidence.
pub fn admit_for_replay(home: &Home, config: &Config, package: Package, vouched: Option<Approval>) -> Result<Admitted> {
    let bare = Manifest { egress_allowlist: Vec::new(), models: Default::default(), ..package.manifest.clone() };
    check_limits(home, config, &bare)?;
    let approval = approval::find(home, package.id)?.or(vouched.filter(|_| !config.host.require_approval));
    let approval = require_approval(approval, &package, approval_reasons(&bare, config))?;
    Ok(Admitted { limits: bare.limits.settle(&config.host.limits), package, approval, authority: Authority::default() })
}

fn check_limits(home: &Home, config: &Config, manifest: &Manifest) -> Result<()> {
    let Some(Excess { ceiling, asked, allowed }) = manifest.limits.above(&config.host.limits).pop() else {
        return Ok(());
    };
    Err(Error::input(format_args!("the package asks for `{ceiling}: {asked}`, and the operator allows {allowed}"))
        .next(format_args!("ask for less, or raise openchia.limits.{ceiling} in {}", home.config_file.display())))
}

fn require_approval(approval: Option<Approval>, package: &Package, reasons: Vec<String>) -> Result<Option<Approval>> {
    if approval.is_some() || reasons.is_empty() {
        return Ok(approval);
    }
    let (name, id) = (&package.manifest.name, package.id.short());
    Err(Error::new(Fault::Approval, format_args!("{name} ({id}) needs approval: {}", reasons.join(", ")))
        .next(format_args!("review it with `openchia approve {id}`")))
}
