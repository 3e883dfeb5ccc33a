//! Builds the headers and MIME parts of an email.

use super::is_message_id;
use crate::notify::{Envelope, SendError};
use crate::render::{Document, shorten_title};
use crate::util::text::{compute_fingerprint, quote_code, sanitize_text};
use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::message::{Mailbox, MessageBuilder, MultiPart};
use lettre::{Address, Message};

const MAX_SUBJECT_LENGTH: usize = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Text and HTML parts.
    Full,
    /// One line of text: the fallback after the full format was rejected.
    Plain,
}

/// A message to one recipient.
pub struct Email {
    pub message: Message,
    pub recipient: Address,
    pub format: Format,
}

impl Email {
    pub fn get_sender(&self) -> Option<&Address> {
        self.message.envelope().from()
    }
}

/// Holds the headers that both formats of an email share.
pub struct EmailBuilder<'a> {
    sender: &'a Mailbox,
    recipient: Address,
    /// Stable across attempts, so that mail clients can deduplicate.
    message_id: String,
    in_reply_to: Option<&'a str>,
}

impl<'a> EmailBuilder<'a> {
    pub fn new(
        Envelope { message, target, thread_id: thread }: Envelope<'a>,
        sender: &'a Mailbox,
    ) -> Result<Self, SendError> {
        let recipient = target
            .parse()
            .map_err(|_| SendError::DestinationRejected(format!("{} is not a mail address", quote_code(target))))?;
        let local_part = compute_fingerprint(&[message.id.as_bytes(), target.as_bytes()]);
        let message_id = format!("<{local_part}@{}>", sender.email.domain());
        Ok(Self { sender, recipient, message_id, in_reply_to: thread.filter(|thread| is_message_id(thread)) })
    }

    /// The `Message-ID` of the first email in the thread.
    pub fn get_thread_id(&self) -> &str {
        self.in_reply_to.unwrap_or(&self.message_id)
    }

    pub fn build_full(&self, document: &Document, html: String) -> Result<Email, SendError> {
        let parts = MultiPart::alternative_plain_html(document.to_plain_text(), html);
        self.wrap_message(self.build_headers(&document.title).multipart(parts), Format::Full)
    }

    pub fn build_plain(&self, title: &str, text: String) -> Result<Email, SendError> {
        self.wrap_message(self.build_headers(title).header(ContentType::TEXT_PLAIN).body(text), Format::Plain)
    }

    fn wrap_message(&self, result: Result<Message, lettre::error::Error>, format: Format) -> Result<Email, SendError> {
        let message = result.map_err(|error| SendError::MessageRejected(format!("cannot build the email: {error}")))?;
        Ok(Email { message, recipient: self.recipient.clone(), format })
    }

    fn build_headers(&self, title: &str) -> MessageBuilder {
        let build_header = |name, value: &str| HeaderValue::new(HeaderName::new_from_ascii_str(name), value.into());
        let headers = Message::builder()
            .from(self.sender.clone())
            .to(self.recipient.clone().into())
            .subject(format_subject(title))
            .message_id(Some(self.message_id.clone()))
            // These suppress out-of-office replies.
            .raw_header(build_header("Auto-Submitted", "auto-generated"))
            .raw_header(build_header("X-Auto-Response-Suppress", "All"));
        match self.in_reply_to {
            Some(parent_id) => headers.in_reply_to(parent_id.into()).references(parent_id.into()),
            None => headers,
        }
    }
}

/// Splits `=?`, because a mail client would decode a job name that resembles an RFC 2047 encoded word.
pub fn format_subject(title: &str) -> String {
    shorten_title(&sanitize_text(title).replace('`', "").replace("=?", "= ?"), MAX_SUBJECT_LENGTH)
}
