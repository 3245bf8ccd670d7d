//! `build`, `show`, `approve` and `revoke`.

use std::path::PathBuf;

use clap::Args;
use openchia::{
    Error, Fault, Result,
    package::{Package, approval, approval_reasons},
    store::ledger::Ledger,
};
use openchia_broker::check_authority;
use openchia_protocol::{
    evidence::{Approval, Review},
    limits::{Ceiling, Limits},
    manifest::{Slot, Workdir},
    rule::{Method, Rule},
};
use serde_json::json;

use super::{
    Exit, Shell,
    print::{self, Table},
};

#[derive(Args)]
pub struct Named {
    /// A folder with an openchia.yaml, a package's id, or the start of one
    #[arg(default_value = ".")]
    package: PathBuf,
}

#[derive(Args)]
pub struct Approve {
    #[command(flatten)]
    named: Named,
    /// Do not ask. The approval is recorded as unreviewed
    #[arg(long, short)]
    yes: bool,
}

impl Named {
    async fn find(&self, shell: &Shell) -> Result<Package> {
        Package::find(&shell.home, &shell.config, &self.package).await
    }

    pub async fn build(self, shell: &Shell) -> Exit {
        let package = self.find(shell).await?;
        print::either(
            shell.json,
            &json!({"package": package.id, "name": package.manifest.name, "files": package.file_count()}),
            package.id,
        )
    }

    pub async fn show(self, shell: &Shell) -> Exit {
        let package = self.find(shell).await?;
        if !shell.json {
            return print::text(describe(shell, &package)?);
        }
        let manifest = &package.manifest;
        print::json(&json!({
            "package": package.id,
            "name": manifest.name,
            "files": package.file_count(),
            "command": manifest.command,
            "workdir": manifest.workdir,
            "accepts_args": manifest.accepts_args,
            "image": package.image,
            "env": manifest.env,
            "limits": manifest.limits.settle(&shell.config.host.limits),
            "egress_allowlist": manifest.egress_allowlist,
            "models": manifest.models,
            "needs_approval": approval_reasons(manifest, &shell.config),
            "approval": approval::find(&shell.home, package.id)?,
            "problems": problems(shell, &package),
        }))
    }

    pub async fn revoke(self, shell: &Shell) -> Exit {
        // A damaged or pruned copy must not keep its approval.
        let id = match approval::by_prefix(&shell.home, &self.package)? {
            Some(id) => id,
            None => self.find(shell).await?.id,
        };
        let revoked = approval::revoke(&shell.home, &Ledger::open(&shell.home, &shell.config).await?, id)?;
        let said = if revoked { format!("revoked {id}") } else { format!("{id} was not approved") };
        print::either(shell.json, &json!({"package": id, "revoked": revoked}), said)
    }
}

impl Approve {
    pub async fn run(self, shell: &Shell) -> Exit {
        let package = self.named.find(shell).await?;
        let standing = approval::find(&shell.home, package.id)?;
        let is_needed = !approval_reasons(&package.manifest, &shell.config).is_empty();
        if self.yes && standing.is_none() {
            approval::grant(
                &shell.home,
                &Ledger::open(&shell.home, &shell.config).await?,
                package.id,
                Review::Unreviewed,
            )?;
        } else if !self.yes
            && is_needed
            && standing.as_ref().is_none_or(|old| old.review == Review::Unreviewed)
            && !review(shell, &package).await?
            && standing.is_none()
        {
            return Err(Error::new(Fault::Approval, format_args!("{} was not approved", package.manifest.name)).next(
                format_args!(
                    "answer yes on a terminal, or approve it unreviewed with `openchia approve {} --yes`",
                    package.id.short()
                ),
            ));
        }
        let approval = approval::find(&shell.home, package.id)?;
        let said = format!(
            "{} {}: {}",
            package.manifest.name,
            package.id,
            approval.as_ref().map_or("needs no approval".into(), approved)
        );
        print::either(shell.json, &json!({"package": package.id, "approval": approval}), said)
    }
}

/// Shows the package and asks. False if the answer is no, or there is nobody to ask.
pub async fn review(shell: &Shell, package: &Package) -> Result<bool> {
    let question = format!("{}\nApprove this package? [y/N] ", describe(shell, package)?);
    if !matches!(print::ask(&question)?.as_deref(), Some("y" | "yes")) {
        return Ok(false);
    }
    approval::grant(&shell.home, &Ledger::open(&shell.home, &shell.config).await?, package.id, Review::Reviewed)
        .map(|_| true)
}

pub fn approved(approval: &Approval) -> String {
    format!("approved by {} at {}, {}", approval.by, print::time(approval.at), approval.review)
}

pub fn limits(limits: &Limits) -> String {
    print::list(Ceiling::ALL.iter().map(|ceiling| format!("{ceiling} {}", limits.describe(*ceiling))))
}

fn problems(shell: &Shell, package: &Package) -> Vec<String> {
    let above = package.manifest.limits.above(&shell.config.host.limits).into_iter();
    let above = above
        .map(|excess| format!("`{}: {}` is above the operator's {}", excess.ceiling, excess.asked, excess.allowed));
    check_authority(&shell.config.broker, &package.manifest.authority(), None)
        .iter()
        .map(ToString::to_string)
        .chain(above)
        .collect()
}

fn rule(rule: &Rule) -> String {
    let places = print::list(rule.path_prefix.iter().map(|prefix| format!("https://{}{prefix}", rule.endpoint())));
    let credential = rule.credential.as_ref().map(|name| format!(" with the credential `{name}`")).unwrap_or_default();
    let writes =
        if rule.methods.contains(&Method::Post) { "; MAY WRITE (its author calls these POSTs read-only)" } else { "" };
    let slash = if rule.allow_encoded_slash { "; allows %2F" } else { "" };
    format!(
        "{} {places}{credential}; {} of up to {}{slash}{writes}",
        print::list(&rule.methods),
        print::count(rule.max_requests, "request"),
        rule.max_response_bytes
    )
}

fn slot(shell: &Shell, name: &str, slot: &Slot) -> String {
    let route = shell
        .config
        .broker
        .models
        .get(name)
        .map(|route| format!(" ({} at {})", route.model, route.endpoint()))
        .unwrap_or_default();
    let money = slot.max_usd.map_or("no dollar cap".into(), |most| format!("${most}"));
    format!(
        "{name}{route}: {}, {}, {money}",
        print::count(slot.max_calls, "call"),
        print::count(slot.max_tokens, "token")
    )
}

/// The package's own words come first and are cut short, so that they cannot push its authority off the screen.
fn describe(shell: &Shell, package: &Package) -> Result<String> {
    let (manifest, mut table) = (&package.manifest, Table::default());
    let clip = |text: String| {
        if text.chars().count() > 600 {
            text.chars().take(600).chain("... (`show --json` has all)".chars()).collect()
        } else {
            text
        }
    };
    table.field("Package", format_args!("{} {}", manifest.name, package.id));
    table.field("Files", format_args!("{} in {}", package.file_count(), package.folder.display()));
    table.field(
        "Command",
        clip(print::command(&manifest.command)) + if manifest.accepts_args { " [any arguments]" } else { "" },
    );
    if !manifest.env.is_empty() {
        table.field(
            "Variables",
            clip(print::command(manifest.env.iter().map(|(name, value)| format!("{name}={value}")))),
        );
    }
    table.field(
        "Runs in",
        if manifest.workdir == Workdir::Package { "its own files, read-only" } else { "a writable copy of its files" },
    );
    table.field(
        "Runtime",
        package.image.as_ref().map_or("this machine's, or the default image".into(), |image| {
            format!("{} {}", image.reference, image.digest)
        }),
    );
    table.field("Limits", limits(&manifest.limits.settle(&shell.config.host.limits)));
    let or_nothing = |lines: Vec<String>| if lines.is_empty() { vec!["nothing".into()] } else { lines };
    table.section("May reach", or_nothing(manifest.egress_allowlist.iter().map(rule).collect()));
    table.section(
        "May spend",
        or_nothing(manifest.models.iter().map(|(name, budget)| slot(shell, name, budget)).collect()),
    );
    table.section("Not ready", problems(shell, package));
    let reasons = approval_reasons(manifest, &shell.config);
    match approval::find(&shell.home, package.id)? {
        Some(approval) => table.field("Approval", approved(&approval)),
        None if reasons.is_empty() => table.field("Approval", "none needed"),
        None => table.field("Approval", format_args!("needed: {}", reasons.join(", "))),
    }
    if !reasons.is_empty() {
        table.field("", "It covers these exact files. It does not cover inputs or stdin.");
    }
    Ok(table.render())
}
