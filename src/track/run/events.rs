//! Builds a run's events and their ids.

use super::Run;
use crate::model::{Cause, Event, EventKind, Job, State, Text, format_text};
use crate::track::Transition;
use crate::util::text;

impl Run {
    pub(super) fn repeat_last_transition(&self, key: &str) -> Option<Transition> {
        let (kind, previous) = self.last_transition.clone()?;
        Some(Transition { is_repeat: true, ..self.create_transition(key, kind, previous) })
    }

    pub(super) fn create_transition(&self, key: &str, kind: EventKind, previous_state: Option<State>) -> Transition {
        self.build_transition(key, kind, previous_state, self.job.clone(), &self.format_discriminator(kind))
    }

    /// What distinguishes an event from others of its kind in one run. It is hashed into event ids, so its bytes are fixed.
    fn format_discriminator(&self, kind: EventKind) -> Text {
        let discriminator = match kind {
            EventKind::Suspended | EventKind::Resumed => format_text!("{}", self.suspension_count),
            EventKind::Pending | EventKind::Running => {
                match self.fired_rules.last().and_then(|fired| fired.cause).map(Cause::as_str) {
                    Some(cause) => format_text!("{} Some(\"{cause}\")", self.fired_rules.len()),
                    None => format_text!("{} None", self.fired_rules.len()),
                }
            }
            EventKind::Failed => self.job.state.as_str().into(),
            _ => Text::default(),
        };
        // With the id of a retracted ending, the real one would be dropped as a duplicate.
        match self.retracted_endings.iter().filter(|ending| ending.state == self.job.state).count() {
            0 => discriminator,
            count => format_text!("{discriminator} correction {count}"),
        }
    }

    pub(super) fn build_transition(
        &self,
        key: &str,
        kind: EventKind,
        previous_state: Option<State>,
        job: Job,
        discriminator: &str,
    ) -> Transition {
        let thread = format_text!("{key}@{}", self.first_submit_time);
        let restarts = job.restarts.unwrap_or(0).to_le_bytes();
        let id = text::compute_fingerprint(&[
            thread.as_bytes(),
            &restarts,
            kind.as_str().as_bytes(),
            discriminator.as_bytes(),
        ]);
        let event = Event { id, previous_state, ..Event::new(kind, self.last_snapshot_at, job) };
        Transition { event, thread, is_repeat: false, is_later_task: false }
    }
}
