//! What openchia must be allowed in a namespace.

use http::Method;
use serde_json::json;

use super::cluster::Cluster;
use crate::{Result, config::Config};

/// Each resource, its verbs, and what they are for.
const NEEDS: [(&str, &[&str], &str); 4] = [
    ("pods", &["create", "get", "watch", "delete"], "one for each sandbox"),
    ("pods/exec", &["create", "get"], "the pipe"),
    ("configmaps", &["create"], "each pod's first program"),
    ("events", &["list"], "why a pod does not start"),
];

/// The least Role that works, as YAML.
pub fn role() -> String {
    let rules = NEEDS.map(|(resource, verbs, reason)| {
        format!("  - {{apiGroups: [\"\"], resources: [{resource}], verbs: [{}]}}  # {reason}\n", verbs.join(", "))
    });
    format!(
        "apiVersion: rbac.authorization.k8s.io/v1\nkind: Role\nmetadata: {{name: openchia}}\nrules:\n{}",
        rules.concat()
    )
}

/// The namespace, and what the login may not do there, such as `watch pods`.
pub async fn missing_permissions(config: &Config) -> Result<(String, Vec<String>)> {
    let (cluster, namespace) = super::locate(config).await?;
    let mut missing = Vec::new();
    for (resource, verbs, _) in NEEDS {
        for verb in verbs {
            if !is_allowed(&cluster, &namespace, verb, resource).await? {
                missing.push(format!("{verb} {resource}"));
            }
        }
    }
    Ok((namespace, missing))
}

async fn is_allowed(cluster: &Cluster, namespace: &str, verb: &str, resource: &str) -> Result<bool> {
    let (resource, part) = resource.split_once('/').unwrap_or((resource, ""));
    let act = json!({"namespace": namespace, "verb": verb, "resource": resource, "subresource": part});
    let (path, question) =
        ("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", json!({"spec": {"resourceAttributes": act}}));
    let review =
        cluster.call(Method::POST, path, Some(&question)).await.map_err(cluster.failed("say what is allowed"))?;
    Ok(review["status"]["allowed"] == true)
}
