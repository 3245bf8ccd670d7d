//! What a sandbox's container is asked to be, and the check that it is.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, HealthConfig, HostConfig, HostConfigLogConfig, Mount,
};
use openchia_protocol::{
    evidence::Source::{Inspected, Reported},
    layout,
    limits::{Ceiling, Limits},
    wire::Confinement,
};

use super::{engine::Engine, image::Image};
use crate::{Result, launch::Inspection};

const USER: &str = "65534:65534";
/// The runtime that starts the container has threads of its own. Below this the worker's sampler holds the ceiling.
const LEAST_TASKS: u32 = 16;

fn strings(words: &[&str]) -> Option<Vec<String>> {
    Some(words.iter().map(ToString::to_string).collect())
}

fn tasks(limits: &Limits) -> u32 {
    (limits.processes.get() + 1).max(LEAST_TASKS)
}

pub fn create(engine: &Engine, image: &Image, limits: &Limits, mounts: Vec<Mount>) -> ContainerCreateBody {
    // Podman would copy the image's files into each tmpfs, and with them its trusted roots.
    let fresh = if engine.is_podman { ",notmpcopyup" } else { "" };
    // runc gives a tmpfs the mode of the image's folder beneath it, so only ownership makes it writable.
    let owned = if engine.is_podman { "U" } else { "uid=65534,gid=65534" };
    let scratch = layout::scratch_options(limits.scratch.0);
    let mut tmpfs = HashMap::new();
    // An image's volumes would be writable and uncapped.
    let masked = image.volumes.iter().map(|path| format!("/{}", path.trim_matches('/')));
    tmpfs.extend(
        masked
            .filter(|path| mounts.iter().all(|mount| mount.target.as_ref() != Some(path)))
            .map(|path| (path, format!("ro,size=4k{fresh}"))),
    );
    tmpfs.extend(
        layout::FURNISHED
            .into_iter()
            .chain([layout::INPUTS])
            .map(|path| (path.into(), format!("rw,nosuid,nodev,mode=1777,size=1m,{owned}{fresh}"))),
    );
    tmpfs.extend(layout::SCRATCH.map(|path| (path.into(), format!("rw,exec,nosuid,nodev,{scratch},{owned}{fresh}"))));

    let host_config = HostConfig {
        network_mode: Some("none".into()),
        // With no capabilities the worker could not otherwise listen on 53, 80 and 443.
        sysctls: Some([("net.ipv4.ip_unprivileged_port_start".into(), "0".into())].into()),
        // Podman gets `resolver_files` instead.
        dns: strings(&["127.0.0.1"]).filter(|_| !engine.is_podman),
        ipc_mode: Some("private".into()),
        readonly_rootfs: Some(true),
        privileged: Some(false),
        init: Some(false),
        cap_drop: strings(&["ALL"]),
        security_opt: strings(&["no-new-privileges"]),
        // A log driver would keep stdout, which is the whole protocol, on disk.
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        memory: Some(limits.memory.0 as i64),
        memory_swap: Some(limits.memory.0 as i64),
        cpu_period: Some(100_000),
        cpu_quota: Some(i64::from(limits.cpus.get()) * 100_000),
        pids_limit: Some(tasks(limits).into()),
        tmpfs: Some(tmpfs),
        mounts: Some(mounts),
        ..HostConfig::default()
    };
    ContainerCreateBody {
        image: Some(image.id.clone()),
        // The image's own entrypoint and health check would run unconfined.
        entrypoint: strings(&[layout::WORKER]),
        cmd: strings(&["container"]),
        healthcheck: Some(HealthConfig { test: strings(&["NONE"]), ..HealthConfig::default() }),
        user: Some(USER.into()),
        hostname: Some("sandbox".into()),
        working_dir: Some("/".into()),
        tty: Some(false),
        open_stdin: Some(true),
        // The engine closes the worker's stdin when we go away, and that ends the sandbox.
        stdin_once: Some(true),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        host_config: Some(host_config),
        ..ContainerCreateBody::default()
    }
}

/// Without a network Podman leaves the image's resolv.conf as it is, and it copies the host's /etc/hosts.
pub fn resolver_files() -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in [("etc/resolv.conf", "nameserver 127.0.0.1\n"), ("etc/nsswitch.conf", "hosts: dns files\n")]
    {
        crate::store::archive::append(&mut archive, name, content.len() as u64, content.as_bytes())?;
    }
    archive.into_inner()
}

pub fn check(
    shown: ContainerInspectResponse,
    image: &Image,
    limits: &Limits,
    reported: &Confinement,
) -> Result<Inspection> {
    let (host, settings) = (shown.host_config.unwrap_or_default(), shown.config.unwrap_or_default());
    let mut found = Inspection::default();
    let bare = |id: &str| id.trim_start_matches("sha256:").to_owned();
    found.require(Inspected, "image", image.digest, shown.image.as_deref().map(bare) == Some(bare(&image.id)))?;
    found.require(Inspected, "network", "loopback only", host.network_mode.as_deref() == Some("none"))?;
    let is_safe =
        |mount: &bollard::models::MountPoint| mount.rw == Some(false) || mount.typ.as_deref() == Some("tmpfs");
    let is_read_only = host.readonly_rootfs == Some(true) && shown.mounts.iter().flatten().all(is_safe);
    found.require(Inspected, "filesystem", "the image, read-only but for scratch", is_read_only)?;
    found.require(
        Inspected,
        "log_driver",
        "none",
        host.log_config.and_then(|log| log.typ).as_deref() == Some("none"),
    )?;
    let shares_host = [host.pid_mode, host.ipc_mode, host.uts_mode].iter().any(|mode| mode.as_deref() == Some("host"));
    found.require(Inspected, "namespaces", "mnt pid net ipc uts", !shares_host)?;
    let is_unprivileged = host.privileged != Some(true)
        && host.cap_add.is_none_or(|added| added.is_empty())
        && host.security_opt.iter().flatten().any(|option| option.starts_with("no-new-privileges"))
        && settings.user.as_deref() == Some(USER);
    found.require(Inspected, "container_privileges", "none", is_unprivileged)?;
    found.check_status(Reported, &reported.status, limits.cpus.get())?;

    // An engine without a controller still shows the limit that it was given, so the worker looks too.
    let memory =
        reported.cgroup_memory.filter(|most| *most <= limits.memory.0 && host.memory == Some(limits.memory.0 as i64));
    let processes = reported
        .cgroup_processes
        .filter(|most| *most <= tasks(limits).into() && host.pids_limit == Some(tasks(limits).into()));
    found.cgroup(Ceiling::Memory, memory);
    found.cgroup(Ceiling::Processes, processes);
    Ok(found)
}
