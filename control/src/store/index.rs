//! Answers questions about many runs. It is derived from the ledger and the journals, and can be deleted.

use std::{fs, path::Path, time::Duration};

use ed25519_dalek::VerifyingKey;
use jiff::Timestamp;
use openchia_protocol::{
    evidence::{Chain, Head, Summary},
    keywords,
    units::Usd,
};
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior, named_params, params};
use serde::Serialize;

use super::{
    StoredRun,
    ledger::{self, Fact, Position},
    runs_folder,
};
use crate::{
    Error, Fault, Result,
    home::{Home, names_in, open_log},
    terminal::{Meter, note},
};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS runs (
        n INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, started INTEGER, name TEXT, package TEXT, status TEXT, exit_code INTEGER,
        approver TEXT, executor TEXT, duration_ms INTEGER, requests INTEGER, denied INTEGER, tokens INTEGER, nanos INTEGER,
        replay_of TEXT);
    CREATE INDEX IF NOT EXISTS by_time ON runs (started);
    CREATE TABLE IF NOT EXISTS hosts (host TEXT, run INTEGER, PRIMARY KEY (host, run)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS spend (run INTEGER, model TEXT, tokens INTEGER, nanos INTEGER, PRIMARY KEY (run, model)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS position (only INTEGER PRIMARY KEY, offset INTEGER, records INTEGER, last TEXT);";

const MATCHING: &str = "
    (:package IS NULL OR name = :package OR substr(package, 8, length(:package)) = :package)
    AND (:status IS NULL OR status = :status) AND (:approver IS NULL OR approver = :approver)
    AND started >= :since AND started < :until AND denied >= :denied
    AND (:host IS NULL OR n IN (SELECT run FROM hosts WHERE host = :host OR (host > :host || ':' AND host < :host || ';')))";

pub const RUNNING: &str = "running";

pub fn status_named(text: &str) -> Result<String, String> {
    match text.parse::<openchia_protocol::evidence::Status>() {
        _ if text.eq_ignore_ascii_case(RUNNING) => Ok(RUNNING.into()),
        other => other.map(|status| status.to_string()).map_err(|error| format!("{error}, or {RUNNING}")),
    }
}

pub struct Index(Connection);

#[derive(Default)]
pub struct Filter {
    /// A name, or the start of an id.
    pub package: Option<String>,
    pub status: Option<String>,
    pub approver: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Without a port, any port.
    pub host: Option<String>,
    pub denied: bool,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct RunRow {
    pub run: String,
    #[schemars(with = "String")]
    pub started: Timestamp,
    pub name: String,
    pub package: String,
    pub status: String,
    pub exit_code: Option<u8>,
    pub approver: Option<String>,
    pub executor: Option<String>,
    pub duration_ms: Option<i64>,
    pub requests: i64,
    pub denied: i64,
    pub tokens: i64,
    pub usd: Usd,
    pub replay_of: Option<String>,
}

keywords!(Grouping, "a grouping" { Day = "day", Package = "package", Model = "model" });

#[derive(Serialize, schemars::JsonSchema)]
pub struct StatsRow {
    pub by: Grouping,
    pub group: String,
    pub runs: i64,
    pub failures: i64,
    pub denials: i64,
    pub tokens: i64,
    pub usd: Usd,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::new(Fault::Storage, format_args!("the index of runs failed: {error}"))
            .next("delete the store's cache folder, and it is made again")
    }
}

fn signed(number: u64) -> i64 {
    // Sums over many runs must not overflow, whatever a provider reported.
    number.min(1 << 52) as i64
}

impl Index {
    /// An index in memory of the bundles below a folder that verify.
    pub fn of_bundles(folder: &Path, trusted: &[VerifyingKey]) -> Result<Self> {
        let connection = Connection::open_in_memory()?;
        connection.execute_batch(SCHEMA)?;
        let entries: Vec<_> = ignore::WalkBuilder::new(folder).standard_filters(false).hidden(true).build().collect();
        for entry in Meter::over("verifying bundles", entries) {
            let path = entry.map_err(Error::input)?.into_path();
            if !path.is_file() {
                continue;
            }
            let mut summary = Summary::default();
            match super::bundle::open(&path).and_then(|bundle| bundle.verify(trusted, |record| summary.add(record))) {
                Ok(_) => insert(&connection, &summary)?,
                Err(error) => note(format!("left out {}: {error}", path.display())),
            }
        }
        Ok(Self(connection))
    }

    /// Opens the store's index, and brings it up to the ledger's end.
    pub fn open(home: &Home) -> Result<Self> {
        let file = home.cache("index-1.sqlite");
        let connect = || {
            let connection = Connection::open(&file)?;
            connection.busy_timeout(Duration::from_secs(300))?;
            connection.execute_batch(SCHEMA).map(|()| connection)
        };
        open_log(&file)?;
        let mut index = Self(match connect() {
            Err(error)
                if matches!(error.sqlite_error_code(), Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)) =>
            {
                fs::write(&file, [])?;
                connect()?
            }
            other => other?,
        });
        index.catch_up(home)?;
        Ok(index)
    }

    fn catch_up(&mut self, home: &Home) -> Result<()> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let stored = transaction.query_row("SELECT offset, records, last FROM position", [], |row| {
            let head = Head {
                records: row.get::<_, i64>(1)? as u64,
                last: row.get::<_, String>(2)?.parse().unwrap_or_default(),
            };
            Ok(Position { offset: row.get::<_, i64>(0)? as u64, chain: Chain(head) })
        });
        let length = fs::metadata(ledger::file(home)).map_or(0, |ledger| ledger.len());
        let known = stored.optional()?.filter(|position| position.offset <= length);
        let mut position = known.unwrap_or_default();
        let mut changed = std::collections::BTreeSet::new();
        let read = ledger::read(home, &mut position, |entry, _| {
            if let Fact::Started { run, .. } | Fact::Sealed { run, .. } | Fact::Removed { run } = entry.event {
                changed.insert(run);
            }
            Ok(())
        });
        // Without a ledger to go by, the runs themselves are the record.
        if known.is_none() || read.is_err() {
            transaction.execute_batch("DELETE FROM runs; DELETE FROM hosts; DELETE FROM spend;")?;
            changed = names_in(&runs_folder(home))?.into_iter().collect();
        }
        changed.extend(names_in(&super::live::folder(home))?);
        for id in Meter::over("indexing runs", changed) {
            let run = StoredRun::at(home, &id);
            match run.summary() {
                Ok(summary) => insert(&transaction, &summary)?,
                Err(error) if error.fault == Fault::Evidence => {
                    forget(&transaction, &id).map(|()| note(error.cause))?
                }
                Err(_) if run.journal_file().try_exists().is_ok_and(|exists| !exists) => forget(&transaction, &id)?,
                // Going on would move past the run, and leave it out for good.
                Err(error) => return Err(error),
            }
        }
        if known.is_none_or(|known| known.offset != position.offset) {
            let Head { records, last } = position.chain.0;
            transaction.execute(
                "REPLACE INTO position VALUES (1, ?, ?, ?)",
                params![signed(position.offset), signed(records), last.hex()],
            )?;
        }
        Ok(transaction.commit()?)
    }

    /// Newest first.
    pub fn runs(&self, filter: &Filter, most: Option<u32>) -> Result<Vec<RunRow>> {
        let limit = most.map_or(-1, i64::from);
        self.query(&format!("SELECT * FROM runs WHERE {MATCHING} ORDER BY started DESC LIMIT {limit}"), filter, |row| {
            Ok(RunRow {
                run: row.get("id")?,
                started: Timestamp::from_microsecond(row.get("started")?).unwrap_or_default(),
                name: row.get("name")?,
                package: row.get("package")?,
                status: row.get("status")?,
                exit_code: row.get("exit_code")?,
                approver: row.get("approver")?,
                executor: row.get("executor")?,
                duration_ms: row.get("duration_ms")?,
                requests: row.get("requests")?,
                denied: row.get("denied")?,
                replay_of: row.get("replay_of")?,
                tokens: row.get("tokens")?,
                usd: Usd(row.get::<_, i64>("nanos")? as u64),
            })
        })
    }

    pub fn stats(&self, filter: &Filter, by: Grouping) -> Result<Vec<StatsRow>> {
        let (key, label, table, source) = match by {
            Grouping::Day => ("started / 86400000000", "date(started / 1000000, 'unixepoch')", "runs", "runs"),
            Grouping::Package => ("name", "name", "runs", "runs"),
            Grouping::Model => ("model", "model", "spend", "spend JOIN runs ON run = n"),
        };
        // `+started` keeps SQLite from walking the time index, which is slower for a whole table.
        let matching = MATCHING.replace("started", "+started");
        let query = format!(
            "SELECT {label}, count(*), sum(status NOT IN ('succeeded', '{RUNNING}')), sum(denied), sum({table}.tokens), sum({table}.nanos)
             FROM {source} WHERE {matching} GROUP BY {key} ORDER BY {key}"
        );
        self.query(&query, filter, |row| {
            let usd = Usd(row.get::<_, i64>(5)? as u64);
            Ok(StatsRow {
                by,
                group: row.get(0)?,
                runs: row.get(1)?,
                failures: row.get(2)?,
                denials: row.get(3)?,
                tokens: row.get(4)?,
                usd,
            })
        })
    }

    fn query<T>(
        &self,
        query: &str,
        filter: &Filter,
        read: impl FnMut(&rusqlite::Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let parameters = named_params! {
            ":package": filter.package.as_deref().map(|package| package.trim_start_matches("sha256:")),
            ":status": filter.status.as_deref().map(str::to_lowercase),
            ":approver": filter.approver,
            ":since": filter.since.map_or(i64::MIN, |time| time.as_microsecond()),
            ":until": filter.until.map_or(i64::MAX, |time| time.as_microsecond()),
            ":denied": i64::from(filter.denied),
            ":host": filter.host.as_deref().map(|host| host.to_lowercase().trim_end_matches(":443").to_owned()),
        };
        Ok(self.0.prepare(query)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
    }
}

fn forget(connection: &Connection, id: &str) -> Result<()> {
    let forgotten = connection
        .prepare_cached("DELETE FROM runs WHERE id = ? RETURNING n")?
        .query_row([id], |row| row.get::<_, i64>(0))
        .optional()?;
    // Its hosts stay, naming a number that is never used again.
    forgotten.map(|run| connection.execute("DELETE FROM spend WHERE run = ?", [run])).transpose()?;
    Ok(())
}

fn insert(connection: &Connection, summary: &Summary) -> Result<()> {
    let Some((time, started)) = &summary.started else { return Ok(()) };
    forget(connection, &started.run)?;
    let total = summary.total_spend();
    connection.prepare_cached("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(
        params![
            started.run,
            time.as_microsecond(),
            &*started.name,
            started.package.to_string(),
            summary.ended.as_ref().map_or(RUNNING, |(_, ending)| ending.status.as_str()),
            summary.ended.as_ref().map(|(_, ending)| ending.exit_code),
            started.approval.as_ref().map(|approval| &approval.by),
            summary.launched.as_ref().map(|launched| launched.executor.as_str()),
            summary.duration().map(|duration| duration.as_millis() as i64),
            signed(summary.hosts.values().map(|traffic| traffic.requests).sum()),
            signed(summary.denied),
            signed(total.tokens),
            signed(total.usd.unwrap_or_default().0),
            started.replay_of(),
        ],
    )?;
    let run = connection.last_insert_rowid();
    for host in summary.hosts.keys() {
        connection.prepare_cached("INSERT INTO hosts VALUES (?, ?)")?.execute(params![host, run])?;
    }
    for (model, spend) in &summary.by_model {
        let row = params![run, model, signed(spend.tokens), signed(spend.usd.unwrap_or_default().0)];
        connection.prepare_cached("INSERT INTO spend VALUES (?, ?, ?, ?)")?.execute(row)?;
    }
    Ok(())
}
