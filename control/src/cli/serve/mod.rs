//! `serve`: the service's operations as a JSON API, with pages and metrics.

mod api;
mod guard;
mod metrics;
mod openapi;
mod pages;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use axum::{Router, extract::DefaultBodyLimit, middleware, routing::get, serve::ListenerExt};
use clap::Args;
use guard::Guard;
use openchia::{
    Error,
    service::{MAX_REQUEST_BYTES, Problem, ProblemKind},
    terminal::note,
};
use openchia_protocol::units::Span;
use serde_json::json;
use tokio::net::TcpListener;

use super::{Exit, Shell, console, mcp::Offer, print};

#[derive(Args)]
pub struct Serve {
    /// The address and port. It speaks plain HTTP, so any but loopback needs a TLS proxy in front
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7465")]
    listen: SocketAddr,
    /// The file with the token. One is made if it is missing
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A further name that clients reach it by
    #[arg(long = "allow-host", value_name = "NAME")]
    hosts: Vec<String>,
    /// When told to stop, how long running work may take before it is cancelled
    #[arg(long, default_value = "30s")]
    grace: Span,
    #[command(flatten)]
    offer: Offer,
}

impl Serve {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (service, mut stops) = (self.offer.service(shell)?, console::stop_requests()?);
        let token_file = self.token_file.unwrap_or(shell.home.data.join("serve-token"));
        let guard = Arc::new(Guard::new(&token_file, self.listen.ip(), self.hosts)?);
        let listener = TcpListener::bind(self.listen).await;
        let listener = listener.map_err(|error| {
            Error::input(format_args!("cannot listen on {}: {error}", self.listen)).next("give --listen another port")
        })?;
        let url = format!("http://{}", listener.local_addr()?);
        let pages = format!("{url}/?key={}", guard.page_key);
        if !self.listen.ip().is_loopback() {
            note("this address is not loopback, and the token crosses the network in the clear");
        }

        let routes = api::routes()
            .route("/v1/openapi.json", get(async || api::answer(Ok(openapi::description()))))
            .route("/metrics", get(metrics::page))
            .route("/", get(pages::runs))
            .route("/runs/{run}", get(pages::report));
        let routes: Router = routes
            .fallback(async || {
                api::answer(Err(Problem::new(ProblemKind::NotFound, "there is no such route: see /v1/openapi.json")))
            })
            .method_not_allowed_fallback(async || {
                api::answer(Err(Problem::new(ProblemKind::WrongMethod, "this route takes another method")))
            })
            .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
            .layer(middleware::from_fn_with_state(guard, guard::check))
            .with_state(service.clone());
        let said = format!("serving {url}, with the token in {}; the pages are at {pages}", token_file.display());
        print::either(shell.json, &json!({"url": url, "token_file": token_file, "pages": pages}), said)?;

        // It answers until the runs have ended, so that those who wait for one hear of it.
        let (closed, is_closed) = tokio::sync::oneshot::channel();
        let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        let serving = tokio::spawn(
            axum::serve(listener, routes).with_graceful_shutdown(async { is_closed.await.unwrap_or(()) }).into_future(),
        );
        let _ = stops.changed().await;
        note(format!("stopping: runs have {} to end, or until the next signal", self.grace));
        tokio::select! {
            _ = tokio::time::timeout(self.grace.0, service.drain()) => {}
            _ = stops.changed() => {}
        }
        service.close().await;
        let _ = closed.send(());
        let _ = tokio::time::timeout(std::time::Duration::from_secs(2), serving).await;
        Ok(0)
    }
}
