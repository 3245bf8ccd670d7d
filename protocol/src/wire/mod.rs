//! The pipe between the host and one worker. `docs/protocol.md` describes it.

mod frame;
mod link;
mod message;
mod state;
mod stream;

pub use frame::{Frame, MAX_DATA_BYTES, MAX_FRAME_BYTES, StreamId, Violation};
pub use link::{Broken, Event, Handle, Link};
pub use message::*;
pub use state::{MAX_STREAMS, Side};
pub use stream::{Aborted, Incoming, Outgoing, Unheard};

pub const VERSION: u32 = 3;
