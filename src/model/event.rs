//! A change in a job's state, and its public JSON format.

use super::{Advice, Cause, Diagnosis, Evidence, Finding, Job, Location, Seconds, State, Text, Timestamp};
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr, VariantNames};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum EventKind {
    Pending,
    Started,
    Running,
    Suspended,
    Resumed,
    Requeued,
    Completed,
    Failed,
    Cancelled,
    Lost,
    /// Not about one job. Its `job` holds at most a cluster, a node and a user.
    Incident,
}

impl EventKind {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns the event kind for a terminal `state`.
    pub fn from_terminal_state(state: &State) -> Self {
        match state {
            State::Completed => Self::Completed,
            State::Cancelled => Self::Cancelled,
            _ => Self::Failed,
        }
    }

    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled | Self::Lost)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Deterministic: every source and every replay computes the same id.
    pub id: String,
    pub kind: EventKind,
    /// The time of the snapshot that showed it.
    pub at: Timestamp,
    pub previous_state: Option<State>,
    pub job: Job,
    /// `None` when nothing is wrong. On a `completed` event it means that the job probably failed.
    pub diagnosis: Option<Diagnosis>,
    pub advice: Vec<Advice>,
    /// For a completed job without a diagnosis: an error in its log that it may have recovered from. Private.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_error: Option<Evidence>,
    /// For `why` on a running job without a diagnosis: the end of its log. Private.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_output: Option<Evidence>,
    /// The notifiers that the rules selected.
    pub notify: Vec<Text>,
}

impl Event {
    /// Returns an event without an id, a diagnosis or notifiers.
    pub fn new(kind: EventKind, at: Timestamp, job: Job) -> Self {
        Self {
            id: String::new(),
            kind,
            at,
            previous_state: None,
            job,
            diagnosis: None,
            advice: Vec::new(),
            log_error: None,
            last_output: None,
            notify: Vec::new(),
        }
    }

    /// `key` distinguishes it from other incidents. `scope` holds at most a cluster, a node and a user.
    pub fn new_incident(key: &str, at: Timestamp, scope: Job, diagnosis: Diagnosis) -> Self {
        let id = crate::util::text::compute_fingerprint(&[b"incident", key.as_bytes()]);
        let job = Job { state: State::UNKNOWN, ..scope };
        Self { id, diagnosis: Some(diagnosis), ..Self::new(EventKind::Incident, at, job) }
    }

    pub fn get_cause(&self) -> Option<Cause> {
        self.diagnosis.as_ref().map(|diagnosis| diagnosis.cause)
    }

    /// Returns the outcome of a rule's action on this event.
    pub fn find_action_advice(&self) -> Option<&Advice> {
        self.advice.iter().find(|advice| matches!(advice.kind, super::AdviceKind::Rerun | super::AdviceKind::NoRerun))
    }

    /// Whether the job failed, or has the state COMPLETED and a diagnosis.
    pub fn is_failure(&self) -> bool {
        self.kind == EventKind::Failed || (self.kind == EventKind::Completed && self.diagnosis.is_some())
    }

    /// Returns the JSON of `replay --json` and webhooks.
    pub fn to_json(&self) -> impl Serialize {
        EventJson {
            id: &self.id,
            event: self.kind,
            previous_state: self.previous_state.as_ref(),
            report: self.to_report_json(),
            notify: &self.notify,
        }
    }

    /// Returns the subset of the JSON that `why --json` prints.
    pub fn to_report_json(&self) -> impl Serialize {
        let job = &self.job;
        ReportJson {
            job: (self.kind != EventKind::Incident).then(|| JobJson {
                id: Some(job.id.as_str()).filter(|id| !id.is_empty()),
                array_job_id: job.array_job_id.as_deref(),
                array_task_id: job.array_task_id.as_deref(),
                name: job.get_name_or_script(),
                user: job.user.as_deref(),
                account: job.submission.account.as_deref(),
                partition: job.submission.partition.as_deref(),
                state: Some(job.state.as_str()).filter(|state| !state.is_empty()),
                reason: job.reason.as_deref(),
                exit_code: job.outcome.exit.map(|exit| exit.code),
                signal: job.outcome.exit.map(|exit| exit.signal),
                run_time_s: job.times.run_time,
                time_limit_s: job.times.time_limit,
                stdout: job.get_stdout_path(),
                cluster: job.cluster.as_deref(),
                nodes: job.allocation.nodes.as_deref(),
                gpus: job.allocation.gpus,
            }),
            diagnosis: self.diagnosis.as_ref().map(|diagnosis| DiagnosisJson {
                cause: diagnosis.cause,
                summary: &diagnosis.summary,
                hint: &diagnosis.hint,
                evidence: diagnosis.evidence.as_ref().map(EvidenceJson::from),
                location: diagnosis.location.as_ref(),
                findings: &diagnosis.findings,
                commands: &diagnosis.commands,
            }),
            advice: &self.advice,
            log_error: self.log_error.as_ref().map(EvidenceJson::from),
            last_output: self.last_output.as_ref().map(EvidenceJson::from),
        }
    }
}

#[derive(Serialize)]
struct EventJson<'a, Body> {
    id: &'a str,
    event: EventKind,
    previous_state: Option<&'a State>,
    #[serde(flatten)]
    report: Body,
    notify: &'a [Text],
}

#[derive(Serialize)]
struct ReportJson<'a> {
    job: Option<JobJson<'a>>,
    diagnosis: Option<DiagnosisJson<'a>>,
    advice: &'a [Advice],
    #[serde(skip_serializing_if = "Option::is_none")]
    log_error: Option<EvidenceJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_output: Option<EvidenceJson<'a>>,
}

#[derive(Serialize)]
struct JobJson<'a> {
    id: Option<&'a str>,
    array_job_id: Option<&'a str>,
    array_task_id: Option<&'a str>,
    name: Option<&'a str>,
    user: Option<&'a str>,
    account: Option<&'a str>,
    partition: Option<&'a str>,
    state: Option<&'a str>,
    reason: Option<&'a str>,
    exit_code: Option<u8>,
    signal: Option<u8>,
    run_time_s: Option<Seconds>,
    time_limit_s: Option<Seconds>,
    stdout: Option<String>,
    cluster: Option<&'a str>,
    nodes: Option<&'a str>,
    gpus: Option<u32>,
}

#[derive(Serialize)]
struct DiagnosisJson<'a> {
    cause: Cause,
    summary: &'a str,
    hint: &'a str,
    evidence: Option<EvidenceJson<'a>>,
    location: Option<&'a Location>,
    findings: &'a [Finding],
    commands: &'a [String],
}

#[derive(Serialize)]
struct EvidenceJson<'a> {
    path: &'a str,
    text: &'a str,
}

impl<'a> From<&'a Evidence> for EvidenceJson<'a> {
    fn from(evidence: &'a Evidence) -> Self {
        Self { path: &evidence.path, text: &evidence.text }
    }
}

/// What a `running` rule warns of, in ascending order of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WarningKind {
    Time,
    GpuIdle,
    Silence,
    Memory,
    /// Its logs end with a fatal error of this cause.
    Crash(Cause),
}

impl WarningKind {
    pub fn to_cause(self) -> Cause {
        match self {
            Self::Time => Cause::TimeLimit,
            Self::GpuIdle | Self::Silence => Cause::Unknown,
            Self::Memory => Cause::OutOfMemory,
            Self::Crash(cause) => cause,
        }
    }
}
