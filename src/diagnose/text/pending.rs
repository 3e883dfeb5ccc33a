//! Text for a pending job.

use super::exit::format_exit;
use super::queue::apply_facts;
use super::{create_text, format_command};
use crate::diagnose::pending::{ReasonClass, Wait, list_failed_dependencies};
use crate::model::{Cause, DiagnosisText, Job, Timestamp};
use crate::util::text::{format_count, format_duration, quote_code};
use crate::util::time::MINUTE;

const STUCK_HINT: &str = "That normally takes minutes at most. If `squeue -j {id}` keeps showing the same, give the administrators the job's id.";
const RELEASE_HINT: &str = "Let it run with `scontrol release {id}`, or remove it with `{scancel} {id}`.";
const RESUBMIT_HINT: &str = "Cancel it with `{scancel} {id}` and submit a smaller request; `scontrol show partition` and `sacctmgr show qos` list the limits.";

pub fn describe_wait(wait: &Wait, job: &Job, at: Timestamp) -> DiagnosisText {
    let DiagnosisText { mut summary, hint } = apply_facts(describe_reason(wait.class, job), wait.class, job, at);
    match (wait.cause, &job.submission.dependency, job.format_reason()) {
        (Cause::Dependency, Some(dependency), _) => {
            summary += &format!(" Its dependency is {}.", quote_code(dependency))
        }
        (Cause::QueueWait, ..) | (.., None) => {}
        (.., Some(reason)) => summary += &format!(" Slurm's reason is {}.", quote_code(&reason)),
    }
    if let Some(elapsed) = wait.elapsed.filter(|&elapsed| elapsed >= MINUTE) {
        summary += &format!(" It has waited {}.", format_duration(elapsed));
    }
    if let Some(exit) = wait.previous_exit {
        summary += &format!(" Its previous run ended with {}.", format_exit(exit));
    }
    if let Some((start, delay)) = wait.estimated_start {
        summary += &format!(
            " Slurm's estimate of its start is {}, in {}; that changes as other jobs start and end.",
            job.format_local_time(start),
            format_duration(delay)
        );
    }
    let hint = if wait.may_be_stuck { STUCK_HINT } else { &hint };
    // Without `-t PD`, an array's id would cancel its running tasks too.
    let hint = hint.replace("{scancel}", if job.is_task_range() { "scancel -t PD" } else { "scancel" });
    create_text(summary, hint.replace("{id}", format_command("", job).trim_matches('`')))
}

/// Returns a sentence, without its full stop, that names the first failed dependency.
pub fn write_failed_dependency(job: &Job) -> String {
    match list_failed_dependencies(job).first() {
        Some(("afternotok", parent)) => {
            format!("Job {}, whose failure it waited for, did not fail", quote_code(parent))
        }
        Some((_, parent)) => format!("Job {}, which it depends on, did not succeed", quote_code(parent)),
        None => "A job that it depends on did not end as required".into(),
    }
}

fn describe_throttle(job: &Job) -> DiagnosisText {
    const HINT: &str = "Nothing: they start as others end.";
    let throttle = job.array_task_id.as_ref().and_then(|tasks| tasks.split_once('%')?.1.parse::<usize>().ok());
    let Some(throttle) = throttle else {
        let hint = format!(
            "{HINT} To remove the throttle, run `scontrol update JobId={} ArrayTaskThrottle=0`.",
            job.get_parent_id()
        );
        return create_text("Its array already runs as many tasks at once as its throttle allows.", hint);
    };
    let doubled = throttle.saturating_mul(2);
    create_text(
        format!(
            "Its array already runs {} at once, which is its throttle (`%{throttle}`).",
            format_count(throttle, "task")
        ),
        format!(
            "{HINT} To allow {doubled}, run `scontrol update JobId={} ArrayTaskThrottle={doubled}`.",
            job.get_parent_id()
        ),
    )
}

/// The hint has the placeholders `{id}` and `{scancel}`.
fn describe_reason(class: ReasonClass, job: &Job) -> DiagnosisText {
    use ReasonClass::*;
    let (summary, hint) = match class {
        Priority => (
            "Jobs with higher priority are ahead of it.",
            "Nothing: it will start by itself. `sprio -j {id}` shows its priority, and `squeue -t PD -S -p` its rank in the queue. A shorter `--time` or fewer resources can let it start sooner.",
        ),
        Resources => (
            "The resources that it needs are in use.",
            "Nothing: it will start by itself. `squeue --start -j {id}` shows the latest estimate.",
        ),
        BeginTime => (
            "Its earliest start time is in the future.",
            "Nothing: it will start by itself. To let it start now, run `scontrol update JobId={id} StartTime=now`.",
        ),
        DependencyNeverSatisfied => {
            let summary = format!("{}, so it will never start.", write_failed_dependency(job));
            let hint = "Cancel it with `{scancel} {id}` and submit it again once that job is fixed, or let it run regardless with `scontrol update JobId={id} Dependency=`.";
            return create_text(summary, hint);
        }
        Dependency => ("It depends on another job.", "Nothing: it will start when its dependency is met."),
        ArrayTaskLimit => return describe_throttle(job),
        ClusterResource => {
            ("A cluster-wide resource that it needs is in use.", "It can start when other jobs free that resource.")
        }
        Licenses => (
            "The licences that it needs are in use.",
            "Nothing: it will start when one is free. `scontrol show licenses` shows how many are.",
        ),
        HeldByUser => ("It is on hold, and will not start until it is released.", RELEASE_HINT),
        HeldByAdmin => ("An administrator has held it.", "Ask the administrators why: only they can release it."),
        LaunchFailureLimit => (
            "Its launch failed too often, and Slurm has held it.",
            "Give the administrators the job's id. Once the fault is fixed, run `scontrol release {id}`.",
        ),
        LaunchFailed => (
            "Its launch failed on its node, and Slurm has held it. That is usually the node's fault.",
            "Run `scontrol release {id}` to try again. If it is held again, tell the administrators.",
        ),
        EnvironmentFailed => (
            "Slurm could not load your login environment, and has held it.",
            "Look for something slow or interactive in your shell's start-up files, then run `scontrol release {id}`.",
        ),
        RequeuedOnHold => ("It was requeued on hold, and will not start until it is released.", RELEASE_HINT),
        Maintenance => (
            "It would overlap a maintenance window.",
            "It will start after the maintenance (`scontrol show reservation`). A `--time` that ends before it lets the job start now.",
        ),
        NodesBusy => (
            "Nodes that it needs are in use.",
            "It can start when they are free. If it names nodes with `--nodelist`, try without.",
        ),
        ResourceDisabled => (
            "A hierarchical resource that it asks for is disabled.",
            "It can start once the administrators enable the resource. `scontrol show licenses` shows its state.",
        ),
        PartitionCpuLimit => ("It asks for more CPUs than its partition allows, so it will not start.", RESUBMIT_HINT),
        NodesUnavailable => (
            "Nodes that it needs are down, drained or reserved.",
            "`sinfo -R` says why. It will start when they return; if it names nodes with `--nodelist`, try without.",
        ),
        PartitionNodesUnavailable => (
            "The nodes that it needs are down, drained, or busy with a partition of higher priority.",
            "Often they are only busy, and it will start by itself. `sinfo -R` lists the ones that are down.",
        ),
        PartitionClosed => ("Its partition is closed.", "It will start when the administrators reopen it."),
        ComponentUnavailable => {
            ("A part of the cluster that it needs is not available.", "Tell the administrators if this lasts.")
        }
        TimeLimitTooLong => (
            "It asks for more time than is allowed, so it will not start.",
            "Lower its `TimeLimit` with `scontrol update`, or use a partition or QOS that allows longer jobs; `scontrol show partition` and `sacctmgr show qos` list the limits.",
        ),
        PartitionNodeLimit => {
            ("It asks for a number of nodes that its partition does not allow, so it will not start.", RESUBMIT_HINT)
        }
        BadConstraints => (
            "No node of its partition fits its request, so it will not start.",
            "Compare the request with `sinfo -o \"%P %c %m %f %G\"`, then cancel it with `{scancel} {id}` and submit it again.",
        ),
        BelowQosMinimum => (
            "It asks for less than its QOS requires, so it will not start.",
            "Often a GPU was not asked for. `sacctmgr show qos` lists the minimum; cancel it with `{scancel} {id}` and submit it again.",
        ),
        PerJobLimit => ("It asks for more than one job may have, so it will not start.", RESUBMIT_HINT),
        AccountNotAllowed => (
            "Its account or QOS may not be used here, so it will not start.",
            "`sacctmgr show associations user=$USER` lists yours. Cancel it with `{scancel} {id}` and submit it with one of them.",
        ),
        InvalidReservation => (
            "Its reservation is gone or invalid, so it will not start.",
            "Cancel it with `{scancel} {id}` and submit it without `--reservation`.",
        ),
        Reservation => (
            "Its reservation has not begun, or is full.",
            "Nothing: it will start by itself. `scontrol show reservation` says when.",
        ),
        GroupRunMinutesLimit => (
            "Your group's running jobs have booked as much time as they may.",
            "It will start as they progress. A shorter `--time` can let it start sooner.",
        ),
        AllocationExhausted => (
            "Its account has used up its allocation.",
            "It will not start until the allocation is renewed. Ask the account's owner, or use another `--account`.",
        ),
        GroupLimit => (
            "Starting it would exceed a limit on what your group may use at once.",
            "It will start when the group's other jobs end, unless it alone is larger than the limit: `sacctmgr show qos` and `sacctmgr show associations` list the limits.",
        ),
        UserLimit => (
            "Starting it would exceed a limit on what you may use at once.",
            "It will start when your other jobs end, unless it alone is larger than the limit: `sacctmgr show qos` and `sacctmgr show associations` list the limits.",
        ),
        Transient => ("Slurm is getting ready for it.", "Nothing: it will start by itself."),
        Configuring => (
            "Its nodes are allocated, and are still booting or being prepared.",
            "It starts when they are ready. If that takes longer than a boot, give the administrators the job's id: `scontrol show node` shows their state.",
        ),
        Missing => {
            ("The record gives no reason.", "`squeue -j {id}` or `scontrol show job {id}` shows the current reason.")
        }
        Unrecognized => (
            "Its reason is not one of Slurm's usual ones.",
            "`man squeue` lists the reasons under JOB REASON CODES. If it is not there, ask the administrators.",
        ),
    };
    create_text(summary, hint)
}
