//! Packages that wait for a person, and those that a person turned down.

use std::{fs, path::PathBuf};

use jiff::Timestamp;
use openchia_protocol::{Digest, evidence::Summary, text::Name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Record, Standing, packages_in};
use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, Versioned, if_present, names_in, user_name, write_whole},
    package::Package,
    store::{StoredRun, live},
};

const MAX_REASON_CHARS: usize = 1000;

#[derive(Serialize, Deserialize)]
struct Asked {
    name: Name,
    by: String,
    at: Timestamp,
    note: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Refusal {
    /// Otherwise it is a revocation.
    pub is_decline: bool,
    pub by: String,
    pub at: Timestamp,
    pub reason: Option<String>,
    pub folder: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Pending {
    pub package: Digest,
    pub name: Option<Name>,
    /// Set where a paused run waits, and not the package.
    pub run: Option<String>,
    #[schemars(with = "String")]
    pub since: Timestamp,
    pub why: Vec<String>,
}

fn file(home: &Home, kind: &str, package: Digest) -> PathBuf {
    home.data.join(kind).join(format!("{}.json", package.hex()))
}

fn read<T: Serialize + DeserializeOwned>(file: PathBuf) -> Result<Option<T>> {
    if_present(fs::read(&file).and_then(|bytes| Versioned::decode(&bytes))).on("read", &file)
}

pub fn check_reason(reason: &Option<String>) -> Result<()> {
    match reason {
        Some(reason) if reason.chars().count() > MAX_REASON_CHARS => {
            Err(Error::input(format_args!("the reason is over {MAX_REASON_CHARS} characters")).next("shorten it"))
        }
        _ => Ok(()),
    }
}

impl Refusal {
    pub fn new(is_decline: bool, reason: Option<String>, folder: Option<String>) -> Result<Self> {
        check_reason(&reason).map(|()| Self { is_decline, by: user_name(), at: Timestamp::now(), reason, folder })
    }

    /// The latest, even if an approval came after it.
    pub fn find(home: &Home, package: Digest) -> Result<Option<Self>> {
        read(file(home, "refusals", package))
    }

    /// The one that no approval came after.
    pub fn in_force(home: &Home, package: Digest) -> Result<Option<Self>> {
        let Some(refusal) = Self::find(home, package)? else { return Ok(None) };
        Ok((Some(refusal.at) > Record::read(home, package)?.latest()).then_some(refusal))
    }

    pub fn all(home: &Home) -> Result<Vec<Self>> {
        packages_in(&home.data.join("refusals"))?
            .into_iter()
            .filter_map(|id| Self::find(home, id).transpose())
            .collect()
    }

    pub(super) fn store(self, home: &Home, package: Digest) -> Result<()> {
        write_whole(&file(home, "refusals", package), &Versioned::encode(self), 0o600)
    }

    pub fn describe(&self) -> String {
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("{} {} it{reason}", self.by, if self.is_decline { "declined" } else { "revoked" })
    }
}

/// Puts the package before the approvers, unless one of them has declined it.
pub fn ask(home: &Home, package: &Package, note: Option<String>) -> Result<()> {
    check_reason(&note)?;
    let file = file(home, "pending", package.id);
    if (file.exists() && note.is_none()) || is_declined(home, package.id)? {
        return Ok(());
    }
    let asked = Asked { name: package.manifest.name.clone(), by: user_name(), at: Timestamp::now(), note };
    write_whole(&file, &Versioned::encode(asked), 0o600)
}

pub fn is_declined(home: &Home, package: Digest) -> Result<bool> {
    Ok(Refusal::in_force(home, package)?.is_some_and(|refusal| refusal.is_decline))
}

pub fn is_asked(home: &Home, package: Digest) -> bool {
    file(home, "pending", package).exists()
}

pub(super) fn forget(home: &Home, package: Digest) -> Result<()> {
    let file = file(home, "pending", package);
    if_present(fs::remove_file(&file)).map(drop).on("remove", &file)
}

/// What was asked for, and what was approved and no longer counts. Oldest first.
pub fn pending(home: &Home, config: &Config) -> Result<Vec<Pending>> {
    let packages: std::collections::BTreeSet<_> =
        [packages_in(&home.data.join("pending"))?, super::all(home)?].concat().into_iter().collect();
    let mut found = Vec::new();
    for package in packages {
        let (asked, record) = (read::<Asked>(file(home, "pending", package))?, Record::read(home, package)?);
        let since = asked
            .as_ref()
            .map(|asked| asked.at)
            .or(record.approvals.iter().filter_map(|it| it.expires).min())
            .or(record.latest());
        let standing = Standing::among(home, config, package, record.approvals)?;
        if let Some(since) = since.filter(|_| asked.is_some() || !standing.is_met()) {
            let request = asked.as_ref().map(|Asked { by, note, .. }| {
                format!(
                    "asked for by {by}{}",
                    note.as_ref().map(|note| format!(", who says: {note}")).unwrap_or_default()
                )
            });
            let why = standing.shortfall().into_iter().chain(request).collect();
            found.push(Pending { package, run: None, name: asked.map(|asked| asked.name).or(record.name), since, why });
        }
    }
    for run in names_in(&live::folder(home))? {
        if live::is_paused(home, &run)?
            && let Ok(Summary { started: Some((since, started)), .. }) = StoredRun::at(home, &run).summary()
        {
            let why = vec![format!("it is paused until `openchia next {run}`")];
            found.push(Pending { package: started.package, name: Some(started.name), run: Some(run), since, why });
        }
    }
    found.sort_by_key(|pending| pending.since);
    Ok(found)
}
