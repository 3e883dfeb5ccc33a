//! Posts through the Mattermost REST API.

use super::NewPost;
use crate::notify::chat::channel_cache::ChannelCache;
use crate::notify::chat::{Post, parse_id, require_id};
use crate::notify::http::{Response, send_request};
use crate::notify::secret::{Endpoint, resolve_secret};
use crate::notify::{SendError, Transport};
use crate::util::secret::Secret;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

const ID_LENGTH: usize = 26;
/// The maximum number of teams that are searched for a channel name.
const MAX_TEAMS: usize = 20;

#[derive(Default)]
pub struct BotCache {
    bot_id: OnceCell<String>,
    channels: ChannelCache,
}

pub struct BotClient<'a> {
    pub url: &'a Endpoint,
    pub token: &'a Secret,
    pub cache: &'a BotCache,
    pub transport: &'a Transport,
}

impl BotClient<'_> {
    /// Sends a direct message if `channel` is `None`. Returns the thread id.
    pub async fn post_message(
        &self,
        channel: Option<&str>,
        text: &str,
        post: &Post<'_>,
    ) -> Result<Option<String>, SendError> {
        let channels = &self.cache.channels;
        let channel_id = &match (channel, post.linked_account) {
            (Some(name), _) => channels.get_or_fetch(name, self.resolve_channel(name)).await?,
            (None, Some(account)) => self.get_direct_channel(account).await?,
            (None, None) => channels.get_or_fetch(post.user, self.open_owner_channel(post.user)).await?,
        };
        let idempotency_key = post.idempotency_key;
        let create_post = |text, root_id, controls| {
            self.create_post(NewPost { channel_id, root_id, text, idempotency_key, controls })
        };
        let Some(thread_id) = post.thread_id else { return create_post(text, "", post.controls).await.map(Some) };
        if post.is_urgent {
            // A reply cannot also appear in the channel, so the channel gets the message and the thread its first line.
            create_post(text, "", post.controls).await?;
            if let Err(failure) = create_post(text.lines().next().unwrap_or(text), thread_id, None).await {
                tracing::warn!("a message was posted to the channel but not to its job's thread: {failure}");
            }
        } else {
            create_post(text, thread_id, post.controls).await?;
        }
        Ok(Some(thread_id.into()))
    }

    pub async fn get_direct_channel(&self, user_id: &str) -> Result<String, SendError> {
        // No user or channel name contains a colon.
        self.cache.channels.get_or_fetch(&format!("id:{user_id}"), self.open_direct_channel(user_id)).await
    }

    pub(super) fn build_request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder, SendError> {
        let url = self.url.join_path(&[&["api", "v4"], path].concat())?;
        Ok(self.transport.http.request(method, url).bearer_auth(resolve_secret(self.token)?))
    }

    /// Sends a POST if there is a `body`, and otherwise a GET.
    pub(super) async fn call_api(&self, path: &[&str], body: Option<Value>) -> Result<Response, SendError> {
        send_request(match body {
            Some(body) => self.build_request(Method::POST, path)?.json(&body),
            None => self.build_request(Method::GET, path)?,
        })
        .await
    }

    /// Returns the id of the user or channel at `path`, unless it is unknown, hidden (403) or deleted.
    async fn find_id(&self, path: &[&str]) -> Result<Option<String>, SendError> {
        let response = self.call_api(path, None).await?;
        if matches!(response.status.as_u16(), 400 | 403 | 404) && response.parse_json().is_object() {
            return Ok(None);
        }
        let object = response.check_acknowledgement()?;
        let is_deleted = object["delete_at"].as_i64().is_some_and(|time| time != 0);
        Ok(if is_deleted { None } else { parse_id(&object["id"]) })
    }

    /// It also validates the token.
    pub async fn fetch_bot_id(&self) -> Result<String, SendError> {
        require_id(&self.call_api(&["users", "me"], None).await?.check_acknowledgement()?["id"])
    }

    pub(super) async fn get_bot_id(&self) -> Result<&str, SendError> {
        Ok(self.cache.bot_id.get_or_try_init(|| self.fetch_bot_id()).await?)
    }

    async fn open_owner_channel(&self, user: &str) -> Result<String, SendError> {
        // This validates `url` and `token`, so that a 403 or 404 below means an unknown user.
        self.get_bot_id().await?;
        if let Some(address) = self.transport.addresses.get_user_address(user)
            && let Some(user_id) = self.find_id(&["users", "email", &address]).await?
        {
            return self.open_direct_channel(&user_id).await;
        }
        self.open_channel_by_username(user).await
    }

    async fn open_channel_by_username(&self, username: &str) -> Result<String, SendError> {
        let user_id = self.find_id(&["users", "username", &username.to_lowercase()]).await?;
        self.open_direct_channel(&user_id.ok_or(SendError::UserNotFound)?).await
    }

    async fn open_direct_channel(&self, user_id: &str) -> Result<String, SendError> {
        let members = json!([self.get_bot_id().await?, user_id]);
        let response = self.call_api(&["channels", "direct"], Some(members)).await?;
        // The server can restrict direct messages to members of a shared team.
        if response.status == StatusCode::FORBIDDEN && response.parse_json().is_object() {
            return Err(SendError::UserNotFound);
        }
        require_id(&response.check_acknowledgement()?["id"])
    }

    /// Reports an unknown channel as [`SendError::DestinationRejected`], which is not cached, so a retry finds it once it exists.
    async fn resolve_channel(&self, name: &str) -> Result<String, SendError> {
        let result = match name.strip_prefix('@') {
            Some(username) => self.open_channel_by_username(username).await,
            None if name.len() == ID_LENGTH && name.bytes().all(|byte| byte.is_ascii_alphanumeric()) => Ok(name.into()),
            None => self.search_teams(name).await,
        };
        match result {
            Err(SendError::UserNotFound) => {
                Err(SendError::DestinationRejected("no such channel or user is visible to the bot".into()))
            }
            result => result,
        }
    }

    /// `name` is `channel` or `team/channel`.
    async fn search_teams(&self, name: &str) -> Result<String, SendError> {
        let (teams, channel) = match name.split_once('/') {
            Some((team, channel)) => (json!([{ "name": team }]), channel),
            None => (self.call_api(&["users", "me", "teams"], None).await?.check_acknowledgement()?, name),
        };
        let mut channel_ids = Vec::new();
        for team in teams.as_array().into_iter().flatten().take(MAX_TEAMS) {
            let team = team["name"].as_str().unwrap_or_default();
            channel_ids.extend(self.find_id(&["teams", "name", team, "channels", "name", channel]).await?);
        }
        if channel_ids.len() > 1 {
            return Err(SendError::DestinationRejected(
                "several of the bot's teams have this channel: specify team/channel".into(),
            ));
        }
        channel_ids.pop().ok_or(SendError::UserNotFound)
    }
}
