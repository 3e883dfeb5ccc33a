//! Compares the figures in PyTorch's out-of-memory message, which patterns alone cannot do.

use super::catalog::template::TemplateValues;
use super::pattern::{get_group, lazy_regex};
use regex::bytes::Regex;

/// A size in the group `number`, with the first letter of its unit in the group `unit`.
const SIZE: &str = r"(?<number>[\d.]+) (?<unit>[KMGT]?)(iB|bytes)";

lazy_regex!(REQUESTED = &format!("Tried to allocate {SIZE}"));
lazy_regex!(CAPACITY = &format!("total capaci?ty of {SIZE}"));
lazy_regex!(OLD_CAPACITY = &format!("{SIZE} total capacity"));
lazy_regex!(FREE = &format!("{SIZE} (is )?free"));
lazy_regex!(ALLOCATED = &format!("{SIZE} (is allocated by PyTorch|already allocated)"));
lazy_regex!(RESERVED = &format!("{SIZE} (is reserved by PyTorch|reserved in total|cached)"));

/// Sets `exceeds_capacity` if one allocation is larger than the GPU, and `held_by_others` if other processes hold most of it.
pub fn insert_gpu_memory_values(message: &str, values: &mut TemplateValues) -> Option<()> {
    let capacity = parse_size(&CAPACITY, message).or_else(|| parse_size(&OLD_CAPACITY, message))?;
    if parse_size(&REQUESTED, message)? > capacity {
        values.insert("exceeds_capacity".into(), "true".into());
    }
    let allocated = parse_size(&ALLOCATED, message)?;
    let reserved = parse_size(&RESERVED, message).unwrap_or(0.0);
    let own = if message.contains("reserved in total") { reserved } else { allocated + reserved };
    if capacity - parse_size(&FREE, message)? - own > capacity / 2.0 {
        values.insert("held_by_others".into(), "true".into());
    }
    Some(())
}

fn parse_size(regex: &Regex, message: &str) -> Option<f64> {
    let captures = regex.captures(message.as_bytes())?;
    let unit = get_group(&captures, "unit")?;
    let exponent = ["", "K", "M", "G", "T"].iter().position(|prefix| *prefix == unit)?;
    Some(get_group(&captures, "number")?.parse::<f64>().ok()? * 1024f64.powi(exponent as i32))
}
