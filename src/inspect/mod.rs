//! Gathers the facts that a job's record does not hold, from its owner's files.

mod fixes;
mod inspection;
mod log_writers;
mod logs;
mod mounts;
mod probes;
mod scheduler;
mod script;

pub use log_writers::{LogWriters, SharedLog, WriterList};
pub use logs::{LogAccess, LogResult, LogTask, ReadPurpose, ReadSettings};
pub use probes::{parse_modulefile, parse_spider_cache, serve_probe};
pub use scheduler::LogScheduler;
pub use script::{ScriptAccess, SuccessKey, SuccessStore};
