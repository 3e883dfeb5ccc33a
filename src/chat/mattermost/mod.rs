//! Mattermost's WebSocket.

mod conversation;
mod payload;

use super::connection::{Connection, HELLO_TIMEOUT, RequestHeader, create_hello_error};
use crate::notify::{JsonSocket, Mattermost, SendError};
use conversation::MattermostConversation;
use payload::MattermostRequest;
use serde_json::Value;
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::time::timeout;

/// The most recently active channels, whose posts are fetched after events were lost.
const MAX_RECENT_CHANNELS: usize = 50;

struct RecentChannel {
    id: String,
    is_direct: bool,
    /// Of its latest post, by the server's clock.
    created_at_ms: i64,
}

struct EventReader {
    connection: Arc<Connection>,
    mattermost: Arc<Mattermost>,
    bot_id: String,
    connection_id: Option<String>,
    next_seq: u64,
    recent_channels: VecDeque<RecentChannel>,
}

pub async fn run_connection(connection: Arc<Connection>, mattermost: Arc<Mattermost>) {
    let mut reader = EventReader {
        connection,
        mattermost,
        bot_id: String::new(),
        connection_id: None,
        next_seq: 0,
        recent_channels: VecDeque::new(),
    };
    loop {
        let error = match reader.open_socket().await {
            Ok(mut socket) => {
                let Err(error) = reader.serve_events(&mut socket).await;
                socket.close().await;
                error
            }
            Err(error) => error,
        };
        reader.connection.wait_for_retry(error).await;
    }
}

impl EventReader {
    async fn open_socket(&mut self) -> Result<JsonSocket, SendError> {
        let client = self.mattermost.get_client(&self.connection.transport)?;
        // The upgrade succeeds even with an invalid token.
        self.bot_id = client.fetch_bot_id().await?;
        match &self.connection_id {
            Some(id) => {
                client
                    .open_socket(&[("connection_id", id.clone()), ("sequence_number", self.next_seq.to_string())])
                    .await
            }
            None => client.open_socket(&[]).await,
        }
    }

    async fn serve_events(&mut self, socket: &mut JsonSocket) -> Result<std::convert::Infallible, SendError> {
        // A resumed connection gets no `hello`.
        let mut is_established = self.connection_id.is_some();
        let mut is_first_event = true;
        loop {
            let event = if is_established {
                self.connection.mark_connected();
                socket.receive_json().await?
            } else {
                timeout(HELLO_TIMEOUT, socket.receive_json()).await.map_err(|_| create_hello_error())??
            };
            let (Some(name), Some(seq)) = (event["event"].as_str(), event["seq"].as_u64()) else { continue };
            let mut has_lost_events = seq > self.next_seq;
            if name == "hello" {
                let connection_id = event["data"]["connection_id"].as_str().map(String::from);
                has_lost_events = connection_id.is_none() || connection_id != self.connection_id;
                self.connection_id = connection_id;
                is_established = true;
            } else if has_lost_events && !is_first_event {
                // The next connection resumes at the first missing event.
                return Err(SendError::from_transient(format!(
                    "expected the event {}, but received {seq}",
                    self.next_seq
                )));
            }
            if has_lost_events {
                self.fetch_missed_posts().await;
            }
            is_first_event = false;
            self.next_seq = seq.saturating_add(1);
            self.serve_event(&event);
        }
    }

    fn serve_event(&mut self, event: &Value) {
        let data = &event["data"];
        // These objects are JSON inside a string.
        let parse_object =
            |key: &str| serde_json::from_str(data[key].as_str().unwrap_or_default()).unwrap_or(Value::Null);
        match event["event"].as_str() {
            Some("posted") => self.serve_post(&parse_object("post"), data["channel_type"] == "D"),
            Some("reaction_added") => {
                self.submit_request(payload::parse_reaction(
                    &parse_object("reaction"),
                    &event["broadcast"]["channel_id"],
                ));
            }
            _ => {}
        }
    }

    fn serve_post(&mut self, post: &Value, is_direct: bool) {
        if let Some((id, created_at_ms)) = post["channel_id"].as_str().zip(post["create_at"].as_i64()) {
            self.recent_channels.retain(|channel| channel.id != id);
            self.recent_channels.push_front(RecentChannel { id: id.into(), is_direct, created_at_ms });
            self.recent_channels.truncate(MAX_RECENT_CHANNELS);
        }
        self.submit_request(payload::parse_post(post, is_direct));
    }

    fn submit_request(&self, request: Option<MattermostRequest>) {
        let Some(request) = request.filter(|request| request.user_id != self.bot_id) else { return };
        let header = RequestHeader {
            id: &request.id,
            user_id: &request.user_id,
            team_id: None,
            unix_seconds: request.unix_seconds,
        };
        let conversation =
            MattermostConversation::new(self.connection.clone(), self.mattermost.clone(), request.clone());
        self.connection.submit_request(header, conversation);
    }

    /// The handler drops the posts that it has already served, and refuses actions that are too old.
    async fn fetch_missed_posts(&mut self) {
        let Ok(client) = self.mattermost.get_client(&self.connection.transport) else { return };
        let mut posts = Vec::new();
        for channel in &self.recent_channels {
            match client.list_posts_since(&channel.id, channel.created_at_ms.saturating_sub(1)).await {
                Ok(listed) => {
                    // The list includes old posts that were edited.
                    let is_new = |post: &Value| post["create_at"].as_i64() >= Some(channel.created_at_ms);
                    posts.extend(listed.into_iter().filter(is_new).map(|post| (post, channel.is_direct)));
                }
                Err(error) => {
                    tracing::warn!("cannot fetch the posts that a lost connection missed: {error}");
                    if matches!(error, SendError::Transient { .. }) {
                        break;
                    }
                }
            }
        }
        posts.sort_by_key(|(post, _)| post["create_at"].as_i64());
        for (post, is_direct) in posts {
            self.serve_post(&post, is_direct);
        }
    }
}
