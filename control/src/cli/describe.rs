//! A package in plain words, and how it differs from the version that was approved.

use openchia::{
    approval::signer_of,
    package::Package,
    review::{
        package::PackageView,
        versions::{Versions, describe_rule, describe_slot},
    },
};
use openchia_protocol::{
    evidence::Approval,
    limits::{Ceiling, Limits},
    manifest::{Slot, Workdir},
    receipt::{Finding, Severity},
    text::Name,
};

use super::{
    Shell,
    print::{self, Table},
};

const MAX_CHARS: usize = 600;

pub fn approved(approval: &Approval) -> String {
    let Approval { by, at, review, reason, expires, waived, .. } = approval;
    let mut text = format!("approved by {by} at {}, {review}", print::time(*at));
    text.extend(expires.map(|expires| format!(", until {}", print::time(expires))));
    text.extend(signer_of(approval).map(|key| format!(", key {}", key.fingerprint())));
    text.extend((!waived.is_empty()).then(|| format!("; waived {}", own_words(print::list(waived)))));
    text.extend(reason.clone().map(|reason| format!("; because: {}", own_words(reason))));
    text
}

pub fn limits(limits: &Limits) -> String {
    print::list(Ceiling::ALL.iter().map(|ceiling| format!("{ceiling} {}", limits.describe(*ceiling))))
}

/// Cut short, so that they cannot push the authority off the screen, and with their gaps
/// made visible, so that they cannot wrap into what looks like a line of ours.
pub fn own_words(text: String) -> String {
    let visible = |c: char| if c.is_whitespace() && !c.is_ascii() { c.escape_default().to_string() } else { c.into() };
    let clipped: String = text.chars().take(MAX_CHARS).map(visible).collect();
    clipped.replace("  ", "␣␣") + if text.chars().nth(MAX_CHARS).is_some() { "... (--json has all)" } else { "" }
}

pub fn slot(shell: &Shell, name: &Name, slot: &Slot) -> String {
    let route = shell.config.broker.models.get(name).map(|route| format!(" ({} at {})", route.model, route.endpoint()));
    format!("{name}{}: {}", route.unwrap_or_default(), describe_slot(slot))
}

fn finding(finding: &Finding) -> String {
    let Finding { severity, rule, file, line, what } = finding;
    let severity = if *severity == Severity::Critical { "CRITICAL" } else { "warning" };
    format!("{severity} {rule}: {what}, at {}:{line}", own_words(file.clone()))
}

fn or_else(lines: impl Iterator<Item = String>, word: &str) -> impl Iterator<Item = String> {
    let mut lines = lines.peekable();
    let stand_in = lines.peek().is_none().then(|| word.to_owned());
    lines.chain(stand_in)
}

/// The package's own words come first, and its authority last, next to the question.
pub fn package(shell: &Shell, package: &Package, view: &PackageView) -> String {
    let mut table = Table::default();
    table.field("Package", format_args!("{} {}", view.name, view.package));
    table.field("Files", format_args!("{} in {}", view.files, package.folder.display()));
    let arguments = if view.accepts_args { " [any arguments]" } else { "" };
    table.section("Command", view.episodes.is_empty().then(|| own_words(print::command(&view.command)) + arguments));
    let variables = view.env.iter().map(|(name, value)| format!("{name}={value}"));
    table.section("Variables", (!view.env.is_empty()).then(|| own_words(print::command(variables))));
    table.field(
        "Runs in",
        if view.workdir == Workdir::Package { "its own files, read-only" } else { "a writable copy of its files" },
    );
    let pinned = if view.pin_runtime { ", pinned by the approval" } else { "" };
    let image = view.image.as_ref().map(|image| format!("{} {}", own_words(image.reference.clone()), image.digest));
    table.field("Runtime", image.unwrap_or("this machine's, or the default image".into()) + pinned);
    let named = view.dependencies.iter().map(|component| format!("{} {}", component.name, component.version));
    table.section(
        "Uses",
        (named.len() > 0).then(|| format!("{} locked: {}", named.len(), own_words(print::list(named)))),
    );
    let check = |name: &Name| match view.check_results.iter().find(|result| result.name == *name) {
        Some(result) => format!("{name} {}", if result.passed { "passed" } else { "FAILED" }),
        None => format!("{name} has not run"),
    };
    table.section(
        "Checks",
        (!view.checks.is_empty()).then(|| print::list(view.checks.iter().map(|it| check(&it.name)))),
    );
    table.section(
        "Scan",
        or_else(print::some(view.findings.iter().map(finding)), "nothing found, which proves nothing"),
    );

    table.field("Limits", limits(&view.limits));
    if view.episodes.is_empty() {
        table.section("May reach", or_else(view.egress_allowlist.iter().map(describe_rule), "nothing"));
        table.section(
            "May spend",
            or_else(view.models.iter().map(|(name, budget)| slot(shell, name, budget)), "nothing"),
        );
    } else {
        table.section("Episodes", super::tree::declared(shell, &view.episodes, &view.limits));
        table.field("", "Each Episode's budgets are for all of its starts in a run together.");
    }
    table.section(
        if view.problems.is_empty() { "Ready" } else { "Not ready" },
        or_else(view.problems.iter().cloned().map(own_words), "this machine's config can give it all of that"),
    );
    let needed = match (&view.approval, &view.needs_approval[..]) {
        (Some(_), _) => None,
        (None, []) => Some("none needed".into()),
        (None, reasons) => Some(format!("needed: {}", reasons.join(", "))),
    };
    let objections = view.objections.iter().cloned().map(own_words);
    table.section("Approval", needed.into_iter().chain(view.approvals.iter().map(approved)).chain(objections));
    table.field("", "An approval covers these exact files. It does not cover inputs or stdin.");
    table.render()
}

/// Without `in_full` the code is only listed, so that it cannot scroll the authority away.
pub fn changes(versions: &Versions, in_full: bool) -> String {
    let mut table = Table::default();
    table.field("Compared", format_args!("with {}, the last version that was approved", versions.from.short()));
    let authority = |widens| {
        versions.authority.iter().filter(move |change| change.widens == widens).map(|change| change.what.clone())
    };
    table.section("Widened", or_else(authority(true), "nothing"));
    table.section("Narrowed", authority(false).map(own_words));
    let dependencies = versions.dependencies.iter().cloned().map(own_words);
    let files = versions.code.iter().map(|file| format!("{} {}", file.what, own_words(file.path.clone())));
    if !in_full {
        table.section("Dependencies", print::some(dependencies));
        table.section("Code", print::some(files).chain(["`openchia show --diff` has every line".into()]));
        return table.render();
    }
    table.section("Dependencies", or_else(dependencies, "the same"));
    table.section("Code", or_else(files.clone(), "the same"));
    let diffs = files
        .zip(&versions.code)
        .map(|(title, file)| format!("\n{}\n{}", openchia::terminal::escape(&title), print::quoted(&file.diff)));
    table.render() + &diffs.collect::<String>()
}
