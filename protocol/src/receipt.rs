//! What a builder vouches for about a package. It is signed as a seal is, and never changed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Digest,
    dependencies::{Component, Ecosystem, Layer},
    evidence::{Runtime, seal::Predicate},
    keywords,
    text::Name,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    pub format: u32,
    pub package: Digest,
    pub name: Name,
    #[schemars(with = "String")]
    pub built: Timestamp,
    pub by: String,
    /// The builder's own SSH signature of the package's id.
    pub builder_signature: Option<String>,
    pub openchia: String,
    pub files: BTreeMap<String, Digest>,
    pub locks: BTreeMap<Ecosystem, Digest>,
    pub components: Vec<Component>,
    pub layers: Vec<Layer>,
    /// Absent if the builder's machine lacks the command.
    pub runtime: Option<Runtime>,
    pub scan: Scan,
    pub checks: Vec<CheckResult>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Scan {
    /// The digest of the rules.
    pub rules: Digest,
    /// The most severe first.
    pub findings: Vec<Finding>,
}

keywords!(Severity, "a severity" { Critical = "critical", Warning = "warning" });

/// The first match of a rule in a file. It quotes nothing, since the match may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub severity: Severity,
    pub rule: String,
    pub file: String,
    pub line: u64,
    pub what: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CheckResult {
    pub name: Name,
    pub passed: bool,
    pub run: String,
    pub exit_code: u8,
}

impl Finding {
    /// What an approver waives it by.
    pub fn name(&self) -> String {
        format!("{}:{}", self.rule, self.file)
    }

    /// A rule's name alone covers every file.
    pub fn is_waived(&self, waivers: &[String]) -> bool {
        waivers.contains(&self.rule) || waivers.contains(&self.name())
    }
}

impl Scan {
    pub fn critical(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.severity == Severity::Critical)
    }
}

impl Predicate for Receipt {
    fn predicate_type(&self) -> &'static str {
        "urn:openchia:build:v1"
    }

    fn subject(&self) -> (&str, Digest) {
        (&self.name, self.package)
    }

    fn format(&self) -> u32 {
        self.format
    }
}
