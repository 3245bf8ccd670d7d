//! Puts the worker and the snapshots in volumes named by digest, each filled once.
//!
//! A bind mount would fail under SELinux, Docker Desktop or a remote engine.

use std::{
    io,
    path::{Path, PathBuf},
};

use bollard::{
    models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions, VolumeCreateRequest},
    query_parameters::UploadToContainerOptionsBuilder,
};
use futures_util::{TryStreamExt, future::try_join_all};
use openchia_protocol::{Digest, layout};
use tokio_util::io::ReaderStream;

use super::{
    engine::{Engine, has_status},
    image::Image,
};
use crate::{
    OnFile, Result,
    home::{Home, names_in, open_log, random_id},
    launch::{
        Order, packing,
        worker::{self, Worker},
    },
    package::snapshot,
};

/// Tells a volume from an earlier one of the same name, which may have been removed and made again empty.
const INCARNATION: &str = "openchia.incarnation";

struct Volume {
    name: String,
    source: PathBuf,
    target: String,
}

impl Volume {
    fn mount(&self, target: String, read_only: bool) -> Mount {
        Mount {
            typ: Some(MountType::VOLUME),
            source: Some(self.name.clone()),
            target: Some(target),
            read_only: Some(read_only),
            // The engine would fill an empty volume with the image's files at that path.
            volume_options: Some(MountVolumeOptions { no_copy: Some(true), ..MountVolumeOptions::default() }),
            ..Mount::default()
        }
    }
}

pub async fn provide(engine: &Engine, order: &Order<'_>, image: &Image, worker: &Worker) -> Result<Vec<Mount>> {
    let home = order.home.id()?;
    let volume = |digest: Digest, source: &Path, target| Volume {
        name: format!("openchia-{home}-{}", digest.hex()),
        source: source.into(),
        target,
    };
    let mut volumes = vec![volume(worker.digest, &worker.file, layout::WORKER_FOLDER.into())];
    volumes.extend(order.snapshots.iter().map(|snapshot| {
        let target = if snapshot.single_file {
            snapshot.at.replacen(layout::INPUTS, layout::FILE_INPUTS, 1)
        } else {
            snapshot.at.clone()
        };
        volume(snapshot.digest, snapshot.source.as_ref(), target)
    }));

    let states = try_join_all(volumes.iter().map(|volume| is_filled(engine, order, volume))).await?;
    let missing: Vec<_> = volumes.iter().zip(states).filter(|(_, filled)| !filled).map(|(volume, _)| volume).collect();
    if !missing.is_empty() {
        fill(engine, order, image, missing).await?;
    }
    Ok(volumes.iter().map(|volume| volume.mount(volume.target.clone(), true)).collect())
}

fn receipt(order: &Order<'_>, incarnation: &str) -> PathBuf {
    order.home.cache("volumes").join("filled").join(Digest::of(incarnation).short())
}

async fn is_filled(engine: &Engine, order: &Order<'_>, volume: &Volume) -> Result<bool> {
    match engine.api.inspect_volume(&volume.name).await {
        Err(error) if has_status(&error, 404) => Ok(false),
        found => Ok(found
            .map_err(engine.failed("look for a volume"))?
            .labels
            .get(INCARNATION)
            .is_some_and(|it| receipt(order, it).exists())),
    }
}

/// Goes through a container that never starts: only a container can be uploaded to.
async fn fill(engine: &Engine, order: &Order<'_>, image: &Image, mut volumes: Vec<&Volume>) -> Result<()> {
    // In one order, so that two runs cannot each wait for the other's lock.
    volumes.sort_by_key(|volume| &volume.name);
    volumes.dedup_by_key(|volume| &volume.name);
    let mut claimed = Vec::new();
    for volume in volumes {
        let path = order.home.cache("volumes").join(format!("{}.lock", volume.name));
        let file = open_log(&path).on("write", &path)?;
        let lock = tokio::task::spawn_blocking(move || file.lock().map(|()| file))
            .await
            .map_err(io::Error::from)?
            .on("lock", &path)?;
        if !is_filled(engine, order, volume).await? {
            // A half-filled one from a crash goes first.
            let _ =
                engine.api.remove_volume(&volume.name, None::<bollard::query_parameters::RemoveVolumeOptions>).await;
            let labels = [(INCARNATION.into(), random_id()), ("openchia.home".into(), order.home.id()?)];
            let request = VolumeCreateRequest {
                name: Some(volume.name.clone()),
                labels: Some(labels.into()),
                ..VolumeCreateRequest::default()
            };
            let made = engine.api.create_volume(request).await.map_err(engine.failed("create a volume"))?;
            claimed.push((volume, made.labels.get(INCARNATION).cloned().unwrap_or_default(), lock));
        }
    }
    if claimed.is_empty() {
        return Ok(());
    }

    let (helper, place) =
        (format!("openchia-{}-fill", order.name), |volume: &Volume| format!("/.openchia/{}", volume.name));
    let mounts = claimed.iter().map(|(volume, ..)| volume.mount(place(volume), false)).collect();
    let host_config = HostConfig { mounts: Some(mounts), network_mode: Some("none".into()), ..HostConfig::default() };
    let body = ContainerCreateBody {
        image: Some(image.id.clone()),
        entrypoint: Some(vec!["/.openchia/never-started".into()]),
        host_config: Some(host_config),
        ..ContainerCreateBody::default()
    };
    engine.create(order.owner(), &helper, body).await?;
    let uploads = async {
        for (volume, incarnation, _) in &claimed {
            upload(engine, &helper, &place(volume), volume.source.clone()).await?;
            open_log(&receipt(order, incarnation))?;
        }
        Ok(())
    };
    let uploaded: Result<()> = uploads.await;
    uploaded.and(engine.remove(&helper).await)
}

async fn upload(engine: &Engine, container: &str, place: &str, path: PathBuf) -> Result<()> {
    let source = path.clone();
    let (reader, packing) = packing::stream(move |to| packing::write_tar(to, &source, worker::FILE_NAME));
    let body = bollard::body_try_stream(ReaderStream::with_capacity(reader, packing::BUFFER_BYTES).into_stream());
    let options = UploadToContainerOptionsBuilder::new().path(place).build();
    engine.api.upload_to_container(container, Some(options), body).await.map_err(engine.failed("fill a volume"))?;
    packing.await.on("read", path)
}

/// Removes this home's volumes whose snapshot or worker is no longer in the store.
pub async fn remove_unused(home: &Home) -> Result<()> {
    let folder = home.cache("volumes");
    let is_unused = |name: &String| {
        let digest = name.strip_suffix(".lock").and_then(|name| name.rsplit('-').next()?.parse::<Digest>().ok());
        digest.is_some_and(|digest| !snapshot::folder(home, digest).exists() && !Worker::is_carried(digest))
    };
    let unused: Vec<_> = names_in(&folder)?.into_iter().filter(is_unused).collect();
    if unused.is_empty() {
        return Ok(());
    }
    let engine = Engine::discover().await?;
    for name in unused {
        match engine
            .api
            .remove_volume(name.trim_end_matches(".lock"), None::<bollard::query_parameters::RemoveVolumeOptions>)
            .await
        {
            // A live run has it.
            Err(error) if has_status(&error, 409) => {}
            Err(error) if !has_status(&error, 404) => return Err(engine.failed("remove a volume")(error)),
            _ => std::fs::remove_file(folder.join(name))?,
        }
    }
    Ok(())
}
