//! Value types and deserializers that several configuration tables share.

use super::text;
use super::time::{DAY, HOUR, MINUTE, Seconds, parse_slurm_duration};
use nom::Parser;
use nom::character::complete::{alpha1, space0};
use nom::combinator::all_consuming;
use nom::multi::fold_many1;
use nom::number::complete::recognize_float;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor, value::SeqAccessDeserializer};
use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;

/// One value, or a list of at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

// An untagged enum would do this too, but hides the inner value's own error.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
            type Value = Vec<T>;

            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a value or a list of values")
            }

            fn visit_str<E: de::Error>(self, item: &str) -> Result<Vec<T>, E> {
                Ok(vec![T::deserialize(item.into_deserializer())?])
            }

            fn visit_i64<E: de::Error>(self, item: i64) -> Result<Vec<T>, E> {
                Ok(vec![T::deserialize(item.into_deserializer())?])
            }

            fn visit_f64<E: de::Error>(self, item: f64) -> Result<Vec<T>, E> {
                Ok(vec![T::deserialize(item.into_deserializer())?])
            }

            fn visit_map<A: de::MapAccess<'de>>(self, item: A) -> Result<Vec<T>, A::Error> {
                Ok(vec![T::deserialize(de::value::MapAccessDeserializer::new(item))?])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, sequence: A) -> Result<Vec<T>, A::Error> {
                let values = Vec::deserialize(SeqAccessDeserializer::new(sequence))?;
                if values.is_empty() {
                    Err(de::Error::custom("the list is empty: give a value, or remove the key"))
                } else {
                    Ok(values)
                }
            }
        }

        deserializer.deserialize_any(OneOrMany(PhantomData)).map(List)
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("ListOf{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({ "anyOf": [item, { "type": "array", "items": item, "minItems": 1 }] })
    }
}

/// One table, or a list of tables.
pub fn deserialize_tables<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    List::deserialize(deserializer).map(|list| list.0)
}

/// Implements `Deserialize` and `JsonSchema` through `FromStr`. A number is converted to a string first.
macro_rules! impl_serde_from_str {
    ($type:ty, [$($generics:tt)*], $schema:tt) => {
        impl<'de, $($generics)*> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::util::values::deserialize_from_str(deserializer)
            }
        }

        impl<$($generics)*> schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
pub(crate) use impl_serde_from_str;

pub(crate) fn deserialize_from_str<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    #[derive(serde::Deserialize)]
    #[serde(untagged, expecting = "expected text or a number")]
    enum Scalar {
        Text(String),
        Number(f64),
    }
    match Scalar::deserialize(deserializer)? {
        Scalar::Text(text) => text.trim().parse(),
        Scalar::Number(number) => number.to_string().parse(),
    }
    .map_err(de::Error::custom)
}

/// A name that is not among the valid ones.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{title}; {suggestion}")]
pub struct UnknownName {
    pub title: String,
    /// Proposes the most similar valid name, or lists all of them.
    pub suggestion: String,
}

impl UnknownName {
    /// `kind` is the noun for `name`, such as "state".
    pub fn new(kind: &str, name: &str, valid_names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let valid_names: Vec<_> = valid_names.into_iter().collect();
        let valid_names: Vec<_> = valid_names.iter().map(AsRef::as_ref).collect();
        let suggestion = match find_similar_name(name, &valid_names) {
            Some(similar) => format!("did you mean `{similar}`?"),
            None => format!("use one of: {}", valid_names.join(", ")),
        };
        Self { title: format!("unknown {kind} `{name}`"), suggestion }
    }
}

/// Returns the candidate that `name` is most likely a misspelling of.
pub fn find_similar_name<'a>(name: &str, candidates: &[&'a str]) -> Option<&'a str> {
    const MIN_SIMILARITY: f64 = 0.75;
    let name = text::truncate_text(name, 64).to_lowercase();
    candidates
        .iter()
        .map(|&candidate| (strsim::jaro_winkler(&name, &candidate.to_lowercase()), candidate))
        .filter(|(similarity, _)| *similarity > MIN_SIMILARITY)
        .max_by(|left, right| left.0.total_cmp(&right.0))
        .map(|(_, candidate)| candidate)
}

/// Parses `30s`, `1h30m`, `2 days`, or Slurm's `1-12:00:00`. A bare number or `10:00` is ambiguous, and gives `None`.
pub fn parse_duration(text: &str) -> Option<Seconds> {
    const MAX_DURATION: Seconds = Seconds::days(36_500);
    let duration = if text == "0" {
        Seconds::ZERO
    } else if text.matches(':').count() == 2 {
        parse_slurm_duration(text)?
    } else {
        parse_duration_with_units(text)?
    };
    (duration <= MAX_DURATION).then_some(duration)
}

fn parse_duration_with_units(text: &str) -> Option<Seconds> {
    let term =
        (space0::<_, ()>, recognize_float, space0, alpha1).map_opt(|(_, number, _, unit): (_, &str, _, &str)| {
            let unit = match unit.to_ascii_lowercase().as_str() {
                "s" | "sec" | "secs" | "second" | "seconds" => Seconds(1),
                "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
                "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
                "d" | "day" | "days" => DAY,
                "w" | "week" | "weeks" => Seconds::days(7),
                _ => return None,
            };
            Some(number.parse::<f64>().ok().filter(|number| number.is_sign_positive())? * unit.as_f64())
        });
    let (_, total) = all_consuming(fold_many1(term, || 0.0, |total, term| total + term)).parse(text).ok()?;
    Some(Seconds(total as i64))
}

/// A positive duration in a configuration file or an argument.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PositiveDuration(pub Seconds);

#[derive(Clone, Debug, thiserror::Error)]
#[error("expected a time of at least a second, with its unit, such as \"30s\" or \"8h\"")]
pub struct InvalidDuration;

impl FromStr for PositiveDuration {
    type Err = InvalidDuration;

    fn from_str(text: &str) -> Result<Self, InvalidDuration> {
        parse_duration(text).filter(|&duration| duration > Seconds::ZERO).map(Self).ok_or(InvalidDuration)
    }
}

impl_serde_from_str!(PositiveDuration, [], { "type": "string", "examples": ["30s", "8h", "30d"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_requires_a_unit() {
        assert_eq!(
            ["1h30m", "2 Days", "1.5h", "1-00:00:01", "90", "10:00", "-1h"].map(parse_duration),
            [Some(5400), Some(172_800), Some(5400), Some(86_401), None, None, None].map(|count| count.map(Seconds))
        );
    }
}
