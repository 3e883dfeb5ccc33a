//! Slurm's formats for durations, times, sizes and exit codes. A placeholder such as `Unknown` gives `None`.

pub use crate::util::time::parse_slurm_duration;

use crate::model::{Exit, Timestamp};
use jiff::{civil::DateTime, tz::TimeZone};
use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::take_while1;
use nom::character::complete::{char, i8, i16, one_of, u8, u32};
use nom::combinator::{all_consuming, opt};
use nom::sequence::{preceded, separated_pair};

fn parse_complete<'a, T>(text: &'a str, parser: impl Parser<&'a [u8], Output = T, Error = ()>) -> Option<T> {
    all_consuming(parser).parse(text.as_bytes()).ok().map(|(_, value)| value)
}

/// `2026-07-09T16:53:08` in `zone`, or seconds since 1970.
pub fn parse_time(text: &str, zone: &TimeZone) -> Option<Timestamp> {
    let part = |separator| preceded(char(separator), i8);
    let local = (i16, part('-'), part('-'), alt((part('T'), part(' '))), part(':'), part(':')).map_opt(
        |(year, month, day, hour, minute, second)| {
            Some(zone.to_timestamp(DateTime::new(year, month, day, hour, minute, second, 0).ok()?).ok()?.as_second())
        },
    );
    parse_complete(text, alt((local, u32.map(i64::from)))).filter(|&time| time > 0).map(Timestamp::from_unix)
}

/// `62.50G`. A bare number counts in `unit` bytes. Zero means "not known" or "no limit", so it gives `None`.
pub fn parse_size(text: &str, unit: u64) -> Option<u64> {
    let number = take_while1(|b: u8| b.is_ascii_digit() || b == b'.')
        .map_opt(|digits| str::from_utf8(digits).ok()?.parse::<f64>().ok());
    let (number, suffix) = parse_complete(text, (number, opt(one_of("KMGTP"))))?;
    let unit = suffix.and_then(|suffix| "KMGTP".find(suffix)).map_or(unit, |power| 1024 << (10 * power));
    Some((number * unit as f64) as u64).filter(|&bytes| (1..1 << 60).contains(&bytes))
}

pub const MIB: u64 = 1 << 20;

/// `code:signal`.
pub fn parse_exit(text: &str) -> Option<Exit> {
    parse_complete(text, separated_pair(u8, char(':'), u8)).map(|(code, signal)| Exit { code, signal })
}

/// The used entries of a list such as `cpu=8,mem=60G,gres/gpu=1,gres/gpu:a100=1`.
#[derive(Debug, Default, PartialEq)]
pub struct Tres {
    pub cpus: Option<u32>,
    pub nodes: Option<u32>,
    pub memory: Option<u64>,
    pub gpus: u32,
}

/// The name and amount of each entry. On short items, an array pattern is faster than a `char`, which calls `memchr`.
fn iter_tres(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split([',']).filter_map(|item| item.split_once(['=']))
}

pub fn parse_tres(text: &str) -> Tres {
    let mut tres = Tres::default();
    let mut typed_gpus = 0u32;
    for (name, amount) in iter_tres(text) {
        match name {
            "cpu" => tres.cpus = amount.parse().ok(),
            "node" => tres.nodes = amount.parse().ok(),
            "mem" => tres.memory = parse_size(amount, MIB),
            "gres/gpu" => tres.gpus = amount.parse().unwrap_or(0),
            _ if name.starts_with("gres/gpu:") => typed_gpus = typed_gpus.saturating_add(amount.parse().unwrap_or(0)),
            _ => {}
        }
    }
    // The typed entries count the same GPUs again.
    Tres { gpus: tres.gpus.max(typed_gpus), ..tres }
}

/// `a100` of a list with `gres/gpu:a100=1`. `None` if it has several types.
pub fn parse_gpu_type(tres_list: &str) -> Option<&str> {
    let mut types = tres_list.split([',']).filter_map(|item| item.strip_prefix("gres/gpu:")?.split(['=']).next());
    let first = types.next();
    if types.next().is_none() { first } else { None }
}

/// The GPUs in a request such as `gpu:4`, `gres:gpu:a100:1` or `gres/gpu=1`.
pub fn parse_gpu_count(text: &str) -> u32 {
    let parse_count = |item: &str| {
        let mut words = item.split('(').next()?.split([':', '/', '=']).skip_while(|&word| word == "gres");
        (words.next()? == "gpu").then(|| words.last().and_then(|count| count.parse().ok()).unwrap_or(1))
    };
    text.split(',').filter_map(parse_count).fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Seconds;

    #[test]
    fn duration_formats_are_parsed() {
        let read = ["1-21:04:50", "00:03:00", "06:57.815", "UNLIMITED", "Partition_Limit"].map(parse_slurm_duration);
        assert_eq!(read, [Some(Seconds(162_290)), Some(Seconds(180)), Some(Seconds(417)), None, None]);
    }

    #[test]
    fn size_suffixes_are_parsed() {
        assert_eq!(
            ["62.50G", "9142", "0G", "11516204802+"].map(|text| parse_size(text, MIB)),
            [Some(64_000 * MIB), Some(9142 * MIB), None, None]
        );
    }

    #[test]
    fn gpus_are_counted_once() {
        assert_eq!(parse_tres("cpu=9,gres/gpu:a100_3g.20gb=1,gres/gpu=1,gres/gpumem=20G").gpus, 1);
        assert_eq!(
            ["gpu:4", "gres:gpu:a100:2", "gres/gpu=3", "gpu", "gpu:ampere:8(IDX:0-7)", "mic:1"].map(parse_gpu_count),
            [4, 2, 3, 1, 8, 0]
        );
    }
}
