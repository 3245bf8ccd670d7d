//! Names the step of confinement that failed.

use std::fmt::Display;

pub use openchia_protocol::wire::Refusal;

pub trait Step<T> {
    fn step(self, step: impl Display) -> Result<T, Refusal>;
}

impl<T, E: Display> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T, Refusal> {
        self.map_err(|cause| Refusal::Confinement { step: step.to_string(), cause: cause.to_string() })
    }
}
