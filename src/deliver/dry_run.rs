//! Prints messages instead of sending them.

use super::format_destination;
use crate::notify::Notifier;
use crate::render::{Message, Renderer};
use crate::store::{MessageMember, QueuedMessage};
use crate::util::text::{format_count, sanitize_text};
use foldhash::HashSet;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

#[derive(Default)]
struct Totals {
    message_count: usize,
    events: HashSet<i64>,
    destinations: HashSet<i64>,
}

#[derive(Default)]
pub(super) struct DryRunPrinter(Mutex<Totals>);

impl DryRunPrinter {
    pub fn print_message(&self, queued: &QueuedMessage, members: &[MessageMember], text: &str) {
        let mut totals = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        totals.message_count += 1;
        totals.events.extend(members.iter().map(|member| member.event));
        totals.destinations.insert(queued.queue.destination);
        let destination = format_destination(&queued.route.notifier, &queued.route.target);
        let _ = writeln!(
            anstream::stdout().lock(),
            "Would send to {}:\n{}\n",
            sanitize_text(&destination),
            text.trim_end()
        );
    }

    pub fn print_totals(&self) {
        let totals = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Without rules, stdout has the events as JSON lines.
        let _ = if totals.message_count == 0 {
            writeln!(std::io::stderr(), "Dry run: no messages would be sent.")
        } else {
            writeln!(
                std::io::stdout(),
                "Dry run: {} about {} would be sent to {}.",
                format_count(totals.message_count, "message"),
                format_count(totals.events.len(), "event"),
                format_count(totals.destinations.len(), "destination")
            )
        };
    }
}

/// The previews of chat and webhook notifiers are markup and JSON, so those messages are rendered for a terminal.
pub(super) fn render_text(message: &Message, notifier: &dyn Notifier, renderer: &Renderer) -> String {
    if notifier.is_mail() { notifier.render_preview(message, renderer) } else { renderer.render_terminal_text(message) }
}
