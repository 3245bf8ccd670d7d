//! Snapshots as tars, for launchers that do not share this machine's files.

use std::{
    io::{self, BufWriter, Write},
    path::Path,
};

use tokio::io::DuplexStream;
use tokio_util::io::SyncIoBridge;

pub const BUFFER_BYTES: usize = 256 << 10;

/// What a folder holds, or one file under `name`.
pub fn write_tar(to: impl Write, source: &Path, name: &str) -> io::Result<()> {
    let mut archive = tar::Builder::new(to);
    archive.follow_symlinks(false);
    archive.sparse(false);
    archive.mode(tar::HeaderMode::Deterministic);
    if source.is_file() { archive.append_path_with_name(source, name) } else { archive.append_dir_all("", source) }?;
    archive.finish()
}

/// Runs `pack` beside whoever reads its bytes, so that they never are in memory whole.
pub fn stream(
    pack: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> (DuplexStream, impl Future<Output = io::Result<()>>) {
    let (reader, writer) = tokio::io::duplex(BUFFER_BYTES);
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, SyncIoBridge::new(writer));
    let packing = tokio::task::spawn_blocking(move || pack(&mut writer).and_then(|()| writer.flush()));
    (reader, async { packing.await? })
}
