//! openchia's own API inside the sandbox. Nothing here leaves the host.

use openchia_protocol::{
    evidence::{Event, Kind},
    layout,
    wire::{Incoming, RequestHead},
};
use serde_json::{Map, Value, json};

use crate::{
    Broker, Fatal, MAX_LOCAL_CALLS,
    denial::Failure,
    exchange::{Exchange, Stop},
    lock, model,
};

const MAX_BODY_BYTES: usize = 1 << 20;
/// Bodies are kept, so their sum has a ceiling too.
const BYTES_PER_CALL: usize = 1 << 10;

pub fn is_origin(head: &RequestHead) -> bool {
    !head.tls && ["127.0.0.1", "127.0.0.1:80", "localhost", "localhost:80"].contains(&head.authority.as_str())
}

pub fn is_for_us(broker: &Broker, head: &RequestHead) -> bool {
    let lists_models =
        head.method == "GET" && head.path().ends_with("/v1/models") && !broker.authority.models.is_empty();
    is_origin(head) || (lists_models && model::is_provider(head))
}

pub async fn serve(mut exchange: Exchange<'_>, body: Incoming) -> Result<(), Fatal> {
    let result = answer(&mut exchange, body).await;
    exchange.close(result).await
}

async fn answer(exchange: &mut Exchange<'_>, mut body: Incoming) -> Result<(), Stop> {
    let broker = exchange.broker;
    if lock(&broker.run.counts).local_calls >= MAX_LOCAL_CALLS {
        return Err(Failure::denied(format_args!(
            "the run has made its {MAX_LOCAL_CALLS} calls to openchia's own API"
        ))
        .into());
    }
    let content = exchange.read_body(&mut body, MAX_BODY_BYTES).await?;
    let content =
        content.ok_or_else(|| Failure::request_too_large("the body is over 1MiB: write large results to /out"))?;
    lock(&broker.run.counts).local_calls += 1 + ((content.len() + exchange.head.bytes()) / BYTES_PER_CALL) as u64;
    let malformed = |error| Failure::malformed(format_args!("the body is not the JSON that this call takes: {error}"));

    let mut event = None;
    let reply = match (exchange.head.method.as_str(), exchange.head.path()) {
        ("GET", "/openchia/v1/inputs") => {
            broker.inputs.iter().map(|name| (name.to_string(), format!("{}/{name}", layout::INPUTS))).collect()
        }
        ("GET", "/openchia/v1/budget") => budget(broker),
        ("POST", "/openchia/v1/result") => {
            serde_json::from_slice::<Value>(&content).map_err(malformed)?;
            event = exchange.body.map(Event::Result);
            json!({})
        }
        ("POST", "/openchia/v1/progress") => {
            broker.host.progress(serde_json::from_slice(&content).map_err(malformed)?);
            json!({})
        }
        ("GET", path) if path.ends_with("/v1/models") => {
            let models: Vec<_> = broker.authority.models.keys().map(|slot| describe(broker, slot)).collect();
            let id = |model: Option<&Value>| model.map(|model| model["id"].clone());
            json!({"object": "list", "first_id": id(models.first()), "last_id": id(models.last()), "has_more": false, "data": models})
        }
        ("GET", path) if path.starts_with("/v1/models/") => {
            let slot = broker.authority.slot_for(&path["/v1/models/".len()..]);
            describe(broker, slot.ok_or_else(|| Failure::denied("that model is not one of the package's slots"))?.0)
        }
        // Claude Code's check that its server is there.
        ("GET" | "HEAD", "/api/hello") => json!({}),
        _ => {
            let reason =
                "this address serves the model APIs under /v1 and openchia's own under /openchia/v1, and not this call";
            return Err(Failure::denied(reason).into());
        }
    };
    exchange.kind = Kind::Local;
    exchange.record(true)?;
    event.map(|event| broker.host.record(event)).transpose()?;
    exchange.answer_json(200, reply.to_string().as_bytes(), true).await
}

/// Has the fields of both OpenAI's and Anthropic's lists.
fn describe(broker: &Broker, slot: &str) -> Value {
    let apis = broker.host.settings().ok().and_then(|settings| Some(settings.models.get(slot)?.api_mode.clone()));
    json!({
        "id": slot, "object": "model", "created": 0, "owned_by": "openchia",
        "type": "model", "display_name": slot, "created_at": "1970-01-01T00:00:00Z",
        "apis": apis.unwrap_or_default(),
    })
}

fn budget(broker: &Broker) -> Value {
    let left =
        |rule: &openchia_protocol::rule::Rule| rule.max_requests.saturating_sub(broker.requests_made(&rule.name));
    let requests: Map<_, _> =
        broker.authority.rules.iter().map(|rule| (rule.name.to_string(), left(rule).into())).collect();
    let slots = broker.authority.models.iter();
    let models: Map<_, _> = slots
        .map(|(name, slot)| (name.to_string(), json!(broker.run.books.left(&broker.account, name, slot))))
        .collect();
    json!({"usd": broker.run.books.left_for_run(), "models": models, "requests": requests})
}
