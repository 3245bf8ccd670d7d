//! The calls under `/openchia/v1/episode`. Each leaves a record of its own kind, so none is an exchange.

use std::sync::Arc;

use openchia_broker::Host;
use openchia_protocol::{
    episode::{Decision, HandoffType, Rejection, UnitOutcome, check_ids},
    evidence::{Ending, Event},
    wire::{Incoming, Outgoing, RequestHead, ResponseHead},
};
use serde_json::{Map, Value, json};

use super::{Live, MAX_REJECTIONS, Refusal, spend};
use crate::lock;

const ROOT: &str = "/openchia/v1/episode";
const MAX_BODY_BYTES: usize = 16 << 20;

pub fn is_for_us(head: &RequestHead) -> bool {
    openchia_broker::is_origin(head) && head.path().starts_with(ROOT)
}

pub async fn serve(live: Arc<Live>, head: RequestHead, from: Incoming, mut to: Outgoing) -> Result<(), Ending> {
    let error = |field: &str, message: String| {
        json!({"error": {"message": format!("openchia: {message}"), "field": field}}).to_string().into_bytes()
    };
    let (status, body) = match answer(&live, &head, from).await {
        Ok(body) => (200, body),
        Err(Refusal::Stopped) => {
            (409, error("", "the Episode has been told to stop, or has all of its units under way".into()))
        }
        Err(Refusal::Rejected(rejection)) => {
            let body = error(&rejection.field, rejection.to_string());
            let counted = spend(&live.context.stage.tree.rejections, 1, MAX_REJECTIONS, "refused calls");
            match counted.and_then(|()| Ok(live.context.record(Event::Rejected(rejection))?)) {
                Err(Refusal::Fatal(ending)) => return Err(ending),
                _ => (400, body),
            }
        }
        Err(Refusal::Fatal(ending)) => return Err(ending),
    };
    to.reply(ResponseHead { status, headers: vec![("content-length".into(), body.len().to_string().into())] });
    let _ = to.send(&body).await;
    to.finish();
    Ok(())
}

async fn read(mut from: Incoming) -> Result<Vec<u8>, Rejection> {
    let mut body = Vec::new();
    while let Some(bytes) = from.next().await.map_err(|_| Rejection::new("body", "was cut short"))? {
        body.extend_from_slice(&bytes);
        if body.len() > MAX_BODY_BYTES {
            return Err(Rejection::new("body", "is over 16MiB"));
        }
    }
    Ok(body)
}

/// A JSON object with no other keys than these.
fn object(body: &[u8], keys: &[&str]) -> Result<Map<String, Value>, Rejection> {
    let mut path = serde_path_to_error::Track::new();
    let mut reader = serde_json::Deserializer::from_slice(if body.is_empty() { b"{}" } else { body });
    let parsed: Result<Map<_, _>, _> =
        serde::Deserialize::deserialize(serde_path_to_error::Deserializer::new(&mut reader, &mut path));
    // JSON has no word for a number that is not finite, so that is found here.
    let object = parsed.and_then(|object| reader.end().map(|()| object)).map_err(|error| {
        Rejection::new(
            path.path().to_string().replace('?', "body"),
            format_args!(
                "is not valid JSON with finite numbers: {}",
                error.to_string().chars().take(200).collect::<String>()
            ),
        )
    })?;
    match object.keys().find(|key| !keys.contains(&key.as_str())) {
        Some(key) => Err(Rejection::new(key, format_args!("is not one of {}", keys.join(", ")))),
        None => Ok(object),
    }
}

async fn answer(live: &Arc<Live>, head: &RequestHead, from: Incoming) -> Result<Vec<u8>, Refusal> {
    let (body, episode) = (read(from).await?, live.episode());
    let path = head.path()[ROOT.len()..].trim_start_matches('/');
    let value = match (head.method.as_str(), path.split_once('/').unwrap_or((path, ""))) {
        ("GET", ("", "")) => {
            let children = live
                .context
                .stage
                .manifest()
                .episodes
                .iter()
                .filter(|other| other.parent.as_ref() == Some(&episode.local_id));
            let children: Map<_, _> = children
                .map(|child| {
                    (child.local_id.to_string(), json!({"receives": child.receives, "returns": child.returns}))
                })
                .collect();
            let state = lock(&live.state);
            json!({
                "local_id": episode.local_id, "goal": episode.goal, "columns": episode.columns, "max_units": episode.max_units,
                "handoff": live.received, "returns": episode.returns, "children": children,
                "units": state.tally.units, "decision": state.tally.decision(),
            })
        }
        ("POST", ("units", "")) => {
            let body = object(&body, &["outcome", "ids"])?;
            let outcome = body.get("outcome").map_or(Some(UnitOutcome::Observed), |word| word.as_str()?.parse().ok());
            let outcome = outcome.ok_or_else(|| Rejection::new("outcome", "is not observed, failed or excluded"))?;
            let ids = check_ids(&body, &episode.columns)?;
            live.pauses.wait().await;
            let judgement = live.add_unit(outcome, &ids, None)?;
            live.pause_if(judgement.decision == Decision::GoOn).await?;
            return Ok(serde_json::to_vec(&judgement).expect("it is plain data"));
        }
        ("POST", ("children", child)) => live.call(child, &object(&body, &HandoffType::PARTS)?).await?,
        ("POST", ("result", "")) => {
            let body = object(&body, &[&HandoffType::PARTS[..], &["ids"]].concat())?;
            let handoff = episode.returns.read(&body, |digest| live.artifacts.holds(digest))?;
            lock(&live.state).result = Some((handoff, check_ids(&body, &episode.returns.columns)?));
            json!({})
        }
        ("POST", ("source-failed", "")) => {
            lock(&live.state).source_failed = true;
            json!({})
        }
        ("POST", ("artifacts", "")) => json!({"digest": live.artifacts.make(&body)?}),
        ("GET", ("artifacts", digest)) => return live.artifacts.read(digest),
        _ => return Err(Rejection::new(head.path(), "is not a call of the Episode API").into()),
    };
    Ok(value.to_string().into_bytes())
}
