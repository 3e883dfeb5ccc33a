//! `subscribe`.

mod auto_rerun;
mod listing;
mod rules;

pub use listing::{format_subscription, list_destinations};
pub use rules::RuleOptions;

use super::destinations::{Destination, Destinations};
use super::keep_alive::{self, WatcherStatus};
use super::subscription_file::SubscriptionFile;
use super::{check, print_lines, sample};
use crate::config::{Config, ConfigEditor, ConfigError, OwnerMail, Subscription, Zone};
use crate::context::AppContext;
use crate::model::{QuietHours, Schedule};
use crate::notify::SendError;
use anyhow::bail;
use std::str::FromStr;

/// Choose the notifications for your jobs, and their destinations
///
/// Adds to your subscription file, sends a test message, and reports which watcher will serve you. With no option it lists what is set.
///
/// The default rules notify you of jobs that failed, completed but probably failed, crashed but still run, will never start, finished after an hour or more, or were cancelled by someone else. They leave out interactive jobs. Where Slurm does not record who cancelled a job, you are notified if it had run for an hour.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald subscribe                                    List what is set
  jobherald subscribe --slack                            The default rules, in Slack; prompts for the URL
  jobherald subscribe --email me@example.org --digest    One mail each morning
  jobherald subscribe --to lab --job-name 'train*'       To a channel that the site shares
  jobherald subscribe --time-used 90%                    One more rule, for your existing destinations
  jobherald subscribe --quiet-hours 22:00-07:00          Nothing at night
  jobherald subscribe --auto-rerun                       Rerun with more memory or time, by itself
  jobherald subscribe --site-mail 'weekly mon 08:00'     The site's own mail, as a digest")]
pub struct SubscribeArgs {
    #[command(flatten)]
    destinations: Destinations,
    /// A notifier that the site shares, one that you have already, or `owner` for your own mail address
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    to: Vec<String>,
    /// What to call the new notifier. It replaces one of that name [default: its type]
    #[arg(long)]
    name: Option<String>,
    /// Send no test message
    #[arg(long)]
    no_test: bool,
    /// Rerun your jobs automatically after they run out of memory or time, or their node fails
    #[arg(long, conflicts_with = "digest")]
    auto_rerun: bool,
    #[command(flatten)]
    rule_options: RuleOptions,
    /// Send the messages as a digest: 'daily 08:00' (the default), 'weekly mon 08:00' or 'every 6h'
    #[arg(long, value_name = "SCHEDULE", num_args = 0..=1, default_missing_value = "daily", help_heading = SCHEDULE_HEADING)]
    digest: Option<Schedule>,
    /// Defer messages during these hours, and send them as one afterwards; or `off`
    #[arg(long, value_name = "FROM-TO", value_parser = validate_or_off::<QuietHours>, help_heading = SCHEDULE_HEADING)]
    quiet_hours: Option<String>,
    /// How to deliver the mail that the site's rules send you: `on`, `off`, or a digest's schedule
    #[arg(long, value_name = "CHOICE", value_parser = validate_or_off::<OwnerMail>, help_heading = SCHEDULE_HEADING)]
    site_mail: Option<String>,
    /// For your digests and quiet hours, such as Europe/Berlin; or `off` for the site's
    #[arg(long, value_name = "ZONE", value_parser = validate_or_off::<Zone>, help_heading = SCHEDULE_HEADING)]
    timezone: Option<String>,
}

const SCHEDULE_HEADING: &str = "When";

fn validate_or_off<T: FromStr>(text: &str) -> Result<String, T::Err> {
    if text.eq_ignore_ascii_case("off") {
        Ok("off".into())
    } else {
        text.trim().parse::<T>().map(|_| text.trim().into())
    }
}

pub async fn run_subscribe(mut args: SubscribeArgs, context: AppContext) -> anyhow::Result<()> {
    let group_advice = format_group_advice(&mut args);
    let new = args.destinations.read_values()?;
    if args.name.is_some() && new.len() != 1 {
        bail!(ConfigError::new("--name goes with one new destination, such as --slack URL".into()));
    }
    let preferences = [
        ("site_mail", args.site_mail, "on"),
        ("quiet_hours", args.quiet_hours, "off"),
        ("timezone", args.timezone, "off"),
    ];
    let adds_rules = args.auto_rerun
        || !new.is_empty()
        || !args.to.is_empty()
        || args.digest.is_some()
        || args.rule_options.is_given()?;
    let will_modify = adds_rules || preferences.iter().any(|(_, value, _)| value.is_some());
    let mut file = SubscriptionFile::open(context, will_modify)?;
    if !will_modify {
        return print_subscription(&file, "Your subscription is in").await;
    }

    for (key, value, default) in preferences {
        if let Some(value) = value {
            file.editor.set_value(key, Some(value.as_str()).filter(|value| !value.eq_ignore_ascii_case(default)));
        }
    }
    let mut notifier_names = args.to;
    for destination in new {
        notifier_names.push(add_notifier(&mut file.editor, &destination, args.name.as_deref())?);
    }
    if adds_rules {
        let mut rules = Vec::new();
        if !args.auto_rerun || !notifier_names.is_empty() {
            rules = args.rule_options.build_rules(args.digest.is_some())?;
        }
        if args.auto_rerun {
            rules.extend(auto_rerun::build_rules(&args.rule_options, &file.context.config)?);
            if notifier_names.is_empty() && list_destinations(&file.editor).is_empty() {
                notifier_names.push(crate::config::OWNER.into());
            }
        }
        add_rules(&mut file, &notifier_names, &rules, args.digest)?;
    }
    let subscription = file.parse_subscription()?;
    reject_disallowed_addresses(&notifier_names, &subscription, &file.context.config)?;
    let undelivered = if args.no_test {
        Vec::new()
    } else {
        send_test_messages(&notifier_names, &subscription, &file.context).await?
    };
    file.save_file()?;
    print_subscription(&file, "Saved in").await?;
    if let Some(advice) = group_advice {
        print_lines(advice);
    }
    if undelivered.is_empty() { Ok(()) } else { bail!("it is saved, but no test reached {}", undelivered.join("; ")) }
}

/// `--account` only filters the caller's own jobs, which a caller who expects a group's jobs would not notice.
fn format_group_advice(args: &mut SubscribeArgs) -> Option<String> {
    let accounts = args.rule_options.get_accounts().join(",");
    if accounts.is_empty() {
        return None;
    }
    let mut options = args.destinations.list_options().into_iter();
    let destination = match options.find_map(|(kind, _, value)| Some((kind, value.as_ref()?))) {
        Some(("email", address)) => format!("--email {}", keep_alive::quote_for_shell(address.as_ref())),
        // A URL is a secret, and `init` prompts for it.
        Some((kind, _)) => format!("--{kind}"),
        None => "--email ADDRESS".into(),
    };
    Some(format!(
        "\nA subscription covers only your own jobs, and --account only filters those. To watch everyone's jobs in an account, \
         with a weekly digest, set up a watcher for the group:\n    jobherald init --accounts {} {destination}",
        keep_alive::quote_for_shell(accounts.as_ref())
    ))
}

/// Returns the notifier's name. A destination that is already in the file keeps its name.
pub fn add_notifier(
    editor: &mut ConfigEditor,
    destination: &Destination,
    name: Option<&str>,
) -> anyhow::Result<String> {
    let notifiers = editor.get_notifiers();
    let keys = toml::Value::Table(destination.keys.parse()?);
    let find_identical = || notifiers.iter().find(|(_, other)| **other == keys).map(|(name, _)| name.clone());
    let numbered = (2..).map(|number| format!("{}-{number}", destination.kind));
    let find_unused_name =
        || [destination.kind.into()].into_iter().chain(numbered).find(|name| !notifiers.contains_key(name));
    let name = name.map(String::from).or_else(find_identical).or_else(find_unused_name).unwrap_or_default();
    editor.set_notifier(&name, &destination.keys)?;
    Ok(name)
}

fn add_rules(
    file: &mut SubscriptionFile,
    notifier_names: &[String],
    rules: &[String],
    digest: Option<Schedule>,
) -> anyhow::Result<()> {
    let mut names = notifier_names.to_vec();
    if names.is_empty() {
        // Other people read a shared channel, so it gets a rule only if it is named explicitly.
        let own = file.editor.get_notifiers();
        names = list_destinations(&file.editor);
        names.retain(|name| own.contains_key(name) || name == crate::config::OWNER);
    }
    if names.is_empty() {
        bail!(ConfigError::new(
            "specify a destination: --email ADDRESS, --slack URL, --mattermost URL or --to NAME".into()
        ));
    }
    let digest = digest.map(|schedule| schedule.to_string());
    let previous_rule_count = file.parse_subscription()?.rule_set.rules.len();
    for rule in rules {
        names.iter().try_for_each(|name| file.editor.add_rule(rule, digest.as_deref(), name))?;
    }
    match file.parse_subscription()?.rule_set.rules.iter().skip(previous_rule_count).find_map(check::find_contradiction)
    {
        Some(reason) => bail!(ConfigError::new(format!("nothing was changed: that can never match, since {reason}"))),
        None => Ok(()),
    }
}

/// Reports now what the watcher would otherwise drop at delivery time.
fn reject_disallowed_addresses(
    notifier_names: &[String],
    subscription: &Subscription,
    config: &Config,
) -> Result<(), ConfigError> {
    let own = notifier_names.iter().filter_map(|name| subscription.rule_set.notifiers.get(name.as_str()));
    match own.flat_map(|entry| check::find_disallowed_addresses(&*entry.notifier, &config.user, config)).next() {
        Some(address) => Err(ConfigError::new(format!(
            "nothing was changed: the site does not let mail go to {address}; `--to owner` sends to the address that it has for you"
        ))),
        None => Ok(()),
    }
}

/// Returns the destinations that failed transiently. A permanent rejection is an error.
async fn send_test_messages(
    notifier_names: &[String],
    subscription: &Subscription,
    context: &AppContext,
) -> anyhow::Result<Vec<String>> {
    let config = &context.config;
    let transport = context.create_transport()?;
    let mut undelivered = Vec::new();
    let is_served_by_site = config.get_other_site_watcher().is_some();
    for name in notifier_names.iter().map(String::as_str) {
        let find_site_notifier = || if is_served_by_site { None } else { config.rule_set.notifiers.get(name) };
        let entry = subscription.rule_set.notifiers.get(name).or_else(find_site_notifier);
        let is_reachable = |entry: &&crate::config::NotifierEntry| {
            !is_served_by_site || transport.has_mail_backend() || !entry.notifier.is_mail()
        };
        let Some(entry) = entry.filter(is_reachable) else {
            print_lines(format!("No test was sent to {name}: only the site's watcher can reach it."));
            continue;
        };
        for (destination, result) in
            sample::send_sample(name, &*entry.notifier, &config.user, context, &transport).await
        {
            match result {
                Ok(()) => print_lines(format!("Sent a test message to {destination}.")),
                Err(SendError::DestinationRejected(reason)) => {
                    bail!(
                        "nothing was changed: {destination} refused the test: {reason}. Check its address, or add --no-test"
                    )
                }
                Err(error) => undelivered.push(format!("{destination}: {error}")),
            }
        }
    }
    Ok(undelivered)
}

async fn print_subscription(file: &SubscriptionFile, heading: &str) -> anyhow::Result<()> {
    let config = &file.context.config;
    let listing = format_subscription(file)?;
    if listing.is_empty() {
        print_lines(
            "You have no subscription. Start with `jobherald subscribe --email ADDRESS`, --slack URL or --mattermost URL.",
        );
    } else {
        print_lines(format!("{heading} {}\n\n{listing}", file.path.display()));
    }
    for note in file.list_notes() {
        print_lines(format!("\n{note}"));
    }
    if let Some(shared) =
        config.get_other_site_watcher().and_then(|site| site.shared.clone()).filter(|names| !names.is_empty())
    {
        print_lines(format!("\nThe site shares these for --to: {}", shared.join(", ")));
    }
    let watcher = WatcherStatus::from_context(&file.context);
    print_lines(format!("\n{watcher}"));
    if matches!(watcher, WatcherStatus::None | WatcherStatus::Periodic { .. }) && !listing.is_empty() {
        print_lines(keep_alive::format_instructions(&file.context).await);
    }
    Ok(())
}
