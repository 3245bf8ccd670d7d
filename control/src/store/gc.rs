//! Frees space: content first, and whole runs only when asked or when that is not enough.

use std::{
    collections::HashSet,
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use openchia_protocol::{
    Digest,
    evidence::{Chain, Event, Record},
    units::Size,
};
use serde::Serialize;

use super::{
    Lines, StoredRun, blobs,
    ledger::{Fact, Ledger},
    live, runs_folder,
};
use crate::{
    OnFile, Result,
    approval::{self, waiting},
    home::{Home, if_present, names_in, open_log, random_id},
    package::{Package, receipt, snapshot},
    terminal::Meter,
};

/// A snapshot that was used this recently may be about to enter a run that has no journal yet.
const SNAPSHOT_GRACE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Retention {
    pub drop_content_before: Option<Timestamp>,
    pub remove_runs_before: Option<Timestamp>,
    pub max_size: Option<Size>,
}

#[derive(Default, Serialize)]
pub struct Sweep {
    /// Runs whose content goes, and whose journal and seal stay.
    pub pruned: Vec<String>,
    pub removed: Vec<String>,
    pub snapshots: Vec<String>,
    pub bytes_freed: u64,
    pub bytes_left: u64,
}

struct Candidate {
    id: String,
    started: Timestamp,
    snapshots: Vec<Digest>,
    content: u64,
    rest: u64,
    is_live: bool,
}

fn size_of(path: &Path) -> u64 {
    let walk = ignore::WalkBuilder::new(path).standard_filters(false).build();
    walk.filter_map(|entry| entry.ok()?.metadata().ok()).filter(fs::Metadata::is_file).map(|file| file.len()).sum()
}

fn candidate(home: &Home, id: String) -> Result<Option<Candidate>> {
    let run = StoredRun::at(home, &id);
    let Some(journal) = if_present(fs::File::open(run.journal_file())).on("read", run.journal_file())? else {
        return Ok(None);
    };
    let first = Lines::new(journal).next()?.and_then(|line| Chain::default().follow(line).ok());
    let Some(Record { time, event: Event::Started(started), .. }) = first else {
        return Ok(None);
    };
    let content = size_of(&run.folder.join(blobs::PACK)) + size_of(&run.folder.join(blobs::LARGE));
    // One that waits for recovery is as untouchable as one that runs.
    let is_live = live::folder(home).join(&id).exists() || !run.seal_file().exists();
    Ok(Some(Candidate {
        started: time,
        snapshots: started.snapshots().collect(),
        content,
        rest: size_of(&run.folder).saturating_sub(content),
        is_live,
        id,
    }))
}

/// Changes nothing.
pub fn plan(home: &Home, retention: &Retention) -> Result<Sweep> {
    let mut runs = Meter::over("measuring runs", names_in(&runs_folder(home))?)
        .filter_map(|id| candidate(home, id).transpose())
        .collect::<Result<Vec<_>>>()?;
    runs.sort_by_key(|run| run.started);
    let mut approved = HashSet::new();
    for id in approval::all(home)? {
        let layers = Package::open(home, id).and_then(|package| receipt::layers_of(home, &package)).unwrap_or_default();
        approved.extend(layers.iter().map(|layer| layer.snapshot).chain([id]));
    }
    let root = snapshot::root(home);
    let mut snapshots = std::collections::HashMap::new();
    for digest in Meter::over("measuring snapshots", names_in(&root)?).filter_map(|name| name.parse::<Digest>().ok()) {
        let folder = snapshot::folder(home, digest);
        let is_kept = is_recent(&folder) || approved.contains(&digest) || waiting::is_asked(home, digest);
        snapshots.insert(digest, (size_of(&folder), usize::from(is_kept)));
    }
    let has_content = |run: &Candidate| run.content > 0 || run.is_live;
    for digest in runs.iter().filter(|run| has_content(run)).flat_map(|run| &run.snapshots) {
        snapshots.entry(*digest).and_modify(|(_, users)| *users += 1);
    }

    let total = runs.iter().map(|run| run.content + run.rest).chain(snapshots.values().map(|(bytes, _)| *bytes)).sum();
    let mut sweep = Sweep { bytes_left: total, ..Sweep::default() };
    sweep.bytes_left -= snapshots.values().filter(|(_, users)| *users == 0).map(|(bytes, _)| bytes).sum::<u64>();
    let is_over = |sweep: &Sweep| retention.max_size.is_some_and(|most| sweep.bytes_left > most.0);
    for run in runs.iter().filter(|run| !run.is_live && has_content(run)) {
        if Some(run.started) < retention.drop_content_before.max(retention.remove_runs_before) || is_over(&sweep) {
            sweep.pruned.push(run.id.clone());
            sweep.bytes_left -= run.content;
            for digest in &run.snapshots {
                snapshots.entry(*digest).and_modify(|(bytes, users)| {
                    *users -= 1;
                    sweep.bytes_left -= if *users == 0 { *bytes } else { 0 };
                });
            }
        }
    }
    // Journals are not given up for a size that what must stay would pass anyway.
    let removable: u64 = runs.iter().filter(|run| !run.is_live).map(|run| run.rest).sum();
    let is_reachable = retention.max_size.is_some_and(|most| sweep.bytes_left - removable <= most.0);
    for run in runs.iter().filter(|run| !run.is_live) {
        if Some(run.started) < retention.remove_runs_before || (is_reachable && is_over(&sweep)) {
            sweep.removed.push(run.id.clone());
            sweep.bytes_left -= run.rest;
        }
    }
    let removed: HashSet<_> = sweep.removed.iter().collect();
    sweep.pruned.retain(|id| !removed.contains(id));
    sweep.snapshots = snapshots.iter().filter(|(_, (_, users))| *users == 0).map(|(digest, _)| digest.hex()).collect();
    sweep.bytes_freed = total - sweep.bytes_left;
    Ok(sweep)
}

fn is_recent(path: &Path) -> bool {
    let age = |modified| SystemTime::now().duration_since(modified).unwrap_or_default();
    fs::metadata(path).and_then(|found| found.modified()).is_ok_and(|modified| age(modified) < SNAPSHOT_GRACE)
}

pub fn drop_content(run: &StoredRun) -> Result<()> {
    if_present(fs::remove_file(run.folder.join(blobs::PACK)))
        .and_then(|_| if_present(fs::remove_dir_all(run.folder.join(blobs::LARGE))))
        .map(drop)
        .on("prune", &run.folder)
}

pub fn apply(home: &Home, ledger: &Ledger, sweep: &Sweep) -> Result<()> {
    let turn = open_log(&home.cache("gc.lock"))?;
    turn.lock()?;
    // Moved aside first, so that nobody sees half of it.
    let discard = |folder: &Path| {
        let aside = folder.with_file_name(format!(".discarded-{}", random_id()));
        if_present(fs::rename(folder, &aside).and_then(|()| fs::remove_dir_all(&aside))).on("remove", folder)
    };
    Meter::over("dropping content", &sweep.pruned).try_for_each(|id| drop_content(&StoredRun::at(home, id)))?;
    let noted =
        sweep.removed.iter().try_fold(None, |_, id| ledger.append(Fact::Removed { run: id.clone() }).map(Some))?;
    noted.map(|ledger| ledger.sync_data()).transpose()?;
    Meter::over("removing runs", &sweep.removed)
        .try_for_each(|id| discard(&StoredRun::at(home, id).folder).map(drop))?;

    let root = snapshot::root(home);
    let abandoned = [root.clone(), runs_folder(home), home.cache("")]
        .into_iter()
        .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
    let abandoned = abandoned.filter(|entry| {
        [".tmp", ".discarded-", "damaged-"].iter().any(|start| entry.file_name().to_string_lossy().starts_with(start))
    });
    for folder in sweep
        .snapshots
        .iter()
        .map(|name| root.join(name))
        .chain(abandoned.map(|entry| entry.path()))
        .filter(|folder| folder.is_dir() && !is_recent(folder))
    {
        discard(&folder)?;
    }
    Ok(())
}
