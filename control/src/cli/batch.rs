//! `batch`.

use std::{collections::BTreeSet, num::NonZeroU16, path::PathBuf};

use clap::Args;
use openchia::{
    Result,
    batch::{Batch, Finished, News, Start},
    launch::Supply,
    run::Request,
    terminal::{self, note},
};
use openchia_protocol::evidence::{BatchSummary, TaskStatus, TaskSummary};
use serde_json::json;

use super::{
    Exit, Shell, console, print, receipt,
    run::{Where, admit_or_ask},
};

/// How many sandboxes run at once, and how many wait.
#[derive(Args)]
pub struct Crowd {
    /// How many runs at once; as many as there are CPUs unless given
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroU16>,
    /// Keep this many containers or pods of each kind started and waiting
    #[arg(long, value_name = "N", default_value_t = 2)]
    warm: u8,
    #[command(flatten)]
    pub place: Where,
}

impl Crowd {
    pub fn jobs(&self) -> usize {
        self.jobs.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), |jobs| jobs.get().into())
    }

    pub fn supply(&self, shell: &Shell) -> Result<Supply> {
        console::allow_many_files();
        Supply::for_many_runs(&shell.home, self.warm.into())
    }
}

#[derive(Args)]
pub struct BatchCommand {
    /// A YAML file of tasks. If its last batch did not finish, that goes on
    file: PathBuf,
    /// Start a new batch, even so
    #[arg(long, conflicts_with = "retry")]
    fresh: bool,
    /// Go on with the last batch, and run again what failed or was skipped
    #[arg(long)]
    retry: bool,
    #[command(flatten)]
    crowd: Crowd,
}

pub fn tally(summary: &BatchSummary) -> String {
    let count = |status| summary.tasks.iter().filter(|task| task.status == status).count();
    let counts = TaskStatus::ALL.iter().map(|status| (count(*status), status)).filter(|(count, _)| *count > 0);
    let spend =
        if summary.spend.calls > 0 { format!("; {}", receipt::spend(&summary.spend)) } else { Default::default() };
    print::list(counts.map(|(count, status)| format!("{count} {status}"))) + &spend
}

fn describe(task: &TaskSummary) -> String {
    let mut line = format!("{} {}", task.id, task.status);
    line.extend(task.runs.last().map(|last| format!(" in run {}", last.run)));
    line.extend(task.reason.as_ref().map(|reason| format!(": {reason}")));
    line.extend(task.branch.as_ref().map(|branch| format!("; its changes are on {branch}")));
    line
}

impl BatchCommand {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (Shell { home, config, .. }, site) = (shell, self.crowd.place.site()?);
        let start = if self.fresh {
            Start::Fresh
        } else if self.retry {
            Start::Retry
        } else {
            Start::Usual
        };
        let batch = Batch::open(home, config, site.clone(), &self.file, start).await?;
        for (package, has_args) in batch.packages() {
            let admitted = admit_or_ask(shell, &site, package.clone(), has_args, batch.file.budget).await?;
            Request::prepare(home, config, admitted, site.clone()).await?;
        }
        let id = batch.id().to_owned();
        note(format!(
            "batch {id} {}: {}",
            if batch.is_resumed() { "goes on" } else { "starts" },
            print::count(batch.file.tasks.len(), "task")
        ));

        let bar = terminal::bar("[{bar:30}] {pos} of {len} {wide_msg}");
        bar.set_length(batch.file.tasks.len() as u64);
        let (supply, mut running) = (self.crowd.supply(shell)?, BTreeSet::new());
        let tell = |news: News<'_>| {
            match news {
                News::Started(task) => drop(running.insert(task.clone())),
                News::Ended(task, is_old) => {
                    running.remove(&task.id);
                    bar.inc(1);
                    if !is_old || task.status != TaskStatus::Succeeded {
                        bar.suspend(|| note(describe(task)));
                    }
                }
            }
            bar.set_message(print::list(running.iter().take(20)));
        };
        let finished = batch.run(self.crowd.jobs(), &supply, console::stop_requests()?, tell).await;
        drop(bar);
        supply.close().await;

        let Some(Finished { summary, file }) = finished? else {
            note(format!("batch {id} was stopped: the same command goes on with it"));
            return Ok(130);
        };
        let mut whole = json!(summary);
        whole["summary"] = json!(file);
        print::either(
            shell.json,
            &whole,
            format_args!("batch {id}: {}; the signed summary is {}", tally(&summary), file.display()),
        )?;
        Ok(u8::from(summary.tasks.iter().any(|task| task.status != TaskStatus::Succeeded)))
    }
}
