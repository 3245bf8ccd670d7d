//! What a pod's status means: whether to wait for it, or why it ended.

use openchia_protocol::wire::Exceeded;
use serde_json::Value;

use super::{
    pod::{items, text},
    spec::{COURIER, SANDBOX, named},
};
use crate::launch::Death;

const PASSING_TROUBLES: [&str; 8] = [
    "QPS exceeded",
    "Too Many Requests",
    "toomanyrequests",
    "Service Unavailable",
    "Bad Gateway",
    "TLS handshake timeout",
    "connection reset",
    "unexpected EOF",
];

pub enum Phase {
    Running,
    /// It is on its way, with nothing to report.
    Coming,
    Unscheduled(String),
    /// The node is held back by the registry, and tries again.
    Pulling(String),
    NoImage(String),
    Broken(String),
    Lost(String),
}

fn state<'a>(pod: &'a Value, container: &str) -> &'a Value {
    &named(&pod["status"]["containerStatuses"], container)["state"]
}

fn condition<'a>(pod: &'a Value, kind: &str) -> &'a Value {
    items(&pod["status"]["conditions"]).find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

fn explained(state: &Value) -> String {
    format!("{}: {}", text(&state["reason"]), text(&state["message"])).trim_end_matches([':', ' ']).into()
}

/// The cluster's own doing, which has nothing to do with what the pod ran.
pub fn taken_away(pod: Option<&Value>) -> Option<String> {
    let Some(pod) = pod else { return Some("its pod was deleted".into()) };
    let disruption = Some(condition(pod, "DisruptionTarget")).filter(|it| it["status"] == "True");
    let reason = Some(&pod["status"]).filter(|status| status["reason"].is_string()).or(disruption);
    let deleted = || pod["metadata"]["deletionTimestamp"].is_string().then(|| "its pod was deleted".into());
    reason.map(|reason| format!("the cluster ended its pod: {}", explained(reason))).or_else(deleted)
}

pub fn phase(pod: Option<&Value>) -> Phase {
    if let Some(cause) = taken_away(pod) {
        return Phase::Lost(cause);
    }
    let pod = pod.expect("a missing pod was taken away");
    let states = [SANDBOX, COURIER].map(|container| state(pod, container));
    if let Some(ended) = states.iter().map(|state| &state["terminated"]).find(|ended| ended.is_object()) {
        return Phase::Broken(format!("{} (exit code {})", explained(ended), ended["exitCode"]));
    }
    for waiting in states.map(|state| &state["waiting"]) {
        let may_pass = PASSING_TROUBLES.iter().any(|it| text(&waiting["message"]).contains(it));
        match text(&waiting["reason"]) {
            "" | "ContainerCreating" | "PodInitializing" => {}
            // The failure behind a back-off was seen first, and was not final.
            "ImagePullBackOff" if may_pass || !text(&waiting["message"]).contains("ErrImagePull") => {
                return Phase::Pulling(explained(waiting));
            }
            "ErrImagePull" if may_pass => return Phase::Pulling(explained(waiting)),
            reason if reason.contains("Image") => return Phase::NoImage(explained(waiting)),
            _ => return Phase::Broken(explained(waiting)),
        }
    }
    match condition(pod, "PodScheduled") {
        _ if states.iter().all(|state| state["running"].is_object()) => Phase::Running,
        scheduled if scheduled["status"] == "False" => Phase::Unscheduled(explained(scheduled)),
        _ => Phase::Coming,
    }
}

/// `None` while the status does not say. The pod's phase would not do: it can be `Succeeded` after a kill for memory.
pub fn death(pod: Option<&Value>, last_words: &str) -> Option<Death> {
    if let Some(cause) = taken_away(pod) {
        return Some(Death::Lost(cause));
    }
    let ended = Some(&state(pod?, SANDBOX)["terminated"]).filter(|ended| ended.is_object())?;
    Some(match text(&ended["reason"]) {
        "OOMKilled" => Death::Ceiling(Exceeded::Memory),
        _ => Death::Other(format!("its container exited with {}. {last_words}", ended["exitCode"]).trim().into()),
    })
}
