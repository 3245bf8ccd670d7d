//! The host side of openchia: packages, admission, launchers, the run loop and the store.
#![forbid(unsafe_code)]

pub mod approval;
pub mod batch;
pub mod config;
pub mod dependencies;
pub mod doctor;
mod error;
pub mod home;
pub mod launch;
pub mod package;
pub mod review;
pub mod run;
pub mod runtime;
pub mod service;
pub mod store;
pub mod terminal;
mod threads;
pub mod workspace;
mod yaml;

pub use error::{Error, Fault, OnFile, Result};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
