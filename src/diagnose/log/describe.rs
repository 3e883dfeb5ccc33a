//! Writes the private and the public sentences for an extracted error.

use super::catalog::Rank;
use super::catalog::template::{TemplateValues, fill_command, fill_sentence, list_placeholders};
use super::extract::ExtractedError;
use crate::model::{Cause, Diagnosis, DiagnosisText, Finding, FindingKind, Job, State, Visibility};
use crate::util::text::{quote_code, split_headline};

/// What a job's logs show, before any sentence is written.
pub struct LogDiagnosis<'a> {
    pub root_cause: ExtractedError<'a>,
    /// The later error that `root_cause` led to.
    pub consequence: Option<ExtractedError<'a>>,
    /// An earlier error that the job continued after, and that may have contributed.
    pub earlier_error: Option<ExtractedError<'a>>,
}

pub fn describe_diagnosis(job: &Job, diagnosis: &LogDiagnosis) -> Diagnosis {
    let error = &diagnosis.root_cause;
    let DiagnosisText { summary, hint } = write_text(job, diagnosis, Visibility::Private);
    let commands = error.variant.map_or(&error.entry.commands, |variant| &variant.commands);
    Diagnosis {
        link: error.entry.link.clone(),
        evidence: Some(error.evidence.clone()),
        location: error.location.clone().or_else(|| diagnosis.consequence.as_ref()?.location.clone()),
        findings: list_findings(diagnosis),
        commands: commands.iter().filter_map(|command| fill_command(command, &error.values)).collect(),
        public: Some(write_text(job, diagnosis, Visibility::Public)),
        ..Diagnosis::new(error.get_cause(), summary, hint)
    }
}

fn write_text(job: &Job, diagnosis: &LogDiagnosis, visibility: Visibility) -> DiagnosisText {
    let error = &diagnosis.root_cause;
    let values = select_values(error, visibility);
    let mut sentences = vec![format!("{}.", write_headline(error, visibility))];
    let (_, explanation) = split_headline(get_summary_template(error));
    if !explanation.is_empty() {
        sentences.push(fill_sentence(explanation, &values));
    }
    if let Some(consequence) = &diagnosis.consequence
        && write_headline(consequence, visibility) != write_headline(error, visibility)
    {
        sentences.push(format!("That probably led to the later error: {}.", write_headline(consequence, visibility)));
    }
    if error.is_workflow_step {
        sentences.push("This happened in a step of the workflow.".into());
    }
    let mut hint = fill_sentence(error.variant.map_or(&error.entry.hint, |variant| &variant.hint), &values);
    if job.state == State::Completed {
        hint += " The script still exited 0; `set -e` makes it stop at the first failure.";
    }
    DiagnosisText { summary: sentences.join(" "), hint }
}

fn select_values(error: &ExtractedError, visibility: Visibility) -> TemplateValues {
    match visibility {
        Visibility::Private => error.values.clone(),
        Visibility::Public => TemplateValues::new(),
    }
}

fn get_summary_template<'a>(error: &ExtractedError<'a>) -> &'a str {
    error.variant.and_then(|variant| variant.summary.as_deref()).unwrap_or(&error.entry.summary)
}

/// The summary's first sentence, with the program's own message and the location for the job's owner.
fn write_headline(error: &ExtractedError, visibility: Visibility) -> String {
    let (template, _) = split_headline(get_summary_template(error));
    let mut headline = fill_sentence(template, &select_values(error, visibility));
    if visibility == Visibility::Public || error.entry.has_site_summary {
        return headline;
    }
    let has_value = list_placeholders(template).any(|name| error.values.contains_key(name));
    if !has_value
        && needs_message(error)
        && let Some(message) = error.values.get("message")
    {
        headline += &format!(": {}", quote_code(message));
    }
    match &error.location {
        Some(location) if location.is_batch_script_copy() => {
            format!("{headline} (line {} of the job script)", location.line)
        }
        Some(location) if headline.contains(&location.format_short()) => headline,
        Some(location) if headline.ends_with('`') => format!("{headline} at {}", quote_code(&location.format_short())),
        Some(location) => format!("{headline} (at {})", quote_code(&location.format_short())),
        None => headline,
    }
}

/// Messages about signals and exhausted resources add nothing to the entry's summary.
fn needs_message(error: &ExtractedError) -> bool {
    use Cause::*;
    match error.get_cause() {
        OutOfMemory | GpuOutOfMemory | DiskFull | TimeLimit | Cancelled | Preempted | NodeFailure => false,
        Crash => error.entry.general,
        _ => error.rank != Rank::Secondary || error.entry.general,
    }
}

fn list_findings(diagnosis: &LogDiagnosis) -> Vec<Finding> {
    let error = &diagnosis.root_cause;
    let mut findings = Vec::new();
    let is_message_cut = error.values.get("message").is_some_and(|start| start != error.message.trim_end_matches('.'));
    let is_in_evidence = error.evidence.text.contains(quote_code(&error.message).trim_matches(['`', '…']));
    if is_message_cut && !is_in_evidence && needs_message(error) {
        let text = format!("The whole message is {}.", quote_code(&error.message));
        findings.push(Finding { kind: FindingKind::Message, text });
    }
    // A specific entry's hint already covers the program's advice.
    if let Some(suggestion) = &error.suggestion
        && !error.entry.is_program_specific()
    {
        let text = format!("The program suggests {}.", quote_code(suggestion.trim_end_matches('.')));
        findings.push(Finding { kind: FindingKind::Message, text });
    }
    // A `raise` statement only repeats the message.
    if let (Some(location), Some(source)) = (&error.location, error.values.get("source"))
        && !source.starts_with("raise ")
    {
        let text = format!("Line {} of {} is {}.", location.line, quote_code(&location.file), quote_code(source));
        findings.push(Finding { kind: FindingKind::Source, text });
    }
    if let Some(earlier) = &diagnosis.earlier_error {
        let text = format!("An earlier error may have contributed. {}.", write_headline(earlier, Visibility::Private));
        findings.push(Finding { kind: FindingKind::EarlierError, text });
    }
    findings
}
