//! Fixtures for the unit tests of `rule`.

mod conditions;
mod live;
mod route;

use super::{NotifierIds, Rule, RuleIdentity};
use crate::model::{Job, State, Timestamp, Trust};

/// 2027-01-15T08:00:00Z.
const NOW: Timestamp = Timestamp::from_unix(1_800_000_000);

/// The notifiers in `notify` get consecutive ids from `first_id`.
fn create_rule(conditions: &str, notify: &[&str], first_id: u64) -> Rule {
    let ids =
        notify.iter().zip(first_id..).map(|(&name, id)| NotifierIds { name: name.into(), id, legacy_ids: vec![] });
    Rule {
        rerun: None,
        label: "rule".into(),
        identity: RuleIdentity(ids.collect()),
        conditions: toml::from_str(conditions).unwrap(),
        notify: notify.iter().map(|&name| name.into()).collect(),
        digest: None,
    }
}

fn create_job(state: State) -> Job {
    Job {
        id: "7".into(),
        name: Some("train".into()),
        user: Some("alice".into()),
        state,
        trust: Trust::Slurm,
        ..Job::default()
    }
}
