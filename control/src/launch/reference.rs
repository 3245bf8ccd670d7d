//! The names of images.

use openchia_protocol::Digest;

use crate::{Error, Result};

pub const DOCKER_HUB: &str = "docker.io";

/// A reference spelled out, so that no engine's own search list decides where it comes from.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub registry: String,
    /// With the registry.
    pub repository: String,
    /// A tag or a digest.
    pub version: String,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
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

    pub fn digest(&self) -> Option<Digest> {
        self.version.strip_prefix("sha256:")?.parse().ok()
    }

    pub fn at(&self, digest: Digest) -> Self {
        Self { version: digest.to_string(), ..self.clone() }
    }

    pub fn full(&self) -> String {
        format!("{}{}{}", self.repository, if self.version.contains(':') { '@' } else { ':' }, self.version)
    }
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
