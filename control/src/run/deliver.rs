//! Copies a run's outputs from the store into a folder. Nothing there is ever overwritten.

use std::{
    fs::{self, OpenOptions},
    io::{self, BufReader},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use openchia_protocol::evidence::Output;

use super::streams::is_safe_name;
use crate::{Error, OnFile, Result, store::blobs::Blobs};

/// Fills in `{run}`.
pub fn folder_for(pattern: &Path, run: &str) -> PathBuf {
    pattern.to_str().map_or_else(|| pattern.into(), |pattern| pattern.replace("{run}", run).into())
}

/// Catches before the run what would make delivery fail after it.
pub fn check_folder(pattern: &Path) -> Result<()> {
    let pattern = std::path::absolute(pattern).on("use", pattern)?;
    let existing = pattern.ancestors().find(|above| above.exists()).expect("the root exists");
    if !existing.is_dir() {
        return Err(Error::input(format_args!("{} is not a folder", existing.display())).next("give --out a folder"));
    }
    nix::unistd::access(existing, nix::unistd::AccessFlags::W_OK).map_err(io::Error::from).on("write to", existing)
}

pub fn deliver(run: &str, outputs: &[Output], blobs: &Blobs, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).on("create", folder)?;
    let failures: Vec<_> = outputs.iter().filter_map(|output| write(output, blobs, folder).err()).collect();
    let Some(first) = failures.first() else { return Ok(()) };
    let more = if failures.len() > 1 {
        format!(", and {} more outputs were not written", failures.len() - 1)
    } else {
        String::new()
    };
    Err(Error::new(first.fault, format_args!("{first}{more}"))
        .next(format_args!("the outputs stay in the store: `openchia outputs {run} --out NEW_FOLDER`")))
}

fn write(output: &Output, blobs: &Blobs, folder: &Path) -> Result<()> {
    let (name, path) = (Path::new(&output.path), folder.join(&output.path));
    // A link that is already there would carry the program's file out of the folder.
    if !name.iter().all(|part| is_safe_name(&part.to_string_lossy()))
        || name.ancestors().skip(1).any(|above| above != Path::new("") && folder.join(above).is_symlink())
    {
        return Err(Error::input(format_args!("{} would be written outside {}", output.path, folder.display())));
    }
    // Git runs hooks and commands that it finds in there.
    if name.iter().any(|part| part.eq_ignore_ascii_case(".git")) {
        return Err(Error::input(format_args!("{} would be written into a .git folder", output.path)));
    }
    let mut content = BufReader::with_capacity(128 << 10, blobs.open(output.content)?);
    fs::create_dir_all(path.parent().expect("it is below the folder")).on("write", &path)?;
    let mut file = match OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(if output.executable { 0o777 } else { 0o666 })
        .open(&path)
    {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            return Err(Error::input(format_args!("{} already exists, and was not overwritten", path.display())));
        }
        other => other.on("write", &path)?,
    };
    io::copy(&mut content, &mut file).map(drop).inspect_err(|_| drop(fs::remove_file(&path))).on("write", &path)
}
