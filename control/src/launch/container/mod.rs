//! The worker as PID 1 of a Docker or Podman container, on this machine or another.

mod builder;
mod engine;
mod image;
mod spec;
mod volumes;

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use bollard::{
    container::LogOutput,
    models::Mount,
    query_parameters::{AttachContainerOptionsBuilder, UploadToContainerOptionsBuilder},
};
use engine::Engine;
use futures_util::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture};
use image::Image;
use openchia_protocol::{
    Digest,
    evidence::{Runtime, Source},
    limits::Limits,
    wire::{Confinement, Exceeded, Link, Side},
};
use tokio_util::io::StreamReader;

pub use volumes::remove_unused as remove_unused_volumes;

use super::{Death, Inspection, LastWords, Order, Owner, Sandbox, Started, pool::Recipe};
use crate::{Result, config::Config, lock};

const DEFAULT_IMAGE: &str = "python:3.14-slim";

struct Container {
    engine: Engine,
    name: String,
    image: Image,
    limits: Limits,
    last_words: Arc<Mutex<LastWords>>,
}

pub fn default_image() -> String {
    engine::variable("OPENCHIA_CONTAINER_IMAGE").unwrap_or_else(|| DEFAULT_IMAGE.into())
}

/// The digest to pin a reference to, pulling the image if need be.
pub async fn image_digest(config: &Config, reference: &str) -> Result<Digest> {
    Ok(Image::find(&Engine::discover().await?, config, reference, None).await?.digest)
}

pub async fn remove_leftover(engine: &str, name: &str) -> Result<()> {
    Engine::connect(engine).await?.remove(name).await
}

pub async fn start(order: &Order<'_>) -> Result<Started> {
    let engine = Engine::discover().await?;
    let reference = order.image_reference();
    let image = Image::find(&engine, order.config, reference, order.image.map(|lock| lock.digest)).await?;
    let worker = builder::worker_for(&engine, order).await?;
    let mounts = volumes::provide(&engine, order, &image, &worker).await?;

    let key = Digest::of(format!("{engine} {reference} {} {:?} {mounts:?}", image.id, order.limits));
    let (is_common, own) = (order.snapshots.is_empty(), std::thread::current().id());
    let kind = Arc::new(Kind {
        engine,
        reference: reference.into(),
        image,
        limits: order.limits,
        mounts,
        worker: worker.digest,
    });
    let recipe: Recipe = Arc::new(move |owner| {
        let kind = kind.clone();
        async move {
            // A connection ends with the thread that made it, and the pool's must outlive this run's.
            let engine = if std::thread::current().id() == own {
                kind.engine.clone()
            } else {
                Engine::connect(&kind.engine.address).await?
            };
            kind.start(engine, owner).await
        }
        .boxed()
    });
    order.supply.start(order, key, is_common, recipe).await
}

/// All that is fixed when a container is made.
struct Kind {
    engine: Engine,
    reference: String,
    image: Image,
    limits: Limits,
    mounts: Vec<Mount>,
    worker: Digest,
}

impl Kind {
    async fn start(&self, engine: Engine, owner: Owner<'_>) -> Result<Started> {
        let name = super::leftover_name(owner.name);
        engine.create(owner, &name, spec::create(&engine, &self.image, &self.limits, self.mounts.clone())).await?;
        let container =
            Container { engine, name, image: self.image.clone(), limits: self.limits, last_words: Arc::default() };
        let link = match container.attach_and_start().await {
            Ok(link) => link,
            Err(error) => return Box::new(container).remove().await.and(Err(error)),
        };
        Ok(Started {
            link,
            worker: self.worker,
            runtime: Runtime::Image { reference: self.reference.clone(), digest: self.image.digest },
            env: self.image.env.clone(),
            host_paths: Vec::new(),
            is_remote: true,
            sandbox: Box::new(container),
        })
    }
}

impl Container {
    /// In this order, so that not a byte is missed.
    async fn attach_and_start(&self) -> Result<Link> {
        let Self { engine, name, .. } = self;
        if engine.is_podman {
            let options = UploadToContainerOptionsBuilder::new().path("/").build();
            let upload =
                engine.api.upload_to_container(name, Some(options), bollard::body_full(spec::resolver_files()?.into()));
            upload.await.map_err(engine.failed("set the container's resolver"))?;
        }
        let options = AttachContainerOptionsBuilder::new().stream(true).stdin(true).stdout(true).stderr(true).build();
        let attached =
            engine.api.attach_container(name, Some(options)).await.map_err(engine.failed("attach to the container"))?;
        engine.api.start_container(name, None).await.map_err(engine.failed("start the container"))?;
        let last_words = self.last_words.clone();
        let frames = attached.output.map_err(io::Error::other).map_ok(move |piece| match piece {
            LogOutput::StdOut { message } => message,
            other => {
                lock(&last_words).add(&other.into_bytes());
                bytes::Bytes::new()
            }
        });
        Ok(Link::new(Side::Host, StreamReader::new(frames), attached.input))
    }
}

impl Sandbox for Container {
    fn inspect<'a>(&'a mut self, reported: &'a Confinement) -> BoxFuture<'a, Result<Inspection>> {
        async {
            let shown = self
                .engine
                .api
                .inspect_container(&self.name, None)
                .await
                .map_err(self.engine.failed("inspect the container"))?;
            let mut found = spec::check(shown, &self.image, &self.limits, reported)?;
            found.note(Source::Inspected, "engine", &self.engine);
            Ok(found)
        }
        .boxed()
    }

    fn is_waiting(&mut self) -> BoxFuture<'_, bool> {
        async {
            let shown =
                tokio::time::timeout(engine::PATIENCE, self.engine.api.inspect_container(&self.name, None)).await;
            shown.ok().and_then(|shown| shown.ok()?.state?.running) == Some(true)
        }
        .boxed()
    }

    fn cause_of_death(&mut self) -> BoxFuture<'_, Death> {
        async {
            // The stream ends a moment before the engine knows why.
            let _ =
                tokio::time::timeout(Duration::from_secs(3), self.engine.api.wait_container(&self.name, None).next())
                    .await;
            let state =
                tokio::time::timeout(engine::PATIENCE, self.engine.api.inspect_container(&self.name, None)).await;
            let words = lock(&self.last_words).to_string();
            match state.ok().and_then(|shown| shown.ok()?.state) {
                Some(state) if state.oom_killed == Some(true) => Death::Ceiling(Exceeded::Memory),
                Some(state) => Death::Other(
                    format!("its container exited with {}. {words}", state.exit_code.unwrap_or(-1)).trim().into(),
                ),
                None => Death::Other(format!("the engine, {}, stopped answering or lost the container", self.engine)),
            }
        }
        .boxed()
    }

    fn remove(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        async move { self.engine.remove(&self.name).await }.boxed()
    }
}
