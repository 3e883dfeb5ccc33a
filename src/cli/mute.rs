//! `mute`.

use super::print_lines;
use super::subscription_file::SubscriptionFile;
use crate::config::{ConfigError, Mute, quote_toml};
use crate::context::AppContext;
use crate::rule::patterns::Glob;
use crate::service::{self, MuteOptions, MuteSelector, ServiceRequest};
use crate::util::text::format_count;
use jiff::tz::TimeZone;

/// Pause the messages about a job, a name, or all your jobs
///
/// Messages are dropped while muted, not deferred. The site's own channels are not affected.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald mute --for 8h             Everything, until tonight
  jobherald mute 1010684              One job, or all the tasks of an array
  jobherald mute 'sweep-*' --for 2d   Jobs by name
  jobherald mute --off                Unmute everything")]
pub struct MuteArgs {
    #[command(flatten)]
    options: MuteOptions,
}

pub fn run_mute(MuteArgs { options: args }: MuteArgs, context: AppContext) -> anyhow::Result<()> {
    let mut file = SubscriptionFile::open(context, true)?;
    let now = file.context.clock.now();
    let mutes = args.build_mutes(now).map_err(|error| ConfigError::new(error.to_string()))?;

    let mut remove = |predicate: &dyn Fn(&Mute) -> bool| {
        file.editor.remove_tables("mute", |table| table.clone().try_into().is_ok_and(|mute| predicate(&mute)))
    };
    remove(&|old| old.has_expired(now));
    let is_selected = |old: &Mute, new: &Mute| {
        format_selector_keys(old) == format_selector_keys(new) || (args.off && format_selector_keys(new).is_empty())
    };
    let removed_count = remove(&|old| mutes.iter().any(|new| is_selected(old, new)));
    if !args.off {
        mutes.iter().try_for_each(|mute| {
            let until = mute.until.map_or_else(String::new, |until| format!("until = \"{until}\""));
            file.editor.append_tables(&format!("[[mute]]\n{}{until}", format_selector_keys(mute)))
        })?;
    }
    if !args.off || removed_count > 0 {
        file.save_file()?;
    }

    let subscription = file.parse_subscription()?;
    if args.off {
        let request = ServiceRequest::Unmute(mutes.iter().map(MuteSelector::from).collect());
        let responses = request.send_to_watchers(&file.context).into_iter();
        let removed_count =
            removed_count + responses.filter_map(|count| count.ok()?.parse::<usize>().ok()).sum::<usize>();
        print_lines(if removed_count == 0 {
            "There was no such mute.".into()
        } else {
            format!("Ended {}.", format_count(removed_count, "mute"))
        });
    }
    for mute in &subscription.mutes {
        print_lines(format!(
            "Muted: {}",
            describe_mute(mute, subscription.zone.as_ref().unwrap_or(&file.context.config.zone))
        ));
    }
    Ok(())
}

/// Returns the TOML lines for `job` and `job_name`.
fn format_selector_keys(mute: &Mute) -> String {
    let format_line =
        |(key, glob): (&str, &Option<Glob>)| Some(format!("{key} = {}\n", quote_toml(glob.as_ref()?.as_str())));
    [("job", &mute.job), ("job_name", &mute.job_name)].into_iter().filter_map(format_line).collect()
}

pub fn describe_mute(mute: &Mute, zone: &TimeZone) -> String {
    service::describe_mute(mute, zone, "jobherald mute --off")
}
