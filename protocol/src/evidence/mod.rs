//! The journal of a run, its seal, and how both are checked. `docs/evidence.md` describes them.

mod approval;
mod audit;
mod audit_episodes;
mod batch;
mod chain;
mod episode;
mod exchange;
mod joined;
mod record;
pub mod seal;
mod summary;

pub use approval::{Approval, Review};
pub use audit::{Audit, Misfit};
pub use batch::{BatchSummary, SealedRun, TaskStatus, TaskSummary};
pub use chain::{Chain, ChainError, Entry, Head, MAX_LINE_BYTES};
pub use episode::{Began, EpisodeSummary, Returned, Unit};
pub use exchange::*;
pub use joined::{Exchange, Exchanges};
pub use record::*;
pub use summary::{Denials, Spend, Summary, Traffic};

/// The version of the journal and of the seal's predicate.
pub const FORMAT: u32 = 1;
