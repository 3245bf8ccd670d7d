//! `replay` and `resume`.

use std::path::PathBuf;

use clap::Args;
use openchia::{
    Error,
    package::Package,
    run::again::Earlier,
    store::{StoredRun, key, verify::Evidence},
    terminal::{aside, escape_json, escape_lines, note},
};

use super::{
    Exit, Shell,
    console::console,
    run::{Launch, admit_or_ask},
    verify::Subject,
};

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    subject: Subject,
    /// Run this code against the record, in place of the package that made it
    #[arg(long)]
    package: Option<PathBuf>,
    #[command(flatten)]
    launch: Launch,
}

#[derive(Args)]
pub struct Resume {
    /// A run's id, the start of one, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Send a POST again that left before and got no answer
    #[arg(long)]
    resend: bool,
    /// Pause after each new round until `openchia next`
    #[arg(long)]
    step: bool,
    #[command(flatten)]
    launch: Launch,
}

impl Replay {
    pub async fn run(self, shell: &Shell) -> Exit {
        let Shell { home, config, .. } = shell;
        let earlier = Earlier::open(home, Evidence::find(home, &self.subject.run)?, &self.subject.trust.keys(shell)?)?;
        let package = match &self.package {
            Some(changed) => Package::find(home, config, &self.launch.place.site()?, changed).await?,
            None => earlier.package(home)?,
        };
        let request = earlier.replay(home, config, package, self.launch.place.site()?).await?;
        let recording = request.again.as_ref().expect("it is a replay").record.clone();
        let mut console = console(self.launch.quiet)?;
        console.stdin = earlier.stdin()?;
        let sealed = self.launch.run(shell, request, console).await?;

        let comparison = earlier.compare(&recording, &sealed.summary);
        if shell.json {
            aside(escape_json(&serde_json::json!(comparison).to_string()));
        } else {
            if let Some(divergence) = &comparison.divergence {
                note(format!("the replay diverged: {}", divergence.what));
                divergence.diff.lines().for_each(|line| aside(format_args!("  {}", escape_lines(line))));
            }
            let requests =
                if comparison.divergence.is_none() { "every request matched" } else { "the requests differ" };
            let results = if comparison.differences.is_empty() {
                "the outputs are the same".into()
            } else {
                comparison.differences[..comparison.differences.len().min(10)].join("; ")
            };
            note(format!("against run {}: {requests}; {results}", earlier.started().run));
        }
        let is_same = comparison.divergence.is_none() && comparison.differences.is_empty();
        Ok(if is_same { sealed.ending.exit_code } else { sealed.ending.exit_code.max(1) })
    }
}

impl Resume {
    pub async fn run(self, shell: &Shell) -> Exit {
        let Shell { home, config, .. } = shell;
        let trusted = key::trusted(home, config, &[])?;
        let earlier = Earlier::open(home, Evidence::of_run(&StoredRun::find(home, &self.run)?)?, &trusted)?;
        let admitted = admit_or_ask(
            shell,
            &self.launch.place.site()?,
            earlier.package(home)?,
            earlier.has_args()?,
            earlier.budget(),
        )
        .await?;
        let mut request = earlier.resume(home, config, admitted, self.launch.place.site()?, self.resend).await?;
        let mut console = console(self.launch.quiet)?;
        request.step = self.step.then(|| config.host.pause_ceiling());
        match earlier.stdin()? {
            Some(recorded) if earlier.has_whole_stdin() => console.stdin = Some(recorded),
            Some(_) if console.stdin.is_none() => {
                return Err(Error::input("the run ended before all of its stdin had arrived")
                    .next("pipe the same input to resume"));
            }
            _ => {}
        }
        Ok(self.launch.run(shell, request, console).await?.ending.exit_code)
    }
}
