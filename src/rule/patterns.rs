//! The values of a rule's keys: globs, comparisons and names from a fixed set.

use crate::model::{Cause, EventKind, Seconds, State, nodes};
use crate::util::values::{UnknownName, impl_serde_from_str, parse_duration};
use globset::{GlobBuilder, GlobMatcher};
use nom::bytes::complete::tag;
use nom::{Parser, branch::alt};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de::Error};
use std::borrow::Cow;
use std::cmp::Ordering;
use std::marker::PhantomData;
use std::str::FromStr;
use strum::VariantNames;

const MAX_GLOB_LENGTH: usize = 256;
const MAX_BRACE_PAIRS: usize = 16;

/// A glob, or a list with Slurm's ranges, such as `gpu[10-12]`. Letter case does not matter.
#[derive(Clone, Debug)]
pub struct Glob {
    text: String,
    matcher: GlobKind,
}

#[derive(Clone, Debug)]
enum GlobKind {
    Plain,
    Ranges,
    Glob(GlobMatcher),
}

/// Whether `text` has bracketed numbers that must be read as ranges and not as a character class.
fn has_ranges(text: &str) -> bool {
    let mut brackets = text.split('[').skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
    brackets.any(|inside| {
        inside.split([',', '-']).all(|number| number.parse::<u64>().is_ok())
            && (inside.contains(',') || (inside.contains('-') && inside.len() > "0-9".len()))
    })
}

impl Glob {
    pub fn matches(&self, value: &str) -> bool {
        self.text.eq_ignore_ascii_case(value)
            || match &self.matcher {
                GlobKind::Plain => false,
                GlobKind::Ranges => nodes::contains_node(&self.text.to_ascii_lowercase(), &value.to_ascii_lowercase()),
                GlobKind::Glob(glob) => glob.is_match(value),
            }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum PatternError {
    #[error("a pattern may have at most {MAX_GLOB_LENGTH} bytes and {MAX_BRACE_PAIRS} pairs of braces")]
    TooLarge,
    #[error("a range of numbers, such as [10-12], cannot be combined with *, ? or {{")]
    RangeWithWildcard,
    #[error(transparent)]
    InvalidGlob(#[from] globset::Error),
    #[error(transparent)]
    UnknownCause(#[from] UnknownName),
    #[error("expected {expected}")]
    InvalidComparison { expected: &'static str },
}

impl FromStr for Glob {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        if text.len() > MAX_GLOB_LENGTH || text.matches('{').count() > MAX_BRACE_PAIRS {
            return Err(PatternError::TooLarge);
        }
        let matcher = match (has_ranges(text), text.contains(['*', '?', '{'])) {
            (true, true) => return Err(PatternError::RangeWithWildcard),
            (true, false) => GlobKind::Ranges,
            (false, false) if !text.contains('[') => GlobKind::Plain,
            (false, _) => {
                let glob = GlobBuilder::new(text).case_insensitive(true).build();
                GlobKind::Glob(glob?.compile_matcher())
            }
        };
        Ok(Self { text: text.into(), matcher })
    }
}

impl_serde_from_str!(Glob, [], { "type": ["string", "integer"] });

/// A glob that must match at least one cause.
#[derive(Clone, Debug)]
pub struct Causes(Vec<Cause>);

impl Causes {
    pub fn contains_cause(&self, cause: Cause) -> bool {
        self.0.contains(&cause)
    }
}

impl FromStr for Causes {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let glob: Glob = text.replace('_', "-").parse()?;
        let causes: Vec<_> =
            <Cause as strum::IntoEnumIterator>::iter().filter(|cause| glob.matches(cause.as_str())).collect();
        if causes.is_empty() { Err(UnknownName::new("cause", text, Cause::VARIANTS).into()) } else { Ok(Self(causes)) }
    }
}

impl_serde_from_str!(Causes, [], { "type": "string", "examples": (Cause::VARIANTS) });

/// One name of a fixed set, in any letter case.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice<T>(pub T);

pub trait NameSet: FromStr + VariantNames {
    const KIND: &str;
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Canceller {
    Owner,
    Other,
}

impl NameSet for EventKind {
    const KIND: &str = "event";
}

impl NameSet for State {
    const KIND: &str = "state";
}

impl NameSet for Canceller {
    const KIND: &str = "value";
}

fn list_names<T: NameSet>() -> impl Iterator<Item = &'static str> {
    // `State::Other` is the fallback for unknown states, and not a valid name.
    T::VARIANTS.iter().copied().filter(|&name| name != "OTHER")
}

impl<'de, T: NameSet> Deserialize<'de> for Choice<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value =
            list_names::<T>().find(|name| name.eq_ignore_ascii_case(text.trim())).and_then(|name| name.parse().ok());
        value.map(Choice).ok_or_else(|| Error::custom(UnknownName::new(T::KIND, &text, list_names::<T>())))
    }
}

impl<T: NameSet> JsonSchema for Choice<T> {
    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<T>().rsplit(':').next().unwrap_or_default().into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "enum": list_names::<T>().collect::<Vec<_>>() })
    }
}

/// The syntax of the number in a comparison.
pub trait Unit {
    const EXAMPLE: &str;
    /// Whether a bare value means "at least": an increasing measurement is rarely sampled at an exact value.
    const IS_INCREASING: bool = false;

    fn parse_value(text: &str) -> Option<f64>;
}

#[derive(Clone, Debug)]
pub struct CountUnit;
#[derive(Clone, Debug)]
pub struct SignalUnit;
#[derive(Clone, Debug)]
pub struct DurationUnit;
#[derive(Clone, Debug)]
pub struct Percentage;

impl Unit for CountUnit {
    const EXAMPLE: &str = "a whole number such as 127, or a comparison such as \"> 0\"";

    fn parse_value(text: &str) -> Option<f64> {
        text.parse::<u32>().ok().map(f64::from)
    }
}

impl Unit for SignalUnit {
    const EXAMPLE: &str = "a signal such as 15 or \"TERM\", or a comparison such as \"!= 0\"";

    fn parse_value(text: &str) -> Option<f64> {
        let name = format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG"));
        CountUnit::parse_value(text)
            .or_else(|| name.parse::<nix::sys::signal::Signal>().ok().map(|signal| f64::from(signal as i32)))
    }
}

impl Unit for DurationUnit {
    const EXAMPLE: &str = "a time with its unit, such as \"> 90m\" or \"< 1d 12h\"";
    const IS_INCREASING: bool = true;

    fn parse_value(text: &str) -> Option<f64> {
        parse_duration(text).map(Seconds::as_f64)
    }
}

impl Unit for Percentage {
    const EXAMPLE: &str = "a percentage of the limit, such as \"> 90%\"";
    const IS_INCREASING: bool = true;

    fn parse_value(text: &str) -> Option<f64> {
        text.strip_suffix('%')?
            .trim_end()
            .parse::<f64>()
            .ok()
            .filter(|percentage| (0.0..1000.0).contains(percentage))
            .map(|percentage| percentage / 100.0)
    }
}

#[derive(Clone, Debug)]
pub struct Comparison<U> {
    accepted_orderings: &'static [Ordering],
    pub bound: f64,
    unit: PhantomData<U>,
}

impl<U> Comparison<U> {
    pub fn matches_value(&self, value: f64) -> bool {
        value.partial_cmp(&self.bound).is_some_and(|order| self.accepted_orderings.contains(&order))
    }

    /// Whether only values at or above `bound` match.
    pub fn is_lower_bound(&self) -> bool {
        !self.accepted_orderings.contains(&Ordering::Less)
    }
}

impl<U: Unit> FromStr for Comparison<U> {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        use Ordering::{Equal, Greater, Less};
        let operator =
            alt((tag::<_, _, ()>(">="), tag("<="), tag("!="), tag("=="), tag(">"), tag("<"), tag("="))).parse(text);
        let (number, operator) = operator.unwrap_or((text, if U::IS_INCREASING { ">=" } else { "=" }));
        let accepted_orderings: &[_] = match operator {
            ">=" => &[Greater, Equal],
            "<=" => &[Less, Equal],
            "!=" => &[Less, Greater],
            ">" => &[Greater],
            "<" => &[Less],
            _ => &[Equal],
        };
        let bound = U::parse_value(number.trim()).ok_or(PatternError::InvalidComparison { expected: U::EXAMPLE })?;
        Ok(Self { accepted_orderings, bound, unit: PhantomData })
    }
}

impl_serde_from_str!(Comparison<U>, [U: Unit], { "type": ["string", "integer"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_value_of_an_increasing_measurement_is_a_lower_bound() {
        assert!("4h".parse::<Comparison<DurationUnit>>().unwrap().matches_value(20_000.0));
        assert!(!"127".parse::<Comparison<CountUnit>>().unwrap().matches_value(128.0));
        assert!("sigterm".parse::<Comparison<SignalUnit>>().unwrap().matches_value(15.0));
    }
}
