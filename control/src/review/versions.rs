//! What changed between two versions of a package: authority, dependencies and code.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    io::Read,
    path::Path,
};

use openchia_protocol::{
    Digest,
    episode::HandoffType,
    limits::{Ceiling, SomeLimits},
    manifest::{Authority, Part, Slot},
    rule::{Method, Rule},
    tree::Node,
};
use serde::Serialize;
use serde_json::json;

use super::difference::MAX_BYTES;
use crate::{Result, dependencies, package::Package};

#[derive(Serialize)]
pub struct Versions {
    pub from: Digest,
    pub to: Digest,
    /// What widens comes first.
    pub authority: Vec<Change>,
    pub dependencies: Vec<String>,
    pub code: Vec<FileChange>,
}

#[derive(Serialize)]
pub struct Change {
    pub widens: bool,
    pub what: String,
}

#[derive(Serialize)]
pub struct FileChange {
    pub path: String,
    pub what: &'static str,
    pub diff: String,
}

/// Without `with_lines` each file's diff is left empty, since a large one can take a second.
pub fn compare(old: &Package, new: &Package, with_lines: bool) -> Result<Versions> {
    let (authority, dependencies) = (of_authority(old, new), of_dependencies(old, new)?);
    Ok(Versions { from: old.id, to: new.id, authority, dependencies, code: of_code(old, new, with_lines) })
}

/// Every key of either map, with its value in each.
fn paired<'a, K: Ord, V>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (&'a K, Option<&'a V>, Option<&'a V>)> {
    old.keys().chain(new.keys()).collect::<BTreeSet<_>>().into_iter().map(|key| (key, old.get(key), new.get(key)))
}

fn joined(items: impl IntoIterator<Item: Display>) -> String {
    let text = items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if text.is_empty() { "none".into() } else { text }
}

#[derive(Default)]
struct Changes(Vec<Change>);

impl Changes {
    fn say(&mut self, widens: bool, what: impl Display) {
        self.0.push(Change { widens, what: what.to_string() });
    }

    fn field(&mut self, name: impl Display, old: impl Display, new: impl Display, widens: bool) {
        let (old, new) = (old.to_string(), new.to_string());
        if old != new {
            self.say(widens, format_args!("{name}: {old} -> {new}"));
        }
    }

    fn amount<T: Display + PartialOrd>(&mut self, name: impl Display, old: T, new: T) {
        self.field(name, &old, &new, new > old);
    }

    fn limits(&mut self, place: &str, old: &SomeLimits, new: &SomeLimits) {
        let [old, new] = [old, new].map(|limits| limits.settle(&SomeLimits::default()));
        let raised = SomeLimits::from(new).above(&old.into());
        for ceiling in Ceiling::ALL.iter().copied() {
            let widens = raised.iter().any(|excess| excess.ceiling == ceiling);
            self.field(format_args!("{place}limit {ceiling}"), old.describe(ceiling), new.describe(ceiling), widens);
        }
    }

    fn part(&mut self, place: &str, old: Option<&Part<'_>>, new: Option<&Part<'_>>) {
        let nothing = Authority::default();
        self.authority(place, old.map_or(&nothing, |old| &old.authority), new.map_or(&nothing, |new| &new.authority));
        self.limits(
            place,
            &old.map(|old| old.limits).unwrap_or_default(),
            &new.map(|new| new.limits).unwrap_or_default(),
        );
        let at = |key| format!("{place}{key}");
        match (old.and_then(|old| old.episode), new.and_then(|new| new.episode)) {
            (None, None) => {}
            (None, Some(new)) => self.say(true, format_args!("{place}new below {}", joined(&new.parent))),
            (Some(_), None) => self.say(false, format_args!("{place}gone")),
            (Some(old), Some(new)) => {
                self.field(at("parent"), joined(&old.parent), joined(&new.parent), true);
                self.amount(at("max_units"), old.max_units, new.max_units);
                self.amount(at("max_parallel"), old.parallel(), new.parallel());
                self.amount(at("grace"), old.grace, new.grace);
                self.amount(at("workspace"), old.workspace, new.workspace);
                let (was, now) = (old.method(), new.method());
                self.field(at("columns"), joined(&was.columns), joined(&now.columns), true);
                self.field(at("rarefaction"), json!(was.rarefaction), json!(now.rarefaction), true);
                self.field(at("continuation"), json!(was.continuation), json!(now.continuation), true);
                self.field(at("receives"), describe_handoff(&old.receives), describe_handoff(&new.receives), true);
                self.field(at("returns"), describe_handoff(&old.returns), describe_handoff(&new.returns), true);
                self.field(
                    at("goal"),
                    json!([old.goal, old.unit, old.result]),
                    json!([new.goal, new.unit, new.result]),
                    false,
                );
            }
        }
    }

    fn authority(&mut self, place: &str, old: &Authority, new: &Authority) {
        let [old_rules, new_rules] =
            [old, new].map(|it| it.rules.iter().map(|rule| (&rule.name, rule)).collect::<BTreeMap<_, _>>());
        for (name, old, new) in paired(&old_rules, &new_rules) {
            let place = format!("{place}rule {name}");
            match (old, new) {
                (Some(old), Some(new)) => self.rule(&place, old, new),
                (_, Some(new)) => self.say(true, format_args!("{place} is new: {}", describe_rule(new))),
                _ => self.say(false, format_args!("{place} is gone")),
            }
        }
        for (name, old, new) in paired(&old.models, &new.models) {
            let place = format!("{place}slot {name}");
            match (old, new) {
                (Some(old), Some(new)) => self.slot(&place, old, new),
                (_, Some(new)) => self.say(true, format_args!("{place} is new: {}", describe_slot(new))),
                _ => self.say(false, format_args!("{place} is gone")),
            }
        }
    }

    fn rule(&mut self, place: &str, old: &Rule, new: &Rule) {
        let at = |key| format!("{place}, {key}");
        let reaches_more =
            new.path_prefix.iter().any(|path| !old.path_prefix.iter().any(|prefix| path.starts_with(prefix)));
        self.field(at("host"), old.endpoint(), new.endpoint(), true);
        self.field(at("path_prefix"), joined(&old.path_prefix), joined(&new.path_prefix), reaches_more);
        self.field(
            at("methods"),
            joined(&old.methods),
            joined(&new.methods),
            new.methods.iter().any(|it| !old.methods.contains(it)),
        );
        self.field(at("credential"), joined(&old.credential), joined(&new.credential), new.credential.is_some());
        self.amount(at("allow_encoded_slash"), old.allow_encoded_slash, new.allow_encoded_slash);
        self.amount(at("max_requests"), old.max_requests, new.max_requests);
        self.amount(at("max_request_bytes"), old.max_request_bytes, new.max_request_bytes);
        self.amount(at("max_response_bytes"), old.max_response_bytes, new.max_response_bytes);
    }

    fn slot(&mut self, place: &str, old: &Slot, new: &Slot) {
        let at = |key| format!("{place}, {key}");
        self.amount(at("max_calls"), old.max_calls, new.max_calls);
        self.amount(at("max_tokens"), old.max_tokens, new.max_tokens);
        self.field(
            at("max_usd"),
            joined(old.max_usd),
            joined(new.max_usd),
            new.max_usd.is_none_or(|most| old.max_usd.is_some_and(|was| most > was)),
        );
        self.field(at("aliases"), joined(&old.aliases), joined(&new.aliases), false);
    }
}

pub fn describe_rule(rule: &Rule) -> String {
    let places = joined(rule.path_prefix.iter().map(|prefix| format!("https://{}{prefix}", rule.endpoint())));
    let credential = rule.credential.as_ref().map(|name| format!(" with the credential `{name}`")).unwrap_or_default();
    let writes =
        if rule.methods.contains(&Method::Post) { " (may write, though its author calls it read-only)" } else { "" };
    let slash = if rule.allow_encoded_slash { "; allows %2F" } else { "" };
    let Rule { max_requests, max_response_bytes, .. } = rule;
    format!(
        "{}{writes} {places}{credential}; requests: {max_requests}, of up to {max_response_bytes}{slash}",
        joined(&rule.methods)
    )
}

pub fn describe_handoff(handoff: &HandoffType) -> String {
    let HandoffType { artifacts, measurements, states, flags, columns } = handoff;
    let kinds = [("artifact", artifacts), ("measurement", measurements), ("flag", flags), ("ids of", columns)];
    let plain = kinds.into_iter().flat_map(|(kind, names)| names.iter().map(move |name| format!("{kind} {name}")));
    joined(plain.chain(states.iter().map(|(name, tokens)| format!("state {name} ({})", joined(tokens)))))
}

pub fn describe_slot(slot: &Slot) -> String {
    let money = slot.max_usd.map_or("no dollar cap".into(), |most| format!("${most}"));
    format!("{} calls, {} tokens, {money}", slot.max_calls, slot.max_tokens)
}

/// When in doubt, a change widens.
pub fn of_authority(old_package: &Package, new_package: &Package) -> Vec<Change> {
    let (old, new, mut changes) = (&old_package.manifest, &new_package.manifest, Changes::default());
    let [old_parts, new_parts] =
        [old, new].map(|it| it.parts().map(|part| (part.episode.map(|it| &it.local_id), part)).collect());
    for (id, old, new) in paired(&old_parts, &new_parts) {
        changes.part(&id.map(|id| format!("Episode {id}, ")).unwrap_or_default(), old, new);
    }
    let image =
        |package: &Package| joined(package.image.iter().map(|image| format!("{} {}", image.reference, image.digest)));
    changes.field("image", image(old_package), image(new_package), true);
    changes.amount("accepts_args", old.accepts_args, new.accepts_args);
    changes.field("pin_runtime", old.pin_runtime, new.pin_runtime, old.pin_runtime);
    for check in old.checks.iter().filter(|check| !new.checks.contains(check)) {
        changes.say(true, format_args!("check {} is changed or gone", check.name));
    }
    changes.0.sort_by_key(|change| !change.widens);
    changes.0
}

fn of_dependencies(old: &Package, new: &Package) -> Result<Vec<String>> {
    let by_name = |package| -> Result<_> {
        let mut named = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
        for component in dependencies::locks(package)?.into_iter().flat_map(|lock| lock.components) {
            let (versions, hashes) = named.entry((component.ecosystem, component.name)).or_default();
            versions.insert(component.version);
            hashes.extend(component.hashes);
        }
        Ok(named)
    };
    let (old, new) = (by_name(old)?, by_name(new)?);
    let changed = paired(&old, &new).filter(|(_, old, new)| old != new).map(|((ecosystem, name), old, new)| {
        let [was, now] = [old, new].map(|found| joined(found.into_iter().flat_map(|(versions, _)| versions)));
        let what = if was == now { format!("{now}, with OTHER HASHES") } else { format!("{was} -> {now}") };
        format!("{ecosystem} {name}: {what}")
    });
    Ok(changed.collect())
}

fn of_code(old: &Package, new: &Package, with_lines: bool) -> Vec<FileChange> {
    let text = |package: &Package, path: &Path, node: Option<&Node>| match node {
        Some(Node::Link { target }) => Some(format!("a link to {}\n", target.display())),
        Some(Node::File { .. }) => {
            let mut bytes = Vec::new();
            std::fs::File::open(package.folder.join(path)).ok()?.take(MAX_BYTES + 1).read_to_end(&mut bytes).ok()?;
            (bytes.len() as u64 <= MAX_BYTES).then(|| String::from_utf8(bytes).ok())?
        }
        _ => Some(String::new()),
    };
    let is_content = |node: &&Node| **node != Node::Folder;
    let changed =
        paired(&old.tree.0, &new.tree.0).map(|(path, was, now)| (path, was.filter(is_content), now.filter(is_content)));
    let describe = |(path, was, now): (&std::path::PathBuf, Option<&Node>, Option<&Node>)| {
        let what = match (was, now) {
            (None, _) => "added",
            (_, None) => "removed",
            (Some(Node::File { executable: was, .. }), Some(Node::File { executable, .. })) if was != executable => {
                "changed, with its mode"
            }
            _ => "changed",
        };
        let diff = || match text(old, path, was).zip(text(new, path, now)) {
            _ if dependencies::LOCK_FILES.iter().any(|lock| path == Path::new(lock)) => {
                "(a lock: see the dependencies)\n".into()
            }
            Some((was, now)) => super::difference::unified(&was, &now),
            None => "(not text, or over 4MiB)\n".into(),
        };
        FileChange { path: path.to_string_lossy().into(), what, diff: if with_lines { diff() } else { String::new() } }
    };
    changed.filter(|(_, was, now)| was != now).map(describe).collect()
}
