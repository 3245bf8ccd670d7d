//! `/metrics`, in Prometheus's text format.

use std::sync::Arc;

use axum::{extract::State, http::header, response::IntoResponse};
use openchia::service::{DURATION_BUCKETS, Service};
use openchia_protocol::evidence::Status;

pub async fn page(State(service): State<Arc<Service>>) -> impl IntoResponse {
    let counts = service.counts();
    let total: u64 = counts.ended.values().sum();
    let one = |value: u64| vec![format!(" {value}")];
    let ended =
        Status::ALL.iter().map(|status| format!("{{status=\"{status}\"}} {}", counts.ended.get(status).unwrap_or(&0)));
    let buckets =
        DURATION_BUCKETS.iter().zip(counts.durations).map(|(most, count)| format!("_bucket{{le=\"{most}\"}} {count}"));
    let closing =
        [format!("_bucket{{le=\"+Inf\"}} {total}"), format!("_sum {}", counts.seconds), format!("_count {total}")];
    let metrics = [
        ("runs_queued", "gauge", "Runs that wait for their turn.", one(counts.queued as u64)),
        ("runs_running", "gauge", "Runs that are under way.", one(counts.running as u64)),
        ("runs_turned_away_total", "counter", "Runs that were answered with 429.", one(counts.turned_away)),
        ("runs_not_started_total", "counter", "Runs that were taken and could not start.", one(counts.not_started)),
        ("runs_ended_total", "counter", "Runs that were sealed.", ended.collect()),
        ("run_duration_seconds", "histogram", "From a run's turn to its seal.", buckets.chain(closing).collect()),
    ];
    let text = metrics.map(|(name, kind, help, samples)| {
        let head = format!("# HELP openchia_{name} {help}\n# TYPE openchia_{name} {kind}\n");
        samples.iter().fold(head, |text, sample| format!("{text}openchia_{name}{sample}\n"))
    });
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text.concat())
}
