//! The time of a capture, as `date` prints it: `Thu Jul 9 21:55:01 SAST 2026`.

use crate::model::Timestamp;
use jiff::civil::{self, DateTime};
use jiff::tz::{Disambiguation, Offset, TimeZone};

const MONTHS: [&str; 12] = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// Returns the capture time, and the cluster's offset from UTC if that is not `zone`'s.
pub fn parse_capture_time(text: &str, zone: &TimeZone) -> Option<(Timestamp, Option<i32>)> {
    let (local, abbreviation) = parse_local_time(text)?;
    // In the repeated hour at the end of DST, the abbreviation selects one of the two instants.
    let candidates = [Disambiguation::Earlier, Disambiguation::Later]
        .into_iter()
        .filter_map(|which| zone.to_ambiguous_timestamp(local).disambiguate(which).ok());
    if let Some(time) = candidates.clone().find(|&time| zone.to_offset_info(time).abbreviation() == abbreviation) {
        return Some((time.into(), None));
    }
    match parse_utc_offset(abbreviation) {
        Some(offset) => Some((Offset::from_seconds(offset).ok()?.to_timestamp(local).ok()?.into(), Some(offset))),
        // The record's times are read in the same zone, so they agree with this one and are shown as printed.
        None => Some((candidates.min()?.into(), None)),
    }
}

/// Locales differ in the order of the words, so each is recognised by its format.
fn parse_local_time(text: &str) -> Option<(DateTime, &str)> {
    let (mut year, mut month, mut day) = (None, None, None);
    let mut clock = None;
    let mut half_day = None;
    let mut abbreviation = "";
    for word in text.split_ascii_whitespace().map(|word| word.trim_end_matches([',', '.'])) {
        match word.as_bytes() {
            [_, _, _, _, b'-', _, _, b'-', ..] => {
                let iso: DateTime = word.trim_end_matches('Z').parse().ok()?;
                (year, month, day) = (Some(iso.year()), Some(iso.month()), Some(iso.day()));
                clock = Some(iso.time());
                abbreviation = word.get(19..).unwrap_or("");
            }
            [b'0'..=b'9', _, b':', ..] => clock = word.parse::<civil::Time>().ok(),
            [b'0'..=b'9', _, _, _] => year = word.parse().ok(),
            [b'0'..=b'9', ..] => day = word.parse().ok(),
            b"AM" | b"am" => half_day = Some(0),
            b"PM" | b"pm" => half_day = Some(12),
            _ => match MONTHS.iter().position(|name| name.eq_ignore_ascii_case(word)) {
                Some(index) => month = Some(index as i8 + 1),
                None if clock.is_some() => abbreviation = word,
                None => {}
            },
        }
    }
    let clock = clock?;
    let hour = half_day.map_or(clock.hour(), |start| clock.hour() % 12 + start);
    Some((DateTime::new(year?, month?, day?, hour, clock.minute(), clock.second(), 0).ok()?, abbreviation))
}

/// Only abbreviations with one meaning: `CST`, `CDT`, `IST` and `PST` each have several.
fn parse_utc_offset(abbreviation: &str) -> Option<i32> {
    let minutes = match abbreviation {
        "UTC" | "GMT" | "Z" | "WET" => 0,
        "BST" | "CET" | "WAT" | "WEST" => 60,
        "CEST" | "EET" | "SAST" | "CAT" => 120,
        "EEST" | "EAT" | "MSK" | "IDT" => 180,
        "PKT" => 300,
        "WIB" => 420,
        "AWST" | "HKT" => 480,
        "JST" | "KST" => 540,
        "ACST" => 570,
        "AEST" => 600,
        "ACDT" => 630,
        "AEDT" => 660,
        "NZST" => 720,
        "NZDT" => 780,
        "ADT" => -180,
        "AST" | "EDT" => -240,
        "EST" => -300,
        "MDT" => -360,
        "MST" | "PDT" => -420,
        "AKDT" => -480,
        "AKST" => -540,
        "HST" => -600,
        _ => {
            let (sign, digits) = abbreviation
                .strip_prefix('+')
                .map(|digits| (1, digits))
                .or(abbreviation.strip_prefix('-').map(|digits| (-1, digits)))?;
            let (hours, minutes) = digits.split_at_checked(2)?;
            sign * (i32::from(hours.parse::<u8>().ok()?) * 60
                + i32::from(minutes.trim_start_matches(':').parse::<u8>().unwrap_or(0)))
        }
    };
    Some(minutes * 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_date_formats_give_the_same_timestamp() {
        for text in [
            "Thu Jul 9 21:55:01 SAST 2026",
            "Thu 09 Jul 2026 09:55:01 PM CEST",
            "Thu Jul  9 22:55:01 +03 2026",
            "2026-07-09T21:55:01+02:00",
        ] {
            assert_eq!(parse_capture_time(text, &TimeZone::UTC).unwrap().0.as_unix(), 1_783_626_901, "{text}");
        }
    }

    #[test]
    fn abbreviation_disambiguates_the_repeated_hour() {
        let chicago = TimeZone::posix("CST6CDT,M3.2.0,M11.1.0").unwrap();
        let [first, second] = ["CDT", "CST"]
            .map(|name| parse_capture_time(&format!("Sun Nov 1 01:30:00 {name} 2026"), &chicago).unwrap().0);
        assert_eq!(second - first, crate::util::time::HOUR);
    }
}
