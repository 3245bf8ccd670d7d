//! Checks evidence offline: the seal, the chain, the order of events, the rules, and each blob present.

use std::{
    collections::{HashMap, HashSet},
    io::Read,
    path::Path,
};

use ed25519_dalek::VerifyingKey;
use openchia_protocol::{
    Digest, Hasher,
    evidence::{Audit, Chain, Record, Status, seal},
};
use serde::Serialize;

use super::{
    Lines, StoredRun,
    blobs::{Blobs, Extent},
};
use crate::{
    Error, Result,
    home::{Home, if_present},
    terminal::Meter,
};

/// The parts of a run's evidence, in the store or in a bundle.
pub struct Evidence {
    /// What the run must be called, where its place says so.
    pub expected_id: Option<String>,
    /// Absent while the run is live.
    pub seal: Option<Extent>,
    pub journal: Extent,
    pub blobs: Blobs,
    /// The listings of the package and the inputs, where a bundle carries them.
    pub snapshots: HashMap<Digest, Extent>,
    /// A person waits for this one alone, and is shown progress.
    pub is_watched: bool,
}

/// Proof that evidence passed every check.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Verified {
    pub run: String,
    pub package: Digest,
    pub status: Status,
    pub replay_of: Option<String>,
    pub key: Digest,
    pub seal: Digest,
    pub records: u64,
    pub blobs_checked: usize,
    pub blobs_absent: usize,
}

impl Evidence {
    /// A bundle if the name is a file's, and otherwise a run of the store.
    pub fn find(home: &Home, name: &Path) -> Result<Self> {
        let found = match name.to_str().filter(|text| !name.is_file() && !text.contains(['/', '.'])) {
            Some(run) => Self::of_run(&StoredRun::find(home, run)?),
            None => super::bundle::open(name),
        };
        Ok(Self { is_watched: true, ..found? })
    }

    pub fn of_run(run: &StoredRun) -> Result<Self> {
        // The seal is looked for first: once it is there, nothing else changes.
        let seal = if_present(Extent::whole(run.seal_file()))?;
        let journal = if_present(Extent::whole(run.journal_file()))?;
        let journal = journal.ok_or_else(|| Error::evidence(format_args!("run {} has no journal", run.id)))?;
        Ok(Self {
            expected_id: Some(run.id.clone()),
            seal,
            journal,
            blobs: Blobs::of_run(&run.folder)?,
            snapshots: HashMap::new(),
            is_watched: false,
        })
    }

    /// `each` sees every record as it passes, and must not rely on any unless the whole succeeds.
    pub fn verify(&self, trusted: &[VerifyingKey], mut each: impl FnMut(Record)) -> Result<Verified> {
        let unsealed = || Error::evidence("there is no seal").next("wait for the run to end");
        let mut envelope = Vec::new();
        self.seal.as_ref().ok_or_else(unsealed)?.open()?.take(seal::MAX_BYTES).read_to_end(&mut envelope)?;
        let (claim, key) = seal::open::<seal::Claim>(&envelope, trusted).map_err(|error| {
            Error::evidence(error).next("if another machine made it, pass that machine's public key with --key")
        })?;
        if self.expected_id.as_ref().is_some_and(|id| *id != claim.run) {
            return Err(Error::evidence(format_args!("the evidence here is that of another run, {}", claim.run)));
        }

        let (mut chain, mut audit, mut whole) = (Chain::default(), Audit::default(), Hasher::default());
        let (mut checked, mut absent) = (HashSet::new(), HashSet::new());
        let mut lines = Lines::new(self.journal.open()?);
        let total = self.journal.bytes + self.blobs.places.values().map(|place| place.bytes).sum::<u64>();
        let (mut meter, mut read) = (self.is_watched.then(|| Meter::of_bytes("verifying", Some(total))), 0);
        while let Some(line) = lines.next()? {
            let record: Record = chain.follow(line).map_err(Error::evidence)?;
            let bad = |problem: &dyn std::fmt::Display| {
                Error::evidence(format_args!("record {} is bad: {problem}", record.seq))
            };
            if record.seq >= claim.chain.records {
                return Err(bad(&"it comes after the last that was sealed"));
            }
            whole.update(line);
            audit.check(&record).map_err(|misfit| bad(&misfit))?;
            for blob in record.event.blobs().filter(|blob| blob.bytes > 0) {
                match self.blobs.places.get(&blob.digest) {
                    None => drop(absent.insert(blob.digest)),
                    Some(place) if place.bytes == blob.bytes && !checked.insert(blob.digest) => {}
                    Some(place) if place.bytes == blob.bytes && place.is_true(blob.digest)? => read += blob.bytes,
                    Some(_) => return Err(bad(&format_args!("its content {} has been changed", blob.digest))),
                }
            }
            read += line.len() as u64;
            // Looking at the clock for each record would show in the rate.
            if let Some(meter) = meter.as_mut().filter(|_| read > 1 << 20) {
                meter.add(std::mem::take(&mut read));
            }
            each(record);
        }
        if chain.0.records < claim.chain.records {
            return Err(Error::evidence(format_args!(
                "record {} is missing: {} were sealed",
                chain.0.records, claim.chain.records
            )));
        }
        if chain.0 != claim.chain || whole.finish() != claim.journal {
            return Err(Error::evidence(format_args!(
                "record {} is not the one that was sealed",
                chain.0.records.saturating_sub(1)
            )));
        }
        let agrees = audit.bounds().filter(|(started, ending)| {
            (&started.run, started.package, ending.status, ending.exit_code)
                == (&claim.run, claim.package, claim.status, claim.exit_code)
                && started.replay_of() == claim.replay_of.as_deref()
        });
        let (started, ending) =
            agrees.ok_or_else(|| Error::evidence("the seal and the journal describe different runs"))?;

        // A changed name in the pack would otherwise pass for absent content.
        let unnamed = self.blobs.places.iter().filter(|(digest, _)| !checked.contains(digest));
        for (digest, place) in unnamed.chain(self.blobs.repeats.iter().map(|(digest, place)| (digest, place))) {
            place.check(*digest)?;
        }
        for digest in self.snapshots.keys() {
            if !started.snapshots().any(|named| named == *digest) {
                return Err(Error::evidence(format_args!(
                    "the bundle has a snapshot, {digest}, that the run did not use"
                )));
            }
            self.snapshot(*digest)?;
        }
        if self.blobs.is_torn && !ending.recovered {
            return Err(Error::evidence("the run's pack of content has been changed or cut short"));
        }
        Ok(Verified {
            run: claim.run,
            package: claim.package,
            status: claim.status,
            replay_of: claim.replay_of,
            key: seal::key_id(&key),
            seal: Digest::of(envelope),
            records: chain.0.records,
            blobs_checked: checked.len(),
            blobs_absent: absent.len(),
        })
    }
}
