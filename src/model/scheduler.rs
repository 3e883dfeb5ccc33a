//! The scheduler's configuration and current usage, as its commands print them.

use super::{Limit, ReservationWindow, Text};
use foldhash::{HashMap, HashSet};

/// A part that was not queried, or whose query failed, is empty.
#[derive(Debug, Default)]
pub struct SchedulerState {
    pub settings: SchedulerSettings,
    pub partitions: Vec<Partition>,
    /// `None` if limits are enforced and could not be read.
    pub accounting: Option<AccountingLimits>,
    /// By partition.
    pub nodes: HashMap<Text, Vec<Node>>,
    /// By partition, the size of its largest nodes.
    pub node_limits: HashMap<Text, Vec<Limit>>,
    /// Sorted by start time.
    pub reservations: Vec<Reservation>,
    pub licenses: Vec<Limit>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SchedulerSettings {
    /// The values of `PrivateData`. `None` if they are unknown.
    pub private_data: Option<Vec<Text>>,
    pub enforces_limits: bool,
    /// `AccountingStorageEnforce=safe`: a job starts only if the rest of a budget covers it.
    pub enforces_budgets: bool,
}

impl SchedulerSettings {
    /// Whether Slurm may hide this category of `PrivateData` from ordinary users.
    pub fn is_private(&self, category: &str) -> bool {
        self.private_data.as_ref().is_none_or(|categories| categories.iter().any(|hidden| hidden == category))
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Partition {
    pub name: Text,
    pub state: Text,
    pub qos: Option<Text>,
    pub node_list: Text,
    pub is_default: bool,
    /// It is hidden, or needs a Unix group, a reservation or root.
    pub is_restricted: bool,
    /// `AllowAccounts`, `DenyAccounts`, `AllowQos` and `DenyQos`, where they restrict anything.
    pub access_lists: Vec<(Text, Text)>,
    pub limits: Vec<Limit>,
}

#[derive(Debug, Default, PartialEq)]
pub struct AccountingLimits {
    pub qos: HashMap<Text, Qos>,
    /// By account, user and partition. The last two may be empty.
    pub associations: HashMap<(Text, Text, Text), Association>,
    pub uids: HashMap<Text, u32>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Qos {
    pub limits: Vec<Limit>,
    pub account_limits: HashMap<Text, Vec<Limit>>,
    /// By uid.
    pub user_limits: HashMap<u32, Vec<Limit>>,
    pub options: QosOptions,
}

/// The settings of a QOS that change how other limits apply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QosOptions {
    pub flags: Vec<Text>,
    /// Scales a job's TRES minutes.
    pub usage_factor: Option<f64>,
    /// Scales an association's TRES limits.
    pub limit_factor: Option<f64>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Association {
    pub parent_account: Option<Text>,
    pub limits: Vec<Limit>,
}

#[derive(Debug, PartialEq)]
pub struct Node {
    pub name: Text,
    pub cpus: u64,
    /// In MiB.
    pub memory: u64,
    /// `down`, `drained` or the like, if the node accepts no job.
    pub unavailable_state: Option<Text>,
    pub reason: Option<Text>,
}

#[derive(Debug, PartialEq)]
pub struct Reservation {
    pub window: ReservationWindow,
    pub nodes: HashSet<Text>,
    pub is_maintenance: bool,
}

/// One pending job or range of array tasks, in one of its partitions.
#[derive(Debug, PartialEq)]
pub struct QueueEntry {
    pub id: u32,
    pub task_count: usize,
    pub priority: u64,
    pub partition: Text,
    pub reason: Option<Text>,
}
