//! The tracker's runs. In a large queue they are packed between their snapshots.

use super::packed::Pack;
use super::{Run, RunKey};
use crate::model::{Text, Timestamp};
use foldhash::{HashMap, HashSet};
use std::borrow::Cow;
use std::sync::Arc;

/// Up to this many runs, packing would cost time and save little memory.
const MAX_UNPACKED_RUNS: usize = 4000;
/// A larger remainder takes long to encode, and the snapshot of each of its tasks would unpack it.
const MAX_PACKED_TASKS: usize = 1000;

/// The fields that a scan of all runs reads.
#[derive(Clone)]
pub(super) struct RunSummary {
    pub last_snapshot_at: Timestamp,
    pub updated_at: Timestamp,
    pub listing_source: Option<Text>,
    pub is_active: bool,
    pub is_live: bool,
}

impl RunSummary {
    fn from_run(run: &Run) -> Self {
        Self {
            last_snapshot_at: run.last_snapshot_at,
            updated_at: run.updated_at,
            listing_source: run.listing_source.clone(),
            is_active: run.is_active(),
            is_live: run.is_live(),
        }
    }
}

/// The encoding of a similar run. `Vec` keeps the pointer thin.
type Dictionary = Arc<Vec<u8>>;

struct PackedRun {
    summary: RunSummary,
    compressed: Box<[u8]>,
    dictionary: Dictionary,
}

impl PackedRun {
    /// Replaces `dictionary` by `run`'s own encoding if it saves less than half.
    fn new(run: &Run, dictionary: &mut Dictionary) -> Self {
        let mut encoded = Vec::with_capacity(1000);
        run.write_fields(&mut encoded);
        let mut compressed = lz4_flex::block::compress_prepend_size_with_dict(&encoded, dictionary);
        if compressed.len() > encoded.len() / 2 {
            *dictionary = Arc::new(encoded.clone());
            compressed = lz4_flex::block::compress_prepend_size_with_dict(&encoded, dictionary);
        }
        // The copy is exact; the original was shrunk in place, which would fragment the heap.
        let compressed = compressed.as_slice().into();
        Self { summary: RunSummary::from_run(run), compressed, dictionary: dictionary.clone() }
    }

    fn unpack_run(&self) -> Run {
        let encoded = lz4_flex::block::decompress_size_prepended_with_dict(&self.compressed, &self.dictionary);
        Run::read_fields(&mut encoded.expect("`new` wrote the input").as_slice())
    }
}

enum Slot {
    Unpacked(Box<Run>),
    Packed(Box<PackedRun>),
}

impl Slot {
    fn get_run(&self) -> Cow<'_, Run> {
        match self {
            Self::Unpacked(run) => Cow::Borrowed(run),
            Self::Packed(packed) => Cow::Owned(packed.unpack_run()),
        }
    }

    fn get_summary(&self) -> Cow<'_, RunSummary> {
        match self {
            Self::Unpacked(run) => Cow::Owned(RunSummary::from_run(run)),
            Self::Packed(packed) => Cow::Borrowed(&packed.summary),
        }
    }
}

#[derive(Default)]
pub(super) struct RunTable {
    slots: HashMap<RunKey, Slot>,
    unpacked_keys: HashSet<RunKey>,
    /// By user: one user's jobs have most of their paths and requests in common.
    dictionaries: HashMap<Option<Text>, Dictionary>,
}

impl RunTable {
    pub fn contains_key(&self, key: &str) -> bool {
        self.slots.contains_key(key)
    }

    pub fn get(&self, key: &str) -> Option<Cow<'_, Run>> {
        self.slots.get(key).map(Slot::get_run)
    }

    /// The run stays unpacked until the next [`Self::pack_runs`].
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Run> {
        let slot = self.slots.get_mut(key)?;
        if let Slot::Packed(packed) = slot {
            *slot = Slot::Unpacked(Box::new(packed.unpack_run()));
            self.unpacked_keys.insert(key.into());
        }
        match slot {
            Slot::Unpacked(run) => Some(run),
            Slot::Packed(_) => None,
        }
    }

    pub fn get_summary(&self, key: &str) -> Option<Cow<'_, RunSummary>> {
        self.slots.get(key).map(Slot::get_summary)
    }

    pub fn insert(&mut self, key: RunKey, run: Run) {
        self.unpacked_keys.insert(key.clone());
        self.slots.insert(key, Slot::Unpacked(Box::new(run)));
    }

    pub fn remove(&mut self, key: &str) {
        self.unpacked_keys.remove(key);
        self.slots.remove(key);
    }

    pub fn iter_runs(&self) -> impl Iterator<Item = Cow<'_, Run>> {
        self.slots.values().map(Slot::get_run)
    }

    /// The keys of the runs that `predicate` accepts.
    pub fn find_keys(&self, predicate: impl Fn(&RunSummary) -> bool) -> Vec<RunKey> {
        self.slots.iter().filter(|(_, slot)| predicate(&slot.get_summary())).map(|(key, _)| key.clone()).collect()
    }

    pub fn is_large(&self) -> bool {
        self.slots.len() > MAX_UNPACKED_RUNS
    }

    pub fn pack_runs(&mut self) {
        for key in std::mem::take(&mut self.unpacked_keys) {
            if let Some(slot) = self.slots.get_mut(&key)
                && let Slot::Unpacked(run) = slot
                && run.job.count_tasks() <= MAX_PACKED_TASKS
            {
                let dictionary = self.dictionaries.entry(run.job.user.clone()).or_default();
                *slot = Slot::Packed(Box::new(PackedRun::new(run, dictionary)));
            }
        }
    }

    pub fn prune_dictionaries(&mut self) {
        self.dictionaries.retain(|_, dictionary| Arc::strong_count(dictionary) > 1);
    }
}
