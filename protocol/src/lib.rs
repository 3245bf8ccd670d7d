//! The contracts that the host and the worker share: frames, manifests, rules and evidence.
//!
//! Nothing here opens a socket or writes a file. [`wire::Link`] runs over the byte stream it is
//! given, and [`tree::Tree::scan`] reads the folder it is given, so that both ends check alike.
#![forbid(unsafe_code)]

pub mod dependencies;
mod digest;
pub mod endpoint;
pub mod episode;
pub mod evidence;
pub mod layout;
pub mod limits;
pub mod manifest;
pub mod policy;
pub mod receipt;
pub mod rule;
pub mod text;
pub mod tree;
pub mod units;
pub mod wire;

pub use digest::{Digest, Hasher};
// For this crate's macros.
pub use schemars;
