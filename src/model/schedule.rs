//! Digest schedules and quiet hours.

use crate::util::time::{DAY, HOUR, Seconds, Timestamp};
use crate::util::values::{impl_serde_from_str, parse_duration};
use jiff::civil::{self, Weekday};
use jiff::tz::TimeZone;
use std::fmt;
use std::str::FromStr;

const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Schedule {
    Daily(civil::Time),
    Weekly(Weekday, civil::Time),
    Every(Seconds),
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("expected a schedule such as \"daily 08:00\", \"weekly mon 08:00\" or \"every 6h\"")]
pub struct InvalidSchedule;

fn parse_time(text: &str) -> Option<civil::Time> {
    let (hour, minute) = text.trim().split_once(':')?;
    civil::Time::new(hour.parse().ok()?, minute.parse().ok().filter(|_| minute.len() == 2)?, 0, 0).ok()
}

/// Returns the first time after `now` at which the local time in `zone` is `time` and `includes_day` accepts the day.
/// A time in a DST gap is shifted by the gap; an ambiguous time occurs once.
fn find_next_local_time(
    now: Timestamp,
    zone: &TimeZone,
    time: civil::Time,
    includes_day: impl Fn(Weekday) -> bool,
) -> Timestamp {
    let today = zone.to_datetime(now.to_jiff()).date();
    let days =
        std::iter::successors(Some(today), |day| day.tomorrow().ok()).take(9).filter(|day| includes_day(day.weekday()));
    days.filter_map(|day| zone.to_timestamp(day.to_datetime(time)).ok())
        .map(Timestamp::from)
        .find(|&due| due > now)
        .unwrap_or(now + DAY)
}

impl Schedule {
    /// Returns the first due time after `now`.
    pub fn get_next_due(self, now: Timestamp, zone: &TimeZone) -> Timestamp {
        match self {
            Self::Daily(time) => find_next_local_time(now, zone, time, |_| true),
            Self::Weekly(weekday, time) => find_next_local_time(now, zone, time, |day| day == weekday),
            // Counted from local midnight, so that "every 6h" is 00:00, 06:00 and so on.
            Self::Every(period) => {
                let offset = Seconds(zone.to_offset(now.to_jiff()).seconds().into());
                now + period - (now + offset - Timestamp::EPOCH) % period
            }
        }
    }
}

impl FromStr for Schedule {
    type Err = InvalidSchedule;

    fn from_str(text: &str) -> Result<Self, InvalidSchedule> {
        let text = text.to_ascii_lowercase();
        let parse_weekday = |word: &str| {
            let index = WEEKDAYS.iter().position(|day| word.len() >= 3 && day.starts_with(word))?;
            Weekday::from_monday_zero_offset(index as i8).ok()
        };
        let morning = civil::time(8, 0, 0, 0);
        let schedule = match text.split_whitespace().collect::<Vec<_>>()[..] {
            ["daily"] => Some(Self::Daily(morning)),
            ["daily", time] => parse_time(time).map(Self::Daily),
            ["weekly"] => Some(Self::Weekly(Weekday::Monday, morning)),
            ["weekly", day] => parse_weekday(day).map(|day| Self::Weekly(day, morning)),
            ["weekly", day, time] => {
                parse_weekday(day).zip(parse_time(time)).map(|(day, time)| Self::Weekly(day, time))
            }
            ["every", ref period @ ..] => {
                parse_duration(&period.concat()).filter(|&period| period > Seconds::ZERO).map(Self::Every)
            }
            _ => None,
        };
        schedule.ok_or(InvalidSchedule)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Daily(time) => write!(out, "daily {}", time.strftime("%H:%M")),
            Self::Weekly(day, time) => write!(
                out,
                "weekly {} {}",
                &WEEKDAYS[day.to_monday_zero_offset() as usize][..3],
                time.strftime("%H:%M")
            ),
            Self::Every(period) if *period % HOUR == Seconds::ZERO => write!(out, "every {}h", *period / HOUR),
            Self::Every(period) => write!(out, "every {}s", period.0),
        }
    }
}

impl_serde_from_str!(Schedule, [], { "type": "string", "examples": ["daily 08:00", "weekly mon 08:00", "every 6h"] });

/// `22:00-07:00`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuietHours {
    start: civil::Time,
    end: civil::Time,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("expected two different times, such as \"22:00-07:00\"")]
pub struct InvalidQuietHours;

impl QuietHours {
    /// Returns the end of the quiet hours if `now` is within them.
    pub fn get_end_time(self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let [start, end] = [self.start, self.end].map(|time| find_next_local_time(now, zone, time, |_| true));
        (end < start).then_some(end)
    }
}

impl FromStr for QuietHours {
    type Err = InvalidQuietHours;

    fn from_str(text: &str) -> Result<Self, InvalidQuietHours> {
        let (start, end) = text.split_once(['-', '–']).ok_or(InvalidQuietHours)?;
        match (parse_time(start), parse_time(end)) {
            (Some(start), Some(end)) if start != end => Ok(Self { start, end }),
            _ => Err(InvalidQuietHours),
        }
    }
}

impl_serde_from_str!(QuietHours, [], { "type": "string", "examples": ["22:00-07:00"] });

#[cfg(test)]
mod tests {
    use super::*;

    fn get_berlin_zone() -> TimeZone {
        TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
    }

    fn parse_timestamp(time: &str) -> Timestamp {
        time.parse::<jiff::Timestamp>().unwrap().into()
    }

    #[test]
    fn daily_digest_is_due_once_on_dst_transition_days() {
        let get_next =
            |after| "daily 02:30".parse::<Schedule>().unwrap().get_next_due(parse_timestamp(after), &get_berlin_zone());
        assert_eq!(get_next("2027-03-27T02:30+01"), parse_timestamp("2027-03-28T03:30+02"));
        assert_eq!(get_next("2027-10-30T02:30+02"), parse_timestamp("2027-10-31T02:30+02"));
        assert_eq!(get_next("2027-10-31T02:30+02"), parse_timestamp("2027-11-01T02:30+01"));
    }

    #[test]
    fn weekly_and_periodic_digests_use_local_time() {
        let get_next = |schedule: &str| {
            schedule
                .parse::<Schedule>()
                .unwrap()
                .get_next_due(parse_timestamp("2027-01-04T08:00+01"), &get_berlin_zone())
        };
        assert_eq!(get_next("Weekly Mon 08:00"), parse_timestamp("2027-01-11T08:00+01"));
        assert_eq!(get_next("every 6h"), parse_timestamp("2027-01-04T12:00+01"));
    }

    #[test]
    fn quiet_hours_span_midnight() {
        let get_end =
            |now| "22:00-07:00".parse::<QuietHours>().unwrap().get_end_time(parse_timestamp(now), &get_berlin_zone());
        assert_eq!(get_end("2027-01-04T22:00+01"), Some(parse_timestamp("2027-01-05T07:00+01")));
        assert_eq!(get_end("2027-01-05T07:00+01"), None);
    }
}
