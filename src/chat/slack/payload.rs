//! Reads the envelopes that hold a command or a click. It is pure.

use crate::chat::request::Input;
use crate::util::text::compile_regex;
use regex::Regex;
use serde_json::Value;
use std::sync::LazyLock;

/// A mention or link, such as `<@U1>` or `<http://run.sh|run.sh>`.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"<@([^<>]*)>|<(?:[^<>|]*\|)?([^<>]*)>"));

#[derive(Clone)]
pub struct SlackRequest {
    pub id: String,
    pub user_id: String,
    pub team_id: Option<String>,
    pub channel_id: Option<String>,
    pub unix_seconds: Option<i64>,
    pub response_url: Option<String>,
    pub input: Input,
    pub origin: Origin,
}

#[derive(Clone)]
pub enum Origin {
    SlashCommand,
    DirectMessage {
        thread_ts: Option<String>,
    },
    /// `message` is `Null` if the payload lacks it.
    Button {
        message: Value,
        ts: Option<String>,
        is_ephemeral: bool,
    },
}

pub fn parse_envelope(envelope: &Value) -> Option<SlackRequest> {
    let payload = &envelope["payload"];
    let mut request = match envelope["type"].as_str()? {
        "slash_commands" => parse_slash_command(payload),
        "interactive" if payload["type"] == "block_actions" => parse_click(payload),
        "events_api" => parse_message(payload),
        _ => None,
    }?;
    // In Enterprise Grid one user id is valid in every workspace.
    let enterprise_ids =
        [&payload["enterprise_id"], &payload["enterprise"]["id"], &payload["authorizations"][0]["enterprise_id"]];
    if find_string(enterprise_ids).is_some() {
        request.team_id = None;
    }
    Some(request)
}

fn parse_slash_command(payload: &Value) -> Option<SlackRequest> {
    Some(SlackRequest {
        // It has no id, but a unique `trigger_id` and `response_url`.
        id: payload.to_string(),
        user_id: find_string([&payload["user_id"]])?,
        team_id: find_string([&payload["team_id"]]),
        channel_id: find_string([&payload["channel_id"]]),
        unix_seconds: None,
        response_url: find_string([&payload["response_url"]]),
        input: create_text_input(&payload["text"]),
        origin: Origin::SlashCommand,
    })
}

fn parse_click(payload: &Value) -> Option<SlackRequest> {
    let action = &payload["actions"][0];
    let container = &payload["container"];
    Some(SlackRequest {
        id: payload.to_string(),
        user_id: find_string([&payload["user"]["id"]])?,
        team_id: find_string([&payload["user"]["team_id"], &payload["team"]["id"]]),
        channel_id: find_string([&payload["channel"]["id"], &container["channel_id"]]),
        unix_seconds: parse_seconds(&action["action_ts"]),
        response_url: find_string([&payload["response_url"]]),
        input: Input::Click {
            action: action["action_id"].as_str()?.parse().ok()?,
            value: action["value"].as_str()?.into(),
        },
        origin: Origin::Button {
            message: payload["message"].clone(),
            ts: find_string([&payload["message"]["ts"], &container["message_ts"]]),
            is_ephemeral: container["is_ephemeral"] == true,
        },
    })
}

fn parse_message(payload: &Value) -> Option<SlackRequest> {
    let event = &payload["event"];
    let is_from_person = ["bot_id", "bot_profile", "subtype"].iter().all(|key| event[key].is_null());
    if event["type"] != "message" || event["channel_type"] != "im" || !is_from_person {
        return None;
    }
    Some(SlackRequest {
        id: find_string([&payload["event_id"]]).unwrap_or_else(|| event.to_string()),
        user_id: find_string([&event["user"]])?,
        team_id: find_string([&event["user_team"], &event["team"], &payload["team_id"]]),
        channel_id: find_string([&event["channel"]]),
        unix_seconds: payload["event_time"].as_i64().or_else(|| parse_seconds(&event["ts"])),
        response_url: None,
        input: create_text_input(&event["text"]),
        origin: Origin::DirectMessage { thread_ts: find_string([&event["thread_ts"]]) },
    })
}

/// Returns the first of `values` that is a string and not empty.
fn find_string<const N: usize>(values: [&Value; N]) -> Option<String> {
    values.into_iter().filter_map(Value::as_str).find(|text| !text.is_empty()).map(String::from)
}

fn parse_seconds(ts: &Value) -> Option<i64> {
    ts.as_str()?.split('.').next()?.parse().ok()
}

fn create_text_input(text: &Value) -> Input {
    Input::Text { text: decode_text(text.as_str().unwrap_or_default()), thread_job: None, is_addressed_to_bot: true }
}

/// Returns the text as it was typed.
fn decode_text(text: &str) -> String {
    let replace_reference = |captures: &regex::Captures| match captures.get(1) {
        Some(user) => format!("@{}", user.as_str().split('|').next().unwrap_or_default()),
        None => captures[2].into(),
    };
    REFERENCE.replace_all(text, replace_reference).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn entities_links_and_mentions_are_decoded() {
        assert_eq!(
            decode_text("<@U1|the bot> why <http://run.sh|run.sh> &lt;a&gt; &amp;lt;"),
            "@U1 why run.sh <a> &lt;"
        );
    }

    #[test]
    fn only_direct_messages_from_people_are_requests() {
        let parse_with = |key: &str, value: &str| {
            let mut event = json!({ "type": "message", "channel_type": "im", "user": "U1", "text": "help" });
            event[key] = value.into();
            parse_envelope(&json!({ "type": "events_api", "payload": { "event_id": "Ev1", "event": event } }))
        };
        assert_eq!(
            parse_with("ts", "5.000100").map(|request| (request.id, request.unix_seconds)),
            Some(("Ev1".into(), Some(5)))
        );
        for (key, value) in
            [("bot_id", "B1"), ("subtype", "message_changed"), ("channel_type", "channel"), ("user", "")]
        {
            assert!(parse_with(key, value).is_none(), "{key}");
        }
    }
}
