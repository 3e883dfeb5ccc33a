//! Sends a query to the site watcher's socket.

use super::{Principal, REQUEST_PATH, ServiceRequest};
use crate::config::Config;
use crate::context::AppContext;
use crate::store::{Lease, Store};
use anyhow::{Context, bail};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);
const UPDATE_TIMEOUT: Duration = Duration::from_secs(10);

impl ServiceRequest {
    /// Returns `None` if no watcher listens.
    pub fn send_to_socket(&self, config: &Config) -> Option<anyhow::Result<String>> {
        self.send_with_timeout(config, RESPONSE_TIMEOUT)
    }

    /// Executes an update on the caller's own store and at the site's watcher. Returns a response for each that exists.
    pub fn send_to_watchers(&self, context: &AppContext) -> Vec<anyhow::Result<String>> {
        let config = &context.config;
        let is_own_socket = config.serves_socket() && Lease::find_holder(&config.state_dir).is_some();
        let site_response = if is_own_socket { None } else { self.send_with_timeout(config, UPDATE_TIMEOUT) };
        self.execute_on_own_store(context).into_iter().chain(site_response).collect()
    }

    /// Returns `None` if the caller has no readable store.
    pub fn execute_on_own_store(&self, context: &AppContext) -> Option<anyhow::Result<String>> {
        std::fs::read_dir(&context.config.state_dir).ok()?;
        let store = Store::open_for_update(&context.config.state_dir).transpose()?;
        Some(store.and_then(|mut store| self.execute_request(&mut store, context, &Principal::Operator)))
    }

    pub(super) fn send_with_timeout(&self, config: &Config, timeout: Duration) -> Option<anyhow::Result<String>> {
        let stream = UnixStream::connect(config.get_socket_path()).ok()?;
        Some(
            self.send_request(stream, timeout)
                .context("no response from the site's watcher")
                .and_then(|text| parse_response(&text)),
        )
    }

    /// HTTP/1.0, so that the response is not chunked and ends with the connection.
    fn send_request(&self, mut stream: UnixStream, timeout: Duration) -> anyhow::Result<String> {
        let body = serde_json::to_string(self)?;
        let request = format!("POST {REQUEST_PATH} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all(request.as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        Ok(response)
    }
}

fn parse_response(response: &str) -> anyhow::Result<String> {
    match response.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(body.into()),
        Some((_, body)) => bail!("{body}"),
        None => bail!("cannot parse the response of the site's watcher; the client and watcher versions may differ"),
    }
}
