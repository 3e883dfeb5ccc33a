//! The watcher's counters and health flags. `daemon::monitoring` serves them.

use crate::model::{Cause, Event, EventKind};
use crate::util::text::{sanitize_text, truncate_text};
use foldhash::HashSet;
use prometheus_client::metrics::{counter::Counter, family::Family};
use prometheus_client::registry::Registry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Minimum time between two notifications to systemd's watchdog.
const WATCHDOG_INTERVAL: Duration = Duration::from_millis(500);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// A capture can name any partition, so further ones share the label `other`.
const MAX_PARTITIONS: usize = 200;

type LabeledCounter = Family<[(&'static str, &'static str); 1], Counter>;

/// Values of the `result` label of `jobherald_deliveries`.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum DeliveryLabel {
    Sent,
    Retry,
    GivenUp,
}

/// Values of the `result` label of `jobherald_chat_requests`.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ChatRequestLabel {
    Ok,
    Refused,
    Duplicate,
}

#[derive(Default)]
pub struct Metrics {
    events: LabeledCounter,
    undiagnosed_failures: Counter,
    job_failures: Family<[(&'static str, String); 2], Counter>,
    partitions: Mutex<HashSet<String>>,
    deliveries: LabeledCounter,
    chat_requests: LabeledCounter,
    /// The end of the main loop's last iteration.
    last_heartbeat_at: Mutex<Option<Instant>>,
    is_store_unwritable: AtomicBool,
}

impl Metrics {
    pub fn count_event(&self, event: &Event) {
        self.events.get_or_create(&[("event", event.kind.as_str())]).inc();
        if event.kind == EventKind::Failed && event.get_cause() == Some(Cause::Unknown) {
            self.undiagnosed_failures.inc();
        }
        if event.is_failure() {
            let cause = event.get_cause().unwrap_or(Cause::Unknown).as_str();
            let partition = self.get_partition_label(event.job.submission.partition.as_deref().unwrap_or_default());
            self.job_failures.get_or_create(&[("cause", cause.into()), ("partition", partition)]).inc();
        }
    }

    fn get_partition_label(&self, partition: &str) -> String {
        let label = escape_label(&truncate_text(partition, 64));
        let mut partitions = self.partitions.lock().unwrap_or_else(PoisonError::into_inner);
        if partitions.len() < MAX_PARTITIONS {
            partitions.insert(label.clone());
        }
        if partitions.contains(&label) { label } else { "other".into() }
    }

    pub fn count_delivery(&self, result: DeliveryLabel) {
        self.deliveries.get_or_create(&[("result", result.into())]).inc();
    }

    pub fn count_chat_request(&self, result: ChatRequestLabel) {
        self.chat_requests.get_or_create(&[("result", result.into())]).inc();
    }

    /// Notifies systemd's watchdog regardless of `is_store_writable`, because a restart does not fix a full disk.
    pub fn record_heartbeat(&self, is_store_writable: bool) {
        self.is_store_unwritable.store(!is_store_writable, Ordering::Relaxed);
        let mut last_heartbeat_at = self.last_heartbeat_at.lock().unwrap_or_else(PoisonError::into_inner);
        if last_heartbeat_at.is_none_or(|time| time.elapsed() >= WATCHDOG_INTERVAL) {
            *last_heartbeat_at = Some(Instant::now());
            let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
        }
    }

    pub fn is_stalled(&self) -> bool {
        let last_heartbeat_at = self.last_heartbeat_at.lock().unwrap_or_else(PoisonError::into_inner);
        last_heartbeat_at.is_some_and(|time| time.elapsed() > STALL_TIMEOUT)
    }

    pub fn is_store_unwritable(&self) -> bool {
        self.is_store_unwritable.load(Ordering::Relaxed)
    }

    pub fn register_counters(&self, registry: &mut Registry) {
        registry.register("events", "Events by kind", self.events.clone());
        registry.register(
            "undiagnosed_failures",
            "Failed jobs whose cause is unknown",
            self.undiagnosed_failures.clone(),
        );
        registry.register("job_failures", "Failed jobs by cause and partition", self.job_failures.clone());
        registry.register("deliveries", "Send attempts by result", self.deliveries.clone());
        registry.register("chat_requests", "Chat commands and clicks by result", self.chat_requests.clone());
    }
}

/// The encoder does not escape label values.
pub fn escape_label(value: &str) -> String {
    sanitize_text(value).replace(['"', '\\'], "_")
}
