//! `evidence` and `report`.

use std::path::{Path, PathBuf};

use clap::Args;
use openchia::{
    Error, Result,
    review::{Reviewed, difference, readable, report, transcript},
    store::verify::Evidence,
    terminal::{escape, note},
};
use openchia_protocol::{
    evidence::{Blob, Exchange},
    units::Size,
};
use serde_json::json;

use super::{
    Exit, Shell,
    print::{self, Table, quoted, write_file},
    screen,
    verify::{Subject, Trust},
};

/// The most of one body that is shown.
const BODY_BYTES: u64 = 16 << 20;

#[derive(Args)]
pub struct Review {
    #[command(flatten)]
    subject: Subject,
    /// List every exchange
    #[arg(long, group = "view")]
    exchanges: bool,
    /// Show one exchange with its headers and bodies
    #[arg(long, value_name = "N", group = "view")]
    exchange: Option<u64>,
    /// Show the model calls as a conversation
    #[arg(long, group = "view")]
    transcript: bool,
    /// Show where two runs part
    #[arg(long, num_args = 2, value_names = ["A", "B"], group = "view", conflicts_with = "run")]
    diff: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    subject: Subject,
    /// The page to write, or - for stdout
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Leave out bodies, transcripts, logs and outputs
    #[arg(long)]
    no_content: bool,
}

pub fn open(shell: &Shell, name: &Path, trust: &Trust) -> Result<Reviewed> {
    Reviewed::of(Evidence::find(&shell.home, name)?, &trust.keys(shell)?)
}

/// For the views that have no line of their own for the verdict.
pub fn warn_if_unverified(run: &Reviewed) {
    if let (Err(error), false) = (&run.verdict, run.is_unsealed()) {
        note(format!("run {} DOES NOT VERIFY: {error}", run.started().run));
    }
}

impl Review {
    pub fn run(self, shell: &Shell) -> Exit {
        let Subject { run, trust } = &self.subject;
        if let [first, second] = &self.diff[..] {
            return diff(shell, &open(shell, first, trust)?, &open(shell, second, trust)?);
        }
        let run = open(shell, run, trust)?;
        if self.exchanges || self.transcript || self.exchange.is_some() {
            warn_if_unverified(&run);
        }
        match self.exchange {
            Some(id) => one_exchange(shell, &run, id),
            None if self.transcript => conversation(shell, &run),
            None if self.exchanges && shell.json => print::json(&run.outward().collect::<Vec<_>>()),
            None if self.exchanges => print::text(listing(run.outward()).render()),
            None if shell.json => print::json(&run.as_json()),
            None => {
                let mut table = screen::screen(&run);
                table.section(
                    "More",
                    run.outward().next().map(|_| "--exchanges, --exchange N, --transcript, or `openchia report`"),
                );
                print::text(table.render())
            }
        }
    }
}

fn listing<'a>(exchanges: impl Iterator<Item = &'a Exchange>) -> Table {
    let mut table = Table::default();
    table.row(["N", "OUTCOME", "STATUS", "RULE", "TOOK", "RECEIVED", "REQUEST"]);
    for exchange in exchanges {
        table.row([
            exchange.id.to_string(),
            exchange.outcome.to_string(),
            print::list(exchange.status),
            print::list(&exchange.rule),
            print::list(exchange.duration_ms.map(|took| format!("{took:.1} ms"))),
            print::list(exchange.response_body.map(|body| Size(body.bytes).approximate())),
            exchange.line(),
        ]);
    }
    table
}

fn one_exchange(shell: &Shell, run: &Reviewed, id: u64) -> Exit {
    let exchange = run
        .exchanges
        .0
        .get(&id)
        .ok_or_else(|| Error::input(format_args!("the run has no exchange {id}")).next("--exchanges lists them"))?;
    let content = |blob: Option<Blob>| blob.and_then(|blob| run.evidence.blobs.excerpt(blob, BODY_BYTES));
    let parts = [
        ("request_head", Some(exchange.request_head)),
        ("request_body", exchange.request_body),
        ("response_head", exchange.response_head),
        ("response_body", exchange.response_body),
    ];
    if parts.iter().any(|(_, blob)| blob.is_some_and(|blob| blob.bytes > BODY_BYTES)) {
        note(format!("only the first {} of a body is shown; `export --with-content` has all of it", Size(BODY_BYTES)));
    }
    if shell.json {
        let mut whole = json!(exchange);
        parts.into_iter().for_each(|(name, blob)| {
            whole["content"][name] = json!(content(blob).as_deref().map(String::from_utf8_lossy))
        });
        return print::json(&whole);
    }
    let mut details = Table::default();
    details.section("Because", &exchange.reason);
    details.section("Credential", &exchange.credential);
    details.section(
        "Attempts",
        exchange.attempts.iter().enumerate().map(|(index, attempt)| {
            let settled = exchange.settlements.get(index).map(|settled| {
                let cost = settled.charged.usd.map(|usd| format!(", ${usd}")).unwrap_or_default();
                format!("{} tokens{cost}, {} {}", settled.charged.tokens, settled.basis, print::list(&settled.failure))
            });
            format!(
                "{} on {} at {}, cap {}: {}",
                attempt.route,
                attempt.model,
                attempt.host,
                attempt.output_cap,
                settled.unwrap_or("never settled".into())
            )
        }),
    );
    let mut text = listing([exchange].into_iter()).render() + &details.render();
    for (name, blob) in parts.into_iter().filter_map(|(name, blob)| Some((name, blob.filter(|blob| blob.bytes > 0)?))) {
        let shown = content(Some(blob)).map_or("(not kept here)".into(), |bytes| readable(&bytes));
        text += &format!(
            "\n{} ({}, {})\n{}",
            name.replace('_', " "),
            Size(blob.bytes).approximate(),
            blob.digest.short(),
            quoted(&shown)
        );
    }
    print::text(text)
}

fn conversation(shell: &Shell, run: &Reviewed) -> Exit {
    let mut turns = transcript::turns(run.outward(), &run.evidence.blobs).peekable();
    if shell.json {
        return print::json(&turns.collect::<Vec<_>>());
    }
    if turns.peek().is_none() {
        return print::line("The run called no model.");
    }
    turns.try_fold(0, |_, turn| {
        print::text(format!("{} (exchange {})\n{}", escape(&turn.role), turn.exchange, quoted(&turn.text)))
    })
}

fn diff(shell: &Shell, first: &Reviewed, second: &Reviewed) -> Exit {
    [first, second].into_iter().for_each(warn_if_unverified);
    let found = difference::of_runs(first, second);
    if shell.json {
        return print::json(&found);
    }
    let mut table = Table::default();
    table.field(
        "Runs",
        format_args!(
            "{} and {}{}",
            first.started().run,
            second.started().run,
            if found.same { " do not differ" } else { "" }
        ),
    );
    table.section("Set-up", &found.setup);
    table.section(
        "Exchanges",
        found.first_exchange.iter().flat_map(|parting| [parting.what.as_str()].into_iter().chain(parting.diff.lines())),
    );
    table.section("Results", &found.results);
    print::text(table.render())
}

impl Report {
    pub fn run(self, shell: &Shell) -> Exit {
        let mut run = open(shell, &self.subject.run, &self.subject.trust)?;
        warn_if_unverified(&run);
        if self.no_content {
            run.evidence.blobs = Default::default();
        }
        let page = report::page(&run, screen::screen(&run).rows(), !self.no_content);
        write_file(&self.output, |file| Ok(file.write_all(page.as_bytes())?))?;
        if self.output == Path::new("-") {
            return Ok(0);
        }
        let said = format!("wrote {}", self.output.display());
        print::either(
            shell.json,
            &json!({"run": run.started().run, "report": self.output, "verified": run.verdict.is_ok()}),
            said,
        )
    }
}
