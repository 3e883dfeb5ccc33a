//! Converts job snapshots to diagnosed events.

use crate::context::AppContext;
use crate::inspect::ScriptAccess;
use crate::model::{Event, EventKind, Job, Phase, Snapshot, State, WarningKind};
use crate::pipeline;

/// Returns the event that describes the job's current state.
pub fn build_current_event(Snapshot { at, mut job, .. }: Snapshot) -> Event {
    let kind = match job.state.get_phase() {
        _ if job.outcome.superseded.is_some() => {
            job.outcome.requeued_as = Some(job.state.clone());
            EventKind::Requeued
        }
        _ if job.state == State::Configuring => EventKind::Pending,
        Phase::Pending => EventKind::Pending,
        Phase::Running | Phase::Indeterminate => EventKind::Running,
        Phase::Suspended => EventKind::Suspended,
        Phase::Ended => EventKind::from_terminal_state(&job.state),
    };
    Event::new(kind, at, job)
}

pub async fn explain_snapshots(snapshots: Vec<Snapshot>, context: &AppContext) -> Vec<Event> {
    explain_with_scripts(snapshots, ScriptAccess::default(), context).await
}

pub async fn explain_with_scripts(snapshots: Vec<Snapshot>, scripts: ScriptAccess, context: &AppContext) -> Vec<Event> {
    let mut events: Vec<_> = snapshots.into_iter().map(build_current_event).collect();
    let mut requests = Vec::new();
    for event in &mut events {
        let warning = find_limit_warning(&event.job);
        requests.push((event, warning));
    }
    pipeline::diagnose_with_scripts(&mut requests, scripts, context).await;
    events
}

/// Returns the limit of which a running job has used at least 90%.
fn find_limit_warning(job: &Job) -> Option<WarningKind> {
    let fractions = [(job.get_memory_fraction(), WarningKind::Memory), (job.get_time_fraction(), WarningKind::Time)];
    fractions
        .into_iter()
        .find(|&(used, _)| used >= Some(0.9) && job.state.get_phase() == Phase::Running)
        .map(|(_, warning)| warning)
}
