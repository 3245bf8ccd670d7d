//! The one table from which the MCP tools, the HTTP routes and the OpenAPI description are made.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use schemars::{Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Problem, ProblemKind, Service, reading::*, starting::*};
use crate::review::package::PackageView;

/// A result holds no more than this of any list, map or text, and says when it was cut.
const MAX_ITEMS: usize = 200;
const MAX_TEXT_BYTES: usize = 96 << 10;

pub struct Operation {
    pub name: &'static str,
    pub method: &'static str,
    /// Its `{parts}` are fields of the input.
    pub path: &'static str,
    pub description: &'static str,
    pub input: fn(&mut SchemaGenerator) -> Schema,
    pub output: fn(&mut SchemaGenerator) -> Schema,
    pub call: fn(Arc<Service>, Value) -> BoxFuture<'static, Result<Value, Problem>>,
}

fn parse<T: DeserializeOwned>(input: Value) -> Result<T, Problem> {
    serde_path_to_error::deserialize(input).map_err(|error| Problem::new(ProblemKind::Malformed, error))
}

/// True if it cut something.
fn cut(value: &mut Value) -> bool {
    match value {
        Value::String(text) => text.drain(text.floor_char_boundary(MAX_TEXT_BYTES)..).next().is_some(),
        Value::Array(items) => {
            let is_long = items.drain(items.len().min(MAX_ITEMS)..).len() > 0;
            is_long | (items.iter_mut().map(cut).filter(|was| *was).count() > 0)
        }
        Value::Object(members) => {
            let (before, mut seen) = (members.len(), 0..);
            members.retain(|_, _| seen.next() < Some(MAX_ITEMS));
            (before > MAX_ITEMS) | (members.values_mut().map(cut).filter(|was| *was).count() > 0)
        }
        _ => false,
    }
}

fn bounded(mut value: Value) -> Value {
    if cut(&mut value) {
        value["truncated"] = true.into();
    }
    value
}

macro_rules! operations {
    ($($name:ident($input:ty) -> $output:ty, $method:literal $path:literal: $description:literal;)+) => {
        pub static OPERATIONS: &[Operation] = &[$(Operation {
            name: stringify!($name),
            method: $method,
            path: $path,
            description: $description,
            input: <$input as schemars::JsonSchema>::json_schema,
            output: SchemaGenerator::subschema_for::<$output>,
            call: |service, input| async move {
                let output: $output = service.$name(parse::<$input>(input)?).await?;
                Ok(bounded(json!(output)))
            }.boxed(),
        }),+];
    };
}

operations! {
    exec(Exec) -> RunState, "POST" "/v1/exec":
        "Run code or a command in a sandbox with no network and no secrets. Files that it writes in its folder are its outputs.";
    build_package(Build) -> PackageView, "POST" "/v1/packages":
        "Build a folder with an openchia.yaml into a package, and say what it may do and whether it needs approval.";
    show_package(OfPackage) -> PackageView, "GET" "/v1/packages/{package}":
        "Say what a built package may do, and whether it is approved.";
    request_approval(Ask) -> PackageView, "POST" "/v1/packages/{package}/approval-request":
        "Put a package before a person, who approves it with `openchia approve`. Nothing here can approve.";
    start_run(Start) -> RunState, "POST" "/v1/runs":
        "Start a built package that is approved, or needs no approval.";
    list_runs(List) -> Runs, "GET" "/v1/runs": "List runs, newest first.";
    wait_run(Wait) -> RunState, "GET" "/v1/runs/{run}":
        "Give a run's state, after waiting for it to end or pause.";
    advance_run(OfRun) -> RunState, "POST" "/v1/runs/{run}/next": "Let a run that was started with `step` go on to its next round.";
    stop_run(OfRun) -> RunState, "POST" "/v1/runs/{run}/stop": "Cancel a run.";
    read_logs(Logs) -> Piece, "GET" "/v1/runs/{run}/logs": "Read a piece of a run's stdout or stderr.";
    read_output(OneOutput) -> Piece, "GET" "/v1/runs/{run}/output": "Read a piece of one of a run's output files.";
    read_evidence(OfRun) -> serde_json::Map<String, Value>, "GET" "/v1/runs/{run}/evidence":
        "Verify a run, and give its evidence: what it reached, spent and was denied.";
}
