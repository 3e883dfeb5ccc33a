//! A batch script, from parsing to its findings. The first line is the submit line, and the second is the job's log.
#![no_main]

use jobherald::testing::script::{
    JobScript, ScriptFailure, ScriptRun, describe_changes, list_called_files, list_redirected_logs,
};
use jobherald::testing::{Job, LogExcerpt, State};
use jobherald_fuzz::CONTEXT;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = String::from_utf8_lossy(bytes);
    let [submit_line, log, body] = input.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    let state = [State::Failed, State::OutOfMemory, State::Timeout][bytes.len() % 3].clone();
    let mut job = Job { id: "7".into(), state, ..Job::default() };
    job.allocation.memory = Some(4 << 30);
    if bytes.len().is_multiple_of(2) {
        job.array_job_id = Some("7".into());
        job.array_task_id = Some("4".into());
    }
    job.files.work_dir = Some("/work".into());
    let text = format!("#!/bin/bash\n{body}");
    let report = CONTEXT.catalog.analyze_logs(&job, &[LogExcerpt { path: "job.log".into(), text: log.into() }]);
    let source = JobScript::new(&job, Some(&text), Some(submit_line));
    let failure = ScriptFailure::new(&job, &source, &report, Some("/home"));
    list_called_files(failure);
    list_redirected_logs(failure);
    let current = ScriptRun::new(&job, Some(&text), Some(submit_line));
    let previous = ScriptRun::new(&job, Some(log), Some("sbatch job.sh"));
    for finding in
        failure.find_fix(Default::default()).merge_fix(describe_changes(failure, &current, &previous)).findings
    {
        assert!(finding.text.matches('`').count() % 2 == 0 && !finding.text.contains(char::is_control));
    }
});
