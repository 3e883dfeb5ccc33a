//! Finds settings in slurm.conf that conflict with a source or a rule.

use super::CheckReport;
use crate::cli::keep_alive::quote_for_shell;
use crate::cli::mail_prog;
use crate::config::{Config, OWNER, Site, SlurmSettings, SourceSettings, Users};
use crate::model::{Job, Seconds};
use crate::slurm::Commands;
use crate::source::slurm::spool;
use crate::util::text::format_duration;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// `poll_times` holds the source's interval and the age of cron's last poll.
pub async fn check_slurm_conf(
    report: &mut CheckReport,
    source: &SourceSettings,
    settings: &SlurmSettings,
    queue: &[Job],
    poll_times: (Seconds, Seconds),
    config: &Config,
) {
    let keys = match Commands::new(settings.clone(), config.zone.clone()).query_configuration().await {
        Ok(keys) => keys,
        Err(error) => {
            return report.add_failure(
                format!("{}: {error}", source.get_name()),
                "The watcher needs `scontrol` for jobs' mail settings.",
            );
        }
    };
    let get_value = |name: &str| keys.get(name).map_or("", String::as_str);
    let slurm_user = parse_slurm_user(get_value("SlurmUser"));
    let is_privileged = crate::host::get_uid() == 0 || slurm_user.is_some_and(|(name, _)| name == config.user);
    if get_value("PrivateData").split(',').any(|hidden| hidden.trim() == "jobs") && !is_privileged {
        check_private_data(report, source, queue, config);
    }
    if let Some(age) = get_value("MinJobAge").split(' ').next().and_then(|age| age.parse().ok()).filter(|&age| age > 0)
    {
        check_min_job_age(report, Seconds(age), poll_times);
    }
    check_mail_prog(report, get_value("MailProg"), settings, slurm_user, config);
}

/// Parses the name and uid from a value such as `slurm(64030)`.
pub fn parse_slurm_user(value: &str) -> Option<(&str, u32)> {
    let (name, uid) = value.strip_suffix(')')?.split_once('(')?;
    Some((name, uid.parse().ok()?))
}

fn check_private_data(report: &mut CheckReport, source: &SourceSettings, queue: &[Job], config: &Config) {
    let watches_others =
        source.get_scope().is_some_and(|scope| scope.users != Users::Only(vec![config.user.to_string()]));
    if watches_others && queue.iter().all(|job| job.user.as_ref() == Some(&config.user)) {
        report.add_warning(
            format!("{}: slurm.conf has PrivateData=jobs, and no other user's job shows", source.get_name()),
            format!(
                "Slurm hides them without an error, unless you are an operator or their account's coordinator.\nAn administrator can run: sacctmgr add coordinator account=ACCOUNT names={}",
                config.user
            ),
        );
    }
}

fn check_min_job_age(report: &mut CheckReport, age: Seconds, (interval, last_poll_age): (Seconds, Seconds)) {
    let (finding, remedy) = if interval >= age {
        (format!("polls are {} apart", format_duration(interval)), "Set `interval`")
    } else if last_poll_age > age {
        (format!("the last poll was {} ago", format_duration(last_poll_age)), "Have cron repeat it at an interval")
    } else {
        return;
    };
    report.add_warning(
        format!("{finding}, and Slurm forgets an ended job after {} (MinJobAge)", format_duration(age)),
        format!("Short jobs then show only in accounting, without their mail settings, or not at all.\n{remedy} well below that."),
    );
}

fn check_mail_prog(
    report: &mut CheckReport,
    program: &str,
    settings: &SlurmSettings,
    slurm_user: Option<(&str, u32)>,
    config: &Config,
) {
    let requested = config.rule_set.rules.iter().filter(|rule| rule.conditions.requested == Some(true));
    let name = Path::new(program).file_name().and_then(|name| name.to_str());
    if name != Some(mail_prog::NAME) {
        let is_off = matches!(name, None | Some("true" | "false" | "null" | "(null)"));
        for rule in requested.filter(|rule| !is_off && rule.notify.iter().any(|name| name == OWNER)) {
            report.add_warning(
                format!(
                    "{} has requested = true and Slurm's MailProg is {program}, so users get each mail twice",
                    rule.label
                ),
                "Set MailProg=/usr/bin/jobherald-mail in slurm.conf, or remove the rule.",
            );
        }
        return;
    }
    if !config.is_site_configuration() {
        return;
    }
    if requested.count() == 0 {
        report.add_warning(
            "MailProg is jobherald-mail, but no rule sends what jobs request with --mail-type",
            "Add a [[rule]] with requested = true and notify = \"owner\".",
        );
    }
    let directory = settings.mail_spool.clone().unwrap_or_else(|| Site::get_mail_spool(config.site.as_ref()));
    let (name, uid) = slurm_user.unwrap_or(("root", 0));
    let has_other_owner = uid != 0 && directory.metadata().is_ok_and(|directory| directory.uid() != uid);
    match spool::find_permission_error(&directory)
        .map(|error| error.to_string())
        .or_else(|| has_other_owner.then(|| format!("{name} cannot write to {}", directory.display())))
    {
        Some(error) => report.add_failure(
            format!("MailProg's spool: {error}"),
            format!(
                "On the controller, where the watcher must run too: install -d -m 700 -o {name} {}",
                quote_for_shell(&directory)
            ),
        ),
        None => report.add_success(format!("MailProg spools its invocations in {}", directory.display())),
    }
}
