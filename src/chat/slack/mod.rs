//! Slack's Socket Mode.

mod conversation;
mod payload;

use super::connection::{Connection, HELLO_TIMEOUT, MIN_DELAY, RequestHeader, create_hello_error};
use crate::notify::{JsonSocket, SendError, Slack};
use crate::util::text::quote_code;
use conversation::SlackConversation;
use serde_json::json;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

/// How long a connection that Slack has asked to replace is still read, unless Slack closes it first.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

enum ControlMessage {
    Hello,
    /// Slack will soon close the connection, and delivers on it until then.
    Refresh,
}

#[derive(Clone)]
struct SlackClient {
    connection: Arc<Connection>,
    slack: Arc<Slack>,
}

pub async fn run_connection(connection: Arc<Connection>, slack: Arc<Slack>) {
    let client = SlackClient { connection, slack };
    let mut old_sockets = JoinSet::new();
    loop {
        let started_at = Instant::now();
        match client.serve_new_socket().await {
            Ok(socket) => {
                while old_sockets.try_join_next().is_some() {}
                old_sockets.spawn(client.clone().drain_socket(socket));
                sleep_until(started_at + MIN_DELAY).await;
            }
            Err(error) => client.connection.wait_for_retry(error).await,
        }
    }
}

impl SlackClient {
    /// Returns the open socket when Slack asks for its replacement.
    async fn serve_new_socket(&self) -> Result<JsonSocket, SendError> {
        let mut socket = self.slack.open_socket(&self.connection.transport).await?;
        let mut result = timeout(HELLO_TIMEOUT, self.serve_envelopes(&mut socket))
            .await
            .unwrap_or_else(|_| Err(create_hello_error()));
        loop {
            match result {
                Ok(ControlMessage::Hello) => self.connection.mark_connected(),
                Ok(ControlMessage::Refresh) => return Ok(socket),
                Err(error) => {
                    socket.close().await;
                    return Err(error);
                }
            }
            result = self.serve_envelopes(&mut socket).await;
        }
    }

    async fn drain_socket(self, mut socket: JsonSocket) {
        let _ = timeout(DRAIN_TIMEOUT, async { while self.serve_envelopes(&mut socket).await.is_ok() {} }).await;
        socket.close().await;
    }

    /// Acknowledges each envelope before anything else is done for it.
    async fn serve_envelopes(&self, socket: &mut JsonSocket) -> Result<ControlMessage, SendError> {
        loop {
            let message = socket.receive_json().await?;
            if let Some(envelope_id) = message["envelope_id"].as_str() {
                let acknowledgement = socket.send_json(&json!({ "envelope_id": envelope_id })).await;
                if let Some(request) = payload::parse_envelope(&message) {
                    let header = RequestHeader {
                        id: &request.id,
                        user_id: &request.user_id,
                        team_id: request.team_id.as_deref(),
                        unix_seconds: request.unix_seconds,
                    };
                    self.connection
                        .submit_request(header, SlackConversation { client: self.clone(), request: request.clone() });
                }
                acknowledgement?;
                continue;
            }
            match (message["type"].as_str(), message["reason"].as_str().unwrap_or_default()) {
                (Some("hello"), _) => return Ok(ControlMessage::Hello),
                (Some("disconnect"), "warning" | "refresh_requested") => return Ok(ControlMessage::Refresh),
                (Some("disconnect"), reason) => {
                    return Err(SendError::from_transient(format!(
                        "Slack ended the connection with {}",
                        quote_code(reason)
                    )));
                }
                _ => {}
            }
        }
    }
}
