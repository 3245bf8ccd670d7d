//! Stands in for the launchers that need this machine's own kernel to be Linux.

use crate::{
    Error, Result,
    launch::{Order, Started},
};

fn not_linux() -> Error {
    Error::machine("it needs Linux").next("use the container executor, with Docker or Podman")
}

pub mod native {
    use super::*;

    pub fn obstacle() -> Option<Error> {
        Some(not_linux())
    }

    pub enum Spawned {}

    pub fn spawn(_: &crate::home::Home, _: &crate::config::Config) -> Result<Spawned> {
        Err(not_linux())
    }

    pub fn start(_: &Order<'_>) -> Result<Started> {
        Err(not_linux())
    }
}

pub mod systemd {
    pub use super::native::obstacle;
    use super::*;

    pub async fn start(_: &Order<'_>) -> Result<Started> {
        Err(not_linux())
    }
}
