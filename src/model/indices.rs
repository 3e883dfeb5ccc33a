//! Array index expressions, such as `1-19:2%2`.

/// Slurm's maximum array index.
pub const MAX_INDEX: u32 = 4_000_000;

/// Returns the first index, last index and step of each range. A range that Slurm truncated with `...` is skipped.
fn parse_ranges(expression: &str) -> impl Iterator<Item = (u32, u32, usize)> {
    expression.split('%').take(1).flat_map(|list| list.split(',')).filter_map(|part| {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step) = (first.parse().ok()?, last.parse().ok()?, step.parse().ok()?);
        (first <= last && last <= MAX_INDEX && step > 0).then_some((first, last, step))
    })
}

pub fn expand_indices(expression: &str) -> impl Iterator<Item = u32> {
    parse_ranges(expression).flat_map(|(first, last, step)| (first..=last).step_by(step)).take(MAX_INDEX as usize + 1)
}

pub fn count_indices(expression: &str) -> usize {
    parse_ranges(expression).map(|(first, last, step)| (last - first) as usize / step + 1).sum()
}

/// Whether Slurm truncated `expression`, so that it lists only the first indices.
pub fn is_truncated(expression: &str) -> bool {
    expression.contains("...")
}

/// Converts accounting's hexadecimal bitmap, such as `0x8A`, to an expression. `None` if `text` is not a bitmap.
pub fn decode_bitmap(text: &str) -> Option<String> {
    let digits = text.strip_prefix("0x")?.chars().rev();
    let mut indices = Vec::new();
    for (digit, first_index) in digits.zip((0..=MAX_INDEX).step_by(4)) {
        let bits = digit.to_digit(16)?;
        indices.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| first_index + bit));
    }
    (!indices.is_empty()).then(|| compress_indices(indices))
}

/// Returns the shortest plain expression for `sbatch --array=`.
pub fn compress_indices(mut indices: Vec<u32>) -> String {
    indices.sort_unstable();
    indices.dedup();
    let (mut rest, mut parts) = (&indices[..], Vec::new());
    while let [first, ..] = rest {
        let step = rest.get(1).map_or(1, |second| second - first);
        let length = 1 + rest.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
        let last = rest[length - 1];
        let (part, length) = match (step, length) {
            (1, 2..) => (format!("{first}-{last}"), length),
            (_, 4..) => (format!("{first}-{last}:{step}"), length),
            _ => (first.to_string(), 1),
        };
        parts.push(part);
        rest = &rest[length..];
    }
    parts.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_expressions_are_parsed() {
        assert_eq!(expand_indices("1-7:2,10%2").collect::<Vec<_>>(), [1, 3, 5, 7, 10]);
        assert_eq!(count_indices("1,4,9,..."), 3);
        assert_eq!(count_indices("1-99999999999"), 0);
    }

    #[test]
    fn bitmap_is_decoded_from_its_last_digit() {
        assert_eq!(decode_bitmap("0xF08A").as_deref(), Some("1,3,7,12-15"));
        assert_eq!(["1-5", "0x", "0x0", "0xZ1"].map(decode_bitmap), [None, None, None, None]);
    }

    #[test]
    fn compression_round_trips() {
        let indices = vec![1, 3, 4, 5, 10, 20, 30, 40, 42];
        assert_eq!(compress_indices(indices.clone()), "1,3-5,10-40:10,42");
        assert_eq!(expand_indices("1,3-5,10-40:10,42").collect::<Vec<_>>(), indices);
    }
}
