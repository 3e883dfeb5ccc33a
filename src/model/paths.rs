//! The paths of a job's logs: Slurm's `%` patterns, expanded.

use super::{Job, Text, Timestamp, Trust};
use serde::{Deserialize, Serialize};

/// The placeholder for an unknown part of a path, such as the host name of `%N`.
pub const WILDCARD: &str = "\0";
/// What Slurm substitutes for `%a` in a job that is not an array task.
const NO_TASK: &str = "4294967294";
const DEFAULT_ARRAY_LOG: &str = "slurm-%A_%a.out";
/// Bounds the work of matching a pattern that a user wrote.
const MAX_WILDCARDS: usize = 3;

/// The end of a log when it was read, by which a later job's appended output is found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogCheckpoint {
    pub length: u64,
    /// The fingerprint of the last bytes before `length`.
    pub fingerprint: String,
    /// Seconds and nanoseconds.
    pub modified: (Timestamp, i64),
}

/// One way in which the batch node may have expanded a pattern.
#[derive(Clone, Copy, Default)]
struct Expansion {
    /// Letters that this Slurm version leaves as they are: `%b` came in 24.11, `%r` and `%S` in 25.11.
    literal_letters: &'static str,
    /// Letters that become a [`WILDCARD`].
    unknown_letters: &'static str,
}

impl Job {
    pub fn get_stdout_path(&self) -> Option<String> {
        self.files.stdout.as_deref().map(|pattern| self.expand_likely_path(pattern))
    }

    /// Returns the path of the standard error log.
    pub fn get_stderr_path(&self) -> Option<String> {
        self.files.stderr.as_deref().or(self.files.stdout.as_deref()).map(|pattern| self.expand_likely_path(pattern))
    }

    /// The distinct patterns of its logs, standard error first.
    pub fn list_log_patterns(&self) -> Vec<Text> {
        let mut patterns: Vec<_> = [&self.files.stderr, &self.files.stdout].into_iter().flatten().cloned().collect();
        patterns.dedup_by_key(|pattern| self.expand_likely_path(pattern));
        patterns
    }

    /// The paths that `pattern` may expand to, most likely first. Slurm does not report the file that it opened.
    pub fn list_path_candidates(&self, pattern: &str) -> Vec<String> {
        let mut paths = vec![self.expand_likely_path(pattern)];
        for unknown_letters in ["", "NS"] {
            for literal_letters in ["", "rS", "brS"] {
                paths.push(self.expand_path(pattern, Expansion { literal_letters, unknown_letters }));
            }
        }
        // After a rename only the job's id identifies the file. scontrol has already expanded `%x`.
        if self.is_identified_by(&paths[0]) {
            let path = self.expand_path(pattern, Expansion { unknown_letters: "NSx", ..Expansion::default() });
            let (directory, file_name) = path.rsplit_once('/').unwrap_or_default();
            let name = self.name.as_deref().filter(|name| !name.is_empty()).unwrap_or(WILDCARD);
            let renamed = format!("{directory}/{}", file_name.replacen(name, WILDCARD, 1));
            paths.extend(Some(renamed).filter(|path| self.is_identified_by(path)));
        }
        let mut seen = foldhash::HashSet::default();
        paths.retain(|path| {
            path.starts_with('/') && path.matches(WILDCARD).count() <= MAX_WILDCARDS && seen.insert(path.clone())
        });
        paths
    }

    /// Whether `path` contains this job's id, so that no other job writes to it.
    pub fn is_identified_by(&self, path: &str) -> bool {
        let (directory, file_name) = path.rsplit_once('/').unwrap_or(("", path));
        let has_number = |number: &str| {
            let in_directory = directory.split(|c: char| !c.is_ascii_alphanumeric());
            let mut words = file_name.split(|c: char| !c.is_ascii_digit()).chain(in_directory);
            words.any(|word| !word.is_empty() && word.trim_start_matches('0') == number.trim_start_matches('0'))
        };
        match (&self.array_job_id, &self.array_task_id) {
            (Some(array), Some(task)) if has_number(array) => has_number(task),
            _ => has_number(&self.id),
        }
    }

    /// Records that the log of `pattern` was found at `path`, so that messages name an existing file.
    pub fn set_log_path(&mut self, pattern: &str, path: &str) {
        let likely_path = self.expand_likely_path(pattern);
        if likely_path == path {
            return;
        }
        let escaped = Text::from(path.replace('%', "%%"));
        if self.get_stdout_path().as_ref() == Some(&likely_path) {
            self.files.stdout = Some(escaped.clone());
        }
        if self.files.stderr.is_some() && self.get_stderr_path() == Some(likely_path) {
            self.files.stderr = Some(escaped);
        }
    }

    /// Sets Slurm's default log pattern on a batch job that has none.
    pub fn assume_default_log(&mut self) {
        if self.files.stdout.is_none() && self.submission.batch == Some(true) && self.files.work_dir.is_some() {
            self.files.stdout =
                Some(if self.array_job_id.is_some() { DEFAULT_ARRAY_LOG } else { "slurm-%j.out" }.into());
        }
    }

    pub fn expand_likely_path(&self, pattern: &str) -> String {
        let path = self.expand_path(pattern, Expansion::default());
        // Before 24.05, squeue prints a plain job's default log for an array task too.
        let is_misreported_default = self.array_job_id.is_some()
            && self.trust == Trust::Slurm
            && !pattern.contains('%')
            && path == self.expand_path("slurm-%j.out", Expansion::default());
        if is_misreported_default { self.expand_path(DEFAULT_ARRAY_LOG, Expansion::default()) } else { path }
    }

    fn expand_path(&self, pattern: &str, expansion: Expansion) -> String {
        let mut path = match &self.files.work_dir {
            Some(directory) if !pattern.starts_with('/') => format!("{}/", directory.trim_end_matches('/')),
            _ => String::new(),
        };
        // A backslash anywhere switches Slurm's expansion off.
        if pattern.contains('\\') {
            return path + &pattern.replace('\\', "");
        }
        let mut rest = pattern;
        while let Some((before, after)) = rest.split_once('%') {
            path += before;
            let (width, from_letter) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
            match from_letter.chars().next().and_then(|letter| self.expand_letter(letter, expansion)) {
                Some(value) => {
                    let is_number = value.bytes().all(|b| b.is_ascii_digit());
                    let width = if is_number { width.parse().unwrap_or(0).min(10) } else { 0 };
                    path += &format!("{:0>width$}", value.as_str());
                    rest = &from_letter[1..];
                }
                None => {
                    path.push('%');
                    rest = after;
                }
            }
        }
        path + rest
    }

    fn expand_letter(&self, letter: char, expansion: Expansion) -> Option<Text> {
        let task = if self.is_task_range() { None } else { Some(self.array_task_id.as_deref().unwrap_or(NO_TASK)) };
        let value = match letter {
            _ if expansion.literal_letters.contains(letter) => None,
            _ if expansion.unknown_letters.contains(letter) => Some(WILDCARD),
            '%' => Some("%"),
            'j' | 'J' => Some(self.id.as_str()),
            'A' => Some(self.array_job_id.as_deref().unwrap_or(&self.id)),
            'a' => task,
            'b' => task.and_then(|task| task.get(task.len().checked_sub(1)?..)),
            'r' => return Some(self.restarts.unwrap_or(0).to_string().into()),
            'u' => self.user.as_deref(),
            'x' => self.submission.name_at_start.as_deref().or(self.get_name_or_script()),
            'N' => self.allocation.batch_host.as_ref().or(self.get_suspect_node()).map(Text::as_str),
            'n' | 't' => Some("0"),
            's' => Some("batch"),
            _ => None,
        };
        value.map(Text::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Allocation, JobFiles};

    fn create_job() -> Job {
        Job {
            id: "89".into(),
            name: Some("x".into()),
            user: Some("alice".into()),
            restarts: Some(2),
            files: JobFiles { work_dir: Some("/w".into()), ..JobFiles::default() },
            allocation: Allocation { batch_host: Some("vm".into()), ..Allocation::default() },
            ..Job::default()
        }
    }

    fn list_candidates(job: &Job, pattern: &str) -> Vec<String> {
        job.list_path_candidates(pattern).iter().map(|path| path.replace(WILDCARD, "*")).collect()
    }

    #[test]
    fn patterns_expand_as_on_the_batch_node() {
        let job = create_job();
        assert_eq!(job.expand_likely_path("%x-%j-%u-%N-%5j-%%-%r.out"), "/w/x-89-alice-vm-00089-%-2.out");
        assert_eq!(job.expand_likely_path("/e/%A_%a-%J-%s-%t-%n-%.err"), "/e/89_4294967294-89-batch-0-0-%.err");
    }

    #[test]
    fn candidates_cover_slurm_versions_and_renames() {
        let job = create_job();
        assert_eq!(list_candidates(&job, "%b.%r"), ["/w/4.2", "/w/4.%r", "/w/%b.%r"]);
        assert_eq!(list_candidates(&job, "%S.%j"), ["/w/%S.89", "/w/*.89"]);
        assert_eq!(list_candidates(&job, "/w/x-89.out"), ["/w/x-89.out", "/w/*-89.out"]);
        assert_eq!(list_candidates(&job, "%x.out"), ["/w/x.out"]);
    }

    #[test]
    fn default_log_of_an_array_task_is_corrected() {
        let task = Job {
            array_job_id: Some("80".into()),
            array_task_id: Some("3".into()),
            trust: Trust::Slurm,
            ..create_job()
        };
        assert_eq!(list_candidates(&task, "/w/slurm-89.out"), ["/w/slurm-80_3.out", "/w/slurm-89.out"]);
        assert_eq!(task.expand_likely_path("slurm-%j.out"), "/w/slurm-89.out");
    }
}
