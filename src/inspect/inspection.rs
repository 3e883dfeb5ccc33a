//! The order in which one job is inspected: its script and its logs, then the probes.

use super::logs::LogReader;
use super::script::{self, ScriptInspection};
use super::{LogResult, LogTask, fixes};
use crate::diagnose::fixes::Fix;
use crate::diagnose::script::{JobScript, ScriptFailure};
use crate::model::{Exit, Job, State};
use tokio::time::error::Elapsed;

pub async fn inspect_job(reader: &mut LogReader, task: &LogTask) -> Result<LogResult, Elapsed> {
    let mut job = task.job.clone();
    let mut script = None;
    if matches!(job.state, State::Failed | State::OutOfMemory | State::Timeout) {
        let loaded = script.insert(ScriptInspection::load_script(reader, &job).await);
        // Accounting has no `Command`, which gives the error's location the script's real name.
        job.submission.command = job.submission.command.or_else(|| loaded.get_path().map(Into::into));
    }
    let mut result = reader.diagnose_job(&job, &task.shared_logs).await?;
    let has_hidden_failure =
        matches!(job.state, State::Completed | State::Running) && result.report.diagnosis.is_some();
    let script = match script {
        Some(script) => script,
        None if has_hidden_failure => ScriptInspection::load_script(reader, &job).await,
        None => {
            if job.state == State::Completed {
                script::record_success(reader, &job).await;
            }
            result.fix = probe_without_script(reader, &job, &result).await;
            return Ok(result);
        }
    };

    let mut fix = Fix::default();
    if job.state == State::Failed {
        fix = script.follow_redirects(reader, &job, &mut result).await;
    }
    fix = fix.merge_fix(script.find_fix(reader, &job, &result).await);
    // After a defect in the script, the name or path in the error is an artifact, and a probe for it would mislead.
    if fix.hint.is_none() {
        fix = fix.merge_fix(match job.outcome.exit {
            // The script did not run.
            Some(Exit::NO_OUTPUT_FILE) => probe_without_script(reader, &job, &result).await,
            _ => fixes::find_fix(reader, script.get_failure(&job, &result), &result).await,
        });
    }
    result.fix = fix.merge_fix(script.describe_changes(&reader.scripts, &job, &result).await);
    Ok(result)
}

async fn probe_without_script(reader: &mut LogReader, job: &Job, result: &LogResult) -> Fix {
    let home = reader.prober.get_identity().get_home();
    let source = JobScript::new(job, None, None);
    fixes::find_fix(reader, ScriptFailure::new(job, &source, &result.report, home.to_str()), result).await
}
