//! The operations that build packages and start runs.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use openchia_broker::Purse;
use openchia_protocol::{keywords, limits::SomeLimits, text::Name, units::Usd};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Problem, ProblemKind, Service,
    reading::{RunState, Seconds, Wait},
};
use crate::{
    Error,
    approval::waiting,
    config::Config,
    package::{OneOff, Package, admit, snapshot},
    review::package::PackageView,
    run::Request,
    threads::on_own_thread,
    workspace::Origin,
};

/// The kernel's limit on one argument. Shorter code is one, so that a warm container can run it.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;

keywords!(Language, "a language" { Python = "python", Node = "node", Shell = "shell" });

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// Source code to run. Give this or `command`.
    code: Option<String>,
    /// Of `code`: python (the default), node or shell.
    language: Option<String>,
    /// A program and its arguments.
    #[serde(default)]
    command: Vec<String>,
    /// Text files to start with, by relative path.
    #[serde(default)]
    files: BTreeMap<String, String>,
    stdin: Option<String>,
    /// Host files or folders below the roots, by name. Each appears read-only at /inputs/NAME.
    #[serde(default)]
    inputs: BTreeMap<String, String>,
    /// Requirements to install, if the operator allows it. `npm:` comes before those for npm.
    #[serde(default)]
    with: Vec<String>,
    /// Such as {"time": "30s", "memory": "512MiB"}.
    #[serde(default)]
    limits: BTreeMap<String, String>,
    /// How long to wait for it to end: 30 seconds unless given.
    wait: Option<Seconds>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Build {
    /// A folder below the roots.
    path: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfPackage {
    /// A package's id, or the start of one.
    package: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ask {
    /// A package's id, or the start of one.
    package: String,
    /// What it is for, for the approver.
    note: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// A package's id, or the start of one.
    package: String,
    #[serde(default)]
    args: Vec<String>,
    stdin: Option<String>,
    /// Host files or folders below the roots, by name. Each appears read-only at /inputs/NAME.
    #[serde(default)]
    inputs: BTreeMap<String, String>,
    /// A git checkout below the roots. The changes to its copy are the output changes.patch.
    workspace: Option<String>,
    /// The most that its model calls may cost, in dollars, such as "0.50".
    budget: Option<String>,
    /// Pause after each round of an Episode tree.
    #[serde(default)]
    step: bool,
    /// How long to wait for it to end or pause: not at all unless given.
    wait: Option<Seconds>,
}

impl Exec {
    fn one_off(&mut self) -> Result<OneOff, Error> {
        let mut limits = SomeLimits::default();
        for (key, value) in &self.limits {
            key.parse().and_then(|ceiling| limits.set(ceiling, value)).map_err(Error::input)?;
        }
        let (program, flag, file) = match self.language.as_deref().unwrap_or("python").parse().map_err(Error::input)? {
            Language::Python => ("python3", "-c", "main.py"),
            Language::Node => ("node", "-e", "main.js"),
            Language::Shell => ("sh", "-c", "main.sh"),
        };
        let command = match (self.code.take(), self.command.is_empty()) {
            (Some(code), true) if code.len() <= MAX_ARGUMENT_BYTES => vec![program.into(), flag.into(), code],
            (Some(code), true) if self.files.insert(file.into(), code.clone()).is_none() => {
                vec![program.into(), file.into()]
            }
            (None, false) => std::mem::take(&mut self.command),
            _ => return Err(Error::input("give `code` or `command`, and not both")),
        };
        let (command, contents) = (command.into_iter().map(Into::into).collect(), std::mem::take(&mut self.files));
        Ok(OneOff { command, contents, limits, with: std::mem::take(&mut self.with), ..OneOff::default() })
    }
}

impl Service {
    fn inputs(&self, named: &BTreeMap<String, String>) -> Result<Vec<(Name, PathBuf)>, Problem> {
        named.iter().map(|(name, path)| Ok((name.parse().map_err(Error::input)?, self.roots.resolve(path)?))).collect()
    }

    /// Does slow work with the store, where it holds up no other caller.
    pub(super) async fn aside<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl AsyncFnOnce(&Self, &Config) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let _turn = self.turns.acquire().await;
        let service = self.clone();
        on_own_thread(async move || Ok(work(&service, &service.config()?).await)).await?
    }

    fn package(&self, id: &str) -> Result<Package, Problem> {
        let missing = || Problem::new(ProblemKind::NotFound, "there is no package with that id: build it first");
        Package::by_prefix(&self.home, id)?.ok_or_else(missing)
    }

    pub(super) async fn exec(self: Arc<Self>, mut asked: Exec) -> Result<RunState, Problem> {
        let (one_off, inputs) = (asked.one_off()?, self.inputs(&asked.inputs)?);
        let run = self.submit(asked.stdin, async move |Self { home, site, .. }, config| {
            let admitted = admit(home, config, one_off.package(home, config, site).await?, false, None)?;
            Ok(Request {
                inputs: snapshot::inputs(home, config, &inputs)?,
                ..Request::prepare(home, config, admitted, site.clone()).await?
            })
        })?;
        self.wait_run(Wait { run, wait: asked.wait.or(Some(Seconds(30.0))) }).await
    }

    pub(super) async fn start_run(self: Arc<Self>, asked: Start) -> Result<RunState, Problem> {
        let Start { package, args, stdin, inputs, workspace, budget, step, wait } = asked;
        let budget: Option<Usd> = budget.map(|text| text.parse()).transpose().map_err(Error::input)?;
        let (inputs, has_args) = (self.inputs(&inputs)?, !args.is_empty());
        // Admitted now so that the caller hears at once, and again when its turn has come.
        let checked = self.aside(async move |service, config| {
            let admitted = admit(&service.home, config, service.package(&package)?, has_args, budget)?;
            Ok((admitted.package, workspace.map(|path| service.roots.workspace(&path)).transpose()?))
        });
        let (package, workspace) = checked.await?;
        let run = self.submit(stdin, async move |Self { home, site, .. }, config| {
            let mut request =
                Request::prepare(home, config, admit(home, config, package, has_args, budget)?, site.clone()).await?;
            request.command.extend(args.into_iter().map(Into::into));
            request.inputs = snapshot::inputs(home, config, &inputs)?;
            request.workspace = workspace.map(|folder| Origin::of(home, config, &folder, None)).transpose()?;
            Ok(Request { purse: Purse::new(budget), step: step.then(|| config.host.pause_ceiling()), ..request })
        })?;
        self.wait_run(Wait { run, wait }).await
    }

    pub(super) async fn build_package(self: Arc<Self>, Build { path }: Build) -> Result<PackageView, Problem> {
        self.aside(async move |Self { home, site, roots, .. }, config| {
            let package = Package::build(home, config, site, &roots.package(&path)?).await?;
            Ok(PackageView::of(home, config, site, &package).await?)
        })
        .await
    }

    pub(super) async fn show_package(
        self: Arc<Self>,
        OfPackage { package }: OfPackage,
    ) -> Result<PackageView, Problem> {
        self.aside(async move |service, config| {
            Ok(PackageView::of(&service.home, config, &service.site, &service.package(&package)?).await?)
        })
        .await
    }

    pub(super) async fn request_approval(self: Arc<Self>, Ask { package, note }: Ask) -> Result<PackageView, Problem> {
        self.aside(async move |service, config| {
            let package = service.package(&package)?;
            let view = PackageView::of(&service.home, config, &service.site, &package).await?;
            if view.approval.is_none() && !view.needs_approval.is_empty() {
                waiting::ask(&service.home, &package, note)?;
            }
            Ok(view)
        })
        .await
    }
}
