//! The actions that await confirmation. They are not stored, so none outlives the watcher.

use crate::model::{Seconds, Timestamp};
use crate::store::chat::ChatAccount;

pub const CONFIRMATION_TTL: Seconds = Seconds::minutes(5);
const MAX_PER_ACCOUNT: usize = 10;

struct Question<T> {
    key: String,
    account: ChatAccount,
    job: String,
    expires_at: Timestamp,
    /// Only the latest question can be answered by a word, so that a repeated `yes` confirms nothing else.
    is_latest: bool,
    action: T,
}

#[derive(Clone, Copy)]
pub enum Answer<'a> {
    Button {
        key: &'a str,
    },
    /// In a job's thread it applies only to that job.
    Word {
        thread_job: Option<&'a str>,
    },
}

pub struct Confirmations<T>(Vec<Question<T>>);

impl<T> Default for Confirmations<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Question<T> {
    /// Slack's payloads do not all name the team.
    fn is_for_account(&self, account: &ChatAccount) -> bool {
        self.account.server == account.server && self.account.id == account.id
    }
}

impl<T> Confirmations<T> {
    /// Returns the key for the question's buttons.
    pub fn add_question(&mut self, account: &ChatAccount, job: String, action: T, now: Timestamp) -> String {
        self.0.retain(|question| now < question.expires_at);
        let own_indices: Vec<_> = (0..self.0.len()).filter(|&index| self.0[index].is_for_account(account)).collect();
        for &index in &own_indices {
            self.0[index].is_latest = false;
        }
        if own_indices.len() >= MAX_PER_ACCOUNT {
            self.0.remove(own_indices[0]);
        }
        let key = format!("{:032x}", fastrand::u128(..));
        let expires_at = now + CONFIRMATION_TTL;
        self.0.push(Question { key: key.clone(), account: account.clone(), job, expires_at, is_latest: true, action });
        key
    }

    pub fn take_action(&mut self, account: &ChatAccount, answer: Answer, now: Timestamp) -> Option<T> {
        self.0.retain(|question| now < question.expires_at);
        let is_answered = |question: &Question<T>| match answer {
            Answer::Button { key } => question.key == key,
            Answer::Word { thread_job } => question.is_latest && thread_job.is_none_or(|job| job == question.job),
        };
        let index = self.0.iter().position(|question| question.is_for_account(account) && is_answered(question))?;
        Some(self.0.remove(index).action)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::EPOCH;
    const WORD: Answer = Answer::Word { thread_job: None };

    fn create_account(id: &str) -> ChatAccount {
        ChatAccount { server: "server".into(), id: id.into(), team: None }
    }

    #[test]
    fn word_answers_only_the_latest_question_once() {
        let alice = create_account("alice");
        let mut confirmations = Confirmations::default();
        let key = confirmations.add_question(&alice, "1".into(), 1, NOW);
        confirmations.add_question(&alice, "2".into(), 2, NOW);
        assert_eq!(confirmations.take_action(&alice, Answer::Word { thread_job: Some("1") }, NOW), None);
        assert_eq!(confirmations.take_action(&alice, WORD, NOW), Some(2));
        assert_eq!(confirmations.take_action(&alice, WORD, NOW), None);
        assert_eq!(confirmations.take_action(&alice, Answer::Button { key: &key }, NOW), Some(1));
    }

    #[test]
    fn question_is_bound_to_its_account_and_expires() {
        let alice = create_account("alice");
        let mut confirmations = Confirmations::default();
        let key = confirmations.add_question(&alice, "1".into(), 1, NOW);
        assert_eq!(confirmations.take_action(&create_account("bob"), Answer::Button { key: &key }, NOW), None);
        assert_eq!(confirmations.take_action(&alice, WORD, NOW + CONFIRMATION_TTL), None);
    }
}
