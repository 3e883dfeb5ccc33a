//! `why --log`: diagnoses a job from its output alone.

use crate::cli::input;
use crate::context::AppContext;
use crate::diagnose::log::LogExcerpt;
use crate::model::{Cause, Diagnosis, Event, Exit, Job, JobFiles, JobOutcome, Snapshot, State, Timestamp};
use crate::pipeline::lookup::build_current_event;
use crate::user_process::excerpt::{read_excerpt, search_excerpt};
use crate::{diagnose, host};
use anyhow::Context;
use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Diagnoses the one job that wrote all of `paths`.
pub fn explain_files(
    paths: &[PathBuf],
    state: Option<State>,
    exit: Option<Exit>,
    context: &AppContext,
) -> anyhow::Result<Event> {
    let first_path = paths.first().context("no log was given")?;
    let is_state_assumed = state.is_none() && exit.is_none();
    let state = state.unwrap_or(if exit.is_some_and(Exit::is_success) { State::Completed } else { State::Failed });
    let work_dir = std::path::absolute(first_path)?.parent().map(|directory| directory.to_string_lossy().into());
    let job = Job {
        state,
        outcome: JobOutcome { exit, ..JobOutcome::default() },
        files: JobFiles { work_dir, ..JobFiles::default() },
        ..Job::default()
    };

    let (mut files, mut logs): (Vec<_>, Vec<_>) = paths.iter().map(|path| read_log(path)).collect::<Result<_, _>>()?;
    // The first log may be anyone's, so only regular files of its own owner are followed.
    let owner = get_file_owner(first_path).unwrap_or_else(host::get_uid);
    for step_log in diagnose::log::find_unread_step_logs(&job, &logs).iter().map(Path::new) {
        if get_file_owner(step_log) == Some(owner)
            && let Ok((file, log)) = read_log(step_log)
        {
            files.push(file);
            logs.push(log);
        }
    }
    let mut report = context.catalog.analyze_logs(&job, &logs);
    if report.needs_deep_search {
        for (file, log) in files.iter_mut().zip(&mut logs) {
            // A pipe cannot be read again.
            if log.is_truncated() && file.rewind().is_ok() {
                log.text = search_excerpt(file).with_context(|| format!("cannot read {}", log.path))?;
            }
        }
        report = context.catalog.analyze_logs(&job, &logs);
    }

    let stdout = first_path.to_str().filter(|path| *path != "-").map(|path| path.replace('%', "%%").into());
    let mut event = build_current_event(Snapshot {
        at: Timestamp::EPOCH,
        is_dated: false,
        job: Job { files: JobFiles { stdout, work_dir: None, ..job.files }, ..job },
    });
    if is_state_assumed && report.diagnosis.is_none() {
        event.job.state = State::UNKNOWN;
        event.diagnosis = Some(Diagnosis::new(
            Cause::Unknown,
            "Nothing in this log shows a failure.",
            "If the job did fail, its error may be in another file. `--state` and `--exit` add what Slurm recorded.",
        ));
    } else {
        diagnose::diagnose_event(&mut event, report, None);
    }
    Ok(event)
}

fn read_log(path: &Path) -> anyhow::Result<(File, LogExcerpt)> {
    let mut file = input::open_file(path)?;
    let text = read_excerpt(&mut file).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((file, LogExcerpt { path: path.to_string_lossy().into(), text }))
}

/// Returns the uid that owns `path`, if it is a regular file.
fn get_file_owner(path: &Path) -> Option<u32> {
    path.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.uid())
}
