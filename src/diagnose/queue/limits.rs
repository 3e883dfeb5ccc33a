//! Finds the limits that apply to a job, by Slurm's precedence, and those that its request violates.

use super::list_partitions;
use crate::diagnose::pending::{ReasonClass, classify_reason};
use crate::model::scheduler::{AccountingLimits, Association, Partition, Qos, SchedulerState};
use crate::model::{Cause, Job, Limit, LimitConflict, LimitHolder, LimitScope, Measure, PendingRequest, Seconds, Text};
use crate::parse::values::MIB;
use crate::util::time::MINUTE;

const MAX_CONFLICTS: usize = 3;
/// Ends the walk up a cyclic tree of accounts.
const MAX_ACCOUNT_DEPTH: usize = 32;

/// The most that one job may request. `None` if no limit was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobLimits {
    pub max_time: Option<Seconds>,
    /// In bytes.
    pub max_memory_per_node: Option<u64>,
}

/// A job with several partitions gets the highest limits among them.
pub fn find_job_limits(job: &Job, state: &SchedulerState) -> JobLimits {
    let find_maximum = |to_bound: &dyn Fn(&Limit) -> Option<u64>| {
        let find_bound = |partition| list_limits(job, partition, state).iter().filter_map(to_bound).min();
        list_partitions(job, state).into_iter().map(find_bound).collect::<Option<Vec<_>>>()?.into_iter().max()
    };
    let minutes = find_maximum(&|limit| {
        (limit.scope == LimitScope::Job && limit.measure == Measure::Minutes).then_some(limit.value)
    });
    let memory = find_maximum(&|limit| match limit.scope {
        _ if limit.measure != Measure::Tres("mem".into()) => None,
        LimitScope::Minimum => None,
        LimitScope::Node => Some(limit.value),
        _ => Some(limit.value / count_nodes(job)),
    });
    JobLimits {
        max_time: minutes.map(|minutes| Seconds::minutes(minutes.min(LimitConflict::UNLIMITED) as i64)),
        max_memory_per_node: memory.map(|memory| memory.saturating_mul(MIB)),
    }
}

/// Returns the limits that the job can never satisfy, or else the one that Slurm's reason refers to.
pub fn find_conflicts(
    job: &Job,
    request: &PendingRequest,
    partitions: &[&Partition],
    state: &SchedulerState,
) -> Vec<LimitConflict> {
    let reason = Reason::new(job);
    let mut permanent = Vec::new();
    let mut current = Vec::new();
    let mut fits_any_partition = false;
    for partition in partitions {
        let (mut violated, others): (Vec<_>, Vec<_>) =
            compare_limits(job, request, partition, state).partition(|conflict| conflict.is_permanent);
        violated.retain(|conflict| reason.refers_to(&conflict.limit) || is_certain(&conflict.limit, request, state));
        fits_any_partition |= violated.is_empty();
        permanent.append(&mut violated);
        current
            .extend(others.into_iter().filter(|conflict| is_blocking(conflict) && reason.refers_to(&conflict.limit)));
    }
    let (mut conflicts, max_count) = if fits_any_partition { (current, 1) } else { (permanent, MAX_CONFLICTS) };
    conflicts.sort_by(|left, right| compute_load(right).total_cmp(&compute_load(left)));
    let mut selected: Vec<LimitConflict> = Vec::new();
    for conflict in conflicts {
        let is_new = selected.iter().all(|other| other.limit.measure != conflict.limit.measure);
        if is_new && selected.len() < max_count && is_visible(&conflict.limit.holder, state) {
            selected.push(conflict);
        }
    }
    selected
}

/// Whether the job may use `partition` and satisfies all limits there.
pub fn fits_partition(job: &Job, request: &PendingRequest, partition: &Partition, state: &SchedulerState) -> bool {
    let Some(accounting) = &state.accounting else { return false };
    (!state.settings.enforces_limits || find_association(job, partition, accounting).is_some())
        && !compare_limits(job, request, partition, state).any(|conflict| conflict.is_permanent)
}

fn is_visible(holder: &LimitHolder, state: &SchedulerState) -> bool {
    let categories: &[&str] = match holder {
        LimitHolder::Partition(_) => &["partitions"],
        LimitHolder::Nodes(_) => &["partitions", "nodes"],
        LimitHolder::Account(_) => &["usage", "users", "accounts"],
        LimitHolder::Qos(_) | LimitHolder::Association(_) | LimitHolder::Cluster => &[],
    };
    !categories.iter().any(|category| state.settings.is_private(category))
}

/// Whether a violation of `limit` is certain even if Slurm shows another reason.
fn is_certain(limit: &Limit, request: &PendingRequest, state: &SchedulerState) -> bool {
    let depends_on_time = matches!(limit.measure, Measure::Minutes | Measure::TresMinutes(_));
    // A QOS or a reservation can override a partition's limits.
    let may_be_overridden = matches!(limit.holder, LimitHolder::Partition(_) | LimitHolder::Nodes(_))
        && (state.accounting.is_none() || request.reservation.is_some());
    // The node count, and with it each node's share, is only a lower bound until the job starts.
    let depends_on_nodes = matches!(limit.scope, LimitScope::Node | LimitScope::Minimum);
    // A job may ask for any one of several licences.
    let is_license = matches!(&limit.measure, Measure::Tres(name) if name.starts_with("license/"));
    !(may_be_overridden || depends_on_nodes || is_license || depends_on_time && request.has_time_min != Some(false))
}

/// Slurm also counts the running jobs' remaining time against a budget, so its usage alone may fit.
fn is_blocking(conflict: &LimitConflict) -> bool {
    match conflict.limit.scope {
        LimitScope::Job | LimitScope::Node | LimitScope::Minimum => false,
        LimitScope::Budget => true,
        _ => conflict.limit.used.saturating_add(conflict.requested) > conflict.limit.value,
    }
}

/// The fraction of the limit that would be used with the job.
fn compute_load(LimitConflict { limit, requested, is_permanent }: &LimitConflict) -> f64 {
    let used = if *is_permanent { 0 } else { limit.used };
    used.saturating_add(*requested) as f64 / (limit.value as f64).max(0.5)
}

fn count_nodes(job: &Job) -> u64 {
    job.allocation.node_count.unwrap_or(1).max(1).into()
}

/// Pairs each limit with the amount that the job requests of its measure.
fn compare_limits<'a>(
    job: &'a Job,
    request: &'a PendingRequest,
    partition: &Partition,
    state: &'a SchedulerState,
) -> impl Iterator<Item = LimitConflict> + use<'a> {
    let minutes = job.times.time_limit.map(|time| ((time + MINUTE - Seconds(1)) / MINUTE) as u64);
    let usage_factor = find_qos(job.submission.qos.as_ref(), state).and_then(|qos| qos.options.usage_factor);
    let get_count = |name: &Text| request.tres.iter().find(|(tres, _)| tres == name).map_or(0, |(_, count)| *count);
    list_limits(job, partition, state).into_iter().filter_map(move |limit| {
        let requested = match (&limit.measure, limit.scope) {
            (Measure::Jobs, _) => 1,
            (Measure::Minutes, LimitScope::Job) if classify_reason(job) == ReasonClass::TimeLimitTooLong => {
                minutes.unwrap_or(LimitConflict::UNLIMITED)
            }
            (Measure::Minutes, _) => minutes?,
            (Measure::Tres(name), LimitScope::Node) => get_count(name).div_ceil(count_nodes(job)),
            (Measure::Tres(name), _) => get_count(name),
            (Measure::TresMinutes(name), _) => {
                (get_count(name).saturating_mul(minutes?) as f64 * usage_factor.unwrap_or(1.0)) as u64
            }
        };
        let is_permanent = match limit.scope {
            LimitScope::Minimum => requested < limit.value,
            LimitScope::Budget => state.settings.enforces_budgets && requested > limit.value,
            _ => requested > limit.value,
        };
        (requested > 0 || is_permanent).then_some(LimitConflict { limit, requested, is_permanent })
    })
}

fn find_qos<'a>(name: Option<&Text>, state: &'a SchedulerState) -> Option<&'a Qos> {
    state.accounting.as_ref()?.qos.get(name?)
}

fn find_association<'a>(job: &Job, partition: &Partition, limits: &'a AccountingLimits) -> Option<&'a Association> {
    let account = job.submission.account.as_ref()?;
    let user = job.user.as_ref()?;
    [partition.name.clone(), Text::default()]
        .into_iter()
        .find_map(|partition| limits.associations.get(&(account.clone(), user.clone(), partition)))
}

/// A limit of the partition's QOS replaces the same limit of the job's QOS, and either replaces the associations'.
fn list_limits(job: &Job, partition: &Partition, state: &SchedulerState) -> Vec<Limit> {
    let job_qos = find_qos(job.submission.qos.as_ref(), state);
    let has_flag = |flag: &str| job_qos.is_some_and(|qos| qos.options.flags.iter().any(|known| known == flag));
    let mut limits = Vec::new();
    if let Some(accounting) = &state.accounting {
        let mut qos_order = [find_qos(partition.qos.as_ref(), state), job_qos];
        if has_flag("OverPartQOS") {
            qos_order.reverse();
        }
        let levels = qos_order.into_iter().flatten().map(|qos| list_qos_limits(job, qos, accounting));
        let limit_factor = qos_order.into_iter().flatten().find_map(|qos| qos.options.limit_factor);
        for mut level in levels.chain([list_association_limits(job, partition, accounting, limit_factor)]) {
            level.retain(|new| !limits.iter().any(|old: &Limit| old.scope == new.scope && old.measure == new.measure));
            limits.append(&mut level);
        }
    }
    let is_overridden = |limit: &Limit| match (&limit.holder, &limit.measure, limit.scope) {
        (LimitHolder::Nodes(_), ..) | (.., LimitScope::Node) => false,
        (_, Measure::Minutes, _) => has_flag("PartitionTimeLimit"),
        (.., LimitScope::Minimum) => has_flag("PartitionMinNodes"),
        _ => has_flag("PartitionMaxNodes"),
    };
    limits.extend(partition.limits.iter().filter(|limit| !is_overridden(limit)).cloned());
    limits.extend(state.node_limits.get(&partition.name).into_iter().flatten().cloned());
    limits.extend(state.licenses.iter().cloned());
    limits
}

fn list_qos_limits(job: &Job, qos: &Qos, accounting: &AccountingLimits) -> Vec<Limit> {
    let uid = job.user.as_ref().and_then(|user| accounting.uids.get(user));
    let user_limits = uid.and_then(|uid| qos.user_limits.get(uid));
    let account_limits = job.submission.account.as_ref().and_then(|account| qos.account_limits.get(account));
    [Some(&qos.limits), user_limits, account_limits].into_iter().flatten().flatten().cloned().collect()
}

/// A user's association has inherited its accounts' other limits, so only their group limits are added.
fn list_association_limits(
    job: &Job,
    partition: &Partition,
    accounting: &AccountingLimits,
    limit_factor: Option<f64>,
) -> Vec<Limit> {
    let find_account =
        |name: &Option<Text>| accounting.associations.get(&(name.clone()?, Text::default(), Text::default()));
    let accounts =
        std::iter::successors(find_account(&job.submission.account), |account| find_account(&account.parent_account));
    let group_limits = accounts
        .take(MAX_ACCOUNT_DEPTH)
        .flat_map(|account| &account.limits)
        .filter(|limit| matches!(limit.scope, LimitScope::Group | LimitScope::Budget));
    let own_limits =
        find_association(job, partition, accounting).into_iter().flat_map(|association| &association.limits);
    let scale_limit = |limit: &Limit| match (limit_factor, &limit.measure) {
        (Some(factor), Measure::Tres(_)) => Limit { value: (limit.value as f64 * factor) as u64, ..limit.clone() },
        _ => limit.clone(),
    };
    own_limits.chain(group_limits).map(scale_limit).collect()
}

/// Slurm's reason, whose name is composed of a holder, a scope and a measure: `QOSMaxCpuPerUserLimit`.
struct Reason {
    class: ReasonClass,
    name: String,
}

impl Reason {
    fn new(job: &Job) -> Self {
        Self { class: classify_reason(job), name: job.get_reason_code().unwrap_or_default().to_ascii_lowercase() }
    }

    fn refers_to(&self, limit: &Limit) -> bool {
        let name = &self.name;
        match &limit.holder {
            LimitHolder::Cluster => self.class == ReasonClass::Licenses,
            _ if !matches!(self.class.to_cause(), Cause::QueueLimit | Cause::NeverStarts) => false,
            LimitHolder::Nodes(_) => {
                matches!(self.class, ReasonClass::BadConstraints | ReasonClass::PartitionNodeLimit)
                    || name == "maxmemperlimit" && self.has_measure(limit)
            }
            LimitHolder::Partition(_) => {
                (name.starts_with("partition") || name == "maxmemperlimit") && self.has_measure(limit)
            }
            LimitHolder::Qos(_) => {
                (name.starts_with("qos") || name.starts_with("max")) && self.has_scope(limit) && self.has_measure(limit)
            }
            LimitHolder::Association(_) | LimitHolder::Account(_) => {
                name.starts_with("assoc") && self.has_scope(limit) && self.has_measure(limit)
            }
        }
    }

    fn has_scope(&self, limit: &Limit) -> bool {
        let name = &self.name;
        match limit.scope {
            LimitScope::Job => name.contains("perjob"),
            LimitScope::Node => name.contains("pernode"),
            LimitScope::Minimum => self.class == ReasonClass::BelowQosMinimum,
            LimitScope::User => self.class == ReasonClass::UserLimit,
            LimitScope::Account => name.contains("peraccount"),
            LimitScope::Group => name.contains("grp") && self.class != ReasonClass::AllocationExhausted,
            LimitScope::Budget => self.class == ReasonClass::AllocationExhausted,
        }
    }

    fn has_measure(&self, limit: &Limit) -> bool {
        let name = self.name.trim_start_matches("qosmin").replace("pernode", "");
        // `gres/gpu` is `GRES`, and `license/matlab` is `License`.
        let has_tres = |tres: &str| name.contains(tres.split('/').next().unwrap_or(tres));
        match &limit.measure {
            Measure::Jobs => name.contains("jobs") || name.ends_with("joblimit") && !name.contains("perjob"),
            Measure::Minutes => name.contains("wall") || name.contains("time"),
            Measure::Tres(tres) => has_tres(tres) && !name.contains("min"),
            Measure::TresMinutes(tres) => has_tres(tres) && name.contains("min"),
        }
    }
}
