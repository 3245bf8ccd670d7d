//! The list of runs and each run's report, for a browser.

use std::sync::Arc;

use axum::{
    extract::{Path, State},
    response::{Html, IntoResponse, Response},
};
use openchia::{
    review::report,
    service::{Problem, Service},
    store::index::{Filter, Index},
};

use super::{
    super::{
        screen,
        search::{RUN_TITLES, run_cells},
    },
    api,
};

const MAX_RUNS: u32 = 500;

fn respond(page: Result<String, Problem>) -> Response {
    page.map_or_else(|problem| api::answer(Err(problem)), |page| Html(page).into_response())
}

pub async fn runs(State(service): State<Arc<Service>>) -> Response {
    let list = move || {
        let runs = Index::open(&service.home)?.runs(&Filter::default(), Some(MAX_RUNS))?;
        Ok::<Vec<_>, openchia::Error>(runs.iter().map(|run| run_cells(&service.home, run)).collect())
    };
    let rows = tokio::task::spawn_blocking(list).await.expect("it does not panic");
    respond(rows.map(|rows| report::listing(&RUN_TITLES, &rows)).map_err(Into::into))
}

pub async fn report(State(service): State<Arc<Service>>, Path(run): Path<String>) -> Response {
    let page = |run| tokio::task::spawn_blocking(move || report::page(&run, screen::screen(&run).rows(), true));
    respond(async { Ok(page(service.review(run).await?).await.expect("it does not panic")) }.await)
}
