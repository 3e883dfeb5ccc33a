//! Finds the post that a request refers to, and replies by direct message, since a bot may not post ephemeral ones.

use super::payload::{MattermostRequest, Origin};
use crate::chat::buttons::decode_target;
use crate::chat::connection::Connection;
use crate::chat::reply::Reply;
use crate::chat::request::{Conversation, Input};
use crate::notify::{Controls, Mattermost, NewPost, PostRecord, SendError};
use crate::render::Renderer;
use crate::store::ReadClass;
use crate::store::chat::RecordKind;
use crate::util::text::compute_fingerprint;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

/// A post is stored only after the server has shown it, so a request can arrive first.
const LOOKUP_DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_millis(200), Duration::from_millis(800)];

pub struct MattermostConversation {
    connection: Arc<Connection>,
    mattermost: Arc<Mattermost>,
    request: MattermostRequest,
    /// The post that was reacted to.
    post: Option<PostRecord>,
}

#[async_trait::async_trait]
impl Conversation for MattermostConversation {
    async fn read_input(&mut self) -> Option<Input> {
        match &self.request.origin {
            Origin::Post { text, root_id, is_direct } => {
                let root = if root_id.is_empty() { None } else { self.find_post(root_id).await };
                let thread_job = root.and_then(|root| decode_target(&root.controls.value));
                let is_request = *is_direct || thread_job.is_some();
                is_request.then(|| Input::Text { text: text.clone(), thread_job, is_addressed_to_bot: *is_direct })
            }
            Origin::Reaction { post_id, action } => {
                let post = self.find_post(post_id).await?;
                post.controls.buttons.iter().find(|button| button.action == *action)?;
                let input = Input::Click { action: *action, value: post.controls.value.clone() };
                self.post = Some(post);
                Some(input)
            }
        }
    }

    async fn send_reply(&self, reply: &Reply, renderer: &Renderer) -> Result<(), SendError> {
        let bot = &self.connection.bot;
        let client = self.mattermost.get_client(&self.connection.transport)?;
        let MattermostRequest { user_id, channel_id, origin, .. } = &self.request;
        let body = reply.render_body(bot, renderer);
        let result = reply.get_public_result();
        let (root_id, public_text) = match (origin, &self.post) {
            (Origin::Post { root_id, is_direct: true, .. }, _) => {
                return self.create_post(channel_id, root_id, &body, reply.controls.as_ref()).await;
            }
            (Origin::Post { root_id, .. }, _) => (root_id, result.or(Some("I replied by direct message."))),
            (Origin::Reaction { .. }, Some(post)) if !post.root_id.is_empty() => (&post.root_id, result),
            (Origin::Reaction { post_id, .. }, _) => (post_id, result),
        };
        if let (Origin::Reaction { action, .. }, Some(post), Some(result)) = (origin, &self.post, result)
            && let Err(error) = client.replace_button(post.clone(), *action, result).await
        {
            tracing::warn!("cannot edit a post to show the result of its reaction: {error}");
        }
        if reply.has_private_text() {
            self.create_post(&client.get_direct_channel(user_id).await?, "", &body, reply.controls.as_ref()).await?;
        }
        match public_text {
            Some(text) => self.create_post(channel_id, root_id, &bot.render_plain_body(text), None).await,
            None => Ok(()),
        }
    }
}

impl MattermostConversation {
    pub fn new(connection: Arc<Connection>, mattermost: Arc<Mattermost>, request: MattermostRequest) -> Self {
        Self { connection, mattermost, request, post: None }
    }

    async fn find_post(&self, post_id: &str) -> Option<PostRecord> {
        let handler = &self.connection.handler;
        for delay in LOOKUP_DELAYS {
            tokio::time::sleep(delay).await;
            let key = post_id.to_owned();
            let now = handler.now();
            if let Ok(Some(post)) = handler
                .store
                .read(ReadClass::Short, move |store| store.find_chat_record(RecordKind::Post, &key, now))
                .await
            {
                return Some(post);
            }
        }
        None
    }

    async fn create_post(
        &self,
        channel_id: &str,
        root_id: &str,
        body: &Value,
        controls: Option<&Controls>,
    ) -> Result<(), SendError> {
        let text = body.as_str().unwrap_or_default();
        let idempotency_key = &compute_fingerprint(&[self.request.id.as_bytes(), text.as_bytes()]);
        let client = self.mattermost.get_client(&self.connection.transport)?;
        client.create_post(NewPost { channel_id, root_id, text, idempotency_key, controls }).await.map(drop)
    }
}
