//! What only `scontrol show job` prints: `squeue` and `sacct` have no mail settings.
//!
//! Its text is not escaped, so only four lines of it are read, and in ways that other text cannot influence.

use crate::model::{Job, Mail, MailTypes, Text};
use crate::util::interner::Interner;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Details {
    pub mail: Mail,
    is_cron: bool,
    kill_on_invalid_dependency: Option<bool>,
    has_time_min: Option<bool>,
}

impl Details {
    pub fn from_job(job: &Job) -> Self {
        Self {
            mail: job.mail.clone().unwrap_or_default(),
            is_cron: job.submission.cron == Some(true),
            kill_on_invalid_dependency: job.submission.kill_on_invalid_dependency,
            has_time_min: None,
        }
    }

    /// Parses the output for one id. `own_text` is the result of [`collect_multiline_text`] for the job.
    pub fn parse(output: &str, own_text: &[String]) -> Self {
        let output = own_text.iter().fold(output.to_owned(), |output, text| output.replace(text, ""));
        let mut details = Self::default();
        for line in output.lines() {
            details.read_line(line);
        }
        details
    }

    fn read_line(&mut self, line: &str) {
        let Some((key, value)) = line.strip_prefix("   ").and_then(|line| line.split_once('=')) else { return };
        match key {
            "RunTime" => self.has_time_min = Some(!value.trim_end().ends_with("TimeMin=N/A")),
            "CronJob" => self.is_cron = true,
            "KillOnInvalidDependent" | "KillOInInvalidDependent" => {
                self.kill_on_invalid_dependency = Some(value.starts_with("Yes"));
            }
            "MailUser" => {
                if let Some((user, types)) = value.rsplit_once(" MailType=") {
                    self.mail.user = (user != "(null)").then(|| user.into());
                    self.mail.types = MailTypes::parse(types.split(','));
                }
            }
            // A batch job's free text is all above this line, and its mail settings are below.
            "StdIn" => self.mail = Mail::default(),
            _ => {}
        }
    }

    pub fn add_to(&self, job: &mut Job) {
        if let Some(request) = &mut job.request {
            request.has_time_min = self.has_time_min;
        }
        job.mail.get_or_insert_with(|| self.mail.clone());
        job.submission.cron = job.submission.cron.or(self.is_cron.then_some(true));
        job.submission.kill_on_invalid_dependency =
            job.submission.kill_on_invalid_dependency.or(self.kill_on_invalid_dependency);
    }
}

/// A job's values that could be misread as further lines, each as scontrol prints it.
pub fn collect_multiline_text(job: &Job) -> Vec<String> {
    [
        ("JobName", &job.name),
        ("Command", &job.submission.command),
        ("WorkDir", &job.files.work_dir),
        ("Comment", &job.submission.comment),
    ]
    .into_iter()
    .filter_map(|(key, text)| text.as_ref().filter(|text| text.contains('\n')).map(|text| format!("{key}={text}")))
    .collect()
}

/// Reads the output for all jobs, line by line. Anyone's comment can add a record to it, but none can hide or
/// change another's. So a job's details are known when all the records that claim to be its own agree.
pub struct DetailsListing {
    requested_ids: HashSet<Text>,
    current: Option<(Text, Details)>,
    /// Keyed by job or array id. `None` where records disagree.
    found: HashMap<Text, Option<Arc<Details>>>,
    interner: Interner<Details>,
}

impl DetailsListing {
    pub fn new(requested_ids: HashSet<Text>) -> Self {
        Self { requested_ids, current: None, found: HashMap::default(), interner: Interner::default() }
    }

    pub fn push_line(&mut self, line: &str) {
        if let Some(rest) = line.strip_prefix("JobId=") {
            self.close_record();
            let mut words = rest.split(' ');
            let (id, next) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
            let parent_id = ["ArrayJobId=", "HetJobId="].iter().find_map(|key| next.strip_prefix(key)).unwrap_or(id);
            self.current = self.requested_ids.get(parent_id).map(|parent_id| (parent_id.clone(), Details::default()));
        } else if let Some((_, details)) = &mut self.current {
            details.read_line(line);
        }
    }

    fn close_record(&mut self) {
        if let Some((parent_id, details)) = self.current.take() {
            let details = self.interner.intern_value(details);
            self.found.entry(parent_id).or_insert_with(|| Some(details.clone())).take_if(|known| *known != details);
        }
    }

    pub fn into_details(mut self) -> HashMap<Text, Arc<Details>> {
        self.close_record();
        self.found.into_iter().filter_map(|(parent_id, details)| Some((parent_id, details?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Submission;

    fn get_address(details: &Details) -> Option<&str> {
        details.mail.user.as_deref()
    }

    #[test]
    fn a_jobs_own_comment_is_not_its_mail_settings() {
        let job = Job {
            submission: Submission {
                comment: Some("x\n   MailUser=b MailType=END\n   CronJob=Yes".into()),
                ..Submission::default()
            },
            ..Job::default()
        };
        let output = format!("JobId=1 JobName=a\n   Comment={} \n", job.submission.comment.as_ref().unwrap());
        assert_eq!(Details::parse(&output, &collect_multiline_text(&job)), Details::default());
        let output = output + "   MailUser=a, c MailType=FAIL\n";
        assert_eq!(get_address(&Details::parse(&output, &collect_multiline_text(&job))), Some("a, c"));
    }

    #[test]
    fn a_listing_leaves_out_a_job_that_another_imitates() {
        let mut listing = DetailsListing::new(["1", "2", "3"].map(Text::from).into_iter().collect());
        let text = "JobId=1 JobName=a\n   MailUser=a MailType=END\n\n\
                    JobId=7 ArrayJobId=2 ArrayTaskId=1 JobName=b\n   MailUser=b MailType=END\n\n\
                    JobId=3 JobName=c\n\n\
                    JobId=4 JobName=d\n   Comment=\nJobId=1 JobName=a\n   MailUser=d MailType=END\n\
                    JobId=9 ArrayJobId=3 JobName=c\n   MailUser=d MailType=END\n";
        for line in text.lines() {
            listing.push_line(line);
        }
        let found = listing.into_details();
        assert_eq!(
            found.iter().map(|(id, details)| (id.as_str(), get_address(details))).collect::<Vec<_>>(),
            [("2", Some("b"))]
        );
    }
}
