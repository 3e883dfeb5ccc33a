//! One attempt to send one message.

use super::content::load_message;
use super::dry_run::{DryRunPrinter, render_text};
use super::resolve::{Resolution, RouteChange, describe_removed};
use super::state::{AttemptResult, SendRecord, SendRequest};
use crate::context::AppContext;
use crate::model::{Text, Visibility, format_text};
use crate::notify::{self, DeliveryMode, Envelope, Fallback, Notifier, Receipt, SendError, Transport};
use crate::render::{Message, MessageKind};
use crate::store::{self, Durability, MessageForm, QueuedMessage, ReadClass};
use crate::subscription::Subscriptions;
use std::sync::Arc;
use std::time::Duration;

/// The dependencies of a send. A reload replaces it.
pub struct Sender {
    pub context: Arc<AppContext>,
    /// `None` in a dry run, which prints instead.
    pub transport: Option<Transport>,
    pub subscriptions: Arc<Subscriptions>,
    pub store: store::SharedStore,
}

impl Sender {
    pub(super) async fn attempt_send(&self, request: &mut SendRequest, printer: &DryRunPrinter) -> AttemptResult {
        if !request.merged.is_empty() {
            self.commit_merge(request).await;
        }
        self.send_message(&mut request.message, printer).await.unwrap_or_else(|error| AttemptResult::Transient {
            reason: format!("cannot use the store: {error}"),
            retry_after: None,
        })
    }

    /// Retries until it succeeds, since the merged messages have left their queue.
    async fn commit_merge(&self, request: &SendRequest) {
        loop {
            let summary = request.message.seq;
            let others = request.merged.clone();
            let merge = move |writer: &store::StoreWriter| writer.merge_messages(summary, &others);
            let Err(error) = self.store.run_exclusive(|store| store.write_transaction(Durability::Full, merge)).await
            else {
                return;
            };
            tracing::warn!("cannot write to the store: {error}");
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }

    async fn send_message(&self, queued: &mut QueuedMessage, printer: &DryRunPrinter) -> store::Result<AttemptResult> {
        let cached_event = queued.cached_event.take();
        let route = &queued.route;
        let seq = queued.seq;
        if cached_event.is_none() {
            let digest_owner = if queued.form == MessageForm::Digest { queued.owner.clone() } else { None };
            self.subscriptions.refresh_users(route.defined_by.clone().or(digest_owner), &self.context.config).await;
        }
        if self.is_unsubscribed(queued) {
            return Ok(skip_send("dropped, since its owner had unsubscribed"));
        }
        let notifier = match self.resolve_route(route) {
            Resolution::Unchanged(notifier) => notifier,
            Resolution::Moved(_) => return Ok(AttemptResult::StaleRoute),
            Resolution::Removed => return Ok(AttemptResult::Rejected(describe_removed(route))),
        };
        let message = match cached_event.map(|cached| *cached) {
            Some((event, visibility)) => {
                Message::new(queued.id.clone(), MessageKind::Single, std::iter::once(event.with_visibility(visibility)))
            }
            None => {
                let now = self.context.clock.now();
                let class = if queued.form == MessageForm::Single { ReadClass::Short } else { ReadClass::Bulk };
                self.store.read(class, move |store| load_message(store, seq, now)).await?
            }
        };
        let Some(transport) = &self.transport else {
            let members = self.store.read(ReadClass::Bulk, move |store| store.list_members(seq)).await?;
            printer.print_message(queued, &members, &render_text(&message, &*notifier, &self.context.renderer));
            return Ok(AttemptResult::Sent { receipt: SendRecord::default(), min_interval: Duration::ZERO });
        };
        let thread_root = self.load_thread_root(queued).await?;
        let envelope = Envelope { message: &message, target: &route.target, thread_id: thread_root.as_deref() };
        Ok(match notifier.send_message(envelope, transport).await {
            Ok(Receipt { thread_id: thread, fallback }) => {
                let fallback = if route.is_mail_fallback { Some(Fallback::SentByMail) } else { fallback };
                let receipt = SendRecord { thread_root: thread, note: fallback.map(Fallback::as_str) };
                AttemptResult::Sent { receipt, min_interval: get_min_interval(&*notifier) }
            }
            Err(SendError::Transient { reason, retry_after }) => AttemptResult::Transient { reason, retry_after },
            Err(SendError::MessageRejected(reason)) => AttemptResult::Rejected(reason),
            Err(SendError::DestinationRejected(reason)) if notifier.is_mail() => AttemptResult::MailboxRefused(reason),
            Err(SendError::DestinationRejected(reason)) => AttemptResult::Refused(reason),
            Err(SendError::UserNotFound) => self.fall_back_to_mail(queued).await?,
        })
    }

    async fn load_thread_root(&self, queued: &QueuedMessage) -> store::Result<Option<String>> {
        let destination = queued.queue.destination;
        match queued.thread.clone() {
            Some(thread) if !queued.is_machine_readable => {
                self.store.read(ReadClass::Short, move |store| store.get_thread_root(destination, &thread)).await
            }
            _ => Ok(None),
        }
    }

    /// Moves a direct message that the service cannot deliver to its user's mail queue.
    async fn fall_back_to_mail(&self, queued: &QueuedMessage) -> store::Result<AttemptResult> {
        let mail = notify::build_owner_notifier();
        let recipients = self.list_recipients(&*mail, &queued.route);
        if recipients.is_empty() {
            return Ok(AttemptResult::Rejected("the user has no chat account, and no mail address".into()));
        }
        let redirect = RouteChange {
            recipients,
            scope: crate::config::get_queue_scope(&*mail, None),
            max_visibility: Visibility::Private,
        };
        let seq = queued.seq;
        let now = self.context.clock.now();
        let move_message = move |writer: &store::StoreWriter| {
            let Some(queue) = redirect.move_message(writer, seq, now)? else {
                return Ok(skip_send(Fallback::CoveredByMail.as_str()));
            };
            writer.mark_mail_fallback(seq)?;
            Ok(AttemptResult::Moved { queue })
        };
        self.store.run_exclusive(|store| store.write_transaction(Durability::Lazy, move_message)).await
    }
}

fn skip_send(note: &'static str) -> AttemptResult {
    AttemptResult::Sent { receipt: SendRecord { thread_root: None, note: Some(note) }, min_interval: Duration::ZERO }
}

fn get_min_interval(notifier: &dyn Notifier) -> Duration {
    if let DeliveryMode::Human { send_interval } = notifier.get_delivery_mode() {
        send_interval
    } else {
        Duration::ZERO
    }
}

/// `owner (alice@example.org)`, or `ops`.
pub fn format_destination(notifier: &str, target: &str) -> Text {
    if target.is_empty() { notifier.into() } else { format_text!("{notifier} ({target})") }
}
