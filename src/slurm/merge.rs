//! Joins accounting's rows to the controller's jobs.

use super::Cluster;
use crate::host::Account;
use crate::model::{Job, JobFiles, Phase, State, Submission, Text, Timestamp, Trust};
use crate::track;
use foldhash::{HashMap, HashSet};

/// `sacct` prints exit code 139 as 11, and 255 as 127. So where the controller does not have a run's code, it is queried again.
pub async fn fetch_exact_exit_codes(cluster: &dyn Cluster, rows: &mut [Job], listed: &HashSet<Text>) {
    let may_be_truncated = |row: &Job| {
        let is_purged = row.state == State::Failed && !listed.contains(&row.id);
        (is_purged || row.outcome.superseded.is_some()) && row.outcome.exit.is_some_and(|exit| exit.code != 0)
    };
    let ids: Vec<_> = rows.iter().filter(|row| may_be_truncated(row)).map(|row| row.id.clone()).collect();
    if ids.is_empty() {
        return;
    }
    let exact = cluster.query_exact_rows(&ids).await.into_iter();
    let exits: HashMap<_, _> = exact.filter_map(|row| Some(((row.id, row.times.submit), row.outcome.exit?))).collect();
    for row in rows.iter_mut().filter(|row| may_be_truncated(row)) {
        if let Some(&exit) = exits.get(&(row.id.clone(), row.times.submit)) {
            row.outcome.exit = Some(exit);
            row.outcome.exit_may_be_cut = None;
        }
    }
}

/// Adds what accounting knows to the controller's `jobs`, and puts before them the runs that only accounting knows.
/// `listed` holds the ids of all that the controller knows. One that it shows as COMPLETING or REVOKED takes its row's state
/// if it had ended by `ended_by`.
pub fn merge_accounting(mut jobs: Vec<Job>, rows: Vec<Job>, listed: &HashSet<Text>, ended_by: Timestamp) -> Vec<Job> {
    let get_identity = |job: &Job| (job.id.clone(), if job.is_task_range() { None } else { job.array_task_id.clone() });
    let indices: HashMap<_, _> = jobs.iter().enumerate().map(|(index, job)| (get_identity(job), index)).collect();
    let mut earlier = Vec::new();
    for mut row in rows {
        match indices.get(&get_identity(&row)).map(|&index| &mut jobs[index]) {
            Some(job) if is_earlier_run(&row, job) => {
                row.outcome.superseded = Some(true);
                let inherited = Job {
                    mail: job.mail.clone(),
                    trust: Trust::Slurm,
                    submission: Submission {
                        command: job.submission.command.clone(),
                        comment: job.submission.comment.clone(),
                        cron: job.submission.cron,
                        ..Submission::default()
                    },
                    files: JobFiles {
                        stdout: job.files.stdout.clone(),
                        stderr: job.files.stderr.clone(),
                        ..JobFiles::default()
                    },
                    ..Job::default()
                };
                track::fill_missing_fields(&mut row, &inherited);
                earlier.push(row);
            }
            Some(job)
                if row.state.get_phase() == Phase::Ended
                    && (row.state == job.state || hides_final_state(&row, job, ended_by)) =>
            {
                if job.state != row.state {
                    job.state = row.state.clone();
                    job.times.end = row.times.end;
                    job.outcome.exit = job.outcome.exit.filter(|exit| !exit.is_success()).or(row.outcome.exit);
                }
                job.outcome.derived_exit =
                    job.outcome.derived_exit.filter(|exit| !exit.is_success()).or(row.outcome.derived_exit);
                track::fill_missing_fields(job, &row);
            }
            Some(_) => {}
            // Tasks that were cancelled before they started have their array's id.
            None if !listed.contains(&row.id) || (row.array_job_id.is_some() && !row.has_run()) => earlier.push(row),
            None => {}
        }
    }
    earlier.append(&mut jobs);
    earlier
}

fn hides_final_state(row: &Job, job: &Job, ended_by: Timestamp) -> bool {
    matches!(job.state, State::Completing | State::StageOut | State::Revoked)
        && row.times.end.is_some_and(|end| end <= ended_by)
}

fn is_earlier_run(row: &Job, job: &Job) -> bool {
    let ended_as_it_was_submitted =
        row.state != job.state && row.times.end.is_some() && row.times.end <= job.times.submit;
    job.restarts > Some(0)
        && (row.outcome.superseded.is_some() || row.times.submit < job.times.submit || ended_as_it_was_submitted)
}

/// Replaces the uid that accounting gives in `cancelled_by` with a user name.
pub async fn resolve_canceller_names(jobs: &mut [Job]) {
    let uids: HashSet<u32> = jobs.iter().filter_map(|job| job.outcome.cancelled_by.as_ref()?.parse().ok()).collect();
    if uids.is_empty() {
        return;
    }
    let names = super::process::query_directory(|| {
        uids.into_iter().filter_map(|uid| Some((uid, Account::lookup_uid(uid)?.name))).collect::<HashMap<_, _>>()
    });
    let names = names.await.unwrap_or_default();
    for by in jobs.iter_mut().filter_map(|job| job.outcome.cancelled_by.as_mut()) {
        if let Some(name) = by.parse().ok().and_then(|uid| names.get(&uid)) {
            by.clone_from(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Exit, JobOutcome, JobTimes};

    #[test]
    fn a_job_that_stays_completing_takes_the_state_of_its_row() {
        let exit = Some(Exit { code: 3, signal: 0 });
        let shown = Job { id: "7".into(), state: State::Completing, ..Job::default() };
        let row = Job {
            state: State::Failed,
            times: JobTimes { end: Some(Timestamp::from_unix(100)), ..shown.times.clone() },
            outcome: JobOutcome { exit, ..shown.outcome.clone() },
            ..shown.clone()
        };
        let merge_until = |ended_by| {
            let ended_by = Timestamp::from_unix(ended_by);
            let jobs = merge_accounting(vec![shown.clone()], vec![row.clone()], &HashSet::default(), ended_by);
            jobs.into_iter().map(|job| (job.state, job.outcome.exit)).collect::<Vec<_>>()
        };
        assert_eq!(merge_until(99), [(State::Completing, None)]);
        assert_eq!(merge_until(100), [(State::Failed, exit)]);
    }
}
