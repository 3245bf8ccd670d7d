//! A package with its receipts and approvals as one file, and the way back into a store.

use std::{collections::BTreeSet, io::Write, path::Path};

use ed25519_dalek::VerifyingKey;
use openchia_protocol::{
    Digest,
    dependencies::Layer,
    evidence::{Approval, Blob, seal},
    receipt::Receipt,
};
use serde::{Deserialize, Serialize};

use super::{Package, receipt, snapshot};
use crate::{
    Error, Result,
    approval::{self, Record, SshKey, signer_of, waiting},
    config::Config,
    dependencies::{self, layers},
    home::{Home, Versioned},
    store::{
        archive::{Archive, Writer},
        ledger::Ledger,
    },
};

const INDEX: &str = "package.json";
const MAX_INDEX_BYTES: u64 = 1 << 20;
const MAX_RECEIPT_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Index {
    package: Digest,
    receipts: Vec<Blob>,
    approvals: Vec<Approval>,
    layers: Vec<Layer>,
}

#[derive(Serialize)]
pub struct Imported {
    pub package: Digest,
    pub layers: usize,
    pub approvals: usize,
    /// Approvals and receipts that are true, and that have no say here.
    pub passed_over: Vec<String>,
}

/// The same store gives the same bytes.
pub fn pack(home: &Home, package: &Package, with_layers: bool, to: impl Write) -> Result<()> {
    let receipts = receipt::stored(home, package.id)?;
    let mut approvals = Record::read(home, package.id)?.approvals;
    approvals.retain(|approval| approval.signature.is_some());
    let layers = if with_layers { receipt::layers_of(home, package)? } else { Vec::new() };
    let snapshots: BTreeSet<_> = layers.iter().map(|layer| layer.snapshot).chain([package.id]).collect();
    let index = Versioned::encode(Index {
        package: package.id,
        receipts: receipts.iter().map(|it| Blob::of(it)).collect(),
        approvals,
        layers,
    });

    let mut archive = Writer::new(to);
    archive.named(INDEX, index.len() as u64, &index[..])?;
    receipts.iter().try_for_each(|envelope| archive.blob(Blob::of(envelope), &envelope[..]))?;
    for digest in snapshots {
        if !archive.snapshot(home, digest)? {
            return Err(snapshot::damaged(home, digest));
        }
    }
    archive.finish()
}

/// Nothing enters the store until all of the file has been checked.
pub async fn import(home: &Home, config: &Config, file: &Path, trusted: &[VerifyingKey]) -> Result<Imported> {
    let bad = |problem: &dyn std::fmt::Display| {
        Error::evidence(format_args!("{} cannot be imported: {problem}", file.display()))
            .next("get it again, as `openchia pack` wrote it")
    };
    let archive = Archive::open(file, ("packed package", "pack"), &[(INDEX, MAX_INDEX_BYTES)])?;
    let index: Index = Versioned::decode(&archive.read(INDEX)?).map_err(|error| bad(&error))?;
    archive.check_blobs()?;

    let (mut receipts, mut passed_over) = (Vec::new(), Vec::new());
    for blob in index.receipts {
        let is_there = archive.blobs.places.get(&blob.digest).is_some_and(|place| place.bytes <= MAX_RECEIPT_BYTES);
        let envelope =
            is_there.then(|| archive.blobs.read(blob)).ok_or_else(|| bad(&"a receipt is missing or too large"))??;
        match seal::open::<Receipt>(&envelope, trusted) {
            Ok((receipt, key)) if receipt.package == index.package => receipts.push((envelope, key, receipt)),
            Ok(_) => return Err(bad(&"a receipt is for another package")),
            Err(seal::SealError::Untrusted) => passed_over.push("a receipt that no trusted key signed".into()),
            Err(error) => return Err(bad(&error)),
        }
    }
    if receipts.is_empty() {
        return Err(Error::evidence(format_args!(
            "no receipt in {} is signed by a key that is trusted here",
            file.display()
        ))
        .next("pass the builder's public key, from `openchia key`, with --key"));
    }
    if !index.layers.iter().all(|layer| receipts.iter().any(|(.., receipt)| receipt.layers.contains(layer))) {
        return Err(bad(&"it has a layer that no trusted receipt names")
            .next("pass the key of the home that packed it too, with --key, or have it packed without layers"));
    }
    if index.approvals.iter().any(|approval| approval.package != index.package || signer_of(approval).is_none()) {
        return Err(bad(&"an approval was changed, or is for another package"));
    }
    let wanted: BTreeSet<_> = index.layers.iter().map(|layer| layer.snapshot).chain([index.package]).collect();
    if wanted != archive.snapshots.keys().copied().collect() {
        return Err(bad(&"it does not hold exactly the package and the layers that it lists"));
    }
    let trees =
        wanted.iter().filter_map(|digest| snapshot::carried(&archive.snapshots, &archive.blobs, *digest).transpose());
    let trees = trees.collect::<Result<Vec<_>>>()?;
    trees.iter().try_for_each(|tree| super::walk::check_links(tree, file))?;

    trees.into_iter().try_for_each(|tree| snapshot::restore(home, file, tree, &archive.blobs).map(drop))?;
    let package = Package::open(home, index.package)?;
    let locks = dependencies::lock_digests(home, &package)?;
    if !index.layers.iter().all(|layer| locks.contains(&(layer.ecosystem, layer.lock))) {
        return Err(bad(&"it has a layer for another lock than the package's"));
    }
    receipts
        .iter()
        .try_for_each(|(envelope, key, receipt)| receipt::store(home, package.id, envelope, key, receipt))?;
    index.layers.iter().try_for_each(|layer| layers::keep(home, package.id, layer.clone()).map(drop))?;

    let approvals = adopt(home, config, &package, index.approvals, trusted, &mut passed_over).await?;
    package.ask_if_needed(home, config)?;
    Ok(Imported { package: package.id, layers: index.layers.len(), approvals, passed_over })
}

/// Takes those by the operator's approvers or, where there are none, by a trusted key.
async fn adopt(
    home: &Home,
    config: &Config,
    package: &Package,
    approvals: Vec<Approval>,
    trusted: &[VerifyingKey],
    passed_over: &mut Vec<String>,
) -> Result<usize> {
    let keys = config.host.approvers.clone().unwrap_or_else(|| trusted.iter().map(SshKey::of).collect());
    let (refusal, own, mut adopted) = (waiting::Refusal::find(home, package.id)?, Record::read(home, package.id)?, 0);
    for approval in approvals {
        let signer = signer_of(&approval);
        let flaw = match &refusal {
            Some(refusal) if refusal.at > approval.at => Some(format!("since then {}", refusal.describe())),
            _ if !signer.as_ref().is_some_and(|key| keys.contains(key)) => Some("its key may not approve here".into()),
            _ => None,
        };
        match flaw {
            Some(flaw) => passed_over.push(format!("the approval by {}: {flaw}", approval.by)),
            None if own.approvals.iter().any(|known| known.at >= approval.at && signer_of(known) == signer) => {
                adopted += 1
            }
            None => {
                approval::store(home, config, &Ledger::open(home, config).await?, package, approval)?;
                adopted += 1;
            }
        }
    }
    Ok(adopted)
}
