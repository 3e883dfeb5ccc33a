//! The rules that `subscribe` and `init` write: the defaults, or one rule built from options.

use crate::config::{self, ConfigError};
use crate::model::EventKind;
use crate::rule::Conditions;

const FAILED: &str = r#"name = "failed"
on = "failed""#;
const FAILED_OR_LOST: &str = r#"name = "failed"
on = ["failed", "lost"]"#;
const PROBABLY_FAILED: &str = r#"name = "completed, but probably failed"
on = "completed"
cause = "*""#;
const NEVER_STARTS: &str = r#"name = "will never start"
on = "pending"
cause = "never-starts""#;
const CRASHED: &str = r#"name = "crashed, but still running"
on = "running"
cause = "*""#;

const FAILURE_RULES: &[&str] = &[FAILED_OR_LOST, PROBABLY_FAILED, NEVER_STARTS, CRASHED];
const SITE_RULES: &[&str] = &[FAILED, PROBABLY_FAILED, CRASHED, NEVER_STARTS];

/// Rules that are relevant only to the job's owner.
///
/// Captures, and a Slurm without accounting, do not record who cancelled a job. Most cancellations are early and by
/// the owner, so an unattributed one is reported only after a long run time.
const OWNER_RULES: &[&str] = &[
    r#"name = "a long job is done"
on = "completed"
run_time = ">= 1h""#,
    r#"name = "cancelled by someone else"
on = "cancelled"
cancelled_by = "other""#,
    r#"name = "cancelled after long work or by Slurm, unless by you"
on = "cancelled"
unless = [{ cancelled_by = "owner" }, { cause = "cancelled", run_time = "< 1h" }]"#,
];

const DIGEST_RULES: &[&str] = &[
    r#"name = "every ending"
on = ["completed", "failed", "cancelled", "lost"]"#,
    NEVER_STARTS,
    // The `started` event removes the job from the digest's list of pending jobs.
    r#"name = "has waited a day"
on = ["pending", "started"]
waited = "> 1d""#,
];

#[derive(Default, clap::Args)]
pub struct RuleOptions {
    /// Events: pending, started, running, suspended, resumed, requeued, completed, failed, cancelled, lost
    #[arg(long, value_name = "EVENT,…", value_delimiter = ',', help_heading = EVENTS_HEADING)]
    on: Vec<String>,
    /// Slurm's states, such as TIMEOUT
    #[arg(long, value_name = "STATE,…", value_delimiter = ',', help_heading = EVENTS_HEADING)]
    state: Vec<String>,
    /// Diagnosed causes, such as out-of-memory or 'gpu-*'
    #[arg(long, value_name = "CAUSE,…", value_delimiter = ',', help_heading = EVENTS_HEADING)]
    cause: Vec<String>,
    /// Slurm's reasons, such as Priority
    #[arg(long, value_name = "REASON,…", value_delimiter = ',', help_heading = EVENTS_HEADING)]
    reason: Vec<String>,
    /// Exit codes, such as 127 or '> 0'
    #[arg(long, value_name = "CODE,…", value_delimiter = ',', help_heading = EVENTS_HEADING)]
    exit_code: Vec<String>,
    /// Signals, such as 9 or TERM
    #[arg(long, value_name = "SIGNAL,…", value_delimiter = ',', help_heading = EVENTS_HEADING)]
    signal: Vec<String>,
    /// It ran this long, such as 2h or '< 1m'. If used alone: any final state
    #[arg(long, value_name = "TIME", help_heading = EVENTS_HEADING)]
    run_time: Option<String>,
    /// It has waited this long, such as 4h
    #[arg(long, value_name = "TIME", help_heading = EVENTS_HEADING)]
    waited: Option<String>,
    /// It has used this much of its time limit, such as 90%
    #[arg(long, value_name = "PERCENTAGE", help_heading = EVENTS_HEADING)]
    time_used: Option<String>,
    /// It has used this much of its memory, such as 90%
    #[arg(long, value_name = "PERCENTAGE", help_heading = EVENTS_HEADING)]
    memory_used: Option<String>,
    /// It has written nothing to its log for this long, such as 30m
    #[arg(long, value_name = "TIME", help_heading = EVENTS_HEADING)]
    silent_for: Option<String>,
    /// Its GPUs have been idle for this long, such as 30m
    #[arg(long, value_name = "TIME", help_heading = EVENTS_HEADING)]
    gpu_idle_for: Option<String>,
    /// Jobs or arrays, by id. If used alone: any final state
    #[arg(long, value_name = "JOB,…", value_delimiter = ',', help_heading = JOBS_HEADING)]
    job: Vec<String>,
    /// Names, such as 'train*'
    #[arg(long, value_name = "GLOB", help_heading = JOBS_HEADING)]
    job_name: Vec<String>,
    /// Only your own jobs in these accounts. For a whole group, see `jobherald init --accounts`
    #[arg(long, value_name = "ACCOUNT,…", value_delimiter = ',', help_heading = JOBS_HEADING)]
    account: Vec<String>,
    /// Partitions
    #[arg(long, value_name = "PARTITION,…", value_delimiter = ',', help_heading = JOBS_HEADING)]
    partition: Vec<String>,
    /// Interactive jobs too
    #[arg(long, help_heading = JOBS_HEADING)]
    interactive: bool,
}

const BATCH_ONLY: &str = "interactive = false";
const EVENTS_HEADING: &str = "Events to notify about, instead of the default rules";
const JOBS_HEADING: &str = "Which jobs";

fn restrict_to_batch_jobs(rules: &[&str]) -> Vec<String> {
    rules.iter().map(|rule| format!("{rule}\n{BATCH_ONLY}")).collect()
}

/// Returns one validated TOML line for each key that has values.
fn format_conditions(keys: &[(&str, &[String])]) -> Result<String, ConfigError> {
    let mut lines = String::new();
    for (key, values) in keys.iter().filter(|(_, values)| !values.is_empty()) {
        let format_value = |text: &String| match text.trim().parse::<u32>() {
            Ok(number) if ["exit_code", "signal"].contains(key) => number.to_string(),
            _ => config::quote_toml(text.trim()),
        };
        let list = values.iter().map(format_value).collect::<Vec<_>>().join(", ");
        let line = if values.len() == 1 { format!("{key} = {list}\n") } else { format!("{key} = [{list}]\n") };
        config::parse_toml::<Conditions>(&line, "")
            .map_err(|error| ConfigError::new(format!("--{}: {}", key.replace('_', "-"), error.message)))?;
        lines += &line;
    }
    Ok(lines)
}

impl RuleOptions {
    pub(super) fn format_event_conditions(&self) -> Result<String, ConfigError> {
        if self.on.iter().any(|event| event.trim().parse() == Ok(EventKind::Incident)) {
            return Err(ConfigError::new("--on: a subscription sees only your jobs, so a rule on `incident` belongs in the watcher's configuration".into()));
        }
        format_conditions(&[
            ("on", &self.on),
            ("state", &self.state),
            ("cause", &self.cause),
            ("reason", &self.reason),
            ("exit_code", &self.exit_code),
            ("signal", &self.signal),
            ("waited", self.waited.as_slice()),
            ("time_used", self.time_used.as_slice()),
            ("memory_used", self.memory_used.as_slice()),
            ("silent_for", self.silent_for.as_slice()),
            ("gpu_idle_for", self.gpu_idle_for.as_slice()),
        ])
    }

    pub(super) fn format_job_conditions(&self) -> Result<String, ConfigError> {
        format_conditions(&[
            ("run_time", self.run_time.as_slice()),
            ("job", &self.job),
            ("job_name", &self.job_name),
            ("account", &self.account),
            ("partition", &self.partition),
        ])
    }

    pub fn get_accounts(&self) -> &[String] {
        &self.account
    }

    pub fn is_given(&self) -> Result<bool, ConfigError> {
        Ok(self.interactive || !self.format_event_conditions()?.is_empty() || !self.format_job_conditions()?.is_empty())
    }

    /// Returns the subset of the default rules for a group's channel.
    pub fn list_failure_rules() -> Vec<String> {
        restrict_to_batch_jobs(FAILURE_RULES)
    }

    /// Returns the rules with which a site mails each job's owner.
    pub fn list_site_rules() -> Vec<String> {
        restrict_to_batch_jobs(SITE_RULES)
    }

    /// Returns the TOML lines of each rule, without `notify` and `digest`.
    pub fn build_rules(&self, is_digest: bool) -> Result<Vec<String>, ConfigError> {
        let events = self.format_event_conditions()?;
        let jobs = self.format_job_conditions()?;
        let rules = match events.trim() {
            "" if !self.job.is_empty() || self.run_time.is_some() => {
                &[r#"on = ["completed", "failed", "cancelled", "lost"]"#]
            }
            "" if is_digest => DIGEST_RULES,
            "" => &[FAILURE_RULES, OWNER_RULES].concat(),
            events => &[events],
        };
        let batch_only = if self.interactive || !self.job.is_empty() { "" } else { BATCH_ONLY };
        Ok(rules.iter().map(|rule| format!("{rule}\n{jobs}{batch_only}")).collect())
    }
}
