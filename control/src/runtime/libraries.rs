//! The digests of an executable and its shared libraries, found by reading them and never by running them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
};

use elf::{ElfStream, abi, endian::AnyEndian};
use openchia_protocol::Digest;

use crate::{
    OnFile, Result,
    home::{Home, read_cache, write_cache},
    package::{Stamp, snapshot},
};

const MAX_FILES: usize = 256;

pub fn digests(home: &Home, executable: &Path) -> Result<BTreeMap<String, Digest>> {
    // The package's id covers its own executable, and the host parses nothing that a package brings.
    if executable.starts_with(snapshot::root(home)) {
        return Ok(BTreeMap::new());
    }
    let cache = home.cache("runtimes").join(Digest::of(executable.as_os_str().as_encoded_bytes()).short());
    let is_current = |files: &Vec<(PathBuf, Stamp, Digest)>| {
        files.iter().all(|(path, stamp, _)| Stamp::of_path(path).is_ok_and(|now| now == Some(*stamp)))
    };
    let files = match read_cache(&cache).filter(is_current) {
        Some(files) => files,
        None => {
            let stamped = |path: PathBuf| {
                let file = File::open(&path).on("read", &path)?;
                let (stamp, digest) = (Stamp::of(&file.metadata()?), Digest::of_reader(file).on("read", &path)?);
                Ok((path, stamp, digest))
            };
            let files = closure(executable).into_iter().map(stamped).collect::<Result<Vec<_>>>()?;
            write_cache(&cache, &files);
            files
        }
    };
    Ok(files.into_iter().map(|(path, _, digest)| (path.display().to_string(), digest)).collect())
}

fn closure(executable: &Path) -> Vec<PathBuf> {
    let triple = format!("{}-linux-gnu", std::env::consts::ARCH);
    let system =
        [format!("/usr/lib/{triple}"), "/usr/lib64".into(), "/usr/lib".into(), "/usr/local/lib".into(), "/lib".into()];
    let (mut files, mut next) = (vec![executable.to_owned()], 0);
    while let Some(file) = files.get(next).cloned().filter(|_| next < MAX_FILES) {
        let (needed, mut folders) = dynamic_section(&file).unwrap_or_default();
        folders.extend(system.iter().map(PathBuf::from));
        for name in needed {
            let known = files.iter().any(|known| known.ends_with(&name));
            files.extend(folders.iter().map(|folder| folder.join(&name)).find(|library| !known && library.is_file()));
        }
        next += 1;
    }
    files
}

/// The libraries that a file needs, and the folders that it says to search.
fn dynamic_section(path: &Path) -> Option<(Vec<String>, Vec<PathBuf>)> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let entries: Vec<_> = file.dynamic().ok()??.iter().collect();
    let names = *file.section_header_by_name(".dynstr").ok()??;
    let names = file.section_data_as_strtab(&names).ok()?;
    let texts = |tags: &'static [i64]| {
        entries
            .iter()
            .filter(|entry| tags.contains(&entry.d_tag))
            .filter_map(|entry| names.get(entry.d_val() as usize).ok())
    };
    let origin = fs::canonicalize(path).ok()?.parent()?.display().to_string();
    let folders = texts(&[abi::DT_RPATH, abi::DT_RUNPATH]).flat_map(|list| list.split(':'));
    let folders = folders.map(|folder| folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).into());
    Some((texts(&[abi::DT_NEEDED]).map(Into::into).collect(), folders.collect()))
}
