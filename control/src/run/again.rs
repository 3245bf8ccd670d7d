//! Turns an earlier run's evidence into the request for a replay or a resume.

use std::{ffi::OsString, io::Read, os::unix::ffi::OsStringExt, sync::Arc};

use ed25519_dalek::VerifyingKey;
use openchia_protocol::{
    Digest,
    evidence::{Carried, Kind, LogStream, Predecessor, Runtime, Started, Status, Summary},
    units::Usd,
};
use serde::Serialize;

use super::{
    Request,
    recording::{Divergence, Mode, Recording},
};
use crate::{
    Error, Result,
    config::Config,
    home::Home,
    launch::choice::Site,
    package::{Admitted, Package, admit_for_replay, snapshot},
    review::{Reviewed, difference},
    store::{StoredRun, blobs::Blobs, key, verify::Evidence},
};

/// Verified evidence, ready to be run again.
pub struct Earlier {
    run: Reviewed,
    seal: Digest,
    blobs: Arc<Blobs>,
}

pub struct Again {
    pub predecessor: Predecessor,
    pub recording: Arc<Recording>,
}

/// How a replay compares with its record.
#[derive(Serialize)]
pub struct Comparison {
    pub divergence: Option<Divergence>,
    /// Outputs, stdout, the result and the exit code.
    pub differences: Vec<String>,
}

impl Earlier {
    pub fn open(home: &Home, evidence: Evidence, trusted: &[VerifyingKey]) -> Result<Self> {
        let run = Reviewed::of(evidence, trusted)?;
        let seal = run.verdict.as_ref().map_err(Clone::clone)?.seal;
        Self::restore(home, run, seal)
    }

    /// A bundle that a package brings for its own checks. The package's id vouches for it, and no key does.
    pub fn in_package(home: &Home, evidence: Evidence) -> Result<Self> {
        let seal = Digest::of_reader(evidence.seal.as_ref().expect("a bundle has one").open()?)?;
        let run = Reviewed::of(evidence, &[])?;
        // Or it could name any snapshot in this store as its input.
        if run.started().inputs.iter().any(|input| !run.evidence.snapshots.contains_key(&input.snapshot)) {
            return Err(Error::input("the check's bundle lacks its inputs").next("export it with --with-content"));
        }
        Self::restore(home, run, seal)
    }

    fn restore(home: &Home, mut run: Reviewed, seal: Digest) -> Result<Self> {
        for digest in run.started().snapshots().collect::<Vec<_>>() {
            if let Some(tree) = run.evidence.snapshot(digest)? {
                snapshot::restore(home, "the bundle".as_ref(), tree, &run.evidence.blobs)?;
            }
        }
        Ok(Self { blobs: std::mem::take(&mut run.evidence.blobs).into(), seal, run })
    }

    pub fn started(&self) -> &Started {
        self.run.started()
    }

    pub fn package(&self, home: &Home) -> Result<Package> {
        snapshot::require(home, self.started().package)?;
        Package::open(home, self.started().package)
    }

    /// `None` if the record does not have all of it.
    pub fn stdin(&self) -> Result<Option<Box<dyn Read + Send>>> {
        self.run.summary.logs.get(&LogStream::Stdin).map(|blob| Ok(Box::new(self.blobs.open(*blob)?) as _)).transpose()
    }

    pub fn has_whole_stdin(&self) -> bool {
        !self.run.summary.cut_logs.contains(&LogStream::Stdin)
    }

    pub fn has_args(&self) -> Result<bool> {
        Ok(self.command()?.len() > self.started().own_words as usize)
    }

    fn command(&self) -> Result<Vec<OsString>> {
        let words = self.blobs.read(self.started().command)?;
        Ok(words
            .split_inclusive(|byte| *byte == 0)
            .map(|word| OsString::from_vec(word[..word.len() - 1].into()))
            .collect())
    }

    pub fn budget(&self) -> Option<Usd> {
        self.started().budget_usd
    }

    /// `package` may be changed code, which gets the record's arguments.
    pub async fn replay(&self, home: &Home, config: &Config, package: Package, site: Site) -> Result<Request> {
        let vouched = self.started().approvals().filter(|approval| approval.package == package.id).cloned().collect();
        let mut request = self.request(home, config, admit_for_replay(home, config, package, vouched)?, site).await?;
        self.answer(home, &mut request).map(|()| request)
    }

    /// Gives another request this run's inputs, and its record for answers.
    pub fn answer(&self, home: &Home, request: &mut Request) -> Result<()> {
        let recording =
            Recording::new(Mode::Replay, vec![(self.run.exchanges.0.values().cloned().collect(), self.blobs.clone())])?;
        self.follow(
            home,
            request,
            Predecessor::Replayed { run: self.started().run.clone(), seal: self.seal },
            recording,
        )
    }

    fn follow(&self, home: &Home, request: &mut Request, predecessor: Predecessor, recording: Recording) -> Result<()> {
        request.inputs.clone_from(&self.started().inputs);
        request.again = Some(Again { predecessor, recording: recording.into() });
        request.inputs.iter().try_for_each(|input| snapshot::require(home, input.snapshot))
    }

    pub async fn resume(
        &self,
        home: &Home,
        config: &Config,
        admitted: Admitted,
        site: Site,
        resend: bool,
    ) -> Result<Request> {
        let trusted = &key::trusted(home, config, &[])?;
        let (started, summary) = (self.started(), &self.run.summary);
        if matches!(started.predecessor, Some(Predecessor::Replayed { .. }))
            || summary.ended.as_ref().is_some_and(|(_, ending)| ending.status == Status::Succeeded)
        {
            return Err(Error::input(format_args!(
                "run {} succeeded or is a replay, so there is nothing to resume",
                started.run
            ))
            .next("`openchia replay` runs it again from its record"));
        }
        let mut runs = vec![(self.run.exchanges.0.values().cloned().collect(), self.blobs.clone())];
        let mut link = started.predecessor.clone();
        while let Some(Predecessor::Resumed { run, .. }) = link {
            let older = Self::open(home, Evidence::of_run(&StoredRun::find(home, &run)?)?, trusted)?;
            link = older.started().predecessor.clone();
            runs.insert(0, (older.run.exchanges.0.into_values().collect(), older.blobs));
        }
        let predecessor = Predecessor::Resumed { run: started.run.clone(), seal: self.seal, carried: self.carried() };
        let mut request = Request { budget: self.budget(), ..self.request(home, config, admitted, site).await? };
        self.follow(home, &mut request, predecessor, Recording::new(Mode::Resume { resend }, runs)?).map(|()| request)
    }

    /// All that this run and those before it have used. A call that was never answered counts at its reservation.
    fn carried(&self) -> Carried {
        let mut carried = self.started().carried().cloned().unwrap_or_default();
        let left_the_host =
            self.run.exchanges.0.values().filter(|exchange| exchange.kind == Kind::Http && exchange.allowed);
        left_the_host
            .filter_map(|exchange| exchange.rule.clone())
            .for_each(|rule| *carried.requests.entry(rule).or_default() += 1);
        self.run
            .summary
            .models
            .iter()
            .for_each(|(slot, spend)| carried.spend.entry(slot.clone()).or_default().absorb(spend));
        carried
    }

    async fn request(&self, home: &Home, config: &Config, admitted: Admitted, mut site: Site) -> Result<Request> {
        let (started, mut command) = (self.started(), self.command()?);
        let is_same = admitted.package.id == started.package;
        if !is_same {
            let own = admitted.package.manifest.command.iter().map(Into::into);
            command.splice(..(started.own_words as usize).min(command.len()), own);
        }
        // The same program needs the same runtime, and if they are still here the very same layers.
        if let Some(Runtime::Image { reference, .. }) =
            self.run.summary.launched.as_ref().map(|launched| &launched.runtime)
        {
            site = site.with_image(reference.clone());
        }
        let has_layers = started.layers.iter().all(|layer| snapshot::require(home, layer.snapshot).is_ok());
        let request = match is_same && has_layers && !admitted.is_pinned {
            true => Request { layers: started.layers.clone(), ..Request::new(admitted, site) },
            false => Request::prepare(home, config, admitted, site).await?,
        };
        Ok(Request { command, ..request })
    }

    pub fn compare(&self, recording: &Recording, replay: &Summary) -> Comparison {
        Comparison {
            divergence: recording.divergence(),
            differences: difference::of_results(&self.run.summary, replay),
        }
    }
}
