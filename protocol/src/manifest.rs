//! `openchia.yaml`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{
    keywords,
    limits::{self, SomeLimits},
    rule::Rule,
    text::{Name, Variable, matches_pattern, one_or_many, or_default},
    units::Usd,
};

pub const FILE_NAME: &str = "openchia.yaml";
pub const MAX_RULES: usize = 256;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(default, deserialize_with = "known_version")]
    pub version: (),
    pub name: Name,
    #[serde(deserialize_with = "command")]
    pub command: Vec<String>,
    #[serde(default)]
    pub workdir: Workdir,
    #[serde(default)]
    pub accepts_args: bool,
    pub image: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub env: BTreeMap<Variable, String>,
    #[serde(default, deserialize_with = "limits::checked")]
    pub limits: SomeLimits,
    #[serde(default, deserialize_with = "rules")]
    pub egress_allowlist: Vec<Rule>,
    #[serde(default, deserialize_with = "slots")]
    pub models: BTreeMap<Name, Slot>,
}

keywords!(#[derive(Default)] Workdir, "a workdir" {
    /// The read-only package.
    #[default] Package = "package",
    /// A writable copy of the package.
    Copy = "copy",
    /// A writable copy without the manifest.
    Files = "files",
});

/// A named allowance of model calls. The operator's route of the same name serves it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Slot {
    pub max_calls: u64,
    pub max_tokens: u64,
    pub max_usd: Option<Usd>,
    #[serde(deserialize_with = "one_or_many")]
    pub aliases: Vec<String>,
}

impl Default for Slot {
    fn default() -> Self {
        Self { max_calls: 100, max_tokens: 2_000_000, max_usd: None, aliases: Vec::new() }
    }
}

/// What one sandbox may ask of the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Authority {
    pub rules: Vec<Rule>,
    pub models: BTreeMap<Name, Slot>,
}

impl Authority {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.models.is_empty()
    }

    /// A slot's own name wins over any alias, and a longer alias over a shorter one.
    pub fn slot_for(&self, model: &str) -> Option<(&Name, &Slot)> {
        self.models.get_key_value(model).or_else(|| {
            let aliases = self.models.iter().flat_map(|entry| entry.1.aliases.iter().map(move |alias| (alias, entry)));
            let matching = aliases.filter(|(alias, _)| matches_pattern(alias, model));
            matching.max_by_key(|(alias, _)| alias.len()).map(|(_, entry)| entry)
        })
    }
}

impl Manifest {
    pub fn authority(&self) -> Authority {
        Authority { rules: self.egress_allowlist.clone(), models: self.models.clone() }
    }
}

/// Reads the optional `version` key of a file that people write. Without it the version is 1.
pub fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    match u32::deserialize(deserializer)? {
        1 => Ok(()),
        other => Err(de::Error::custom(format!("version {other} is not known to this openchia: upgrade it"))),
    }
}

fn command<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    struct Words;

    impl<'de> de::Visitor<'de> for Words {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list of words, such as [python3, main.py]")
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, words: A) -> Result<Vec<String>, A::Error> {
            let words = Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(words))?;
            if words.first().is_none_or(String::is_empty) || words.iter().any(|word| word.contains('\0')) {
                return Err(de::Error::custom(
                    "the command must name a program, such as [python3, main.py], and hold no NUL",
                ));
            }
            Ok(words)
        }
    }

    deserializer.deserialize_any(Words)
}

fn rules<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Rule>, D::Error> {
    #[derive(Deserialize)]
    struct Checked(#[serde(deserialize_with = "checked")] Rule);

    fn checked<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Rule, D::Error> {
        let rule = Rule::deserialize(deserializer)?;
        rule.check().map_err(de::Error::custom)?;
        Ok(rule)
    }

    let rules: Vec<Rule> = or_default::<_, Vec<Checked>>(deserializer)?.into_iter().map(|rule| rule.0).collect();
    let mut names = BTreeSet::new();
    if let Some(rule) = rules.iter().find(|rule| !names.insert(&rule.name)) {
        return Err(de::Error::custom(format!("two rules are named `{}`: rename one", rule.name)));
    }
    if rules.len() > MAX_RULES {
        return Err(de::Error::custom(format!("more than {MAX_RULES} rules: give a rule a list of prefixes instead")));
    }
    Ok(rules)
}

fn slots<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Name, Slot>, D::Error> {
    let slots: BTreeMap<Name, Option<Slot>> = or_default(deserializer)?;
    Ok(slots.into_iter().map(|(name, slot)| (name, slot.unwrap_or_default())).collect())
}
