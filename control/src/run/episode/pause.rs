//! `run --step`: the root waits after each unit, on a clock of its own.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use openchia_broker::Host;
use openchia_protocol::evidence::{Ending, Event, Status};

use super::{Live, Refusal};
use crate::{lock, store::live::Note};

const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Pauses {
    /// Held during a pause, so that no other unit begins.
    gate: tokio::sync::Mutex<()>,
    /// The pauses that are over, and when this one began.
    clock: Mutex<(Duration, Option<Instant>)>,
}

impl Pauses {
    pub async fn wait(&self) {
        drop(self.gate.lock().await);
    }

    pub fn total(&self) -> Duration {
        let (past, since) = *lock(&self.clock);
        past + since.map(|since| since.elapsed()).unwrap_or_default()
    }
}

impl Live {
    pub(super) async fn pause_if(&self, goes_on: bool) -> Result<(), Refusal> {
        let stage = &self.context.stage;
        let Some(most) = stage.request.step.filter(|_| goes_on && self.context.is_first()) else { return Ok(()) };
        let _gate = self.pauses.gate.lock().await;
        let tell = |is_paused| {
            self.context.record(Event::Paused(is_paused))?;
            stage.marker.note(&Note::Paused(is_paused)).map_err(std::io::Error::other)
        };
        tell(true)?;
        lock(&self.pauses.clock).1 = Some(Instant::now());
        while stage.marker.is_paused() && *self.stops.borrow() == 0 && self.pauses.total() < most.0 {
            tokio::time::sleep(POLL).await;
        }
        let total = self.pauses.total();
        *lock(&self.pauses.clock) = (total, None);
        tell(false)?;
        if total >= most.0 {
            let reason = format!("it waited {most} in all for `openchia next`: go on with `openchia resume`");
            return Err(Refusal::Fatal(Ending::because(Status::ResourceLimited, reason)));
        }
        Ok(())
    }
}
