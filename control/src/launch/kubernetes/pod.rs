//! One pod in the API: made, read, followed and removed.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, stream::BoxStream};
use http::{Method, StatusCode};
use kube::api::WatchEvent;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::cluster::{Address, Cluster, OUTAGE_PATIENCE, Trouble, apart, request};
use crate::{Error, Result, lock};

/// The pods that are being asked for, so that the removal of a cancelled one does not overtake its making.
static MAKING: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Where a pod is, in a form that a later command can use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub cluster: Address,
    pub namespace: String,
    pub name: String,
}

impl Place {
    pub async fn remove(&self) -> Result<()> {
        let cluster = Cluster::reach(self.cluster.context.as_deref()).await?;
        if cluster.address != self.cluster {
            return Err(Error::machine(format_args!("{} is not in the kubeconfig", self.cluster)));
        }
        while lock(&MAKING).contains(&self.name) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Pod { cluster, namespace: self.namespace.clone(), name: self.name.clone() }.remove().await
    }
}

#[derive(Clone)]
pub struct Pod {
    pub cluster: Arc<Cluster>,
    pub namespace: String,
    pub name: String,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().into_iter().flatten()
}

impl Pod {
    pub fn place(&self) -> Place {
        Place { cluster: self.cluster.address.clone(), namespace: self.namespace.clone(), name: self.name.clone() }
    }

    pub fn path(&self, rest: impl std::fmt::Display) -> String {
        format!("/api/v1/namespaces/{}/{rest}", utf8_percent_encode(&self.namespace, NON_ALPHANUMERIC))
    }

    fn own_path(&self) -> String {
        self.path(format_args!("pods/{}", self.name))
    }

    /// Returns it as admitted.
    pub async fn create(&self, spec: &Value) -> Result<Value, Trouble> {
        let (pod, spec, (mut done, outcome)) = (self.clone(), spec.clone(), tokio::sync::oneshot::channel());
        lock(&MAKING).insert(pod.name.clone());
        // It goes on for a moment if the run is cancelled, since the request may have left.
        let making = apart(async move {
            let mut call = std::pin::pin!(async {
                match pod.cluster.call(Method::POST, &pod.path("pods"), Some(&spec)).await {
                    // The name is random, so an earlier try of this call got through.
                    Err(taken) if taken.is(StatusCode::CONFLICT) => pod.read().await?.ok_or(taken),
                    made => made,
                }
            });
            let made = tokio::select! {
                made = &mut call => Some(made),
                () = done.closed() => timeout(Duration::from_secs(2), call).await.ok(),
            };
            lock(&MAKING).remove(&pod.name);
            drop(made.map(|made| done.send(made)));
        });
        making.detach();
        outcome.await.expect("it does not panic")
    }

    /// The pod owns it, so the cluster removes it with the pod.
    pub async fn add_files(&self, admitted: &Value, files: &Value) -> Result<Value, Trouble> {
        let about = &admitted["metadata"];
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": about["uid"]});
        let metadata = json!({"name": self.name, "labels": about["labels"], "ownerReferences": [owner]});
        let spec = json!({"metadata": metadata, "immutable": true, "binaryData": files});
        self.cluster.call(Method::POST, &self.path("configmaps"), Some(&spec)).await
    }

    /// `None` if it is gone.
    pub async fn read(&self) -> Result<Option<Value>, Trouble> {
        match self.cluster.call(Method::GET, &self.own_path(), None).await {
            Err(trouble) if trouble.is(StatusCode::NOT_FOUND) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn remove(&self) -> Result<()> {
        match self.cluster.call(Method::DELETE, &self.own_path(), None).await {
            Err(trouble) if trouble.is(StatusCode::NOT_FOUND) => Ok(()),
            done => done.map(drop).map_err(self.cluster.failed("delete a pod")),
        }
    }

    /// Some causes, such as a failing network plugin, are in no status.
    pub async fn last_warning(&self) -> Option<String> {
        let path = self.path(format_args!("events?fieldSelector=involvedObject.name={},type=Warning", self.name));
        let events = self.cluster.call(Method::GET, &path, None).await.ok()?;
        items(&events["items"]).last().map(|event| text(&event["message"]).into())
    }

    pub fn follow(&self, latest: Value) -> Follower<'_> {
        Follower { pod: self, latest: Some(latest), changes: None }
    }
}

pub struct Follower<'a> {
    pod: &'a Pod,
    /// `None` once it is gone.
    pub latest: Option<Value>,
    changes: Option<BoxStream<'static, kube::Result<WatchEvent<Value>>>>,
}

impl Follower<'_> {
    /// Returns when the pod has changed, or after about a second.
    pub async fn advance(&mut self) -> Result<(), Trouble> {
        let Some(latest) = &self.latest else { return Ok(()) };
        let changes = match &mut self.changes {
            Some(changes) => changes,
            closed => {
                let (name, version) = (&self.pod.name, text(&latest["metadata"]["resourceVersion"]));
                let version = utf8_percent_encode(version, NON_ALPHANUMERIC);
                let path = self.pod.path(format_args!(
                    "pods?watch=true&fieldSelector=metadata.name={name}&resourceVersion={version}&timeoutSeconds=60"
                ));
                let open = |client: kube::Client| {
                    let request = request(Method::GET, &path, None);
                    async move { Ok(client.request_events(request).await?.boxed()) }
                };
                closed.insert(self.pod.cluster.patiently(OUTAGE_PATIENCE, open).await?)
            }
        };
        let second = Duration::from_secs(1);
        match timeout(second, changes.next()).await {
            Err(_) => {}
            Ok(Some(Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod)))) => self.latest = Some(pod),
            Ok(Some(Ok(WatchEvent::Deleted(_)))) => self.latest = None,
            // A watch from a version that the server has forgotten ends at once, and would again.
            Ok(_) => {
                tokio::time::sleep(second).await;
                (self.changes, self.latest) = (None, self.pod.read().await?);
            }
        }
        Ok(())
    }
}
