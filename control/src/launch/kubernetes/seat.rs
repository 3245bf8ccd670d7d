//! The places on nodes that this process's own pods hold, and will give up.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use crate::lock;

/// How many are held, and when one was last given up.
static SEATS: Mutex<(usize, Option<Instant>)> = Mutex::new((0, None));
pub static VACATED: Notify = Notify::const_new();

pub struct Seat {
    /// A parent's is not, since it is given up only after its children have had theirs.
    is_worth_waiting_for: bool,
}

impl Seat {
    pub fn new(is_worth_waiting_for: bool) -> Self {
        lock(&SEATS).0 += usize::from(is_worth_waiting_for);
        Self { is_worth_waiting_for }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = lock(&SEATS);
        *seats = (seats.0 - usize::from(self.is_worth_waiting_for), Some(Instant::now()));
        VACATED.notify_one();
    }
}

/// For how long none has been held.
pub fn empty_for() -> Duration {
    let (held, vacated) = *lock(&SEATS);
    if held > 0 { Duration::ZERO } else { vacated.map_or(Duration::MAX, |when| when.elapsed()) }
}
