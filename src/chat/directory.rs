//! Gives the notifiers their buttons and the users' links.

use super::buttons::build_controls;
use crate::config::ConfigError;
use crate::context::AppContext;
use crate::host::Clock;
use crate::model::Seconds;
use crate::notify::{BotDirectory, Controls, PostRecord, SendError, Transport};
use crate::render::Message;
use crate::store::chat::RecordKind;
use crate::store::{Durability, ReadClass, SharedStore, StoreWriter};
use crate::user_process::Accounts;
use foldhash::HashMap;
use std::sync::Arc;

/// How long a Mattermost post accepts reactions and replies.
const POST_TTL: Seconds = Seconds::days(30);

struct StoredDirectory {
    store: SharedStore,
    clock: Clock,
    accounts: Accounts,
    /// By bot key.
    server_keys: HashMap<String, String>,
    has_buttons: bool,
    allows_actions: bool,
}

/// `has_buttons` is false for a process that receives no clicks.
pub fn create_transport(
    context: &AppContext,
    store: &SharedStore,
    has_buttons: bool,
) -> Result<Transport, ConfigError> {
    let mut transport = context.create_transport()?;
    let bots = context.config.list_bots();
    transport.set_bot_directory(Arc::new(StoredDirectory {
        store: store.clone(),
        clock: context.clock.clone(),
        server_keys: bots.iter().map(|(_, bot)| (bot.get_key(), bot.get_server_key())).collect(),
        accounts: Accounts::default(),
        has_buttons,
        allows_actions: context.config.allows_actions(),
    }));
    Ok(transport)
}

#[async_trait::async_trait]
impl BotDirectory for StoredDirectory {
    fn build_controls(&self, bot_key: &str, message: &Message) -> Option<Controls> {
        if self.has_buttons && self.server_keys.contains_key(bot_key) {
            build_controls(message, self.allows_actions)
        } else {
            None
        }
    }

    async fn find_linked_account(&self, bot_key: &str, user: &str) -> Result<Option<String>, SendError> {
        let Some(server) = self.server_keys.get(bot_key).cloned() else { return Ok(None) };
        let name = user.to_owned();
        let link = self.store.read(ReadClass::Short, move |store| store.find_linked_account(&server, &name)).await;
        let link = link.map_err(|error| SendError::from_transient(format!("cannot use the store: {error}")))?;
        let Some((account, uid)) = link else { return Ok(None) };
        // A later user with the same name must not have their messages sent to this account.
        let identity = self.accounts.resolve_identity(&user.into()).await;
        Ok((!identity.is_ok_and(|identity| Some(identity.account.uid) != uid)).then_some(account))
    }

    async fn save_post(&self, post: PostRecord) {
        let now = self.clock.now();
        let save =
            move |writer: &StoreWriter| writer.save_chat_record(RecordKind::Post, &post.id, &post, now + POST_TTL, now);
        if let Err(error) = self.store.run_exclusive(|store| store.write_transaction(Durability::Lazy, save)).await {
            tracing::warn!("cannot store a post, so its reactions and replies will be ignored: {error}");
        }
    }
}
