//! Keeps the signed receipts of a package. Each is named by its digest, so none is ever changed.

use std::{fs, path::PathBuf};

use ed25519_dalek::VerifyingKey;
use jiff::Timestamp;
use openchia_protocol::{
    Digest,
    dependencies::Layer,
    evidence::{FORMAT, Runtime, seal},
    receipt::{CheckResult, Receipt},
};

use super::{Package, scan};
use crate::{
    Error, OnFile, Result,
    approval::{Purpose, Signer, SshKey},
    config::Config,
    dependencies::{self, layers},
    home::{Home, names_in, user_name, write_once},
    launch::choice::Site,
    runtime::HostRuntime,
    store::key,
};

/// What a command has learnt that the last receipt may not say.
#[derive(Default)]
pub struct Additions {
    pub checks: Option<Vec<CheckResult>>,
    /// The builder's own SSH key.
    pub key: Option<PathBuf>,
}

fn folder(home: &Home, package: Digest) -> PathBuf {
    home.data.join("receipts").join(package.hex())
}

/// The envelopes, in the order of their digests.
pub fn stored(home: &Home, package: Digest) -> Result<Vec<Vec<u8>>> {
    let folder = folder(home, package);
    let mut names = names_in(&folder)?;
    names.sort();
    names.iter().map(|name| fs::read(folder.join(name)).on("read", folder.join(name))).collect()
}

/// The signer's key is kept beside it, so that it is still known who built the package when that key is no longer trusted.
pub fn store(home: &Home, package: Digest, envelope: &[u8], signer: &VerifyingKey, receipt: &Receipt) -> Result<()> {
    let own =
        receipt.builder_signature.as_ref().and_then(|it| SshKey::behind(Purpose::Build, &package.to_string(), it));
    for key in own.into_iter().chain([SshKey::of(signer)]) {
        let line = format!("{key}\n");
        let file = builders_folder(home, package).join(format!("{}.pub", Digest::of(&line).short()));
        (!file.exists()).then(|| write_once(&file, line.as_bytes(), 0o600)).transpose()?;
    }
    write_once(&folder(home, package).join(format!("{}.json", Digest::of(envelope).hex())), envelope, 0o400).map(drop)
}

fn builders_folder(home: &Home, package: Digest) -> PathBuf {
    home.data.join("builders").join(package.hex())
}

/// Every key that has vouched for building the package.
pub fn builders(home: &Home, package: Digest) -> Result<Vec<SshKey>> {
    let folder = builders_folder(home, package);
    names_in(&folder)?.iter().map(|name| SshKey::named(&folder.join(name).to_string_lossy())).collect()
}

/// The newest that this home signed. Another's scan and checks are only that builder's word.
pub fn own_latest(home: &Home, package: Digest) -> Result<Option<Receipt>> {
    let own = key::own_public(home)?;
    let opened = stored(home, package)?.into_iter().filter_map(|envelope| seal::open::<Receipt>(&envelope, &own).ok());
    Ok(opened
        .map(|(receipt, _)| receipt)
        .filter(|receipt| receipt.package == package)
        .max_by_key(|receipt| receipt.built))
}

/// Every layer in the store that can serve the package, for any target.
pub fn layers_of(home: &Home, package: &Package) -> Result<Vec<Layer>> {
    let scopes = dependencies::lock_digests(home, package)?.into_iter().map(|(_, lock)| lock).chain([package.id]);
    let mut found = scopes.map(|scope| layers::filed_under(home, scope)).collect::<Result<Vec<_>>>()?.concat();
    found.sort_by_key(|layer| (layer.target.to_string(), layer.snapshot));
    found.dedup();
    Ok(found)
}

/// The receipt for the package as things stand. A new one is signed only if the last says something else.
pub async fn current(
    home: &Home,
    config: &Config,
    site: &Site,
    package: &Package,
    additions: Additions,
) -> Result<Receipt> {
    let signing_key = key::signing_key(home, config).await?;
    let (last, layers) = (own_latest(home, package.id)?, layers_of(home, package)?);
    let mut receipt = match last.clone().filter(|last| last.scan.rules == scan::rules_digest()) {
        Some(last) => last,
        None => first(package)?,
    };
    receipt.runtime = match &package.image {
        Some(image) => Some(Runtime::Image { reference: image.reference.clone(), digest: image.digest }),
        None if site.takes_container(home, config, false)? => None,
        None => {
            let program = package.manifest.commands().next().expect("it has a command")[0].as_ref();
            HostRuntime::resolve(home, config, package, &layers, program).and_then(|runtime| runtime.record(home)).ok()
        }
    };
    receipt.layers = layers;
    receipt.checks = additions.checks.unwrap_or(receipt.checks);
    if let Some(file) = additions.key {
        let (signature, key) = Signer::File(file).sign(Purpose::Build, &package.id.to_string())?;
        if !builders(home, package.id)?.contains(&key) {
            receipt.builder_signature = Some(signature);
        }
    }
    if last.as_ref() != Some(&receipt) {
        (receipt.built, receipt.by, receipt.openchia) = (Timestamp::now(), user_name(), crate::VERSION.into());
        store(home, package.id, &seal::sign(&receipt, &signing_key), &signing_key.verifying_key(), &receipt)?;
    }
    Ok(receipt)
}

fn first(package: &Package) -> Result<Receipt, Error> {
    let locks = dependencies::locks(package)?;
    Ok(Receipt {
        format: FORMAT,
        package: package.id,
        name: package.manifest.name.clone(),
        built: Timestamp::UNIX_EPOCH,
        by: String::new(),
        builder_signature: None,
        openchia: String::new(),
        files: package.tree.files().map(|(path, digest)| (path.to_string_lossy().into(), digest)).collect(),
        locks: locks.iter().map(|lock| (lock.ecosystem, lock.digest())).collect(),
        components: locks.into_iter().flat_map(|lock| lock.components).collect(),
        layers: Vec::new(),
        runtime: None,
        scan: scan::scan(package)?,
        checks: Vec::new(),
    })
}
