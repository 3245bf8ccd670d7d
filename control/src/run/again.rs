//! Turns an earlier run's evidence into the request for a replay or a resume.

use std::{ffi::OsString, io::Read, os::unix::ffi::OsStringExt, sync::Arc};

use ed25519_dalek::VerifyingKey;
use openchia_protocol::{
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
    launch::choice::Choice,
    package::{Admitted, Package, admit_for_replay, snapshot},
    review::{Reviewed, difference},
    store::{StoredRun, blobs::Blobs, verify::Evidence},
};

/// Verified evidence, ready to be run again.
pub struct Earlier {
    run: Reviewed,
    seal: openchia_protocol::Digest,
    blobs: Arc<Blobs>,
}

pub struct Again {
    pub predecessor: Predecessor,
    pub inputs: Vec<openchia_protocol::evidence::Input>,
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
        let mut run = Reviewed::of(evidence, trusted)?;
        let seal = run.verdict.as_ref().map_err(Clone::clone)?.seal;
        for digest in run.started().snapshots().collect::<Vec<_>>() {
            if let Some(tree) = run.evidence.snapshot(digest)? {
                snapshot::restore(home, tree, &run.evidence.blobs)?;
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
    pub fn replay(&self, home: &Home, config: &Config, package: Package, executor: Choice) -> Result<Request> {
        let vouched = self.started().approval.clone().filter(|approval| approval.package == package.id);
        let recording =
            Recording::new(Mode::Replay, vec![(self.run.exchanges.0.values().cloned().collect(), self.blobs.clone())])?;
        let predecessor = Predecessor::Replayed { run: self.started().run.clone(), seal: self.seal };
        self.request(home, admit_for_replay(home, config, package, vouched)?, executor, predecessor, recording)
    }

    pub fn resume(
        &self,
        home: &Home,
        trusted: &[VerifyingKey],
        admitted: Admitted,
        executor: Choice,
        resend: bool,
    ) -> Result<Request> {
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
        let request =
            self.request(home, admitted, executor, predecessor, Recording::new(Mode::Resume { resend }, runs)?)?;
        Ok(Request { budget: self.budget(), ..request })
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

    fn request(
        &self,
        home: &Home,
        admitted: Admitted,
        executor: Choice,
        predecessor: Predecessor,
        recording: Recording,
    ) -> Result<Request> {
        let (started, mut command) = (self.started(), self.command()?);
        if admitted.package.id != started.package {
            command.splice(
                ..(started.own_words as usize).min(command.len()),
                admitted.package.manifest.command.iter().map(Into::into),
            );
        }
        started.inputs.iter().try_for_each(|input| snapshot::require(home, input.snapshot))?;
        let mut request = Request::new(admitted, command, executor);
        // The same program needs the same runtime.
        if let Some(Runtime::Image { reference, .. }) =
            self.run.summary.launched.as_ref().map(|launched| &launched.runtime)
        {
            request.default_image.clone_from(reference);
            request.executor = if executor == Choice::Auto {
                Choice::Named(openchia_protocol::evidence::Executor::Container)
            } else {
                executor
            };
        }
        request.again = Some(Again { predecessor, inputs: started.inputs.clone(), recording: recording.into() });
        Ok(request)
    }

    pub fn compare(&self, recording: &Recording, replay: &Summary) -> Comparison {
        Comparison {
            divergence: recording.divergence(),
            differences: difference::of_results(&self.run.summary, replay),
        }
    }
}
