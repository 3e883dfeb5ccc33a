//! `link` and `unlink`.

use super::print_lines;
use crate::config::Config;
use crate::context::AppContext;
use crate::service::ServiceRequest;
use crate::store::Lease;
use crate::util::text::format_count;
use anyhow::bail;

/// Tries the caller's running watcher, then the site's watcher, then the store of the caller's stopped one.
pub fn run_link(context: AppContext) -> anyhow::Result<()> {
    let config = &context.config;
    let query_own: &dyn Fn() -> _ = &|| ServiceRequest::Link.execute_on_own_store(&context);
    let query_site: &dyn Fn() -> _ = &|| ServiceRequest::Link.send_to_socket(config);
    let is_running = Lease::find_holder(&config.state_dir).is_some();
    let mut first_error = None;
    for send_request in if is_running { [query_own, query_site] } else { [query_site, query_own] } {
        match send_request() {
            Some(Ok(text)) => {
                print_lines(text.trim_end());
                return Ok(());
            }
            Some(Err(error)) => first_error = first_error.or(Some(error)),
            None => {}
        }
    }
    match first_error {
        Some(error) => Err(error),
        None if config.list_bots().is_empty() => {
            bail!("this configuration has no chat commands, and {}", describe_missing_watchers(config))
        }
        None => bail!("{}: start `jobherald watch` first", describe_missing_watchers(config)),
    }
}

fn describe_missing_watchers(config: &Config) -> String {
    format!(
        "no watcher has run with the state in {}, nor does a site's watcher respond at {}",
        config.state_dir.display(),
        config.get_socket_path().display()
    )
}

pub fn run_unlink(context: AppContext) -> anyhow::Result<()> {
    let responses = ServiceRequest::Unlink.send_to_watchers(&context);
    if responses.is_empty() {
        bail!(describe_missing_watchers(&context.config));
    }
    let mut link_count = 0;
    for response in responses {
        link_count += response?.parse::<usize>()?;
    }
    print_lines(match link_count {
        0 => "There was no link.".into(),
        count => format!("Removed {}.", format_count(count, "link")),
    });
    Ok(())
}
