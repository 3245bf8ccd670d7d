//! `openchia.yaml`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{
    dependencies::Ecosystem,
    episode::{self, Episode},
    keywords,
    limits::{self, SomeLimits},
    rule::Rule,
    text::{Name, Variable, matches_pattern, one_or_many, or_default, parse_scalar},
    units::Usd,
};

pub const FILE_NAME: &str = "openchia.yaml";
pub const MAX_RULES: usize = 256;
pub const MAX_CHECKS: usize = 64;
/// The name of the packages that `openchia exec` makes.
pub const ONE_OFF: &str = "exec";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, remote = "Self")]
pub struct Manifest {
    #[serde(default, deserialize_with = "known_version")]
    #[schemars(with = "u32")]
    pub version: (),
    pub name: Name,
    /// With `episodes`, it is the root's.
    #[serde(default, deserialize_with = "command")]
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
    /// Whose files are installed from: python, node or none. Without it, all that the package has.
    #[serde(default, deserialize_with = "one_or_many")]
    pub dependencies: Vec<Installer>,
    /// The approval also binds the whole runtime.
    #[serde(default)]
    pub pin_runtime: bool,
    #[serde(default, deserialize_with = "checks")]
    pub checks: Vec<Check>,
    /// The root first, and each before those below it.
    #[serde(default, deserialize_with = "episodes")]
    pub episodes: Vec<Episode>,
}

impl<'de> Deserialize<'de> for Manifest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut manifest = Self::deserialize(deserializer)?;
        match manifest.episodes.first() {
            None if manifest.command.is_empty() => return Err(de::Error::missing_field("command")),
            None => {}
            Some(root)
                if manifest.command.is_empty()
                    && manifest.egress_allowlist.is_empty()
                    && manifest.models.is_empty() =>
            {
                manifest.command.clone_from(&root.command);
            }
            Some(_) => {
                let problem =
                    "with `episodes`, each has its own `command`, `egress_allowlist` and `models`: move them there";
                return Err(de::Error::custom(problem));
            }
        }
        Ok(manifest)
    }
}

/// What one sandbox runs and may do: the whole of a plain package, or one Episode.
pub struct Part<'a> {
    pub episode: Option<&'a Episode>,
    pub command: &'a Vec<String>,
    pub limits: SomeLimits,
    pub authority: Authority,
}

keywords!(Installer, "a kind of dependencies" { Python = "python", Node = "node", None = "none" });

/// A command that `openchia check` runs with no authority. It passes if it exits with 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub name: Name,
    #[serde(deserialize_with = "command")]
    pub command: Vec<String>,
    /// A bundle in the package, whose recorded answers its requests get.
    pub against: Option<String>,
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
    #[serde(deserialize_with = "parse_scalar")]
    pub max_calls: u64,
    #[serde(deserialize_with = "parse_scalar")]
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
    /// A one-off command's files are its data, so nothing is installed from them unless it says so.
    pub fn installs(&self, ecosystem: Ecosystem) -> bool {
        match &self.dependencies[..] {
            [] => &*self.name != ONE_OFF || self.workdir != Workdir::Files,
            named => named.iter().any(|installer| installer.as_str() == ecosystem.as_str()),
        }
    }

    /// Every command that a run may start.
    pub fn commands(&self) -> impl Iterator<Item = &Vec<String>> {
        [&self.command].into_iter().chain(self.episodes.iter().skip(1).map(|episode| &episode.command))
    }

    /// The first is where a run starts. An Episode has the package's limits unless it sets its own.
    pub fn part(&self, index: usize) -> Part<'_> {
        let episode = self.episodes.get(index);
        let (rules, models) =
            episode.map_or((&self.egress_allowlist, &self.models), |it| (&it.egress_allowlist, &it.models));
        Part {
            episode,
            command: episode.map_or(&self.command, |episode| &episode.command),
            limits: episode.map_or(self.limits, |episode| episode.limits.or(&self.limits)),
            authority: Authority { rules: rules.clone(), models: models.clone() },
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        (0..self.episodes.len().max(1)).map(|index| self.part(index))
    }

    /// All that any part may ask for.
    pub fn authority(&self) -> Authority {
        self.parts().fold(Authority::default(), |mut all, Part { authority, .. }| {
            all.rules.extend(authority.rules);
            all.models.extend(authority.models);
            all
        })
    }
}

/// Reads the optional `version` key of a file that people write. Without it the version is 1.
pub fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    match u32::deserialize(deserializer)? {
        1 => Ok(()),
        other => Err(de::Error::custom(format!("version {other} is not known to this openchia: upgrade it"))),
    }
}

pub(crate) fn command<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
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

pub(crate) fn rules<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Rule>, D::Error> {
    #[derive(Deserialize)]
    struct Checked(#[serde(deserialize_with = "checked")] Rule);

    fn checked<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Rule, D::Error> {
        let rule = Rule::deserialize(deserializer)?;
        rule.check().map_err(de::Error::custom)?;
        Ok(rule)
    }

    let rules: Vec<Rule> = or_default::<_, Vec<Checked>>(deserializer)?.into_iter().map(|rule| rule.0).collect();
    distinct("rules", rules.iter().map(|rule| &rule.name)).map_err(de::Error::custom)?;
    if rules.len() > MAX_RULES {
        return Err(de::Error::custom(format!("more than {MAX_RULES} rules: give a rule a list of prefixes instead")));
    }
    Ok(rules)
}

pub(crate) fn slots<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Name, Slot>, D::Error> {
    let slots: BTreeMap<Name, Option<Slot>> = or_default(deserializer)?;
    Ok(slots.into_iter().map(|(name, slot)| (name, slot.unwrap_or_default())).collect())
}

fn episodes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Episode>, D::Error> {
    episode::arrange(or_default(deserializer)?).map_err(de::Error::custom)
}

fn checks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Check>, D::Error> {
    let checks: Vec<Check> = or_default(deserializer)?;
    distinct("checks", checks.iter().map(|check| &check.name)).map_err(de::Error::custom)?;
    if checks.len() > MAX_CHECKS {
        return Err(de::Error::custom(format!("more than {MAX_CHECKS} checks: let one command run several")));
    }
    Ok(checks)
}

pub fn distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a Name>) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    let repeated = names.into_iter().find(|name| !seen.insert(*name));
    repeated.map_or(Ok(()), |name| Err(format!("two {what} are named `{name}`: rename one")))
}
