//! A WebSocket of JSON messages, opened through the shared HTTP client so that its proxy and CA settings apply.

use super::SendError;
use super::http::convert_error;
use futures_util::{SinkExt, StreamExt};
use reqwest::RequestBuilder;
use reqwest_websocket::{CloseCode, Message, Upgrade, WebSocket};
use serde_json::Value;
use std::time::Duration;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};

const PING_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// Slack leaves TCP open after the close handshake.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// No error contains the URL, which may hold a ticket.
pub struct JsonSocket {
    socket: WebSocket,
    ping_timer: Interval,
    received_at: Instant,
}

impl JsonSocket {
    pub(super) async fn connect(request: RequestBuilder) -> Result<Self, SendError> {
        let response = request.upgrade().send().await.map_err(convert_socket_error)?;
        let socket = response.into_websocket().await.map_err(convert_socket_error)?;
        let mut ping_timer = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
        ping_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self { socket, ping_timer, received_at: Instant::now() })
    }

    /// Skips frames that are not JSON text.
    pub async fn receive_json(&mut self) -> Result<Value, SendError> {
        loop {
            let frame = tokio::select! {
                frame = self.socket.next() => Some(frame),
                _ = self.ping_timer.tick() => None,
            };
            // This also discards the frames that were buffered while the process was suspended.
            if self.received_at.elapsed() > IDLE_TIMEOUT {
                return Err(SendError::from_transient(format!(
                    "nothing was received for {} s",
                    IDLE_TIMEOUT.as_secs()
                )));
            }
            let Some(frame) = frame else {
                self.send_frame(Message::Ping(Default::default())).await?;
                continue;
            };
            self.received_at = Instant::now();
            match frame.transpose().map_err(convert_socket_error)? {
                None | Some(Message::Close { .. }) => {
                    return Err(SendError::from_transient("the server closed the connection"));
                }
                Some(Message::Text(text)) => {
                    if let Ok(value) = serde_json::from_str(&text) {
                        return Ok(value);
                    }
                }
                Some(_) => {}
            }
        }
    }

    pub async fn send_json(&mut self, value: &Value) -> Result<(), SendError> {
        self.send_frame(Message::Text(value.to_string())).await
    }

    pub async fn close(self) {
        let _ = timeout(CLOSE_TIMEOUT, self.socket.close(CloseCode::Normal, None)).await;
    }

    async fn send_frame(&mut self, frame: Message) -> Result<(), SendError> {
        match timeout(SEND_TIMEOUT, self.socket.send(frame)).await {
            Ok(result) => result.map_err(convert_socket_error),
            Err(_) => Err(SendError::from_transient(format!("a write timed out after {} s", SEND_TIMEOUT.as_secs()))),
        }
    }
}

fn convert_socket_error(error: reqwest_websocket::Error) -> SendError {
    match error {
        reqwest_websocket::Error::Reqwest(error) => convert_error(error),
        error => SendError::from_transient(format!("the WebSocket failed: {}", anyhow::Error::new(error).root_cause())),
    }
}
