//! One self-contained HTML page. All of a run's text travels as JSON, and the script sets it only as text.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use openchia_protocol::{
    Digest,
    evidence::{Blob, EpisodeSummary, Exchange},
};
use serde_json::{Value, json};

use super::{Reviewed, readable, transcript};
use crate::{store::blobs::Blobs, terminal::escape_lines};

const HEAD: &str = include_str!("head.html");
const PAGE: &str = include_str!("page.html");
const LISTING: &str = include_str!("listing.html");
const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("script.js");

const EXCERPT_BYTES: u64 = 16 << 10;
/// For content and for the transcript, each. It keeps the page quick to open.
const BUDGET_BYTES: usize = 12 << 20;

/// Excerpts of content, each kept once and named by its place.
struct Texts<'a> {
    blobs: &'a Blobs,
    places: HashMap<Digest, usize>,
    texts: Vec<String>,
    room: usize,
}

impl Texts<'_> {
    fn add(&mut self, blob: Option<Blob>) -> Option<usize> {
        let blob = blob.filter(|blob| blob.bytes > 0)?;
        if let Some(place) = self.places.get(&blob.digest) {
            return Some(*place);
        }
        if self.room == 0 {
            return Some(0);
        }
        let mut text = self
            .blobs
            .excerpt(blob, EXCERPT_BYTES)
            .map_or_else(|| format!("({} is not kept here)", blob.digest), |bytes| escape_lines(&readable(&bytes)));
        if blob.bytes > EXCERPT_BYTES && self.blobs.has(blob) {
            text += &format!("\n… the first {EXCERPT_BYTES} of {} bytes", blob.bytes);
        }
        self.room = self.room.saturating_sub(text.len());
        self.places.insert(blob.digest, self.texts.len());
        self.texts.push(text);
        Some(self.texts.len() - 1)
    }
}

fn plot(run: &Reviewed, episode: &EpisodeSummary) -> Value {
    let began = &episode.began;
    let points = run.curves.of(&episode.sandbox).iter().map(|point| {
        let totals = point.estimate.as_ref().map(|it| {
            it.total.iter().map(|band| [band.low, band.value, band.high].map(|n| n as f32)).collect::<Vec<_>>()
        });
        json!([point.index + 1, point.distinct, totals, point.estimate.as_ref().map(|it| it.credit.high as f32)])
    });
    json!({
        "name": escape_lines(if began.parent.is_some() { &episode.sandbox } else { &began.local_id }),
        "goal": escape_lines(&began.goal), "end": episode.end, "units": episode.units, "columns": began.method.columns,
        "threshold": began.method.continuation.threshold(), "points": points.collect::<Vec<_>>(),
    })
}

/// `facts` are the labelled lines of the review screen.
pub fn page(run: &Reviewed, facts: &[Vec<String>], with_content: bool) -> String {
    let (began, started) = run.summary.started.as_ref().expect("it was checked on reading");
    let no_blobs = Blobs::default();
    let blobs = if with_content { &run.evidence.blobs } else { &no_blobs };
    let left_out = "(not in this page: `openchia evidence RUN --exchange N` shows it)".to_owned();
    let mut texts = Texts {
        blobs,
        places: HashMap::new(),
        texts: vec![left_out],
        room: if with_content { BUDGET_BYTES } else { 0 },
    };

    let logs = run.summary.logs.iter().map(|(stream, blob)| (format!("({stream})"), *blob));
    let files = logs.chain(run.summary.outputs.iter().map(|output| (escape_lines(&output.path), output.content)));
    let of_children = run.summary.episodes.iter().skip(1).flat_map(|episode| {
        let logs = episode.logs.iter().map(|(stream, blob)| (stream.as_str(), *blob));
        let all = logs.chain(episode.changes.iter().map(|changes| ("diff", changes.patch)));
        all.chain(episode.artifacts.iter().map(|blob| ("artifact", *blob)))
            .map(|(what, blob)| (format!("({what} of {})", escape_lines(&episode.sandbox)), blob))
    });
    let files = files.chain(of_children);
    let files: Vec<_> =
        files.map(|(name, blob)| json!([name, blob.bytes, blob.digest, texts.add(Some(blob))])).collect();
    let row = |exchange: &Exchange| {
        let charged = exchange.charge();
        let content =
            [Some(exchange.request_head), exchange.request_body, exchange.response_head, exchange.response_body]
                .map(|blob| texts.add(blob));
        json!([
            exchange.id,
            exchange.time.duration_since(*began).as_micros() as f64 / 1000.0,
            exchange.duration_ms,
            exchange.kind,
            escape_lines(&exchange.line()),
            exchange.outcome,
            exchange.status,
            exchange.rule,
            exchange.reason.as_deref().map(escape_lines),
            exchange.response_body.map_or(0, |body| body.bytes),
            charged.tokens,
            charged.usd.map(|usd| usd.0),
            content,
        ])
    };
    let exchanges: Vec<Value> = run.outward().map(row).collect();

    let (mut room, rest) = (Some(BUDGET_BYTES), "`openchia evidence --transcript` has the rest");
    let turns = transcript::turns(run.outward().filter(|_| with_content), blobs).map_while(|turn| {
        let kept = turn.text.floor_char_boundary(EXCERPT_BYTES as usize);
        room = room?.checked_sub(kept + 32);
        let text = match room {
            None => format!("… {rest}"),
            Some(_) if kept < turn.text.len() => format!("{}\n… {rest}", escape_lines(&turn.text[..kept])),
            Some(_) => escape_lines(&turn.text),
        };
        Some(json!([turn.exchange, escape_lines(&turn.role), text]))
    });
    let ending = run.summary.ended.as_ref().map(|(_, ending)| ending);
    let data = json!({
        "run": started.run,
        "name": started.name,
        "status": ending.map_or("running", |ending| ending.status.as_str()),
        "replay": started.replay_of(),
        "verified": run.verdict.is_ok(),
        "unsealed": run.is_unsealed(),
        "duration": run.summary.duration().map(|took| took.as_secs_f64() * 1000.0),
        "facts": facts,
        "denials": run.summary.denials.iter().map(|denials| json!([denials.count, escape_lines(&denials.request), escape_lines(&denials.reason)])).collect::<Vec<_>>(),
        "exchanges": exchanges,
        "episodes": run.summary.episodes.iter().map(|episode| plot(run, episode)).collect::<Vec<_>>(),
        "turns": turns.collect::<Vec<_>>(),
        "files": files,
        "texts": texts.texts,
    });

    // The data goes in last, so that nothing in it is taken for a slot. Without `<` it cannot end its element.
    let body = PAGE.replace("{{script}}", SCRIPT).replacen("{{data}}", &data.to_string().replace('<', "\\u003c"), 1);
    head("openchia run", SCRIPT) + &body
}

fn head(title: &str, script: &str) -> String {
    let source = |text: &str| format!("'sha256-{}'", BASE64_STANDARD.encode(Digest::of(text).0));
    let policy = format!(
        "default-src 'none'; style-src {}; script-src {}; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
        source(STYLE),
        source(script)
    );
    HEAD.replace("{{title}}", title).replace("{{policy}}", &policy).replace("{{style}}", STYLE)
}

/// A page with a row for each run. A row's first cell is the run's id, and links to its report.
pub fn listing(titles: &[&str], rows: &[Vec<String>]) -> String {
    let text = |cell: &String| escape_lines(cell).replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;");
    let row = |cells: &Vec<String>| {
        let rest: String = cells[1..].iter().map(|cell| format!("<td>{}", text(cell))).collect();
        format!("<tr><td><a href=\"/runs/{0}\">{0}</a>{rest}\n", text(&cells[0]))
    };
    let table = format!("<tr><th>{}\n{}", titles.join("<th>"), rows.iter().map(row).collect::<String>());
    head("openchia runs", "") + &LISTING.replacen("{{rows}}", &table, 1)
}
