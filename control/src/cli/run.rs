//! `run` and `exec`.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};
use openchia::{
    Error, Fault, Result,
    approval::{Terms, approve_edit},
    home::expand_tilde,
    launch::choice::{Choice, Site},
    package::{Admitted, OneOff, Package, admit, snapshot},
    run::{self, Console, Request, Sealed, deliver},
    store::{blobs::Blobs, gc},
    workspace::Origin,
};
use openchia_broker::Purse;
use openchia_protocol::{limits::SomeLimits, text::Name, units::Usd};

use super::{
    Exit, Shell, approvals, background,
    console::{self, console},
    print, receipt,
};

pub const EXECUTOR_VARIABLE: &str = "OPENCHIA_RUN_EXECUTOR";

#[derive(Args)]
pub struct Run {
    /// A folder with an openchia.yaml, a package's id, or the start of one
    #[arg(default_value = ".")]
    package: PathBuf,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    launch: Launch,
    /// The most that the run's model calls may cost, in US dollars
    #[arg(long, value_name = "USD")]
    budget: Option<Usd>,
    /// Give it a writable copy of this git checkout at /workspace. Its changes come back as a patch
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Print the run's id, and let it go on in the background
    #[arg(long, short)]
    detach: bool,
    /// Pause after each of the root Episode's units until `openchia next`
    #[arg(long)]
    step: bool,
    /// Approve an edit of an approved folder without asking, if its authority has not widened
    #[arg(long)]
    approve: bool,
    /// Added to the package's command
    #[arg(last = true)]
    args: Vec<OsString>,
}

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    inputs: Inputs,
    /// Copy a file or folder into the working folder
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Install this from PyPI, or from npm if it starts with npm: or the command is node
    #[arg(long, value_name = "REQUIREMENT")]
    with: Vec<String>,
    /// Set memory, cpus, processes, time, scratch or output
    #[arg(long = "limit", value_name = "KEY=VALUE")]
    limits: Vec<String>,
    #[command(flatten)]
    launch: Launch,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
struct Inputs {
    /// Show a file or folder read-only at /inputs/NAME
    #[arg(long = "input", value_name = "NAME=PATH", value_parser = OsStringValueParser::new().try_map(input))]
    named: Vec<(Name, PathBuf)>,
}

#[derive(Args)]
pub struct Launch {
    /// Copy the outputs here; {run} stands for the run's id
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    pub place: Where,
    /// Print no receipt unless something went wrong
    #[arg(long, short)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct Where {
    /// auto, systemd, native, container or kubernetes
    #[arg(long, env = EXECUTOR_VARIABLE, default_value = "auto")]
    executor: Choice,
    /// Run in this image, unless the package names its own
    #[arg(long)]
    image: Option<String>,
}

impl Where {
    pub fn site(&self) -> openchia::Result<Site> {
        if self.image.is_some() && matches!(self.executor, Choice::Named(named) if !named.takes_an_image()) {
            return Err(openchia::Error::input("--image needs a container, and another executor was named")
                .next(format_args!("leave out --executor and {EXECUTOR_VARIABLE}, or --image")));
        }
        Ok(self.image.iter().cloned().fold(Site::new(self.executor), Site::with_image))
    }
}

fn input(text: OsString) -> Result<(Name, PathBuf), String> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
    let (name, path) = parts.next().zip(parts.next()).ok_or("write it as NAME=PATH, such as data=./data.csv")?;
    let path = PathBuf::from(OsStr::from_bytes(path));
    // Most shells leave a `~` after `=` alone.
    let path = expand_tilde(&path).unwrap_or(path);
    Ok((String::from_utf8_lossy(name).parse().map_err(|error| format!("{error}"))?, path))
}

impl Run {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (Shell { home, config, .. }, site) = (shell, self.launch.place.site()?);
        let (package, has_args) = (Package::find(home, config, &site, &self.package).await?, !self.args.is_empty());
        if self.approve
            && admit(home, config, package.clone(), has_args, self.budget)
                .is_err_and(|error| error.fault == Fault::Approval)
        {
            approve_edit(home, config, &site, &package).await?;
        }
        let admitted = admit_or_ask(shell, &site, package, has_args, self.budget).await?;
        let mut request = Request::prepare(home, config, admitted, site).await?;
        let mut console = console(self.launch.quiet)?;
        // Questions and installing come first, while there is a terminal for them.
        match background::detached_id() {
            Some(_) => console = background::leave_terminal(console)?,
            None if self.detach => return background::detach(shell),
            None => {}
        }
        request.command.extend(self.args);
        request.inputs = snapshot::inputs(home, config, &self.inputs.named)?;
        request.workspace = self.workspace.map(|folder| Origin::of(home, config, &folder, None)).transpose()?;
        (request.purse, request.step) = (Purse::new(self.budget), self.step.then(|| config.host.pause_ceiling()));
        Ok(self.launch.run(shell, request, console).await?.ending.exit_code)
    }
}

impl Exec {
    pub async fn run(self, shell: &Shell) -> Exit {
        let mut limits = SomeLimits::default();
        for limit in &self.limits {
            let unpaired =
                || Error::input(format_args!("`{limit}` is not KEY=VALUE")).next("write it like --limit memory=512MiB");
            let (key, value) = limit.split_once('=').ok_or_else(unpaired)?;
            key.trim().parse().and_then(|ceiling| limits.set(ceiling, value.trim())).map_err(Error::input)?;
        }
        let (Shell { home, config, .. }, site) = (shell, self.launch.place.site()?);
        let one_off = OneOff { command: self.command, files: self.files, limits, with: self.with, ..OneOff::default() };
        let admitted = admit_or_ask(shell, &site, one_off.package(home, config, &site).await?, false, None).await?;
        let inputs = snapshot::inputs(home, config, &self.inputs.named)?;
        let request =
            Request { command: one_off.command, inputs, ..Request::prepare(home, config, admitted, site).await? };
        Ok(self.launch.run(shell, request, console(self.launch.quiet)?).await?.ending.exit_code)
    }
}

pub async fn admit_or_ask(
    shell: &Shell,
    site: &Site,
    package: Package,
    has_args: bool,
    budget: Option<Usd>,
) -> Result<Admitted> {
    // Where approvers sign, a yes at this terminal would not count.
    let again = (print::has_a_person() && shell.config.host.approvers.is_none()).then(|| package.clone());
    match (admit(&shell.home, &shell.config, package, has_args, budget), again) {
        (Err(error), Some(package))
            if error.fault == Fault::Approval && approvals::review(shell, site, &package, Terms::default()).await? =>
        {
            admit(&shell.home, &shell.config, package, has_args, budget)
        }
        (other, _) => other,
    }
}

impl Launch {
    /// A guess from the raw arguments. A wrong one only wastes a head start.
    pub fn likely_executor() -> Option<Choice> {
        let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--");
        let words: Vec<_> = words.flat_map(|word| word.splitn(2, '=').map(String::from).collect::<Vec<_>>()).collect();
        let named = words.into_iter().skip_while(|word| word != "--executor").nth(1);
        named.or_else(|| std::env::var(EXECUTOR_VARIABLE).ok()).unwrap_or_default().parse().ok()
    }

    pub async fn run(&self, shell: &Shell, mut request: Request, mut console: Console) -> Result<Sealed> {
        request.id = background::detached_id().or(shell.supply.run_id()).unwrap_or(request.id);
        let episodes = &request.admitted.package.manifest.episodes;
        if !episodes.is_empty() && !self.quiet && background::detached_id().is_none() {
            console::show_episodes(&mut console, episodes.clone(), request.id.clone());
        }
        self.out.as_deref().map(deliver::check_folder).transpose()?;
        console::allow_many_files();
        let sealed = run::run(&shell.home, &shell.config, request, console, &shell.supply).await?;

        let folder = self.out.as_deref().map(|pattern| deliver::folder_for(pattern, &sealed.run.id));
        let deliver = |folder: &PathBuf| {
            deliver::deliver(&sealed.run.id, &sealed.summary.outputs, &Blobs::of_run(&sealed.run.folder)?, folder)
        };
        let delivered = folder.as_ref().map(deliver).transpose();
        receipt::print(shell, &sealed, folder.as_deref().filter(|_| delivered.is_ok()), self.quiet);
        // Outputs are the one content that waits in such a store, until it has been delivered.
        if delivered?.is_some() && shell.config.host.digests_only {
            gc::drop_content(&sealed.run)?;
        }
        Ok(sealed)
    }
}
