//! Model calls as a conversation, in any of the APIs, streamed or not.

use std::collections::HashSet;

use openchia_protocol::{
    Digest, Hasher,
    evidence::{Exchange, Kind},
};
use serde::Serialize;
use serde_json::Value;

use crate::store::blobs::Blobs;

const MAX_BODY_BYTES: u64 = 128 << 20;

#[derive(Clone, Debug, Serialize)]
pub struct Turn {
    pub exchange: u64,
    pub role: String,
    pub text: String,
}

/// Each call repeats the conversation so far, so only what is new in it is given.
pub fn turns<'a>(exchanges: impl Iterator<Item = &'a Exchange>, blobs: &'a Blobs) -> impl Iterator<Item = Turn> {
    let (mut seen, mut answers) = (HashSet::<Digest>::new(), HashSet::<Digest>::new());
    exchanges.filter(|exchange| exchange.kind == Kind::Model).flat_map(move |exchange| {
        let turn = |role: &str, text: String| Turn { exchange: exchange.id, role: role.into(), text };
        let read = |blob| blobs.excerpt(blob, MAX_BODY_BYTES);
        let mut turns = Vec::new();
        let mut so_far = Hasher::default();
        match exchange.request_body.and_then(read).and_then(|body| serde_json::from_slice::<Value>(&body).ok()) {
            None => turns.push(turn("openchia", "The request is not kept here, or is not JSON.".into())),
            Some(request) => {
                for (role, text) in prompt(&request) {
                    let is_new = seen.insert(so_far.field(&role).field(&text).finish());
                    if is_new && !(role == "assistant" && answers.contains(&Digest::of(&text))) && !text.is_empty() {
                        turns.push(turn(&role, text));
                    }
                }
            }
        }
        let text = exchange.response_body.and_then(read).map(|body| answer(&body)).unwrap_or_default();
        answers.insert(Digest::of(&text));
        match (&exchange.reason, exchange.status) {
            (None, Some(200..300)) => turns.push(turn("assistant", text)),
            (reason, status) => {
                turns.push(turn("error", reason.clone().unwrap_or_else(|| format!("{} {text}", status.unwrap_or(0)))))
            }
        }
        turns
    })
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn prompt(request: &Value) -> Vec<(String, String)> {
    let system = ["system", "instructions"].map(|key| ("system".to_owned(), text_of(&request[key])));
    let messages =
        ["messages", "input"].into_iter().flat_map(|key| items(&request[key])).filter(|item| !item.is_null()).map(
            |item| {
                let by_type = match item["type"].as_str() {
                    Some(kind) if kind.ends_with("_output") => "tool",
                    Some(_) => "assistant",
                    None => "user",
                };
                (item["role"].as_str().unwrap_or(by_type).to_owned(), text_of(item))
            },
        );
    system.into_iter().chain(messages).collect()
}

fn call(name: &Value, arguments: &Value) -> String {
    format!(
        "[calls {}] {}",
        name.as_str().unwrap_or("a tool"),
        arguments.as_str().map_or_else(|| arguments.to_string(), Into::into)
    )
}

/// The words of a message, a block or a list of either.
fn text_of(value: &Value) -> String {
    let join = |parts: Vec<String>| parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n");
    match (value, value["type"].as_str()) {
        (Value::String(text), _) => text.clone(),
        (Value::Array(parts), _) => join(parts.iter().map(text_of).collect()),
        (_, Some("tool_use" | "custom_tool_call")) => call(&value["name"], &value["input"]),
        (_, Some("function_call")) => call(&value["name"], &value["arguments"]),
        (_, Some("function")) => call(&value["function"]["name"], &value["function"]["arguments"]),
        (_, Some("tool_result")) => format!("[tool result] {}", text_of(&value["content"])),
        (_, Some("thinking")) => format!("[thinks] {}", text_of(&value["thinking"])),
        (Value::Object(_), kind) => {
            let text = join(
                ["text", "refusal", "content", "summary", "output", "tool_calls"]
                    .iter()
                    .map(|key| text_of(&value[key]))
                    .collect(),
            );
            // A picture, a file or a kind of block that came later.
            kind.filter(|kind| text.is_empty() && !kind.ends_with("text") && *kind != "message")
                .map_or(text, |kind| format!("[{kind}]"))
        }
        _ => String::new(),
    }
}

fn answer(body: &[u8]) -> String {
    if let Ok(whole) = serde_json::from_slice::<Value>(body) {
        let choices = items(&whole["choices"]).iter().map(|choice| choice["message"].clone());
        let said = text_of(
            &choices
                .chain([whole["content"].clone(), whole["output"].clone(), whole["error"]["message"].clone()])
                .collect(),
        );
        return if said.is_empty() { format!("[{} bytes of data]", body.len()) } else { said };
    }
    let events = body
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Value>(line.strip_prefix(b"data:")?).ok());
    let mut text = String::new();
    for event in events {
        let (delta, block) = (&event["choices"][0]["delta"], &event["content_block"]);
        let tool = &delta["tool_calls"][0]["function"];
        // A new block starts a new line, and the pieces of a block follow each other.
        let opening = match block["type"].as_str().or(event["type"].as_str()) {
            Some("tool_use") => Some(call(&block["name"], &"".into())),
            Some("thinking") => Some("[thinks] ".into()),
            Some("text") => Some(String::new()),
            Some("response.output_item.done") => Some(text_of(&event["item"])),
            _ => tool["name"].is_string().then(|| call(&tool["name"], &"".into())),
        };
        if let Some(opening) = opening {
            text += if text.is_empty() { "" } else { "\n" };
            text += &opening;
        }
        let pieces = [
            &delta["content"],
            &tool["arguments"],
            &event["delta"]["text"],
            &event["delta"]["thinking"],
            &event["delta"]["partial_json"],
        ];
        text.extend(pieces.into_iter().filter_map(Value::as_str));
    }
    text
}
