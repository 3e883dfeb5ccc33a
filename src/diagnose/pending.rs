//! Classifies why a job is pending. Reasons are matched by pattern, because their names vary between Slurm versions.

use crate::model::{Cause, Exit, Job, Seconds, State, Timestamp};

/// A job with a transient reason that has waited longer than this may be stuck.
const MAX_TRANSIENT_WAIT: Seconds = Seconds::minutes(30);

/// A set of Slurm's reasons that share one explanation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasonClass {
    Priority,
    Resources,
    BeginTime,
    DependencyNeverSatisfied,
    Dependency,
    ArrayTaskLimit,
    ClusterResource,
    Licenses,
    HeldByUser,
    HeldByAdmin,
    LaunchFailureLimit,
    LaunchFailed,
    EnvironmentFailed,
    RequeuedOnHold,
    Maintenance,
    NodesBusy,
    ResourceDisabled,
    PartitionCpuLimit,
    NodesUnavailable,
    PartitionNodesUnavailable,
    PartitionClosed,
    ComponentUnavailable,
    TimeLimitTooLong,
    PartitionNodeLimit,
    BadConstraints,
    BelowQosMinimum,
    PerJobLimit,
    AccountNotAllowed,
    InvalidReservation,
    Reservation,
    GroupRunMinutesLimit,
    AllocationExhausted,
    GroupLimit,
    UserLimit,
    /// Normally lasts seconds or minutes.
    Transient,
    Configuring,
    /// Accounting does not record why a job is pending.
    Missing,
    Unrecognized,
}

impl ReasonClass {
    pub fn to_cause(self) -> Cause {
        match self {
            Self::Priority
            | Self::Resources
            | Self::BeginTime
            | Self::ArrayTaskLimit
            | Self::ClusterResource
            | Self::Licenses
            | Self::NodesBusy
            | Self::Reservation
            | Self::Transient
            | Self::Configuring
            | Self::Missing => Cause::QueueWait,
            Self::DependencyNeverSatisfied
            | Self::PartitionCpuLimit
            | Self::TimeLimitTooLong
            | Self::PartitionNodeLimit
            | Self::BadConstraints
            | Self::BelowQosMinimum
            | Self::PerJobLimit
            | Self::AccountNotAllowed
            | Self::InvalidReservation => Cause::NeverStarts,
            Self::Dependency => Cause::Dependency,
            Self::HeldByUser
            | Self::HeldByAdmin
            | Self::LaunchFailureLimit
            | Self::LaunchFailed
            | Self::EnvironmentFailed
            | Self::RequeuedOnHold => Cause::Held,
            Self::Maintenance
            | Self::ResourceDisabled
            | Self::NodesUnavailable
            | Self::PartitionNodesUnavailable
            | Self::PartitionClosed
            | Self::ComponentUnavailable => Cause::NodesUnavailable,
            Self::GroupRunMinutesLimit | Self::AllocationExhausted | Self::GroupLimit | Self::UserLimit => {
                Cause::QueueLimit
            }
            Self::Unrecognized => Cause::Unknown,
        }
    }
}

/// The first match wins. A pattern is a lower-case prefix, optionally followed by `*` and a later substring.
/// A final `$` anchors the end, so that a free-text reason does not match the code that it starts with.
const REASON_PATTERNS: &[(ReasonClass, &[&str])] = &[
    (ReasonClass::Priority, &["priority$"]),
    (ReasonClass::Resources, &["resources$"]),
    (ReasonClass::BeginTime, &["begintime$"]),
    (ReasonClass::DependencyNeverSatisfied, &["dependencyneversatisfied"]),
    (ReasonClass::Dependency, &["dependency$"]),
    (ReasonClass::ArrayTaskLimit, &["jobarraytasklimit"]),
    (ReasonClass::ClusterResource, &["burstbufferresources", "maxpoweredupnodes"]),
    (ReasonClass::Licenses, &["licenses"]),
    (ReasonClass::HeldByUser, &["jobhelduser"]),
    (ReasonClass::HeldByAdmin, &["jobheldadmin"]),
    (ReasonClass::LaunchFailureLimit, &["jobholdmaxrequeue", "launch_failure_limit"]),
    (ReasonClass::LaunchFailed, &["launch_failed"]),
    (ReasonClass::EnvironmentFailed, &["user_env_retrieval_failed"]),
    (ReasonClass::RequeuedOnHold, &["job_requeued_in"]),
    (ReasonClass::Maintenance, &["reqnodenotavail*reserved_for_maintenance"]),
    (ReasonClass::NodesBusy, &["reqnodenotavail*unavailablenodes:$"]),
    (ReasonClass::ResourceDisabled, &["hresdisabled"]),
    (ReasonClass::PartitionCpuLimit, &["partitioncpulimit"]),
    (ReasonClass::NodesUnavailable, &["reqnodenotavail"]),
    (ReasonClass::PartitionNodesUnavailable, &["nodes_required_for_job"]),
    (ReasonClass::PartitionClosed, &["partitiondown", "partitioninactive"]),
    (
        ReasonClass::ComponentUnavailable,
        &["nodedown", "frontenddown", "powernotavail", "powerreserved", "burstbufferoperation"],
    ),
    (ReasonClass::TimeLimitTooLong, &["partitiontimelimit", "assocmaxwall", "qosmaxwall"]),
    (ReasonClass::PartitionNodeLimit, &["partitionnodelimit"]),
    (ReasonClass::BadConstraints, &["partitionconfig", "badconstraints", "constraints"]),
    (ReasonClass::BelowQosMinimum, &["qosmin"]),
    (
        ReasonClass::PerJobLimit,
        &[
            "maxmemperlimit",
            "assocmax*perjob",
            "qosmax*perjob",
            "assocmax*pernode",
            "qosmax*pernode",
            "job_is_at_or_exceeds",
        ],
    ),
    (
        ReasonClass::AccountNotAllowed,
        &[
            "invalidaccount",
            "invalidqos",
            "qosnotallowed",
            "accountnotallowed",
            "accountingpolicy",
            "job's_qos",
            "job's_account",
            "uid_",
        ],
    ),
    (
        ReasonClass::InvalidReservation,
        &["reservationdeleted", "reservationinvalid", "reservation_*deleted", "reservation_*invalid"],
    ),
    (ReasonClass::Reservation, &["reservation$"]),
    (ReasonClass::GroupRunMinutesLimit, &["assocgrp*runmin", "qosgrp*runmin"]),
    (
        ReasonClass::AllocationExhausted,
        &["assocgrp*min", "qosgrp*min", "assocgrpwall", "qosgrpwall", "qosusagethreshold"],
    ),
    (ReasonClass::GroupLimit, &["assocgrp", "qosgrp", "max*peraccount"]),
    (ReasonClass::UserLimit, &["assoc", "qos", "max*peruser"]),
    (
        ReasonClass::Transient,
        &[
            "prolog$",
            "cleaning$",
            "scheddefer",
            "burstbufferstagein",
            "fedjoblock",
            "mpiportsbusy",
            "nvidiaimexchannels",
        ],
    ),
];

/// The state of a pending job at one time.
pub struct Wait {
    pub class: ReasonClass,
    pub cause: Cause,
    pub elapsed: Option<Seconds>,
    /// The exit status of the previous run, if that failed.
    pub previous_exit: Option<Exit>,
    /// Slurm's estimate of the start time, and the time until then.
    pub estimated_start: Option<(Timestamp, Seconds)>,
    /// The reason is transient, and the wait is long. The record does not show when the reason was set.
    pub may_be_stuck: bool,
}

pub fn classify_wait(job: &Job, at: Timestamp) -> Wait {
    let class = classify_reason(job);
    let cause = get_pending_cause(job);
    let elapsed = job.get_queue_wait(at);
    // The pending record of a requeued job retains the exit status of its last run.
    let is_requeued = job.submission.cron == Some(true) || job.state == State::SpecialExit;
    let previous_exit =
        if is_requeued { job.outcome.previous_exit.or(job.outcome.exit) } else { job.outcome.previous_exit };
    // A held or unschedulable job retains a stale start time.
    let will_start = !matches!(cause, Cause::NeverStarts | Cause::Held);
    let start = if will_start { job.times.start } else { None };
    let is_transient = match job.reason.as_deref().and_then(match_reason) {
        Some(ReasonClass::Transient) => true,
        Some(ReasonClass::BeginTime) => job.times.eligible.is_some_and(|eligible| eligible <= at),
        _ => false,
    };
    Wait {
        class,
        cause,
        elapsed,
        previous_exit: previous_exit.filter(|exit| !exit.is_success()),
        estimated_start: start.filter(|&start| start > at).map(|start| (start, start - at)),
        may_be_stuck: is_transient && cause == Cause::QueueWait && elapsed > Some(MAX_TRANSIENT_WAIT),
    }
}

/// Slurm shows only the first obstacle that it finds, so the scheduler's facts take precedence over the reason.
pub fn get_pending_cause(job: &Job) -> Cause {
    match &job.queue_facts {
        Some(facts) if facts.is_unschedulable() => Cause::NeverStarts,
        _ => classify_reason(job).to_cause(),
    }
}

pub(super) fn classify_reason(job: &Job) -> ReasonClass {
    match (&job.state, job.reason.as_deref()) {
        (State::Configuring, _) => ReasonClass::Configuring,
        (State::RequeueHold | State::SpecialExit, _) => ReasonClass::RequeuedOnHold,
        (State::ResvDelHold, _) => ReasonClass::InvalidReservation,
        (_, None) => ReasonClass::Missing,
        (_, Some(reason)) => match match_reason(reason) {
            Some(class) => class,
            // After a requeue, the record briefly retains the reason of the last run.
            None if job.restarts > Some(0) && is_failure_reason(reason) => ReasonClass::Missing,
            None => ReasonClass::Unrecognized,
        },
    }
}

fn is_failure_reason(reason: &str) -> bool {
    let reason = reason.to_ascii_lowercase();
    ["nonzeroexitcode", "raisedsignal", "timelimit", "outofmemory", "joblaunchfailure"]
        .iter()
        .any(|prefix| reason.starts_with(prefix))
}

pub(super) fn match_reason(reason: &str) -> Option<ReasonClass> {
    let reason = reason.to_ascii_lowercase();
    let (class, _) =
        REASON_PATTERNS.iter().find(|(_, patterns)| patterns.iter().any(|pattern| is_match(pattern, &reason)))?;
    Some(*class)
}

fn is_match(pattern: &str, reason: &str) -> bool {
    let (prefix, substring) = pattern.split_once('*').unwrap_or((pattern, ""));
    match (prefix.strip_suffix('$'), substring.strip_suffix('$')) {
        (Some(code), _) => reason == code,
        (_, Some(suffix)) => reason.starts_with(prefix) && reason.ends_with(suffix),
        _ => reason.strip_prefix(prefix).is_some_and(|rest| rest.contains(substring)),
    }
}

/// Returns the type and job id of each dependency that can no longer be met. Old Slurm versions do not mark them, so all are returned.
pub fn list_failed_dependencies(job: &Job) -> Vec<(&str, &str)> {
    let dependencies = job.submission.dependency.as_deref().unwrap_or_default().split([',', '?']);
    dependencies
        .filter(|dependency| !dependency.contains("(unfulfilled)"))
        .filter_map(|dependency| dependency.split_once(':'))
        .filter_map(|(kind, rest)| Some((kind, rest.split(['(', '+']).next()?.trim_end_matches("_*"))))
        .take(5)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_documented_reason_has_its_cause() {
        let expected = [
            (
                Cause::QueueWait,
                "ReqNodeNotAvail,_UnavailableNodes: Priority Resources BeginTime Prolog Cleaning SchedDefer Licenses Reservation JobArrayTaskLimit BurstBufferStageIn FedJobLock MaxPoweredUpNodes",
            ),
            (Cause::Dependency, "Dependency"),
            (
                Cause::QueueLimit,
                "AssocGrpCpuLimit QOSGrpGRES AssocGrpCPURunMinutesLimit QOSMaxJobsPerUserLimit QOSMaxCpuPerUserLimit AssocMaxJobsLimit MaxGRESPerAccount MaxCpuRunMinsPerUser AssociationJobLimit QOSResourceLimit AssocGrpBillingMinutes AssocGrpCPUMinsLimit QOSGrpWallLimit QOSUsageThreshold",
            ),
            (
                Cause::NeverStarts,
                "DependencyNeverSatisfied PartitionTimeLimit PartitionNodeLimit PartitionCpuLimit Reservation_course_is_invalid PartitionConfig BadConstraints MaxMemPerLimit AssocMaxCpuPerJobLimit QOSMaxMemoryPerNode QOSMaxCpuMinutesPerJobLimit QOSMaxWallDurationPerJobLimit QOSMinGRES InvalidAccount QOSNotAllowed ReservationDeleted Job's_QOS_not_permitted_to_use uid_5_not_in_group_permitted",
            ),
            (
                Cause::Held,
                "JobHeldUser JobHeldAdmin JobHoldMaxRequeue launch_failed_requeued_held user_env_retrieval_failed_requeued_held job_requeued_in_special_exit_state",
            ),
            (
                Cause::NodesUnavailable,
                "HRESDisabled PartitionDown PartitionInactive ReqNodeNotAvail ReqNodeNotAvail,_UnavailableNodes:n1 Nodes_required_for_job_are_DOWN,_DRAINED",
            ),
            (Cause::Unknown, "SomethingNew Prolog_failed Reservation_x_is_odd"),
        ];
        for (cause, reasons) in expected {
            for reason in reasons.split(' ') {
                assert_eq!(
                    get_pending_cause(&Job { reason: Some(reason.into()), ..Job::default() }),
                    cause,
                    "{reason}"
                );
            }
        }
    }
}
