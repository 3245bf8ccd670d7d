//! The worker executables that openchia carries.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use openchia_protocol::Digest;

use crate::{
    OnFile, Result,
    home::{Home, write_once},
};

static CARRIED: &[(&str, Digest, &[u8])] = include!(concat!(env!("OUT_DIR"), "/workers.rs"));
pub(super) static SOURCE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/worker-source.tar"));

pub const FILE_NAME: &str = "openchia-worker";

/// Each as Rust names it, and as engines and clusters do.
pub const ARCHITECTURES: [(&str, &str); 2] = [("x86_64", "amd64"), ("aarch64", "arm64")];

pub fn rust_name(architecture: &str) -> &str {
    ARCHITECTURES.iter().find(|(_, theirs)| *theirs == architecture).map_or(architecture, |(ours, _)| ours)
}

pub fn engine_name(architecture: &str) -> &str {
    ARCHITECTURES.iter().find(|(ours, _)| *ours == architecture).map_or(architecture, |(_, theirs)| theirs)
}

pub fn carried_bytes(architecture: &str) -> Option<(Digest, &'static [u8])> {
    CARRIED.iter().find(|(carried, ..)| *carried == architecture).map(|(_, digest, bytes)| (*digest, *bytes))
}

/// The first program of a pod, which a worker has in a section of its own.
pub fn stub_of(worker: &[u8]) -> Result<&[u8]> {
    let file = elf::ElfBytes::<elf::endian::AnyEndian>::minimal_parse(worker).ok();
    let stub = file.and_then(|file| file.section_data(&file.section_header_by_name(".openchia.stub").ok()??).ok());
    stub.map(|(bytes, _)| bytes).ok_or_else(|| {
        crate::Error::machine("this openchia's worker has no stub").next("build both from the same source")
    })
}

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
        let Some((digest, bytes)) = carried_bytes(architecture) else { return Ok(None) };
        let file = home.cache("workers").join(digest.hex()).join(FILE_NAME);
        match fs::metadata(&file) {
            // A parallel command may be sending its copy to an engine, so a whole one is never replaced.
            Ok(found) if found.len() == bytes.len() as u64 => {}
            found => {
                let _ = found.and_then(|_| fs::remove_file(&file));
                write_once(&file, bytes, 0o555)?;
            }
        }
        Ok(Some(Self { file, digest }))
    }

    pub fn is_carried(digest: Digest) -> bool {
        CARRIED.iter().any(|(_, carried, _)| *carried == digest)
    }

    /// The one that the config names, or else the one that is carried.
    pub fn for_this_machine(home: &Home, named: Option<&Path>) -> Result<Self> {
        match named {
            Some(file) => Self::at(file.into()),
            None => Self::carried(home, std::env::consts::ARCH)?.ok_or_else(|| {
                crate::Error::machine("this openchia was built without a worker")
                    .next("build it again without OPENCHIA_WORKER_*")
            }),
        }
    }
}
