//! A command or click, independent of its chat service.

use super::reply::Reply;
use crate::model::{Seconds, Timestamp};
use crate::notify::{ButtonAction, SendError};
use crate::render::Renderer;
use crate::service::JobTarget;
use crate::store::chat::ChatAccount;

/// An older request may no longer be what its sender wants.
const MAX_ACTION_AGE: Seconds = Seconds::minutes(2);

pub struct Request {
    /// The same for each delivery of this request.
    pub id: String,
    pub account: ChatAccount,
    pub service_name: &'static str,
    pub sent_at: SentTime,
    pub conversation: Box<dyn Conversation>,
}

/// By the system's clock, since it is compared with the chat service's.
#[derive(Clone, Copy)]
pub struct SentTime(Timestamp);

impl SentTime {
    /// Without the service's `unix_seconds`, it is the time of arrival.
    pub fn new(unix_seconds: Option<i64>) -> Self {
        let now = Timestamp::from(jiff::Timestamp::now());
        Self(unix_seconds.map_or(now, |seconds| Timestamp::from_unix(seconds.clamp(0, now.as_unix()))))
    }

    pub fn is_too_old_for_action(self) -> bool {
        Timestamp::from(jiff::Timestamp::now()) - self.0 > MAX_ACTION_AGE
    }
}

#[derive(Clone)]
pub enum Input {
    Text {
        text: String,
        /// The job in whose thread it was posted.
        thread_job: Option<JobTarget>,
        /// False in a channel, where people also write to each other.
        is_addressed_to_bot: bool,
    },
    Click {
        action: ButtonAction,
        value: String,
    },
}

#[async_trait::async_trait]
pub trait Conversation: Send + Sync {
    /// Returns `None` if the request does not concern the bot.
    async fn read_input(&mut self) -> Option<Input>;

    /// Only [`Reply::get_public_result`] may be shown to anyone but the sender.
    async fn send_reply(&self, reply: &Reply, renderer: &Renderer) -> Result<(), SendError>;
}
