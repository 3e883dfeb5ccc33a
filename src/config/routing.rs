//! Supplies rules, notifiers and preferences to [`crate::rule::route`].

use super::{Config, Subscription, get_queue_scope};
use crate::model::{Job, Recipient, Text};
use crate::notify::DeliveryMode;
use crate::rule::{DeliveryPreferences, ResolvedNotifier, RoutingConfig, Rule};
use jiff::tz::TimeZone;

impl RoutingConfig for Config {
    type Subscription = Subscription;

    fn get_watcher_user(&self) -> &Text {
        &self.user
    }

    fn get_zone(&self) -> &TimeZone {
        &self.zone
    }

    fn get_site_rules(&self) -> &[Rule] {
        &self.rule_set.rules
    }

    fn get_user_rules(subscription: &Subscription) -> &[Rule] {
        &subscription.rule_set.rules
    }

    fn get_preferences(subscription: &Subscription) -> DeliveryPreferences<'_> {
        DeliveryPreferences {
            site_mail: subscription.site_mail,
            quiet_hours: subscription.quiet_hours,
            zone: subscription.zone.as_ref(),
            mutes: &subscription.mutes,
        }
    }

    fn resolve_notifier(&self, name: &str, job: &Job, subscription: Option<&Subscription>) -> Option<ResolvedNotifier> {
        let user_entry = subscription.and_then(|subscription| subscription.rule_set.notifiers.get(name));
        let entry = user_entry.or_else(|| self.rule_set.notifiers.get(name))?;
        Some(ResolvedNotifier {
            recipients: entry.notifier.resolve_recipients(job, &self.addresses),
            is_user_defined: user_entry.is_some(),
            is_machine_readable: entry.notifier.get_delivery_mode() == DeliveryMode::Machine,
            quote_logs: entry.quote_logs,
            queue_scope: get_queue_scope(&*entry.notifier, user_entry.and(job.user.as_deref())),
        })
    }

    fn is_recipient_allowed(&self, recipient: &Recipient) -> bool {
        self.addresses.is_recipient_allowed(recipient)
    }
}
