//! `logs` and `outputs`.

use std::{
    io::{self, Read, Write},
    os::fd::AsFd,
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use openchia::{
    Result,
    run::deliver,
    store::{
        StoredRun,
        blobs::Blobs,
        live::is_live,
        logs::{Kept, file_name, unread},
    },
};
use openchia_protocol::{
    evidence::{LogStream, MAIN_SANDBOX},
    units::Size,
};
use serde_json::json;

use super::{
    Exit, Shell, console,
    print::{self, Table},
};

#[derive(Args)]
pub struct Logs {
    /// A run's id, the start of one, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Keep printing until the run ends
    #[arg(long, short, conflicts_with = "json")]
    follow: bool,
    /// Those of a child Episode, by the name that `evidence` shows
    #[arg(long, value_name = "NAME")]
    episode: Option<String>,
}

#[derive(Args)]
pub struct Outputs {
    /// A run's id, the start of one, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Copy them here; {run} stands for the run's id
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Logs {
    pub fn run(self, shell: &Shell) -> Exit {
        let run = StoredRun::find(&shell.home, &self.run)?;
        // A sealed journal no longer changes, so it is read once for both streams.
        let sealed = run.seal_file().exists().then(|| Kept::of(&run)).transpose()?;
        let kept = || sealed.clone().map_or_else(|| Kept::of(&run), Ok);
        let child = self.episode.map(|name| kept()?.sandbox_named(&name)).transpose()?;
        let sandbox = child.as_deref().unwrap_or(MAIN_SANDBOX);
        if shell.json {
            let text = |stream| -> Result<String> {
                let mut bytes = Vec::new();
                unread(&run, (sandbox, stream), 0, Some(kept))?.read_to_end(&mut bytes)?;
                Ok(String::from_utf8_lossy(&bytes).into())
            };
            return print::json(
                &json!({"run": run.id, "stdout": text(LogStream::Stdout)?, "stderr": text(LogStream::Stderr)?}),
            );
        }
        let mut streams = [
            (LogStream::Stdout, console::writer(io::stdout().as_fd())?, 0),
            (LogStream::Stderr, console::writer(io::stderr().as_fd())?, 0),
        ];
        // A child's logs close before the run ends.
        let mut was_open = [true; 2];
        loop {
            let is_last_pass = !self.follow || !is_live(&shell.home, &run.id)?;
            for ((stream, writer, offset), was_open) in streams.iter_mut().zip(&mut was_open) {
                let is_open = run.folder.join(file_name(*stream, sandbox)).exists();
                let may_be_closed = std::mem::replace(was_open, is_open) || is_last_pass;
                let mut content = io::BufReader::with_capacity(
                    128 << 10,
                    unread(&run, (sandbox, *stream), *offset, may_be_closed.then_some(kept))?,
                );
                match io::copy(&mut content, writer).and_then(|copied| writer.flush().map(|()| copied)) {
                    Ok(copied) => *offset += copied,
                    Err(error) => return print::unless_closed(Err(error)),
                }
            }
            if is_last_pass {
                return Ok(0);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Outputs {
    pub fn run(self, shell: &Shell) -> Exit {
        let run = StoredRun::find(&shell.home, &self.run)?;
        let outputs = run.summary()?.outputs;
        if let Some(pattern) = &self.out {
            deliver::deliver(&run.id, &outputs, &Blobs::of_run(&run.folder)?, &deliver::folder_for(pattern, &run.id))?;
        }
        let mut table = Table::default();
        outputs.iter().for_each(|output| {
            table.row([output.content.digest.short(), Size(output.content.bytes).approximate(), output.path.clone()])
        });
        if shell.json { print::json(&outputs) } else { print::text(table.render()) }
    }
}
