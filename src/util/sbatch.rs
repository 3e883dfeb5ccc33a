//! The arguments of `sbatch`: memory sizes, time limits and their quoting.

use super::time::{DAY, HOUR, MINUTE, Seconds};
use super::values::{impl_serde_from_str, parse_duration};
use std::str::FromStr;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Bytes, in whole MiB.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemorySize(pub u64);

#[derive(Clone, Debug, thiserror::Error)]
#[error("expected a size such as \"500M\" or \"16G\"")]
pub struct InvalidSize;

impl FromStr for MemorySize {
    type Err = InvalidSize;

    /// A number without a unit is in MiB.
    fn from_str(text: &str) -> Result<Self, InvalidSize> {
        let text = text.to_ascii_uppercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit_bytes = match unit {
            "" | "M" | "MB" | "MIB" => MIB,
            "G" | "GB" | "GIB" => GIB,
            "T" | "TB" | "TIB" => GIB << 10,
            _ => return Err(InvalidSize),
        };
        let bytes = (number.trim().parse::<f64>().map_err(|_| InvalidSize)? * unit_bytes as f64) as u64;
        if (MIB..1 << 60).contains(&bytes) { Ok(Self(bytes.next_multiple_of(MIB))) } else { Err(InvalidSize) }
    }
}

impl_serde_from_str!(MemorySize, [], { "type": "string", "examples": ["500M", "128G"] });

#[derive(Clone, Debug, thiserror::Error)]
#[error("expected a time limit as for sbatch, such as 90, 12:00:00 or 2-0, or with a unit, such as 8h")]
pub struct InvalidTimeLimit;

/// Parses the formats of `sbatch --time`, or a duration with units, and rounds up to whole minutes.
pub fn parse_time_limit(text: &str) -> Result<Seconds, InvalidTimeLimit> {
    let full_form = match (text.contains('-'), text.matches(':').count()) {
        _ if text.contains(char::is_alphabetic) => text.into(),
        (false, 0) => format!("0:{text}:0"),
        (false, 1) => format!("0:{text}"),
        (true, 0) => format!("{text}:0:0"),
        (true, 1) => format!("{text}:0"),
        _ => text.into(),
    };
    let time = parse_duration(&full_form).filter(|&time| time > Seconds::ZERO).ok_or(InvalidTimeLimit)?;
    Ok(MINUTE * ((time + MINUTE - Seconds(1)) / MINUTE))
}

/// Returns `16G` or `1500M`.
pub fn format_memory(bytes: u64) -> String {
    if bytes.is_multiple_of(GIB) { format!("{}G", bytes / GIB) } else { format!("{}M", bytes.div_ceil(MIB)) }
}

/// Returns `02:30:00` or `1-12:00:00`.
pub fn format_time_limit(time: Seconds) -> String {
    let days = if time >= DAY { format!("{}-", time / DAY) } else { String::new() };
    format!("{days}{:02}:{:02}:00", time % DAY / HOUR, time % HOUR / MINUTE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_limits_are_parsed_as_by_sbatch() {
        let parse_minutes = |text| parse_time_limit(text).ok().map(|time| time / MINUTE);
        assert_eq!(
            ["90", "1:30", "2:00:00", "1-2", "1-0:30", "8h"].map(parse_minutes),
            [90, 2, 120, 1560, 1470, 480].map(Some)
        );
        assert_eq!(["0", "", "-5", "soon", "1:2:3:4"].map(parse_minutes), [None; 5]);
    }

    #[test]
    fn sizes_are_parsed_and_formatted() {
        let normalize = |text: &str| text.parse().ok().map(|MemorySize(bytes)| format_memory(bytes));
        assert_eq!(
            ["500", "1.5g", "2048M", "1TB"].map(normalize),
            ["500M", "1536M", "2G", "1024G"].map(|text| Some(text.into()))
        );
        assert!(["0", "-1G", "G", "4X", "nan"].into_iter().all(|text| normalize(text).is_none()));
    }
}
