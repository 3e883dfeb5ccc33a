//! Slurm's node lists, such as `gpu[01-03,07],n1`.

use std::ops::RangeInclusive;

/// More nodes than any cluster has. Longer lists are truncated.
const MAX_NODES: usize = 100_000;

/// A range of numbers and their zero-padded width.
type PaddedRange = (RangeInclusive<u64>, usize);

fn split_names(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let is_separator = move |c| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        c == ',' && !in_brackets
    };
    list.split(is_separator).filter(|name| !name.is_empty())
}

/// Returns the text before a name's first brackets, the ranges in them, and the text after.
fn split_ranges(name: &str) -> Option<(&str, impl Iterator<Item = PaddedRange>, &str)> {
    let (prefix, (ranges, suffix)) =
        name.split_once('[').and_then(|(prefix, rest)| Some((prefix, rest.split_once(']')?)))?;
    let ranges = ranges.split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse().ok()?..=last.parse().ok()?, first.len().min(20)))
    });
    Some((prefix, ranges, suffix))
}

/// Whether `node` is in `list`, without expanding `list`.
pub fn contains_node(list: &str, node: &str) -> bool {
    split_names(list).any(|name| matches_name(name, node))
}

fn matches_name(name: &str, node: &str) -> bool {
    let Some((prefix, mut ranges, suffix)) = split_ranges(name) else { return name == node };
    let Some(rest) = node.strip_prefix(prefix) else { return false };
    let (digits, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    let Ok(number) = digits.parse::<u64>() else { return false };
    ranges.any(|(range, width)| range.contains(&number) && digits == format!("{number:0width$}"))
        && matches_name(suffix, rest)
}

pub fn expand_node_list(list: &str) -> Vec<String> {
    // Stop at an empty expansion, because `MAX_NODES` does not bound the work on such names.
    split_names(list).map(expand_name).take_while(|nodes| !nodes.is_empty()).flatten().take(MAX_NODES).collect()
}

/// A name may have several ranges: `rack[1-2]n[1-4]`. Slurm's own names are far below 256 characters.
fn expand_name(name: &str) -> Vec<String> {
    let Some((prefix, ranges, suffix)) = split_ranges(name) else { return vec![name.into()] };
    if prefix.len() + suffix.len() > 256 {
        return Vec::new();
    }
    let suffixes = &expand_name(suffix);
    let numbers = ranges.flat_map(|(range, width)| range.map(move |number| format!("{number:0width$}")));
    let names = numbers
        .take(MAX_NODES)
        .flat_map(|number| suffixes.iter().map(move |suffix| format!("{prefix}{number}{suffix}")));
    names.take(MAX_NODES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expansion_preserves_zero_padding() {
        assert_eq!(expand_node_list("g[08-10,3],r[1-2]n[5],x"), ["g08", "g09", "g10", "g3", "r1n5", "r2n5", "x"]);
        assert_eq!(expand_node_list("n[1-99999999999]").len(), MAX_NODES);
    }
}
