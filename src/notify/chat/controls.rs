//! The buttons of a message, and what a notifier needs from the module that receives commands.

use crate::notify::SendError;
use crate::render::Message;
use serde::{Deserialize, Serialize};

/// Its name is the `action_id` in Slack.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ButtonAction {
    Rerun,
    Cancel,
    Mute,
    Confirm,
    Dismiss,
}

impl ButtonAction {
    /// The reaction that replaces the button in Mattermost, followed by its aliases.
    pub fn list_emoji_names(self) -> &'static [&'static str] {
        match self {
            Self::Rerun => &["repeat"],
            Self::Cancel => &["octagonal_sign", "stop_sign"],
            Self::Mute => &["mute", "no_bell"],
            Self::Confirm => &["white_check_mark", "heavy_check_mark"],
            Self::Dismiss => &["x"],
        }
    }

    /// Whether using this button also removes the button `other` from its message.
    pub(super) fn removes_button(self, other: Self) -> bool {
        self != Self::Mute || other == Self::Mute
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Button {
    pub action: ButtonAction,
    /// In the backtick convention.
    pub label: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Controls {
    /// Identifies what the buttons act on. It grants no permission.
    pub value: String,
    pub buttons: Vec<Button>,
}

/// A Mattermost post with controls. Reactions and replies name only its id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PostRecord {
    pub id: String,
    pub root_id: String,
    /// Without the line that explains the reactions.
    pub text: String,
    pub controls: Controls,
    pub used_actions: Vec<ButtonAction>,
}

/// `bot_key` is as in [`super::Bot::get_key`]. A bot that receives no commands has no controls and no links.
#[async_trait::async_trait]
pub trait BotDirectory: Send + Sync {
    fn build_controls(&self, bot_key: &str, message: &Message) -> Option<Controls>;

    /// Returns the id of the chat account that `user` has linked.
    async fn find_linked_account(&self, bot_key: &str, user: &str) -> Result<Option<String>, SendError>;

    async fn save_post(&self, post: PostRecord);
}
