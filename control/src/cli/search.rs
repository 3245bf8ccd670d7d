//! `runs` and `stats`.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use jiff::{
    Timestamp,
    civil::{Date, DateTime},
    tz::Offset,
};
use openchia::{
    Result,
    home::Home,
    store::{
        index::{Filter, Grouping, Index, RUNNING, RunRow, status_named},
        live,
    },
    terminal::note,
};
use openchia_protocol::units::Span;
use schemars::{JsonSchema, schema_for};
use serde::Serialize;
use serde_json::Value;

use super::{
    Exit, Shell,
    print::{self, Table},
    verify::Trust,
};

#[derive(Args)]
pub struct Runs {
    #[command(flatten)]
    search: Search,
    /// How many to list
    #[arg(long, short = 'n', default_value = "100")]
    limit: u32,
    /// List every match
    #[arg(long, conflicts_with = "limit")]
    all: bool,
}

#[derive(Args)]
pub struct Stats {
    #[command(flatten)]
    search: Search,
    /// day, package or model; all three if left out
    #[arg(long, value_delimiter = ',')]
    by: Vec<Grouping>,
}

#[derive(Args)]
struct Search {
    /// A package's name, or the start of its id
    #[arg(long)]
    package: Option<String>,
    /// succeeded, failed, cancelled, interrupted, invalid, resource_limited or running
    #[arg(long, value_parser = status_named)]
    status: Option<String>,
    /// Who approved the package
    #[arg(long, value_name = "USER")]
    approver: Option<String>,
    /// Started at or after: a UTC date, a time, or an age such as 2h
    #[arg(long, value_name = "WHEN", value_parser = when)]
    since: Option<Timestamp>,
    /// Started before
    #[arg(long, value_name = "WHEN", value_parser = when)]
    until: Option<Timestamp>,
    /// Sent a request to this host
    #[arg(long)]
    host: Option<String>,
    /// Had a request denied
    #[arg(long)]
    denied: bool,
    /// Search the bundles in this folder, and not the store. Those that do not verify are named and left out
    #[arg(long, value_name = "DIR")]
    bundles: Option<PathBuf>,
    #[command(flatten)]
    trust: Trust,
    /// Report as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

pub fn when(text: &str) -> Result<Timestamp, &'static str> {
    let civil = || text.parse::<DateTime>().or_else(|_| text.parse::<Date>().map(Into::into)).ok();
    let age = || {
        Timestamp::now().checked_sub(text.parse::<Span>().ok().filter(|_| text.contains(char::is_alphabetic))?.0).ok()
    };
    text.parse()
        .ok()
        .or_else(|| Offset::UTC.to_timestamp(civil()?).ok())
        .or_else(age)
        .ok_or("write it like 2027-01-31, 2027-01-31T09:30Z or 2h")
}

impl Search {
    fn open(&self, shell: &Shell) -> Result<(Index, Filter)> {
        let Self { package, status, approver, since, until, host, denied, .. } = self;
        let filter = Filter {
            package: package.clone(),
            status: status.clone(),
            approver: approver.clone(),
            since: *since,
            until: *until,
            host: host.clone(),
            denied: *denied,
        };
        let index = match &self.bundles {
            Some(folder) => Index::of_bundles(folder, &self.trust.keys(shell)?)?,
            None => Index::open(&shell.home)?,
        };
        Ok((index, filter))
    }

    fn report<T: Serialize + JsonSchema>(
        &self,
        shell: &Shell,
        rows: &[T],
        header: &[&str],
        cells: impl Fn(&T) -> Vec<String>,
    ) -> Exit {
        if shell.json {
            return print::json(&rows);
        }
        if self.csv {
            return print::text(csv(rows));
        }
        let mut table = Table::default();
        table.row(header);
        rows.iter().for_each(|row| table.row(cells(row)));
        print::text(if rows.is_empty() { "No runs.\n".into() } else { table.render() })
    }
}

pub const RUN_TITLES: [&str; 9] =
    ["RUN", "STARTED", "PACKAGE", "STATUS", "TOOK", "REQUESTS", "DENIED", "USD", "APPROVER"];

pub fn run_cells(home: &Home, row: &RunRow) -> Vec<String> {
    let is_paused = row.status == RUNNING && live::is_paused(home, &row.run).unwrap_or(false);
    let remark = if is_paused { " (paused)" } else { row.replay_of.as_ref().map_or("", |_| " (replay)") };
    vec![
        row.run.clone(),
        print::time(row.started),
        row.name.clone(),
        format!("{}{remark}", row.status),
        row.duration_ms.map(|took| print::duration(Duration::from_millis(took as u64))).unwrap_or_default(),
        row.requests.to_string(),
        row.denied.to_string(),
        row.usd.to_string(),
        row.approver.clone().unwrap_or_default(),
    ]
}

impl Runs {
    pub fn run(self, shell: &Shell) -> Exit {
        let (index, filter) = self.search.open(shell)?;
        let mut rows = index.runs(&filter, (!self.all).then_some(self.limit.saturating_add(1)))?;
        if !self.all && rows.len() > self.limit as usize {
            rows.pop();
            note(format!("these are the newest {}; --all lists every match", self.limit));
        }
        self.search.report(shell, &rows, &RUN_TITLES, |row| run_cells(&shell.home, row))
    }
}

impl Stats {
    pub fn run(self, shell: &Shell) -> Exit {
        let (index, filter) = self.search.open(shell)?;
        let mut rows = Vec::new();
        for by in if self.by.is_empty() { Grouping::ALL } else { &self.by } {
            rows.extend(index.stats(&filter, *by)?);
        }
        self.search.report(shell, &rows, &["BY", "GROUP", "RUNS", "FAILURES", "DENIALS", "TOKENS", "USD"], |row| {
            let numbers = [row.runs, row.failures, row.denials, row.tokens].map(|number| number.to_string());
            [row.by.to_string(), row.group.clone()].into_iter().chain(numbers).chain([row.usd.to_string()]).collect()
        })
    }
}

/// Has the columns of the JSON. Text that a spreadsheet would take for a formula gets a `'` before it.
fn csv<T: Serialize + JsonSchema>(rows: &[T]) -> Vec<u8> {
    let (mut writer, schema) = (csv::Writer::from_writer(Vec::new()), schema_for!(T));
    let columns = schema.get("properties").and_then(Value::as_object).expect("a row has fields");
    writer.write_record(columns.keys()).expect("memory takes every write");
    for row in rows {
        let Ok(Value::Object(row)) = serde_json::to_value(row) else { continue };
        let cell = |value: &Value| match value {
            Value::Null => String::new(),
            Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
                format!("'{}", openchia::terminal::escape(text))
            }
            Value::String(text) => openchia::terminal::escape(text),
            other => other.to_string(),
        };
        writer.write_record(row.values().map(cell)).expect("memory takes every write");
    }
    writer.into_inner().expect("memory takes every write")
}
