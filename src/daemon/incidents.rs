//! Builds the `incident` events that report the watcher's own problems.

use super::Watcher;
use crate::config::{Config, NotifierEntry, OWNER, SourceSettings};
use crate::deliver::format_destination;
use crate::model::{Cause, Diagnosis, Event, GroupingPolicy, Job, Route, Text, Timestamp, Visibility};
use crate::notify::DeliveryMode;
use crate::pipeline::RoutedEvent;
use crate::rule::Routing;
use crate::source::SourceState;
use crate::store::PausedQueue;
use crate::subscription::SubscriptionError;
use crate::track::Transition;
use crate::util::text::{format_duration, quote_code};
use crate::util::time::DAY;

impl Watcher {
    fn read_clock(&self) -> Timestamp {
        self.pipeline.context.clock.now()
    }

    /// The event's id is derived from `key`, so incidents with equal keys are sent once.
    fn create_incident(&self, key: &str, user: Option<Text>, summary: String, hint: &str) -> Event {
        tracing::warn!("{}", summary.replace('`', ""));
        let job = Job { cluster: self.pipeline.context.config.settings.cluster.clone(), user, ..Job::default() };
        Event::new_incident(key, self.read_clock(), job, Diagnosis::new(Cause::Unknown, summary, hint))
    }

    pub(super) fn create_stale_source_incident(&self, source: &SourceSettings, state: &SourceState) -> RoutedEvent {
        let now = self.read_clock();
        let last_error = state
            .error
            .as_ref()
            .map_or_else(String::new, |error| format!(" Its last error was {}.", quote_code(error)));
        let summary = format!(
            "A source is stale. {} has produced no records for {}, so its jobs are not being reported.{last_error}",
            quote_code(&source.get_name()),
            format_duration(now - state.last_record_at)
        );
        let mut event = self.create_incident(
            &format!("silent {} {}", source.get_name(), state.last_record_at),
            None,
            summary,
            "Check the source's input. Run `jobherald status` and `jobherald check` for details.",
        );
        event.job.cluster = source.get_cluster().cloned();
        self.pipeline.route_incident(event, now)
    }

    /// The error quotes the file, so it is sent to the owner only and is not logged.
    pub(super) fn create_subscription_incident(
        &self,
        SubscriptionError { user, error, has_fallback }: SubscriptionError,
    ) -> RoutedEvent {
        let effect =
            if has_fallback { "Its last valid version remains in effect." } else { "It is ignored until it is fixed." };
        let mut event = self.create_incident(
            // Two invalid versions within one second are separate incidents.
            &format!("subscription {user} {}", fastrand::u64(..)),
            Some(user.clone()),
            format!("The subscription file of {} is invalid.", quote_code(&user)),
            "Fix it; `jobherald check` shows the line.",
        );
        if let Some(diagnosis) = &mut event.diagnosis {
            diagnosis.summary.append_sentence(&format!("{effect} The error is {}.", quote_code(&error)));
        }
        self.route_to_user(event, None)
    }

    /// Notifies a user of their own notifier or mailbox, and the site of any other or if the user is unreachable.
    pub(super) fn create_pause_incident(&self, paused: &PausedQueue) -> RoutedEvent {
        let config = &self.pipeline.context.config;
        let is_site_bot = is_site_bot(paused, config);
        let event = self.create_pause_event(paused, is_site_bot);
        let route_to = |user: &Text| {
            let job = Job { user: Some(user.clone()), ..event.job.clone() };
            self.route_to_user(Event { job, ..event.clone() }, Some(&paused.address))
        };
        let is_site_destination = is_site_bot
            || config.rule_set.notifiers.values().any(|entry| has_fixed_address(entry, &paused.address, config));
        let owner = if is_site_destination { None } else { paused.defined_by.as_ref().or(paused.owner.as_ref()) };
        if let Some(to_owner) = owner.map(route_to)
            && !to_owner.routing.routes.is_empty()
        {
            return to_owner;
        }
        let mut to_site = self.pipeline.route_incident(event.clone(), self.read_clock());
        to_site.routing.routes.retain(|route| route.recipient.address != paused.address);
        if to_site.routing.routes.is_empty() { route_to(owner.unwrap_or(&config.user)) } else { to_site }
    }

    fn create_pause_event(&self, paused: &PausedQueue, is_site_bot: bool) -> Event {
        // A site's bot fails for each user in turn, which is reported once per day.
        let key = if is_site_bot {
            format!("dead {} {} {}", paused.notifier, paused.reason, (paused.paused_at - Timestamp::EPOCH) / DAY)
        } else {
            format!("dead {} {}", paused.address, paused.paused_at)
        };
        let target = if is_site_bot { "" } else { &paused.target };
        let destination = quote_code(&format_destination(&paused.notifier, target));
        let summary = format!("Messages to {destination} are paused. It refuses them: {}.", quote_code(&paused.reason));
        let remedy = match &paused.defined_by {
            Some(_) => {
                format!(
                    "Set its new address with {}",
                    quote_code(&format!("jobherald subscribe --name {}", paused.notifier))
                )
            }
            None => "Fix its address or token".into(),
        };
        let hint = format!("{remedy}, then run `jobherald retry`. Messages for it are kept until then.");
        self.create_incident(&key, None, summary, &hint)
    }

    /// Bypasses the rules: uses mail if it is available, and otherwise one of the user's own notifiers.
    fn route_to_user(&self, event: Event, excluded_address: Option<&str>) -> RoutedEvent {
        let config = &self.pipeline.context.config;
        let user = event.job.user.clone().unwrap_or_default();
        let subscription = self.pipeline.subscriptions.get(&user, config);
        let create_route = |(name, entry): (&Text, &NotifierEntry), defined_by: Option<Text>| {
            let mut recipients = entry.notifier.resolve_recipients(&event.job, &config.addresses).into_iter();
            let recipient = recipients.find(|recipient| {
                Some(&*recipient.address) != excluded_address && config.addresses.is_recipient_allowed(recipient)
            })?;
            let is_machine_readable = entry.notifier.get_delivery_mode() == DeliveryMode::Machine;
            Some(Route {
                notifier: name.clone(),
                queue_scope: crate::config::get_queue_scope(&*entry.notifier, defined_by.as_deref()),
                defined_by,
                recipient,
                is_visible_to_owner: true,
                visibility: Visibility::Private,
                is_machine_readable,
                grouping: if is_machine_readable { GroupingPolicy::Never } else { GroupingPolicy::AsNeeded },
            })
        };
        let mail_notifier = if self.can_mail { config.rule_set.notifiers.get_key_value(OWNER) } else { None };
        let mut own_notifiers = subscription.iter().flat_map(|subscription| &subscription.rule_set.notifiers);
        let route = mail_notifier
            .and_then(|notifier| create_route(notifier, None))
            .or_else(|| own_notifiers.find_map(|notifier| create_route(notifier, Some(user.clone()))));
        RoutedEvent {
            transition: Transition::from_event(event),
            routing: Routing { routes: route.into_iter().collect(), evaluations: Vec::new() },
            has_no_rules: false,
        }
    }
}

/// Whether the notifier's settings name `address`, independently of any job.
fn has_fixed_address(entry: &NotifierEntry, address: &str, config: &Config) -> bool {
    entry
        .notifier
        .resolve_recipients(&Job::default(), &config.addresses)
        .iter()
        .any(|recipient| recipient.address == address)
}

/// Whether the queue holds direct messages from a chat notifier of the site.
fn is_site_bot(paused: &PausedQueue, config: &Config) -> bool {
    let is_bot =
        |entry: &NotifierEntry| !entry.notifier.is_mail() && !has_fixed_address(entry, &paused.address, config);
    paused.defined_by.is_none()
        && !paused.is_mail_fallback
        && config.rule_set.notifiers.get(&paused.notifier).is_some_and(is_bot)
}
