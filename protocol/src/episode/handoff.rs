//! What may cross between a parent and its child. None of it is free text, so neither can instruct the other.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{MAX_ID_BYTES, MAX_IDS_PER_UNIT};
use crate::{
    Digest,
    manifest::distinct,
    text::{Name, one_or_many, or_default},
};

const MAX_FIELDS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct HandoffType {
    /// Roles, each filled by one file.
    #[serde(deserialize_with = "one_or_many")]
    pub artifacts: Vec<Name>,
    #[serde(deserialize_with = "one_or_many")]
    pub measurements: Vec<Name>,
    /// Each with the tokens that it may be.
    #[serde(deserialize_with = "or_default")]
    pub states: BTreeMap<Name, Vec<Name>>,
    #[serde(deserialize_with = "one_or_many")]
    pub flags: Vec<Name>,
    /// Only upward. Their ids are the parent's unit.
    #[serde(deserialize_with = "one_or_many")]
    pub columns: Vec<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Handoff {
    pub artifacts: BTreeMap<Name, Digest>,
    pub measurements: BTreeMap<Name, f64>,
    pub states: BTreeMap<Name, Name>,
    pub flags: BTreeMap<Name, bool>,
}

pub type Ids = BTreeMap<Name, Vec<String>>;

/// What a program sent that does not fit its Episode's declaration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("`{field}` {reason}")]
pub struct Rejection {
    pub field: String,
    pub reason: String,
}

impl Rejection {
    pub fn new(field: impl ToString, reason: impl ToString) -> Self {
        Self { field: field.to_string().chars().take(160).collect(), reason: reason.to_string() }
    }
}

fn listed<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    format!("[{}]", names.into_iter().map(|name| &**name).collect::<Vec<_>>().join(", "))
}

/// The members of one part of a body, each of which must be declared.
fn members<'a>(
    body: &'a Map<String, Value>,
    part: &str,
    declared: &[&'a Name],
) -> Result<BTreeMap<&'a Name, &'a Value>, Rejection> {
    let Some(given) = body.get(part) else { return Ok(BTreeMap::new()) };
    let known = |(key, value): (&String, &'a Value)| match declared.iter().find(|name| ****name == **key) {
        Some(name) => Ok((*name, value)),
        None => Err(Rejection::new(
            format_args!("{part}.{key}"),
            format_args!("is not declared: there are {}", listed(declared.iter().copied())),
        )),
    };
    given.as_object().ok_or_else(|| Rejection::new(part, "is not an object"))?.iter().map(known).collect()
}

/// Every declared member, read by `read`, which otherwise says what it should be.
fn required<'a, T>(
    body: &'a Map<String, Value>,
    part: &str,
    declared: impl IntoIterator<Item = &'a Name>,
    read: impl Fn(&Name, &Value) -> Result<T, String>,
) -> Result<BTreeMap<Name, T>, Rejection> {
    let declared: Vec<_> = declared.into_iter().collect();
    let given = members(body, part, &declared)?;
    let one = |name: &&Name| {
        let value = given.get(name).ok_or("is missing".into()).and_then(|value| read(name, value));
        Ok(((*name).clone(), value.map_err(|reason| Rejection::new(format_args!("{part}.{name}"), reason))?))
    };
    declared.iter().map(one).collect()
}

/// The `ids` of a body. An id is one word, so that it cannot be a sentence.
pub fn check_ids(body: &Map<String, Value>, columns: &[Name]) -> Result<Ids, Rejection> {
    let (mut ids, mut count) = (Ids::new(), 0);
    for (column, list) in members(body, "ids", &columns.iter().collect::<Vec<_>>())? {
        let reject = |reason: &dyn std::fmt::Display| Rejection::new(format_args!("ids.{column}"), reason);
        let list = list.as_array().ok_or_else(|| reject(&"is not a list"))?;
        count += list.len();
        if count > MAX_IDS_PER_UNIT {
            return Err(reject(&format_args!("brings the unit above {MAX_IDS_PER_UNIT} ids")));
        }
        let is_word =
            |id: &&str| (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
        let words = list.iter().map(|id| id.as_str().filter(is_word).map(Into::into)).collect::<Option<_>>();
        let unfit = || {
            reject(&format_args!(
                "has an id that is not 1 to {MAX_ID_BYTES} ASCII characters without a space: send its hash"
            ))
        };
        ids.insert(column.clone(), words.ok_or_else(unfit)?);
    }
    Ok(ids)
}

impl HandoffType {
    pub const PARTS: [&str; 4] = ["artifacts", "measurements", "states", "flags"];

    pub(super) fn check(&self) -> Result<(), String> {
        let names: Vec<_> = self.fields().chain(&self.columns).collect();
        if names.len() > MAX_FIELDS || self.states.values().any(|tokens| !(1..=MAX_FIELDS).contains(&tokens.len())) {
            return Err(format!(
                "has a handoff with over {MAX_FIELDS} fields, or a state without 1 to {MAX_FIELDS} tokens"
            ));
        }
        distinct("fields", names).map_err(|problem| format!("has a handoff in which {problem}"))
    }

    pub fn fields(&self) -> impl Iterator<Item = &Name> {
        self.artifacts.iter().chain(&self.measurements).chain(self.states.keys()).chain(&self.flags)
    }

    /// `holds` says whether the sender has an artifact.
    pub fn read(&self, body: &Map<String, Value>, holds: impl Fn(Digest) -> bool) -> Result<Handoff, Rejection> {
        Ok(Handoff {
            artifacts: required(body, "artifacts", &self.artifacts, |_, value| {
                let digest = value.as_str().and_then(|text| text.parse().ok()).filter(|digest| holds(*digest));
                digest.ok_or("is not the digest of an artifact that this Episode made or was given".into())
            })?,
            measurements: required(body, "measurements", &self.measurements, |_, value| {
                value.as_f64().ok_or("is not a finite number".into())
            })?,
            states: required(body, "states", self.states.keys(), |name, value| {
                let token = self.states[name].iter().find(|token| value.as_str() == Some(token));
                token.cloned().ok_or_else(|| format!("is not one of {}", listed(&self.states[name])))
            })?,
            flags: required(body, "flags", &self.flags, |_, value| {
                value.as_bool().ok_or("is not true or false".into())
            })?,
        })
    }

    /// For the verifier.
    pub fn admits(&self, handoff: &Handoff) -> bool {
        serde_json::to_value(handoff)
            .is_ok_and(|value| value.as_object().is_some_and(|body| self.read(body, |_| true).is_ok()))
    }
}
