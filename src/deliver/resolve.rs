//! Finds the notifier of a stored route. The store holds no secrets, and the configuration may have changed since.

use super::Sender;
use crate::config::{OWNER, OwnerMail, RuleSet};
use crate::model::{Job, Recipient, Timestamp, Visibility};
use crate::notify::{self, Notifier};
use crate::store::{self, Durability, MessageForm, MessageState, QueuedMessage, Store, StoreWriter, StoredRoute};
use foldhash::HashSet;
use std::sync::Arc;

pub(super) enum Resolution {
    Unchanged(Arc<dyn Notifier>),
    /// The notifier has another address or other credentials.
    Moved(RouteChange),
    Removed,
}

pub(super) struct RouteChange {
    /// In order of preference.
    pub recipients: Vec<Recipient>,
    pub scope: String,
    /// `Public` removes the text from the user's files.
    pub max_visibility: Visibility,
}

impl RouteChange {
    /// Moves `message` to the first recipient that does not have its events already, and returns the new queue.
    pub fn move_message(&self, writer: &StoreWriter, message: i64, now: Timestamp) -> store::Result<Option<i64>> {
        for recipient in &self.recipients {
            let queue = writer.get_or_create_queue(recipient, &self.scope, now)?;
            if writer.move_message(message, &queue, self.max_visibility)? {
                return Ok(Some(queue.seq));
            }
        }
        Ok(None)
    }
}

#[derive(Default)]
pub(super) struct RedirectResult {
    pub changed_queues: Vec<i64>,
    pub failed_count: usize,
}

pub(super) fn describe_removed(route: &StoredRoute) -> String {
    format!(
        "its notifier {} is no longer configured for this destination",
        crate::util::text::quote_code(&route.notifier)
    )
}

impl Sender {
    /// Looks up by address, in case the notifier was renamed, and then by name, in case its address was changed.
    pub(super) fn resolve_route(&self, route: &StoredRoute) -> Resolution {
        let is_owner_mail = route.is_mail_fallback || (route.defined_by.is_none() && route.notifier == OWNER);
        if is_owner_mail {
            return self.resolve_owner_mail(route);
        }
        match &route.defined_by {
            None => self.resolve_in_rule_set(&self.context.config.rule_set, route),
            Some(user) => match self.subscriptions.get(user, &self.context.config) {
                Some(subscription) => self.resolve_in_rule_set(&subscription.rule_set, route),
                None => Resolution::Removed,
            },
        }
    }

    /// An address from `--mail-user` never changes. A user's own address follows the `[smtp]` settings.
    fn resolve_owner_mail(&self, route: &StoredRoute) -> Resolution {
        let notifier = notify::build_owner_notifier();
        let recipients = self.list_recipients(&*notifier, route);
        if recipients.is_empty() || recipients.iter().any(|recipient| recipient.address == route.address) {
            return Resolution::Unchanged(notifier);
        }
        Resolution::Moved(RouteChange { recipients, scope: route.scope.clone(), max_visibility: Visibility::Public })
    }

    fn resolve_in_rule_set(&self, rule_set: &RuleSet, route: &StoredRoute) -> Resolution {
        let get_scope = |notifier: &dyn Notifier| crate::config::get_queue_scope(notifier, route.defined_by.as_deref());
        let list_allowed = |notifier: &dyn Notifier| {
            let mut recipients = self.list_recipients(notifier, route);
            recipients.retain(|recipient| {
                route.defined_by.is_none() || self.context.config.addresses.is_recipient_allowed(recipient)
            });
            recipients
        };
        let named = rule_set.notifiers.get(&route.notifier);
        let mut same_address = None;
        for entry in named.into_iter().chain(rule_set.notifiers.values()) {
            let mut recipients = list_allowed(&*entry.notifier);
            recipients.retain(|recipient| recipient.address == route.address);
            if recipients.is_empty() {
                continue;
            }
            let scope = get_scope(&*entry.notifier);
            if scope == route.scope {
                return Resolution::Unchanged(entry.notifier.clone());
            }
            same_address.get_or_insert(RouteChange { recipients, scope, max_visibility: Visibility::Private });
        }
        match (same_address, named) {
            (Some(redirect), _) => Resolution::Moved(redirect),
            (None, Some(entry)) => Resolution::Moved(RouteChange {
                recipients: list_allowed(&*entry.notifier),
                scope: get_scope(&*entry.notifier),
                max_visibility: if route.defined_by.is_some() { Visibility::Private } else { Visibility::Public },
            }),
            (None, None) => Resolution::Removed,
        }
    }

    /// Depends on the configuration and the stored user only, never on a job's fields.
    pub(super) fn list_recipients(&self, notifier: &dyn Notifier, route: &StoredRoute) -> Vec<Recipient> {
        notifier.resolve_recipients(
            &Job { user: route.recipient_user.clone(), ..Job::default() },
            &self.context.config.addresses,
        )
    }

    /// Moves every queued message whose route has changed, except those in `in_flight`.
    pub(super) fn redirect_messages(
        &self,
        store: &mut Store,
        in_flight: &HashSet<i64>,
        now: Timestamp,
    ) -> store::Result<RedirectResult> {
        let mut result = RedirectResult::default();
        for (queue, route) in store.list_queued_routes()? {
            let Resolution::Moved(redirect) = self.resolve_route(&route) else { continue };
            result.changed_queues.push(queue);
            store.write_transaction(Durability::Full, |writer| {
                for message in writer.list_queued_messages(queue, &route)? {
                    if in_flight.contains(&message) {
                        continue;
                    }
                    if let Some(new_queue) = redirect.move_message(writer, message, now)? {
                        result.changed_queues.push(new_queue);
                    } else {
                        writer.record_attempt(message, MessageState::Failed, Some(&describe_removed(&route)), now)?;
                        result.failed_count += 1;
                    }
                }
                Ok(())
            })?;
        }
        Ok(result)
    }

    /// Whether `message` is a digest whose owner has unsubscribed since it was opened.
    pub(super) fn is_unsubscribed(&self, message: &QueuedMessage) -> bool {
        let subscription = match &message.owner {
            Some(owner) if message.form == MessageForm::Digest => self.subscriptions.get(owner, &self.context.config),
            _ => None,
        };
        let Some(subscription) = subscription else { return false };
        let route = &message.route;
        if subscription.rule_set.rules.iter().any(|rule| rule.notify.contains(&route.notifier)) {
            return false;
        }
        match route.defined_by {
            Some(_) => !matches!(self.resolve_in_rule_set(&subscription.rule_set, route), Resolution::Unchanged(_)),
            None => subscription.site_mail == OwnerMail::Off,
        }
    }
}
