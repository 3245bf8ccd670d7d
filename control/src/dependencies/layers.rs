//! Which snapshot holds which lock, for which target.
//!
//! A layer that was made here is filed under its lock, and serves every package with that lock. One that
//! was imported is filed under its package's id, so that its builder gains no say over other packages.

use std::{fs, path::PathBuf};

use openchia_protocol::{
    Digest,
    dependencies::{Ecosystem, Layer, Target},
};

use crate::{
    OnFile, Result,
    home::{Home, Versioned, names_in, write_whole},
    package::snapshot,
};

fn folder(home: &Home, scope: Digest) -> PathBuf {
    home.data.join("layers").join(scope.hex())
}

/// Those that are still in the store.
pub fn filed_under(home: &Home, scope: Digest) -> Result<Vec<Layer>> {
    let read = |name: &String| {
        let file = folder(home, scope).join(name);
        fs::read(&file).and_then(|bytes| Versioned::<Layer>::decode(&bytes)).on("read", &file)
    };
    let mut layers = names_in(&folder(home, scope))?.iter().map(read).collect::<Result<Vec<_>>>()?;
    layers.retain(|layer| snapshot::folder(home, layer.snapshot).exists());
    Ok(layers)
}

pub fn find(home: &Home, scopes: [Digest; 2], ecosystem: Ecosystem, runtime: &Target) -> Result<Option<Layer>> {
    for scope in scopes {
        let fitting = filed_under(home, scope)?
            .into_iter()
            .filter(|layer| layer.ecosystem == ecosystem && layer.target.runs_on(runtime));
        if let Some(layer) = fitting.max_by_key(|layer| layer.target.glibc) {
            return snapshot::require(home, layer.snapshot).map(|()| Some(layer));
        }
    }
    Ok(None)
}

/// No start checks a layer again, so it is on disk before anything names it.
pub fn keep(home: &Home, scope: Digest, layer: Layer) -> Result<Layer> {
    snapshot::sync(home).on("sync", &home.data)?;
    write_whole(&folder(home, scope).join(format!("{}.json", layer.target)), &Versioned::encode(layer.clone()), 0o600)?;
    Ok(layer)
}
