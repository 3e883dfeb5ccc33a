//! Text for the limits that keep a job pending. Hints have the placeholders `{id}` and `{scancel}`.

use super::create_text;
use crate::model::{DiagnosisText, Job, Limit, LimitConflict, LimitHolder, LimitScope, Measure, Seconds};
use crate::parse::values::MIB;
use crate::util::text::{format_count, format_duration, format_size, quote_code};
use crate::util::time::{DAY, HOUR, MINUTE};

pub fn describe_conflicts(conflicts: &[LimitConflict], job: &Job) -> Option<DiagnosisText> {
    let first = conflicts.first()?;
    if !first.is_permanent {
        return Some(describe_usage(first, job));
    }
    let mut summary = format!("It asks for {}, so it will not start.", write_violation(first));
    for conflict in &conflicts[1..] {
        summary += &format!(" It also asks for {}.", write_violation(conflict));
    }
    let max_time = conflicts.iter().map(|conflict| find_fitting_time(conflict, job)).min().flatten();
    let hint = match (max_time, conflicts) {
        (Some(time), _) => format!("Lower its time limit with {}.", format_time_update(time)),
        (None, [LimitConflict { limit, .. }]) if is_memory_maximum(limit) => {
            let node_count = if limit.scope == LimitScope::Node { 1 } else { job.allocation.node_count.unwrap_or(1) };
            let memory = limit.value / u64::from(node_count.max(1));
            format!("If that is enough, lower its memory with `scontrol update JobId={{id}} MinMemoryNode={memory}`.")
        }
        _ if conflicts.iter().any(|conflict| conflict.limit.value == 0) => {
            "Ask the administrators about that limit, or cancel it with `{scancel} {id}`.".into()
        }
        _ => {
            let bounds: Vec<_> = conflicts.iter().map(|conflict| write_bound(&conflict.limit)).collect();
            format!("Cancel it with `{{scancel}} {{id}}` and submit it with {}.", bounds.join(" and "))
        }
    };
    Some(create_text(summary, hint))
}

fn is_memory_maximum(limit: &Limit) -> bool {
    limit.measure == Measure::Tres("mem".into()) && limit.scope != LimitScope::Minimum && limit.value > 0
}

/// Returns `8 CPUs, but QOS `a` allows 7 CPUs per user (`MaxTRESPerUser`)`.
fn write_violation(LimitConflict { limit, requested, .. }: &LimitConflict) -> String {
    let per_node = if limit.scope == LimitScope::Node { " per node" } else { "" };
    format!("{}{per_node}, but {}", format_amount(*requested, &limit.measure), write_limit(limit))
}

fn describe_usage(LimitConflict { limit, requested, .. }: &LimitConflict, job: &Job) -> DiagnosisText {
    let used = match limit.measure {
        Measure::Jobs => limit.used.to_string(),
        Measure::Minutes => format_amount(limit.used, &limit.measure),
        Measure::Tres(ref name) if name == "mem" => format_memory(limit.used),
        _ if is_memory_minutes(&limit.measure) => (limit.used / 1024).to_string(),
        _ => limit.used.to_string(),
    };
    let usage = format!("{used} of {}", format_amount(limit.value, &limit.measure));
    let is_own = limit.scope == LimitScope::User || matches!(limit.holder, LimitHolder::Association(_));
    let subject = if is_own { "Your jobs" } else { "Jobs" };
    let mut summary = match (limit.scope, &limit.measure) {
        (LimitScope::Budget, _) => format!("The allocation does not cover it: {usage} are used"),
        (_, Measure::Jobs) if is_own => format!("You already run {usage}"),
        (_, Measure::Jobs) => format!("Its group already runs {usage}"),
        (_, Measure::TresMinutes(_)) => format!("{subject} have booked {usage}"),
        _ => format!("{subject} already use {usage}"),
    };
    if limit.measure != Measure::Jobs {
        summary += &format!(", and it asks for {}", format_amount(*requested, &limit.measure));
    }
    if limit.holder == LimitHolder::Cluster {
        summary.push('.');
    } else {
        summary += &format!(". The limit: {}.", write_limit(limit));
    }
    let remainder = Limit { value: limit.value.saturating_sub(limit.used), ..limit.clone() };
    let fitting_time =
        find_fitting_time(&LimitConflict { limit: remainder, requested: *requested, is_permanent: false }, job);
    let mut hint = match limit.scope {
        LimitScope::Budget => "Ask the account's owner to raise or renew the allocation.".to_owned(),
        _ if is_own => "Nothing: it can start when enough of your other jobs end.".into(),
        _ => "Nothing: it can start when enough of those jobs end.".into(),
    };
    if let Some(time) = fitting_time {
        hint += &format!(" If it needs less time, {} fits what is left.", format_time_update(time));
    }
    create_text(summary, hint)
}

/// Returns the time limit, lower than the job's, with which its request equals the limit's value.
fn find_fitting_time(LimitConflict { limit, requested, .. }: &LimitConflict, job: &Job) -> Option<Seconds> {
    let minutes = match limit.measure {
        _ if limit.value >= *requested => return None,
        Measure::Minutes => limit.value,
        Measure::TresMinutes(_) => limit.value.checked_mul((job.times.time_limit? / MINUTE) as u64)? / requested,
        Measure::Jobs | Measure::Tres(_) => return None,
    };
    (minutes > 0).then(|| Seconds::minutes(minutes as i64))
}

pub fn format_time_update(time: Seconds) -> String {
    let days = if time >= DAY { format!("{}-", time / DAY) } else { String::new() };
    format!("`scontrol update JobId={{id}} TimeLimit={days}{:02}:{:02}:00`", time % DAY / HOUR, time % HOUR / MINUTE)
}

fn write_bound(limit: &Limit) -> String {
    let amount = format_amount(limit.value, &limit.measure);
    match (limit.scope, &limit.measure) {
        (LimitScope::Minimum, Measure::Tres(name)) if name == "gres/gpu" => format!("`--gpus={}`", limit.value),
        (LimitScope::Minimum, _) => format!("at least {amount}"),
        (LimitScope::Node, _) => format!("at most {amount} per node"),
        _ => format!("at most {amount}"),
    }
}

fn write_limit(limit: &Limit) -> String {
    let amount = format_amount(limit.value, &limit.measure);
    let holder = match &limit.holder {
        LimitHolder::Cluster => return format!("the cluster has {amount}"),
        LimitHolder::Nodes(name) if limit.scope == LimitScope::Node => {
            return format!("the largest node of partition {} has {amount}", quote_code(name));
        }
        LimitHolder::Nodes(name) => return format!("partition {} has {amount} in all", quote_code(name)),
        LimitHolder::Partition(name) => format!("partition {}", quote_code(name)),
        LimitHolder::Qos(name) => format!("QOS {}", quote_code(name)),
        LimitHolder::Association(name) => format!("your association with account {}", quote_code(name)),
        LimitHolder::Account(name) => format!("account {}", quote_code(name)),
    };
    let (verb, scope) = match limit.scope {
        LimitScope::Job => ("allows", "per job"),
        LimitScope::Node => ("allows", "per node"),
        LimitScope::Minimum => ("requires", "per job"),
        LimitScope::User => ("allows", "per user"),
        LimitScope::Account => ("allows", "per account"),
        LimitScope::Group => ("allows", "at once"),
        LimitScope::Budget => ("allows", "in total"),
    };
    format!("{holder} {verb} {amount} {scope} (`{}`)", get_setting_name(limit))
}

/// Returns the limit's name in slurm.conf or `sacctmgr`.
fn get_setting_name(limit: &Limit) -> &'static str {
    use LimitScope::{Account, Budget, Group, Job, Minimum, Node, User};
    let is_partition = matches!(limit.holder, LimitHolder::Partition(_));
    match (limit.scope, &limit.measure) {
        (_, Measure::Minutes) if is_partition => "MaxTime",
        (Job, _) if is_partition => "MaxNodes",
        (Minimum, _) if is_partition => "MinNodes",
        (_, Measure::Tres(name)) if is_partition && name == "mem" => "MaxMemPerNode",
        _ if is_partition => "MaxCPUsPerNode",
        (Job, Measure::Minutes) => "MaxWall",
        (Job, Measure::TresMinutes(_)) => "MaxTRESMins",
        (Job, _) => "MaxTRES",
        (Node, _) => "MaxTRESPerNode",
        (Minimum, _) => "MinTRES",
        (User, Measure::Jobs) if matches!(limit.holder, LimitHolder::Qos(_)) => "MaxJobsPerUser",
        (User, Measure::Jobs) => "MaxJobs",
        (User, Measure::TresMinutes(_)) => "MaxTRESRunMinsPerUser",
        (User, _) => "MaxTRESPerUser",
        (Account, Measure::Jobs) => "MaxJobsPerAccount",
        (Account, Measure::TresMinutes(_)) => "MaxTRESRunMinsPerAccount",
        (Account, _) => "MaxTRESPerAccount",
        (Group, Measure::Jobs) => "GrpJobs",
        (Group, Measure::TresMinutes(_)) => "GrpTRESRunMins",
        (Group, _) => "GrpTRES",
        (Budget, Measure::Minutes) => "GrpWall",
        (Budget, _) => "GrpTRESMins",
    }
}

fn is_memory_minutes(measure: &Measure) -> bool {
    *measure == Measure::TresMinutes("mem".into())
}

/// A limit is exact, so a size that is no whole number of GiB is not rounded.
fn format_memory(mebibytes: u64) -> String {
    if mebibytes > 0 && mebibytes.is_multiple_of(1024) {
        format_size(mebibytes.saturating_mul(MIB))
    } else {
        format!("{mebibytes}M")
    }
}

fn format_amount(amount: u64, measure: &Measure) -> String {
    let count = amount as usize;
    match measure {
        Measure::Jobs => format_count(count, "job"),
        Measure::Minutes if amount >= LimitConflict::UNLIMITED => "unlimited time".into(),
        Measure::Minutes if amount == 0 => "0 min".into(),
        Measure::Minutes => format_duration(Seconds::minutes(amount as i64)),
        Measure::Tres(name) if name == "mem" => format!("{} of memory", format_memory(amount)),
        Measure::Tres(name) => format_count(count, &get_tres_noun(name)),
        _ if is_memory_minutes(measure) => format_count(count / 1024, "GB-minute"),
        Measure::TresMinutes(name) => format_count(count, &format!("{}-minute", get_tres_noun(name))),
    }
}

fn get_tres_noun(name: &str) -> String {
    match name {
        "cpu" => "CPU".into(),
        "node" => "node".into(),
        "billing" => "billing unit".into(),
        "gres/gpu" => "GPU".into(),
        _ => match (name.strip_prefix("gres/gpu:"), name.strip_prefix("license/")) {
            (Some(model), _) => format!("{} GPU", quote_code(model)),
            (_, Some(license)) => format!("{} licence", quote_code(license)),
            _ => format!("{} unit", quote_code(name)),
        },
    }
}
