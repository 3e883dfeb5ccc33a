//! A call of Slurm's `MailProg`. Its subject is never read: a job may be named `rerun_Failed_samples`.

use super::accounting;
use super::fields::{Field, JobBuilder};
use crate::model::{Job, MailTypes};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const VARIABLES: [(&str, Field); 22] = [
    ("SLURM_JOB_ID", Field::Id),
    ("SLURM_ARRAY_JOB_ID", Field::ArrayJob),
    ("SLURM_ARRAY_TASK_ID", Field::ArrayTask),
    ("SLURM_HET_JOB_ID", Field::HetJob),
    ("SLURM_JOB_NAME", Field::Name),
    ("SLURM_JOB_USER", Field::User),
    ("SLURM_JOB_ACCOUNT", Field::Account),
    ("SLURM_JOB_PARTITION", Field::Partition),
    ("SLURM_JOB_QOS", Field::Qos),
    ("SLURM_JOB_STATE", Field::State),
    ("SLURM_JOB_RESTART_COUNT", Field::Restarts),
    ("SLURM_JOB_EXIT_CODE2", Field::Exit),
    ("SLURM_JOB_DERIVED_EC", Field::DerivedExit),
    ("SLURM_JOB_RUN_TIME", Field::RunTime),
    ("SLURM_JOB_START_TIME", Field::Start),
    ("SLURM_JOB_END_TIME", Field::End),
    ("SLURM_JOB_NODELIST", Field::Nodes),
    ("SLURM_JOB_NUM_NODES", Field::NodeCount),
    ("SLURM_JOB_WORK_DIR", Field::WorkDir),
    ("SLURM_JOB_STDOUT", Field::StdOut),
    ("SLURM_JOB_STDERR", Field::StdErr),
    ("SLURM_JOB_COMMENT", Field::Comment),
];

/// A file of the spool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MailCall {
    pub version: u32,
    pub address: String,
    /// Its `SLURM_*` variables.
    pub environment: BTreeMap<String, String>,
}

impl MailCall {
    fn get_variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    pub fn is_from_cluster(&self, cluster: &str) -> bool {
        self.get_variable("SLURM_CLUSTER_NAME").is_none_or(|name| name.eq_ignore_ascii_case(cluster))
    }

    /// The one `--mail-type` that this call proves.
    fn get_mail_type(&self) -> MailTypes {
        match self.get_variable("SLURM_JOB_MAIL_TYPE").unwrap_or_default() {
            "Began" => MailTypes::BEGIN,
            "Ended" => MailTypes::END,
            "Failed" => MailTypes::FAIL,
            "Requeued" => MailTypes::REQUEUE,
            "Invalid dependency" => MailTypes::INVALID_DEPEND,
            "Reached time limit" => MailTypes::TIME_LIMIT,
            "Reached 90% of time limit" => MailTypes::TIME_LIMIT_90,
            "Reached 80% of time limit" => MailTypes::TIME_LIMIT_80,
            "Reached 50% of time limit" => MailTypes::TIME_LIMIT_50,
            _ => MailTypes::default(),
        }
    }

    /// The job as the call describes it. Before Slurm 21.08 a call describes none.
    pub fn to_job(&self, zone: &TimeZone) -> Option<Job> {
        let mut builder = JobBuilder::new(zone);
        for (name, field) in VARIABLES {
            builder.set_field(field, self.get_variable(name).unwrap_or_default());
        }
        let mut job = builder.into_job();
        job.mail = Some(crate::model::Mail {
            user: Some(self.address.as_str().into()),
            types: self.get_mail_type(),
            confirmed: true,
        });
        // An array's summary carries its last task's state, and the worst task's exit code beside it.
        let parse_code = |name| self.get_variable(name).and_then(|value| value.parse().ok()).unwrap_or(0);
        let worst = crate::model::Exit { code: parse_code("SLURM_JOB_EXIT_CODE_MAX"), signal: 0 };
        if job.array_job_id.is_some()
            && self.get_mail_type() == MailTypes::FAIL
            && job.outcome.exit.is_none_or(|exit| exit.is_success())
            && !worst.is_success()
        {
            job.state = crate::model::State::Failed;
            job.outcome.exit = Some(worst);
            job.array_job_id = None;
            job.array_task_id = None;
        }
        job.reason = accounting::derive_controller_reason(&job).map(Into::into);
        // Interactive jobs have no such variable.
        job.submission.batch = self.get_variable("SLURM_JOB_STDIN").map(|_| true);
        job.assume_default_log();
        Some(job).filter(|job| !job.id.is_empty())
    }
}
