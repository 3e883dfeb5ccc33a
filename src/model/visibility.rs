//! Restricts an event to what one recipient may see.

use super::{Cause, Diagnosis, Event, Seconds, Summary};
use std::ops::Deref;

/// Whether a recipient may be shown text from the job's logs, script and directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Visibility {
    Public,
    Private,
}

/// A read-only event that is filtered for its recipient. Renderers accept no other event type,
/// and [`Event::with_visibility`] is the only constructor.
#[derive(Clone, Debug)]
pub struct VisibleEvent(Event);

impl Deref for VisibleEvent {
    type Target = Event;

    fn deref(&self) -> &Event {
        &self.0
    }
}

impl Event {
    pub fn with_visibility(self, visibility: Visibility) -> VisibleEvent {
        VisibleEvent(match visibility {
            Visibility::Private => self,
            // No `..self`: a new field of `Event` must be classified here before the crate compiles.
            Visibility::Public => Self {
                id: self.id,
                kind: self.kind,
                at: self.at,
                previous_state: self.previous_state,
                job: self.job,
                diagnosis: self.diagnosis.map(PublicDiagnosis::from).map(Diagnosis::from),
                advice: self.advice,
                log_error: None,
                last_output: None,
                notify: self.notify,
            },
        })
    }
}

/// The fields of a diagnosis that anyone may read. A field that is not listed here is private.
struct PublicDiagnosis {
    cause: Cause,
    summary: Summary,
    hint: String,
    link: Option<String>,
    estimated_time_limit: Option<Seconds>,
    estimated_memory: Option<u64>,
}

impl From<Diagnosis> for PublicDiagnosis {
    fn from(diagnosis: Diagnosis) -> Self {
        let (summary, hint) = match diagnosis.public {
            Some(text) => (text.summary.into(), text.hint),
            None => (diagnosis.summary, diagnosis.hint),
        };
        Self {
            cause: diagnosis.cause,
            summary,
            hint,
            link: diagnosis.link,
            estimated_time_limit: diagnosis.estimated_time_limit,
            estimated_memory: diagnosis.estimated_memory,
        }
    }
}

impl From<PublicDiagnosis> for Diagnosis {
    fn from(public: PublicDiagnosis) -> Self {
        let PublicDiagnosis { cause, summary, hint, link, estimated_time_limit, estimated_memory } = public;
        Self { link, estimated_time_limit, estimated_memory, ..Self::new(cause, summary, hint) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{DiagnosisText, EventKind, Evidence, Finding, FindingKind, Job, Location, Timestamp};

    #[test]
    fn public_event_contains_no_private_text() {
        let secret = || String::from("SECRET");
        let evidence = Evidence { path: secret(), text: secret(), before: vec![secret()], after: vec![secret()] };
        let diagnosis = Diagnosis {
            evidence: Some(evidence.clone()),
            location: Some(Location { file: secret(), line: 1 }),
            findings: vec![Finding { kind: FindingKind::Source, text: secret() }],
            commands: vec![secret()],
            public: Some(DiagnosisText { summary: "A file is missing. Its name is private.".into(), hint: "".into() }),
            ..Diagnosis::new(Cause::FileNotFound, secret(), secret())
        };
        let event = Event {
            diagnosis: Some(diagnosis),
            log_error: Some(evidence.clone()),
            last_output: Some(evidence),
            ..Event::new(EventKind::Failed, Timestamp::EPOCH, Job::default())
        };
        assert_eq!(*event.clone().with_visibility(Visibility::Private), event);
        let public = event.with_visibility(Visibility::Public);
        assert!(!serde_json::to_string(&*public).unwrap().contains("SECRET"));
        assert_eq!(public.diagnosis.as_ref().unwrap().summary.headline(), "A file is missing");
    }
}
