//! One screen that says what ran, who approved it, what it touched and what it cost.

use openchia::{review::Reviewed, store::verify::Evidence};
use openchia_protocol::{
    Digest,
    evidence::{Blob, Enforcement, Launched, Predecessor, Runtime, Source},
    units::Size,
};

use super::{
    describe,
    print::{self, Table, some},
    receipt, verify,
};

fn excerpt(text: &str) -> String {
    text.chars().take(300).chain(text.chars().nth(300).map(|_| '…')).collect()
}

pub fn screen(run: &Reviewed) -> Table {
    let Reviewed { summary, verdict, evidence: Evidence { blobs, seal, .. }, .. } = run;
    let mut table = Table::default();
    let Some((time, started)) = &summary.started else { return table };
    let text_of = |blob: Blob| blobs.excerpt(blob, 4096).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let state = summary.ended.as_ref().map_or(
        if seal.is_some() {
            "has no readable end"
        } else if summary.is_paused {
            "is paused until `openchia next`"
        } else {
            "is running"
        }
        .into(),
        |(_, ending)| {
            format!(
                "{} (exit {}){}",
                ending.status,
                ending.exit_code,
                if ending.recovered { ", recovered after a crash" } else { "" }
            )
        },
    );
    table.field("Run", format_args!("{} {state}", started.run));
    table.section(
        "Follows",
        started.predecessor.iter().map(|predecessor| match predecessor {
            Predecessor::Replayed { run, .. } => format!(
                "a REPLAY of run {run}: its {} came from that record, and nothing left",
                print::count(summary.replayed, "answer")
            ),
            Predecessor::Resumed { run, .. } => {
                format!("resumes run {run}, whose record gave {}", print::count(summary.replayed, "answer"))
            }
        }),
    );
    table.section("Because", summary.ended.iter().filter_map(|(_, ending)| ending.reason.as_ref()));
    match verdict {
        Ok(verified) => table.field("Evidence", verify::describe(verified)),
        Err(_) if run.is_unsealed() => table.field("Evidence", "not sealed yet"),
        Err(error) => table.field("Evidence", format_args!("DOES NOT VERIFY: {error}")),
    }
    let took = summary.duration().map(|took| format!(", and took {}", print::duration(took))).unwrap_or_default();
    table.field("Started", format_args!("{} by {}{took}", print::time(*time), started.user));
    table.field("Package", format_args!("{} {}", started.name, started.package));
    table.section(
        "Approval",
        started.approvals().map(describe::approved).chain(started.approval.is_none().then(|| "none was needed".into())),
    );
    table.section("Layers", started.layers.iter().map(|layer| format!("{} {}", layer.target, layer.snapshot)));
    table.section(
        "Command",
        text_of(started.command).map(|words| excerpt(&print::command(words.split_terminator('\0')))),
    );
    table.section(
        "Workspace",
        started.workspace.as_ref().map(|workspace| {
            let changed = print::count(summary.changes.as_ref().map_or(0, |changes| changes.files), "file");
            let dirty = if workspace.uncommitted.is_some() { " with uncommitted changes" } else { "" };
            format!(
                "{} at {}{dirty}; {changed} changed",
                workspace.folder,
                workspace.commit.as_deref().unwrap_or("no commit")
            )
        }),
    );
    table.section("Episodes", super::tree::ended(summary));
    if let Some(launched) = &summary.launched {
        sandbox(&mut table, launched);
    }
    table.section(
        "Used",
        summary.usage.map(|usage| {
            let (memory, files) =
                (Size(usage.peak_memory_bytes).approximate(), Size(usage.peak_scratch_bytes).approximate());
            format!(
                "{} ms of CPU; at most {memory} of memory, {files} of scratch and {} process{}",
                usage.cpu_ms,
                usage.peak_processes,
                if usage.peak_processes == 1 { "" } else { "es" }
            )
        }),
    );

    table.section(
        "Denied",
        some(
            summary
                .denials
                .iter()
                .map(|denials| format!("{} × {}: {}", denials.count, denials.request, denials.reason)),
        ),
    );
    table.section(
        "Hosts",
        some(summary.hosts.iter().map(|(host, traffic)| {
            let failed = if traffic.failed > 0 { format!(", {} failed", traffic.failed) } else { String::new() };
            format!(
                "{host}: {}{failed}, {} received",
                print::count(traffic.requests, "request"),
                Size(traffic.bytes_received).approximate()
            )
        })),
    );
    table.section("Hosts", summary.hosts.is_empty().then_some("none was contacted"));
    table.section(
        "Models",
        some(summary.models.iter().map(|(slot, spend)| format!("{slot}: {}", receipt::spend(spend)))),
    );
    let sized =
        |name: &str, bytes, digest: Digest| format!("{name} ({}, {})", Size(bytes).approximate(), digest.short());
    table.section(
        "Inputs",
        some(started.inputs.iter().map(|input| sized(&input.name, input.bytes, input.file.unwrap_or(input.snapshot)))),
    );
    table.section(
        "Outputs",
        some(summary.outputs.iter().map(|output| sized(&output.path, output.content.bytes, output.content.digest))),
    );
    table.section("Logs", summary.logs.iter().map(|(stream, blob)| sized(stream.as_str(), blob.bytes, blob.digest)));
    table.section("Result", summary.result.and_then(text_of).map(|result| excerpt(&result)));
    table
}

fn sandbox(table: &mut Table, launched: &Launched) {
    let passed_over = launched.passed_over.iter().map(|(executor, reason)| format!("not {executor}, since {reason}"));
    table.section("Executor", [launched.executor.to_string()].into_iter().chain(passed_over));
    table.field("Runtime", runtime(&launched.runtime));
    for (label, source) in [("Inspected", Source::Inspected), ("Reported", Source::Reported)] {
        let facts: Vec<_> = launched
            .protections
            .iter()
            .filter(|(_, fact)| fact.source == source)
            .map(|(name, fact)| format!("{name}: {}", fact.value))
            .collect();
        table.section(label, facts.chunks(3).map(|line| line.join("; ")));
    }
    for enforcement in Enforcement::ALL {
        let held = launched
            .enforcement
            .iter()
            .filter(|(_, by)| *by == enforcement)
            .map(|(ceiling, _)| format!("{ceiling} {}", launched.limits.describe(*ceiling)));
        table.field(
            if *enforcement == Enforcement::Kernel { "Limits" } else { "" },
            format_args!("{enforcement}: {}", print::list(held)),
        );
    }
}

pub fn runtime(runtime: &Runtime) -> String {
    match runtime {
        Runtime::Image { reference, digest } => format!("{reference} {digest}"),
        Runtime::Host { files, observed } => {
            format!("{} by digest; observed: {}", print::count(files.len(), "file"), observed.join(" "))
        }
    }
}
