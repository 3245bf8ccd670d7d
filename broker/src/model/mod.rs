//! Model calls: the gate, the budget, the routes and the meter.

mod api;
pub mod budget;
mod call;
#[cfg(fuzzing)]
pub mod fuzz;
mod gate;
mod meter;
mod price;
mod probe;
mod request;

pub use api::Api;
pub(crate) use api::{Operation, is_provider};
pub(crate) use call::{Cooling, serve};
pub use price::Price;
pub use probe::probe;

pub const POLICY: &str = include_str!("../../../policies/models.policy");
pub const MAX_REQUEST_BYTES: usize = 32 << 20;
pub const MAX_RESPONSE_BYTES: u64 = 128 << 20;
