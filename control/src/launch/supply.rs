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
    /// Loads the config, and starts a worker if the first launcher to be tried is not a container.
    /// A failure shows when that launcher is tried in earnest.
    pub async fn with_head_start(home: &Home, choice: choice::Choice) -> Result<(Config, Self)> {
        // Reading a config takes as long as loading a worker, and a native one needs nothing from most configs.
        let early = choice.is_native_at_first().then(|| kernel::native_head_start(home, None)).flatten();
        let config = Config::load(home)?;
        let head_start = match (early, choice.candidates(home, &config, false)) {
            (Some(early), _) if config.host.worker.is_none() => Some(early),
            (_, Ok(candidates)) => kernel::head_start(home, &config, candidates.to_try[0]).await,
            (_, Err(_)) => None,
        };
        Ok((config, Self { head_start: Arc::new(head_start.into()), pool: None }))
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
