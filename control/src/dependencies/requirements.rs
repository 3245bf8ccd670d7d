//! Reads pip's requirement files, keeping only what names a registry's projects.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::Serialize;

use super::read_inside;
use crate::{Error, Result, yaml};

pub const FILE: &str = "requirements.txt";
const MAX_FILES: usize = 64;
/// They change how pip chooses among files, and neither where it looks nor what it runs.
const IGNORED_OPTIONS: [&str; 4] = ["--require-hashes", "--prefer-binary", "--only-binary", "--trusted-host"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Requirement {
    pub name: String,
    /// Its extras and versions.
    pub wanted: String,
    pub marker: Option<String>,
    pub hashes: Vec<String>,
}

#[derive(Default)]
pub struct Requirements {
    pub wanted: Vec<Requirement>,
    pub constraints: Vec<Requirement>,
    files: Vec<(PathBuf, bool)>,
}

/// As every index compares names.
pub fn normalize(name: &str) -> String {
    name.to_lowercase().split(['-', '_', '.']).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-")
}

impl FromStr for Requirement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split("--hash");
        let head = parts.next().unwrap_or_default();
        let (head, marker) = head.split_once(';').map_or((head, None), |(head, marker)| (head, Some(marker.trim())));
        let head = head.trim();
        let (name, wanted) =
            head.split_at(head.find(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).unwrap_or(head.len()));
        let wanted: String = wanted.chars().filter(|c| !" \t()".contains(*c)).collect();
        let is_plain = |text: &str, others: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || [".whl", ".tar.gz", ".zip"].iter().any(|ending| name.ends_with(ending))
            || !(wanted.is_empty() || wanted.starts_with(['[', '<', '>', '=', '!', '~']))
            || !is_plain(&wanted, "[]<>=!~,.*+-_")
            || wanted.contains("--")
            || marker.is_some_and(|marker| {
                marker.split_whitespace().any(|word| word.starts_with('-')) || !is_plain(marker, " \t\"'()<>=!~,.*+-_")
            })
        {
            return Err("this does not name a project of a registry, as `requests>=2` does; \
                        copy the code of a URL or a path into the package"
                .into());
        }
        let mut hashes: Vec<_> = parts.map(|hash| hash.trim_start_matches('=').trim().to_lowercase()).collect();
        let is_hash = |hash: &String| {
            hash.split_once(':').is_some_and(|(kind, digits)| {
                kind.starts_with("sha") && is_plain(kind, "") && hex::decode(digits).is_ok()
            })
        };
        if !hashes.iter().all(is_hash) {
            return Err(format!("a hash of {name} is not written as --hash=sha256:HEX"));
        }
        hashes.sort();
        let marker = marker.filter(|marker| !marker.is_empty()).map(Into::into);
        Ok(Self { name: normalize(name), wanted, marker, hashes })
    }
}

/// Without its hashes.
impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.wanted)?;
        self.marker.iter().try_for_each(|marker| write!(f, " ; {marker}"))
    }
}

impl Requirement {
    pub fn exact_version(&self) -> Option<&str> {
        let version = self.wanted.rsplit(']').next()?.strip_prefix("==")?;
        Some(version.trim_start_matches('=')).filter(|version| !version.contains([',', '*']))
    }
}

pub fn declare(wanted: &[&str]) -> Result<String> {
    let line = |text: &&str| {
        let requirement = text.parse::<Requirement>();
        requirement.map(|it| format!("{it}\n")).map_err(|problem| Error::input(format_args!("`{text}`: {problem}")))
    };
    wanted.iter().map(line).collect()
}

impl Requirements {
    /// `None` if there is no such file.
    pub fn read(folder: &Path, name: &str) -> Result<Option<Self>> {
        let mut all = Self::default();
        if !all.include(folder, name.as_ref(), false)? {
            return Ok(None);
        }
        all.wanted.sort();
        all.constraints.sort();
        Ok(Some(all))
    }

    pub fn of(wanted: Vec<Requirement>) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// Whether it is a lock already.
    pub fn is_exact(&self) -> bool {
        self.wanted.iter().all(|requirement| requirement.exact_version().is_some() && !requirement.hashes.is_empty())
    }

    fn include(&mut self, folder: &Path, name: &Path, constrains: bool) -> Result<bool> {
        let Some(text) = read_inside(folder, name)? else { return Ok(false) };
        let visit = (std::fs::canonicalize(folder.join(name))?, constrains);
        if self.files.contains(&visit) {
            return Ok(true);
        }
        self.files.push(visit);
        // pip ends a line at a lone CR too.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let mut lines = text.lines().map(without_comment).enumerate();
        while let Some((index, first)) = lines.next() {
            let mut line = first.to_owned();
            while line.ends_with('\\') {
                line.pop();
                line.extend(lines.next().map(|(_, next)| next));
            }
            let problem = |cause: &str| yaml::problem(&folder.join(name), &text, Some(index + 1), cause);
            let (option, value) = split_option(line.trim());
            match option {
                "" if value.is_empty() => {}
                "" if constrains => self.constraints.push(value.parse().map_err(|cause: String| problem(&cause))?),
                "" => self.wanted.push(value.parse().map_err(|cause: String| problem(&cause))?),
                "-r" | "--requirement" | "-c" | "--constraint" => {
                    if self.files.len() >= MAX_FILES {
                        return Err(problem(&format!("more than {MAX_FILES} files are included: merge some")));
                    }
                    let included = name.with_file_name(value.trim_matches(['"', '\'']).replace('\\', "/"));
                    if !self.include(folder, &included, constrains || matches!(option, "-c" | "--constraint"))? {
                        return Err(problem("there is no such file: correct its name"));
                    }
                }
                "-i" | "--index-url" if super::registries::is_default_index(value) => {}
                _ if IGNORED_OPTIONS.contains(&option) => {}
                "-i" | "--index-url" | "--extra-index-url" | "-f" | "--find-links" => {
                    // Not quoted: such a line often holds a password.
                    let place = format!("{}:{}", folder.join(name).display(), index + 1);
                    return Err(Error::input(format_args!(
                        "{place}: a package cannot choose where dependencies come from"
                    ))
                    .next("remove that line, and list the index under openchia.registries.pypi in config.yaml"));
                }
                _ => {
                    return Err(problem(
                        "this option is not supported: remove the line, and copy any local code into the package",
                    ));
                }
            }
        }
        Ok(true)
    }
}

fn without_comment(line: &str) -> &str {
    let starts_word = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    line[..line.match_indices('#').map(|(at, _)| at).find(starts_word).unwrap_or(line.len())].trim_end()
}

/// The option is empty on a line that has none.
fn split_option(line: &str) -> (&str, &str) {
    let (option, value) = match line.strip_prefix('-') {
        None => ("", line),
        Some(rest) if rest.starts_with('-') => line.split_once([' ', '\t', '=']).unwrap_or((line, "")),
        Some(_) => line.split_at_checked(2).unwrap_or((line, "")),
    };
    (option, value.trim())
}
