//! One person's word that one package may run.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Digest, keywords};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Approval {
    pub package: Digest,
    pub by: String,
    #[schemars(with = "String")]
    pub at: Timestamp,
    pub review: Review,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub expires: Option<Timestamp>,
    /// The critical findings of the scan that the approver accepted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waived: Vec<String>,
    /// The digest of the whole runtime, where that is pinned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Digest>,
    /// An SSH signature of the statement, which holds its public key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
}

keywords!(Review, "a kind of review" { Reviewed = "reviewed", Unreviewed = "unreviewed" });

impl Approval {
    /// The text that is signed: a line for each field, with its value as JSON.
    pub fn statement(&self) -> String {
        let fields = [
            ("package", json!(self.package)),
            ("by", json!(self.by)),
            ("at", json!(self.at)),
            ("review", json!(self.review)),
            ("reason", json!(self.reason)),
            ("expires", json!(self.expires)),
            ("waived", json!(self.waived)),
            ("runtime", json!(self.runtime)),
        ];
        fields.iter().fold("openchia approval 1\n".into(), |text, (name, value)| format!("{text}{name} {value}\n"))
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }
}
