//! How each way of ending is put to the user.

use std::io;

use openchia_broker::Fatal;
use openchia_protocol::{
    evidence::{Ending, Status},
    limits::{Ceiling, Limits},
    units::Size,
    wire::{Exceeded, Usage, Violation},
};

pub fn invalid(violation: Violation) -> Ending {
    Ending::because(Status::Invalid, format!("the worker broke the protocol: {violation}"))
}

pub fn cancelled() -> Ending {
    Ending::because(Status::Cancelled, "it was asked to stop")
}

pub fn cannot_write(error: io::Error) -> Ending {
    Ending::because(Status::Interrupted, Fatal::Journal(error).to_string())
}

pub fn passed(ceiling: Ceiling, limits: &Limits, detail: &str) -> Ending {
    let limit = limits.describe(ceiling);
    Ending::at_ceiling(
        ceiling,
        format!(
            "it passed its {ceiling} limit of {limit}{detail}: raise `limits.{ceiling}` in openchia.yaml, or pass `--limit {ceiling}=...` to exec"
        ),
    )
}

pub fn at_ceiling(exceeded: Exceeded, limits: &Limits, usage: Option<Usage>) -> Ending {
    match exceeded {
        Exceeded::Memory => {
            let files = usage.map(|usage| {
                format!(", of which {} was files in scratch", Size(usage.peak_scratch_bytes).approximate())
            });
            passed(Ceiling::Memory, limits, &files.unwrap_or_default())
        }
        Exceeded::Processes => passed(Ceiling::Processes, limits, ", threads included"),
        Exceeded::Scratch => passed(Ceiling::Scratch, limits, ""),
        Exceeded::Time => passed(Ceiling::Time, limits, ""),
    }
}
