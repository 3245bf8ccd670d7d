//! The operator's own test of a route: one tiny call, outside any run.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use openchia_protocol::wire::RequestHead;
use serde_json::json;

use super::{
    Api, Operation,
    call::bare_header,
    request::{ModelRequest, headers_for},
};
use crate::{
    Run, client,
    exchange::clip,
    settings::{Route, Settings},
};

const OUTPUT_CAP: u64 = 16;
const PATIENCE: Duration = Duration::from_secs(60);

/// How long the answer took, or why there was none.
pub async fn probe(run: &Run, settings: &Arc<Settings>, route: &Route, api: Api) -> Result<Duration, String> {
    let body = match api {
        Api::ChatCompletions | Api::AnthropicMessages => {
            json!({"model": "", "messages": [{"role": "user", "content": "Say ok."}]})
        }
        Api::Responses | Api::Embeddings => json!({"model": "", "input": "Say ok."}),
    };
    let (operation, head) = (Operation::of(api), RequestHead::default());
    let body = ModelRequest::parse(operation, &head, body.to_string().as_bytes())
        .map_err(|failure| failure.reason)?
        .body_for(route, OUTPUT_CAP);
    let (mut headers, _) = headers_for(api, &head, route);
    if let Some(name) = &route.credential {
        headers.extend([run
            .credentials
            .header(settings, name, bare_header(route))
            .await
            .map_err(|error| error.to_string())?]);
    }
    let client = run.clients.get(settings, &run.credentials).await?.routes;

    let began = Instant::now();
    let sent = client.post(operation.url(route, &head)).headers(headers).body(body).timeout(PATIENCE).send().await;
    let response = sent.map_err(|error| client::describe(&error))?;
    let status = response.status();
    let answer = response.bytes().await.map_err(|error| client::describe(&error))?;
    if status.is_success() {
        return Ok(began.elapsed());
    }
    Err(format!("{status}: {}", clip(String::from_utf8_lossy(&run.credentials.secrets().remove(answer)).trim())))
}
