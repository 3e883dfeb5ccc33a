//! A notifier's bot that also receives commands.

use super::mattermost::Mattermost;
use super::slack::Slack;
use super::{ChatService, ChatTarget};
use crate::notify::secret::resolve_secret;
use crate::notify::{SendError, Transport};
use crate::render::{Document, Renderer};
use crate::util::text::compute_fingerprint;
use serde_json::Value;
use std::sync::Arc;

#[derive(Clone)]
pub enum Bot {
    Slack(Arc<Slack>),
    Mattermost(Arc<Mattermost>),
}

impl Bot {
    pub const MATTERMOST_NAME: &str = "Mattermost";

    pub fn get_service_name(&self) -> &'static str {
        match self {
            Self::Slack(_) => "Slack",
            Self::Mattermost(_) => Self::MATTERMOST_NAME,
        }
    }

    /// Equal for all notifiers with the same URL and token.
    pub fn get_key(&self) -> String {
        self.get_target().map(|target| target.compute_bot_key()).unwrap_or_default()
    }

    /// Identifies the server, within which account ids are unique. It stays the same when a token is rotated.
    pub fn get_server_key(&self) -> String {
        let target = self.get_target().map(|target| ChatTarget::from_url(target.url));
        target.map(|target| target.compute_bot_key()).unwrap_or_default()
    }

    /// Changes whenever the connection must be opened again.
    pub fn get_connection_key(&self) -> String {
        let app_token = match self {
            Self::Slack(slack) => slack.get_command_secret().and_then(|secret| resolve_secret(secret).ok()),
            Self::Mattermost(_) => None,
        };
        compute_fingerprint(&[self.get_key().as_bytes(), app_token.unwrap_or_default().as_bytes()])
    }

    /// Opens no WebSocket, because a second connection would take a share of the watcher's commands.
    pub async fn check_token(&self, transport: &Transport) -> Result<(), SendError> {
        match self {
            Self::Slack(slack) => slack.fetch_socket_url(transport).await.map(drop),
            Self::Mattermost(mattermost) => mattermost.get_client(transport)?.fetch_bot_id().await.map(drop),
        }
    }

    /// Returns `None` if `document` exceeds the service's size limit.
    pub fn render_body(&self, document: &Document, renderer: &Renderer) -> Option<Value> {
        match self {
            Self::Slack(slack) => slack.build_body(&renderer.render_layout(Slack::TEMPLATE, document), document),
            Self::Mattermost(mattermost) => {
                mattermost.build_body(&renderer.render_layout(Mattermost::TEMPLATE, document), document)
            }
        }
    }

    /// `line` is in the backtick convention.
    pub fn render_plain_body(&self, line: &str) -> Value {
        match self {
            Self::Slack(slack) => slack.build_plain_body(line),
            Self::Mattermost(mattermost) => mattermost.build_plain_body(line),
        }
    }

    fn get_target(&self) -> Option<ChatTarget<'_>> {
        match self {
            Self::Slack(slack) => slack.get_target().ok(),
            Self::Mattermost(mattermost) => mattermost.get_target().ok(),
        }
    }
}

impl ChatTarget<'_> {
    pub(super) fn compute_bot_key(&self) -> String {
        let url = self.url.get_url().map(String::from).unwrap_or_default();
        let mut parts = vec![url.trim_end_matches('/').as_bytes()];
        parts.extend(self.secrets.iter().map(|secret| resolve_secret(secret).unwrap_or_default().as_bytes()));
        compute_fingerprint(&parts)
    }
}
