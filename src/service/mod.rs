//! Typed queries and commands on a watcher's store, each on behalf of a [`Principal`].

mod action_log;
mod actions;
mod client;
mod diagnosis;
mod format;
mod history;
mod jobs;
mod links;
mod log_tail;
mod lookup;
mod mutes;
mod outbox;
mod own_jobs;
mod principal;
mod request;
mod roles;
mod site_diagnoses;
mod status;
mod stored_diagnoses;

pub use action_log::ActionKind;
pub use actions::{ActionError, PlannedAction};
pub use diagnosis::{DiagnosisQuery, JobSelector};
pub use format::format_status;
pub use jobs::{JobList, JobSelection, ListQuery, ListedJob, MAX_LISTED_JOBS};
pub use links::{LinkError, look_up_user, redeem_link_code, remove_links};
pub use log_tail::LogTail;
pub use lookup::JobLookup;
pub use mutes::{
    MuteError, MuteOptions, MuteSelector, add_stored_mutes, describe_mute, parse_stored_mute, remove_stored_mutes,
};
pub use own_jobs::{JobError, JobTarget, OwnJobs};
pub use principal::Principal;
pub use request::{REQUEST_PATH, ServiceRequest};
pub use roles::RoleResolver;
pub use site_diagnoses::start_site_diagnoses;
pub use status::{ChatStatus, Status, load_status};
