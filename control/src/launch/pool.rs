//! Sandboxes that are started and waiting at `hello`, for launchers that are slow to start. Each is used once.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use openchia_protocol::{
    Digest,
    evidence::Source,
    wire::{Confinement, Snapshot},
};
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Death, Inspection, Owner, Sandbox, Started, remove_all};
use crate::{
    Result,
    home::{Home, random_id},
    lock,
    store::live::Marker,
};

/// Kinds of sandbox that are remembered, and of those how many are kept warm.
const MAX_KINDS: usize = 64;
const MAX_WARM_KINDS: usize = 4;
const CROWDED_FOR: Duration = Duration::from_secs(20);
/// How long one that is on its way may take to arrive, and so be removed cleanly.
const CLOSING_PATIENCE: Duration = Duration::from_secs(3);
const MAX_IDLE: Duration = Duration::from_secs(600);

/// Starts one more sandbox of a kind.
pub type Recipe = Arc<dyn for<'a> Fn(Owner<'a>) -> BoxFuture<'a, Result<Started>> + Send + Sync>;

#[derive(Clone)]
pub struct Pool(Arc<Inner>);

struct Inner {
    home: Home,
    size: usize,
    /// Their connections must outlive the run that asked for them, so they are on a thread of their own.
    runtime: Handle,
    work: TaskTracker,
    closing: CancellationToken,
    /// When a run last had to wait for room.
    crowded: Mutex<Option<Instant>>,
    /// The latest first.
    kinds: Mutex<VecDeque<Kind>>,
}

struct Kind {
    key: Digest,
    used: Instant,
    ready: VecDeque<Started>,
    coming: usize,
}

impl Pool {
    /// Keeps `size` of each kind.
    pub fn new(home: &Home, size: usize) -> Result<Self> {
        let inner = Inner {
            home: home.clone(),
            size,
            runtime: crate::threads::background()?,
            work: TaskTracker::new(),
            closing: CancellationToken::new(),
            crowded: Mutex::default(),
            kinds: Mutex::default(),
        };
        let pool = Self(inner.into());
        let keeper = pool.clone();
        pool.0.runtime.spawn(async move {
            loop {
                tokio::time::sleep(MAX_IDLE / 10).await;
                lock(&keeper.0.kinds).iter_mut().filter(|kind| kind.used.elapsed() > MAX_IDLE).for_each(discard);
            }
        });
        Ok(pool)
    }

    /// A waiting sandbox of this kind, if there is one. Others are started behind it if `is_common`,
    /// or once the kind has been asked for twice: most runs with files of their own never come again.
    pub async fn take(&self, key: Digest, is_common: bool, recipe: Recipe) -> Option<Started> {
        let (mut found, wanted) = {
            let mut kinds = lock(&self.0.kinds);
            let known = kinds.iter().position(|kind| kind.key == key).and_then(|place| kinds.remove(place));
            let size = if (known.is_some() || is_common) && self.may_grow() { self.0.size } else { 0 };
            let mut kind = known.unwrap_or(Kind { key, used: Instant::now(), ready: VecDeque::new(), coming: 0 });
            let found = kind.ready.pop_front();
            let wanted = size.saturating_sub(kind.ready.len() + kind.coming);
            (kind.used, kind.coming) = (Instant::now(), kind.coming + wanted);
            kinds.push_front(kind);
            kinds.iter_mut().filter(|kind| !kind.ready.is_empty()).skip(MAX_WARM_KINDS).for_each(discard);
            kinds.iter_mut().skip(MAX_KINDS).for_each(discard);
            kinds.truncate(MAX_KINDS);
            (found, wanted)
        };
        // The run that took one goes first, since an engine does one thing at a time.
        let delay = if found.is_some() { Duration::from_millis(30) } else { Duration::ZERO };
        for _ in 0..wanted {
            self.0.work.spawn_on(self.clone().add(key, recipe.clone(), delay), &self.0.runtime);
        }
        // The engine may have been restarted while it waited.
        if let Some(started) = &mut found
            && !started.sandbox.is_waiting().await
        {
            drop(found.take().map(|dead| dead.sandbox.remove()));
        }
        found
    }

    /// A failure shows when a run starts one in earnest.
    async fn add(self, key: Digest, recipe: Recipe, delay: Duration) {
        tokio::time::sleep(delay).await;
        let start = async {
            // A marker of its own lets the next command remove it, should this process be killed.
            let name = random_id();
            let marker = Marker::create(&self.0.home, &name)?;
            let starting = recipe(Owner { home: &self.0.home, marker: &marker, name: &name, supply: None });
            let started = match self.0.closing.run_until_cancelled(starting).await {
                Some(Ok(started)) => started,
                unfinished => {
                    // One that was cut short may yet appear, so its marker stays for the next command.
                    if remove_all(marker.leftovers()).await && unfinished.is_some() {
                        marker.remove()?;
                    }
                    return Err(crate::Error::machine("it did not start"));
                }
            };
            Ok::<_, crate::Error>(Started {
                sandbox: Box::new(Pooled { own: started.sandbox, marker, pool: self.clone() }),
                ..started
            })
        };
        let mut started = if self.may_grow() { start.await.ok() } else { None };
        if let Some(kind) = lock(&self.0.kinds).iter_mut().find(|kind| kind.key == key) {
            kind.coming = kind.coming.saturating_sub(1);
            kind.ready.extend(started.take_if(|_| self.may_grow()));
        }
        drop(started.map(|unwanted| unwanted.sandbox.remove()));
    }

    fn may_grow(&self) -> bool {
        !self.0.work.is_closed() && lock(&self.0.crowded).is_none_or(|when| when.elapsed() > CROWDED_FOR)
    }

    pub fn make_room(&self) {
        *lock(&self.0.crowded) = Some(Instant::now());
        lock(&self.0.kinds).iter_mut().for_each(discard);
    }

    /// Completes when nothing of the pool is left.
    pub async fn close(&self) {
        self.0.work.close();
        self.make_room();
        let _ = tokio::time::timeout(CLOSING_PATIENCE, self.0.work.wait()).await;
        self.0.closing.cancel();
        self.0.work.wait().await;
    }
}

fn discard(kind: &mut Kind) {
    kind.ready.drain(..).for_each(|started| drop(started.sandbox.remove()));
}

struct Pooled {
    own: Box<dyn Sandbox>,
    marker: Marker,
    pool: Pool,
}

impl Sandbox for Pooled {
    fn deliver<'a>(&'a mut self, snapshots: &'a [Snapshot]) -> BoxFuture<'a, Result<()>> {
        self.own.deliver(snapshots)
    }

    fn namespace_fix(&self) -> String {
        self.own.namespace_fix()
    }

    fn inspect<'a>(&'a mut self, reported: &'a Confinement) -> BoxFuture<'a, Result<Inspection>> {
        async {
            let mut found = self.own.inspect(reported).await?;
            found.note(Source::Inspected, "warm_pool", "started ahead, and used once");
            Ok(found)
        }
        .boxed()
    }

    fn is_waiting(&mut self) -> BoxFuture<'_, bool> {
        self.own.is_waiting()
    }

    fn cause_of_death(&mut self) -> BoxFuture<'_, Death> {
        self.own.cause_of_death()
    }

    /// The pool answers for it from here, so the run need not wait, nor anyone await this.
    fn remove(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        let Self { own, marker, pool } = *self;
        pool.0.work.spawn_on(async move { own.remove().await.and_then(|()| marker.remove()) }, &pool.0.runtime);
        async { Ok(()) }.boxed()
    }
}
