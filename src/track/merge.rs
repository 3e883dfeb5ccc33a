//! A run keeps what earlier snapshots showed: accounting has no mail settings, and an ended job no memory sample.

use crate::model::{Allocation, Job, JobFiles, JobOutcome, JobTimes, Mail, ResourceUsage, Submission, Trust};

/// Copies each missing `fill` field of `target` from `source`, and evaluates to whether any was copied.
/// The pattern has no `..`, so a new field does not compile until it is listed in `fill` or `skip`.
macro_rules! fill_fields {
    ($type:ident, $target:expr, $source:expr, fill: [$($field:ident),*], skip: [$($skipped:ident),*]) => {{
        let $type { $($field,)* $($skipped: _,)* } = $source;
        $(fill_field(&mut $target.$field, $field))|*
    }};
}

fn fill_field<T: Clone>(target: &mut Option<T>, source: &Option<T>) -> bool {
    let is_missing = target.is_none() && source.is_some();
    if is_missing {
        target.clone_from(source);
    }
    is_missing
}

/// Copies the fields that `job` lacks from `other`. Returns whether any of them can affect a rule.
pub fn fill_missing_fields(job: &mut Job, other: &Job) -> bool {
    let Job {
        components,
        name,
        user,
        restarts,
        mail,
        trust,
        submission,
        files,
        outcome,
        times,
        allocation,
        usage,
        // These identify the job, or describe one snapshot only.
        cluster: _,
        id: _,
        array_job_id: _,
        array_task_id: _,
        is_single_task_query: _,
        het_job_id: _,
        uid: _,
        state: _,
        reason: _,
        extra: _,
        request: _,
        queue_facts: _,
    } = other;
    // A log path that only a capture gave has the trust level of that capture.
    if job.files.stdout.is_none() && files.stdout.is_some() || job.files.stderr.is_none() && files.stderr.is_some() {
        job.trust = job.trust.min(*trust);
    }
    fill_field(&mut job.components, components)
        | fill_field(&mut job.name, name)
        | fill_field(&mut job.user, user)
        | fill_field(&mut job.restarts, restarts)
        | fill_mail(&mut job.mail, mail.as_ref())
        | fill_submission(&mut job.submission, submission)
        | fill_files(&mut job.files, files)
        | fill_outcome(&mut job.outcome, outcome)
        | fill_times(&mut job.times, times)
        | fill_allocation(&mut job.allocation, allocation)
        | fill_usage(&mut job.usage, usage)
}

fn fill_submission(submission: &mut Submission, other: &Submission) -> bool {
    fill_fields!(Submission, submission, other,
        fill: [
            name_at_start, account, partition, qos, comment, command, dependency, kill_on_invalid_dependency, batch, cron
        ],
        skip: [])
}

fn fill_files(files: &mut JobFiles, other: &JobFiles) -> bool {
    fill_fields!(JobFiles, files, other, fill: [work_dir, stdout, stderr, silent_for], skip: [crash_cause, log_status])
}

fn fill_outcome(outcome: &mut JobOutcome, other: &JobOutcome) -> bool {
    // The flag qualifies `exit`, so it is copied only with it.
    if outcome.exit.is_none() {
        outcome.exit_may_be_cut = other.exit_may_be_cut;
    }
    fill_fields!(JobOutcome, outcome, other,
        fill: [exit, derived_exit, previous_exit, cancelled_by, failed_node],
        skip: [exit_may_be_cut, superseded, requeued_as])
}

fn fill_times(times: &mut JobTimes, other: &JobTimes) -> bool {
    fill_fields!(JobTimes, times, other, fill: [submit, run_time, time_limit], skip: [eligible, start, end, utc_offset])
}

fn fill_allocation(allocation: &mut Allocation, other: &Allocation) -> bool {
    fill_fields!(Allocation, allocation, other,
        fill: [nodes, batch_host, node_count, task_count, cpus, gpus, gpu_type, memory],
        skip: [])
}

fn fill_usage(usage: &mut ResourceUsage, other: &ResourceUsage) -> bool {
    // The flag qualifies `peak_memory`, so it is copied only with it.
    if usage.peak_memory.is_none() {
        usage.peak_memory_is_upper_bound = other.peak_memory_is_upper_bound;
    }
    usage.sampled_memory = usage.sampled_memory.max(other.sampled_memory);
    if let (Some(gpu), Some(other)) = (&mut usage.gpu, &other.gpu) {
        gpu.merge_from(other);
    }
    fill_fields!(ResourceUsage, usage, other,
        fill: [peak_memory, node_peak_memory, measured_node_count, cpu_time, gpu],
        skip: [peak_memory_is_upper_bound, sampled_memory])
}

/// Slurm clears a time-limit warning's bit once it has sent it, so every bit ever seen is kept.
fn fill_mail(mail: &mut Option<Mail>, other: Option<&Mail>) -> bool {
    let Some(other) = other else { return false };
    let Some(mail) = mail else {
        *mail = Some(other.clone());
        return true;
    };
    let types = mail.types | other.types;
    let takes_address = other.user.is_some() && (mail.user.is_none() || other.confirmed && !mail.confirmed);
    if takes_address {
        mail.user.clone_from(&other.user);
        mail.confirmed = other.confirmed;
    }
    std::mem::replace(&mut mail.types, types) != types || takes_address
}

/// The fields that a job's next run, or an array's task, inherits.
pub fn copy_inherited_fields(job: &Job) -> Job {
    Job {
        name: job.name.clone(),
        user: job.user.clone(),
        mail: job.mail.clone(),
        state: job.state.clone(),
        trust: Trust::Slurm,
        submission: Submission {
            comment: job.submission.comment.clone(),
            command: job.submission.command.clone(),
            batch: job.submission.batch,
            cron: job.submission.cron,
            ..Submission::default()
        },
        ..Job::default()
    }
}

/// Whether `new` differs from `old` in a field that must be stored. Elapsed time is not one.
pub fn has_stored_change(old: &Job, new: &Job) -> bool {
    macro_rules! has_changed_field {
        ($($($path:ident).+),*) => { $(old.$($path).+ != new.$($path).+)||* };
    }
    has_changed_field! {
        state, array_task_id, id, name, mail, submission.comment, submission.partition, submission.cron,
        times.time_limit, files.stdout, files.silent_for, allocation.nodes, usage.sampled_memory,
        usage.gpu
    }
}
