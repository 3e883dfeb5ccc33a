//! Maps the rules that match an event to the destinations that receive it.

use super::{DeliveryPreferences, OWNER, OwnerMail, Rule, RuleInput, requested};
use crate::model::{
    Audience, GroupingPolicy, Job, Mismatch, Phase, Recipient, Route, RuleEvaluation, Text, Timestamp, Trust,
    Visibility,
};
use crate::track::Transition;
use jiff::tz::TimeZone;

/// The parts of the configuration that routing depends on.
pub trait RoutingConfig {
    type Subscription;

    /// Returns the user who runs the watcher.
    fn get_watcher_user(&self) -> &Text;

    fn get_zone(&self) -> &TimeZone;

    fn get_site_rules(&self) -> &[Rule];

    fn get_user_rules(subscription: &Self::Subscription) -> &[Rule];

    fn get_preferences(subscription: &Self::Subscription) -> DeliveryPreferences<'_>;

    /// Looks `name` up in `subscription`, then among the site's notifiers.
    fn resolve_notifier(
        &self,
        name: &str,
        job: &Job,
        subscription: Option<&Self::Subscription>,
    ) -> Option<ResolvedNotifier>;

    /// Whether a user's own notifier may send to `recipient`.
    fn is_recipient_allowed(&self, recipient: &Recipient) -> bool;
}

/// A notifier's properties and its recipients for one job.
#[derive(Clone, Debug, Default)]
pub struct ResolvedNotifier {
    pub recipients: Vec<Recipient>,
    pub is_user_defined: bool,
    pub is_machine_readable: bool,
    pub quote_logs: bool,
    pub queue_scope: String,
}

#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub routes: Vec<Route>,
    pub evaluations: Vec<RuleEvaluation>,
}

/// Evaluates every rule. For a `pending` or `running` event, only the rules in `fired_ids` match.
pub fn route_event<C: RoutingConfig>(
    transition: &Transition,
    fired_ids: Option<&[u64]>,
    config: &C,
    subscription: Option<&C::Subscription>,
    now: Timestamp,
) -> Routing {
    let input = RuleInput::from_event(&transition.event, transition.is_later_task);
    let router = Router { input, fired_ids, config, subscription, now };
    let site_rules = config.get_site_rules().iter().map(|rule| (rule, RuleOrigin::Site));
    let user_rules = subscription.into_iter().flat_map(C::get_user_rules).map(|rule| (rule, RuleOrigin::User));
    let mut routing = Routing::default();
    for (rule, origin) in site_rules.chain(user_rules) {
        let mismatch = router.apply_rule(rule, origin, &mut routing).err();
        let is_visible_to_owner = origin == RuleOrigin::User || rule.notify.iter().any(|name| name == OWNER);
        routing.evaluations.push(RuleEvaluation { rule: rule.label.clone(), is_visible_to_owner, mismatch });
    }
    routing
}

impl Routing {
    /// Records for `history` that the owner's rules have yet to be evaluated.
    pub fn record_unavailable_subscription(&mut self) {
        self.evaluations.push(RuleEvaluation {
            rule: "your subscription".into(),
            is_visible_to_owner: true,
            mismatch: Some(Mismatch::SubscriptionUnavailable),
        });
    }

    /// Returns the distinct notifier names of the routes.
    pub fn list_notifier_names(&self) -> Vec<Text> {
        let mut names: Vec<Text> = Vec::new();
        for route in &self.routes {
            if !names.contains(&route.notifier) {
                names.push(route.notifier.clone());
            }
        }
        names
    }

    /// The store keeps the first route to an address, so all routes to it get the most permissive settings.
    fn add_route(&mut self, mut route: Route) {
        for other in self.routes.iter_mut().filter(|other| other.recipient.address == route.recipient.address) {
            other.visibility = other.visibility.max(route.visibility);
            other.is_visible_to_owner |= route.is_visible_to_owner;
            route.visibility = other.visibility;
            route.is_visible_to_owner = other.is_visible_to_owner;
            if other.grouping == GroupingPolicy::ArrayEnd && !matches!(route.grouping, GroupingPolicy::Digest(..)) {
                other.grouping = route.grouping;
            }
        }
        let is_duplicate = |other: &Route| {
            other.notifier == route.notifier
                && other.recipient.address == route.recipient.address
                && other.grouping == route.grouping
        };
        if !self.routes.iter().any(is_duplicate) {
            self.routes.push(route);
        }
    }
}

/// The file that defines a rule: the configuration, or the subscription of the job's owner.
#[derive(Clone, Copy, PartialEq)]
enum RuleOrigin {
    Site,
    User,
}

/// The owner of a destination, and the origin of the rule that selected it.
#[derive(Clone, Copy, PartialEq)]
enum RecipientRole {
    Site,
    OwnerBySiteRule,
    OwnerByUserRule,
    SharedByUserRule,
}

struct Router<'a, C: RoutingConfig> {
    input: RuleInput<'a>,
    fired_ids: Option<&'a [u64]>,
    config: &'a C,
    subscription: Option<&'a C::Subscription>,
    now: Timestamp,
}

impl<C: RoutingConfig> Router<'_, C> {
    /// Adds the routes of `rule` to `routing`. If there are none, returns the first reason.
    fn apply_rule(&self, rule: &Rule, origin: RuleOrigin, routing: &mut Routing) -> Result<(), Mismatch> {
        let is_selected = |name: &&Text| self.fired_ids.is_none_or(|ids| rule.identity.has_fired_for(name, ids));
        if self.fired_ids.is_none() {
            rule.evaluate_facts(&self.input)?;
        } else if !rule.notify.iter().any(|name| is_selected(&name)) {
            rule.evaluate_facts(&self.input)?;
            return Err(Mismatch::AlreadyFired);
        }
        let mut has_route = false;
        let mut first_mismatch = None;
        for result in rule.notify.iter().filter(is_selected).flat_map(|name| self.list_routes(rule, origin, name)) {
            match result {
                Ok(route) => {
                    routing.add_route(route);
                    has_route = true;
                }
                Err(mismatch) => first_mismatch = first_mismatch.or(Some(mismatch)),
            }
        }
        match first_mismatch {
            Some(mismatch) if !has_route => Err(mismatch),
            _ => Ok(()),
        }
    }

    /// Returns a route or the reason for exclusion for each recipient of the notifier `name`.
    fn list_routes(&self, rule: &Rule, origin: RuleOrigin, name: &Text) -> Vec<Result<Route, Mismatch>> {
        let job = self.input.job;
        let subscription = if origin == RuleOrigin::User { self.subscription } else { None };
        let Some(mut notifier) = self.config.resolve_notifier(name, job, subscription) else {
            return vec![Err(Mismatch::NotifierRemoved)];
        };
        let recipients = std::mem::take(&mut notifier.recipients);
        if recipients.is_empty() {
            return vec![Err(Mismatch::NoRecipient)];
        }
        let build_route = |recipient: Recipient| {
            if notifier.is_user_defined && !self.config.is_recipient_allowed(&recipient) {
                return Err(Mismatch::AddressNotAllowed);
            }
            let role = match (origin, recipient.audience) {
                (RuleOrigin::Site, Audience::Others) => RecipientRole::Site,
                (RuleOrigin::Site, _) => RecipientRole::OwnerBySiteRule,
                (RuleOrigin::User, Audience::Others) if !notifier.is_user_defined => RecipientRole::SharedByUserRule,
                (RuleOrigin::User, _) => RecipientRole::OwnerByUserRule,
            };
            Ok(Route {
                notifier: name.clone(),
                defined_by: if notifier.is_user_defined { job.user.clone() } else { None },
                queue_scope: notifier.queue_scope.clone(),
                is_visible_to_owner: role != RecipientRole::Site,
                visibility: self.choose_visibility(&notifier, recipient.audience),
                is_machine_readable: notifier.is_machine_readable,
                grouping: self.choose_grouping(rule, &notifier, role)?,
                recipient,
            })
        };
        recipients.into_iter().map(build_route).collect()
    }

    fn is_watcher_job_owner(&self) -> bool {
        self.input.job.user.as_ref() == Some(self.config.get_watcher_user())
    }

    fn choose_visibility(&self, notifier: &ResolvedNotifier, audience: Audience) -> Visibility {
        let job = self.input.job;
        let is_trusted = job.trust == Trust::Slurm;
        let is_private = match audience {
            Audience::Owner => true,
            Audience::MailUser => is_trusted && job.mail.as_ref().is_some_and(|mail| mail.confirmed),
            Audience::Others => {
                notifier.is_user_defined || self.is_watcher_job_owner() || (notifier.quote_logs && is_trusted)
            }
        };
        if is_private { Visibility::Private } else { Visibility::Public }
    }

    /// The owner's mutes and quiet hours apply to their own destinations, and not to the site's channels.
    fn choose_grouping(
        &self,
        rule: &Rule,
        notifier: &ResolvedNotifier,
        role: RecipientRole,
    ) -> Result<GroupingPolicy, Mismatch> {
        let job = self.input.job;
        let uses_preferences = role != RecipientRole::Site || self.is_watcher_job_owner();
        let preferences = if uses_preferences { self.subscription.map(C::get_preferences) } else { None };
        if preferences.iter().flat_map(|preferences| preferences.mutes).any(|mute| mute.matches_job(job, self.now)) {
            return Err(Mismatch::Muted);
        }
        let digest = match (role, preferences.map(|preferences| preferences.site_mail)) {
            (RecipientRole::OwnerBySiteRule, Some(OwnerMail::Off)) => return Err(Mismatch::OptedOut),
            (RecipientRole::OwnerBySiteRule, Some(OwnerMail::Digest(schedule))) => Some(schedule),
            _ => rule.digest,
        };
        let zone = match preferences.and_then(|preferences| preferences.zone) {
            Some(zone) if role != RecipientRole::Site => zone,
            _ => self.config.get_zone(),
        };
        let get_quiet_hours_end = || preferences?.quiet_hours?.get_end_time(self.now, zone);
        Ok(if let Some(schedule) = digest {
            // A shared channel has one digest for all its users.
            let zone = if role == RecipientRole::SharedByUserRule { self.config.get_zone() } else { zone };
            GroupingPolicy::Digest(schedule, schedule.get_next_due(self.now, zone))
        } else if notifier.is_machine_readable {
            GroupingPolicy::Never
        } else if let Some(end) = get_quiet_hours_end() {
            GroupingPolicy::Quiet(end)
        } else if rule.conditions.requested != Some(true) {
            GroupingPolicy::AsNeeded
        } else if !requested::is_summarized_array(job) {
            GroupingPolicy::EachTask
        } else if job.state.get_phase() == Phase::Ended {
            GroupingPolicy::ArrayEnd
        } else {
            GroupingPolicy::AsNeeded
        })
    }
}
