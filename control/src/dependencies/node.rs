//! Node's dependencies: `package.json` and `package-lock.json`.

use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};
use openchia_protocol::{
    Digest,
    dependencies::{Component, Ecosystem, Target},
};
use serde_json::{Map, Value, json};

use super::{Lock, Workshop, read_inside, registries, step::Reach};
use crate::{Error, Result, home::write_whole, terminal::note, yaml};

pub const FILE: &str = "package.json";
pub const LOCK_FILE: &str = "package-lock.json";
/// All of `package.json` that npm is shown. Its scripts are the package's code, and are not run.
const KEPT: [&str; 6] = [
    "dependencies",
    "devDependencies",
    "optionalDependencies",
    "peerDependencies",
    "peerDependenciesMeta",
    "overrides",
];
const NODE: Ecosystem = Ecosystem::Node;

fn read_object(folder: &Path, name: &str) -> Result<Option<Map<String, Value>>> {
    let parse = |text: String| {
        serde_json::from_str(&text)
            .map_err(|error| yaml::problem(&folder.join(name), &text, Some(error.line()), &error.to_string()))
    };
    read_inside(folder, name)?.map(parse).transpose()
}

fn kept(mut object: Map<String, Value>) -> Map<String, Value> {
    object
        .retain(|key, value| KEPT.contains(&key.as_str()) && value.as_object().is_some_and(|named| !named.is_empty()));
    object
}

fn declared(folder: &Path) -> Result<Map<String, Value>> {
    let declared = kept(read_object(folder, FILE)?.unwrap_or_default());
    let wanted = KEPT[..4].iter().filter_map(|key| declared.get(*key)?.as_object()).flatten();
    for (name, range) in wanted {
        let range = range.as_str().unwrap_or(":");
        if range.contains([':', '/']) && !range.starts_with("npm:") {
            return Err(not_from_a_registry(FILE, name));
        }
    }
    Ok(declared)
}

fn not_from_a_registry(file: &str, name: &str) -> Error {
    Error::input(format_args!("{file} has {name} without a registry and a hash"))
        .next("copy its code into the package, or set `dependencies: none` in openchia.yaml")
}

/// A `package.json` for names such as `zod` and `@scope/name@^2`.
pub fn declare(wanted: &[&str]) -> String {
    let split = |text: &&str| {
        let (name, range) = text.rsplit_once('@').filter(|(name, _)| !name.is_empty()).unwrap_or((text, "latest"));
        (name.to_owned(), Value::from(range))
    };
    format!("{:#}\n", json!({"dependencies": wanted.iter().map(split).collect::<Map<_, _>>()}))
}

pub fn read_lock(folder: &Path) -> Result<Option<Lock>> {
    let Some(mut file) = read_object(folder, LOCK_FILE)? else { return Ok(None) };
    let Some(Value::Object(mut packages)) = file.remove("packages") else {
        return Err(Error::input(format_args!("{LOCK_FILE} is from an npm before 7"))
            .next("run `npm install --package-lock-only`"));
    };
    let mut components = Vec::new();
    for (place, entry) in &mut packages {
        let Some(entry) = entry.as_object_mut() else { return Err(not_from_a_registry(LOCK_FILE, place)) };
        if place.is_empty() {
            *entry = kept(std::mem::take(entry));
            continue;
        }
        let text = |key: &str| entry.get(key).and_then(Value::as_str);
        let name = text("name").or(place.rsplit("node_modules/").next()).unwrap_or_default();
        let hash = |word: &str| {
            let (kind, digest) = word.split_once('-')?;
            Some(format!("{kind}:{}", hex::encode(BASE64_STANDARD.decode(digest).ok()?)))
        };
        let hashes: Vec<_> = text("integrity").unwrap_or_default().split_whitespace().filter_map(hash).collect();
        let is_inside = place.starts_with("node_modules/") && !place.split('/').any(|part| part == "..");
        let is_fetched = text("resolved").is_none_or(|url| url.starts_with("http")) && !entry.contains_key("link");
        if !is_inside || !is_fetched || (hashes.is_empty() && !entry.contains_key("inBundle")) {
            return Err(not_from_a_registry(LOCK_FILE, name));
        }
        components.push(Component {
            ecosystem: NODE,
            name: name.into(),
            version: text("version").unwrap_or_default().into(),
            hashes,
        });
        // npm reads its default registry's address as "the one in use". Any other would be a mirror's.
        if !text("resolved").is_some_and(registries::is_at_default_npm) {
            entry.shift_remove("resolved");
        }
    }
    Lock::new(
        NODE,
        components,
        json!({"project": declared(folder)?, "lock": {"lockfileVersion": 3, "packages": packages}}),
    )
}

pub async fn lock(shop: &Workshop<'_>, source: &Path) -> Result<()> {
    if source.join(LOCK_FILE).exists() {
        return Ok(());
    }
    let project = declared(source)?;
    if project.is_empty() {
        return Ok(());
    }
    note("resolving the node dependencies, once");
    let (lock, _) = shop.step::<Value>(NODE, "resolve", &json!({"project": project}), &[], Reach::Registries).await?;
    write_whole(&source.join(LOCK_FILE), format!("{lock:#}\n").as_bytes(), 0o644)
}

pub async fn install(shop: &Workshop<'_>, lock: &Lock, foreign: Option<&Target>) -> Result<Digest> {
    let mut job = lock.job.clone();
    job["foreign"] = json!(foreign);
    let (scripted, fetched): (Vec<String>, _) = shop.step(NODE, "fetch", &job, &[], Reach::Registries).await?;
    match (scripted.first(), foreign) {
        (None, _) => Ok(fetched),
        (Some(_), None) => Ok(shop.step::<Value>(NODE, "build", &job, &[fetched], Reach::Nothing).await?.1),
        (Some(name), Some(target)) => {
            Err(Error::input(format_args!("{name} has an install script, which must run on {target} itself"))
                .next("build the package on that platform"))
        }
    }
}
