//! The variables of one event and its job.

use super::{format_job_id, format_url, get_max_line_length, grammar, to_trusted_value};
use crate::diagnose::is_fixed_by_rerun;
use crate::model::{AdviceKind, Evidence, Job, Location, Seconds, State, Timestamp, VisibleEvent};
use crate::render::Detail;
use crate::render::document::ERROR_LINE_MARKER;
use crate::render::stats::EventOutcome;
use crate::util::text::{sanitize_text, truncate_text};
use minijinja::value::{Object, Serde};
use minijinja::{Value, context};
use std::sync::Arc;

#[derive(Debug)]
pub struct EventView {
    event: Arc<VisibleEvent>,
    job: Value,
    detail: Detail,
}

impl EventView {
    pub fn create_value(event: &Arc<VisibleEvent>, detail: Detail) -> Value {
        let job = Value::from_object(JobView { event: event.clone(), component: None });
        Value::from_object(Self { event: event.clone(), job, detail })
    }
}

impl Object for EventView {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        let diagnosis = self.event.diagnosis.as_ref();
        let get_headline = || diagnosis.map(|diagnosis| diagnosis.summary.headline());
        let get_evidence = || {
            diagnosis
                .and_then(|diagnosis| diagnosis.evidence.as_ref())
                .or(self.event.log_error.as_ref())
                .or(self.event.last_output.as_ref())
        };
        Some(match key {
            "job" => self.job.clone(),
            "event" => self.event.kind.as_str().into(),
            "outcome" => <&str>::from(EventOutcome::from_event(&self.event)).into(),
            "cause" => diagnosis.map(|diagnosis| diagnosis.cause.as_str()).into(),
            "verdict" => get_headline().map(to_trusted_value).into(),
            "clause" => get_headline().map(|headline| to_trusted_value(&grammar::to_clause(headline))).into(),
            "predicate" => get_headline().and_then(grammar::extract_predicate).map(to_trusted_value).into(),
            "explanation" => diagnosis.map(|diagnosis| to_trusted_value(diagnosis.summary.explanation())).into(),
            "hint" => diagnosis.map(|diagnosis| to_trusted_value(&diagnosis.hint)).into(),
            "link" => diagnosis.and_then(|diagnosis| diagnosis.link.as_deref()).map(format_url).into(),
            "quote" => get_evidence().map(|evidence| format_quote(evidence, self.detail)).into(),
            "quote_line" => get_evidence().map(|evidence| evidence.text.trim()).into(),
            "quote_path" => get_evidence().map(|evidence| evidence.path.as_str()).into(),
            "location" => diagnosis.and_then(|diagnosis| diagnosis.location.as_ref()).map(describe_location).into(),
            "findings" => diagnosis
                .iter()
                .flat_map(|diagnosis| &diagnosis.findings)
                .map(|finding| context! { kind => Serde(finding.kind), text => to_trusted_value(&finding.text) })
                .collect(),
            "commands" => diagnosis
                .iter()
                .flat_map(|diagnosis| &diagnosis.commands)
                .map(|command| format_command(command))
                .collect(),
            "action" => self.event.find_action_advice().map(|advice| to_trusted_value(&advice.text)).into(),
            "is_rerun" => self.event.advice.iter().any(|advice| advice.kind == AdviceKind::Rerun).into(),
            "can_rerun" => (self.event.find_action_advice().is_none() && is_fixed_by_rerun(&self.event)).into(),
            "advice" => {
                let advice = self.event.advice.iter().filter(|&advice| Some(advice) != self.event.find_action_advice());
                advice
                    .map(|advice| context! { kind => Serde(advice.kind), text => to_trusted_value(&advice.text) })
                    .collect()
            }
            _ => return None,
        })
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

fn describe_location(location: &Location) -> Value {
    context! { file => location.file.as_str(), line => location.line, is_job_script => location.is_batch_script_copy() }
}

/// Returns a listing. The leading newline is required, because listing markup is only recognized at the start of a line.
fn format_quote(evidence: &Evidence, detail: Detail) -> Value {
    let context_lines = match detail {
        Detail::Full => 5,
        Detail::Chat => 2,
        Detail::Short | Detail::Minimal => 0,
    };
    let before =
        evidence.before.iter().skip(evidence.before.len().saturating_sub(context_lines)).map(|line| ("  ", line));
    let after = evidence.after.iter().take(context_lines).map(|line| ("  ", line));
    let mut listing = String::from("\n");
    for (marker, line) in before.chain([(ERROR_LINE_MARKER, &evidence.text)]).chain(after) {
        listing.extend(["    ", marker, &truncate_text(&sanitize_text(line), get_max_line_length(detail)), "\n"]);
    }
    Value::from_safe_string(listing)
}

/// A listing of one line, as in [`format_quote`]. It is never truncated, since that could change what it does.
fn format_command(command: &str) -> Value {
    Value::from_safe_string(format!("\n    {}\n", sanitize_text(command)))
}

/// As `seff` computes it. A site that gathers no usage records a CPU time of zero.
fn compute_cpu_efficiency(job: &Job) -> Option<f64> {
    let cpu_time = job.usage.cpu_time.filter(|&time| time > Seconds::ZERO)?;
    let allocated_time = job.times.run_time?.as_f64() * f64::from(job.allocation.cpus?);
    (allocated_time > 0.0).then(|| cpu_time.as_f64() / allocated_time)
}

fn to_percentage(fraction: f64) -> u32 {
    (fraction * 100.0).round() as u32
}

#[derive(Debug)]
struct JobView {
    event: Arc<VisibleEvent>,
    /// An index into `components` of a heterogeneous job, or `None` for the leader.
    component: Option<usize>,
}

impl JobView {
    fn get_job(&self) -> Option<&Job> {
        let leader = &self.event.job;
        self.component.map_or(Some(leader), |index| leader.components.as_ref()?.get(index))
    }
}

impl Object for JobView {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        let job = self.get_job()?;
        let convert_duration = |duration: Option<Seconds>| duration.map(|seconds| seconds.0).into();
        let format_time =
            |time: Option<Timestamp>| time.map(|time| Value::from_safe_string(job.format_local_time(time))).into();
        Some(match key {
            "id" => format_job_id(&job.get_label()),
            "count" => job.count_tasks().into(),
            "name" => job.get_display_name().into(),
            "user" => job.user.as_deref().into(),
            "account" => job.submission.account.as_deref().into(),
            "partition" => job.submission.partition.as_deref().into(),
            "qos" => job.submission.qos.as_deref().into(),
            "comment" => job.submission.comment.as_deref().into(),
            "command" => job.submission.command.as_deref().into(),
            "work_dir" => job.files.work_dir.as_deref().into(),
            "log" => job.get_stderr_path().into(),
            "nodes" => job.allocation.nodes.as_deref().into(),
            "reason" => job.format_reason().into(),
            "state" => match &job.state {
                State::Other(word) => word.as_str().into(),
                known => to_trusted_value(known.as_str()),
            },
            "exit_code" => job.outcome.exit.map(|exit| exit.code).into(),
            "signal" => job.outcome.exit.map(|exit| exit.signal).into(),
            "ran" => job.has_run().into(),
            "run_time" => convert_duration(job.times.run_time),
            "time_limit" => convert_duration(job.times.time_limit),
            "waited" => convert_duration(job.get_queue_wait(self.event.at)),
            "submitted" => format_time(job.times.submit),
            "started" => format_time(job.times.start),
            "ended" => format_time(job.times.end),
            "restarts" => job.restarts.into(),
            "cpus" => job.allocation.cpus.into(),
            "gpus" => job.allocation.gpus.into(),
            "cpu_time" => convert_duration(job.usage.cpu_time),
            "cpu_efficiency" => compute_cpu_efficiency(job).map(to_percentage).into(),
            "gpu_type" => job.allocation.gpu_type.as_deref().into(),
            "gpu_efficiency" => job.get_gpu_efficiency().map(to_percentage).into(),
            "gpu_memory_used" => job.usage.gpu.as_ref().and_then(|usage| usage.peak_memory).into(),
            "memory_efficiency" => job.get_memory_fraction().map(to_percentage).into(),
            "memory" => job.allocation.memory.into(),
            "memory_used" => job.get_max_memory().into(),
            "memory_sampled" => (job.usage.sampled_memory > job.usage.peak_memory).into(),
            "memory_used_is_upper_bound" => (job.usage.peak_memory_is_upper_bound == Some(true)).into(),
            "node_count" => job.allocation.node_count.into(),
            "memory_per_node" => job.get_memory_per_node().into(),
            "node_memory_used" => job.usage.node_peak_memory.into(),
            "extra" => job.extra.iter().flatten().map(|(key, value)| (key.as_str(), value.as_str())).collect(),
            "components" => (0..job.components.as_ref().map_or(0, Vec::len))
                .map(|index| Value::from_object(Self { event: self.event.clone(), component: Some(index) }))
                .collect(),
            _ => return None,
        })
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}
