//! A heterogeneous job is one job to its user, so its leader's record contains its components.

use crate::model::{Job, Phase, Text};
use crate::parse::{Item, iter_snapshots};
use foldhash::HashMap;
use std::collections::BTreeMap;

/// Attaches to each leader its components in `items`, in any order.
pub fn join_components(items: &mut [Item]) {
    // A stream repeats each component. The latest record in the leader's phase is used.
    let get_group_key = |job: &Job| (job.get_parent_id().clone(), job.state.get_phase());
    let mut components: HashMap<(Text, Phase), BTreeMap<Text, Job>> = HashMap::default();
    for job in iter_jobs(items).filter(|job| job.is_component()) {
        components.entry(get_group_key(job)).or_default().insert(job.id.clone(), job.clone());
    }
    for leader in iter_jobs(items).filter(|job| job.het_job_id.is_some() && !job.is_component()) {
        leader.components = components.get(&get_group_key(leader)).map(|by_id| by_id.values().cloned().collect());
    }
}

fn iter_jobs(items: &mut [Item]) -> impl Iterator<Item = &mut Job> {
    iter_snapshots(items).map(|snapshot| &mut snapshot.job)
}
