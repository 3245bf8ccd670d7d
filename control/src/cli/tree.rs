//! Draws Episodes: as declared, as they run, and as they ended.

use std::collections::BTreeMap;

use openchia::review::{
    package::EpisodeView,
    versions::{describe_handoff, describe_rule},
};
use openchia_protocol::{
    episode::{Access, Episode, HandoffType},
    evidence::{EpisodeSummary, Spend, Status, Summary},
    limits::Limits,
};

use super::{Shell, describe, print};

/// Of one parent's children, in a review.
const MAX_CHILDREN_SHOWN: usize = 6;
const MAX_LINES: usize = 60;

/// For rows in depth-first order: each one's branch, and what stands before the lines below it.
fn branches(depths: Vec<usize>) -> Vec<(String, String)> {
    let goes_on = |row: usize, level| depths[row + 1..].iter().find(|depth| **depth <= level) == Some(&level);
    let draw = |(row, &depth): (usize, &usize)| {
        let stem = |to| (1..to).map(|level| if goes_on(row, level) { "│  " } else { "   " }).collect::<String>();
        let corner = if goes_on(row, depth) { "├─ " } else { "└─ " };
        (stem(depth) + if depth == 0 { "" } else { corner }, stem(depth + 1))
    };
    depths.iter().enumerate().map(draw).collect()
}

fn drawn(rows: Vec<(usize, String)>) -> Vec<String> {
    let branches = branches(rows.iter().map(|(depth, _)| *depth).collect());
    branches.into_iter().zip(rows).map(|((branch, _), (_, text))| branch + &text).collect()
}

pub fn declared(shell: &Shell, episodes: &[EpisodeView], usual: &Limits) -> Vec<String> {
    let mut lines = Vec::new();
    let branches = branches(episodes.iter().map(|view| view.depth).collect());
    for (EpisodeView { episode, identity, settled_limits, .. }, (branch, indent)) in episodes.iter().zip(branches) {
        let Episode { local_id, goal, command, workspace, .. } = episode;
        let method = episode.method();
        lines.push(format!("{branch}{local_id} ({}): {}", identity.short(), describe::own_words(goal.clone())));
        let rule = method.continuation.threshold().map(|threshold| {
            format!(
                ", or until another would add at most {threshold} to the share found of {}",
                print::list(&method.columns)
            )
        });
        let crowd = if episode.parallel() > 1 { format!("; {} at once", episode.parallel()) } else { String::new() };
        let mut facts = vec![
            format!("runs {}", describe::own_words(print::command(command))),
            format!("up to {}{}{crowd}", print::count(method.max_units, "unit"), rule.unwrap_or_default()),
        ];
        let variables = episode.env.iter().map(|(name, value)| format!("{name}={value}"));
        facts.extend(
            (!episode.env.is_empty()).then(|| format!("with {}", describe::own_words(print::command(variables)))),
        );
        for (verb, handoff) in [("receives", &episode.receives), ("returns", &episode.returns)] {
            facts.extend((*handoff != HandoffType::default()).then(|| format!("{verb} {}", describe_handoff(handoff))));
        }
        facts.extend((*workspace != Access::None).then(|| format!("workspace: {workspace}")));
        facts.extend((settled_limits != usual).then(|| format!("limits: {}", describe::limits(settled_limits))));
        facts.extend(episode.egress_allowlist.iter().map(|rule| format!("may reach {}", describe_rule(rule))));
        facts.extend(
            episode.models.iter().map(|(name, slot)| format!("may spend {}", describe::slot(shell, name, slot))),
        );
        facts.extend(
            (episode.egress_allowlist.is_empty() && episode.models.is_empty())
                .then(|| "may reach and spend nothing".into()),
        );
        lines.extend(facts.into_iter().map(|fact| format!("{indent}· {fact}")));
    }
    lines
}

fn work(units: u64, results: impl IntoIterator<Item = (impl std::fmt::Display, u64)>, spend: Spend) -> String {
    let results = results.into_iter().map(|(column, count)| format!("{count} {column}"));
    let cost = (spend.calls > 0).then(|| super::receipt::spend(&spend));
    print::list([print::count(units, "unit")].into_iter().chain(results).chain(cost))
}

fn one(episode: &EpisodeSummary) -> String {
    let mut line = format!(
        "{}: {}",
        if episode.began.parent.is_some() { &episode.sandbox } else { &*episode.began.local_id },
        work(episode.units, episode.results.clone(), episode.spend())
    );
    line.extend((episode.failed_units > 0).then(|| format!("; {} failed", print::count(episode.failed_units, "unit"))));
    line.extend((episode.rejections > 0).then(|| format!("; {} refused", print::count(episode.rejections, "call"))));
    line += &format!("; {}", episode.end);
    if let Some(returned) = &episode.returned {
        let said = returned.handoff.iter().flat_map(|handoff| {
            let states = handoff.states.iter().map(|(name, token)| format!("{name}: {token}"));
            let flags = handoff.flags.iter().map(|(name, is_set)| format!("{name}: {is_set}"));
            states.chain(flags).chain(handoff.measurements.iter().map(|(name, value)| format!("{name}: {value}")))
        });
        line.extend(said.map(|said| format!("; {said}")));
        let ending = Some(&returned.ending).filter(|ending| ending.status != Status::Succeeded);
        line.extend(ending.map(|ending| {
            format!("; {} ({})", ending.status, ending.reason.clone().unwrap_or(format!("exit {}", ending.exit_code)))
        }));
        line.extend(returned.reused.as_ref().map(|run| format!("; from run {run}")));
    }
    line.extend(episode.changes.as_ref().map(|changes| format!("; {} changed", print::count(changes.files, "file"))));
    line
}

pub fn ended(summary: &Summary) -> Vec<String> {
    let mut below = BTreeMap::<_, Vec<_>>::new();
    summary.episodes.iter().for_each(|episode| below.entry(episode.began.parent.as_deref()).or_default().push(episode));
    let (mut lines, mut ahead) =
        (Vec::new(), summary.episodes.first().map(|root| (Ok(root), 0)).into_iter().collect::<Vec<_>>());
    while let Some((next, depth)) = ahead.pop() {
        let episode = match next {
            _ if lines.len() == MAX_LINES => return [drawn(lines), vec!["and more; --json has all".into()]].concat(),
            Ok(episode) => episode,
            Err::<_, usize>(more) => {
                lines.push((depth, format!("and {more} more; --json has all")));
                continue;
            }
        };
        lines.push((depth, one(episode)));
        let children = below.get(&Some(episode.sandbox.as_str())).map_or(&[][..], Vec::as_slice);
        ahead.extend(children.len().checked_sub(MAX_CHILDREN_SHOWN + 1).map(|more| (Err(more + 1), depth + 1)));
        ahead.extend(children.iter().take(MAX_CHILDREN_SHOWN).rev().map(|child| (Ok(*child), depth + 1)));
    }
    drawn(lines)
}

/// A line for each declared Episode, over all of its starts so far.
pub fn live(declared: &[Episode], summary: &Summary) -> String {
    let line = |episode: &Episode| {
        let starts = || summary.episodes.iter().filter(|start| start.began.local_id == episode.local_id);
        let (mut spend, running) = (Spend::default(), starts().filter(|start| start.returned.is_none()).count());
        starts().for_each(|start| spend.absorb(&start.spend()));
        let results =
            episode.columns.iter().map(|column| (column, starts().filter_map(|start| start.results.get(column)).sum()));
        let state = match (&episode.parent, starts().next().and_then(|root| root.last.as_ref()?.estimate.as_ref())) {
            (Some(_), _) => format!("{running} running, {} ended", starts().count() - running),
            (None, _) if summary.is_paused => "paused until `openchia next`".into(),
            (None, estimate) => {
                estimate.map_or("running".into(), |it| format!("the next adds up to {:.3}", it.credit.high))
            }
        };
        let work = work(starts().map(|start| start.units).sum(), results, spend);
        (openchia_protocol::episode::depth(declared, episode), format!("{}: {work}; {state}", episode.local_id))
    };
    drawn(declared.iter().map(line).collect()).join("\n")
}
