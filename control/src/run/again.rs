//! Turns an earlier run's evidence into the request for a replay or a resume.

use std::{ffi::OsString, io::Read, os::unix::ffi::OsStringExt, sync::Arc};

use ed25519_dalek::VerifyingKey;
use openchia_broker::Purse;
use openchia_protocol::{
    Digest,
    evidence::{LogStream, Predecessor, Runtime, Started, Status, Summary},
    units::Usd,
};
use serde::Serialize;

use super::{
    Request,
    recording::{Divergence, Mode, Past, Record},
};
use crate::{
    Error, Result,
    config::Config,
    home::Home,
    launch::choice::Site,
    package::{Admitted, Package, admit_for_replay, snapshot},
    review::{Reviewed, difference},
    store::{StoredRun, blobs::Blobs, key, verify::Evidence},
    workspace::Origin,
};

/// Verified evidence, ready to be run again.
pub struct Earlier {
    run: Reviewed,
    seal: Digest,
    blobs: Arc<Blobs>,
}

pub struct Again {
    pub predecessor: Predecessor,
    pub record: Arc<Record>,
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
        let mut named = run
            .started()
            .inputs
            .iter()
            .map(|input| input.snapshot)
            .chain(run.started().workspace.iter().map(|it| it.snapshot));
        if named.any(|digest| !run.evidence.snapshots.contains_key(&digest)) {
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
        let record = Record::new(Mode::Replay, vec![self.past()])?;
        self.follow(home, request, Predecessor::Replayed { run: self.started().run.clone(), seal: self.seal }, record)
    }

    fn follow(&self, home: &Home, request: &mut Request, predecessor: Predecessor, record: Record) -> Result<()> {
        request.inputs.clone_from(&self.started().inputs);
        request.workspace =
            self.started().workspace.as_ref().map(|it| Origin::recorded(home, it, &self.blobs)).transpose()?;
        request.again = Some(Again { predecessor, record: record.into() });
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
        let mut line: Vec<Self> = Vec::new();
        while let Some(Predecessor::Resumed { run, .. }) = &line.last().unwrap_or(self).started().predecessor {
            line.push(Self::open(home, Evidence::of_run(&StoredRun::find(home, run)?)?, trusted)?);
        }
        let record = Record::new(Mode::Resume { resend }, line.iter().rev().chain([self]).map(Self::past).collect())?;
        let (carried, purse) = (summary.carried(), Purse::new(self.budget()));
        purse.charge(&carried.total());
        let predecessor = Predecessor::Resumed { run: started.run.clone(), seal: self.seal, carried };
        let mut request = Request { purse, ..self.request(home, config, admitted, site).await? };
        self.follow(home, &mut request, predecessor, record).map(|()| request)
    }

    fn past(&self) -> Past<'_> {
        Past {
            summary: &self.run.summary,
            exchanges: self.run.exchanges.0.values().cloned().collect(),
            blobs: self.blobs.clone(),
        }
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

    pub fn compare(&self, record: &Record, replay: &Summary) -> Comparison {
        Comparison {
            divergence: record.divergence(replay),
            differences: difference::of_results(&self.run.summary, replay),
        }
    }
}
