//! The line on stderr that ends every run.

use std::path::Path;

use openchia::{
    run::Sealed,
    terminal::{escape_json, note},
};
use openchia_protocol::evidence::{Spend, Status};

use super::{Shell, print};

const MAX_DENIALS_SHOWN: usize = 5;

pub fn spend(spend: &Spend) -> String {
    let cost = spend.usd.map(|usd| format!(", ${usd}")).unwrap_or_default();
    let reserved = match spend.reserved_tokens {
        0 => String::new(),
        tokens => format!(" ({tokens} of the tokens are a reservation, not reported usage)"),
    };
    format!("{}, {}{cost}{reserved}", print::count(spend.calls, "call"), print::count(spend.tokens, "token"))
}

pub fn print(shell: &Shell, sealed: &Sealed, delivered_to: Option<&Path>, quiet: bool) {
    let Sealed { run, ending, summary, .. } = sealed;
    if shell.json {
        return openchia::terminal::aside(escape_json(&openchia::review::overview(summary).to_string()));
    }
    for denials in summary.denials.iter().take(MAX_DENIALS_SHOWN) {
        let more = if denials.count > 1 { format!(" and {} like it", denials.count - 1) } else { String::new() };
        note(format!("denied {}{more}: {}", denials.request, denials.reason));
    }
    if !summary.skipped.is_empty() {
        note(format!(
            "{} stayed behind, such as {}: outputs are regular files, and changes stay inside the tree",
            print::count(summary.skipped.len(), "item"),
            summary.skipped[0]
        ));
    }
    let failed: Vec<_> = summary
        .episodes
        .iter()
        .skip(1)
        .filter(|child| child.returned.as_ref().is_some_and(|it| it.handoff.is_none()))
        .collect();
    // A parent's log would say only that its child failed.
    let parents: std::collections::HashSet<_> = failed.iter().filter_map(|child| child.began.parent.as_ref()).collect();
    let first = failed.iter().find(|child| !parents.contains(&child.sandbox));
    if let Some(first) = first.filter(|_| ending.status != Status::Cancelled) {
        let reason = first
            .returned
            .as_ref()
            .and_then(|it| it.ending.reason.as_ref())
            .map(|reason| format!(" ({reason})"))
            .unwrap_or_default();
        note(format!(
            "{} failed; for the first{reason} see `openchia logs {} --episode {}`",
            print::count(failed.len(), "child Episode"),
            &run.id[..8],
            first.sandbox
        ));
    }
    ending.reason.iter().for_each(note);
    if quiet && ending.reason.is_none() {
        return;
    }

    let exit = if ending.status == Status::Succeeded { String::new() } else { format!(" (exit {})", ending.exit_code) };
    let took = print::duration(summary.duration().unwrap_or_default());
    let executor = summary.launched.as_ref().map(|launched| format!(", {}", launched.executor)).unwrap_or_default();
    let mut parts = vec![format!("run {} {}{exit} in {took}{executor}", run.id, ending.status)];
    let requests: u64 = summary.hosts.values().map(|traffic| traffic.requests).sum();
    parts.extend((requests > 0).then(|| print::count(requests, "request")));
    parts.extend((summary.replayed > 0).then(|| format!("{} replayed", summary.replayed)));
    parts.extend((summary.denied > 0).then(|| format!("{} denied", summary.denied)));
    parts.extend(summary.models.iter().map(|(slot, spent)| format!("{slot}: {}", spend(spent))));
    parts.extend(summary.episodes.first().map(|root| format!("{}, {}", print::count(root.units, "unit"), root.end)));
    let changed = summary.changes.as_ref().filter(|changes| changes.files > 0);
    parts
        .extend(changed.map(|changes| {
            format!("{} changed, for `openchia diff` and `apply`", print::count(changes.files, "file"))
        }));
    if !summary.outputs.is_empty() {
        let place = delivered_to.map_or("the store".into(), |folder| folder.display().to_string());
        parts.push(format!("{} in {place}", print::count(summary.outputs.len(), "output")));
    }
    parts.push(format!("see `openchia evidence {}`", &run.id[..8]));
    note(parts.join("; "));
}
