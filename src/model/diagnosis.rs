//! The cause of an event, its evidence and the suggested fix.
//!
//! Every sentence here follows the backtick convention of [`crate::util::text`].

use super::{Seconds, Summary};
use crate::util::text::get_file_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumIter, EnumString, IntoStaticStr, VariantNames};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    EnumIter,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Cause {
    CommandNotFound,
    PermissionDenied,
    BadInterpreter,
    MissingLibrary,
    MissingPackage,
    EnvironmentSetup,
    FileNotFound,
    DiskFull,
    OutOfMemory,
    GpuOutOfMemory,
    GpuUnavailable,
    GpuError,
    CommunicationError,
    NetworkError,
    Authentication,
    BadArguments,
    SyntaxError,
    BadData,
    NumericalError,
    Crash,
    ProgramError,
    ContainerError,
    LaunchError,
    StorageError,
    TimeLimit,
    Cancelled,
    Preempted,
    NodeFailure,
    Unknown,
    // Causes of a pending job.
    QueueWait,
    QueueLimit,
    Dependency,
    Held,
    NodesUnavailable,
    NeverStarts,
}

impl Cause {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub cause: Cause,
    /// What happened.
    pub summary: Summary,
    /// What to do.
    pub hint: String,
    /// A documentation URL from the catalog.
    pub link: Option<String>,
    pub evidence: Option<Evidence>,
    /// The deepest frame of the error that is in the user's own code.
    pub location: Option<Location>,
    /// Facts from the user's files that support the diagnosis.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    /// Shell commands that help to fix the error, with their arguments quoted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<String>,
    /// For a timeout: the time limit that the progress in the log suggests.
    pub estimated_time_limit: Option<Seconds>,
    /// For a failed allocation: the bytes per node that its size in the log suggests.
    pub estimated_memory: Option<u64>,
    /// Replaces `summary` and `hint` under `Visibility::Public`. Required if they may contain text from the log.
    pub public: Option<DiagnosisText>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiagnosisText {
    pub summary: String,
    pub hint: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub file: String,
    pub line: u32,
}

impl Location {
    /// Returns `model.py:6`, without the directory.
    pub fn format_short(&self) -> String {
        format!("{}:{}", get_file_name(&self.file), self.line)
    }

    /// Whether `file` is Slurm's temporary copy of the batch script.
    pub fn is_batch_script_copy(&self) -> bool {
        self.file.ends_with("/slurm_script")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FindingKind {
    /// The complete error message that the headline truncates.
    Message,
    /// The source code at `Diagnosis::location`.
    Source,
    /// An earlier error that may have contributed.
    EarlierError,
    /// The progress of a job at its time limit.
    Progress,
    /// What a probe saw in the user's files.
    Inspection,
}

/// The line of a log that shows the cause, with its context lines. All are sanitized, masked and truncated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    pub path: String,
    pub text: String,
    pub before: Vec<String>,
    pub after: Vec<String>,
}

impl Diagnosis {
    /// Returns a diagnosis without log text, whose `summary` and `hint` are public.
    pub fn new(cause: Cause, summary: impl Into<Summary>, hint: impl Into<String>) -> Self {
        Self {
            cause,
            summary: summary.into(),
            hint: hint.into(),
            link: None,
            evidence: None,
            location: None,
            findings: Vec::new(),
            commands: Vec::new(),
            estimated_time_limit: None,
            estimated_memory: None,
            public: None,
        }
    }
}

/// A recommendation that accompanies the diagnosis. It is public, so it never contains text from the log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub kind: AdviceKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AdviceKind {
    Memory,
    Time,
    Cpu,
    Gpu,
    Path,
    History,
    Node,
    Log,
    /// What a rule's action did.
    Rerun,
    /// Why it did nothing.
    NoRerun,
}
