//! Mattermost, through an incoming webhook or as a bot.

mod bot;
mod interactive;
mod webhook;

pub use interactive::NewPost;

use super::{Bot, ChatService, ChatSettingsError, ChatTarget, Post, count_utf16_units};
use crate::notify::secret::Endpoint;
use crate::notify::{SendError, Transport};
use crate::render::{Document, Markup};
use crate::util::secret::Secret;
use bot::{BotCache, BotClient};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

/// The limit of older database schemas. A webhook splits longer text, even inside a code block.
const MAX_TEXT_LENGTH: usize = 4_000;
/// Room for the line that explains a post's reactions, or for their result.
const LEGEND_LENGTH: usize = 250;

/// Mattermost, through an incoming webhook or as a bot.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mattermost {
    /// An incoming webhook.
    webhook_url: Option<Endpoint>,
    /// For a bot: the server's URL, including any sub-path.
    url: Option<Endpoint>,
    /// A bot token or personal access token, with `url`. A bot keeps each job's messages in one thread.
    token: Option<Secret>,
    /// A channel's name as in its URL, or `@user`. A bot also accepts `team/channel` or a channel's id.
    channel: Option<String>,
    /// Sends a direct message to each job's owner, looked up by mail address or user name. Falls back to mail for an unknown user.
    #[serde(default)]
    direct: bool,
    /// For a bot: receives commands and reactions. Without `channel`, it implies `direct`.
    #[serde(default)]
    commands: bool,
    #[serde(skip)]
    bot_cache: BotCache,
}

impl Mattermost {
    pub fn get_client<'a>(&'a self, transport: &'a Transport) -> Result<BotClient<'a>, SendError> {
        let (url, token) = (self.url.as_ref().zip(self.token.as_ref()))
            .ok_or_else(|| SendError::from_transient("a bot needs `url` and `token`"))?;
        Ok(BotClient { url, token, cache: &self.bot_cache, transport })
    }

    fn is_direct(&self) -> bool {
        self.direct || (self.commands && self.channel.is_none())
    }

    fn get_channel(&self) -> Option<&str> {
        self.channel.as_deref().map(|channel| channel.trim_start_matches(['#', '~']))
    }
}

impl ChatService for Mattermost {
    const TEMPLATE: &str = "mattermost.md";
    const SEND_INTERVAL: Duration = Duration::from_millis(200);

    fn get_target(&self) -> Result<ChatTarget<'_>, ChatSettingsError> {
        if self.direct && self.channel.is_some() {
            return Err(ChatSettingsError::Conflict("`channel`", "`direct = true`"));
        }
        let (url, secrets) = match (&self.webhook_url, &self.url, &self.token) {
            (Some(_), None, None) if self.commands => return Err(ChatSettingsError::CommandsWithoutBot("`commands`")),
            (Some(url), None, None) => (url, Vec::new()),
            (Some(_), ..) => return Err(ChatSettingsError::Conflict("`webhook_url`,", "`url` and `token`")),
            (None, Some(url), Some(token)) if self.is_direct() || self.channel.is_some() => (url, vec![token]),
            (None, Some(_), Some(_)) => return Err(ChatSettingsError::MissingChannel),
            (None, ..) => {
                let keys = "`webhook_url`, or the site's `url`, a bot's `token` and a `channel`";
                return Err(ChatSettingsError::Missing(keys));
            }
        };
        Ok(ChatTarget { url, secrets, channel: self.get_channel().unwrap_or_default(), is_direct: self.is_direct() })
    }

    fn build_body(&self, rendered: &str, _: &Document) -> Option<Value> {
        let reserved_length = if self.commands { LEGEND_LENGTH } else { 0 };
        (count_utf16_units(rendered) + reserved_length <= MAX_TEXT_LENGTH).then(|| rendered.trim_end().into())
    }

    fn build_plain_body(&self, line: &str) -> Value {
        Markup::Markdown.format_sentence(line).into()
    }

    async fn post_message(&self, post: Post<'_>) -> Result<Option<String>, SendError> {
        let text = post.body.as_str().unwrap_or_default();
        let result = match &self.webhook_url {
            Some(url) if self.direct => webhook::post_direct_message(url, text, &post).await.map(|()| None),
            Some(url) => webhook::post_to_channel(url, self.get_channel(), text, &post).await.map(|()| None),
            None => self.get_client(post.transport)?.post_message(self.get_channel(), text, &post).await,
        };
        // HTTP 400 means either an invalid message or an invalid target. The plain format rules out the former.
        match result {
            Err(SendError::MessageRejected(_)) if post.is_plain && self.is_direct() => Err(SendError::UserNotFound),
            Err(SendError::MessageRejected(reason)) if post.is_plain => Err(SendError::DestinationRejected(format!(
                "{reason}: the webhook, channel or user does not exist, or is archived"
            ))),
            result => result,
        }
    }

    fn into_bot(self: Arc<Self>) -> Option<Bot> {
        self.commands.then_some(Bot::Mattermost(self))
    }
}
