use super::{NOW, create_job, create_rule};
use crate::model::{
    Audience, Event, EventKind, GroupingPolicy, Job, Mismatch, QuietHours, Recipient, Seconds, State, Text, Trust,
    Visibility,
};
use crate::rule::{self, DeliveryPreferences, Mute, OwnerMail, ResolvedNotifier, Routing, RoutingConfig, Rule};
use crate::track::Transition;
use jiff::tz::{self, TimeZone};

struct TestConfig {
    user: Text,
    zone: TimeZone,
    rules: Vec<Rule>,
}

#[derive(Default)]
struct TestSubscription {
    rules: Vec<Rule>,
    site_mail: Option<OwnerMail>,
    quiet_hours: Option<QuietHours>,
    zone: Option<TimeZone>,
    mutes: Vec<Mute>,
}

impl RoutingConfig for TestConfig {
    type Subscription = TestSubscription;

    fn get_watcher_user(&self) -> &Text {
        &self.user
    }

    fn get_zone(&self) -> &TimeZone {
        &self.zone
    }

    fn get_site_rules(&self) -> &[Rule] {
        &self.rules
    }

    fn get_user_rules(subscription: &TestSubscription) -> &[Rule] {
        &subscription.rules
    }

    fn get_preferences(subscription: &TestSubscription) -> DeliveryPreferences<'_> {
        DeliveryPreferences {
            site_mail: subscription.site_mail.unwrap_or(OwnerMail::On),
            quiet_hours: subscription.quiet_hours,
            zone: subscription.zone.as_ref(),
            mutes: &subscription.mutes,
        }
    }

    /// The notifier's name selects its properties.
    fn resolve_notifier(
        &self,
        name: &str,
        _: &Job,
        subscription: Option<&TestSubscription>,
    ) -> Option<ResolvedNotifier> {
        let (address, audience) = match name {
            "removed" => return None,
            "empty" => return Some(ResolvedNotifier::default()),
            "owner" => (name, Audience::Owner),
            "mail_user" => (name, Audience::MailUser),
            "user_alias" => ("channel", Audience::Others),
            _ => (name, Audience::Others),
        };
        Some(ResolvedNotifier {
            recipients: vec![Recipient { address: address.into(), target: String::new(), audience }],
            is_user_defined: name.starts_with("user_") && subscription.is_some(),
            is_machine_readable: name == "webhook",
            quote_logs: name == "helpdesk",
            queue_scope: String::new(),
        })
    }

    fn is_recipient_allowed(&self, recipient: &Recipient) -> bool {
        recipient.address != "user_external"
    }
}

/// Returns one rule for each notifier.
fn create_rules(notifiers: &[&str]) -> Vec<Rule> {
    notifiers.iter().map(|name| create_rule("", &[name], 1)).collect()
}

fn create_config(notifiers: &[&str]) -> TestConfig {
    TestConfig { user: "root".into(), zone: TimeZone::UTC, rules: create_rules(notifiers) }
}

fn create_transition(job: Job) -> Transition {
    Transition::from_event(Event::new(EventKind::Failed, NOW, job))
}

fn route_failure(config: &TestConfig, subscription: Option<&TestSubscription>) -> Routing {
    rule::route_event(&create_transition(create_job(State::Failed)), None, config, subscription, NOW)
}

fn list_visibilities(routing: &Routing) -> Vec<Visibility> {
    routing.routes.iter().map(|route| route.visibility).collect()
}

fn list_mismatches(routing: &Routing) -> Vec<Option<Mismatch>> {
    routing.evaluations.iter().map(|evaluation| evaluation.mismatch.clone()).collect()
}

fn list_groupings(routing: &Routing) -> Vec<GroupingPolicy> {
    routing.routes.iter().map(|route| route.grouping).collect()
}

#[test]
fn log_text_is_private_to_the_owner_and_to_notifiers_with_quote_logs() {
    use Visibility::{Private, Public};
    let config = create_config(&["owner", "helpdesk", "channel", "mail_user"]);
    assert_eq!(list_visibilities(&route_failure(&config, None)), [Private, Private, Public, Public]);
    let captured = create_transition(Job { trust: Trust::Capture, ..create_job(State::Failed) });
    assert_eq!(
        list_visibilities(&rule::route_event(&captured, None, &config, None, NOW)),
        [Private, Public, Public, Public]
    );
}

#[test]
fn personal_watcher_sends_private_text_to_its_channels() {
    let config = TestConfig { user: "alice".into(), ..create_config(&["channel"]) };
    assert_eq!(list_visibilities(&route_failure(&config, None)), [Visibility::Private]);
}

#[test]
fn user_rule_does_not_make_a_shared_channel_private() {
    let subscription = TestSubscription { rules: create_rules(&["channel", "user_chat"]), ..Default::default() };
    let routing = route_failure(&create_config(&[]), Some(&subscription));
    assert_eq!(list_visibilities(&routing), [Visibility::Public, Visibility::Private]);
    assert_eq!(routing.routes[0].defined_by, None);
    assert_eq!(routing.routes[1].defined_by.as_deref(), Some("alice"));
}

#[test]
fn routes_to_one_address_are_deduplicated_and_share_their_visibility() {
    let subscription = TestSubscription { rules: create_rules(&["user_alias"]), ..Default::default() };
    let routing = route_failure(&create_config(&["channel", "channel"]), Some(&subscription));
    assert_eq!(list_visibilities(&routing), [Visibility::Private; 2]);
}

#[test]
fn evaluation_records_the_reason_for_a_missing_route() {
    let mut rules = create_rules(&["user_external"]);
    rules.push(create_rule("", &["removed", "user_chat"], 1));
    let subscription = TestSubscription { rules, ..Default::default() };
    let routing = route_failure(&create_config(&["removed", "empty"]), Some(&subscription));
    assert_eq!(
        list_mismatches(&routing),
        [Some(Mismatch::NotifierRemoved), Some(Mismatch::NoRecipient), Some(Mismatch::AddressNotAllowed), None]
    );
}

#[test]
fn only_notifiers_in_fired_ids_are_routed() {
    let rules = vec![create_rule("", &["owner", "channel"], 1), create_rule("", &["helpdesk"], 3)];
    let config = TestConfig { rules, ..create_config(&[]) };
    let routing = rule::route_event(&create_transition(create_job(State::Failed)), Some(&[2]), &config, None, NOW);
    assert_eq!(routing.list_notifier_names(), ["channel"]);
    assert_eq!(list_mismatches(&routing), [None, Some(Mismatch::AlreadyFired)]);
}

#[test]
fn mute_applies_to_matching_jobs_until_it_expires_and_not_to_site_channels() {
    for (mute, expected) in [
        ("", Some(Mismatch::Muted)),
        ("job_name = 'tr*'\nuntil = '2027-01-15T08:00:01Z'", Some(Mismatch::Muted)),
        ("until = '2027-01-15T08:00:00Z'", None),
        ("job = 8", None),
    ] {
        let subscription = TestSubscription { mutes: vec![toml::from_str(mute).unwrap()], ..Default::default() };
        let routing = route_failure(&create_config(&["owner", "channel"]), Some(&subscription));
        assert_eq!(list_mismatches(&routing), [expected, None], "{mute}");
    }
}

#[test]
fn site_mail_applies_only_to_site_rules_for_the_owner() {
    let config = create_config(&["owner", "channel"]);
    let route_with = |site_mail| {
        let rules = create_rules(&["user_chat"]);
        route_failure(&config, Some(&TestSubscription { rules, site_mail: Some(site_mail), ..Default::default() }))
    };
    assert_eq!(list_mismatches(&route_with(OwnerMail::Off)), [Some(Mismatch::OptedOut), None, None]);
    let schedule = "daily 09:00".parse().unwrap();
    assert_eq!(
        list_groupings(&route_with(OwnerMail::Digest(schedule))),
        [GroupingPolicy::Digest(schedule, NOW + Seconds::hours(1)), GroupingPolicy::AsNeeded, GroupingPolicy::AsNeeded]
    );
}

#[test]
fn quiet_hours_use_the_owners_zone_and_skip_site_channels_and_webhooks() {
    let subscription = TestSubscription {
        rules: create_rules(&["webhook"]),
        quiet_hours: Some("22:00-07:00".parse().unwrap()),
        zone: Some(TimeZone::fixed(tz::offset(-5))),
        ..Default::default()
    };
    assert_eq!(
        list_groupings(&route_failure(&create_config(&["owner", "channel"]), Some(&subscription))),
        [GroupingPolicy::Quiet(NOW + Seconds::hours(4)), GroupingPolicy::AsNeeded, GroupingPolicy::Never]
    );
}
