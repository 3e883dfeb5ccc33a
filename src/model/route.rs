//! Where an event is sent, and how.

use super::{Schedule, Text, Timestamp, Visibility};
use serde::{Deserialize, Serialize};

/// The grouping policy of a route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupingPolicy {
    /// The destination is machine-readable.
    Never,
    /// Grouped in bursts, arrays and repeated failures.
    AsNeeded,
    /// As `AsNeeded`, but a task counts as a separate job: it requested `ARRAY_TASKS`.
    EachTask,
    /// Only in its array's final summary, as with Slurm's own mail.
    ArrayEnd,
    /// Delayed until this time, the end of the quiet hours.
    Quiet(Timestamp),
    Digest(Schedule, Timestamp),
}

#[derive(Clone, Debug)]
pub struct Route {
    pub notifier: Text,
    /// The user whose file defines the notifier. `None` for the site's.
    pub defined_by: Option<Text>,
    pub recipient: Recipient,
    /// See `config::get_queue_scope`.
    pub queue_scope: String,
    /// It goes to the job's owner or to a destination that they chose, so their `history` shows it.
    pub is_visible_to_owner: bool,
    pub visibility: Visibility,
    pub is_machine_readable: bool,
    pub grouping: GroupingPolicy,
}

/// The evaluation of one rule for one event, for `history`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleEvaluation {
    pub rule: Text,
    /// The rule is the owner's, or sends to them.
    pub is_visible_to_owner: bool,
    /// `None` if the rule matched and produced a route.
    pub mismatch: Option<Mismatch>,
}

/// The reason that a rule produced no route. It is serialized as one string.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mismatch {
    /// The rule does not apply to this kind of event.
    On,
    /// One of its `unless` tables matched.
    Unless,
    AlreadyFired,
    NotifierRemoved,
    NoRecipient,
    AddressNotAllowed,
    Muted,
    OptedOut,
    /// The owner's subscription file could not be read, so its rules have not been evaluated.
    SubscriptionUnavailable,
    /// The first key that did not match.
    #[serde(untagged)]
    Condition(Text),
}

/// One destination of a notifier.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipient {
    /// Equal for notifiers with the same destination. It is stored, so URLs and tokens appear only as a fingerprint.
    pub address: String,
    /// The mail address or user name that `send` needs, or an empty string. Shown in `status`.
    pub target: String,
    pub audience: Audience,
}

/// The readers of a destination. Determines whether a message may quote the job's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// The job's owner: their own address, or a direct message.
    Owner,
    /// Another address in the job's `--mail-user`.
    MailUser,
    /// A destination in the notifier's settings.
    Others,
}
