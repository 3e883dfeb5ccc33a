//! The mutes that users set in chat. They apply like those in a subscription file, even while that cannot be read.

use super::Subscriptions;
use crate::config::{Mute, OwnerMail, RuleSet, Subscription};
use crate::model::{Job, Text, Timestamp};
use foldhash::HashMap;
use std::sync::Arc;

impl Subscriptions {
    pub fn set_stored_mutes(&self, mutes: impl IntoIterator<Item = (Text, Mute)>) {
        let mut mutes_by_user = HashMap::<Text, Vec<Mute>>::default();
        for (user, mute) in mutes {
            mutes_by_user.entry(user).or_default().push(mute);
        }
        self.lock_state().stored_mutes = mutes_by_user;
    }

    /// Returns `subscription`, extended by a stored mute if one matches `job`.
    pub fn apply_stored_mutes(
        &self,
        subscription: Option<Arc<Subscription>>,
        job: &Job,
        now: Timestamp,
    ) -> Option<Arc<Subscription>> {
        let state = self.lock_state();
        let mut mutes = job.user.as_ref().and_then(|user| state.stored_mutes.get(user)).into_iter().flatten();
        let Some(mute) = mutes.find(|mute| mute.matches_job(job, now)) else { return subscription };
        let mut subscription = subscription.map(Arc::unwrap_or_clone).unwrap_or_else(|| Subscription {
            rule_set: RuleSet::default(),
            site_mail: OwnerMail::On,
            quiet_hours: None,
            zone: None,
            mutes: Vec::new(),
        });
        subscription.mutes.push(mute.clone());
        Some(Arc::new(subscription))
    }
}
