//! What a sandbox's pod is asked to be, and the check that it is.

use std::{collections::BTreeSet, time::Duration};

use openchia_protocol::{
    evidence::Source::{Inspected, Reported},
    layout,
    limits::{Ceiling, Limits},
    units::Size,
    wire::Confinement,
};
use serde_json::{Value, json};

use super::{
    image::Image,
    pod::{items, text},
};
use crate::{Error, Result, config::Kubernetes, launch::Inspection};

pub const SANDBOX: &str = "sandbox";
pub const COURIER: &str = "courier";
pub const STUB_NAME: &str = "stub";
pub const STUB: &str = "/.openchia/stub/stub";
pub const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";
const USER: u32 = 65534;

/// All that is fixed when a pod is made.
#[derive(Clone, Debug)]
pub struct Shape {
    pub settings: Kubernetes,
    /// As Kubernetes names it.
    pub architecture: String,
    pub limits: Limits,
    /// What the scheduler sets aside.
    pub usual_memory: Size,
    pub deadline: Duration,
    /// Folders that the courier fills.
    pub places: BTreeSet<String>,
}

impl Shape {
    pub fn pod(&self, name: &str, home: &str, sandbox: &str, image: &Image) -> Value {
        let Self { settings, limits, .. } = self;
        let mut volumes = vec![json!({"name": STUB_NAME, "configMap": {"name": name, "defaultMode": 0o555}})];
        let stub = json!({"name": STUB_NAME, "mountPath": STUB.rsplit_once('/').map(|it| it.0), "readOnly": true});
        let (mut for_sandbox, mut for_courier) = (vec![stub.clone()], vec![stub]);
        let mut add = |source: Value, at: &str, is_filled: bool| {
            let name = format!("folder-{}", volumes.len());
            volumes.push(json!({"name": name, "emptyDir": source}));
            for_sandbox.push(json!({"name": name, "mountPath": at, "readOnly": is_filled}));
            for_courier.extend(is_filled.then(|| json!({"name": name, "mountPath": at})));
        };
        let scratch = json!({"medium": "Memory", "sizeLimit": layout::scratch_size(limits.scratch.0).to_string()});
        layout::SCRATCH.into_iter().for_each(|at| add(scratch.clone(), at, false));
        layout::FURNISHED.into_iter().for_each(|at| add(json!({}), at, false));
        self.places.iter().map(String::as_str).chain([layout::WORKER_FOLDER]).for_each(|at| add(json!({}), at, true));

        let container = |name, mode, mounts, seccomp, resources| {
            json!({
                "name": name, "image": image.name, "imagePullPolicy": if image.may_pull { "IfNotPresent" } else { "Never" },
                // The image's own entrypoint would run unconfined.
                "command": [STUB, mode], "workingDir": "/", "volumeMounts": mounts, "resources": resources,
                "securityContext": {
                    "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "readOnlyRootFilesystem": true,
                    "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "seccompProfile": seccomp,
                },
            })
        };
        let (memory, cpus) = (limits.memory.0.to_string(), limits.cpus.get());
        let share = format!("{}m", u64::from(cpus) * u64::from(settings.cpu_request_percent()) * 10);
        let ceilings = json!({"requests": {"memory": self.usual_memory.min(limits.memory).0.to_string(), "cpu": share}, "limits": {"memory": memory, "cpu": cpus.to_string()}});
        let little = json!({"requests": {"memory": "16Mi", "cpu": "5m"}, "limits": {"memory": "256Mi", "cpu": "1"}});
        // A runtime's default profile forbids the namespaces with which the worker leaves the network.
        let profile =
            settings.seccomp_profile.as_ref().map(|path| json!({"type": "Localhost", "localhostProfile": path}));

        let mut selector = settings.node_selector.clone();
        selector.extend(
            [(ARCHITECTURE_LABEL, &*self.architecture), ("kubernetes.io/os", "linux")]
                .map(|(key, value)| (key.into(), value.into())),
        );
        // A mesh has no traffic to carry here, and a sandbox that waits for its model is not idle.
        let labels = json!({
            "app.kubernetes.io/name": "openchia", "openchia.home": home, "openchia.sandbox": sandbox,
            "sidecar.istio.io/inject": "false",
        });
        let annotations = json!({"linkerd.io/inject": "disabled", "karpenter.sh/do-not-disrupt": "true"});
        let secrets: Vec<_> = settings.image_pull_secrets.iter().map(|name| json!({"name": name})).collect();
        json!({
            "metadata": {"name": name, "labels": labels, "annotations": annotations},
            "spec": {
                "containers": [
                    container(SANDBOX, "pod", for_sandbox, json!(profile), ceilings),
                    container(COURIER, "companion", for_courier, json!({"type": "RuntimeDefault"}), little),
                ],
                "volumes": volumes, "restartPolicy": "Never", "activeDeadlineSeconds": self.deadline.as_secs(),
                "terminationGracePeriodSeconds": 0, "automountServiceAccountToken": false, "enableServiceLinks": false,
                // The worker answers every name.
                "dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]},
                "nodeSelector": selector, "tolerations": settings.tolerations, "imagePullSecrets": secrets,
                "runtimeClassName": settings.runtime_class,
            },
        })
    }
}

pub fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    items(list).find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

/// Admission may change a pod. This refuses any change that would show the program more, or let it do more.
pub fn check_admitted(found: &mut Inspection, asked: &Value, shown: &Value) -> Result<()> {
    let (asked, shown) = (&asked["spec"], &shown["spec"]);
    let (own, sandbox) = (named(&asked["containers"], SANDBOX), named(&shown["containers"], SANDBOX));
    let security = &sandbox["securityContext"];
    let mounts = |spec: &Value, container: &Value| {
        let describe = |mount: &Value| {
            let volume = named(&spec["volumes"], text(&mount["name"]));
            let source = [&volume["emptyDir"]["medium"], &volume["configMap"]["name"]];
            json!([mount["mountPath"], mount["readOnly"] == true, volume["emptyDir"].is_object(), source])
        };
        items(&container["volumeMounts"]).map(describe).collect::<Vec<_>>()
    };
    let mut require = |name, value, holds| {
        found.require(Inspected, name, value, holds).map_err(|error| {
            Error::machine(format_args!("the cluster changed the pod, and {}", error.cause)).next(
                "exempt pods with the label app.kubernetes.io/name=openchia from the cluster's mutating admission",
            )
        })
    };
    let is_own = |name| {
        let (own, shown) = (named(&asked["containers"], name), named(&shown["containers"], name));
        shown["command"] == own["command"] && ["args", "envFrom", "lifecycle"].iter().all(|key| shown[key].is_null())
    };
    require("command", "the worker alone", is_own(SANDBOX) && is_own(COURIER))?;
    let is_read_only = security["readOnlyRootFilesystem"] == true && mounts(shown, sandbox) == mounts(asked, own);
    require("filesystem", "the image, read-only but for scratch", is_read_only)?;
    require("service_account_token", "none", shown["automountServiceAccountToken"] == false)?;
    let is_shared = ["hostPID", "hostIPC", "hostNetwork", "shareProcessNamespace"].iter().any(|key| shown[key] == true);
    require("namespaces", "mnt pid net ipc uts", !is_shared)?;
    let is_unprivileged = ["runAsNonRoot", "allowPrivilegeEscalation", "capabilities", "privileged", "procMount"]
        .iter()
        .all(|key| security[key] == own["securityContext"][key]);
    require("container_privileges", "none", is_unprivileged)
}

pub fn check(asked: &Value, shown: &Value, limits: &Limits, reported: &Confinement) -> Result<Inspection> {
    let mut found = Inspection::default();
    check_admitted(&mut found, asked, shown)?;
    found.note(Inspected, "namespace", text(&shown["metadata"]["namespace"]));
    found.note(Inspected, "pod", text(&shown["metadata"]["name"]));
    found.note(Inspected, "node", text(&shown["spec"]["nodeName"]));
    if let Some(class) = shown["spec"]["runtimeClassName"].as_str() {
        found.note(Inspected, "runtime_class", class);
    }
    let profile = &named(&shown["spec"]["containers"], SANDBOX)["securityContext"]["seccompProfile"];
    if let Some(profile) = profile["localhostProfile"].as_str() {
        found.note(Inspected, "pod_seccomp_profile", profile);
    }

    let is_alone = reported.interfaces.as_ref().is_some_and(|up| up.iter().eq(["lo"]));
    found.require(Reported, "network", "loopback only", is_alone)?;
    found.check_status(Reported, &reported.status, limits.cpus.get())?;
    // A pod has no field for a limit of processes, though its node may set one.
    let processes = reported.cgroup_processes.filter(|most| *most <= u64::from(limits.processes.get()) + 1);
    found.cgroup(Ceiling::Memory, reported.cgroup_memory.filter(|most| *most <= limits.memory.0));
    found.held_by_kernel(Ceiling::Processes, processes.is_some());
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_worker_with_loopback_alone_passes() {
        let limits = openchia_protocol::limits::SomeLimits::default().settle(&Default::default());
        let shape = Shape {
            settings: Kubernetes::default(),
            architecture: "amd64".into(),
            limits,
            usual_memory: limits.memory,
            deadline: Duration::ZERO,
            places: BTreeSet::new(),
        };
        let pod = shape.pod("name", "home", "sandbox", &Image::new(&Default::default(), "python", None).unwrap());
        let status =
            "CapInh: 0\nCapPrm: 0\nCapEff: 0\nCapBnd: 0\nCapAmb: 0\nNoNewPrivs: 1\nSeccomp: 2\nUid: 9\nCpus_allowed: 1";
        let verdict = |up: Option<&[&str]>| {
            let reported = Confinement {
                landlock_abi: 6,
                kernel: String::new(),
                architecture: String::new(),
                status: status.into(),
                cgroup_memory: None,
                cgroup_processes: None,
                interfaces: up.map(|up| up.iter().map(ToString::to_string).collect()),
            };
            check(&pod, &pod, &limits, &reported)
        };
        verdict(Some(&["lo"])).unwrap();
        for up in [None, Some(&["eth0", "lo"][..])] {
            assert!(verdict(up).unwrap_err().cause.contains("`network`"));
        }
    }
}
