//! Names the step of confinement that failed.

use std::fmt::Display;

pub use openchia_protocol::wire::Refusal as Refused;

pub trait Step<T> {
    fn step(self, step: impl Display) -> Result<T, Refused>;
}

impl<T, E: Display> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T, Refused> {
        self.map_err(|cause| Refused::Confinement { step: step.to_string(), cause: cause.to_string() })
    }
}
