//! The worker executables that openchia carries.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use openchia_protocol::Digest;

use crate::{
    OnFile, Result,
    config::Config,
    home::{Home, write_once},
};

static CARRIED: &[(&str, Digest, &[u8])] = include!(concat!(env!("OUT_DIR"), "/workers.rs"));
pub(super) static SOURCE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/worker-source.tar"));

pub struct Worker {
    pub file: PathBuf,
    pub digest: Digest,
}

impl Worker {
    pub fn at(file: PathBuf) -> Result<Self> {
        Ok(Self { digest: File::open(&file).and_then(Digest::of_reader).on("read the worker", &file)?, file })
    }

    /// Unpacks the worker for an architecture into the cache, once.
    pub fn carried(home: &Home, architecture: &str) -> Result<Option<Self>> {
        let Some((_, digest, bytes)) = CARRIED.iter().find(|(carried, ..)| *carried == architecture) else {
            return Ok(None);
        };
        let file = home.cache("workers").join(digest.hex()).join("openchia-worker");
        if !fs::metadata(&file).is_ok_and(|found| found.len() == bytes.len() as u64) {
            // A parallel command may be sending its copy to an engine, so a whole one is never replaced.
            let _ =
                fs::metadata(&file).map(|found| (found.len() != bytes.len() as u64).then(|| fs::remove_file(&file)));
            write_once(&file, bytes, 0o555)?;
        }
        Ok(Some(Self { file, digest: *digest }))
    }

    pub fn is_carried(digest: Digest) -> bool {
        CARRIED.iter().any(|(_, carried, _)| *carried == digest)
    }

    pub fn for_this_machine(home: &Home, config: &Config) -> Result<Self> {
        match &config.host.worker {
            Some(file) => Self::at(file.clone()),
            None => Self::carried(home, std::env::consts::ARCH)?.ok_or_else(|| {
                crate::Error::machine("this openchia was built without a worker")
                    .next("build it again without OPENCHIA_WORKER_*")
            }),
        }
    }
}
