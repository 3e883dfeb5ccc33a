//! Groups runs by day, user, account, partition, node and cause.

use super::errors::ErrorRanking;
use super::{ErrorCount, JobError, JobOwner, JobRecord, RunOutcome, UsageTotals};
use crate::model::nodes::expand_node_list;
use crate::model::{Cause, Text, Timestamp};
use crate::util::time::DAY;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The finest grouping that a report needs, apart from nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UsageKey {
    /// Midnight UTC.
    pub day: Timestamp,
    pub owner: JobOwner,
    pub partition: Option<Text>,
    /// Set for failures only.
    pub cause: Option<Cause>,
}

#[derive(Default)]
pub struct UsageGroups {
    pub by_key: HashMap<UsageKey, UsageTotals>,
    /// By cluster and node list, so that each distinct list is expanded once.
    by_node_list: HashMap<(Option<Text>, Text), UsageTotals>,
}

impl UsageKey {
    pub fn truncate_to_day(time: Timestamp) -> Timestamp {
        time - (time - Timestamp::EPOCH) % DAY
    }
}

impl UsageGroups {
    pub fn add_record(&mut self, record: JobRecord) {
        let totals = UsageTotals::from(&record);
        if let Some(nodes) = record.nodes {
            self.add_node_totals(record.owner.cluster.clone(), nodes, &totals);
        }
        let key = UsageKey {
            day: UsageKey::truncate_to_day(record.ended_at),
            owner: record.owner,
            partition: record.partition,
            cause: (record.outcome == RunOutcome::Failed).then(|| record.cause.unwrap_or(Cause::Unknown)),
        };
        self.add_totals(key, &totals);
    }

    pub fn add_totals(&mut self, key: UsageKey, totals: &UsageTotals) {
        self.by_key.entry(key).or_default().add_totals(totals);
    }

    pub fn add_node_totals(&mut self, cluster: Option<Text>, nodes: Text, totals: &UsageTotals) {
        self.by_node_list.entry((cluster, nodes)).or_default().add_totals(totals);
    }

    /// Returns the totals by cluster and node.
    pub fn sum_by_node(&self) -> HashMap<(Option<Text>, Text), UsageTotals> {
        let mut by_node = HashMap::<_, UsageTotals>::default();
        for ((cluster, list), totals) in &self.by_node_list {
            let nodes = expand_node_list(list);
            let part = totals.clone().divide_among_nodes(nodes.len());
            for node in nodes {
                by_node.entry((cluster.clone(), node.into())).or_default().add_totals(&part);
            }
        }
        by_node
    }

    fn list_node_rows(&self) -> Vec<ReportRow> {
        let by_node = self.sum_by_node();
        let first_cluster = by_node.keys().next().and_then(|(cluster, _)| cluster.clone());
        let has_several_clusters = by_node.keys().any(|(cluster, _)| *cluster != first_cluster);
        let name_node = |cluster, node| match cluster {
            Some(cluster) if has_several_clusters => format!("{cluster}/{node}").into(),
            _ => node,
        };
        let rows = by_node.into_iter().map(|((cluster, node), totals)| (Some(name_node(cluster, node)), totals));
        sort_rows(rows, |totals| [totals.failed_count, totals.gpu.allocated, totals.cpu.allocated])
    }

    fn list_rows(&self, get_name: fn(&UsageKey) -> Option<Text>) -> Vec<ReportRow> {
        let mut by_name = HashMap::<_, UsageTotals>::default();
        for (key, totals) in &self.by_key {
            by_name.entry(get_name(key)).or_default().add_totals(totals);
        }
        sort_rows(by_name, |totals| [totals.gpu.allocated, totals.cpu.allocated, totals.job_count])
    }
}

/// Sorts in descending order of `get_rank`, then by name.
fn sort_rows(
    rows: impl IntoIterator<Item = (Option<Text>, UsageTotals)>,
    get_rank: fn(&UsageTotals) -> [i64; 3],
) -> Vec<ReportRow> {
    let mut rows: Vec<_> = rows.into_iter().map(|(name, totals)| ReportRow { name, totals }).collect();
    rows.sort_by_key(|row| (Reverse(get_rank(&row.totals)), row.name.clone()));
    rows
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportRow {
    /// `None` for the jobs whose record lacks the field.
    pub name: Option<Text>,
    pub totals: UsageTotals,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub from: Timestamp,
    pub to: Timestamp,
    pub totals: UsageTotals,
    /// Oldest first, without the days on which no run ended.
    pub days: Vec<(Timestamp, UsageTotals)>,
    pub users: Vec<ReportRow>,
    pub accounts: Vec<ReportRow>,
    pub partitions: Vec<ReportRow>,
    pub nodes: Vec<ReportRow>,
    pub causes: Vec<ReportRow>,
    pub errors: Vec<ErrorCount>,
    pub undiagnosed_lines: Vec<ErrorCount>,
}

#[derive(Default)]
pub struct ReportBuilder {
    pub groups: UsageGroups,
    errors: ErrorRanking,
    undiagnosed_lines: ErrorRanking,
}

impl ReportBuilder {
    /// `error` must have the visibility of the report's reader.
    pub fn add_record(&mut self, record: JobRecord, error: Option<JobError>) {
        if record.outcome == RunOutcome::Failed
            && let Some(JobError { signature, headline, undiagnosed_line }) = error
        {
            match undiagnosed_line {
                Some(line) => self.undiagnosed_lines.add_failure(&record, signature, line),
                None => self.errors.add_failure(&record, signature, headline),
            }
        }
        self.groups.add_record(record);
    }

    pub fn build_report(self, from: Timestamp, to: Timestamp) -> Report {
        let groups = self.groups;
        let mut totals = UsageTotals::default();
        let mut days = BTreeMap::<_, UsageTotals>::new();
        for (key, part) in &groups.by_key {
            totals.add_totals(part);
            days.entry(key.day).or_default().add_totals(part);
        }
        let mut causes = groups.list_rows(|key| key.cause.map(|cause| cause.as_str().into()));
        causes.retain(|row| row.name.is_some());
        causes.sort_by_key(|row| Reverse(row.totals.failed_count));
        Report {
            from,
            to,
            totals,
            days: days.into_iter().collect(),
            users: groups.list_rows(|key| key.owner.user.clone()),
            accounts: groups.list_rows(|key| key.owner.account.clone()),
            partitions: groups.list_rows(|key| key.partition.clone()),
            nodes: groups.list_node_rows(),
            causes,
            errors: self.errors.into_ranking(),
            undiagnosed_lines: self.undiagnosed_lines.into_ranking(),
        }
    }
}
