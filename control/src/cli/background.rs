//! `run --detach`, and the commands that steer a run from another terminal.

use std::{
    env,
    io::{self, Read, Write},
    process::{Command, Stdio},
};

use clap::Args;
use openchia::{
    Error, Result,
    run::Console,
    store::{StoredRun, live, recovery},
    terminal::escape_lines,
};
use openchia_protocol::{evidence::Ending, units::Span};
use serde_json::json;

use super::{Exit, Shell, print, receipt};

/// Tells the copy that `--detach` starts which run it is.
const DETACHED: &str = "OPENCHIA_DETACHED_RUN";

#[derive(Args)]
pub struct Named {
    /// A run's id, the start of one, or `last`
    run: String,
}

#[derive(Args)]
pub struct Wait {
    /// A run's id, the start of one, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Give up after this long, with exit code 124, and leave it running
    #[arg(long)]
    timeout: Option<Span>,
}

pub fn detached_id() -> Option<String> {
    env::var(DETACHED).ok().filter(|id| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Starts this same command again on its own, and waits until its run can be found or it has said why not.
pub fn detach(shell: &Shell) -> Exit {
    let id = openchia::home::random_id();
    let mut copy = Command::new(env::current_exe()?);
    copy.args(env::args_os().skip(1))
        .env(DETACHED, &id)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut said = Vec::new();
    #[allow(clippy::zombie_processes, reason = "it is meant to outlive this process")]
    copy.spawn()?.stderr.expect("it is piped").read_to_end(&mut said)?;
    String::from_utf8_lossy(&said).lines().try_for_each(|line| writeln!(io::stderr(), "{}", escape_lines(line)))?;
    if !StoredRun::at(&shell.home, &id).journal_file().exists() {
        return Ok(Ending::OUR_FAILURE);
    }
    print::either(shell.json, &json!({"run": id}), id.clone())
}

/// In the detached copy: leaves the terminal's session now, and lets go of the first process once the run has begun.
pub fn leave_terminal(console: Console) -> Result<Console> {
    nix::unistd::setsid().map_err(io::Error::from)?;
    let nowhere = std::fs::File::options().write(true).open("/dev/null")?;
    let started = move || nix::unistd::dup2_stderr(nowhere).unwrap_or_default();
    Ok(Console { started: Some(Box::new(started)), stops: console.stops, ..Console::unattended() })
}

impl Named {
    pub async fn stop(self, shell: &Shell) -> Exit {
        let run = StoredRun::find(&shell.home, &self.run)?;
        let was_live = live::stop(&shell.home, &run.id).await?;
        recovery::recover(&shell.home, &shell.config).await?;
        let status = run.summary()?.ended.map(|(_, ending)| ending.status);
        let said = format!(
            "run {} {}: {}",
            run.id,
            if was_live { "has ended" } else { "had already ended" },
            print::list(status)
        );
        print::either(shell.json, &json!({"run": run.id, "stopped": was_live, "status": status}), said)
    }

    pub async fn next(self, shell: &Shell) -> Exit {
        let run = StoredRun::find(&shell.home, &self.run)?;
        live::advance(&shell.home, &run).await?;
        print::either(shell.json, &json!({"run": run.id}), format_args!("run {} goes on", run.id))
    }
}

impl Wait {
    pub async fn run(self, shell: &Shell) -> Exit {
        let run = StoredRun::find(&shell.home, &self.run)?;
        if tokio::time::timeout(
            self.timeout.map_or(std::time::Duration::MAX, |span| span.0),
            live::wait(&shell.home, &run.id),
        )
        .await
        .is_err()
        {
            openchia::terminal::note(format!("run {} is still going", run.id));
            return Ok(124);
        }
        recovery::recover(&shell.home, &shell.config).await?;
        let summary = run.summary()?;
        let (_, ending) =
            summary.ended.clone().ok_or_else(|| Error::evidence(format_args!("run {} has no end", run.id)))?;
        if shell.json {
            print::json(&openchia::review::overview(&summary))?;
        } else {
            receipt::print(
                shell,
                &openchia::run::Sealed { run, ending: ending.clone(), summary, refusal: None },
                None,
                false,
            );
        }
        Ok(ending.exit_code)
    }
}
