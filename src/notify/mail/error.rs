//! SMTP errors, and their attribution to the session, the sender, the recipient or the message.
//!
//! The command that failed does not identify the cause: Postfix defers HELO and sender checks to `RCPT`, and hosted
//! relays report sender quotas after the message body. The enhanced status code and the reply text are used as well.

use crate::util::text::compile_regex;
use regex::Regex;
use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

/// The step of an SMTP session at which an error occurred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SmtpStage {
    Connect,
    Auth,
    MailFrom,
    RcptTo,
    Data,
}

/// What an error applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorScope {
    /// The connection, the client host or the credentials.
    Session,
    Sender,
    Recipient,
    Message,
    /// The reply does not identify its cause.
    Unknown,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum SmtpCause {
    #[error(transparent)]
    SmtpReply(SmtpReply),
    #[error("no response within {} s", .0.as_secs())]
    Timeout(Duration),
    /// A network, TLS or protocol error.
    #[error("{0}")]
    Transport(String),
}

#[derive(Clone, Debug, thiserror::Error)]
pub struct SmtpError {
    pub stage: SmtpStage,
    pub cause: SmtpCause,
}

impl SmtpError {
    fn get_reply(&self) -> Option<&SmtpReply> {
        match &self.cause {
            SmtpCause::SmtpReply(reply) => Some(reply),
            SmtpCause::Timeout(_) | SmtpCause::Transport(_) => None,
        }
    }

    pub fn get_scope(&self) -> ErrorScope {
        match (self.stage, self.get_reply()) {
            (SmtpStage::Connect | SmtpStage::Auth, _) | (_, None) => ErrorScope::Session,
            (_, Some(reply)) if reply.is_about_session() => ErrorScope::Session,
            (SmtpStage::MailFrom, _) => ErrorScope::Sender,
            (SmtpStage::RcptTo, Some(reply)) => reply.classify_at_rcpt(),
            (SmtpStage::Data, Some(reply)) => reply.classify_at_data(),
        }
    }

    pub fn is_permanent(&self) -> bool {
        self.get_reply().is_some_and(|reply| reply.code >= 500)
    }

    pub fn is_rate_limit(&self) -> bool {
        let is_about_mailbox = self.get_scope() == ErrorScope::Recipient;
        !is_about_mailbox
            && self.get_reply().is_some_and(|reply| reply.code < 500 && reply.matches_pattern(&RATE_LIMIT))
    }

    /// Whether the connection is unusable after this error.
    pub fn closes_connection(&self) -> bool {
        self.get_reply().is_none_or(|reply| reply.code == 421 || reply.matches_pattern(&SESSION_LIMIT))
    }

    /// Whether the relay may have accepted the message despite this error.
    pub fn may_be_delivered(&self) -> bool {
        self.stage == SmtpStage::Data && self.get_reply().is_none()
    }
}

impl fmt::Display for SmtpError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let summary = match (self.stage, self.get_reply()) {
            (SmtpStage::Connect, None) => "cannot connect to the SMTP relay",
            (SmtpStage::Auth, _) => "cannot log in to the SMTP relay",
            (_, None) => "the connection to the SMTP relay failed",
            (_, Some(reply)) if reply.code == 530 => "the SMTP relay requires TLS or a login",
            _ if self.is_rate_limit() => "the SMTP relay is rate limiting",
            (stage, _) => match (self.get_scope(), stage) {
                (ErrorScope::Session, _) => "the SMTP relay refused this host or session",
                (ErrorScope::Sender, _) => "the SMTP relay refused the sender",
                (ErrorScope::Recipient, _) | (ErrorScope::Unknown, SmtpStage::RcptTo) => {
                    "the SMTP relay refused the recipient"
                }
                (ErrorScope::Message | ErrorScope::Unknown, _) => "the SMTP relay refused the message",
            },
        };
        write!(formatter, "{summary}: {}", self.cause)
    }
}

macro_rules! define_patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:literal;)*) => {$(
        $(#[$doc])*
        static $name: LazyLock<Regex> =
            LazyLock::new(|| compile_regex(concat!("(?x-u)", $pattern)));
    )*};
}

// These match lowercase text. Enhanced status codes (RFC 3463) are anchored, because they start the text.
define_patterns! {
    SESSION_LIMIT = r"\b(per|this|one|single|same|current)[\s-](smtp\s)?(session|connection)\b
        | \b(session|connection)\s(message\s|mail\s)?limit | \breconnect | \btoo\smany\serrors";
    CLIENT = r"^[45]\.7\.25\b | \b(helo|ehlo|starttls|client\shost|your\s(ip|host)|blocked\susing)\b
        | \bauthentication\s(is\s)?required | \bnot\sauthenticated";
    SENDER = r"^([45]\.1\.[78]|5\.4\.5|[45]\.7\.(2[0-46-7]|60)|5\.2\.252)\b | \bsender | \bsend\s?as | \bmail\sfrom\b
        | \bfrom\s(address|header|domain) | \b(sending|submission|relay|outbound|daily|hourly)\s?(quota|limit)
        | \b(spf|dkim|dmarc)\b | \bnot\sverified | \boutboundspam | \bsubmission\.exception:quota";
    MAILBOX = r"^[45]\.(1\.([1-46]|10)|2\.[12])\b | \bmailbox | \b(no\ssuch|unknown|invalid)\s(user|recipient|address)
        | \b(user|recipient|address)\s(is\s)?(unknown|not\sfound) | \bunroute?able\saddress";
    CONTENT = r"^[45]\.(6\.[0-9]+|3\.4|2\.3)\b | \b(spam|virus|malware|phish|content|attachment|header|malformed|size)
        | \btoo\s(big|large|long) | \bmessagesize";
    RATE_LIMIT = r"^4\.7\.28\b | \b(rate|throttl|busy|slow\sdown) | \btoo\s(many|much|fast)";
}

/// Whether the error output of a mail program attributes a failure to the sender or the client host.
pub fn is_sender_error(text: &str) -> bool {
    let text = normalize_text(text);
    SENDER.is_match(&text) || CLIENT.is_match(&text)
}

/// Lowercases `text` and removes addresses and URLs, so that `sender@example.org` does not match a pattern.
fn normalize_text(text: &str) -> String {
    let words = text.split_whitespace().filter(|word| !word.contains('@') && !word.contains("://"));
    words.collect::<Vec<_>>().join(" ").to_lowercase()
}

/// A 4xx or 5xx reply.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", crate::util::text::quote_code(&format!("{} {}", self.code, self.text)))]
pub struct SmtpReply {
    pub code: u16,
    /// All lines of the reply, joined, with credentials redacted.
    pub text: String,
}

impl SmtpReply {
    fn matches_pattern(&self, pattern: &Regex) -> bool {
        pattern.is_match(&normalize_text(&self.text))
    }

    fn is_about_session(&self) -> bool {
        matches!(self.code, 421 | 530..=539) || self.matches_pattern(&SESSION_LIMIT) || self.matches_pattern(&CLIENT)
    }

    fn classify_at_rcpt(&self) -> ErrorScope {
        // Postfix uses this prefix both for a recipient's own sender restrictions and for a policy service's decision.
        let names_recipient = self.text.contains("Recipient address rejected");
        match (self.matches_pattern(&SENDER), self.matches_pattern(&MAILBOX)) {
            (true, _) if !names_recipient => ErrorScope::Sender,
            (false, true) => ErrorScope::Recipient,
            _ => ErrorScope::Unknown,
        }
    }

    fn classify_at_data(&self) -> ErrorScope {
        if self.matches_pattern(&SENDER) {
            ErrorScope::Sender
        } else if self.matches_pattern(&CONTENT) {
            ErrorScope::Message
        } else if self.matches_pattern(&MAILBOX) {
            ErrorScope::Recipient
        } else {
            ErrorScope::Unknown
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_error(stage: SmtpStage, line: &str) -> SmtpError {
        let (code, text) = line.split_once(' ').unwrap();
        SmtpError { stage, cause: SmtpCause::SmtpReply(SmtpReply { code: code.parse().unwrap(), text: text.into() }) }
    }

    #[test]
    fn rcpt_replies_are_attributed_by_status_and_text() {
        for (line, expected) in [
            ("504 5.5.2 <login1>: Helo command rejected: need fully-qualified hostname", ErrorScope::Session),
            ("554 5.7.1 <unknown[10.0.0.1]>: Client host rejected: Access denied", ErrorScope::Session),
            ("452 4.5.3 Too many recipients in this session", ErrorScope::Session),
            ("550 5.1.0 <a@x.org>: Sender address rejected: User unknown in local recipient table", ErrorScope::Sender),
            ("550 Sender verify failed", ErrorScope::Sender),
            ("550 5.1.1 <sender@x.org>: Recipient address rejected: User unknown", ErrorScope::Recipient),
            ("550 5.1.1 <helo@x.org>... no such user", ErrorScope::Recipient),
            ("452 4.2.2 over quota", ErrorScope::Recipient),
            ("554 5.7.1 <a@x.org>: Recipient address rejected: sender is not a member", ErrorScope::Unknown),
            ("554 5.7.1 <a@x.org>: Relay access denied", ErrorScope::Unknown),
        ] {
            assert_eq!(parse_error(SmtpStage::RcptTo, line).get_scope(), expected, "{line}");
        }
    }

    #[test]
    fn data_replies_are_attributed_by_status_and_text() {
        for (line, expected) in [
            ("554 too many messages in this connection", ErrorScope::Session),
            ("550 5.4.5 Daily limit reached", ErrorScope::Sender),
            ("550 5.7.60 Client does not have permissions to send as this sender", ErrorScope::Sender),
            ("554 Message rejected: Email address is not verified", ErrorScope::Sender),
            ("552 5.2.2 Mailbox full", ErrorScope::Recipient),
            ("552 5.3.4 Error: message file too big", ErrorScope::Message),
            ("554 5.7.1 Rejected as spam", ErrorScope::Message),
            ("554 Transaction failed", ErrorScope::Unknown),
        ] {
            assert_eq!(parse_error(SmtpStage::Data, line).get_scope(), expected, "{line}");
        }
    }

    #[test]
    fn mailbox_limits_are_not_rate_limits() {
        let is_rate_limit = |line| parse_error(SmtpStage::RcptTo, line).is_rate_limit();
        assert!(is_rate_limit("451 4.7.1 rate limit exceeded"));
        assert!(!is_rate_limit("450 4.2.1 this user receives mail at too high a rate"));
        assert!(!is_rate_limit("451 4.7.1 <busy@x.org>: greylisted"));
    }

    #[test]
    fn reply_text_is_quoted_as_untrusted() {
        let error = parse_error(SmtpStage::RcptTo, "550 5.1.1 `@all`\x1b[2J");
        assert_eq!(error.to_string(), "the SMTP relay refused the recipient: `550 5.1.1 '@all'`");
    }
}
