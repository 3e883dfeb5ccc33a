//! The model that every stage shares: a job as Slurm describes it, and its events.

mod diagnosis;
mod event;
mod gpu;
pub mod indices;
mod job;
mod mail;
pub mod nodes;
mod parts;
pub mod paths;
mod queue;
mod reason;
mod route;
mod schedule;
pub mod scheduler;
mod snapshot;
mod state;
mod summary;
mod visibility;

pub use crate::util::text::Text;
pub use crate::util::time::{Seconds, Timestamp};
pub use diagnosis::{Advice, AdviceKind, Cause, Diagnosis, DiagnosisText, Evidence, Finding, FindingKind, Location};
pub use event::{Event, EventKind, WarningKind};
pub use gpu::{FULL_UTILIZATION, GpuSamples, GpuUsage, JobstatsSummary};
pub use job::{Job, Trust, get_parent_id};
pub use mail::{Mail, MailTypes};
pub use parts::{Allocation, JobFiles, JobOutcome, JobTimes, LogStatus, ResourceUsage, Submission};
pub use queue::{
    BlockedJobs, DependencyRoot, Limit, LimitConflict, LimitHolder, LimitScope, Measure, NodeGroup, NodeOutage,
    PartitionRule, PendingRequest, QueueFacts, QueuePosition, ReservationWindow,
};
pub use route::{Audience, GroupingPolicy, Mismatch, Recipient, Route, RuleEvaluation};
pub use schedule::{InvalidSchedule, QuietHours, Schedule};
pub use snapshot::Snapshot;
pub use state::{Exit, Phase, State};
pub use summary::Summary;
pub use visibility::{Visibility, VisibleEvent};

/// Like `format!`, but returns a [`Text`].
macro_rules! format_text {
    ($($arguments:tt)*) => { lean_string::ToLeanString::to_lean_string(&format_args!($($arguments)*)) };
}
pub(crate) use format_text;
