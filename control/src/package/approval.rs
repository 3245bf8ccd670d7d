//! Grants and withdraws authority for one digest.

use std::{
    fs,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use openchia_protocol::{
    Digest,
    evidence::{Approval, Review},
};

use crate::{
    OnFile, Result,
    home::{Home, Versioned, find_by_prefix, if_present, names_in, sync_parent, user_name, write_whole},
    store::ledger::{Fact, Ledger},
};

pub(crate) fn file(home: &Home, package: Digest) -> PathBuf {
    home.data.join("approvals").join(format!("{}.json", package.hex()))
}

pub fn find(home: &Home, package: Digest) -> Result<Option<Approval>> {
    let file = file(home, package);
    let approval =
        if_present(fs::read(&file).and_then(|bytes| Versioned::<Approval>::decode(&bytes))).on("read", &file)?;
    Ok(approval.filter(|approval| approval.package == package))
}

pub fn all(home: &Home) -> Result<Vec<Digest>> {
    Ok(names_in(&home.data.join("approvals"))?
        .iter()
        .filter_map(|file| file.strip_suffix(".json")?.parse().ok())
        .collect())
}

/// The approved package whose id starts with this, unless it names a folder.
pub fn by_prefix(home: &Home, name: &Path) -> Result<Option<Digest>> {
    let (folder, prefix) = (home.data.join("approvals"), name.to_string_lossy());
    let found =
        if name.exists() { None } else { find_by_prefix(&folder, prefix.trim_start_matches("sha256:"), "package")? };
    Ok(found.and_then(|file| file.trim_end_matches(".json").parse().ok()))
}

pub fn grant(home: &Home, ledger: &Ledger, package: Digest, review: Review) -> Result<Approval> {
    let approval = Approval { package, by: user_name(), at: Timestamp::now(), review };
    ledger.append(Fact::Approved(approval.clone()))?.sync_data()?;
    write_whole(&file(home, package), &Versioned::encode(approval.clone()), 0o600)?;
    Ok(approval)
}

/// False if there was none. A live run loses its authority with its next request.
pub fn revoke(home: &Home, ledger: &Ledger, package: Digest) -> Result<bool> {
    let file = file(home, package);
    if if_present(fs::remove_file(&file).and_then(|()| sync_parent(&file))).on("remove", &file)?.is_none() {
        return Ok(false);
    }
    ledger.append(Fact::Revoked { package, by: user_name() })?.sync_data()?;
    Ok(true)
}
