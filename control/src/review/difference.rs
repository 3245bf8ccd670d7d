//! Where two runs part.

use std::{collections::BTreeMap, time::Duration};

use openchia_protocol::evidence::{Blob, Exchange, LogStream, Summary};
use serde::Serialize;
use similar::TextDiff;

use super::{Reviewed, readable};
use crate::run::recording::{Divergence, stable_head};

/// The most of one body that is compared line by line.
pub const MAX_BYTES: u64 = 4 << 20;
const MAX_LINES: usize = 60;
const MAX_LINE_CHARS: usize = 400;

#[derive(Serialize)]
pub struct Differences {
    pub same: bool,
    /// In what was started.
    pub setup: Vec<String>,
    pub first_exchange: Option<Divergence>,
    pub results: Vec<String>,
}

pub(super) fn unified(old: &str, new: &str) -> String {
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(old, new);
    diff.unified_diff().missing_newline_hint(false).to_string()
}

/// A unified diff of two heads with their bodies.
pub fn of_messages(old: (&[u8], &[u8]), new: (&[u8], &[u8])) -> String {
    // A prompt is one JSON string, whose own lines are what a reader compares.
    let text = |(head, body): (&[u8], &[u8])| {
        format!("{}\n{}", String::from_utf8_lossy(head), readable(body).replace("\\n", "\\n\n"))
    };
    unified(&text(old), &text(new))
        .lines()
        .take(MAX_LINES)
        .map(|line| line.chars().take(MAX_LINE_CHARS).chain(['\n']).collect::<String>())
        .collect()
}

fn of_maps<V: PartialEq>(noun: &str, old: BTreeMap<&str, V>, mut new: BTreeMap<&str, V>) -> Vec<String> {
    let mut found = Vec::new();
    for (name, value) in old {
        match new.remove(name) {
            None => found.push(format!("the {noun} {name} is missing from the second")),
            Some(other) if other != value => found.push(format!("the {noun} {name} differs")),
            Some(_) => {}
        }
    }
    found.extend(new.keys().map(|name| format!("the {noun} {name} is only in the second")));
    found
}

fn unequal(pairs: impl IntoIterator<Item = (&'static str, bool)>) -> impl Iterator<Item = String> {
    pairs.into_iter().filter(|(_, same)| !same).map(|(name, _)| format!("{name} differs"))
}

/// stderr is left out: it is where programs put times and progress.
pub fn of_results(old: &Summary, new: &Summary) -> Vec<String> {
    fn outputs(summary: &Summary) -> BTreeMap<&str, (Blob, bool)> {
        summary.outputs.iter().map(|output| (output.path.as_str(), (output.content, output.executable))).collect()
    }
    let code = |summary: &Summary| summary.ended.as_ref().map(|(_, ending)| ending.exit_code);
    let tree = |summary: &Summary| {
        summary
            .episodes
            .iter()
            .map(|it| (it.sandbox.clone(), (it.units, it.end, it.results.clone())))
            .collect::<BTreeMap<_, _>>()
    };
    let stdout = |summary: &Summary| summary.logs.get(&LogStream::Stdout).copied();
    let pairs = [
        ("the exit code", code(old) == code(new)),
        ("stdout", stdout(old) == stdout(new)),
        ("the result", old.result == new.result),
        ("the tree of Episodes", tree(old) == tree(new)),
    ];
    unequal(pairs).chain(of_maps("output", outputs(old), outputs(new))).collect()
}

pub fn of_runs(old: &Reviewed, new: &Reviewed) -> Differences {
    fn inputs(run: &Reviewed) -> BTreeMap<&str, openchia_protocol::Digest> {
        run.started().inputs.iter().map(|input| (&*input.name, input.snapshot)).collect()
    }
    let (first, second) = (old.started(), new.started());
    let launch = |run: &Reviewed| run.summary.launched.clone().map(|launched| (launched.executor, launched.runtime));
    let stdin = |run: &Reviewed| run.summary.logs.get(&LogStream::Stdin).copied();
    let workspace = |started: &openchia_protocol::evidence::Started| started.workspace.as_ref().map(|it| it.snapshot);
    let pairs = [
        ("the package", first.package == second.package),
        ("the command", first.command == second.command),
        ("the workspace", workspace(first) == workspace(second)),
        ("the set of layers", first.layers == second.layers),
        ("stdin", stdin(old) == stdin(new)),
        ("the config", first.config.digest == second.config.digest),
        ("the executor or runtime", launch(old) == launch(new)),
    ];
    let setup: Vec<_> = unequal(pairs).chain(of_maps("input", inputs(old), inputs(new))).collect();
    let (first_exchange, results) = (first_parting(old, new), of_results(&old.summary, &new.summary));
    Differences {
        same: setup.is_empty() && first_exchange.is_none() && results.is_empty(),
        setup,
        first_exchange,
        results,
    }
}

fn first_parting(old: &Reviewed, new: &Reviewed) -> Option<Divergence> {
    let read = |run: &Reviewed, blob: Option<Blob>| {
        let absent = |blob: Blob| format!("({} is not kept here)\n", blob.digest).into_bytes();
        blob.map(|blob| run.evidence.blobs.excerpt(blob, MAX_BYTES).unwrap_or_else(|| absent(blob))).unwrap_or_default()
    };
    let request = |run, exchange: &Exchange| {
        (stable_head(&read(run, Some(exchange.request_head))), read(run, exchange.request_body))
    };
    let answer = |run, exchange: &Exchange| {
        (
            format!("{} {}\n", exchange.status.unwrap_or(0), exchange.outcome).into_bytes(),
            read(run, exchange.response_body),
        )
    };
    let (mut olds, mut news) = (old.outward(), new.outward());
    loop {
        let (first, second) = match (olds.next(), news.next()) {
            (Some(first), Some(second)) => (first, second),
            (None, None) => return None,
            (first, second) => {
                let (exchange, which) = (first.or(second)?, if first.is_some() { "first" } else { "second" });
                return Some(Divergence {
                    what: format!("only the {which} has exchange {} ({})", exchange.id, exchange.line()),
                    diff: String::new(),
                });
            }
        };
        let is_same_request = first.request_hash == second.request_hash
            || (first.request_body == second.request_body && request(old, first).0 == request(new, second).0);
        let (part, before, after) = match (first.status, first.response_body) == (second.status, second.response_body) {
            _ if !is_same_request => ("request", request(old, first), request(new, second)),
            false => ("answer", answer(old, first), answer(new, second)),
            true => continue,
        };
        let what = format!("they part at the {part} of exchange {} ({})", first.id, first.line());
        return Some(Divergence { what, diff: of_messages((&before.0, &before.1), (&after.0, &after.1)) });
    }
}
