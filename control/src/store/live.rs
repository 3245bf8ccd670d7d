//! Marks a run as live with a lock, which the kernel drops however its owner dies.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

use super::StoredRun;
use crate::{
    Error, OnFile, Result,
    home::{Home, if_present, open_log},
    launch::Leftover,
};

/// Past the time that a run's owner takes to ask, wait and kill.
const OWNER_PATIENCE: Duration = Duration::from_secs(20);

/// A line of a marker.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Owner {
        format: u32,
        pid: u32,
    },
    /// Written before the thing is made.
    Leftover(Leftover),
    /// The leftover of this name was refused, or has been removed.
    Gone(String),
    Stop,
    /// Its owner has other runs too, so it is never killed for this one.
    Shared,
    /// It waits for `Next`, or with false has stopped waiting.
    Paused(bool),
    Next,
    /// Why a sandbox has not started, or `None` once that is over.
    Waiting(Option<String>),
    /// Its owner is gone, and another command holds the lock.
    Recovering,
    /// Only leftovers remain to be dealt with.
    Sealed,
}

pub struct Marker {
    path: PathBuf,
    file: File,
    /// How far it is known to hold no `Stop`. It is asked ten times a second, and a tree adds lines for each child.
    searched: AtomicU64,
}

pub fn folder(home: &Home) -> PathBuf {
    home.records.join("live")
}

pub enum State {
    Live(Marker),
    /// Its owner is gone, and the caller now holds the lock.
    Orphaned(Marker),
    Over,
}

impl Marker {
    fn new(path: PathBuf, file: File) -> Self {
        Self { path, file, searched: 0.into() }
    }

    pub fn create(home: &Home, run: &str) -> Result<Self> {
        let path = folder(home).join(run);
        let marker =
            open_log(&path).and_then(|file| file.lock().map(|()| Self::new(path.clone(), file))).on("write", &path)?;
        marker.note(&Note::Owner { format: 1, pid: std::process::id() })?;
        Ok(marker)
    }

    pub fn probe(home: &Home, run: &str) -> Result<State> {
        let path = folder(home).join(run);
        let Some(file) = if_present(File::options().read(true).append(true).open(&path)).on("read", &path)? else {
            return Ok(State::Over);
        };
        let locked = match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(State::Live(Self::new(path, file))),
            other => other.map_err(io::Error::from).and_then(|()| file.metadata()).on("lock", &path)?,
        };
        // An empty one may be about to be locked, and has no run behind it either way.
        if locked.len() == 0 && locked.modified()?.elapsed().is_ok_and(|age| age > OWNER_PATIENCE * 30) {
            let _ = fs::remove_file(&path);
        }
        Ok(if locked.nlink() == 0 || locked.len() == 0 { State::Over } else { State::Orphaned(Self::new(path, file)) })
    }

    pub fn note(&self, note: &Note) -> Result<()> {
        let line = serde_json::to_string(note).expect("a note is plain data") + "\n";
        (&self.file).write_all(line.as_bytes()).on("write", &self.path)
    }

    pub fn notes(&self) -> impl Iterator<Item = Note> + use<> {
        self.notes_from(0).0.into_iter()
    }

    /// Also returns the offset after the last whole line.
    fn notes_from(&self, offset: u64) -> (Vec<Note>, u64) {
        let read = |mut file: File| file.seek(SeekFrom::Start(offset)).and_then(|_| io::read_to_string(file));
        let text = File::open(&self.path).and_then(read).unwrap_or_default();
        let whole = &text[..text.rfind('\n').map_or(0, |last| last + 1)];
        (whole.lines().filter_map(|line| serde_json::from_str(line).ok()).collect(), offset + whole.len() as u64)
    }

    pub fn leftovers(&self) -> Vec<Leftover> {
        let mut left = BTreeMap::new();
        for note in self.notes() {
            match note {
                Note::Leftover(leftover) => left.insert(leftover.name().to_owned(), leftover),
                Note::Gone(name) => left.remove(&name),
                _ => None,
            };
        }
        left.into_values().collect()
    }

    pub fn is_asked_to_stop(&self) -> bool {
        let (notes, end) = self.notes_from(self.searched.load(Ordering::Relaxed));
        let is_asked = notes.iter().any(|note| matches!(note, Note::Stop));
        if !is_asked {
            self.searched.store(end, Ordering::Relaxed);
        }
        is_asked
    }

    pub fn is_paused(&self) -> bool {
        let last = self.notes().filter(|note| matches!(note, Note::Paused(_) | Note::Next)).last();
        matches!(last, Some(Note::Paused(true)))
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_file(&self.path).on("remove", &self.path)
    }
}

pub fn is_live(home: &Home, run: &str) -> Result<bool> {
    Ok(matches!(Marker::probe(home, run)?, State::Live(_)))
}

/// Completes when the run's owner is gone.
pub async fn wait(home: &Home, run: &str) -> Result<()> {
    let mut pause = Duration::from_millis(1);
    while is_live(home, run)? {
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    Ok(())
}

pub fn is_paused(home: &Home, run: &str) -> Result<bool> {
    Ok(matches!(Marker::probe(home, run)?, State::Live(marker) if marker.is_paused()))
}

pub fn why_waiting(home: &Home, run: &str) -> Result<Option<String>> {
    let State::Live(marker) = Marker::probe(home, run)? else { return Ok(None) };
    Ok(marker.notes().filter_map(|note| if let Note::Waiting(why) = note { Some(why) } else { None }).last().flatten())
}

/// Lets a run that `--step` has paused go on to its next round. Completes when it has.
pub async fn advance(home: &Home, run: &StoredRun) -> Result<()> {
    let State::Live(marker) = Marker::probe(home, &run.id)? else {
        return Err(Error::input(format_args!("run {} has ended", run.id))
            .next("`openchia resume` goes on with one that did not finish"));
    };
    if !marker.is_paused() {
        return Err(
            Error::input(format_args!("run {} is not paused", run.id)).next("`openchia pending` lists those that are")
        );
    }
    let rounds = || marker.notes().filter(|note| matches!(note, Note::Paused(false))).count();
    let (before, deadline) = (rounds(), std::time::Instant::now() + OWNER_PATIENCE);
    marker.note(&Note::Next)?;
    while rounds() == before && is_live(home, &run.id)? && std::time::Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// Asks the run's owner to end it, and kills an owner that does not. False if it was not running.
pub async fn stop(home: &Home, run: &str) -> Result<bool> {
    let State::Live(marker) = Marker::probe(home, run)? else { return Ok(false) };
    marker.note(&Note::Stop)?;
    let mut deadline = Some(std::time::Instant::now() + OWNER_PATIENCE);
    while is_live(home, run)? {
        // The lock is still held, and not for recovery, so the id is still the owner's.
        if deadline.take_if(|deadline| *deadline < std::time::Instant::now()).is_some()
            && !marker.notes().any(|note| matches!(note, Note::Recovering))
            && let Some(Note::Owner { pid, .. }) = marker.notes().next()
        {
            if marker.notes().any(|note| matches!(note, Note::Shared)) {
                return Err(Error::machine(format_args!(
                    "run {run} has not ended, and its process, {pid}, has other runs too"
                ))
                .next("stop that process"));
            }
            kill(Pid::from_raw(pid as i32), Signal::SIGKILL).map_err(io::Error::from)?;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(true)
}
