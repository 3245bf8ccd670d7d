//! All that stands between a package and an approval: the scan, the checks and the approver's key.

use std::path::PathBuf;

use jiff::Timestamp;
use openchia_protocol::{
    Digest,
    evidence::{Approval, Review},
    receipt::{Finding, Receipt},
};

use super::{Purpose, Signer, Standing, waiting};
use crate::{
    Error, Fault, Result,
    config::Config,
    home::{Home, user_name},
    launch::choice::Site,
    package::{Package, checks, receipt},
    review::versions,
    runtime::pin,
    store::ledger::Ledger,
};

/// With its signature, an approval must fit a line of the ledger.
const MAX_STATEMENT_BYTES: usize = 5 << 10;

/// What the approver adds.
#[derive(Clone, Default)]
pub struct Terms {
    pub reason: Option<String>,
    pub expires: Option<Timestamp>,
    pub waived: Vec<String>,
    pub key: Option<PathBuf>,
}

/// A package that nothing but a person's word is missing for.
pub struct Proposal<'a> {
    home: &'a Home,
    config: &'a Config,
    package: &'a Package,
    terms: Terms,
    pub runtime: Option<Digest>,
}

fn refused(cause: impl std::fmt::Display) -> Error {
    Error::new(Fault::Approval, cause)
}

impl<'a> Proposal<'a> {
    pub async fn new(
        home: &'a Home,
        config: &'a Config,
        site: &Site,
        package: &'a Package,
        terms: Terms,
    ) -> Result<Self> {
        waiting::check_reason(&terms.reason)?;
        if config.host.approvers.is_some() && terms.key.is_none() {
            return Err(refused("only the keys in openchia.approvers can approve here")
                .next(format_args!("an approver runs `openchia approve {} --key KEY`", package.id.short())));
        }
        let mut receipt = receipt::current(home, config, site, package, receipt::Additions::default()).await?;
        check_waivers(&receipt, &terms.waived)?;
        if config.host.require_checks && !checks::have_passed(package, &receipt.checks) {
            receipt = checks::run_all(home, config, site, package, None).await?;
            if let Some(failed) = receipt.checks.iter().find(|check| !check.passed) {
                return Err(refused(format_args!(
                    "the check `{}` failed, and the operator requires checks to pass",
                    failed.name
                ))
                .next(format_args!("`openchia logs {}` shows why", failed.run)));
            }
        }
        let runtime = pin::digest(home, config, site, package).await?;
        Ok(Self { home, config, package, terms, runtime })
    }

    pub async fn grant(self, review: Review) -> Result<Approval> {
        let Self { home, config, package, terms: Terms { reason, expires, waived, key }, runtime } = self;
        let at = Timestamp::now();
        let mut approval = Approval {
            package: package.id,
            by: user_name(),
            at,
            review,
            reason,
            expires,
            waived,
            runtime,
            signature: None,
        };
        if approval.statement().len() > MAX_STATEMENT_BYTES {
            return Err(Error::input("the reason and the waivers are over 5KiB").next("waive a whole rule by its name"));
        }
        let ledger = Ledger::open(home, config).await?;
        let signer = key.map_or(Signer::Home(&ledger.key), Signer::File);
        let (signature, key) = signer.sign(Purpose::Approval, &approval.statement())?;
        approval.signature = Some(signature);
        if let Some(flaw) = Standing::among(home, config, package.id, vec![approval.clone()])?.void.pop() {
            return Err(refused(format_args!("it would not count: {flaw} ({})", key.fingerprint()))
                .next("have it reviewed on a terminal by someone whose key may approve it"));
        }
        super::store(home, config, &ledger, package, approval.clone()).map(|()| approval)
    }
}

fn check_waivers(receipt: &Receipt, waived: &[String]) -> Result<()> {
    let critical = || receipt.scan.critical();
    if let Some(idle) = waived.iter().find(|name| !critical().any(|finding| finding.is_waived(&[name.to_string()]))) {
        return Err(
            Error::input(format_args!("no critical finding is named `{idle}`")).next("`openchia show` lists them")
        );
    }
    let open: Vec<_> = critical().filter(|finding| !finding.is_waived(waived)).collect();
    let Some(first @ Finding { file, line, what, .. }) = open.first() else { return Ok(()) };
    let more = if open.len() > 1 { format!(", and {} more critical findings", open.len() - 1) } else { String::new() };
    Err(refused(format_args!("the scan found {what} at {file}:{line}{more}")).next(format_args!(
        "remove it, or accept it on the record with `openchia approve {} --waive {:?}`",
        receipt.package.short(),
        first.name()
    )))
}

/// Approves an edited folder without a person, if a person approved no less authority for it.
pub async fn approve_edit(home: &Home, config: &Config, site: &Site, package: &Package) -> Result<()> {
    let needs_a_person = |cause: String| {
        refused(format_args!("--approve cannot approve {}: {cause}", package.manifest.name))
            .next(format_args!("review it with `openchia approve {}`", package.id.short()))
    };
    if config.host.forbids_unreviewed || config.host.approvers.is_some() {
        return Err(needs_a_person("the operator allows only approvals by a person".into()));
    }
    let earlier = super::predecessor(home, package)?.filter(|(_, record)| package.is_from(&record.folder));
    let (id, record) = earlier.ok_or_else(|| needs_a_person("no other version from its folder is approved".into()))?;
    // Or an older version's approval would undo a person's no.
    let is_later = |refusal: &waiting::Refusal| package.is_from(&refusal.folder) && Some(refusal.at) > record.latest();
    if let Some(refusal) =
        waiting::Refusal::find(home, package.id)?.or(waiting::Refusal::all(home)?.into_iter().find(is_later))
    {
        return Err(needs_a_person(format!("since the last approval, {}", refusal.describe())));
    }
    let mut standing = Standing::among(home, config, id, record.approvals)?;
    let base = standing.valid.pop().ok_or_else(|| needs_a_person(standing.shortfall().join(", ")))?;
    let old = Package::open(home, id)?;
    if let Some(change) = versions::of_authority(&old, package).into_iter().find(|change| change.widens) {
        return Err(needs_a_person(format!("its authority has widened: {}", change.what)));
    }

    // A waiver covers the bytes that its approver saw.
    let scan = receipt::current(home, config, site, package, receipt::Additions::default()).await?.scan;
    let is_unchanged = |finding: &&Finding| {
        old.tree.0.get(PathBuf::from(&finding.file).as_path())
            == package.tree.0.get(PathBuf::from(&finding.file).as_path())
    };
    let waived = scan
        .critical()
        .filter(is_unchanged)
        .filter(|finding| finding.is_waived(&base.waived))
        .map(Finding::name)
        .collect();
    let terms = Terms { reason: Some(format!("an edit of {id}")), expires: base.expires, waived, key: None };
    let proposal = Proposal::new(home, config, site, package, terms).await?;
    if proposal.runtime != base.runtime {
        return Err(needs_a_person("the pinned runtime has changed".into()));
    }
    proposal.grant(Review::Unreviewed).await.map(drop)
}
