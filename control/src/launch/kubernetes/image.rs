//! How a pod names its image, and the digest of the one that it got.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex},
};

use openchia_protocol::Digest;
use serde_json::Value;

use super::{
    pod::text,
    spec::{SANDBOX, named},
};
use crate::{Error, Fault, Result, config::Config, launch::reference::Reference, lock};

/// What this process has seen run, by reference and pin. So all of a batch's nodes run one image, whatever its tag
/// comes to mean meanwhile.
static SEEN: LazyLock<Mutex<HashMap<Asked, Image>>> = LazyLock::new(Mutex::default);
type Asked = (String, Option<Digest>);

#[derive(Clone, Debug)]
pub struct Image {
    /// As the user wrote it.
    pub reference: String,
    /// As the pod says it.
    pub name: String,
    pub may_pull: bool,
    /// What it must turn out to be.
    pub digest: Option<Digest>,
    pinned: Option<Digest>,
    parsed: Reference,
}

impl Image {
    pub fn new(config: &Config, reference: &str, pinned: Option<Digest>) -> Result<Self> {
        let parsed = Reference::parse(reference)?;
        let may_pull = config.host.allows_registry(&parsed.registry);
        let fresh = || {
            let digest = pinned.or(parsed.digest());
            let name = digest.map_or_else(|| parsed.full(), |digest| parsed.at(digest).full());
            Self { reference: reference.into(), name, may_pull, digest, pinned, parsed }
        };
        Ok(Self { may_pull, ..lock(&SEEN).get(&(reference.into(), pinned)).cloned().unwrap_or_else(fresh) })
    }

    /// An image that was loaded into the nodes has no digest in a registry, and is found only by its tag.
    pub fn by_tag(&self) -> Option<Self> {
        Some(Self { name: self.parsed.full(), may_pull: false, ..self.clone() }).filter(|other| other.name != self.name)
    }

    pub fn missing(&self, cause: &str) -> Error {
        let Reference { registry, .. } = &self.parsed;
        Error::input(format_args!("the node cannot get {}: {cause}", self.reference)).next(match self.may_pull {
            true => "check the name, and for a private image set openchia.kubernetes.image_pull_secrets".into(),
            false => format!("to let it be pulled, add \"{registry}\" to openchia.registries.images in config.yaml"),
        })
    }

    /// The digest of what the pod runs. A runtime checks a name with a digest, and may show another name for it.
    pub fn confirm(&self, shown: &Value) -> Result<Digest> {
        let id = text(&named(&shown["status"]["containerStatuses"], SANDBOX)["imageID"]);
        let found = id.rsplit_once("sha256:").and_then(|(_, hex)| hex.parse::<Digest>().ok());
        let asked = text(&named(&shown["spec"]["containers"], SANDBOX)["image"]);
        let digest = Reference::parse(asked)?.digest().or(found);
        let Some(digest) = digest.filter(|digest| self.digest.is_none_or(|wanted| wanted == *digest)) else {
            let wanted = self.digest.map_or("one with a digest".into(), |digest| digest.to_string());
            return Err(Error::input(format_args!("the node's {} is {id}, and not {wanted}", self.reference))
                .next("push the image to a registry, or delete openchia.lock and build with `--executor kubernetes`"));
        };
        let name = if id.contains('@') { self.parsed.at(digest).full() } else { self.name.clone() };
        let mut seen = lock(&SEEN);
        let first = seen.entry((self.reference.clone(), self.pinned));
        if first.or_insert(Self { name, digest: Some(digest), ..self.clone() }).digest != Some(digest) {
            return Err(Error::new(
                Fault::Lost,
                format_args!("its node has another {} than the others", self.reference),
            ));
        }
        Ok(digest)
    }
}
