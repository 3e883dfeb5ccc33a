//! The variables of message templates, which docs/templates.md lists.
//!
//! A plain string is user input, and is written between backticks. A safe string is trusted, and is written verbatim.

mod event;
mod grammar;
mod stats;

use super::{Detail, Message, RenderOptions, Style, markup};
use crate::model::{Job, VisibleEvent};
use event::EventView;
use minijinja::Value;
use minijinja::value::Object;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::sync::Arc;

pub fn build_variables(message: &Message, options: RenderOptions, style: &Arc<Style>) -> Value {
    let (form_variables, cluster) = match (&message.stats, message.get_single_event()) {
        (None, Some(event)) => (EventView::create_value(event, options.detail), event.job.cluster.as_deref()),
        (Some(stats), _) => (stats::build_variables(message, stats, options.detail, style), stats.cluster.as_str()),
        (None, None) => (Value::UNDEFINED, None),
    };
    let cluster = match (cluster, style.cluster.as_deref()) {
        (Some(recorded), site) if Some(recorded) != site => recorded.into(),
        (_, site) => site.map(to_trusted_value).into(),
    };
    let first_event = message.events.first().cloned();
    Value::from_object(MessageView {
        form_variables,
        cluster,
        first_event,
        options,
        is_test: message.is_test,
        style: style.clone(),
    })
}

/// Values are computed lazily, because most are never used and a webhook renders thousands of events a second.
#[derive(Debug)]
struct MessageView {
    /// The variables of this form of message.
    form_variables: Value,
    cluster: Value,
    first_event: Option<Arc<VisibleEvent>>,
    options: RenderOptions,
    is_test: bool,
    style: Arc<Style>,
}

impl Object for MessageView {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        Some(match key {
            "cluster" => self.cluster.clone(),
            "detail" => (self.options.detail as u8).into(),
            "to_owner" => self.options.is_owner.into(),
            "test" => self.is_test.into(),
            "footer" => self.style.footer.as_deref().map(to_trusted_value).into(),
            "job_url" => self.first_event.as_ref().and_then(|event| format_job_url(&event.job, &self.style)).into(),
            _ => return self.form_variables.as_object()?.get_value_by_str(key),
        })
    }
}

fn format_job_url(job: &Job, style: &Style) -> Option<Value> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let mut url = style.job_url.clone()?;
    let id = Some(&job.id).filter(|id| !id.is_empty());
    for (field, value) in
        [("{id}", id), ("{user}", job.user.as_ref()), ("{cluster}", job.cluster.as_ref().or(style.cluster.as_ref()))]
    {
        if url.contains(field) {
            url = url.replace(field, &utf8_percent_encode(value?, RESERVED).to_string());
        }
    }
    Some(format_url(&url))
}

fn format_url(url: &str) -> Value {
    to_trusted_value(&url.trim().replace(' ', "%20"))
}

/// Marks generated text, which follows the backtick convention, as safe.
fn to_trusted_value(text: &str) -> Value {
    Value::from_safe_string(markup::truncate_sentence(text, 2_000))
}

/// A well-formed `label` is written without backticks.
fn format_job_id(label: &str) -> Value {
    let is_plain = label.len() <= 40 && label.bytes().all(|b| b.is_ascii_digit() || b"_+-,:%[]".contains(&b));
    if is_plain && label.starts_with(|c: char| c.is_ascii_digit()) || label.is_empty() {
        Value::from_safe_string(label.into())
    } else {
        crate::util::text::truncate_text(label, 40).into()
    }
}

/// Returns the maximum number of characters of a quoted log line.
fn get_max_line_length(detail: Detail) -> usize {
    match detail {
        Detail::Full => 1_000,
        Detail::Chat | Detail::Short => 400,
        Detail::Minimal => 160,
    }
}
