//! Stands in for the launchers that need this machine's own kernel to be Linux.

use openchia_protocol::evidence::Executor;

use crate::{
    Error, Result,
    launch::{Order, Started},
};

fn not_linux() -> Error {
    Error::machine("it needs Linux").next("use the container executor, with Docker or Podman")
}

pub enum HeadStart {}

impl HeadStart {
    pub fn run_id(&self) -> Option<String> {
        None
    }
}

pub fn native_head_start(_: &crate::home::Home, _: Option<&std::path::Path>) -> Option<HeadStart> {
    None
}

pub async fn head_start(_: &crate::home::Home, _: &crate::config::Config, _: Executor) -> Option<HeadStart> {
    None
}

pub mod native {
    use super::*;

    pub fn obstacle() -> Option<Error> {
        Some(not_linux())
    }

    pub async fn start(_: &Order<'_>) -> Result<Started> {
        Err(not_linux())
    }
}

pub use native as systemd;
