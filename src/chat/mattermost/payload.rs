//! Reads the posts and reactions that may be a command or a click. It is pure.

use crate::notify::ButtonAction;
use serde_json::Value;
use strum::IntoEnumIterator;

/// A post with one of these has the `user_id` of the integration's owner, who did not write it.
const INTEGRATION_PROPS: [&str; 4] = ["from_webhook", "from_bot", "from_plugin", "from_oauth_app"];

#[derive(Clone)]
pub struct MattermostRequest {
    pub id: String,
    pub user_id: String,
    pub channel_id: String,
    pub unix_seconds: Option<i64>,
    pub origin: Origin,
}

#[derive(Clone)]
pub enum Origin {
    /// `root_id` is empty outside a thread.
    Post {
        text: String,
        root_id: String,
        is_direct: bool,
    },
    Reaction {
        post_id: String,
        action: ButtonAction,
    },
}

pub fn parse_post(post: &Value, is_direct: bool) -> Option<MattermostRequest> {
    let is_set = |value: &Value| !value.is_null() && *value != false && *value != "false";
    let is_from_integration = INTEGRATION_PROPS.iter().any(|name| is_set(&post["props"][name]));
    let is_system_message = post["type"].as_str().is_some_and(|kind| !kind.is_empty());
    let is_deleted = post["delete_at"].as_i64().is_some_and(|time| time != 0);
    let root_id = post["root_id"].as_str().unwrap_or_default();
    if is_from_integration || is_system_message || is_deleted || (!is_direct && root_id.is_empty()) {
        return None;
    }
    Some(MattermostRequest {
        id: post["id"].as_str()?.into(),
        user_id: post["user_id"].as_str()?.into(),
        channel_id: post["channel_id"].as_str()?.into(),
        unix_seconds: get_creation_time(post),
        origin: Origin::Post { text: post["message"].as_str()?.into(), root_id: root_id.into(), is_direct },
    })
}

pub fn parse_reaction(reaction: &Value, channel_id: &Value) -> Option<MattermostRequest> {
    let emoji_name = reaction["emoji_name"].as_str()?;
    let action = ButtonAction::iter().find(|action| action.list_emoji_names().contains(&emoji_name))?;
    let user_id = reaction["user_id"].as_str()?;
    let post_id = reaction["post_id"].as_str()?;
    Some(MattermostRequest {
        id: format!("{post_id} {user_id} {emoji_name} {}", reaction["create_at"]),
        user_id: user_id.into(),
        channel_id: channel_id.as_str()?.into(),
        unix_seconds: get_creation_time(reaction),
        origin: Origin::Reaction { post_id: post_id.into(), action },
    })
}

fn get_creation_time(object: &Value) -> Option<i64> {
    Some(object["create_at"].as_i64()? / 1000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_direct_messages_and_replies_from_people_are_requests() {
        let is_request = |key: &str, value: Value, is_direct| {
            let mut post = json!({ "id": "p", "user_id": "u", "channel_id": "c", "message": "help" });
            post[key] = value;
            parse_post(&post, is_direct).is_some()
        };
        assert!(is_request("root_id", json!(""), true) && is_request("root_id", json!("r"), false));
        assert!(!is_request("root_id", json!(""), false));
        assert!(!is_request("type", json!("system_join_channel"), true));
        for name in INTEGRATION_PROPS {
            assert!(!is_request("props", json!({ name: "true" }), true), "{name}");
        }
    }
}
