//! Workers that were started before they were needed.

use std::sync::{Arc, Mutex};

use openchia_protocol::Digest;

use super::{Order, Started, choice, kernel, pool};
use crate::{Result, config::Config, home::Home};

#[derive(Clone, Default)]
pub struct Supply {
    /// One whose start overlaps admission.
    head_start: Arc<Mutex<Option<kernel::HeadStart>>>,
    pool: Option<pool::Pool>,
}

impl Supply {
    /// Empty if a container is the first to be tried. A failure shows when it is tried in earnest.
    pub async fn with_head_start(home: &Home, config: &Config, choice: choice::Choice) -> Self {
        let Ok(candidates) = choice.candidates(home, config, false) else { return Self::default() };
        Self { head_start: Arc::new(kernel::head_start(home, config, candidates.to_try[0]).await.into()), pool: None }
    }

    /// The id that the run must have for its worker, which is named already, to serve.
    pub fn run_id(&self) -> Option<String> {
        crate::lock(&self.head_start).as_ref()?.run_id()
    }

    /// For a process with many runs, which keeps `warm` sandboxes of each kind waiting.
    pub fn for_many_runs(home: &Home, warm: usize) -> Result<Self> {
        Ok(Self { pool: Some(pool::Pool::new(home, warm)?), ..Self::default() })
    }

    pub fn is_for_many_runs(&self) -> bool {
        self.pool.is_some()
    }

    /// A waiting sandbox of the kind that `key` stands for, or else a new one for this order.
    pub(super) async fn start(
        &self,
        order: &Order<'_>,
        key: Digest,
        is_common: bool,
        recipe: pool::Recipe,
    ) -> Result<Started> {
        if let Some(pool) = &self.pool
            && let Some(started) = pool.take(key, is_common, recipe.clone()).await
        {
            return Ok(started);
        }
        recipe(order.owner()).await
    }

    /// Those that wait give way to one that a run needs.
    pub(super) fn make_room(&self) {
        self.pool.iter().for_each(pool::Pool::make_room);
    }

    pub async fn close(&self) {
        if let Some(pool) = &self.pool {
            pool.close().await;
        }
    }

    pub fn take_head_start(&self) -> Option<kernel::HeadStart> {
        crate::lock(&self.head_start).take()
    }
}
