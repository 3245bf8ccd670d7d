//! Admits the fields, tools and blocks of `policies/models.policy`, at any depth, and refuses the rest by name.

use std::{collections::HashMap, sync::LazyLock};

use openchia_protocol::{policy, text::matches_pattern};
use serde_json::{Map, Value};

use super::{Api, POLICY};

static WORDS: LazyLock<HashMap<&str, Vec<&str>>> = LazyLock::new(|| {
    let mut words: HashMap<_, Vec<_>> = HashMap::new();
    policy::entries(POLICY).for_each(|(key, more)| words.entry(key).or_default().extend(more));
    words
});

fn listed(key: &str) -> &'static [&'static str] {
    WORDS.get(key).map_or(&[], Vec::as_slice)
}

fn any_matches(patterns: &[impl AsRef<str>], name: &str) -> bool {
    let patterns = || patterns.iter().map(AsRef::as_ref);
    patterns().any(|pattern| pattern == name)
        || patterns().any(|pattern| pattern.contains('*') && matches_pattern(pattern, name))
}

pub fn is_provider(host: &str) -> bool {
    any_matches(listed("provider"), host)
}

pub fn admits_beta(admit: &[String], beta: &str) -> bool {
    any_matches(listed("beta"), beta) || any_matches(admit, beta)
}

/// Something that the route's `admit` would have to name.
#[derive(Debug, PartialEq, Eq)]
pub struct Refused {
    pub what: &'static str,
    pub name: String,
    pub at: String,
}

/// What a request holds that costs more than its bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Extras {
    pub has_tools: bool,
    pub builtin_tools: u64,
    pub images: u64,
    /// The base64 of those images, which is not billed as text.
    pub image_bytes: u64,
    pub documents: u64,
    pub long_cache: bool,
}

struct Gate<'a> {
    admit: &'a [String],
    types: &'static [&'static str],
    builtins: &'static [&'static str],
    extras: Extras,
}

pub fn check(api: Api, request: &Map<String, Value>, admit: &[String]) -> Result<Extras, Refused> {
    let (types, builtins) = (listed(&format!("{api}.type")), listed(&format!("{api}.builtin")));
    let mut gate = Gate { admit, types, builtins, extras: Extras::default() };
    let fields = listed(&format!("{api}.field"));
    for (name, value) in request.iter().filter(|(_, value)| !value.is_null()) {
        let checked = match name.as_str() {
            // What the operator admits is admitted whole.
            _ if !fields.contains(&name.as_str()) => gate.require("field", name),
            "service_tier" if !listed("tier").iter().any(|tier| value == tier) => {
                gate.require("service tier", &text(value))
            }
            "modalities" if *value != Value::from(["text"]) => gate.require("modality", "audio"),
            _ => gate.member(name, value, None),
        };
        checked.map_err(|refused| refused.under(name))?;
    }
    Ok(gate.extras)
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

impl Refused {
    fn under(self, parent: impl std::fmt::Display) -> Self {
        let dot = if self.at.is_empty() || self.at.starts_with('[') { "" } else { "." };
        Self { at: format!("{parent}{dot}{}", self.at), ..self }
    }
}

impl Gate<'_> {
    fn require(&self, what: &'static str, name: &str) -> Result<(), Refused> {
        if any_matches(self.admit, name) { Ok(()) } else { Err(Refused { what, name: name.into(), at: String::new() }) }
    }

    fn value(&mut self, value: &Value) -> Result<(), Refused> {
        match value {
            Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
                self.value(item).map_err(|refused| refused.under(format_args!("[{index}]")))
            }),
            Value::Object(object) => self.object(object),
            _ => Ok(()),
        }
    }

    fn object(&mut self, object: &Map<String, Value>) -> Result<(), Refused> {
        let kind = object.get("type").and_then(Value::as_str);
        let is = |key: &str, expected: &str| {
            object.get(key).is_some_and(|value| value == expected || value["type"] == expected)
        };
        match kind {
            // These two run at the provider unless they say otherwise.
            Some("shell") if !is("environment", "local") => return self.require("tool", "hosted_shell"),
            Some("tool_search") if !is("execution", "client") => return self.require("tool", "hosted_tool_search"),
            Some("image" | "image_url" | "input_image") => self.extras.images += 1,
            Some("document" | "file" | "input_file") => self.extras.documents += 1,
            Some("base64")
                if object
                    .get("media_type")
                    .and_then(Value::as_str)
                    .is_some_and(|media| media.starts_with("image/")) =>
            {
                self.extras.image_bytes += object.get("data").and_then(Value::as_str).map_or(0, str::len) as u64;
            }
            Some("url") => return self.require("source", "remote_urls"),
            Some(kind) if any_matches(self.admit, kind) => return Ok(()),
            // An item that is only an id stands for one that the provider stored.
            None if object.contains_key("id") && object.keys().all(|key| key == "id" || key == "type") => {
                return self.require("type", "item_reference");
            }
            _ => {}
        }
        object.iter().try_for_each(|(key, value)| self.member(key, value, kind).map_err(|refused| refused.under(key)))
    }

    fn member(&mut self, key: &str, value: &Value, parent: Option<&str>) -> Result<(), Refused> {
        // Some servers read keys in any case.
        match (key.to_ascii_lowercase().as_str(), value) {
            (_, Value::Null) => Ok(()),
            ("input", _) if parent == Some("tool_use") => Ok(()),
            (key, _) if listed("opaque").contains(&key) => Ok(()),
            // What a type allows is checked under the plain spelling alone.
            ("type", _) if key != "type" => self.require("field", key),
            ("type", Value::String(kind)) if any_matches(self.builtins, kind) => {
                self.extras.builtin_tools += 1;
                Ok(())
            }
            ("type", Value::String(kind)) if any_matches(self.types, kind) => Ok(()),
            ("type", other) => self.require("type", &text(other)),
            ("file_id" | "file_ids", _) => self.require("stored file", "file_id"),
            (key, Value::String(url)) if key == "url" || key.ends_with("_url") || key == "file_data" => {
                self.url(key, url)
            }
            (key, _) => {
                self.extras.has_tools |= key == "tools" || key == "functions";
                self.extras.long_cache |= key == "ttl" || key == "prompt_cache_retention";
                self.value(value)
            }
        }
    }

    fn url(&mut self, key: &str, url: &str) -> Result<(), Refused> {
        if url.starts_with("data:image/") && key != "file_data" {
            self.extras.image_bytes += url.len() as u64;
        }
        // File data may be bare base64, which has no colon.
        let inline = url.starts_with("data:") || (key == "file_data" && !url.contains(':'));
        if inline { Ok(()) } else { self.require("source", "remote_urls") }
    }
}
