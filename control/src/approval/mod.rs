//! Who has granted authority to which digest, and whether that is enough at this moment.

mod proposal;
mod signature;
pub mod waiting;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use openchia_protocol::{
    Digest,
    evidence::{Approval, Review},
    text::Name,
};
pub use proposal::{Proposal, Terms, approve_edit};
use serde::{Deserialize, Serialize};
pub use signature::{Purpose, Signer, SshKey, signer_of};

use crate::{
    OnFile, Result,
    config::Config,
    home::{Home, Versioned, find_by_prefix, if_present, names_in, open_log, sync_parent, write_whole},
    package::{Package, receipt},
    store::ledger::{Fact, Ledger},
};

const FORMAT: u32 = 2;

/// A package's approvals, at most one for each key.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub name: Option<Name>,
    /// The folder that it was built from, which ties one version to the next.
    pub folder: Option<String>,
    pub approvals: Vec<Approval>,
}

impl Record {
    pub fn read(home: &Home, package: Digest) -> Result<Self> {
        let file = file(home, package);
        let decode = |bytes: Vec<u8>| match Versioned::<Approval>::decode(&bytes) {
            // Format 1 is a single approval.
            Ok(only) => Ok(Self { approvals: vec![only], ..Self::default() }),
            Err(_) => Versioned::<Self>::decode_as(FORMAT, &bytes),
        };
        let mut record = if_present(fs::read(&file).and_then(decode)).on("read", &file)?.unwrap_or_default();
        record.approvals.retain(|approval| approval.package == package);
        Ok(record)
    }

    /// A key's new approval takes the place of its old one.
    pub fn add(&mut self, approval: Approval) {
        let signer = signer_of(&approval);
        self.approvals.retain(|other| other.signature.is_some() && signer_of(other) != signer);
        self.approvals.push(approval);
    }

    pub fn latest(&self) -> Option<Timestamp> {
        self.approvals.iter().map(|approval| approval.at).max()
    }
}

/// The approvals that count under this config, now.
#[derive(Default)]
pub struct Standing {
    pub valid: Vec<Approval>,
    /// Why each of the others does not.
    pub void: Vec<String>,
    pub missing: usize,
}

impl Standing {
    pub fn of(home: &Home, config: &Config, package: Digest) -> Result<Self> {
        Self::among(home, config, package, Record::read(home, package)?.approvals)
    }

    pub fn among(home: &Home, config: &Config, package: Digest, approvals: Vec<Approval>) -> Result<Self> {
        let (host, now, mut standing) = (&config.host, Timestamp::now(), Self::default());
        let builders =
            host.approvers.as_ref().map(|_| receipt::builders(home, package)).transpose()?.unwrap_or_default();
        let mut counted = BTreeSet::new();
        for approval in approvals {
            let mut unfit_key = || match (&host.approvers, host.approvers.as_ref().and_then(|_| signer_of(&approval))) {
                (None, _) => None,
                (Some(listed), Some(key)) if listed.contains(&key) && builders.contains(&key) => {
                    Some("is signed by the key that built the package")
                }
                (Some(listed), Some(key)) if listed.contains(&key) => {
                    (!counted.insert(key.to_string())).then_some("is there twice")
                }
                _ => Some("is not signed by one of openchia.approvers"),
            };
            let flaw = if approval.has_expired(now) {
                Some("has expired")
            } else if host.forbids_unreviewed && approval.review == Review::Unreviewed {
                Some("is unreviewed, which the operator forbids")
            } else {
                unfit_key()
            };
            match flaw {
                Some(flaw) => standing.void.push(format!("the approval by {} {flaw}", approval.by)),
                None => standing.valid.push(approval),
            }
        }
        standing.missing = host.approvals_required.max(1).saturating_sub(standing.valid.len());
        Ok(standing)
    }

    pub fn is_met(&self) -> bool {
        self.missing == 0
    }

    /// What a person should know beyond that approval is needed.
    pub fn shortfall(&self) -> Vec<String> {
        let (has, needs) = (self.valid.len(), self.valid.len() + self.missing);
        let partial = (needs > 1 && has < needs).then(|| format!("it has {has} of {needs} approvals"));
        partial.into_iter().chain(self.void.iter().cloned()).collect()
    }
}

fn folder(home: &Home) -> PathBuf {
    home.data.join("approvals")
}

pub(crate) fn file(home: &Home, package: Digest) -> PathBuf {
    folder(home).join(format!("{}.json", package.hex()))
}

fn packages_in(folder: &Path) -> Result<Vec<Digest>> {
    Ok(names_in(folder)?.iter().filter_map(|file| file.strip_suffix(".json")?.parse().ok()).collect())
}

pub fn all(home: &Home) -> Result<Vec<Digest>> {
    packages_in(&folder(home))
}

/// The approved package whose id starts with this, unless it names a folder.
pub fn by_prefix(home: &Home, name: &Path) -> Result<Option<Digest>> {
    let prefix = name.to_string_lossy();
    let found = if name.exists() {
        None
    } else {
        find_by_prefix(&folder(home), prefix.trim_start_matches("sha256:"), "package")?
    };
    Ok(found.and_then(|file| file.trim_end_matches(".json").parse().ok()))
}

/// The other version that was approved last: from the same folder if there is one, and else of the same name.
pub fn predecessor(home: &Home, package: &Package) -> Result<Option<(Digest, Record)>> {
    let mut versions = Vec::new();
    for id in all(home)?.into_iter().filter(|id| *id != package.id) {
        let record = Record::read(home, id)?;
        let name = record.name.clone().or_else(|| Some(Package::open(home, id).ok()?.manifest.name));
        if name.as_ref() == Some(&package.manifest.name) || package.is_from(&record.folder) {
            versions.push((id, record));
        }
    }
    Ok(versions.into_iter().max_by_key(|(_, record)| (package.is_from(&record.folder), record.latest())))
}

/// Two people who decide at once must not lose each other's word.
fn take_turn(home: &Home) -> Result<fs::File> {
    let path = folder(home).join(".lock");
    open_log(&path).and_then(|file| file.lock().map(|()| file)).on("lock", &path)
}

pub(crate) fn store(
    home: &Home,
    config: &Config,
    ledger: &Ledger,
    package: &Package,
    approval: Approval,
) -> Result<()> {
    let _turn = take_turn(home)?;
    let mut record = Record::read(home, package.id)?;
    ledger.append(Fact::Approved(approval.clone()))?.sync_data()?;
    record.add(approval);
    (record.name, record.folder) = (Some(package.manifest.name.clone()), package.source.clone().or(record.folder));
    write_whole(&file(home, package.id), &Versioned::encode_as(FORMAT, record), 0o600)?;
    if Standing::of(home, config, package.id)?.is_met() {
        waiting::forget(home, package.id)
    } else {
        waiting::ask(home, package, None)
    }
}

/// Takes back every approval, and remembers the refusal. False if there was none to take back.
/// A live run loses its authority with its next request.
pub fn refuse(home: &Home, ledger: &Ledger, package: Digest, mut refusal: waiting::Refusal) -> Result<bool> {
    let (_turn, file) = (take_turn(home)?, file(home, package));
    // One that cannot be read must still be revocable.
    refusal.folder = refusal.folder.or(Record::read(home, package).ok().and_then(|record| record.folder));
    let had_any = if_present(fs::remove_file(&file).and_then(|()| sync_parent(&file))).on("remove", &file)?.is_some();
    let (by, reason) = (refusal.by.clone(), refusal.reason.clone());
    let fact = match (refusal.is_decline, had_any) {
        (true, _) => Fact::Declined { package, by, reason },
        (false, true) => Fact::Revoked { package, by, reason },
        (false, false) => return Ok(false),
    };
    ledger.append(fact)?.sync_data()?;
    refusal.store(home, package).and(waiting::forget(home, package)).map(|()| had_any)
}
