//! A job's state and exit status.

use super::Text;
use serde::{Deserialize, Serialize};
use std::fmt;
use strum::{AsRefStr, EnumString, VariantNames};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, AsRefStr, EnumString, VariantNames, Serialize, Deserialize)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", ascii_case_insensitive)]
#[serde(from = "Text", into = "Text")]
pub enum State {
    #[default]
    Pending,
    Running,
    Suspended,
    Completed,
    Cancelled,
    Failed,
    Timeout,
    NodeFail,
    Preempted,
    BootFail,
    Deadline,
    OutOfMemory,
    // Flags, which hide the base state when Slurm prints them.
    Completing,
    StageOut,
    Configuring,
    Expediting,
    Resizing,
    Requeued,
    RequeueFed,
    RequeueHold,
    SpecialExit,
    Stopped,
    Revoked,
    ResvDelHold,
    Signaling,
    #[strum(default)]
    Other(Text),
}

/// The lifecycle phase that a state implies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Pending,
    Running,
    Suspended,
    Ended,
    /// The state implies no phase: COMPLETING, for example, precedes both a terminal state and a requeue.
    Indeterminate,
}

impl State {
    /// For a saved table without a state column.
    pub const UNKNOWN: Self = Self::Other(Text::from_static_str(""));

    pub fn parse(word: &str) -> Self {
        word.parse().unwrap_or_else(|_| Self::Other(word.into()))
    }

    pub fn as_str(&self) -> &str {
        match self {
            Self::Other(word) => word,
            known => known.as_ref(),
        }
    }

    pub fn get_phase(&self) -> Phase {
        use State::*;
        match self {
            Pending | Expediting | Requeued | RequeueFed | RequeueHold | SpecialExit | ResvDelHold => Phase::Pending,
            Running | Resizing | Signaling => Phase::Running,
            Suspended | Stopped => Phase::Suspended,
            Completed | Cancelled | Failed | Timeout | NodeFail | Preempted | BootFail | Deadline | OutOfMemory => {
                Phase::Ended
            }
            Completing | StageOut | Configuring | Revoked | Other(_) => Phase::Indeterminate,
        }
    }
}

impl From<Text> for State {
    fn from(word: Text) -> Self {
        Self::parse(&word)
    }
}

impl From<State> for Text {
    fn from(state: State) -> Self {
        state.as_str().into()
    }
}

/// The batch script's exit code, or the signal that killed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub code: u8,
    pub signal: u8,
}

impl Exit {
    /// Slurm's out-of-memory marker, which is not a signal.
    pub const OUT_OF_MEMORY: Self = Self { code: 0, signal: 125 };
    /// Slurm could not open the output file, which is not a signal either.
    pub const NO_OUTPUT_FILE: Self = Self { code: 0, signal: 53 };

    pub fn from_wait_status(status: u32) -> Self {
        match (status & 0x7f) as u8 {
            0 => Self { code: (status >> 8) as u8, signal: 0 },
            signal => Self { code: 0, signal },
        }
    }

    pub fn is_success(self) -> bool {
        self == Self::default()
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.code, self.signal)
    }
}
