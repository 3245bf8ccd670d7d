//! Where the operator wants pods, and how they are placed.

use std::collections::BTreeMap;

use openchia_protocol::{
    limits::Count,
    text::{one_or_many, or_default},
    units::Span,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Long enough for an autoscaler to add a node.
const DEFAULT_START_TIMEOUT: Span = Span::seconds(300);
/// An agent mostly waits for its model.
const DEFAULT_CPU_REQUEST_PERCENT: u32 = 5;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Kubernetes {
    /// A context of the kubeconfig, in place of its current one.
    pub context: Option<String>,
    /// In place of the context's.
    pub namespace: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub node_selector: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub tolerations: Vec<Toleration>,
    #[serde(deserialize_with = "one_or_many")]
    pub image_pull_secrets: Vec<String>,
    pub runtime_class: Option<String>,
    /// The path of openchia's seccomp profile, within the kubelet's seccomp folder.
    pub seccomp_profile: Option<String>,
    /// How much of a sandbox's `cpus` the scheduler sets aside for it.
    pub cpu_request_percent: Option<Count>,
    /// How long a pod may take to start.
    pub start_timeout: Option<Span>,
}

/// As in a pod's own spec.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Toleration {
    pub key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
    toleration_seconds: Option<i64>,
}

impl Kubernetes {
    pub fn start_timeout(&self) -> Span {
        self.start_timeout.unwrap_or(DEFAULT_START_TIMEOUT)
    }

    pub fn cpu_request_percent(&self) -> u32 {
        self.cpu_request_percent.map_or(DEFAULT_CPU_REQUEST_PERCENT, Count::get).min(100)
    }
}
