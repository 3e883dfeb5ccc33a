//! `rerun`.

use super::print_lines;
use crate::action::{self, OwnerClient, RerunOptions};
use crate::config::ConfigError;
use crate::context::AppContext;
use crate::pipeline::lookup::{ClusterClient, parse_job_id};
use crate::service::ServiceRequest;
use crate::user_process::Accounts;
use anyhow::{anyhow, bail};
use std::io::Write;

/// Run a failed job, or an array's failed tasks, again with the diagnosed fix
///
/// Shows what it will do, and asks. While the controller has the job, it is requeued with the same script, arguments and environment. After that, its stored script is submitted again.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald rerun 1010684                  With more memory or time, or without the failed node
  jobherald rerun 203 --mem 64G --yes      The failed tasks of array 203
  jobherald rerun 1010684 --dry-run        Only show the plan")]
pub struct RerunArgs {
    /// A job, an array, or one of its tasks
    #[arg(value_parser = parse_job_id)]
    job: String,
    #[command(flatten)]
    options: RerunOptions,
    /// The job's cluster [default: SLURM_CLUSTERS, else the local cluster]
    #[arg(short = 'M', long, alias = "clusters")]
    cluster: Option<String>,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

pub async fn run_rerun(args: RerunArgs, context: AppContext) -> anyhow::Result<()> {
    let clusters = ClusterClient::select_clusters(args.cluster.as_slice(), &context).await?;
    let [cluster] = &clusters[..] else {
        bail!(ConfigError::new("several clusters are selected: name the job's with -M".into()))
    };
    let identity = Accounts::default().resolve_identity(&context.config.user).await?;
    let client = OwnerClient::new(identity, cluster.commands.get_settings().clone());
    if !args.dry_run {
        let report = client.recover_reruns().await?;
        if !report.records.is_empty() {
            print_lines(format!("Finished an interrupted rerun. {}", action::describe_report(&report).join("\n")));
        }
        if let Some(error) = report.error {
            tracing::warn!("an interrupted rerun cannot be finished: {error}");
        }
        if report.records.iter().any(|record| args.job.split('_').next() == Some(&record.rerun.run.parent_id)) {
            return Ok(());
        }
    }
    let events = cluster.explain_job(&args.job, &context).await?;
    let plan = client.plan_rerun(&events, &args.options, context.clock.now()).await;
    let plan = plan.map_err(|error| anyhow!("cannot rerun job {}: {error}. Nothing was changed", args.job))?;
    print_lines(action::describe_plan(&plan).join("\n"));
    if args.dry_run {
        print_lines("\nThis is a dry run: nothing was changed.");
        return Ok(());
    } else if !args.yes && !prompt_for_confirmation()? {
        bail!("not confirmed, so nothing was changed. To skip the question, add --yes");
    }
    let report = client.execute_plan(plan).await;
    print_lines(format!("\n{}", action::describe_report(&report).join("\n")));
    if !report.records.is_empty() {
        ServiceRequest::from_manual_rerun(&args.job, &action::summarize_report(&report)).send_to_watchers(&context);
    }
    match report.error {
        Some(error) => bail!("the rerun of job {} did not complete: {error}", args.job),
        None => Ok(()),
    }
}

fn prompt_for_confirmation() -> std::io::Result<bool> {
    write!(std::io::stdout(), "\nContinue? [y/N] ")?;
    std::io::stdout().flush()?;
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes"))
}
