//! The conditions of a rule, and their evaluation.

use super::patterns::{Canceller, Causes, Choice, Comparison, CountUnit, DurationUnit, Glob, Percentage, SignalUnit};
use super::requested;
use crate::model::{Cause, Event, EventKind, Job, Mismatch, Seconds, State, Text, Timestamp, nodes};
use crate::util::values::List;
use schemars::JsonSchema;
use serde::Deserialize;

/// The input of a rule: an event, or an active job that may produce one.
pub struct RuleInput<'a> {
    pub kind: EventKind,
    pub at: Timestamp,
    pub previous_state: Option<&'a State>,
    pub job: &'a Job,
    pub cause: Option<Cause>,
    /// Another task of its array started first.
    pub is_later_task: bool,
}

impl<'a> RuleInput<'a> {
    pub fn from_event(event: &'a Event, is_later_task: bool) -> Self {
        let Event { kind, at, previous_state, job, .. } = event;
        Self {
            kind: *kind,
            at: *at,
            previous_state: previous_state.as_ref(),
            job,
            cause: event.get_cause(),
            is_later_task,
        }
    }
}

/// All given keys must match. A list matches if any of its values does.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Conditions {
    /// The kinds of event to match.
    pub on: Option<List<Choice<EventKind>>>,
    /// Slurm's state.
    pub state: Option<List<Choice<State>>>,
    /// The state before this event.
    pub previous_state: Option<List<Choice<State>>>,
    /// Slurm's reason, with or without its detail.
    pub reason: Option<List<Glob>>,
    pub exit_code: Option<List<Comparison<CountUnit>>>,
    pub signal: Option<List<Comparison<SignalUnit>>>,
    /// The diagnosed cause. `*` matches any cause.
    pub cause: Option<List<Causes>>,
    /// A job's id. An array's id matches all its tasks.
    pub job: Option<List<Glob>>,
    pub job_name: Option<List<Glob>>,
    pub user: Option<List<Glob>>,
    pub account: Option<List<Glob>>,
    pub partition: Option<List<Glob>>,
    pub qos: Option<List<Glob>>,
    /// Any of the job's nodes.
    pub node: Option<List<Glob>>,
    pub cluster: Option<List<Glob>>,
    pub comment: Option<List<Glob>>,
    pub gpus: Option<List<Comparison<CountUnit>>>,
    pub run_time: Option<List<Comparison<DurationUnit>>>,
    /// Time in the queue since it became eligible.
    pub waited: Option<List<Comparison<DurationUnit>>>,
    /// The percentage of its time limit that the job has used.
    pub time_used: Option<List<Comparison<Percentage>>>,
    /// The percentage of its memory limit that the job has used.
    pub memory_used: Option<List<Comparison<Percentage>>>,
    /// Time since its logs were last written to.
    pub silent_for: Option<List<Comparison<DurationUnit>>>,
    /// Time for which its GPUs have shown no utilization.
    pub gpu_idle_for: Option<List<Comparison<DurationUnit>>>,
    /// Whether it is an `srun` or `salloc` job.
    pub interactive: Option<bool>,
    pub cancelled_by: Option<List<Choice<Canceller>>>,
    /// Whether the job requested this event with `--mail-type`.
    pub requested: Option<bool>,
    /// Conditions that prevent a match if all of them match. In a list of such tables, any one prevents it.
    #[serde(default, deserialize_with = "crate::util::values::deserialize_tables")]
    #[schemars(with = "Option<List<Conditions>>")]
    pub unless: Vec<Conditions>,
}

fn check_key(key: &'static str, is_match: bool) -> Result<(), Mismatch> {
    if is_match { Ok(()) } else { Err(Mismatch::Condition(Text::from_static_str(key))) }
}

/// An absent key always matches.
fn match_any<T>(
    key: &'static str,
    expected: &Option<List<T>>,
    matches: impl FnMut(&T) -> bool,
) -> Result<(), Mismatch> {
    check_key(key, expected.as_ref().is_none_or(|expected| expected.iter().any(matches)))
}

fn match_text(key: &'static str, expected: &Option<List<Glob>>, value: Option<&str>) -> Result<(), Mismatch> {
    match_any(key, expected, |glob| value.is_some_and(|value| glob.matches(value)))
}

/// A comparison with an unknown `value` is false.
fn match_number<U>(
    key: &'static str,
    expected: &Option<List<Comparison<U>>>,
    value: Option<f64>,
) -> Result<(), Mismatch> {
    match_any(key, expected, |comparison| value.is_some_and(|value| comparison.matches_value(value)))
}

impl Conditions {
    /// Whether a key refers to a measurement that changes while the job runs.
    pub(super) fn has_usage_condition(&self) -> bool {
        self.time_used.is_some()
            || self.memory_used.is_some()
            || self.silent_for.is_some()
            || self.gpu_idle_for.is_some()
    }

    /// Returns the first key that does not match as the error.
    pub(super) fn evaluate_facts(&self, input: &RuleInput) -> Result<(), Mismatch> {
        let job = input.job;
        if self.on.as_ref().is_some_and(|kinds| !kinds.contains(&Choice(input.kind))) {
            return Err(Mismatch::On);
        }
        match_any("state", &self.state, |Choice(state)| match state {
            State::Requeued => input.kind == EventKind::Requeued,
            State::Pending => job.state.get_phase() == state.get_phase(),
            _ => job.state == *state,
        })?;
        match_any("previous_state", &self.previous_state, |state| input.previous_state == Some(&state.0))?;
        match_any("reason", &self.reason, |glob| {
            let reason = job.reason.as_deref().unwrap_or("None");
            glob.matches(reason)
                || job.get_reason_code().is_some_and(|code| glob.matches(code))
                || glob.matches(&reason.replace('_', " "))
        })?;
        match_number("exit_code", &self.exit_code, job.outcome.exit.map(|exit| exit.code.into()))?;
        match_number("signal", &self.signal, job.outcome.exit.map(|exit| exit.signal.into()))?;
        match_any("cause", &self.cause, |causes| input.cause.is_some_and(|cause| causes.contains_cause(cause)))?;
        match_any("job", &self.job, |glob| job.has_matching_id(|id| glob.matches(id)))?;
        match_any("job_name", &self.job_name, |glob| job.has_matching_name(|name| glob.matches(name)))?;
        match_text("user", &self.user, job.user.as_deref())?;
        match_text("account", &self.account, job.submission.account.as_deref())?;
        // A pending job may list several partitions.
        match_any("partition", &self.partition, |glob| {
            job.submission.partition.iter().flat_map(|list| list.split(',')).any(|partition| glob.matches(partition))
        })?;
        match_text("qos", &self.qos, job.submission.qos.as_deref())?;
        match_any("node", &self.node, |glob| {
            job.allocation.nodes.iter().flat_map(|list| nodes::expand_node_list(list)).any(|node| glob.matches(&node))
        })?;
        match_text("cluster", &self.cluster, job.cluster.as_deref())?;
        match_text("comment", &self.comment, job.submission.comment.as_deref())?;
        match_number("gpus", &self.gpus, job.allocation.gpus.map(f64::from))?;
        match_number("run_time", &self.run_time, job.times.run_time.map(Seconds::as_f64))?;
        match_number("waited", &self.waited, job.get_queue_wait(input.at).map(Seconds::as_f64))?;
        match_number("time_used", &self.time_used, job.get_time_fraction())?;
        match_number("memory_used", &self.memory_used, job.get_memory_fraction())?;
        match_number("silent_for", &self.silent_for, job.files.silent_for.map(Seconds::as_f64))?;
        match_number("gpu_idle_for", &self.gpu_idle_for, job.get_gpu_idle_time().map(Seconds::as_f64))?;
        let is_interactive = job.submission.batch == Some(false);
        check_key("interactive", self.interactive.is_none_or(|expected| expected == is_interactive))?;
        match_any("cancelled_by", &self.cancelled_by, |canceller| {
            job.is_cancelled_by_owner() == Some(canceller.0 == Canceller::Owner)
        })?;
        check_key("requested", self.requested.is_none_or(|expected| expected == requested::is_requested(input)))?;
        if self.unless.iter().any(|exception| exception.evaluate_facts(input).is_ok()) {
            Err(Mismatch::Unless)
        } else {
            Ok(())
        }
    }
}
