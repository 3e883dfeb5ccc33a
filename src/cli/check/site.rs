//! Compares the public site file with the site's configuration.

use super::CheckReport;
use crate::cli::keep_alive::format_config_option;
use crate::config::{Config, Site};
use crate::store::Lease;
use std::os::unix::fs::MetadataExt;

/// Returns the contents that the site file should have for `config`.
pub fn build_site(config: &Config) -> Site {
    Site::from_config(config, Lease::find_holder(&config.state_dir).is_some())
}

pub fn check_site_file(report: &mut CheckReport, config: &Config) {
    let path = Site::get_path();
    let option = format_config_option(config.path.as_deref());
    if config.path.is_none()
        && config.get_other_site_watcher().is_none()
        && std::fs::File::open(Site::get_config_path()).is_ok()
    {
        let option = format_config_option(Some(&Site::get_config_path()));
        report.add_warning("this is not the site's configuration", format!("For that, run `jobherald check{option}`."));
    }
    if !config.is_site_configuration() {
        return;
    }
    let Some(declared) = &config.site else {
        // A root watcher that only reads captures may be a trial, which needs no site file.
        if config.sources.iter().any(|source| source.get_scope().is_some()) {
            report.add_warning(
                format!("no {} declares this watcher, so users who run their own are notified twice", path.display()),
                format!("Run `jobherald init --declare{option}`."),
            );
        }
        return;
    };
    let differences = list_differing_keys(declared, &build_site(config));
    let lacks_permission = |path: &std::path::Path, bit| path.metadata().is_ok_and(|file| file.mode() & bit == 0);
    if lacks_permission(&path, 0o004) || path.parent().is_some_and(|directory| lacks_permission(directory, 0o001)) {
        report.add_warning(format!("users cannot read {}", path.display()), "Give it mode 644, and its directory 755.");
    } else if differences.is_empty() {
        report.add_success(format!("{} agrees with the configuration", path.display()));
    }
    if !differences.is_empty() {
        report.add_warning(
            format!("{} and the configuration differ in: {}", path.display(), differences.join(", ")),
            format!("Users' commands go by the former. Run `jobherald init --declare --force{option}`."),
        );
    }
}

fn list_differing_keys(declared: &Site, expected: &Site) -> Vec<&'static str> {
    let to_set = |list: &Vec<String>| list.iter().cloned().collect::<std::collections::BTreeSet<_>>();
    // An omitted list only disables validation in `subscribe`.
    let differs = |declared: &Option<Vec<String>>, expected: &Option<Vec<String>>| {
        declared.as_ref().is_some_and(|declared| Some(to_set(declared)) != expected.as_ref().map(to_set))
    };
    let keys = [
        ("serves_subscriptions", declared.serves_subscriptions() != expected.serves_subscriptions()),
        ("socket", Some(Site::get_socket_path(Some(declared))) != expected.socket),
        (
            "subscriptions",
            Site::get_subscription_pattern(Some(declared)) != Site::get_subscription_pattern(Some(expected)),
        ),
        ("mail_spool", Site::get_mail_spool(Some(declared)) != Site::get_mail_spool(Some(expected))),
        ("shared", differs(&declared.shared, &expected.shared)),
        ("allow_hosts", differs(&declared.allow_hosts, &expected.allow_hosts)),
        ("allow_actions", declared.allow_actions.unwrap_or(true) != expected.allow_actions.unwrap_or(true)),
        ("allow_domains", differs(&declared.allow_domains, &expected.allow_domains)),
    ];
    keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
}
