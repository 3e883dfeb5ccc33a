//! `why --record`: reads saved Slurm output.

use crate::cli::input;
use crate::config::Config;
use crate::model::{Phase, Snapshot, Text};
use crate::parse::Item;
use crate::track;
use anyhow::bail;
use std::path::Path;

/// Returns each job's latest snapshot, with missing fields filled from earlier snapshots of the same run.
pub fn read_latest_snapshots(
    path: &Path,
    lists_components: bool,
    config: &Config,
) -> anyhow::Result<impl ExactSizeIterator<Item = Snapshot> + use<>> {
    let mut latest = Vec::<Box<Snapshot>>::new();
    let mut indices = foldhash::HashMap::<Text, usize>::default();
    let mut purged_at = foldhash::HashMap::default();
    input::read_records(path, &config.zone, |mut items, _| {
        track::join_components(&mut items);
        for item in items {
            let mut snapshot = match item {
                Item::Snapshot(snapshot) => snapshot,
                Item::UnknownJob { id, at } => {
                    purged_at.insert(id, at);
                    continue;
                }
                Item::Damaged { .. } => continue,
            };
            let index = *indices.entry(track::get_run_key(&snapshot.job)).or_insert(latest.len());
            let Some(earlier) = latest.get_mut(index) else {
                latest.push(snapshot);
                continue;
            };
            if earlier.is_dated
                && snapshot.is_dated
                && snapshot.at < earlier.at
                && earlier.job.state.get_phase() == Phase::Ended
            {
                continue;
            }
            if (earlier.job.times.submit, earlier.job.restarts, earlier.job.outcome.superseded)
                == (snapshot.job.times.submit, snapshot.job.restarts, snapshot.job.outcome.superseded)
            {
                track::fill_missing_fields(&mut snapshot.job, &earlier.job);
            }
            *earlier = snapshot;
        }
        Ok(())
    })?;
    // Drop a pending task range once its last task has taken its id, and components that their leader's message covers.
    let parent_ids: foldhash::HashSet<_> = latest
        .iter()
        .map(|snapshot| &snapshot.job)
        .filter(|job| !job.is_task_range() && !job.is_component())
        .map(|job| Text::from(job.id.trim_end_matches("+0")))
        .collect();
    latest.retain(|snapshot| {
        let job = &snapshot.job;
        !((job.is_task_range() && job.state.get_phase() == Phase::Pending || job.is_component() && !lists_components)
            && parent_ids.contains(job.get_parent_id()))
    });
    if latest.is_empty() {
        bail!("{} holds no record, only headers: Slurm no longer knew the job", path.display());
    }
    for Snapshot { job, at, .. } in
        latest.iter().map(Box::as_ref).filter(|snapshot| snapshot.job.state.get_phase() != Phase::Ended)
    {
        if job.has_matching_id(|id| purged_at.get(id) > Some(at)) {
            tracing::warn!(
                "job {} has left Slurm since its last record, which is all that this shows",
                job.get_label()
            );
        }
    }
    Ok(latest.into_iter().map(|snapshot| *snapshot))
}
