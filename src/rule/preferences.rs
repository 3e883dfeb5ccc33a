//! A user's preferences for the messages that are sent to them.

use super::patterns::Glob;
use crate::model::{InvalidSchedule, Job, QuietHours, Schedule, Timestamp};
use crate::util::values::impl_serde_from_str;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;
use std::str::FromStr;

#[derive(Clone, Copy)]
pub struct DeliveryPreferences<'a> {
    pub site_mail: OwnerMail,
    pub quiet_hours: Option<QuietHours>,
    pub zone: Option<&'a TimeZone>,
    pub mutes: &'a [Mute],
}

/// The delivery of messages that the site's rules send to a job's owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OwnerMail {
    On,
    Off,
    Digest(Schedule),
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}, or \"on\" or \"off\"")]
pub struct InvalidOwnerMail(InvalidSchedule);

impl FromStr for OwnerMail {
    type Err = InvalidOwnerMail;

    fn from_str(text: &str) -> Result<Self, InvalidOwnerMail> {
        match text.to_ascii_lowercase().as_str() {
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            schedule => schedule.parse().map(Self::Digest).map_err(InvalidOwnerMail),
        }
    }
}

impl_serde_from_str!(OwnerMail, [], { "type": "string", "examples": ["on", "off", "daily 08:00"] });

/// Suppresses messages about matching jobs. Without `job` and `job_name`, it matches all jobs.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mute {
    pub job: Option<Glob>,
    pub job_name: Option<Glob>,
    /// The expiry time, in quotes, such as "2027-01-05T08:00:00Z". Default: never.
    #[schemars(with = "Option<String>")]
    pub until: Option<jiff::Timestamp>,
}

impl Mute {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.until.is_some_and(|until| Timestamp::from(until) <= now)
    }

    pub fn matches_job(&self, job: &Job, now: Timestamp) -> bool {
        !self.has_expired(now)
            && self.job.as_ref().is_none_or(|glob| job.has_matching_id(|id| glob.matches(id)))
            && self.job_name.as_ref().is_none_or(|glob| job.has_matching_name(|name| glob.matches(name)))
    }
}
