//! A job's options `--mail-user` and `--mail-type`.

use super::Text;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mail {
    /// The raw value: a comma-separated list of addresses or user names.
    pub user: Option<Text>,
    pub types: MailTypes,
    /// Whether the address came from Slurm, and not from a capture, which can be forged.
    pub confirmed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MailTypes(u16);

// Serialized as the bare number, so the bit values are fixed.
bitflags::bitflags! {
    impl MailTypes: u16 {
        const BEGIN = 1;
        const END = 1 << 1;
        const FAIL = 1 << 2;
        const REQUEUE = 1 << 3;
        const INVALID_DEPEND = 1 << 4;
        const ARRAY_TASKS = 1 << 5;
        const TIME_LIMIT = 1 << 6;
        const TIME_LIMIT_90 = 1 << 7;
        const TIME_LIMIT_80 = 1 << 8;
        const TIME_LIMIT_50 = 1 << 9;
    }
}

impl MailTypes {
    /// The names in scontrol's output and in Slurm's JSON. A name precedes any name that is a prefix of it.
    const NAMES: [(&str, Self); 15] = [
        ("BEGIN", Self::BEGIN),
        ("END", Self::END),
        ("FAIL", Self::FAIL),
        ("REQUEUE", Self::REQUEUE),
        ("INVALID_DEPEND", Self::INVALID_DEPEND),
        ("ARRAY_TASKS", Self::ARRAY_TASKS),
        ("ALL", Self(Self::BEGIN.0 | Self::END.0 | Self::FAIL.0 | Self::REQUEUE.0 | Self::INVALID_DEPEND.0)),
        ("TIME_LIMIT_90", Self::TIME_LIMIT_90),
        ("TIME_LIMIT_80", Self::TIME_LIMIT_80),
        ("TIME_LIMIT_50", Self::TIME_LIMIT_50),
        ("TIME_LIMIT", Self::TIME_LIMIT),
        ("TIME=90%", Self::TIME_LIMIT_90),
        ("TIME=80%", Self::TIME_LIMIT_80),
        ("TIME=50%", Self::TIME_LIMIT_50),
        ("TIME=100%", Self::TIME_LIMIT),
    ];

    /// Matches by prefix, since the next capture's banner may follow the last word without a separator.
    pub fn parse<'a>(words: impl Iterator<Item = &'a str>) -> Self {
        words
            .filter_map(|word| Self::NAMES.iter().find(|(name, _)| word.starts_with(name)))
            .map(|&(_, types)| types)
            .collect()
    }

    pub fn has_any(self, any: Self) -> bool {
        self.intersects(any)
    }
}
