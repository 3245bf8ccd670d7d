//! Threads that each have a runtime of their own.

use crate::{Error, Result};

/// A run orders its records by having one thread, and it blocks on its files, so each gets a thread of its own.
pub fn on_own_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send {
    let (done, outcome) = tokio::sync::oneshot::channel();
    let spawned =
        std::thread::Builder::new().stack_size(8 << 20).spawn(
            move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = done.send(runtime.block_on(work()));
                    runtime.shutdown_background();
                }
                Err(error) => drop(done.send(Err(error.into()))),
            },
        );
    async move {
        spawned?;
        outcome.await.unwrap_or_else(|_| Err(Error::machine("the run's thread died")))
    }
}

/// For connections that must outlive the run that asked for them.
pub fn background() -> std::io::Result<tokio::runtime::Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>())).map(|_| handle)
}
