//! Wall-clock times and durations, with Slurm's resolution of one second.

use nom::Parser;
use nom::character::complete::{char, digit1, u32};
use nom::combinator::{all_consuming, opt};
use nom::sequence::{preceded, terminated};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Rem, Sub};
use std::time::Duration;

pub const MINUTE: Seconds = Seconds::minutes(1);
pub const HOUR: Seconds = Seconds::hours(1);
pub const DAY: Seconds = Seconds::days(1);

/// A point in time. It is serialized as seconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(i64);

impl Timestamp {
    pub const EPOCH: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    pub const fn from_unix(seconds: i64) -> Self {
        Self(seconds)
    }

    pub const fn as_unix(self) -> i64 {
        self.0
    }

    /// The epoch for a time outside the calendar's range.
    pub fn to_jiff(self) -> jiff::Timestamp {
        jiff::Timestamp::from_second(self.0).unwrap_or_default()
    }
}

impl fmt::Display for Timestamp {
    /// Seconds since 1970, as Slurm's commands take them.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl From<jiff::Timestamp> for Timestamp {
    fn from(timestamp: jiff::Timestamp) -> Self {
        Self(timestamp.as_second())
    }
}

/// A signed duration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Seconds(pub i64);

impl Seconds {
    pub const ZERO: Self = Self(0);

    pub const fn minutes(count: i64) -> Self {
        Self(count * 60)
    }

    pub const fn hours(count: i64) -> Self {
        Self::minutes(count * 60)
    }

    pub const fn days(count: i64) -> Self {
        Self::hours(count * 24)
    }

    pub const fn abs(self) -> Self {
        Self(self.0.saturating_abs())
    }

    pub const fn as_f64(self) -> f64 {
        self.0 as f64
    }

    /// Zero for a negative duration.
    pub fn to_duration(self) -> Duration {
        Duration::from_secs(self.0.try_into().unwrap_or(0))
    }
}

impl From<Duration> for Seconds {
    fn from(duration: Duration) -> Self {
        Self(duration.as_secs().try_into().unwrap_or(i64::MAX))
    }
}

/// Parses Slurm's `D-HH:MM:SS`, `HH:MM:SS` or `MM:SS`. A fraction of a second is ignored.
pub fn parse_slurm_duration(text: &str) -> Option<Seconds> {
    let days = opt(terminated(u32::<_, ()>, char('-')));
    let fraction = opt((char('.'), digit1));
    let mut parser = all_consuming((days, u32, preceded(char(':'), u32), opt(preceded(char(':'), u32)), fraction));
    let (_, (days, first, second, third, _)) = parser.parse(text.as_bytes()).ok()?;
    let parts = [Some(first), Some(second), third].into_iter().flatten();
    Some(Seconds::days(days.unwrap_or(0).into()) + Seconds(parts.fold(0, |total, part| total * 60 + i64::from(part))))
}

/// The operators saturate, because the operands come from records that anyone can write.
macro_rules! impl_operators {
    ($($left:ident $trait:ident::$method:ident $right:ident => $output:ident by $operation:ident;)*) => {$(
        impl $trait<$right> for $left {
            type Output = $output;

            fn $method(self, right: $right) -> $output {
                $output(self.0.$operation(right.0))
            }
        }
    )*};
}

impl_operators! {
    Timestamp Add::add Seconds => Timestamp by saturating_add;
    Timestamp Sub::sub Seconds => Timestamp by saturating_sub;
    Timestamp Sub::sub Timestamp => Seconds by saturating_sub;
    Seconds Add::add Seconds => Seconds by saturating_add;
    Seconds Sub::sub Seconds => Seconds by saturating_sub;
    Seconds Rem::rem Seconds => Seconds by rem_euclid;
}

impl AddAssign for Seconds {
    fn add_assign(&mut self, right: Self) {
        *self = *self + right;
    }
}

impl Neg for Seconds {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0.saturating_neg())
    }
}

impl Mul<i64> for Seconds {
    type Output = Self;

    fn mul(self, factor: i64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl Div<i64> for Seconds {
    type Output = Self;

    fn div(self, divisor: i64) -> Self {
        Self(self.0 / divisor)
    }
}

/// Integer division.
impl Div for Seconds {
    type Output = i64;

    fn div(self, divisor: Self) -> i64 {
        self.0 / divisor.0
    }
}
