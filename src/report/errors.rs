//! Counts the errors that recur.

use super::{ErrorSignature, JobRecord};
use crate::model::{Cause, Event, Text, Timestamp, Visibility};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

/// The length of each ranking.
const MAX_ERRORS: usize = 20;

/// The text of a run's diagnosis under one visibility.
#[derive(Clone, Debug, PartialEq)]
pub struct JobError {
    /// Equal for occurrences of one error.
    pub signature: i64,
    pub headline: Text,
    /// The quoted line of a failure whose cause is unknown. It is absent under `Visibility::Public`.
    pub undiagnosed_line: Option<Text>,
}

impl JobError {
    pub fn from_event(event: &Event, visibility: Visibility) -> Option<Self> {
        let event = event.clone().with_visibility(visibility);
        let diagnosis = event.diagnosis.as_ref()?;
        let evidence = if diagnosis.cause == Cause::Unknown { diagnosis.evidence.as_ref() } else { None };
        Some(Self {
            signature: ErrorSignature::from_event(&event)?.compute_hash(),
            headline: diagnosis.summary.headline().into(),
            undiagnosed_line: evidence.map(|evidence| evidence.text.as_str().into()),
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorCount {
    pub cause: Cause,
    /// As in `latest_job`.
    pub text: Text,
    pub failed_count: i64,
    pub user_count: usize,
    pub latest_job: Text,
}

struct ErrorStats {
    count: ErrorCount,
    users: HashSet<Option<Text>>,
    latest_at: Timestamp,
}

#[derive(Default)]
pub struct ErrorRanking(HashMap<i64, ErrorStats>);

impl ErrorRanking {
    pub fn add_failure(&mut self, record: &JobRecord, signature: i64, text: Text) {
        let stats = self.0.entry(signature).or_insert_with(|| ErrorStats {
            count: ErrorCount {
                cause: record.cause.unwrap_or(Cause::Unknown),
                text: text.clone(),
                failed_count: 0,
                user_count: 0,
                latest_job: record.label.clone(),
            },
            users: HashSet::default(),
            latest_at: record.ended_at,
        });
        stats.count.failed_count += record.task_count;
        stats.users.insert(record.owner.user.clone());
        stats.count.user_count = stats.users.len();
        if record.ended_at >= stats.latest_at {
            stats.latest_at = record.ended_at;
            stats.count.latest_job.clone_from(&record.label);
            stats.count.text = text;
        }
    }

    /// The most frequent first.
    pub fn into_ranking(self) -> Vec<ErrorCount> {
        let mut counts: Vec<_> = self.0.into_values().map(|stats| stats.count).collect();
        counts.sort_by_cached_key(|count| (Reverse((count.failed_count, count.user_count)), count.text.clone()));
        counts.truncate(MAX_ERRORS);
        counts
    }
}
