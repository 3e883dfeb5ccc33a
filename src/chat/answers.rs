//! The text of the longer replies, in the line markup of message templates. It is pure.

use super::confirmations::CONFIRMATION_TTL;
use super::reply::Reply;
use crate::model::{Event, Job, LogStatus, Seconds, Timestamp, Visibility};
use crate::notify::{Button, ButtonAction, Controls};
use crate::render::{Message, MessageKind};
use crate::service::{ActionKind, JobList, ListedJob, LogTail};
use crate::util::text::{format_duration, quote_code, truncate_text};

const HELP: &str = "\
- `why JOB`: what happened to a job, and what to do. Without JOB, your latest failure.
- `list`: your recent and live jobs. `list --failed` shows only failures.
- `log JOB`: the end of its log.
- `rerun JOB`: runs it again with the diagnosed fix, or with `--mem 64G`, `--time 8h` or `--exclude NODES`.
- `cancel JOB`: cancels it.
- `mute JOB`, `mute NAME`, `mute all --for 8h`: pauses your messages. `unmute` ends that.
- `link CODE`: links this chat account. `jobherald link` on the cluster prints the code. `unlink` ends that.
- `help`: this list.
-- `rerun` and `cancel` ask first, unless you add `--yes`. `-M CLUSTER` selects a cluster.";

pub fn write_help() -> Reply {
    Reply::from_text("Commands", HELP.lines().map(String::from).collect())
}

/// `events` are of one job, or of an array's tasks.
pub fn create_message(events: Vec<Event>) -> Message {
    let finished = events.iter().all(|event| event.kind.is_terminal());
    let form = if events.len() > 1 { MessageKind::Array { finished } } else { MessageKind::Single };
    Message::new(String::new(), form, events.into_iter().map(|event| event.with_visibility(Visibility::Private)))
}

pub fn write_question(kind: ActionKind, job: &str, mut steps: Vec<String>, key: String) -> Reply {
    steps.push(format!(
        "Within {}, choose Confirm below, or send me `yes` or `no` as a direct message.",
        format_duration(CONFIRMATION_TTL)
    ));
    let mut reply = Reply::from_text(format!("Confirm: {kind} job {}?", quote_code(job)), steps);
    let buttons = [(ButtonAction::Confirm, "Confirm"), (ButtonAction::Dismiss, "Dismiss")];
    let buttons = buttons.map(|(action, label)| Button { action, label: label.into() }).into();
    reply.controls = Some(Controls { value: key, buttons });
    reply
}

pub fn write_log(job: &Job, tails: Result<Vec<LogTail>, LogStatus>) -> Reply {
    let label = quote_code(&job.get_label());
    let tails = match tails {
        Ok(tails) => tails,
        Err(status) => {
            return Reply::from_text(format!("The log of job {label} {}.", describe_status(status)), Vec::new());
        }
    };
    let mut lines = Vec::new();
    for tail in tails {
        lines.push(format!("From {}:", quote_code(&tail.path)));
        // Four spaces start a listing, and the next two would be read as its marker.
        lines.extend(tail.lines.iter().map(|line| format!("      {line}")));
    }
    Reply::from_text(format!("The end of the log of job {label}"), lines)
}

fn describe_status(status: LogStatus) -> &'static str {
    match status {
        LogStatus::Read | LogStatus::Empty => "is empty",
        LogStatus::NotFound => "was not found",
        LogStatus::Unreadable => "cannot be read",
        LogStatus::OtherUser => "was not read, because this watcher cannot read your files",
        LogStatus::Disabled => "was not read, because this site has turned that off",
        LogStatus::TimedOut => "was not read, because its file system timed out",
        LogStatus::Overwritten => "was overwritten by another job",
    }
}

pub fn write_job_list(list: &JobList, period: Seconds, now: Timestamp) -> Reply {
    let period = format_duration(period);
    if list.jobs.is_empty() {
        return Reply::from_text(
            format!("The watcher has seen no such job of yours in the last {period}."),
            Vec::new(),
        );
    }
    // A job that was rerun is shown once, with its latest run.
    let mut ids = foldhash::HashSet::default();
    let latest_runs = list.jobs.iter().rev().filter(|job| ids.insert((&job.cluster, &job.id)));
    let mut lines: Vec<_> = latest_runs.map(|job| format_job(job, now)).collect();
    lines.reverse();
    if list.is_truncated {
        lines.push("-- Only the latest are shown. `jobherald list` on the cluster shows more.".into());
    }
    Reply::from_text(format!("Your jobs of the last {period}"), lines)
}

fn format_job(job: &ListedJob, now: Timestamp) -> String {
    let name = job.name.as_deref().map(|name| truncate_text(name, 40));
    let values = [Some(job.id.as_str()), name.as_deref(), Some(job.state.as_str())];
    let values: Vec<_> = values.into_iter().flatten().map(quote_code).collect();
    let time = match (job.ended_at, job.run_time_s) {
        (Some(ended_at), _) => format!(" {} ago", format_duration(now - ended_at)),
        (None, Some(run_time)) => format!(" for {}", format_duration(run_time)),
        (None, None) => String::new(),
    };
    let summary = job.summary.as_ref().map_or_else(String::new, |summary| format!(": {summary}"));
    format!("- {}{time}{summary}", values.join(" "))
}
