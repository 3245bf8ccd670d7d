//! Commands by which a person decides on a package.

use std::path::PathBuf;

use clap::Args;
use jiff::Timestamp;
use openchia::{
    Error, Fault, Result,
    approval::{
        self, Proposal, Standing, Terms,
        waiting::{self, Refusal},
    },
    launch::choice::Site,
    package::Package,
    review::package::PackageView,
    store::ledger::Ledger,
};
use openchia_protocol::{evidence::Review, units::Span};
use serde_json::json;

use super::{
    Exit, Shell, describe,
    packages::{Named, since_last_approval},
    print::{self, Table},
};

#[derive(Args)]
pub struct Approve {
    #[command(flatten)]
    named: Named,
    /// Do not ask. The approval is recorded as unreviewed
    #[arg(long, short)]
    yes: bool,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
    /// When it ends: a length such as 30d, a date or a time
    #[arg(long, value_name = "WHEN", value_parser = ahead)]
    expires: Option<Timestamp>,
    /// Accept a critical finding of the scan, named RULE:FILE, or all of one RULE
    #[arg(long = "waive", value_name = "FINDING")]
    waived: Vec<String>,
    /// Sign with this SSH key: a private one, or the .pub file of one in your agent
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Args)]
pub struct Revoke {
    #[command(flatten)]
    named: Named,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
}

#[derive(Args)]
pub struct Decline {
    #[command(flatten)]
    named: Named,
    /// Why. Whoever runs the package is told
    #[arg(long)]
    reason: String,
}

fn ahead(text: &str) -> Result<Timestamp, String> {
    let now = Timestamp::now();
    let time = text.parse::<Span>().map(|span| now + span.0).or_else(|_| super::search::when(text));
    time.ok()
        .filter(|time| *time > now)
        .ok_or("write a length within a year, such as 30d, or a date ahead, such as 2030-01-31".into())
}

impl Approve {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (Shell { home, config, .. }, site) = (shell, self.named.place.site()?);
        let (package, Self { yes, reason, expires, waived, key, .. }) = (self.named.find(shell).await?, self);
        let has_terms = reason.is_some() || expires.is_some() || key.is_some() || !waived.is_empty();
        let (before, terms) = (Standing::of(home, config, package.id)?, Terms { reason, expires, waived, key });
        let is_pinned = openchia::runtime::pin::is_wanted(config, &package);
        let is_settled = before.is_met()
            && !has_terms
            && (!is_pinned
                || openchia::runtime::pin::check(home, config, &site, &package, &before.valid).await.is_ok());
        let is_needed = has_terms || package.needs_approval(home, config)?;
        if yes && config.host.forbids_unreviewed {
            return Err(
                Error::new(Fault::Approval, "the operator forbids --yes").next("review the package on a terminal")
            );
        } else if yes && !is_settled {
            Proposal::new(home, config, &site, &package, terms).await?.grant(Review::Unreviewed).await?;
        } else if !yes && is_needed && !(is_settled && before.valid.iter().all(|old| old.review == Review::Reviewed)) {
            // An unreviewed approval stands if nobody is there to review it.
            if !review(shell, &site, &package, terms).await? && !is_settled {
                let or = if config.host.forbids_unreviewed { "" } else { ", or add --yes to approve it unreviewed" };
                return Err(Error::new(Fault::Approval, format_args!("{} was not approved", package.manifest.name))
                    .next(format_args!("answer yes on a terminal{or}")));
            }
        }
        let standing = Standing::of(home, config, package.id)?;
        let mut said: Vec<_> = standing.valid.iter().map(describe::approved).chain(standing.shortfall()).collect();
        said.extend(said.is_empty().then(|| "needs no approval".into()));
        let whole = json!({"package": package.id, "approval": standing.valid.last(), "approvals": standing.valid, "approved": standing.is_met()});
        print::either(shell.json, &whole, format_args!("{} {}: {}", package.manifest.name, package.id, said.join("; ")))
    }
}

/// Shows the package and asks. False if the answer is no, or there is nobody to ask.
pub async fn review(shell: &Shell, site: &Site, package: &Package, terms: Terms) -> Result<bool> {
    if !print::has_a_person() {
        return Ok(false);
    }
    let proposal = Proposal::new(&shell.home, &shell.config, site, package, terms).await?;
    let changes =
        since_last_approval(shell, package, false)?.map(|versions| describe::changes(&versions, false) + "\n");
    let view = PackageView::of(&shell.home, &shell.config, site, package).await?;
    let question = format!(
        "{}{}\nApprove this package? [y/N] ",
        changes.unwrap_or_default(),
        describe::package(shell, package, &view)
    );
    if !matches!(print::ask(&question)?.as_deref(), Some("y" | "yes")) {
        return Ok(false);
    }
    proposal.grant(Review::Reviewed).await.map(|_| true)
}

async fn refuse(
    shell: &Shell,
    named: &Named,
    is_decline: bool,
    reason: Option<String>,
) -> Result<(openchia_protocol::Digest, bool)> {
    // A damaged or pruned copy must not keep its approval.
    let (id, folder) = match approval::by_prefix(&shell.home, &named.package)? {
        Some(id) => (id, None),
        None => named.find(shell).await.map(|package| (package.id, package.source))?,
    };
    let ledger = Ledger::open(&shell.home, &shell.config).await?;
    Ok((id, approval::refuse(&shell.home, &ledger, id, Refusal::new(is_decline, reason, folder)?)?))
}

impl Revoke {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (id, revoked) = refuse(shell, &self.named, false, self.reason).await?;
        let said = if revoked { format!("revoked {id}") } else { format!("{id} was not approved") };
        print::either(shell.json, &json!({"package": id, "revoked": revoked}), said)
    }
}

impl Decline {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (id, revoked) = refuse(shell, &self.named, true, Some(self.reason)).await?;
        let said = format!("declined {id}{}", if revoked { ", and took back its approvals" } else { "" });
        print::either(shell.json, &json!({"package": id, "declined": true, "revoked": revoked}), said)
    }
}

pub fn pending(shell: &Shell) -> Exit {
    let (pending, mut table) = (waiting::pending(&shell.home, &shell.config)?, Table::default());
    table.row(["ID", "NAME", "SINCE", "WHY"]);
    for it in &pending {
        table.row([
            it.package.short(),
            print::list(&it.name),
            print::time(it.since),
            describe::own_words(it.why.join("; ")),
        ]);
    }
    match (shell.json, pending.is_empty()) {
        (true, _) => print::json(&pending),
        (false, true) => print::line("Nothing waits for a person."),
        (false, false) => print::text(table.render()),
    }
}
