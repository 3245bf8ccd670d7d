//! Runs one step of `steps.py` or `steps.cjs` in a sandbox, and keeps the files that it leaves.

use std::{collections::BTreeMap, fs, io::Cursor, sync::Arc};

use openchia_protocol::{
    Digest,
    dependencies::Ecosystem,
    evidence::{Input, Output, Status},
    limits::SomeLimits,
    manifest::Manifest,
    tree::{Node, Tree},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{interpreter, registries};
use crate::{
    Error, Result,
    config::Config,
    home::Home,
    launch::{Supply, choice::Site},
    package::{Admitted, ImageLock, Package, snapshot},
    run::{self, Console, Request, Sealed},
    store::blobs::Blobs,
    terminal::Ticker,
};

/// Where a step leaves its answer, and the folder whose files are kept.
const ANSWER: &str = "answer.json";
const MADE: &str = "made/";

/// What a package's dependencies are made with.
pub struct Workshop<'a> {
    pub home: &'a Home,
    pub config: &'a Config,
    pub site: &'a Site,
    pub manifest: &'a Manifest,
    pub image: Option<&'a ImageLock>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Registries,
    Nothing,
}

#[derive(Deserialize)]
struct Answer<T> {
    value: T,
    /// Only regular files are outputs, so links travel as a list.
    links: BTreeMap<String, String>,
}

impl<'a> Workshop<'a> {
    pub fn for_package(home: &'a Home, config: &'a Config, site: &'a Site, package: &'a Package) -> Self {
        Self { home, config, site, manifest: &package.manifest, image: package.image.as_ref() }
    }

    /// Returns the step's answer, and the snapshot of what it made. It sees `inputs` as `/inputs/0` and so on.
    pub(super) async fn step<T: DeserializeOwned>(
        &self,
        ecosystem: Ecosystem,
        step: &str,
        job: &Value,
        inputs: &[Digest],
        reach: Reach,
    ) -> Result<(T, Digest)> {
        let (mut config, mut job, mut rules) = (self.config.clone(), job.clone(), Vec::new());
        if reach == Reach::Registries {
            let access = registries::access(self.config, ecosystem)?;
            (job["registries"], rules, config.broker) =
                (json!(access.registries), access.rules, Arc::new(access.settings));
        }
        config.host.digests_only = true;
        let home = self.home.for_steps();
        let mut package = self.package(ecosystem, step)?;
        package.manifest.egress_allowlist = rules;
        let mut request = Request::new(Admitted::of_our_own(package, &config), self.site.clone());
        request.is_elastic = true;
        let input = |(index, snapshot): (usize, &Digest)| Input {
            name: index.to_string().parse().expect("it is a name"),
            snapshot: *snapshot,
            file: None,
            bytes: 0,
        };
        request.inputs = inputs.iter().enumerate().map(input).collect();
        let ticker = Ticker::new(format!("{ecosystem}, {step}"));
        let console = Console {
            stdin: Some(Box::new(Cursor::new(job.to_string()))),
            stdout: Box::new(ticker.clone()),
            stderr: Box::new(ticker.clone()),
            ..Console::unattended()
        };
        let sealed = Box::pin(run::run(&home, &config, request, console, &Supply::default())).await?;
        let made = match sealed.refusal {
            Some(refusal) => Err(refusal),
            None if sealed.ending.status == Status::Succeeded => self.keep(&sealed),
            None => Err(failure(ecosystem, step, &sealed, &ticker.last_lines())),
        };
        let _ = fs::remove_dir_all(&sealed.run.folder);
        made
    }

    fn package(&self, ecosystem: Ecosystem, step: &str) -> Result<Package> {
        let (flag, file, source) = match ecosystem {
            Ecosystem::Python => ("-I", "steps.py", include_str!("steps.py")),
            Ecosystem::Node => ("--no-warnings", "steps.cjs", include_str!("steps.cjs")),
        };
        let limits: SomeLimits = serde_json::from_value(
            json!({"memory": "16GiB", "scratch": "16GiB", "output": "16GiB", "cpus": 4, "processes": 2048}),
        )
        .expect("they are limits");
        let mut package = Package::of_our_own(self.home, file, source)?;
        package.manifest.command = [interpreter(self.manifest, ecosystem), flag, file, step].map(Into::into).into();
        package.manifest.limits = limits;
        package.image = self.image.cloned();
        package.companions.extend((ecosystem == Ecosystem::Node && step != "probe").then(|| "npm".into()));
        Ok(package)
    }

    /// Nothing is stored unless all of it is there, and no link leaves it.
    fn keep<T: DeserializeOwned>(&self, sealed: &Sealed) -> Result<(T, Digest)> {
        let (blobs, outputs) = (Blobs::of_run(&sealed.run.folder)?, &sealed.summary.outputs);
        let broken = |what: &dyn std::fmt::Display| {
            Error::input(format_args!("installing left {what}")).next("bring that dependency in an image")
        };
        let answer = outputs.iter().find(|output| output.path == ANSWER).ok_or_else(|| broken(&"no answer"))?;
        let Answer { value, links } = serde_json::from_reader(std::io::BufReader::new(blobs.open(answer.content)?))
            .map_err(|error| broken(&format_args!("an unreadable answer: {error}")))?;
        let files = outputs.iter().filter_map(|Output { path, executable, content }| {
            Some((path.strip_prefix(MADE)?.to_owned(), Node::File { digest: content.digest, executable: *executable }))
        });
        let mut tree = Tree::default();
        for (path, node) in
            files.chain(links.into_iter().map(|(path, target)| (path, Node::Link { target: target.into() })))
        {
            tree.add_with_folders(path.as_str().into(), node)
                .ok_or_else(|| broken(&format_args!("{path}, which escapes its folder")))?;
        }
        Ok((value, snapshot::restore(self.home, "the installed dependencies".as_ref(), tree, &blobs)?))
    }
}

fn failure(ecosystem: Ecosystem, step: &str, sealed: &Sealed, last_lines: &str) -> Error {
    let denied = sealed.summary.denials.first().map(|denials| &denials.request);
    let unreachable = sealed.summary.hosts.iter().find(|(_, traffic)| traffic.failed == traffic.requests);
    let next = match (denied, unreachable, step) {
        (Some(request), _, "build" | "install") => {
            format!(
                "builds and install scripts have no network, and {request} was denied: use a prebuilt version, or an image"
            )
        }
        (Some(request), ..) => format!(
            "{request} was denied: if the registry keeps its files there, add the host to openchia.registries.downloads"
        ),
        (_, Some((host, _)), _) => {
            format!("{host} did not answer: check the network, and openchia.registries in config.yaml")
        }
        _ => {
            "correct that dependency, or delete the lock to resolve again; `dependencies: none` installs nothing".into()
        }
    };
    let reason = sealed.ending.reason.as_ref().map(|reason| format!(" {reason}")).unwrap_or_default();
    Error::input(format_args!("the {ecosystem} dependencies failed at `{step}`:{reason}\n{last_lines}")).next(next)
}
