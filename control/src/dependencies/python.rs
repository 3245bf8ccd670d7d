//! Python's dependencies: `uv.lock`, `requirements.txt`, `pyproject.toml`, or a script's inline metadata.

use std::{collections::BTreeMap, fs, path::Path};

use openchia_protocol::{
    Digest,
    dependencies::{Component, Ecosystem, Layer, Target},
    manifest::Manifest,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Lock, Workshop, layers, read_inside,
    requirements::{self, Requirement, Requirements},
    step::Reach,
    target,
};
use crate::{
    Error, OnFile, Result,
    home::{if_present, write_whole},
    terminal::note,
    yaml,
};

pub const LOCK_FILE: &str = "openchia-python.lock";
pub const UV_LOCK_FILE: &str = "uv.lock";
const PROJECT_FILE: &str = "pyproject.toml";
const LOCK_HEADER: &str = "# openchia python lock";
/// A source distribution says what it needs only when it is built, so each costs resolving a round.
const MAX_SOURCE_BUILDS: usize = 64;
const PYTHON: Ecosystem = Ecosystem::Python;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Project {
    project: Dependencies,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Dependencies {
    dependencies: Vec<String>,
}

fn parse_toml<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let line = error.span().and_then(|span| text.get(..span.start)).map(|before| before.split('\n').count());
        yaml::problem(path, text, line, error.message())
    })
}

impl Dependencies {
    fn of_project(folder: &Path) -> Result<Vec<Requirement>> {
        let (text, path) = (read_inside(folder, PROJECT_FILE)?.unwrap_or_default(), folder.join(PROJECT_FILE));
        parse_toml::<Project>(&text, &path)?.project.parse(&path)
    }

    /// The `# /// script` blocks of the scripts that the commands name.
    fn of_scripts(folder: &Path, manifest: &Manifest) -> Result<Vec<Requirement>> {
        let mut found = Vec::new();
        let is_script = |word: &&String| word.ends_with(".py") && !word.starts_with('/') && !word.contains("..");
        for script in manifest.commands().flatten().filter(is_script).filter(|word| folder.join(word).is_file()) {
            let text = read_inside(folder, script)?.unwrap_or_default();
            let Some(start) = text.lines().position(|line| line.trim_end() == "# /// script") else { continue };
            let block = text.lines().skip(start + 1).take_while(|line| line.trim_end() != "# ///");
            // Blank lines stand in for what comes before, so that an error has the script's own line.
            let block = block
                .map_while(|line| line.strip_prefix('#'))
                .fold("\n".repeat(start + 1), |text, line| text + line + "\n");
            found.extend(parse_toml::<Self>(&block, &folder.join(script))?.parse(&folder.join(script))?);
        }
        Ok(found)
    }

    fn parse(self, path: &Path) -> Result<Vec<Requirement>> {
        let parse = |text: &String| {
            text.parse().map_err(|problem| Error::input(format_args!("{}: `{text}`: {problem}", path.display())))
        };
        self.dependencies.iter().map(parse).collect()
    }
}

fn declared(folder: &Path, manifest: &Manifest) -> Result<Requirements> {
    if let Some(listed) = Requirements::read(folder, requirements::FILE)?.filter(|listed| !listed.wanted.is_empty()) {
        return Ok(listed);
    }
    let mut wanted = [Dependencies::of_project(folder)?, Dependencies::of_scripts(folder, manifest)?].concat();
    wanted.sort();
    Ok(Requirements::of(wanted))
}

fn lines(requirements: &[Requirement]) -> Vec<String> {
    requirements.iter().map(ToString::to_string).collect()
}

/// The lock's first line, which tells whether it still answers what is declared.
fn header(declared: &Requirements) -> String {
    let digest = Digest::of(json!([declared.wanted, declared.constraints]).to_string());
    format!("{LOCK_HEADER} 1, resolved for {}", digest.short())
}

fn written_header(folder: &Path) -> Result<Option<String>> {
    let first = read_inside(folder, LOCK_FILE)?.and_then(|text| Some(text.lines().next()?.trim().to_owned()));
    if first.as_ref().and_then(|line| line.strip_prefix(LOCK_HEADER)).is_some_and(|rest| !rest.starts_with(" 1,")) {
        return Err(Error::input(format_args!("{LOCK_FILE} is in a format that this openchia does not know"))
            .next("upgrade it"));
    }
    Ok(first)
}

pub fn read_lock(folder: &Path, manifest: &Manifest) -> Result<Option<Lock>> {
    if let Some(text) = read_inside(folder, UV_LOCK_FILE)? {
        return parse_toml::<UvLock>(&text, &folder.join(UV_LOCK_FILE))?.flatten(&Dependencies::of_project(folder)?);
    }
    let exact = match written_header(folder)? {
        Some(_) => Requirements::read(folder, LOCK_FILE)?,
        // A package that was stored with no lock has no layer, whatever is in its files.
        None => declared(folder, manifest).ok().filter(Requirements::is_exact),
    };
    exact.map_or(Ok(None), |exact| of_pins(&exact.wanted))
}

/// The job of a lock is a graph of `needs`, from the empty name, whose markers the runtime evaluates.
fn of_pins(pins: &[Requirement]) -> Result<Option<Lock>> {
    let mut graph = Graph::default();
    for pin in pins {
        let Some(version) = pin.exact_version().filter(|_| !pin.hashes.is_empty()) else {
            return Err(Error::input(format_args!("{LOCK_FILE} has {} without an exact version and a hash", pin.name))
                .next("delete that file, and it is resolved again"));
        };
        let node = graph.pin(&pin.name, version, pin.hashes.clone());
        graph.needs.entry(String::new()).or_default().push((node, pin.marker.clone()));
    }
    graph.into_lock(&[])
}

#[derive(Default)]
struct Graph {
    pins: BTreeMap<String, Component>,
    needs: BTreeMap<String, Vec<(String, Option<String>)>>,
}

impl Graph {
    fn pin(&mut self, name: &str, version: &str, hashes: Vec<String>) -> String {
        let node = format!("{name}=={version}");
        self.pins
            .insert(node.clone(), Component { ecosystem: PYTHON, name: name.into(), version: version.into(), hashes });
        node
    }

    /// `wanted` is what the pins must satisfy.
    fn into_lock(self, wanted: &[Requirement]) -> Result<Option<Lock>> {
        let hashes: BTreeMap<_, _> = self.pins.iter().map(|(node, pin)| (node, &pin.hashes)).collect();
        let job = json!({"hashes": hashes, "needs": self.needs, "wanted": lines(wanted)});
        Lock::new(PYTHON, self.pins.into_values().collect(), job)
    }
}

#[derive(Deserialize)]
struct UvLock {
    version: u32,
    #[serde(default)]
    package: Vec<UvPackage>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct UvPackage {
    name: String,
    version: String,
    source: BTreeMap<String, String>,
    dependencies: Vec<UvNeed>,
    optional_dependencies: BTreeMap<String, Vec<UvNeed>>,
    dev_dependencies: BTreeMap<String, Vec<UvNeed>>,
    sdist: Option<UvArtifact>,
    wheels: Vec<UvArtifact>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UvNeed {
    name: String,
    version: Option<String>,
    marker: Option<String>,
    extra: Vec<String>,
}

#[derive(Deserialize)]
struct UvArtifact {
    hash: Option<String>,
}

impl UvLock {
    /// What `uv run` would install, but for the project itself, which is the package.
    fn flatten(&self, wanted: &[Requirement]) -> Result<Option<Lock>> {
        let refuse = |problem: String| Error::input(format_args!("{UV_LOCK_FILE} {problem}"));
        let is_root = |package: &&UvPackage| {
            ["virtual", "editable"].iter().any(|kind| package.source.get(*kind).is_some_and(|at| at == "."))
        };
        let root = self.package.iter().find(is_root).filter(|_| self.version == 1);
        let root = root.ok_or_else(|| refuse("is not version 1 of one project's lock".into()).next("run `uv lock`"))?;
        let mut named = BTreeMap::<_, Vec<_>>::new();
        self.package.iter().for_each(|package| named.entry(&package.name).or_default().push(package));

        let mut graph = Graph::default();
        let own = root.dependencies.iter().chain(root.dev_dependencies.get("dev").into_iter().flatten());
        let mut ahead: Vec<_> = own.map(|need| (String::new(), need)).collect();
        while let Some((from, need)) = ahead.pop() {
            let fits = |package: &&&UvPackage| need.version.as_ref().is_none_or(|version| *version == package.version);
            let package = named.get(&need.name).and_then(|packages| packages.iter().find(fits));
            let package = package.ok_or_else(|| refuse(format!("lacks {}", need.name)).next("run `uv lock`"))?;
            let mut nodes = Vec::new();
            if !is_root(package) {
                let hashes = package.sdist.iter().chain(&package.wheels).filter_map(|artifact| artifact.hash.as_ref());
                let line = hashes
                    .fold(format!("{}=={}", package.name, package.version), |line, hash| line + " --hash=" + hash);
                let pin = line
                    .parse::<Requirement>()
                    .ok()
                    .filter(|pin| !pin.hashes.is_empty() && package.source.contains_key("registry"));
                let pin = pin.ok_or_else(|| {
                    refuse(format!("has {} without a registry and a hash", package.name))
                        .next("copy its code into the package")
                })?;
                nodes.push((
                    graph.pin(&pin.name, pin.exact_version().unwrap_or_default(), pin.hashes.clone()),
                    &package.dependencies,
                ));
            }
            let extras = need.extra.iter().filter_map(|extra| package.optional_dependencies.get_key_value(extra));
            nodes.extend(
                extras.map(|(extra, needs)| (format!("{}[{extra}]=={}", package.name, package.version), needs)),
            );
            for (node, needs) in nodes {
                if !graph.needs.contains_key(&node) {
                    graph.needs.insert(node.clone(), Vec::new());
                    ahead.extend(needs.iter().map(|need| (node.clone(), need)));
                }
                graph.needs.entry(from.clone()).or_default().push((node, need.marker.clone()));
            }
        }
        if let Some(missing) = wanted.iter().find(|wanted| wanted.marker.is_none() && !named.contains_key(&wanted.name))
        {
            return Err(refuse(format!("lacks {}, which {PROJECT_FILE} names", missing.name)).next("run `uv lock`"));
        }
        graph.into_lock(wanted)
    }
}

#[derive(Deserialize)]
struct Resolution {
    /// Absent when the step stopped at a source distribution, which it left with its build tools.
    pins: Option<BTreeMap<String, Vec<String>>>,
}

pub async fn lock(shop: &Workshop<'_>, source: &Path) -> Result<()> {
    let file = source.join(LOCK_FILE);
    if source.join(UV_LOCK_FILE).exists() {
        return Ok(());
    }
    let (declared, written) = (declared(source, shop.manifest)?, written_header(source)?);
    if declared.is_exact() {
        // Ours answers requirements that are gone.
        let is_ours = written.is_some_and(|line| line.starts_with(LOCK_HEADER));
        return is_ours.then(|| if_present(fs::remove_file(&file)).on("remove", &file)).transpose().map(drop);
    }
    if written == Some(header(&declared)) {
        return Ok(());
    }

    let target = target::of_runtime(shop, PYTHON).await?;
    note(format!("resolving the python dependencies for {target}, once"));
    let before = Requirements::read(source, LOCK_FILE).ok().flatten().unwrap_or_default();
    let job = json!({"wanted": lines(&declared.wanted), "constraints": lines(&declared.constraints), "before": lines(&before.wanted)});
    let mut built = Vec::new();
    let (found, wheels) = loop {
        let (Resolution { pins }, fetched) = shop.step(PYTHON, "resolve", &job, &built, Reach::Registries).await?;
        match pins {
            Some(pins) => break (pins, fetched),
            None if built.len() == MAX_SOURCE_BUILDS => {
                return Err(Error::input(format_args!("more than {MAX_SOURCE_BUILDS} dependencies have no wheel"))
                    .next("lock them with uv"));
            }
            None => built.push(shop.step::<Value>(PYTHON, "build", &job, &[fetched], Reach::Nothing).await?.1),
        }
    };

    let mut pins = Vec::new();
    let mut text = header(&declared) + "\n# Written by `openchia build`. Delete it to take the newest versions.\n";
    for (pin, hashes) in found {
        let mut pin: Requirement =
            hashes.iter().fold(pin, |line, hash| line + " --hash=" + hash).parse().map_err(Error::input)?;
        // A hash that the author wrote is not widened to the version's other files.
        if let Some(own) = declared.wanted.iter().find(|own| own.name == pin.name && !own.hashes.is_empty()) {
            pin.hashes.clone_from(&own.hashes);
        }
        text += &pin.hashes.iter().fold(pin.to_string(), |line, hash| line + " \\\n    --hash=" + hash);
        text.push('\n');
        pins.push(pin);
    }
    pins.sort();
    // The wheels are at hand, unless the author's hashes have yet to be held against them.
    if let Some(lock) = of_pins(&pins)?.filter(|_| declared.wanted.iter().all(|own| own.hashes.is_empty())) {
        let snapshot = shop.step::<Value>(PYTHON, "install", &lock.job, &[wheels], Reach::Nothing).await?.1;
        layers::keep(shop.home, lock.digest(), Layer { ecosystem: PYTHON, lock: lock.digest(), target, snapshot })?;
    }
    write_whole(&file, text.as_bytes(), 0o644)
}

pub async fn install(shop: &Workshop<'_>, lock: &Lock, foreign: Option<&Target>) -> Result<Digest> {
    let mut job = lock.job.clone();
    job["foreign"] = json!(foreign);
    let fetched = shop.step::<Value>(PYTHON, "fetch", &job, &[], Reach::Registries).await?.1;
    Ok(shop.step::<Value>(PYTHON, "install", &job, &[fetched], Reach::Nothing).await?.1)
}
