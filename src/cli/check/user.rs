//! Checks one user's subscription, address and log through the watcher's access path.

use super::{CheckReport, rules, secrets};
use crate::config::{Config, SlurmSettings, SourceSettings, Subscription};
use crate::context::AppContext;
use crate::host::{self, Account};
use crate::model::{Job, Seconds};
use crate::slurm::{Commands, Selection};
use crate::user_process::{FileContents, Identity, ReadError, ReadKind, ReadRequest, UserProcess};
use crate::util::text::{format_count, quote_code};
use crate::util::values::List;
use std::time::Duration;

pub fn resolve_identity(report: &mut CheckReport, name: &str, config: &Config) -> Option<Identity> {
    match Account::lookup_name(name) {
        Some(account) if host::get_uid() == 0 || account.uid == host::get_uid() => {
            return Some(Identity { groups: account.query_group_ids(), account });
        }
        Some(_) => report.add_failure(
            format!("only root can read the logs and the subscription of {name}"),
            "A watcher without root reports other users' jobs from Slurm's record alone.",
        ),
        None if name == config.user => {}
        None => report.add_failure(
            format!("this machine knows no user {}", quote_code(name)),
            "Their logs and subscription can be read only where `getent passwd` finds them.",
        ),
    }
    None
}

async fn read_as_user(identity: &Identity, path: &str, kind: ReadKind) -> Result<FileContents, ReadError> {
    let request = ReadRequest { path: path.into(), kind, after: None };
    let read = async { Some(UserProcess::start(identity).await?.read_file(request).await) };
    let response = tokio::time::timeout(Duration::from_secs(10), read).await;
    response.ok().flatten().unwrap_or(Err(ReadError::Io("the reader process failed or timed out after 10 s".into())))
}

pub async fn check_subscription(
    report: &mut CheckReport,
    identity: &Identity,
    context: &AppContext,
) -> Option<Subscription> {
    let config = &context.config;
    let name = &identity.account.name;
    let path = config.get_subscription_path(name, &identity.get_home());
    let origin = path.display().to_string();
    let file = read_as_user(identity, &origin, ReadKind::Subscription).await;
    match file.map(|file| Subscription::parse(&file.text, &origin, name, config)) {
        Ok(Ok(subscription)) => {
            let rules = subscription.rule_set.rules.len();
            let notifiers = subscription.rule_set.notifiers.len();
            report.add_success(format!(
                "{origin}: {}, {}",
                format_count(rules, "rule"),
                format_count(notifiers, "notifier")
            ));
            if *name == config.user {
                secrets::check_secrets(report, &path);
            }
            rules::check_rules(report, &subscription.rule_set, Some(name), config);
            let global_mutes = subscription.mutes.iter().filter(|mute| mute.job.is_none() && mute.job_name.is_none());
            for mute in global_mutes.filter(|mute| !mute.has_expired(context.clock.now())) {
                let zone = subscription.zone.as_ref().unwrap_or(&config.zone);
                report.add_warning(
                    format!("{name} has muted {}", crate::cli::mute::describe_mute(mute, zone)),
                    "`jobherald mute --off` ends that.",
                );
            }
            return Some(subscription);
        }
        Ok(Err(error)) => report.add_config_error(&error.summary, error.report.split_once('\n').unwrap_or_default().1),
        Err(ReadError::NotFound) => report.add_success(format!("{name} has no subscription at {origin}")),
        Err(ReadError::Invalid(reason)) => report.add_config_error(format!("{origin} is ignored: {reason}"), ""),
        Err(ReadError::Io(reason)) => {
            report.add_failure(
                format!("{origin} cannot be read as {name}: {reason}"),
                "Check its mode, and that its directory is mounted here.",
            );
        }
    }
    None
}

pub fn check_address(report: &mut CheckReport, name: &str, config: &Config) {
    match config.addresses.get_user_address(name) {
        Some(address) => report.add_success(format!("mail to {name} goes to {address}")),
        None => report.add_warning(
            format!("{name} has no mail address"),
            "List one in the file that `addresses` in [smtp] names.",
        ),
    }
}

/// Opens the log of the user's latest job. `jobs` are those that the sources listed.
pub async fn check_log_access(report: &mut CheckReport, identity: &Identity, mut jobs: Vec<Job>, context: &AppContext) {
    let config = &context.config;
    let Account { name, uid, .. } = &identity.account;
    let logs = &config.settings.logs;
    if !logs.read {
        return report.add_success("no log is read, since [logs] has read = false");
    } else if *uid < logs.min_uid {
        let finding = format!("the logs of {name} are not read, since their uid is below {}", logs.min_uid);
        return report.add_warning(finding, "If they are a person, lower `min_uid` in [logs].");
    }
    let is_users_batch_job =
        |job: &Job| job.user.as_ref() == Some(name) && job.has_run() && job.submission.batch != Some(false);
    for source in config.list_effective_sources() {
        if let (SourceSettings::Slurm(slurm), false) = (source, jobs.iter().any(is_users_batch_job)) {
            let slurm = Commands::new(
                SlurmSettings { users: Some(List(vec![name.to_string()])), ..slurm },
                config.zone.clone(),
            );
            let now = context.clock.now();
            let week = Selection::Scope(now - Seconds::days(7), now);
            jobs.extend(slurm.query_sacct(week).await.ok().flatten().unwrap_or_default());
        }
    }
    let latest = jobs.into_iter().filter(is_users_batch_job).max_by_key(|job| job.times.start);
    let Some((path, job)) = latest.and_then(|mut job| {
        job.assume_default_log();
        Some((job.get_stderr_path()?, job))
    }) else {
        return report.add_warning(
            format!("{name} has no recent batch job whose log could be tested"),
            "Try again once one has run.",
        );
    };
    let log = format!("{path}, the log of job {},", job.get_label());
    match read_as_user(identity, &path, ReadKind::Log).await {
        Ok(_) => report.add_success(format!("{log} can be read as {name}")),
        Err(ReadError::NotFound) => {
            report.add_warning(
                format!("{log} is not there"),
                "It may have been removed. If not, mount its file system on this machine.",
            );
        }
        Err(ReadError::Invalid(reason)) => report.add_warning(
            format!("{log} is not read: {reason}"),
            "A log must be a regular file that the job's user owns and can read on this machine.",
        ),
        Err(ReadError::Io(reason)) => report.add_failure(
            format!("{log} cannot be read as {name}: {reason}"),
            "Check the mount. Kerberised NFS refuses a user who has no ticket here.",
        ),
    }
}
