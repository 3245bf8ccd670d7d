//! A model request: read from the program, sized for the budget, and written afresh for a route.

use http::{HeaderMap, HeaderName, HeaderValue, header};
use openchia_protocol::{text::Name, wire::RequestHead};
use serde_json::{Map, Value};

use super::{Api, Operation, budget::Demand, gate};
use crate::{
    denial::Failure,
    exchange::clip,
    settings::{CapField, Route},
};

/// Bounds the memory that parsing takes.
const MAX_VALUES: usize = 1_000_000;
const MAX_CHOICES: u64 = 128;
/// For a client that sets no cap. Most models accept it.
const DEFAULT_OUTPUT_CAP: u64 = 16_384;
const LEAST_USEFUL_OUTPUT: u64 = 16;
const LEAST_THINKING_BUDGET: u64 = 1024;

/// What providers add to a prompt, in tokens, at most.
const TEMPLATE_TOKENS: u64 = 64;
const TOOL_USE_TOKENS: u64 = 1000;
const BUILTIN_TOOL_TOKENS: u64 = 5000;
/// The dearest case that providers document: a large picture on gpt-4o-mini.
const PICTURE_TOKENS: u64 = 50_000;

pub struct ModelRequest {
    pub operation: Operation,
    pub model: String,
    pub output_cap: Option<u64>,
    /// The program did not ask for the usage chunk that the meter needs, and must not get it.
    pub hide_usage: bool,
    cap_field: Option<&'static str>,
    thinking_budget: Option<u64>,
    choices: u64,
    bytes: u64,
    body: Map<String, Value>,
}

impl ModelRequest {
    pub fn parse(operation: Operation, head: &RequestHead, bytes: &[u8]) -> Result<Self, Failure> {
        if head.header("content-encoding").is_some_and(|coding| coding != b"identity") {
            return Err(Failure::malformed("a model request must not be compressed (`Content-Encoding`)"));
        }
        if bytes.len() > MAX_VALUES && memchr::memchr3_iter(b',', b'[', b'{', bytes).count() > MAX_VALUES {
            return Err(Failure::request_too_large(format_args!("the request has more than {MAX_VALUES} values")));
        }
        let mut body: Map<String, Value> = serde_json::from_slice(bytes).map_err(|error| {
            // serde quotes a mistyped value, which is content and belongs in no record.
            let cause = if error.is_data() { "it is another kind of value".into() } else { error.to_string() };
            Failure::malformed(format_args!("the request is not a JSON object: {cause}"))
        })?;
        let must = |field: &str, be: &str| Failure::malformed(format_args!("`{field}` must be {be}"));
        let given = |field: &str| body.get(field).filter(|value| !value.is_null());
        let count = |field| {
            given(field).map(|value| {
                value.as_u64().filter(|count| *count > 0).ok_or_else(|| must(field, "a whole number above zero"))
            })
        };

        let model = clip(given("model").and_then(Value::as_str).ok_or_else(|| must("model", "the name of a slot"))?);
        let streams =
            given("stream").map(|value| value.as_bool().ok_or_else(|| must("stream", "true or false"))).transpose()?;
        if matches!(operation.api, Api::ChatCompletions | Api::AnthropicMessages)
            && !given("messages").is_some_and(Value::is_array)
        {
            return Err(must("messages", "a list"));
        }
        if given("stream_options").is_some_and(|options| !options.is_object()) {
            return Err(must("stream_options", "an object"));
        }
        let choices = count("n").transpose()?.unwrap_or(1);
        if choices > MAX_CHOICES {
            return Err(must("n", "at most 128"));
        }
        let (mut cap_field, mut output_cap) = (None, None);
        for field in cap_fields(operation) {
            if let Some(cap) = count(field).transpose()? {
                (cap_field, output_cap) = (Some(*field), Some(cap));
            }
        }
        let thinking_budget = given("thinking").and_then(|thinking| thinking["budget_tokens"].as_u64());

        let mut hide_usage = false;
        if operation.api == Api::ChatCompletions && streams == Some(true) {
            let asked = &mut body.entry("stream_options").or_insert(Value::Null)["include_usage"];
            hide_usage = std::mem::replace(asked, true.into()) != true;
        }
        Ok(Self {
            operation,
            model,
            output_cap,
            hide_usage,
            cap_field,
            thinking_budget,
            choices,
            bytes: bytes.len() as u64,
            body,
        })
    }

    /// Passes the request through the gate for this route, and gives its worst case there.
    pub fn demand(&self, name: &Name, route: &Route) -> Result<Demand, Failure> {
        let extras = gate::check(self.operation.api, &self.body, &route.admit).map_err(|gate::Refused { what, name: found, at }| {
            let (found, at) = (clip(&found), clip(&at));
            Failure::denied(format_args!(
                "the {what} `{found}` (at `{at}`) is not admitted: the operator can add it to openchia.models.{name}.admit in config.yaml"
            ))
        })?;
        let asked = self.output_cap.unwrap_or(route.max_output_tokens.map_or(DEFAULT_OUTPUT_CAP, Into::into));
        let output_cap = if self.operation.has_output() {
            asked.min(route.max_output_tokens.map_or(u64::MAX, Into::into))
        } else {
            0
        };
        let least = LEAST_USEFUL_OUTPUT + self.thinking_budget.map_or(0, |_| LEAST_THINKING_BUDGET);
        let input_tokens = self.bytes.saturating_sub(extras.image_bytes)
            + TEMPLATE_TOKENS
            + TOOL_USE_TOKENS * u64::from(extras.has_tools)
            + BUILTIN_TOOL_TOKENS * extras.builtin_tools
            + PICTURE_TOKENS * (extras.images + extras.documents);
        Ok(Demand {
            is_new_call: !self.operation.is_free(),
            is_free: self.operation.is_free(),
            input_tokens: if self.operation.is_free() { 0 } else { input_tokens },
            output_cap,
            least_output_cap: least.min(output_cap),
            choices: self.choices,
            rates: route.price.map(|price| price.worst_rates(extras.long_cache)),
        })
    }

    /// Serialized from what was checked, so a repeated key cannot mean something else to the provider.
    pub fn body_for(&mut self, route: &Route, output_cap: u64) -> Vec<u8> {
        self.body.insert("model".into(), route.model.clone().into());
        if let [first, ..] = cap_fields(self.operation) {
            cap_fields(self.operation).iter().for_each(|field| drop(self.body.shift_remove(*field)));
            let field = match self.operation.api {
                Api::ChatCompletions => route
                    .output_cap_field
                    .or(required_cap_field(route))
                    .map(CapField::as_str)
                    .or(self.cap_field)
                    .unwrap_or(first),
                _ => first,
            };
            self.body.insert(field.into(), output_cap.into());
        }
        // Anthropic wants the thinking budget below the cap.
        if let Some(budget) = self.thinking_budget.filter(|_| self.operation.has_output()) {
            let lowered = self.output_cap > Some(output_cap) && budget >= output_cap;
            self.body["thinking"]["budget_tokens"] =
                if lowered { (output_cap / 2).max(LEAST_THINKING_BUDGET) } else { budget }.into();
        }
        let mut bytes = Vec::with_capacity(self.bytes as usize + 256);
        serde_json::to_writer(&mut bytes, &self.body).expect("it was parsed from JSON");
        bytes
    }

    /// Frees the prompt, which a long stream would otherwise hold.
    pub fn forget_body(&mut self) {
        self.body = Map::new();
    }
}

/// When a request has several, the last one counts.
fn cap_fields(operation: Operation) -> &'static [&'static str] {
    match operation.api {
        _ if !operation.has_output() => &[],
        Api::ChatCompletions => &["max_tokens", "max_completion_tokens"],
        Api::Responses => &["max_output_tokens"],
        _ => &["max_tokens"],
    }
}

/// OpenAI's reasoning models refuse `max_tokens`, and some compatible servers know nothing else.
fn required_cap_field(route: &Route) -> Option<CapField> {
    let host = route.base_url.host_str().unwrap_or_default();
    let is_openai = host == "api.openai.com" || host.ends_with(".azure.com");
    is_openai.then_some(CapField::MaxCompletionTokens)
}

/// The few headers that go to a provider, and the betas that were dropped from them.
pub fn headers_for(api: Api, head: &RequestHead, route: &Route) -> (HeaderMap, Vec<String>) {
    let mut headers = HeaderMap::new();
    let mut dropped = Vec::new();
    if api == Api::AnthropicMessages {
        headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
    }
    for name in ["accept", "user-agent", "anthropic-version", "x-codex-beta-features"] {
        if let Some(value) = head.header(name).and_then(|value| HeaderValue::from_bytes(value).ok()) {
            headers.insert(HeaderName::from_static(name), value);
        }
    }
    for name in ["anthropic-beta", "openai-beta"] {
        let values = head.headers.iter().filter(|(found, _)| found.eq_ignore_ascii_case(name));
        let betas = values
            .filter_map(|(_, value)| str::from_utf8(value).ok())
            .flat_map(|value| value.split(','))
            .map(str::trim);
        let is_word = |beta: &str| beta.chars().all(|c| c.is_ascii_alphanumeric() || "-_=.".contains(c));
        let (kept, unknown): (Vec<_>, Vec<_>) = betas
            .filter(|beta| !beta.is_empty())
            .partition(|beta| is_word(beta) && gate::admits_beta(&route.admit, beta));
        dropped.extend(unknown.into_iter().take(32).map(clip));
        if let (false, Ok(value)) = (kept.is_empty(), HeaderValue::try_from(kept.join(","))) {
            headers.insert(HeaderName::from_static(name), value);
        }
    }
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    (headers, dropped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_openai_and_azure_must_have_the_newer_cap_field() {
        let required = |host: &str| {
            let route = serde_json::json!({"api_mode": "chat_completions", "base_url": format!("https://{host}/v1"), "model": "m"});
            required_cap_field(&serde_json::from_value(route).unwrap())
        };
        assert_eq!(required("api.openai.com"), Some(CapField::MaxCompletionTokens));
        assert_eq!(required("own.openai.azure.com"), Some(CapField::MaxCompletionTokens));
        assert_eq!(required("api.openai.com.example"), None);
    }
}
