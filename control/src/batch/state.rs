//! What a batch has done so far. A run's id is on disk before the run starts, so a crash loses no task.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::Mutex,
};

use openchia_protocol::{Digest, text::Name};
use serde::{Deserialize, Serialize};

use crate::{
    Error, OnFile, Result,
    home::{Home, Versioned, find_by_prefix, if_present, open_log, random_id, write_whole},
    lock,
};

const SUMMARY: &str = "summary.json";

/// Which batch of a file to go on with.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// An unfinished one, or else a new one.
    Usual,
    Fresh,
    /// The last, finished or not, running again what failed.
    Retry,
}

#[derive(Serialize, Deserialize)]
struct Latest {
    batch: String,
    plan: Digest,
}

#[derive(Clone, Default)]
pub struct TaskState {
    /// A resumed batch runs the very package that it began with.
    pub package: Option<Digest>,
    pub runs: Vec<String>,
    pub branch: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    Package(Digest),
    Run(String),
    Branch(String),
}

pub struct State {
    pub id: String,
    pub is_resumed: bool,
    folder: PathBuf,
    log: File,
    tasks: Mutex<HashMap<Name, TaskState>>,
    _turn: File,
}

fn batches(home: &Home) -> PathBuf {
    home.data.join("batches")
}

/// A summary's file, or the id of a batch in the store.
pub fn find_summary(home: &Home, name: &Path) -> Result<PathBuf> {
    let stored = || {
        Ok::<_, Error>(
            find_by_prefix(&batches(home), &name.to_string_lossy(), "batch")?
                .map(|id| batches(home).join(id).join(SUMMARY)),
        )
    };
    let file = if name.is_file() { Some(name.into()) } else { stored()? };
    file.ok_or_else(|| {
        Error::input(format_args!("{} is neither a summary nor a batch here", name.display()))
            .next("`openchia batch` prints both")
    })
}

impl State {
    pub fn open(home: &Home, file: &Path, plan: Digest, start: Start) -> Result<Self> {
        let name = Digest::of(fs::canonicalize(file).on("read", file)?.as_os_str().as_encoded_bytes()).short();
        let pointer = batches(home).join("latest").join(format!("{name}.json"));
        let turn = open_log(&pointer.with_extension("lock")).on("write", &pointer)?;
        turn.try_lock().map_err(|_| {
            Error::input(format_args!("a batch of {} is running already", file.display()))
                .next("wait for it, or stop it")
        })?;

        let latest = if_present(fs::read(&pointer).and_then(|bytes| Versioned::<Latest>::decode(&bytes)))
            .on("read", &pointer)?;
        let is_open =
            |latest: &Latest| start == Start::Retry || !batches(home).join(&latest.batch).join(SUMMARY).exists();
        let latest = latest.filter(|latest| start != Start::Fresh && is_open(latest));
        if let Some(Latest { batch, .. }) = latest.as_ref().filter(|latest| latest.plan != plan) {
            return Err(Error::input(format_args!("{} has changed since its batch {batch} began", file.display()))
                .next("put it back to go on, or start again with --fresh, which repeats every task"));
        }
        let (is_resumed, id) = (latest.is_some(), latest.map_or_else(random_id, |latest| latest.batch));
        let folder = batches(home).join(&id);
        let path = folder.join("tasks-1.jsonl");
        let mut log = open_log(&path).on("write", &path)?;
        let mut tasks = HashMap::new();
        // A crash can leave half a line, which names a run that never started.
        for (task, fact) in
            fs::read_to_string(&path).on("read", &path)?.lines().filter_map(|line| serde_json::from_str(line).ok())
        {
            Self::apply(&mut tasks, task, fact);
        }
        log.write_all(b"\n").and_then(|()| crate::home::sync_parent(&path)).on("write", &path)?;
        // A retry that is cut short is unfinished again.
        if_present(fs::rename(folder.join(SUMMARY), folder.join(format!("summary-before-{}.json", random_id()))))?;
        write_whole(&pointer, &Versioned::encode(Latest { batch: id.clone(), plan }), 0o600)?;
        Ok(Self { id, is_resumed, folder, log, tasks: tasks.into(), _turn: turn })
    }

    fn apply(tasks: &mut HashMap<Name, TaskState>, task: Name, fact: Fact) {
        let task = tasks.entry(task).or_default();
        match fact {
            Fact::Package(id) => task.package = Some(id),
            Fact::Run(id) => task.runs.push(id),
            Fact::Branch(name) => task.branch = Some(name),
        }
    }

    pub fn of(&self, task: &Name) -> TaskState {
        lock(&self.tasks).get(task).cloned().unwrap_or_default()
    }

    pub fn note(&self, task: &Name, fact: Fact) -> Result<()> {
        let line = serde_json::to_string(&(task, &fact)).expect("it is plain data") + "\n";
        (&self.log).write_all(line.as_bytes()).on("write to", &self.folder)?;
        if matches!(fact, Fact::Run(_)) {
            self.log.sync_data().on("write to", &self.folder)?;
        }
        Self::apply(&mut lock(&self.tasks), task.clone(), fact);
        Ok(())
    }

    pub fn finish(&self, envelope: &[u8]) -> Result<PathBuf> {
        write_whole(&self.folder.join(SUMMARY), envelope, 0o600).map(|()| self.folder.join(SUMMARY))
    }
}
