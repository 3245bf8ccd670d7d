//! What a killed host leaves in an engine or a cluster. A process or a unit is not left: it ends with the pipe.

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use super::{container, kubernetes};
use crate::Result;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leftover {
    Container { engine: String, name: String },
    Pod(kubernetes::Place),
}

/// The name of a sandbox's container or pod. Its helpers add to it.
pub fn leftover_name(sandbox: &str) -> String {
    format!("openchia-{sandbox}")
}

impl Leftover {
    /// The address of the engine or the cluster that has it.
    pub fn keeper(&self) -> &str {
        match self {
            Self::Container { engine, .. } => engine,
            Self::Pod(place) => &place.cluster.server,
        }
    }

    pub fn name(&self) -> &str {
        let (Self::Container { name, .. } | Self::Pod(kubernetes::Place { name, .. })) = self;
        name
    }

    pub fn is_of(&self, sandbox: &str) -> bool {
        format!("{}-", self.name()).starts_with(&(leftover_name(sandbox) + "-"))
    }

    pub async fn remove(&self) -> Result<()> {
        match self {
            Self::Container { engine, name } => container::remove_leftover(engine, name).await,
            Self::Pod(place) => place.remove().await,
        }
    }
}

/// False if one of them may still be there.
pub async fn remove_all(leftovers: Vec<Leftover>) -> bool {
    let removals = futures_util::stream::iter(leftovers).map(|it| async move { it.remove().await.is_ok() });
    removals.buffer_unordered(8).fold(true, async |all, is_gone| all && is_gone).await
}
