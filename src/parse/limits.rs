//! The limits of each association and QOS with their usage, from `scontrol --oneliner show assoc_mgr`.

use super::scheduler::Record;
use crate::model::scheduler::{AccountingLimits, Association, Qos, QosOptions};
use crate::model::{Limit, LimitHolder, LimitScope, Measure, Text};

/// The format of `sacctmgr show qos` for [`parse_limits`].
pub const QOS_OPTIONS_FORMAT: &str = "format=name,flags,usagefactor,limitfactor";

/// `qos_options` is the output of `sacctmgr --parsable2`. Returns `None` if `output` is not the listing.
pub fn parse_limits(output: &str, qos_options: &str) -> Option<AccountingLimits> {
    if !output.contains("Association Manager") {
        return None;
    }
    let mut limits = AccountingLimits::default();
    for line in output.lines() {
        if line.starts_with("ClusterName=") {
            add_association(&mut limits, &Record(line));
        } else if line.starts_with("QOS=") {
            limits.qos.extend(parse_qos(line));
        }
    }
    for line in qos_options.lines() {
        if let [name, flags, usage_factor, limit_factor] = line.split('|').collect::<Vec<_>>()[..]
            && let Some(qos) = limits.qos.get_mut(name)
        {
            qos.options = QosOptions {
                flags: flags.split(',').map(Text::from).collect(),
                usage_factor: usage_factor.parse().ok(),
                limit_factor: limit_factor.parse().ok().filter(|&factor| factor > 0.0),
            };
        }
    }
    Some(limits)
}

/// Splits `alice(1001)` or `7(5)`.
fn split_parenthesis(text: &str) -> (&str, Option<&str>) {
    match text.strip_suffix(')').and_then(|text| text.split_once('(')) {
        Some((before, inside)) => (before, Some(inside)),
        None => (text, None),
    }
}

fn add_association(limits: &mut AccountingLimits, record: &Record) {
    let Some(account) = record.get_value("Account").map(Text::from) else { return };
    let (user, uid) = split_parenthesis(record.get_value("UserName").unwrap_or_default());
    if let Some(uid) = uid.and_then(|uid| uid.parse().ok()) {
        limits.uids.insert(user.into(), uid);
    }
    let holder =
        if user.is_empty() { LimitHolder::Account(account.clone()) } else { LimitHolder::Association(account.clone()) };
    let association = Association {
        parent_account: record.get_value("ParentAccount").map(|parent| split_parenthesis(parent).0.into()),
        limits: list_limits(record, &holder),
    };
    let partition = record.get_value("Partition").unwrap_or_default();
    limits.associations.insert((account, user.into(), partition.into()), association);
}

fn parse_qos(line: &str) -> Option<(Text, Qos)> {
    let (own_fields, rest) = line.split_once("Account Limits").unwrap_or((line, ""));
    let (accounts, users) = rest.split_once("User Limits").unwrap_or((rest, ""));
    let name = Text::from(split_parenthesis(Record(own_fields).get_value("QOS")?).0);
    let holder = LimitHolder::Qos(name.clone());
    // A user's key is `1001` on 22.05, and `alice(1001)` on 24.11.
    let parse_uid = |key| split_parenthesis(key).1.unwrap_or(key).parse().ok();
    let qos = Qos {
        limits: list_limits(&Record(own_fields), &holder),
        account_limits: iter_blocks(accounts).map(|(key, block)| (key.into(), list_limits(&block, &holder))).collect(),
        user_limits: iter_blocks(users)
            .filter_map(|(key, block)| Some((parse_uid(key)?, list_limits(&block, &holder))))
            .collect(),
        options: QosOptions::default(),
    };
    Some((name, qos))
}

/// Iterates over `key={fields} key={fields}`.
fn iter_blocks(text: &str) -> impl Iterator<Item = (&str, Record<'_>)> {
    text.split('}').filter_map(|block| {
        let (key, fields) = block.split_once("={")?;
        Some((key.rsplit([' ', '=']).next()?, Record(fields)))
    })
}

/// Returns the limits that are set and that can keep a job pending.
fn list_limits(record: &Record, holder: &LimitHolder) -> Vec<Limit> {
    use LimitScope::{Account, Budget, Group, Job, Minimum, Node, User};
    let mut limits = Vec::new();
    for (key, values) in record.iter_pairs() {
        let (scope, to_measure): (_, fn(Text) -> Measure) = match key {
            "GrpJobs" => (Group, |_| Measure::Jobs),
            "MaxJobs" | "MaxJobsPU" => (User, |_| Measure::Jobs),
            "MaxJobsPA" => (Account, |_| Measure::Jobs),
            "GrpWall" => (Budget, |_| Measure::Minutes),
            "MaxWallPJ" => (Job, |_| Measure::Minutes),
            "GrpTRES" => (Group, Measure::Tres),
            "MaxTRESPU" => (User, Measure::Tres),
            "MaxTRESPA" => (Account, Measure::Tres),
            "MaxTRESPJ" => (Job, Measure::Tres),
            "MaxTRESPN" => (Node, Measure::Tres),
            "MinTRESPJ" => (Minimum, Measure::Tres),
            "GrpTRESMins" => (Budget, Measure::TresMinutes),
            "GrpTRESRunMins" => (Group, Measure::TresMinutes),
            "MaxTRESRunMinsPU" => (User, Measure::TresMinutes),
            "MaxTRESRunMinsPA" => (Account, Measure::TresMinutes),
            "MaxTRESMinsPJ" => (Job, Measure::TresMinutes),
            _ => continue,
        };
        for item in values.split(',') {
            let (tres, amounts) = item.split_once('=').unwrap_or(("", item));
            // `N` stands for no limit.
            let (value, used) = split_parenthesis(amounts);
            if let Ok(value) = value.parse() {
                let used = used.and_then(|used| used.parse::<f64>().ok()).unwrap_or_default() as u64;
                limits.push(Limit { holder: holder.clone(), scope, measure: to_measure(tres.into()), value, used });
            }
        }
    }
    limits
}
