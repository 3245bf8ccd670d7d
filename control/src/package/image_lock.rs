//! `openchia.lock`, which pins a manifest's image so that the package's id covers it.

use std::path::Path;

use openchia_protocol::{Digest, manifest::known_version};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    config::Config,
    home::{Home, write_whole},
    launch::choice::Site,
    yaml,
};

pub const FILE_NAME: &str = "openchia.lock";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version", deserialize_with = "known_version")]
    _version: (),
    image: ImageLock,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageLock {
    pub reference: String,
    /// The registry's digest or, for an image that came from none, the engine's id.
    pub digest: Digest,
}

impl ImageLock {
    fn read(folder: &Path, reference: &str) -> Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        if !path.exists() {
            return Ok(None);
        }
        let file: File = yaml::parse(&yaml::read_text(&path)?, &path)?;
        Ok(Some(file.image).filter(|image| image.reference == reference))
    }

    pub(super) fn of_package(folder: &Path, reference: &str) -> Result<Self> {
        Self::read(folder, reference)?.ok_or_else(|| {
            Error::input(format_args!("{FILE_NAME} does not pin {reference}")).next("build the package again")
        })
    }

    pub(super) async fn pin(home: &Home, config: &Config, site: &Site, source: &Path, reference: &str) -> Result<Self> {
        if let Some(pinned) = Self::read(source, reference)? {
            return Ok(pinned);
        }
        config.host.may_fetch(format_args!("the image {reference}"))?;
        let digest = site.look_up(home, config, reference).await?;
        let text = format!(
            "# Written by `openchia build`. Delete it to take the newest image.\nversion: 1\nimage:\n  reference: \"{reference}\"\n  digest: {digest}\n"
        );
        write_whole(&source.join(FILE_NAME), text.as_bytes(), 0o644)
            .map(|()| Self { reference: reference.into(), digest })
    }
}
