//! Decides whether one name is a misspelling of another. Names of different things are often similar too, as `blastn`
//! and `blastp` or `run1` and `run2` are, so only the edits that typing produces count.

use std::cmp::Ordering;

const MIN_NAME_LENGTH: usize = 4;

/// Whether `typed` differs from `existing` by case, separators or one typing error.
pub fn is_misspelling(typed: &str, existing: &str) -> bool {
    if typed == existing || typed.len().abs_diff(existing.len()) > 2 {
        return false;
    }
    // Rejects most names of a large directory without allocating.
    let initial = existing.bytes().find(u8::is_ascii_alphanumeric);
    let mut typed_initials = typed.bytes().filter(u8::is_ascii_alphanumeric).take(2);
    if initial.is_some_and(|initial| !typed_initials.any(|byte| byte.eq_ignore_ascii_case(&initial))) {
        return false;
    }
    let typed = normalize_name(typed);
    let existing = normalize_name(existing);
    if typed == existing {
        return true;
    }
    let start = typed.iter().zip(&existing).take_while(|(a, b)| a == b).count();
    let suffix_length =
        typed[start..].iter().rev().zip(existing[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    let is_at_end = suffix_length == 0;
    let count_letters = |name: &[u8]| {
        let before = name[..start].iter().rev().take_while(|byte| byte.is_ascii_alphabetic()).count();
        before + name[start..].iter().take_while(|byte| byte.is_ascii_alphabetic()).count()
    };
    // Another first letter usually makes another name: `cmake` and `make`.
    let is_single_edit_allowed = start > 0 && typed.len().max(existing.len()) > MIN_NAME_LENGTH;
    match (&typed[start..typed.len() - suffix_length], &existing[start..existing.len() - suffix_length]) {
        ([a, b], [c, d]) => {
            a == d && b == c && typed.len() >= MIN_NAME_LENGTH && !(a.is_ascii_digit() && b.is_ascii_digit())
        }
        _ if !is_single_edit_allowed => false,
        ([b'_'], []) | ([], [b'_']) => true,
        ([extra], []) => {
            extra.is_ascii_alphabetic()
                && count_letters(&typed) > 3
                && (!is_at_end || [typed[start - 1], b's'].contains(extra))
        }
        ([], [omitted]) => {
            omitted.is_ascii_alphabetic()
                && count_letters(&existing) > 3
                && (!is_at_end || count_letters(&existing) > 5 || *omitted == b's')
        }
        ([a], [b]) => a.is_ascii_alphabetic() && b.is_ascii_alphabetic() && count_letters(&typed) > 4 && !is_at_end,
        _ => false,
    }
}

fn normalize_name(name: &str) -> Vec<u8> {
    let bytes = name.trim().trim_start_matches('.').bytes();
    bytes.map(|byte| if matches!(byte, b'-' | b' ') { b'_' } else { byte.to_ascii_lowercase() }).collect()
}

/// Orders runs of digits by their value, so that `1.9` is before `1.19`.
pub fn compare_versions(left: &str, right: &str) -> Ordering {
    fn split_runs(name: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run))
    }
    split_runs(left).cmp(split_runs(right))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typing_errors_are_misspellings() {
        let pairs = "pythn3:python3 pyhton3:python3 samtool:samtools bowtei2:bowtie2 rscript:Rscript gerp:grep \
            lables.csv:labels.csv a-b.txt:a_b.txt config.yml:config.yaml venv:.venv result:results pythan3:python3";
        for (typed, existing) in pairs.split_whitespace().filter_map(|pair| pair.split_once(':')) {
            assert!(is_misspelling(typed, existing), "{typed} {existing}");
        }
    }

    #[test]
    fn names_of_other_things_are_not_misspellings() {
        let pairs = "cmake:make Rscript:script blastn:blastp bowtie2:bowtie python2:python3 nvcc:gcc run12:run21 \
            s_R1.fq:s_R2.fq sample_A.txt:sample_B.txt x.bam:x.sam ref.fa:ref.fai ref.fai:ref.fa run1:run10 same:same";
        for (typed, existing) in pairs.split_whitespace().filter_map(|pair| pair.split_once(':')) {
            assert!(!is_misspelling(typed, existing), "{typed} {existing}");
        }
    }

    #[test]
    fn versions_are_ordered_by_value() {
        assert_eq!(compare_versions("a/1.9", "a/1.19"), Ordering::Less);
    }
}
