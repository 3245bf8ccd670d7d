//! This process's own streams and signals, as a run sees them.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use indicatif::ProgressBar;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{getpgrp, tcgetpgrp},
};
use openchia::{
    run::Console,
    terminal::{ColoursOnly, note},
};
use openchia_broker::Progress;
use openchia_protocol::episode::Episode;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

/// Each open exchange holds a socket and may hold a file.
pub fn allow_many_files() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(10_240)), hard));
}

/// Counts the signals that ask this process to stop.
pub fn stop_requests() -> io::Result<watch::Receiver<u32>> {
    let (ask, stops) = watch::channel(0);
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        // Under nohup a hang-up is meant to be ignored, and then no stream is a terminal.
        if kind == SignalKind::hangup() && !io::stdout().is_terminal() && !io::stderr().is_terminal() {
            continue;
        }
        let (mut signals, ask) = (signal(kind)?, ask.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                ask.send_modify(|count| *count += 1);
            }
        });
    }
    Ok(stops)
}

pub fn console(quiet: bool) -> io::Result<Console> {
    let stops = stop_requests()?;
    let shown = Mutex::new(None::<Instant>);
    let progress = move |Progress { message, done, total }| {
        let mut shown = shown.lock().expect("no holder panics");
        if !quiet && io::stderr().is_terminal() && shown.is_none_or(|at| at.elapsed() > Duration::from_millis(250)) {
            *shown = Some(Instant::now());
            let share =
                done.map(|done| format!(" ({done}{})", total.map(|total| format!(" of {total}")).unwrap_or_default()));
            note(format!(
                "the program says: {}{}",
                message.chars().take(200).collect::<String>(),
                share.unwrap_or_default()
            ));
        }
    };
    let (stdout, stderr) = (writer(io::stdout().as_fd())?, writer(io::stderr().as_fd())?);
    Ok(Console {
        stdin: reader()?,
        stdout,
        stderr,
        is_watched: io::stdout().is_terminal(),
        progress: Arc::new(progress),
        observer: None,
        started: None,
        stops,
    })
}

/// Keeps a tree of the run's Episodes below its output, and says when it waits for a person.
pub fn show_episodes(console: &mut Console, episodes: Vec<Episode>, run: String) {
    let bar = openchia::terminal::bar("{msg}");
    // Nothing is drawn while a line of the program's is unfinished, since redrawing would wipe it.
    let is_mid_line = Arc::new(AtomicBool::new(false));
    for (stream, is_terminal) in [(&mut console.stdout, io::stdout().is_terminal()), (&mut console.stderr, true)] {
        if is_terminal && !bar.is_hidden() {
            let to = std::mem::replace(stream, Box::new(io::sink()));
            *stream = Box::new(Above { bar: bar.clone(), to, is_mid_line: is_mid_line.clone() });
        }
    }
    let mut was_paused = false;
    console.observer = Some(Box::new(move |summary| {
        if summary.is_paused && !was_paused {
            bar.suspend(|| note(format!("paused after a round: `openchia next {}` goes on", &run[..8])));
        }
        was_paused = summary.is_paused;
        if !bar.is_hidden() && !is_mid_line.load(Ordering::Relaxed) {
            bar.set_message(super::tree::live(&episodes, summary));
        }
    }));
}

struct Above {
    bar: ProgressBar,
    to: Box<dyn Write + Send>,
    is_mid_line: Arc<AtomicBool>,
}

impl Write for Above {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_mid_line.swap(!bytes.ends_with(b"\n"), Ordering::Relaxed) {
            self.bar.set_message("");
            return self.bar.suspend(|| self.to.write(bytes));
        }
        self.to.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

/// Byte for byte, unless to a terminal.
pub fn writer(stream: BorrowedFd<'_>) -> io::Result<Box<dyn Write + Send>> {
    let file = Patient(stream.try_clone_to_owned()?.into());
    Ok(if stream.is_terminal() { Box::new(ColoursOnly::new(file)) } else { Box::new(file) })
}

fn reader() -> io::Result<Option<Box<dyn Read + Send>>> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let is_null =
        stdin.metadata()?.file_type().is_char_device() && stdin.metadata()?.rdev() == fs::metadata("/dev/null")?.rdev();
    // Reading the terminal from the background would stop this process, and the run's clock with it.
    let is_background = tcgetpgrp(&stdin).is_ok_and(|group| group != getpgrp());
    Ok(if is_null || is_background { None } else { Some(Box::new(Patient(stdin))) })
}

/// Blocks even where the caller, as Node does, has made the stream non-blocking.
struct Patient(File);

impl Patient {
    fn retry(&self, ready: PollFlags, mut attempt: impl FnMut(&File) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match attempt(&self.0) {
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    let _ = poll(&mut [PollFd::new(self.0.as_fd(), ready)], PollTimeout::NONE);
                }
                other => return other,
            }
        }
    }
}

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLIN, |mut file| file.read(buffer))
    }
}

impl Write for Patient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLOUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
