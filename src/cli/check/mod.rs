//! `check`: one module per group of checks.

mod chat;
mod notifiers;
mod report;
mod rules;
mod secrets;
mod site;
mod slurm;
mod sources;
mod user;

pub use notifiers::find_disallowed_addresses;
pub use rules::find_contradiction;
pub use site::build_site;
pub use slurm::parse_slurm_user;

use super::keep_alive::{self, WatcherStatus};
use super::subscription_file::detect_site_watcher;
use crate::config::Config;
use crate::context::AppContext;
use crate::service::{Principal, load_status};
use crate::store::Store;
use crate::util::text::format_count;
use nix::unistd::{AccessFlags, eaccess};
use report::CheckReport;

/// Find problems that would prevent delivery, and show how to fix them
///
/// Reads the configuration, your subscription, the templates and the catalog of causes, and tests each source and the mail relay. Exits with 2 for an error in a file, with 1 if a test failed, and with 0 if there are only warnings.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald check                  Sends nothing
  jobherald check --send           Also sends each notifier a sample
  sudo jobherald check --config /etc/jobherald/config.toml --user alice")]
pub struct CheckArgs {
    /// Send a sample to each notifier, the subscription's included
    #[arg(long)]
    send: bool,
    /// Test this user's log, subscription and address, as the watcher would
    #[arg(long, value_name = "NAME", value_hint = clap::ValueHint::Username)]
    user: Option<String>,
}

pub async fn run_check(args: CheckArgs, mut context: AppContext) -> anyhow::Result<()> {
    detect_site_watcher(&mut context.config);
    let config = &context.config;
    let transport = context.create_transport()?;
    let mut report = CheckReport::default();
    check_configuration(&mut report, &context);
    site::check_site_file(&mut report, config);

    let name = args.user.as_deref().unwrap_or(&config.user);
    let identity = user::resolve_identity(&mut report, name, config);
    let subscription = match &identity {
        Some(identity) => user::check_subscription(&mut report, identity, &context).await,
        None => None,
    };
    let watcher = WatcherStatus::from_context(&context);
    let jobs = sources::check_sources(&mut report, &context, &watcher).await;
    if let Some(identity) = &identity
        && args.user.is_some()
    {
        user::check_address(&mut report, name, config);
        user::check_log_access(&mut report, identity, jobs, &context).await;
    }
    let notifiers = notifiers::NotifierSet::new(name, subscription.as_ref(), &context);
    notifiers.check_mail(&mut report, &transport).await;
    if args.send {
        notifiers.send_samples(&mut report, &transport, args.user.is_some()).await;
    }
    chat::check_bots(&mut report, &context, &transport).await;
    check_state(&mut report, &context, &watcher);
    report.print_totals()
}

fn check_configuration(report: &mut CheckReport, context: &AppContext) {
    let config = &context.config;
    match &config.path {
        Some(path) => {
            let rules = config.rule_set.rules.len();
            let notifiers = config.rule_set.notifiers.len() - 1;
            report.add_success(format!(
                "{}: {}, {}",
                path.display(),
                format_count(rules, "rule"),
                format_count(notifiers, "notifier")
            ));
            secrets::check_secrets(report, path);
        }
        None => {
            report.add_success(format!("there is no {}, so the defaults apply", Config::get_default_path().display()))
        }
    }
    for error in config.list_errors() {
        report.add_config_error(&error, "The watcher will not start like this. Give it the secret where it runs.");
    }
    for error in context.renderer.find_template_errors() {
        report
            .add_config_error(format!("templates: {error}"), "Fix the template, or remove it to use the built-in one.");
    }
    if config.settings.causes.is_some() {
        for error in context.catalog.validate_entries() {
            report.add_config_error(format!("causes: {error}"), "Fix the entry, or remove it.");
        }
    }
    rules::check_rules(report, &config.rule_set, None, config);
}

fn check_state(report: &mut CheckReport, context: &AppContext, watcher: &WatcherStatus) {
    let config = &context.config;
    let directory = &config.state_dir;
    let option = keep_alive::format_config_option(config.path.as_deref());
    let existing_ancestor = directory.ancestors().find(|directory| directory.exists()).unwrap_or(directory);
    let is_writable =
        existing_ancestor.is_dir() && eaccess(existing_ancestor, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
    match Store::open(directory) {
        _ if !is_writable => report.add_failure(
            format!("{} cannot keep the state in {}", config.user, directory.display()),
            "Run this as the watcher's user, or set `state_dir` to a directory of your own.",
        ),
        Err(error) => report.add_failure(format!("{error:#}"), ""),
        Ok(store) => {
            let status = store
                .and_then(|store| load_status(&store, &Principal::Operator, context.clock.now()).ok())
                .unwrap_or_default();
            let failed_count = status.given_up.iter().map(|group| group.messages as usize).sum();
            if failed_count > 0 {
                report.add_warning(
                    format!("{} could not be delivered", format_count(failed_count, "message")),
                    format!("`jobherald status{option}` shows the errors, and `jobherald retry{option}` sends them."),
                );
            }
        }
    }
    match watcher {
        WatcherStatus::None if config.is_site_configuration() => {
            report.add_warning(watcher.to_string(), "Start it: systemctl enable --now jobherald");
        }
        WatcherStatus::None => report.add_warning(
            watcher.to_string(),
            format!("`jobherald watch{option}` runs one, and `jobherald init --keep-alive{option}` shows how to keep it alive."),
        ),
        WatcherStatus::StoppedSite => report.add_warning(
            watcher.to_string(),
            "Ask the administrators to start it, or to remove site.toml so that users' own watchers take over.",
        ),
        _ => report.add_success(watcher.to_string()),
    }
}
