//! Turns requests into the operations' inputs, and their outcomes into responses.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::{
        Path, Query, State,
        rejection::{BytesRejection, PathRejection, QueryRejection},
    },
    http::{HeaderValue, StatusCode, header},
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
    routing::{MethodFilter, get, on},
};
use openchia::service::{OPERATIONS, Operation, Problem, ProblemKind, Service};
use openchia_protocol::evidence::LogStream;
use serde_json::{Map, Value, json};

pub const EVENTS: &str = "/v1/runs/{run}/events";
const POLL: Duration = Duration::from_millis(50);

type Parts = Result<Path<HashMap<String, String>>, PathRejection>;
type Pairs = Result<Query<Vec<(String, String)>>, QueryRejection>;

pub fn status_of(kind: ProblemKind) -> StatusCode {
    match kind {
        ProblemKind::Malformed => StatusCode::BAD_REQUEST,
        ProblemKind::Unauthorized => StatusCode::UNAUTHORIZED,
        ProblemKind::Forbidden | ProblemKind::NeedsApproval => StatusCode::FORBIDDEN,
        ProblemKind::NotFound => StatusCode::NOT_FOUND,
        ProblemKind::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
        ProblemKind::Refused => StatusCode::CONFLICT,
        ProblemKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ProblemKind::Busy => StatusCode::TOO_MANY_REQUESTS,
        ProblemKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

pub fn answer(outcome: Result<Value, Problem>) -> Response {
    let (status, body) = outcome
        .map_or_else(|problem| (status_of(problem.kind), json!({"error": problem})), |body| (StatusCode::OK, body));
    let mut response = (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response();
    let extra = match status {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
        _ => None,
    };
    response.headers_mut().extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn malformed(cause: impl ToString) -> Problem {
    Problem::new(ProblemKind::Malformed, cause)
}

pub fn routes() -> Router<Arc<Service>> {
    let add = |routes: Router<_>, operation: &'static Operation| {
        let schema = Arc::new((operation.input)(&mut schemars::SchemaGenerator::default()).to_value());
        let handler = async move |State(service), parts: Parts, pairs: Pairs, body: Result<Bytes, BytesRejection>| {
            answer(async { (operation.call)(service, input(operation, &schema, parts, pairs, body)?).await }.await)
        };
        routes.route(
            operation.path,
            on(if operation.method == "GET" { MethodFilter::GET } else { MethodFilter::POST }, handler),
        )
    };
    OPERATIONS.iter().fold(Router::new().route(EVENTS, get(events)), add)
}

/// The path's parts, with a GET's query or a POST's body.
fn input(
    operation: &Operation,
    schema: &Value,
    parts: Parts,
    pairs: Pairs,
    body: Result<Bytes, BytesRejection>,
) -> Result<Value, Problem> {
    let body = body.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => {
            Problem::new(ProblemKind::TooLarge, "the body is over 8MiB: pass large files as inputs")
        }
        _ => malformed(rejection),
    })?;
    let mut input = Map::new();
    let mut named = parts.map_err(malformed)?.0.into_iter().collect::<Vec<_>>();
    if operation.method == "GET" {
        named.extend(pairs.map_err(malformed)?.0);
    } else if !body.is_empty() {
        input = serde_json::from_slice(&body)
            .map_err(|error| malformed(format_args!("the body is not a JSON object: {error}")))?;
    }
    for (name, text) in named {
        let kinds = schema["properties"][&name]["type"].to_string();
        let number =
            text.parse::<serde_json::Number>().ok().filter(|_| kinds.contains("integer") || kinds.contains("number"));
        if input.insert(name.clone(), number.map_or(text.into(), Value::from)).is_some() {
            return Err(malformed(format_args!("`{name}` is given twice")));
        }
    }
    Ok(input.into())
}

/// `stdout` and `stderr` events, each a JSON string, and then `end` with the run's state.
async fn events(State(service): State<Arc<Service>>, parts: Parts) -> Response {
    let state = async |service: &Arc<Service>, run: &str| {
        let wait_run = OPERATIONS.iter().find(|operation| operation.name == "wait_run").expect("it is in the table");
        (wait_run.call)(service.clone(), json!({"run": run})).await
    };
    let run = match parts.map_err(malformed) {
        Ok(Path(parts)) => {
            state(&service, &parts["run"]).await.map(|found| found["run"].as_str().unwrap_or_default().to_owned())
        }
        Err(problem) => Err(problem),
    };
    let Ok(run) = run else { return answer(run.map(Value::from)) };

    let (events, mut queue) = tokio::sync::mpsc::channel(4);
    let follow = async move {
        let send =
            async |name: &str, data: Value| events.send(Event::default().event(name).data(data.to_string())).await.ok();
        let mut offsets = [(LogStream::Stdout, 0), (LogStream::Stderr, 0)];
        while !events.is_closed() {
            let (mut is_over, mut is_quiet) = (true, true);
            for (stream, offset) in &mut offsets {
                let (piece, has_ended) = match service.clone().follow(run.clone(), *stream, *offset).await {
                    Ok(next) => next,
                    Err(problem) => return send("end", json!({"error": problem})).await,
                };
                is_over &= has_ended;
                if !piece.text.is_empty() {
                    (*offset, is_quiet) = (piece.next_offset, false);
                    send(stream.as_str(), piece.text.into()).await?;
                }
            }
            match (is_over, is_quiet) {
                (true, true) => break,
                (false, true) => tokio::time::sleep(POLL).await,
                _ => {}
            }
        }
        send("end", state(&service, &run).await.unwrap_or_else(|problem| json!({"error": problem}))).await
    };
    tokio::spawn(follow);
    let stream = futures_util::stream::poll_fn(move |context| {
        queue.poll_recv(context).map(|event| event.map(Ok::<_, std::convert::Infallible>))
    });
    Sse::new(stream).keep_alive(KeepAlive::default()).into_response()
}
