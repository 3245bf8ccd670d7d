//! Finds an image in the engine, and pulls it only from a registry that the operator allows.

use std::{collections::HashMap, ffi::OsString};

use bollard::{
    auth::DockerCredentials,
    models::ImageInspect,
    query_parameters::{CreateImageOptionsBuilder, InspectImageOptions},
};
use docker_credential::DockerCredential;
use futures_util::TryStreamExt;
use openchia_protocol::Digest;

use super::engine::{Engine, describe, has_status};
use crate::{
    Error, Result,
    config::Config,
    launch::{
        image_variables,
        reference::{DOCKER_HUB, Reference},
    },
    terminal::{Meter, note},
};

#[derive(Clone)]
pub struct Image {
    pub id: String,
    pub digest: Digest,
    pub env: Vec<(String, OsString)>,
    /// Paths at which the image asks for writable volumes.
    pub volumes: Vec<String>,
}

impl Image {
    pub async fn find(engine: &Engine, config: &Config, text: &str, pinned: Option<Digest>) -> Result<Self> {
        let mut reference = Reference::parse(text)?;
        let mut local_name = text.to_owned();
        if let Some(digest) = pinned {
            (reference, local_name) = (reference.at(digest), digest.to_string());
        }
        let mut found = inspect(engine, &local_name).await?;
        if found.is_none() {
            found = inspect(engine, &reference.full()).await?;
        }
        if found.is_none() {
            pull(engine, config, &reference).await?;
            found = inspect(engine, &reference.full()).await?;
        }
        let found = found.ok_or_else(|| Error::machine(format_args!("{engine} pulled {text} and does not have it")))?;

        let id = found.id.unwrap_or_default();
        let is_ours =
            |name: &&String| Reference::parse(name).is_ok_and(|known| known.repository == reference.repository);
        let in_registry =
            found.repo_digests.iter().flatten().filter(is_ours).find_map(|name| name.split_once('@')?.1.parse().ok());
        let digest = reference.digest().or(in_registry).map_or_else(|| id.parse().map_err(Error::machine), Ok)?;
        let settings = found.config.unwrap_or_default();
        let env = image_variables(settings.env.iter().flatten().map(String::as_str));
        Ok(Self { id, digest, env, volumes: settings.volumes.unwrap_or_default() })
    }
}

async fn inspect(engine: &Engine, name: &str) -> Result<Option<ImageInspect>> {
    match engine.api.inspect_image(name, None::<InspectImageOptions>).await {
        Err(error) if has_status(&error, 404) => Ok(None),
        other => other.map(Some).map_err(engine.failed("look for the image")),
    }
}

async fn pull(engine: &Engine, config: &Config, reference: &Reference) -> Result<()> {
    let name = reference.full();
    if !config.host.allows_registry(&reference.registry) {
        return Err(Error::input(format_args!(
            "{name} is not in the engine, and images may not be pulled from {}",
            reference.registry
        ))
        .next(format_args!("add \"{}\" to openchia.registries.images in config.yaml", reference.registry)));
    }
    note(format!("pulling {name}"));
    let options = CreateImageOptionsBuilder::new().from_image(&reference.repository).tag(&reference.version).build();
    let mut steps = engine.api.create_image(Some(options), None, login(&reference.registry));
    let (mut meter, mut layers) = (Meter::of_bytes("downloading", Some(0)), HashMap::new());
    let failed = |cause: String| {
        Error::input(format_args!("{engine} could not pull {name}: {cause}"))
            .next("check the name and the network, and `docker login` if it is private")
    };
    while let Some(step) = steps.try_next().await.map_err(|error| failed(describe(&error)))? {
        if let Some(error) = step.error_detail {
            return Err(failed(error.message.unwrap_or_default()));
        }
        if let (Some("Downloading"), Some(detail)) = (step.status.as_deref(), step.progress_detail) {
            layers.insert(step.id, (detail.current.unwrap_or(0) as u64, detail.total.unwrap_or(0) as u64));
            meter.show(layers.values().map(|layer| layer.0).sum(), Some(layers.values().map(|layer| layer.1).sum()));
        }
    }
    Ok(())
}

/// What `docker login` or `podman login` stored, through a credential helper if there is one.
fn login(registry: &str) -> Option<DockerCredentials> {
    let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    let stored = docker_credential::get_credential(server)
        .or_else(|_| docker_credential::get_podman_credential(registry))
        .ok()?;
    let login = DockerCredentials { serveraddress: Some(server.into()), ..DockerCredentials::default() };
    Some(match stored {
        DockerCredential::IdentityToken(token) => DockerCredentials { identitytoken: Some(token), ..login },
        DockerCredential::UsernamePassword(name, password) => {
            DockerCredentials { username: Some(name), password: Some(password), ..login }
        }
    })
}
