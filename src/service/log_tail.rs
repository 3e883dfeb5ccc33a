//! The last lines of a job's logs, read with its owner's rights and masked.

use super::OwnJobs;
use crate::diagnose::log::{OMISSION_MARKER, mask_secrets};
use crate::inspect::{LogAccess, ReadPurpose};
use crate::model::{Job, LogStatus};
use crate::user_process::ReadKind;
use crate::util::text::{sanitize_text, truncate_text};

/// For stdout and stderr together.
const MAX_LINES: usize = 20;
const MAX_LINE_LENGTH: usize = 200;

pub struct LogTail {
    pub path: String,
    pub lines: Vec<String>,
}

impl OwnJobs {
    /// `job` must come from [`Self::explain_job`]. The result is never empty.
    pub async fn read_log_tails(&self, job: &Job) -> Result<Vec<LogTail>, LogStatus> {
        let access =
            LogAccess { accounts: self.accounts.clone(), purpose: ReadPurpose::Watch, scripts: Default::default() };
        if let Some(result) = access.get_immediate_result(job, &self.context.config) {
            return Err(result.status.unwrap_or(LogStatus::NotFound));
        }
        let mut reader = access.start_reader(&self.user, self.context.get_read_settings()).await?;
        let (result, mut files) =
            reader.read_own_logs(job, &[], ReadKind::Log).await.map_err(|_| LogStatus::TimedOut)?;
        files.retain(|file| !file.text.trim().is_empty());
        if files.is_empty() {
            return Err(result.status.unwrap_or(LogStatus::NotFound));
        }
        let line_count = MAX_LINES / files.len();
        Ok(files
            .into_iter()
            .map(|file| LogTail { lines: select_last_lines(&file.text, line_count), path: file.path })
            .collect())
    }
}

/// Of a line that a progress bar has redrawn, only the last version counts.
fn select_last_lines(text: &str, count: usize) -> Vec<String> {
    let lines = text.lines().rev().take_while(|line| !line.starts_with(OMISSION_MARKER));
    let lines = lines.filter_map(|line| line.rsplit('\r').map(sanitize_text).find(|part| !part.trim().is_empty()));
    let mut lines: Vec<String> =
        lines.take(count).map(|line| truncate_text(&mask_secrets(&line), MAX_LINE_LENGTH).into()).collect();
    lines.reverse();
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_lines_are_sanitized_and_masked() {
        let text = "first\n10%\r50%\r\n\n\x1b[31mpassword=hunter2hunter2\x1b[0m\nlast";
        assert_eq!(select_last_lines(text, 3), ["50%", "password=***", "last"]);
    }
}
