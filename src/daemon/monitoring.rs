//! The HTTP endpoints `/metrics` and `/healthz`.

use crate::host::Clock;
use crate::metrics::{Metrics, escape_label};
use crate::model::Timestamp;
use crate::service::{self, Principal, Status};
use crate::store::{ReadClass, SharedStore, UnsentGroup};
use anyhow::Context;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::metrics::{family::Family, gauge::ConstGauge, gauge::Gauge};
use prometheus_client::registry::Registry;
use std::net::SocketAddr;
use std::sync::Arc;

type ErrorResponse = (StatusCode, &'static str);
type LabeledGauge = Family<[(&'static str, String); 1], Gauge>;

#[derive(Clone)]
struct MonitoringState {
    metrics: Arc<Metrics>,
    store: SharedStore,
    clock: Clock,
}

pub async fn serve_metrics(
    address: SocketAddr,
    metrics: Arc<Metrics>,
    store: SharedStore,
    clock: Clock,
) -> anyhow::Result<()> {
    let listener =
        tokio::net::TcpListener::bind(address).await.with_context(|| format!("cannot serve metrics on {address}"))?;
    let router = axum::Router::new()
        .route("/metrics", axum::routing::get(handle_metrics))
        .route("/healthz", axum::routing::get(handle_health))
        .with_state(MonitoringState { metrics, store, clock });
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}

async fn read_status(store: &SharedStore, now: Timestamp) -> Result<Status, ErrorResponse> {
    store
        .read(ReadClass::Short, move |store| service::load_status(store, &Principal::Operator, now))
        .await
        .map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "the store cannot be read\n"))
}

/// Any local user can connect to loopback, so no response includes a job, a user's address or an error text.
async fn handle_health(State(state): State<MonitoringState>) -> Result<&'static str, ErrorResponse> {
    let error = if state.metrics.is_stalled() {
        "the main loop has stalled\n"
    } else if state.metrics.is_store_unwritable() {
        "the store cannot be written\n"
    } else if read_status(&state.store, state.clock.now()).await?.sources.iter().any(|source| source.is_silent) {
        "a source is stale\n"
    } else {
        return Ok("ok\n");
    };
    Err((StatusCode::SERVICE_UNAVAILABLE, error))
}

async fn handle_metrics(State(state): State<MonitoringState>) -> Result<impl IntoResponse, ErrorResponse> {
    let now = state.clock.now();
    let status = read_status(&state.store, now).await?;
    let mut registry = Registry::with_prefix("jobherald");
    state.metrics.register_counters(&mut registry);
    register_outbox_gauges(&mut registry, &status, now);
    register_source_gauges(&mut registry, &status);
    register_chat_gauge(&mut registry, &status);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|_| (StatusCode::INTERNAL_SERVER_ERROR, "cannot encode the metrics\n"))?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

fn register_outbox_gauges(registry: &mut Registry, status: &Status, now: Timestamp) {
    let count_messages =
        |groups: &[UnsentGroup]| ConstGauge::new(groups.iter().map(|group| group.messages).sum::<i64>());
    registry.register(
        "outbox_messages",
        "Messages that are due and not yet delivered",
        count_messages(&status.waiting),
    );
    registry.register("held_messages", "Summaries and digests that are not yet due", count_messages(&status.held));
    registry.register(
        "given_up_messages",
        "Failed messages that need `jobherald retry`",
        count_messages(&status.given_up),
    );
    let age = status.waiting.iter().map(|group| now - group.due).max().unwrap_or_default();
    registry.register(
        "outbox_age_seconds",
        "Time since the oldest undelivered message was due",
        ConstGauge::new(age.0),
    );
}

fn register_chat_gauge(registry: &mut Registry, status: &Status) {
    let connected = LabeledGauge::default();
    for connection in &status.chat {
        connected
            .get_or_create(&[("notifier", escape_label(&connection.notifier))])
            .set(connection.is_connected.into());
    }
    registry.register("chat_connected", "Whether a bot's connection for commands is established", connected);
}

fn register_source_gauges(registry: &mut Registry, status: &Status) {
    let lag = LabeledGauge::default();
    let bytes_behind = LabeledGauge::default();
    let skipped_records = LabeledGauge::default();
    for source in &status.sources {
        let label = [("source", escape_label(&source.name))];
        lag.get_or_create(&label).set(source.lag_s.0);
        bytes_behind.get_or_create(&label).set(source.bytes_behind as i64);
        skipped_records.get_or_create(&label).set(source.skipped_records as i64);
    }
    registry.register("source_lag_seconds", "Time since a source's last complete poll without error", lag);
    registry.register("source_behind_bytes", "Unread bytes in a source's current file", bytes_behind);
    registry.register("source_skipped_records", "Malformed records since a source's first poll", skipped_records);
}
