//! Fetches a job's batch script and submit line.
//!
//! Root may read any job's script, and a capture can pair any id with any user. So each request first confirms, in a
//! format that text cannot imitate, that the id is a job of that user.

use super::commands::{Commands, LOOKUP_TIMEOUT, Selection, generate_nonce};
use super::{SlurmError, collect_queue};
use crate::model::{Job, Text, Timestamp, Trust};
use std::time::Duration;

const ACCOUNTING_TIMEOUT: Duration = Duration::from_secs(10);

/// What Slurm has kept of a submission. Secrets are not masked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SubmittedScript {
    pub text: Option<String>,
    /// Slurm joins the arguments with spaces, so their quoting is lost.
    pub submit_line: Option<String>,
}

/// One row of accounting.
#[derive(Clone, Debug, PartialEq)]
pub struct SubmissionRow {
    pub label: Text,
    pub submit: Option<Timestamp>,
    pub end: Option<Timestamp>,
    pub name: Text,
    pub work_dir: Text,
    pub submit_line: String,
}

impl Commands {
    /// Makes at most two requests to the controller and two to accounting. A part that is unavailable is `None`.
    pub async fn fetch_script(&self, job: &Job) -> SubmittedScript {
        let (text, submit_line) = tokio::join!(self.fetch_controller_script(job), self.fetch_submit_line(job));
        let text = match (text, &submit_line) {
            (None, Some(_)) => self.fetch_accounting_script(job).await,
            (text, _) => text,
        };
        SubmittedScript { text, submit_line: submit_line.filter(|line| !line.is_empty()) }
    }

    /// `None` unless accounting has `job` as a job of its user.
    pub async fn fetch_submit_line(&self, job: &Job) -> Option<String> {
        let rows =
            self.query_submissions(job.user.as_ref()?, &[format!("--jobs={}", get_query_id(job)?)]).await.ok()?;
        // Without `--duplicates`, sacct selects the latest job with this id, as `--batch-script` does.
        let row = rows.into_iter().next()?;
        is_same_submission(job, row.submit, Some(&row.name)).then_some(row.submit_line)
    }

    /// The jobs of `user` that completed between the two times.
    pub async fn list_completed_submissions(
        &self,
        user: &str,
        from: Timestamp,
        to: Timestamp,
    ) -> Result<Vec<SubmissionRow>, SlurmError> {
        let [from, to] = [from, to].map(|time| time.to_jiff().strftime("%Y-%m-%dT%H:%M:%S"));
        self.query_submissions(user, &["--state=CD".into(), format!("--starttime={from}"), format!("--endtime={to}")])
            .await
    }

    async fn fetch_controller_script(&self, job: &Job) -> Option<String> {
        let owner = job.user.as_ref()?;
        // A task that accounting describes has its raw id too.
        job.id.parse::<u32>().ok()?;
        let listing = collect_queue(async |jobs| self.query_squeue(Selection::Job(&job.id), jobs).await);
        let (jobs, _) = tokio::time::timeout(LOOKUP_TIMEOUT, listing).await.ok()?.ok()?;
        let listed = jobs.iter().find(|listed| listed.id == job.id)?;
        if listed.user.as_ref() != Some(owner) || !is_same_submission(job, listed.times.submit, listed.name.as_ref()) {
            return None;
        }
        let mut scontrol = self.build_scontrol(&["write", "batch_script", &job.id, "-"]);
        extract_script(&self.run_command(&mut scontrol, LOOKUP_TIMEOUT).await.ok()?)
    }

    async fn fetch_accounting_script(&self, job: &Job) -> Option<String> {
        let mut sacct = self.build_sacct().await.ok()?;
        sacct.arg("--batch-script").arg(format!("--jobs={}", get_query_id(job)?));
        sacct.arg(format!("--user={}", job.user.as_ref()?));
        parse_accounting_script(&self.run_command(&mut sacct, ACCOUNTING_TIMEOUT).await.ok()?)
    }

    async fn query_submissions(&self, user: &str, filters: &[String]) -> Result<Vec<SubmissionRow>, SlurmError> {
        // sacct would read a list of users.
        if user.contains(',') {
            return Err(SlurmError::UnknownUsers(vec![user.into()]));
        }
        let delimiter = generate_nonce()?;
        let mut sacct = self.build_sacct().await?;
        sacct
            .args(["--allocations", "--noheader", "--parsable"])
            .arg("--format=JobID,User,Submit,End,JobName,WorkDir,SubmitLine")
            .args([format!("--delimiter={delimiter}"), format!("--user={user}")])
            .args(filters);
        Ok(parse_submissions(&self.run_command(&mut sacct, ACCOUNTING_TIMEOUT).await?, &delimiter, user))
    }
}

/// The id that selects one job or task in accounting. A capture's ids are not validated elsewhere.
fn get_query_id(job: &Job) -> Option<Text> {
    let id = if job.is_task_range() { job.get_parent_id().clone() } else { job.get_label() };
    id.splitn(2, '_').all(|part| part.parse::<u32>().is_ok()).then_some(id)
}

/// Slurm reuses ids. A capture's time zone may be wrong, and a requeue resets the submit time, so those compare names.
fn is_same_submission(job: &Job, submit: Option<Timestamp>, name: Option<&Text>) -> bool {
    let has_stable_time = job.trust == Trust::Slurm && job.restarts.unwrap_or(0) == 0;
    submit.is_some() && submit == job.times.submit || !has_stable_time && name == job.name.as_ref()
}

fn parse_submissions(output: &str, delimiter: &str, owner: &str) -> Vec<SubmissionRow> {
    let parse_time = |text: &str| text.parse().ok().map(Timestamp::from_unix);
    let values: Vec<_> = output.split(delimiter).collect();
    let mut rows = Vec::new();
    for [label, user, submit, end, name, work_dir, submit_line] in values.as_chunks().0 {
        if *user == owner {
            rows.push(SubmissionRow {
                // The previous row's newline, or a site's banner, precedes it.
                label: label.rsplit('\n').next().unwrap_or_default().into(),
                submit: parse_time(submit),
                end: parse_time(end),
                name: (*name).into(),
                work_dir: (*work_dir).into(),
                submit_line: (*submit_line).into(),
            });
        }
    }
    rows
}

/// Both commands report a failure as text with exit status 0, but sbatch accepts only a script that starts with `#!`.
fn extract_script(output: &str) -> Option<String> {
    let start = if output.starts_with("#!") { 0 } else { output.find("\n#!")? + 1 };
    Some(format!("{}\n", output[start..].trim_end_matches('\n')))
}

/// The first script in the output of `sacct --batch-script`, which has one for each task or component.
fn parse_accounting_script(output: &str) -> Option<String> {
    const TITLE: &str = "Batch Script for ";
    let (_, rest) = output.split_once(TITLE)?;
    let is_title = |index: &usize| rest[index + 1..].lines().nth(1).is_some_and(|line| line.starts_with("--------"));
    let end = rest.match_indices(&format!("\n{TITLE}")).map(|(index, _)| index).find(is_title);
    extract_script(&rest[..end.unwrap_or(rest.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_messages_are_not_scripts() {
        assert_eq!(extract_script("job script retrieval failed: Invalid job id specified\n"), None);
        assert_eq!(parse_accounting_script("Batch Script for 7\n----------\nNONE\n\n"), None);
        assert_eq!(parse_accounting_script(""), None);
    }

    #[test]
    fn only_the_first_script_of_accounting_is_used() {
        let output =
            "Batch Script for 7_1\n----------\n#!/bin/sh\na\n\nBatch Script for 7_2\n----------\n#!/bin/sh\nb\n";
        assert_eq!(parse_accounting_script(output).as_deref(), Some("#!/bin/sh\na\n"));
    }

    #[test]
    fn rows_of_other_users_are_dropped() {
        let output = "banner\n7|ann|1|2|a|/w|sbatch --wrap a\nb|\n8|bob|1|2|a|/w|sbatch b.sh|\n";
        let rows = parse_submissions(output, "|", "ann");
        assert_eq!(rows.len(), 1);
        assert_eq!((rows[0].label.as_str(), rows[0].submit_line.as_str()), ("7", "sbatch --wrap a\nb"));
    }

    #[test]
    fn list_of_ids_is_not_queried() {
        assert_eq!(get_query_id(&Job { id: "7,8".into(), ..Job::default() }), None);
    }

    #[test]
    fn reused_id_is_another_submission() {
        let mut job = Job { name: Some("a".into()), trust: Trust::Slurm, ..Job::default() };
        job.times.submit = Some(Timestamp::from_unix(10));
        assert!(is_same_submission(&job, job.times.submit, None));
        assert!(!is_same_submission(&job, Some(Timestamp::from_unix(99)), job.name.as_ref()));
    }
}
