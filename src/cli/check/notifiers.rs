//! Tests the mail transport, and sends a sample through each notifier.

use super::CheckReport;
use crate::cli::sample::{self, list_recipients};
use crate::config::{Config, NotifierEntry, OWNER, Subscription};
use crate::context::AppContext;
use crate::model::{Audience, Text};
use crate::notify::{Notifier, SendError, Transport, is_in_domains};

/// The notifiers that the configuration and one user's subscription define or reference.
pub struct NotifierSet<'a> {
    notifiers: Vec<(&'a Text, &'a NotifierEntry, NotifierOrigin)>,
    user: &'a str,
    context: &'a AppContext,
}

#[derive(Clone, Copy, PartialEq)]
enum NotifierOrigin {
    Configuration,
    Subscription,
}

/// Returns the addresses of `notifier` that the watcher serving `user` does not allow.
pub fn find_disallowed_addresses(notifier: &dyn Notifier, user: &str, config: &Config) -> Vec<String> {
    let mut recipients = list_recipients(notifier, user, config);
    recipients.retain(|recipient| match config.get_other_site_watcher() {
        Some(site) => notifier.is_mail() && !is_in_domains(&recipient.target, site.allow_domains.as_deref()),
        None => !config.addresses.is_recipient_allowed(recipient),
    });
    recipients.into_iter().map(|recipient| recipient.target).collect()
}

impl<'a> NotifierSet<'a> {
    pub fn new(user: &'a str, subscription: Option<&'a Subscription>, context: &'a AppContext) -> Self {
        let config = &context.config;
        let served = if config.get_other_site_watcher().is_none() { subscription } else { None };
        let mut rules = config.rule_set.rules.iter().chain(served.iter().flat_map(|served| &served.rule_set.rules));
        let mails_owners = rules.any(|rule| rule.notify.iter().any(|name| name == OWNER));
        let configured = config.rule_set.notifiers.iter().filter(|(name, _)| *name != OWNER || mails_owners);
        let subscribed = subscription.into_iter().flat_map(|subscription| &subscription.rule_set.notifiers);
        let notifiers = configured
            .map(|(name, entry)| (name, entry, NotifierOrigin::Configuration))
            .chain(subscribed.map(|(name, entry)| (name, entry, NotifierOrigin::Subscription)))
            .collect();
        Self { notifiers, user, context }
    }

    /// The site's watcher sends a subscription's mail through its own relay, which this configuration does not define.
    fn is_sent_by_site(&self, entry: &NotifierEntry, origin: NotifierOrigin) -> bool {
        origin == NotifierOrigin::Subscription
            && self.context.config.get_other_site_watcher().is_some()
            && entry.notifier.is_mail()
    }

    fn list_disallowed(&self, entry: &NotifierEntry, origin: NotifierOrigin) -> Vec<String> {
        if origin == NotifierOrigin::Subscription {
            find_disallowed_addresses(&*entry.notifier, self.user, &self.context.config)
        } else {
            Vec::new()
        }
    }

    pub async fn check_mail(&self, report: &mut CheckReport, transport: &Transport) {
        let has_relay = self.context.config.settings.smtp.has_relay();
        let mut needs_mail = has_relay;
        for &(name, entry, origin) in self.notifiers.iter().filter(|(_, entry, _)| entry.notifier.is_mail()) {
            needs_mail |= !self.is_sent_by_site(entry, origin);
            for address in self.list_disallowed(entry, origin) {
                report.add_config_error(
                    format!("notifier {name}: the site does not let mail go to {address}"),
                    "Use an address at the site, or notify = \"owner\".",
                );
            }
            let is_localhost = |target: &str| target.ends_with("@localhost");
            if has_relay
                && list_recipients(&*entry.notifier, self.user, &self.context.config)
                    .iter()
                    .any(|to| is_localhost(&to.target))
            {
                report.add_warning(
                    format!("notifier {name}: a user's name becomes NAME@localhost, which few relays deliver"),
                    "Set `domain` in [smtp].",
                );
            }
        }
        if !needs_mail || !self.context.config.settings.smtp.list_secret_errors().is_empty() {
            return;
        }
        match transport.check_mail_backend().await {
            Ok(()) if has_relay => report.add_success("the mail relay responds"),
            Ok(()) => report.add_success("mail goes to this machine's sendmail"),
            Err(error) if has_relay => report.add_failure(
                format!("the mail relay: {error}"),
                "Check `url`, `user` and `password` in [smtp], and that the relay takes mail from this machine.",
            ),
            Err(error) => {
                report.add_failure(error.to_string(), "For example: [smtp] url = \"smtp://mail.example.org\"")
            }
        }
    }

    /// With `users_only`, skips the site's channels.
    pub async fn send_samples(&self, report: &mut CheckReport, transport: &Transport, users_only: bool) {
        let is_selected = |(name, entry, origin): &&(&Text, &NotifierEntry, NotifierOrigin)| {
            let mut recipients = list_recipients(&*entry.notifier, self.user, &self.context.config).into_iter();
            let is_direct = *name == OWNER || recipients.any(|to| to.audience == Audience::Owner);
            !users_only || is_direct || *origin == NotifierOrigin::Subscription
        };
        let selected: Vec<_> = self.notifiers.iter().filter(is_selected).collect();
        if selected.is_empty() {
            report.add_warning("there is no notifier to send a sample to", "`jobherald subscribe` adds one.");
        }
        for &(name, entry, origin) in selected {
            if self.is_sent_by_site(entry, origin) && !transport.has_mail_backend() {
                report.add_warning(
                    format!("no sample was sent to {name}"),
                    "Only the site's watcher can send mail from here.",
                );
            } else if entry.notifier.list_secret_errors().is_empty() && self.list_disallowed(entry, origin).is_empty() {
                for (destination, result) in
                    sample::send_sample(name, &*entry.notifier, self.user, self.context, transport).await
                {
                    match result {
                        Ok(()) => report.add_success(format!("sent a sample to {destination}")),
                        Err(error @ SendError::UserNotFound) => report.add_warning(
                            format!("{destination}: {error}"),
                            "People are found by their mail address: check `domain` and `addresses` in [smtp]. `--user` tries another person.",
                        ),
                        Err(error) => {
                            report.add_failure(format!("{destination}: {error}"), get_remedy(&error, entry))
                        }
                    }
                }
            }
        }
    }
}

fn get_remedy(error: &SendError, entry: &NotifierEntry) -> &'static str {
    match error {
        _ if entry.notifier.is_mail() => {
            "Check the address, `from` in [smtp], and that the relay takes mail from this machine."
        }
        SendError::Transient { .. } => {
            "Check its address. If this machine reaches the outside only through a proxy, set `proxy`."
        }
        _ => "Check its address, token and channel; a webhook may have been revoked.",
    }
}
