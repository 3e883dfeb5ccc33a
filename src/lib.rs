//! Watches Slurm jobs and notifies people of what happened, why, and what to do.
//!
//! Data moves one way, and each stage is a module:
//!
//! ```text
//! source -> parse -> track -> inspect -> diagnose -> rule -> store -> deliver -> render -> notify
//! ```
//!
//! `pipeline` runs the stages from `track` to `rule`, and `daemon` is the service around them.

mod action;
mod chat;
mod cli;
mod config;
mod context;
mod daemon;
mod deliver;
mod diagnose;
mod group;
mod host;
mod inspect;
mod metrics;
mod model;
mod net;
mod notify;
mod parse;
mod pipeline;
mod render;
mod report;
mod rule;
mod service;
mod slurm;
mod source;
mod store;
mod subscription;
mod track;
mod user_process;
mod util;

pub use cli::main;

/// What the integration tests and the fuzzers use. It is not a stable interface.
#[doc(hidden)]
pub mod testing {
    pub use crate::chat::parse_command;
    pub use crate::config::{Config, Subscription};
    pub use crate::context::AppContext;
    pub use crate::diagnose::log::{
        Catalog, CatalogFile, ErrorSubject, LogExcerpt, find_unread_step_logs, mask_secrets,
    };
    pub use crate::diagnose::queue::{QueueAnalyzer, QueueRanking, list_node_limits};
    pub use crate::diagnose::{FailureHistory, diagnose_event, script};
    pub use crate::host::Clock;
    pub use crate::inspect::{LogResult, parse_modulefile, parse_spider_cache, serve_probe};
    pub use crate::model::indices::{compress_indices, count_indices, expand_indices};
    pub use crate::model::nodes::expand_node_list;
    pub use crate::model::scheduler::SchedulerState;
    pub use crate::model::{
        Cause, Diagnosis, Event, EventKind, Exit, Job, JobFiles, JobOutcome, PendingRequest, QuietHours, Schedule,
        Seconds, Snapshot, State, Timestamp, Visibility,
    };
    pub use crate::parse::details::{Details, DetailsListing};
    pub use crate::parse::limits::parse_limits;
    pub use crate::parse::mail_call::MailCall;
    pub use crate::parse::{
        CaptureReader, Item, ReaderCheckpoint, is_document, jobstats, parse_document, sacct, scheduler, squeue, usage,
        values,
    };
    pub use crate::pipeline::core::{diagnose_events, route_event, track_batch};
    pub use crate::render::{Message, MessageKind};
    pub use crate::rule::patterns::{Causes, Comparison, CountUnit, DurationUnit, Glob, Percentage, SignalUnit};
    pub use crate::source::capture::Pattern;
    pub use crate::track::{SnapshotBatch, Tracker, join_components};
    pub use crate::user_process::ProbeQuery;
    pub use crate::user_process::excerpt::{read_excerpt, search_excerpt};
    pub use crate::util::text::{format_duration, format_size, to_safe_json};
    pub use crate::util::values::PositiveDuration;
}
