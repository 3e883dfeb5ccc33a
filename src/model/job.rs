//! A job record and the values derived from it.

use super::{
    Allocation, JobFiles, JobOutcome, JobTimes, Mail, PendingRequest, Phase, QueueFacts, ResourceUsage, Seconds, State,
    Submission, Text, Timestamp, format_text, indices,
};
use crate::util::text::get_file_name;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

/// The known fields of one job or array task.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub cluster: Option<Text>,
    /// Slurm's raw job id. An array task is displayed by its label instead.
    pub id: Text,
    pub array_job_id: Option<Text>,
    /// One index, or an expression such as `5-19:2%2` for the tasks that have not started.
    pub array_task_id: Option<Text>,
    /// The record answers a query for this task alone, so the absence of other tasks means nothing.
    pub is_single_task_query: Option<bool>,
    pub het_job_id: Option<Text>,
    /// On the leader of a heterogeneous job, the other components.
    pub components: Option<Vec<Job>>,
    pub name: Option<Text>,
    pub user: Option<Text>,
    /// Only where Slurm's JSON gives no name. It is never used to open a file.
    pub uid: Option<u32>,
    pub state: State,
    /// As scontrol writes it, with underscores for spaces.
    pub reason: Option<Text>,
    pub restarts: Option<u32>,
    pub mail: Option<Mail>,
    pub trust: Trust,
    /// Only from `squeue`, for a pending job, until it has been turned into `queue_facts`.
    #[serde(skip)]
    pub request: Option<Box<PendingRequest>>,
    pub queue_facts: Option<Box<QueueFacts>>,
    /// Keys that this version does not know, as they were printed.
    pub extra: Option<Vec<(Text, Text)>>,
    #[serde(skip_serializing_if = "is_default")]
    pub submission: Submission,
    #[serde(skip_serializing_if = "is_default")]
    pub files: JobFiles,
    #[serde(skip_serializing_if = "is_default")]
    pub outcome: JobOutcome,
    #[serde(skip_serializing_if = "is_default")]
    pub times: JobTimes,
    #[serde(skip_serializing_if = "is_default")]
    pub allocation: Allocation,
    #[serde(skip_serializing_if = "is_default")]
    pub usage: ResourceUsage,
}

/// The trust level of a record. Slurm escapes nothing, so a comment can imitate printed text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trust {
    /// The record repeats a key, or does not match the job in its header.
    Suspect,
    #[default]
    Capture,
    /// Slurm was queried in a format that field values cannot forge.
    Slurm,
}

impl Job {
    /// Returns the displayed id: `203_3` for an array task, `203_[5-9]` for several.
    pub fn get_label(&self) -> Text {
        match (&self.array_job_id, &self.array_task_id) {
            (Some(array), Some(tasks)) if self.is_task_range() => format_text!("{array}_[{tasks}]"),
            (Some(array), Some(task)) => format_text!("{array}_{task}"),
            _ => self.id.clone(),
        }
    }

    /// Returns the id that `sbatch` printed: the array's for a task, the leader's for a component.
    pub fn get_parent_id(&self) -> &Text {
        self.array_job_id.as_ref().or(self.het_job_id.as_ref()).unwrap_or(&self.id)
    }

    /// Whether this record represents several tasks of an array.
    pub fn is_task_range(&self) -> bool {
        self.array_task_id.as_ref().is_some_and(|tasks| !tasks.bytes().all(|b| b.is_ascii_digit()))
    }

    /// Returns the number of jobs that this record represents.
    pub fn count_tasks(&self) -> usize {
        self.array_task_id.as_ref().map_or(1, |tasks| indices::count_indices(tasks).max(1))
    }

    pub fn is_component(&self) -> bool {
        self.het_job_id.as_ref().is_some_and(|leader| leader != self.id.trim_end_matches("+0"))
    }

    /// Returns the job name, or else the script's file name.
    pub fn get_name_or_script(&self) -> Option<&str> {
        let get_script_name = || self.submission.command.as_deref()?.split(' ').next().map(get_file_name);
        self.name.as_deref().or_else(get_script_name)
    }

    /// Returns the name for messages. Snakemake names jobs by a UUID and puts the rule in the comment.
    pub fn get_display_name(&self) -> Option<&str> {
        let is_uuid = |name: &str| {
            name.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                && name.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit())
        };
        match (self.get_name_or_script(), &self.submission.comment) {
            (Some(name), Some(comment)) if is_uuid(name) => Some(comment),
            (name, _) => name,
        }
    }

    /// Whether `predicate` accepts its own id, its label, or the id of its array or leader.
    pub fn has_matching_id(&self, predicate: impl Fn(&str) -> bool) -> bool {
        predicate(self.get_parent_id()) || predicate(&self.id) || predicate(&self.get_label())
    }

    /// Whether `predicate` accepts its name, or its display name.
    pub fn has_matching_name(&self, predicate: impl Fn(&str) -> bool) -> bool {
        [self.get_name_or_script(), self.get_display_name()].into_iter().flatten().any(predicate)
    }

    /// Returns the key that identifies runs of the same script.
    pub fn get_script_key(&self) -> Option<&str> {
        self.submission.command.as_deref().or(self.name.as_deref())
    }

    /// Returns the reason without its detail: `ReqNodeNotAvail` of `ReqNodeNotAvail,_UnavailableNodes:n1`.
    pub fn get_reason_code(&self) -> Option<&str> {
        self.reason.as_deref()?.split([',', ':']).next()
    }

    /// Returns the failed node, or else the job's only node.
    pub fn get_suspect_node(&self) -> Option<&Text> {
        self.outcome.failed_node.as_ref().or(self.allocation.nodes.as_ref().filter(|nodes| !nodes.contains([',', '['])))
    }

    /// Whether nodes were ever allocated. The start time is no evidence: a job cancelled while pending has one.
    pub fn has_run(&self) -> bool {
        self.allocation.nodes.is_some() || self.times.run_time.is_some_and(|time| time > Seconds::ZERO)
    }

    /// Whether the record shows that the job never ran. A saved table may lack the necessary columns.
    pub fn has_never_run(&self) -> bool {
        !self.has_run() && self.times.run_time.is_some()
    }

    /// Returns the queue wait, up to `at` for a pending job. It starts at the eligible time, or else at the submit time.
    pub fn get_queue_wait(&self, at: Timestamp) -> Option<Seconds> {
        let until = if self.state.get_phase() == Phase::Pending { at } else { self.times.start.or(self.times.end)? };
        let since = self.times.eligible.filter(|&eligible| eligible <= until).or(self.times.submit)?;
        Some((until - since).max(Seconds::ZERO))
    }

    /// Returns the used fraction of the time limit, from 0 to about 1.
    pub fn get_time_fraction(&self) -> Option<f64> {
        Some(self.times.run_time?.as_f64() / self.times.time_limit.filter(|&limit| limit > Seconds::ZERO)?.as_f64())
    }

    pub fn get_max_memory(&self) -> Option<u64> {
        self.usage.peak_memory.max(self.usage.sampled_memory)
    }

    pub fn is_multi_node(&self) -> bool {
        self.allocation.node_count > Some(1)
    }

    /// Returns the memory limit on each node, which is what `--mem` sets.
    pub fn get_memory_per_node(&self) -> Option<u64> {
        Some(self.allocation.memory? / u64::from(self.allocation.node_count.unwrap_or(1).max(1)))
    }

    /// Returns the used fraction of the memory limit, from 0 to about 1.
    pub fn get_memory_fraction(&self) -> Option<f64> {
        Some(self.get_max_memory()? as f64 / self.allocation.memory? as f64)
    }

    /// Sets `silent_for` as of `at`, if `written_at` is known.
    pub fn record_last_write(&mut self, written_at: Option<Timestamp>, at: Timestamp) {
        if let Some(written_at) = written_at {
            let run_time = self.times.run_time.unwrap_or_default().max(Seconds::ZERO);
            self.files.silent_for = Some((at - written_at).clamp(Seconds::ZERO, run_time));
        }
    }

    /// An unresolved uid may be the owner's.
    pub fn is_cancelled_by_owner(&self) -> Option<bool> {
        let canceller = self.outcome.cancelled_by.as_ref()?;
        let owner = self.user.as_ref()?;
        match canceller.parse::<u32>() {
            Ok(0) => Some(owner == "root"),
            Ok(uid) if canceller != owner => Some(self.uid? == uid),
            _ => Some(canceller == owner),
        }
    }

    /// Formats `time` as `10 Jul 09:27`, with the cluster's UTC offset.
    pub fn format_local_time(&self, time: Timestamp) -> String {
        let offset = Offset::from_seconds(self.times.utc_offset).unwrap_or(Offset::UTC);
        jiff::Timestamp::from_second(time.as_unix())
            .map_or_else(|_| time.to_string(), |time| offset.to_datetime(time).strftime("%-d %b %H:%M").to_string())
    }
}

/// Like [`Job::get_parent_id`] for a label: returns `203` for `203_3` and for `203+1`.
pub fn get_parent_id(label: &str) -> &str {
    label.split(['_', '+']).next().unwrap_or_default()
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
