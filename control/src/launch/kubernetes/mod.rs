//! The worker as PID 1 of a container in a Kubernetes pod.

mod access;
mod cluster;
mod image;
mod login;
mod pending;
mod pipe;
mod pod;
mod sandbox;
mod seat;
mod spec;
mod status;
mod trust;

use std::sync::Arc;

pub use access::{missing_permissions, role};
use cluster::Cluster;
use futures_util::FutureExt;
use image::Image;
use openchia_protocol::{Digest, layout, limits::SomeLimits};
pub use pod::Place;
use spec::{ARCHITECTURE_LABEL, Shape};

use super::{Demand, Order, Owner, Started, pool::Recipe, worker};
use crate::{
    Error, Result,
    config::Config,
    home::{Home, random_id},
    store::live::Marker,
};

pub const SECCOMP_PROFILE: &str = include_str!("../../../../policies/pod-seccomp.json");

/// All that is known of a pod before it is asked for.
struct Kind {
    cluster: Arc<Cluster>,
    namespace: String,
    image: Image,
    shape: Shape,
    is_parent: bool,
    worker: Digest,
    program: &'static [u8],
    stub: &'static [u8],
}

async fn locate(config: &Config) -> Result<(Arc<Cluster>, String)> {
    let settings = &config.host.kubernetes;
    let cluster = Cluster::reach(settings.context.as_deref()).await?;
    let namespace = settings.namespace.as_ref().unwrap_or(&cluster.default_namespace).clone();
    Ok((cluster, namespace))
}

impl Kind {
    /// Without an order, it has the usual limits and no files.
    async fn new(config: &Config, image: Image, order: Option<&Order<'_>>) -> Result<Self> {
        let ((cluster, namespace), settings) = (locate(config).await?, config.host.kubernetes.clone());
        // Nodes cannot be listed with a Role, and most are like their API server.
        let selected = settings.node_selector.get(ARCHITECTURE_LABEL).map(|name| worker::rust_name(name));
        let architecture = selected.unwrap_or(&cluster.architecture);
        let (worker, program) = worker::carried_bytes(architecture).ok_or_else(|| {
            Error::machine(format_args!("this openchia has no worker for {architecture} nodes")).next(format_args!(
                "install a release, which has both; or set {ARCHITECTURE_LABEL} in openchia.kubernetes.node_selector"
            ))
        })?;
        let usual = SomeLimits::default().settle(&config.host.limits);
        let (limits, demand) = order.map_or((usual, Demand::default()), |order| (order.limits, order.demand));
        let stay = order.map(|order| order.time + super::TRANSFER_ALLOWANCE).unwrap_or_default();
        let filled = order.into_iter().flat_map(|order| order.snapshots).map(sandbox::place_of);
        let shape = Shape {
            usual_memory: if demand.is_elastic { usual.memory } else { limits.memory },
            architecture: worker::engine_name(architecture).into(),
            limits,
            deadline: settings.start_timeout().0 + sandbox::MAX_WAIT_IN_POOL + stay,
            places: filled.chain([layout::INPUTS]).map(Into::into).collect(),
            settings,
        };
        let (is_parent, stub) = (demand.is_parent, worker::stub_of(program)?);
        Ok(Self { cluster, namespace, image, shape, is_parent, worker, stub, program })
    }
}

pub async fn start(order: &Order<'_>) -> Result<Started> {
    let image = Image::new(order.config, order.image_reference(), order.image.map(|lock| lock.digest))?;
    let kind = Kind::new(order.config, image, Some(order)).await?;

    // The files come later, so a waiting pod serves any package.
    let image = (order.image_reference(), order.image.map(|lock| lock.digest), kind.image.may_pull);
    let key = Digest::of(format!(
        "{} {} {image:?} {:?} {}",
        kind.cluster.address, kind.namespace, kind.shape, kind.is_parent
    ));
    let kind = Arc::new(kind);
    let recipe: Recipe = Arc::new(move |owner| {
        let kind = kind.clone();
        async move { sandbox::load(&kind, pending::start(&kind, owner).await?).await }.boxed()
    });
    order.supply.start(order, key, true, recipe).await
}

/// The digest to pin a reference to. Only a node can say, so a pod is started, and is sent nothing.
pub async fn image_digest(home: &Home, config: &Config, reference: &str) -> Result<Digest> {
    let image = Image::new(config, reference, None)?;
    if let Some(digest) = image.digest {
        return Ok(digest);
    }
    let (kind, name) = (Kind::new(config, image, None).await?, random_id());
    let marker = Marker::create(home, &name)?;
    let owner = Owner { home, marker: &marker, name: &name, supply: Some(&Default::default()) };
    let running = pending::start(&kind, owner).await?;
    running.pod.remove().await.and_then(|()| marker.remove()).map(|()| running.digest)
}
