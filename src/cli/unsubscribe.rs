//! `unsubscribe`.

use super::print_lines;
use super::subscribe::{format_subscription, list_destinations};
use super::subscription_file::SubscriptionFile;
use crate::config::ConfigError;
use crate::context::AppContext;
use crate::util::text::quote_code;

/// Stop messages permanently
///
/// Removes destinations from your subscription file, with the rules that send only to them. With no NAME it removes them all, and also turns off the mail that the site's rules send you.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald unsubscribe slack          One destination; `jobherald subscribe` lists them
  jobherald unsubscribe --site-mail    Only the site's own mail
  jobherald unsubscribe                Everything")]
pub struct UnsubscribeArgs {
    /// Destinations, as `jobherald subscribe` lists them
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The mail that the site's rules send you
    #[arg(long)]
    site_mail: bool,
}

pub fn run_unsubscribe(
    UnsubscribeArgs { names, site_mail }: UnsubscribeArgs,
    context: AppContext,
) -> anyhow::Result<()> {
    let mut file = SubscriptionFile::open(context, true)?;
    let known = list_destinations(&file.editor);
    let removes_all = names.is_empty() && !site_mail;
    if let Some(unknown_name) = names.iter().find(|name| !known.contains(name)) {
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        return Err(ConfigError::new(format!(
            "you have no destination {}; you have: {known}",
            quote_code(unknown_name)
        ))
        .into());
    }
    let names = if removes_all { known } else { names };
    for name in &names {
        file.editor.remove_notifier(name);
    }
    if site_mail || removes_all {
        file.editor.set_value("site_mail", Some("off"));
    }
    file.save_file()?;
    for name in &names {
        print_lines(format!("Removed {name}."));
    }
    if site_mail || removes_all {
        print_lines("The site's rules will not mail you. `jobherald subscribe --site-mail on` undoes that.");
    }
    if !list_destinations(&file.editor).is_empty() {
        print_lines(format!("\n{}", format_subscription(&file)?));
    }
    for note in file.list_notes() {
        print_lines(format!("\n{note}"));
    }
    Ok(())
}
