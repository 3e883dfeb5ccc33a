//! `list`: recent and live jobs, one line each.

use super::accounting;
use super::source::{DataSource, SelectionArgs};
use super::table::{format_table, format_time};
use crate::context::AppContext;
use crate::service::{JobList, ListQuery, ListedJob, MAX_LISTED_JOBS, ServiceRequest};
use crate::util::text::{format_duration, to_safe_json, truncate_text};
use clap::builder::RangedU64ValueParser;
use jiff::tz::TimeZone;
use std::io::Write;

/// List recent and live jobs, with the cause of each failure or wait
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald list
  jobherald list --failed --user alice --since 2d
  jobherald list --account lab --json | jq .cause")]
pub struct ListArgs {
    /// Only the jobs that failed
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Show at most this many ended jobs, and as many live ones
    #[arg(long, value_name = "COUNT", default_value = "1000",
          value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_LISTED_JOBS as u64))]
    limit: usize,
    /// Print one JSON object for each job
    #[arg(long)]
    json: bool,
}

pub async fn run_list(args: ListArgs, context: AppContext) -> anyhow::Result<()> {
    let selection = args.selection.to_selection(&context);
    let query = ListQuery { selection, is_failed_only: args.failed, limit: args.limit };
    let mut source = DataSource::select_source(&args.selection, &context)?;
    let list: JobList = match source.execute_query(ServiceRequest::List(query.clone()), &context)? {
        Some(list) => list,
        None => accounting::list_jobs(&query, &context).await?,
    };
    let output = if args.json {
        list.jobs.iter().map(|job| Ok(to_safe_json(job)? + "\n")).collect::<serde_json::Result<_>>()?
    } else if list.jobs.is_empty() {
        let since = format_time(query.selection.since, &context.config.zone);
        format!("No matching job since {since} that you may see. Source: {}.\n", source.get_name())
    } else {
        format_jobs(&list.jobs, &context.config.zone)
    };
    std::io::stdout().write_all(output.as_bytes())?;
    if list.is_truncated {
        tracing::warn!("only the latest {} jobs are shown; raise --limit, or add a filter", args.limit);
    }
    Ok(())
}

fn format_jobs(jobs: &[ListedJob], zone: &TimeZone) -> String {
    let has_several_clusters = jobs.iter().any(|job| job.cluster != jobs[0].cluster);
    let format_value = |value: Option<&str>| truncate_text(value.unwrap_or("-"), 24).into_owned();
    let mut table = vec![["Job", "Name", "User", "State", "Ended", "Run time", "Cause"].map(String::from).to_vec()];
    table.extend(jobs.iter().map(|job| {
        let id = format_value(Some(&job.id));
        let cause =
            job.cause.zip(job.summary.as_ref()).map(|(cause, summary)| format!("{}: {summary}", cause.as_str()));
        vec![
            match &job.cluster {
                Some(cluster) if has_several_clusters => format!("{cluster}/{id}"),
                _ => id,
            },
            format_value(job.name.as_deref()),
            format_value(job.user.as_deref()),
            format_value(Some(&job.state)),
            job.ended_at.map_or_else(|| "-".into(), |time| format_time(time, zone)),
            job.run_time_s.map_or_else(|| "-".into(), format_duration),
            cause.unwrap_or_default(),
        ]
    }));
    format_table(&table, |_| false)
}
