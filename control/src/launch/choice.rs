//! Which launchers to try. For `auto` the probe is the launch itself, and a failure is remembered for a while.

use std::{collections::BTreeMap, fs, path::PathBuf, str::FromStr};

use jiff::Timestamp;
use openchia_protocol::{Digest, evidence::Executor, text::Invalid};

use crate::{
    Error, Result,
    config::Config,
    home::{Home, read_cache, write_cache},
    package::ImageLock,
};

pub const AUTO_ORDER: [Executor; 3] = [Executor::Systemd, Executor::Native, Executor::Container];
const REMEMBERED_SECONDS: i64 = 600;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    Auto,
    Named(Executor),
}

impl FromStr for Choice {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.is_empty() || text.eq_ignore_ascii_case("auto") {
            Ok(Self::Auto)
        } else {
            text.parse().map(Self::Named)
        }
    }
}

/// Where the user wants sandboxes to run.
#[derive(Clone, Debug)]
pub struct Site {
    pub executor: Choice,
    /// For a package that names none.
    pub default_image: String,
}

impl Site {
    pub fn new(executor: Choice) -> Self {
        Self { executor, default_image: super::default_image() }
    }

    /// Naming an image asks for a launcher that takes one.
    pub fn with_image(self, image: String) -> Self {
        let executor = if self.executor == Choice::Auto { Choice::Named(Executor::Container) } else { self.executor };
        Self { executor, default_image: image }
    }

    pub fn takes_container(&self, home: &Home, config: &Config, has_image: bool) -> Result<bool> {
        Ok(self.executor.candidates(home, config, has_image)?.to_try[0].takes_an_image())
    }

    /// The image that would run, or `None` for the host's own runtime.
    pub async fn image_digest(
        &self,
        home: &Home,
        config: &Config,
        image: Option<&ImageLock>,
    ) -> Result<Option<Digest>> {
        match image {
            Some(image) => Ok(Some(image.digest)),
            None if self.takes_container(home, config, false)? => {
                self.look_up(home, config, &self.default_image).await.map(Some)
            }
            None => Ok(None),
        }
    }

    /// The digest that a reference stands for, to the cluster if one was named and else to the engine.
    pub async fn look_up(&self, home: &Home, config: &Config, reference: &str) -> Result<Digest> {
        match self.executor {
            Choice::Named(Executor::Kubernetes) => super::kubernetes::image_digest(home, config, reference).await,
            _ => super::container::image_digest(config, reference).await,
        }
    }
}

#[derive(Clone)]
pub struct Candidates {
    pub to_try: Vec<Executor>,
    pub passed_over: BTreeMap<Executor, String>,
}

impl Choice {
    /// Leaves out what only the config and the package can say.
    pub fn is_native_at_first(self) -> bool {
        self == Self::Named(Executor::Native) || (self == Self::Auto && super::obstacle(Executor::Systemd).is_some())
    }

    pub fn candidates(self, home: &Home, config: &Config, has_image: bool) -> Result<Candidates> {
        let mut candidates = Candidates { to_try: Vec::new(), passed_over: BTreeMap::new() };
        let obstacle = |executor: Executor| match executor {
            _ if executor.takes_an_image() => None,
            _ if has_image => {
                Some(Error::input("the package has an `image`").next("use the container executor, or remove `image`"))
            }
            _ => super::obstacle(executor),
        };
        if let Self::Named(executor) = self {
            obstacle(executor).map_or(Ok(()), |error| Err(cannot_use(executor, error)))?;
            candidates.to_try.push(executor);
            return Ok(candidates);
        }
        for executor in AUTO_ORDER {
            // Nothing comes after the last, so it is always tried afresh.
            let remembered = || remembered_failure(home, config, executor).filter(|_| executor != Executor::Container);
            match obstacle(executor).map(|error| error.cause).or_else(remembered) {
                Some(reason) => drop(candidates.passed_over.insert(executor, reason)),
                None => candidates.to_try.push(executor),
            }
        }
        Ok(candidates)
    }
}

pub fn cannot_use(executor: Executor, error: Error) -> Error {
    Error { cause: format!("the {executor} executor cannot be used: {}", error.cause), ..error }
}

fn probe_file(home: &Home, executor: Executor) -> PathBuf {
    home.cache("probes").join(executor.as_str())
}

fn remembered_failure(home: &Home, config: &Config, executor: Executor) -> Option<String> {
    let (when, config_then, reason): (i64, Option<Digest>, String) = read_cache(&probe_file(home, executor))?;
    ((0..REMEMBERED_SECONDS).contains(&(Timestamp::now().as_second() - when)) && config_then == config.digest)
        .then_some(reason)
}

pub fn remember_failure(home: &Home, config: &Config, executor: Executor, reason: &str) {
    write_cache(&probe_file(home, executor), &(Timestamp::now().as_second(), config.digest, reason));
}

pub fn forget_failures(home: &Home) {
    let _ = fs::remove_dir_all(home.cache("probes"));
}
