//! The scheduler's listings: its settings, partitions, nodes, reservations, licences and pending jobs.
//!
//! Only administrators control their text. A line that cannot be parsed is skipped.

use super::values::{MIB, parse_size, parse_slurm_duration, parse_time};
use crate::model::scheduler::{Node, Partition, QueueEntry, Reservation, SchedulerSettings};
use crate::model::{
    Limit, LimitHolder, LimitScope, Measure, PendingRequest, ReservationWindow, Text, format_text, indices, nodes,
};
use crate::util::time::MINUTE;
use foldhash::HashMap;
use jiff::tz::TimeZone;

/// The format of `sinfo` for [`parse_nodes`]. The reason is last, because it may contain the delimiter.
pub const NODE_FORMAT: &str = "%N|%R|%c|%m|%T|%E";
/// The format of `squeue` for [`parse_queue`].
pub const QUEUE_FORMAT: &str = "%A|%K|%Q|%P|%r";

/// The `Key=value` words of one line of `scontrol --oneliner`.
pub(super) struct Record<'a>(pub &'a str);

impl<'a> Record<'a> {
    pub fn iter_pairs(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.0.split_whitespace().filter_map(|word| word.split_once('='))
    }

    /// `None` for a placeholder too.
    pub fn get_value(&self, key: &str) -> Option<&'a str> {
        self.iter_pairs().find(|(name, _)| *name == key).and_then(|(_, value)| remove_placeholder(value))
    }
}

fn remove_placeholder(value: &str) -> Option<&str> {
    (!matches!(value, "" | "(null)" | "N/A" | "None" | "none")).then_some(value)
}

/// Parses `scontrol show config`.
pub fn parse_settings(output: &str) -> SchedulerSettings {
    let get_list = |key: &str| {
        let (_, value) = output.lines().filter_map(|line| line.split_once('=')).find(|(name, _)| name.trim() == key)?;
        Some(value.split(',').map(|item| Text::from(item.trim().to_ascii_lowercase())).collect::<Vec<_>>())
    };
    let enforced = get_list("AccountingStorageEnforce").unwrap_or_default();
    SchedulerSettings {
        private_data: get_list("PrivateData"),
        enforces_limits: enforced.iter().any(|item| item == "limits"),
        enforces_budgets: enforced.iter().any(|item| item == "safe"),
    }
}

/// Parses `scontrol --oneliner show partition`.
pub fn parse_partitions(output: &str) -> Vec<Partition> {
    output.lines().filter_map(|line| parse_partition(&Record(line))).collect()
}

fn parse_partition(record: &Record) -> Option<Partition> {
    let name = Text::from(record.get_value("PartitionName")?);
    let get_count = |key| record.get_value(key)?.parse::<u64>().ok().filter(|&count| count > 0);
    let is_enabled = |key| record.get_value(key) == Some("YES");
    let max_minutes = record.get_value("MaxTime").and_then(parse_slurm_duration).map(|time| (time / MINUTE) as u64);
    let configured = [
        (LimitScope::Job, Measure::Minutes, max_minutes),
        (LimitScope::Job, Measure::Tres("node".into()), get_count("MaxNodes")),
        (LimitScope::Minimum, Measure::Tres("node".into()), get_count("MinNodes")),
        (LimitScope::Node, Measure::Tres("cpu".into()), get_count("MaxCPUsPerNode")),
        (LimitScope::Node, Measure::Tres("mem".into()), get_count("MaxMemPerNode")),
    ];
    let mut limits = Vec::new();
    for (scope, measure, value) in configured {
        let holder = LimitHolder::Partition(name.clone());
        limits.extend(value.map(|value| Limit { holder, scope, measure, value, used: 0 }));
    }
    for (tres, value) in parse_tres_counts(record.get_value("TRES").unwrap_or_default()) {
        if matches!(&*tres, "cpu" | "mem" | "node") || tres.starts_with("gres/") {
            let holder = LimitHolder::Nodes(name.clone());
            limits.push(Limit { holder, scope: LimitScope::Job, measure: Measure::Tres(tres), value, used: 0 });
        }
    }
    let get_list = |key: &str| Some((key.into(), record.get_value(key).filter(|&list| list != "ALL")?.into()));
    Some(Partition {
        name,
        state: record.get_value("State")?.into(),
        qos: record.get_value("QoS").map(Text::from),
        node_list: record.get_value("Nodes").unwrap_or_default().into(),
        is_default: is_enabled("Default"),
        is_restricted: ["Hidden", "RootOnly", "ReqResv"].into_iter().any(is_enabled)
            || record.get_value("AllowGroups") != Some("ALL"),
        access_lists: ["AllowAccounts", "DenyAccounts", "AllowQos", "DenyQos"]
            .into_iter()
            .filter_map(get_list)
            .collect(),
        limits,
    })
}

/// Parses a list such as `cpu=8,mem=60G`. Memory is returned in MiB.
pub(super) fn parse_tres_counts(list: &str) -> Vec<(Text, u64)> {
    let parse_item = |item: &str| {
        let (name, amount) = item.split_once('=')?;
        let count = if name == "mem" { parse_size(amount, MIB)? / MIB } else { parse_size(amount, 1)? };
        Some((name.into(), count))
    };
    list.split(',').filter_map(parse_item).collect()
}

/// Builds a request from squeue's columns.
pub(super) fn parse_request(tres: &str, [licenses, nodes, reservation, features]: [&str; 4]) -> PendingRequest {
    let mut tres = parse_tres_counts(tres);
    // The TRES list has only the licences that accounting tracks.
    for license in remove_placeholder(licenses).into_iter().flat_map(|list| list.split([',', ';', '|'])) {
        let (name, count) = license.split_once([':', '*']).unwrap_or((license, "1"));
        let name = format_text!("license/{name}");
        if tres.iter().all(|(known, _)| *known != name) {
            tres.extend(count.parse().ok().map(|count| (name, count)));
        }
    }
    PendingRequest {
        tres,
        required_nodes: remove_placeholder(nodes).map(Text::from),
        reservation: remove_placeholder(reservation).map(Text::from),
        features: remove_placeholder(features).map(Text::from),
        has_time_min: None,
    }
}

/// Parses `sinfo --Node` in [`NODE_FORMAT`], and returns the nodes of each partition.
pub fn parse_nodes(output: &str) -> HashMap<Text, Vec<Node>> {
    let mut partitions: HashMap<Text, Vec<Node>> = HashMap::default();
    for (partition, node) in output.lines().filter_map(parse_node) {
        partitions.entry(partition.into()).or_default().push(node);
    }
    partitions
}

fn parse_node(line: &str) -> Option<(&str, Node)> {
    let [name, partition, cpus, memory, state, reason] = line.splitn(6, '|').collect::<Vec<_>>()[..] else {
        return None;
    };
    // A suffix such as `*` or `~` is a flag.
    let state = state.trim_end_matches(|c: char| !c.is_ascii_alphabetic());
    let is_unavailable = ["down", "drain", "fail", "inval"].iter().any(|prefix| state.starts_with(prefix));
    let node = Node {
        name: name.into(),
        cpus: cpus.parse().ok()?,
        memory: memory.parse().ok()?,
        unavailable_state: is_unavailable.then(|| state.into()),
        reason: remove_placeholder(reason.trim()).map(Text::from),
    };
    Some((partition, node))
}

/// Parses `scontrol --oneliner show reservation`, and sorts by start time.
pub fn parse_reservations(output: &str) -> Vec<Reservation> {
    let parse_line = |line| {
        let record = Record(line);
        let get_time = |key| parse_time(record.get_value(key)?, &TimeZone::UTC);
        let name = line.strip_prefix("ReservationName=")?.split_once(" StartTime=")?.0.into();
        let node_names = nodes::expand_node_list(record.get_value("Nodes").unwrap_or_default());
        Some(Reservation {
            window: ReservationWindow { name, start: get_time("StartTime")?, end: get_time("EndTime")? },
            nodes: node_names.into_iter().map(Text::from).collect(),
            is_maintenance: record.get_value("Flags").is_some_and(|flags| flags.split(',').any(|flag| flag == "MAINT")),
        })
    };
    let mut reservations: Vec<_> = output.lines().filter_map(parse_line).collect();
    reservations.sort_by_key(|reservation| reservation.window.start);
    reservations
}

/// Parses `scontrol --oneliner show licenses`.
pub fn parse_licenses(output: &str) -> Vec<Limit> {
    let parse_line = |line| {
        let record = Record(line);
        let get_count = |key| record.get_value(key)?.parse::<u64>().ok();
        let total = get_count("Total")?;
        Some(Limit {
            holder: LimitHolder::Cluster,
            scope: LimitScope::Group,
            measure: Measure::Tres(format_text!("license/{}", record.get_value("LicenseName")?)),
            value: total,
            used: total.saturating_sub(get_count("Free")?),
        })
    };
    output.lines().filter_map(parse_line).collect()
}

/// Parses `squeue --priority` in [`QUEUE_FORMAT`].
pub fn parse_queue(output: &str) -> impl Iterator<Item = QueueEntry> {
    let parse_line = |line: &str| {
        let mut columns = line.splitn(5, '|');
        Some(QueueEntry {
            id: columns.next()?.parse().ok()?,
            task_count: remove_placeholder(columns.next()?).map_or(1, indices::count_indices).max(1),
            priority: columns.next()?.parse().ok()?,
            partition: columns.next()?.into(),
            reason: remove_placeholder(columns.next()?).map(|reason| reason.replace(' ', "_").into()),
        })
    };
    output.lines().filter_map(parse_line)
}
