//! The parts of Mattermost's API that commands use. Its buttons need an inbound port, so reactions replace them.

use super::MAX_TEXT_LENGTH;
use super::bot::BotClient;
use crate::notify::chat::{Button, ButtonAction, Controls, PostRecord, count_utf16_units, require_id};
use crate::notify::http::send_request;
use crate::notify::{JsonSocket, SendError};
use crate::render::Markup;
use reqwest::Method;
use serde_json::{Value, json};

pub struct NewPost<'a> {
    pub channel_id: &'a str,
    /// Empty outside a thread.
    pub root_id: &'a str,
    pub text: &'a str,
    pub idempotency_key: &'a str,
    pub controls: Option<&'a Controls>,
}

impl BotClient<'_> {
    /// `query` holds the parameters that resume a connection.
    pub async fn open_socket(&self, query: &[(&str, String)]) -> Result<JsonSocket, SendError> {
        JsonSocket::connect(self.build_request(Method::GET, &["websocket"])?.query(query)).await
    }

    /// Returns the posts that were created or changed after `since_ms`, in no order.
    pub async fn list_posts_since(&self, channel_id: &str, since_ms: i64) -> Result<Vec<Value>, SendError> {
        let request = self.build_request(Method::GET, &["channels", channel_id, "posts"])?;
        let list = send_request(request.query(&[("since", since_ms)])).await?.check_acknowledgement()?;
        Ok(list["posts"].as_object().map(|posts| posts.values().cloned().collect()).unwrap_or_default())
    }

    /// Returns the post's id.
    pub async fn create_post(&self, post: NewPost<'_>) -> Result<String, SendError> {
        let NewPost { channel_id, root_id, text, idempotency_key, controls } = post;
        let buttons = controls.map_or(&[][..], |controls| &controls.buttons);
        let message = append_legend(text, buttons);
        // A reaction acts at once, so none is offered without its explanation.
        let buttons = if message == text { &[] } else { buttons };
        let body = json!({
            "channel_id": channel_id,
            "message": message,
            "root_id": root_id,
            // The server deduplicates by this id, across all channels.
            "pending_post_id": format!("{idempotency_key}:{channel_id}:{root_id}"),
        });
        let id = require_id(&self.call_api(&["posts"], Some(body)).await?.check_acknowledgement()?["id"])?;
        if let Some((controls, directory)) = controls.zip(self.transport.bot_directory.as_ref()) {
            let controls = controls.clone();
            directory
                .save_post(PostRecord {
                    id: id.clone(),
                    root_id: root_id.into(),
                    text: text.into(),
                    controls,
                    used_actions: Vec::new(),
                })
                .await;
            if let Err(error) = self.add_reactions(&id, buttons).await {
                tracing::warn!("a message was posted without its reactions: {error}");
            }
        }
        Ok(id)
    }

    /// Edits `post` to show `result` in place of the reaction `action`.
    pub async fn replace_button(
        &self,
        mut post: PostRecord,
        action: ButtonAction,
        result: &str,
    ) -> Result<(), SendError> {
        let is_shown = |button: &&Button| !post.used_actions.iter().any(|used| used.removes_button(button.action));
        let shown = post.controls.buttons.iter().filter(is_shown).cloned();
        let (removed, retained): (Vec<_>, Vec<_>) = shown.partition(|button| action.removes_button(button.action));
        post.used_actions.push(action);
        post.text = append_line(&post.text, &Markup::Markdown.format_sentence(result));
        if let Some(directory) = &self.transport.bot_directory {
            directory.save_post(post.clone()).await;
        }
        let patch = json!({ "message": append_legend(&post.text, &retained) });
        send_request(self.build_request(Method::PUT, &["posts", &post.id, "patch"])?.json(&patch))
            .await?
            .check_status()?;
        for button in removed {
            let emoji_name = button.action.list_emoji_names()[0];
            let path = ["users", self.get_bot_id().await?, "posts", &post.id, "reactions", emoji_name];
            send_request(self.build_request(Method::DELETE, &path)?).await?;
        }
        Ok(())
    }

    /// The bot reacts first, so that one tap adds the same reaction.
    async fn add_reactions(&self, post_id: &str, buttons: &[Button]) -> Result<(), SendError> {
        for button in buttons {
            let emoji_name = button.action.list_emoji_names()[0];
            let reaction = json!({ "user_id": self.get_bot_id().await?, "post_id": post_id, "emoji_name": emoji_name });
            self.call_api(&["reactions"], Some(reaction)).await?.check_status()?;
        }
        Ok(())
    }
}

fn append_legend(text: &str, buttons: &[Button]) -> String {
    let describe_button = |button: &Button| {
        format!(":{}: {}", button.action.list_emoji_names()[0], Markup::Markdown.format_sentence(&button.label))
    };
    match buttons {
        [] => text.into(),
        _ => append_line(
            text,
            &format!("React with {}", Vec::from_iter(buttons.iter().map(describe_button)).join(" · ")),
        ),
    }
}

/// Omits `line` if the post would exceed the size limit.
fn append_line(text: &str, line: &str) -> String {
    let extended = format!("{text}\n\n{line}");
    if count_utf16_units(&extended) <= MAX_TEXT_LENGTH { extended } else { text.into() }
}
