//! Totals of failures, waits and resource usage. Reports from the store, reports from `sacct` and digests share this code.

mod builder;
mod errors;
mod record;
mod signature;
mod totals;

pub use builder::{Report, ReportBuilder, ReportRow, UsageGroups, UsageKey};
pub use errors::{ErrorCount, JobError};
pub use record::{JobOwner, JobRecord, ResourceUse, RunOutcome};
pub use signature::ErrorSignature;
pub use totals::{ResourceTotals, UsageTotals, WAIT_BUCKET_NAMES};
