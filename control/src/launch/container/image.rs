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
    runtime::SYSTEM_PATH,
    terminal::{Meter, note},
};

const DOCKER_HUB: &str = "docker.io";

#[derive(Clone)]
pub struct Image {
    pub id: String,
    pub digest: Digest,
    pub env: Vec<(String, OsString)>,
    /// Paths at which the image asks for writable volumes.
    pub volumes: Vec<String>,
}

/// A reference spelled out, so that no engine's own search list decides where it comes from.
#[derive(Debug, PartialEq)]
struct Reference {
    registry: String,
    /// With the registry.
    repository: String,
    /// A tag or a digest.
    version: String,
}

impl Reference {
    fn parse(text: &str) -> Result<Self> {
        if !text.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
        {
            return Err(
                Error::input(format_args!("`{text}` is not an image's name")).next("write it like python:3.14-slim")
            );
        }
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        // Engines take a first part for a host if it could not be a user's name.
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost" || first != first.to_lowercase();
        let (registry, path) = name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
        let registry = if registry == "index.docker.io" { DOCKER_HUB } else { registry };
        let library = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        Ok(Self {
            registry: registry.into(),
            repository: format!("{registry}/{library}{path}"),
            version: digest.unwrap_or(tag).into(),
        })
    }

    fn full(&self) -> String {
        format!("{}{}{}", self.repository, if self.version.contains(':') { '@' } else { ':' }, self.version)
    }
}

impl Image {
    pub async fn find(engine: &Engine, config: &Config, text: &str, pinned: Option<Digest>) -> Result<Self> {
        let mut reference = Reference::parse(text)?;
        let mut local_name = text.to_owned();
        if let Some(digest) = pinned {
            (reference.version, local_name) = (digest.to_string(), digest.to_string());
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
        let digest = pinned
            .or(reference.version.strip_prefix("sha256:").and_then(|hex| hex.parse().ok()))
            .or(in_registry)
            .map_or_else(|| id.parse().map_err(Error::machine), Ok)?;
        let settings = found.config.unwrap_or_default();
        let own =
            settings.env.iter().flatten().filter_map(|entry| entry.split_once('=')).filter(|(name, _)| *name != "HOME");
        let env =
            [("PATH", SYSTEM_PATH)].into_iter().chain(own).map(|(name, value)| (name.into(), value.into())).collect();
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
    let (mut meter, mut layers) = (Meter::new("downloading"), HashMap::new());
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
            meter.show(layers.values().map(|layer| layer.0).sum(), layers.values().map(|layer| layer.1).sum());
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

#[cfg(test)]
mod tests {
    use super::Reference;

    #[test]
    fn a_reference_names_its_registry() {
        for (text, registry, full) in [
            ("python", "docker.io", "docker.io/library/python:latest"),
            ("acme/tool:1.2", "docker.io", "docker.io/acme/tool:1.2"),
            ("localhost:5000/tool", "localhost:5000", "localhost:5000/tool:latest"),
            ("Internal/tool", "Internal", "Internal/tool:latest"),
            ("docker.io.example/a:1@sha256:00", "docker.io.example", "docker.io.example/a@sha256:00"),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!((reference.registry.as_str(), reference.full().as_str()), (registry, full));
        }
        assert!(Reference::parse("a b").is_err() && Reference::parse("../a").is_err());
    }
}
