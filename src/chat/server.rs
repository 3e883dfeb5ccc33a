//! Keeps one connection for each configured bot, and the store and the router up to date.

use super::connection::Connection;
use super::handler::Handler;
use super::{create_transport, mattermost, slack};
use crate::context::AppContext;
use crate::metrics::Metrics;
use crate::notify::Bot;
use crate::service::{ChatStatus, parse_stored_mute};
use crate::store::chat::StoredMute;
use crate::store::{self, Durability, ReadClass, SharedStore, Store};
use crate::subscription::Subscriptions;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

/// `jobherald mute --off` changes the store from another process.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it closes the connections.
pub struct ChatServer(watch::Sender<Arc<AppContext>>);

impl ChatServer {
    pub fn start(
        context: Arc<AppContext>,
        store: SharedStore,
        subscriptions: Arc<Subscriptions>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (sender, receiver) = watch::channel(context);
        let handler = Arc::new(Handler::new(receiver.clone(), store, subscriptions, metrics));
        let supervisor =
            Supervisor { handler, connections: BTreeMap::new(), status_changes: Arc::default(), mutes: Vec::new() };
        tokio::spawn(supervisor.run_loop(receiver));
        Self(sender)
    }

    pub fn set_context(&self, context: Arc<AppContext>) {
        self.0.send_replace(context);
    }
}

/// Call it under the store's write lock, so that an older list cannot replace a newer one.
pub fn load_stored_mutes(store: &Store, subscriptions: &Subscriptions) -> store::Result<()> {
    subscriptions.set_stored_mutes(store.list_chat_mutes()?.iter().filter_map(parse_stored_mute));
    Ok(())
}

struct Supervisor {
    handler: Arc<Handler>,
    /// By their settings, so that a reload keeps the unchanged ones. Dropping a `JoinSet` aborts its task.
    connections: BTreeMap<String, (Arc<Connection>, JoinSet<()>)>,
    status_changes: Arc<Notify>,
    mutes: Vec<StoredMute>,
}

impl Supervisor {
    async fn run_loop(mut self, mut contexts: watch::Receiver<Arc<AppContext>>) {
        contexts.mark_changed();
        loop {
            tokio::select! {
                result = contexts.changed() => match result {
                    Ok(()) => self.update_connections(&contexts.borrow_and_update()),
                    Err(_) => return,
                },
                () = self.status_changes.notified() => {}
                () = tokio::time::sleep(SYNC_INTERVAL), if !self.connections.is_empty() || !self.mutes.is_empty() => {}
            }
            if let Err(error) = self.sync_store().await {
                tracing::debug!("cannot store the state of the chat connections: {error}");
            }
        }
    }

    fn update_connections(&mut self, context: &AppContext) {
        let mut previous = std::mem::take(&mut self.connections);
        for (name, bot) in context.config.list_bots() {
            let key = format!("{name} {} {:?}", bot.get_connection_key(), context.config.get_network_settings());
            if let Some(entry) = previous.remove(&key) {
                self.connections.insert(key, entry);
                continue;
            }
            match create_transport(context, &self.handler.store, true) {
                Ok(transport) => {
                    let connection = Connection::new(
                        name.clone(),
                        bot,
                        transport,
                        self.handler.clone(),
                        self.status_changes.clone(),
                    );
                    let connection = Arc::new(connection);
                    self.connections
                        .insert(key, (connection.clone(), JoinSet::from_iter([run_connection(connection)])));
                }
                Err(error) => tracing::error!("notifier {name} cannot receive commands: {}", error.summary),
            }
        }
    }

    async fn sync_store(&mut self) -> store::Result<()> {
        let store = &self.handler.store;
        let read_rows =
            |store: &mut Store| Ok((store.list_chat_connections::<ChatStatus>()?, store.list_chat_mutes()?));
        let (stored_statuses, mutes) = store.read(ReadClass::Short, read_rows).await?;
        if mutes != self.mutes {
            let subscriptions = self.handler.subscriptions.clone();
            store.run_exclusive(move |store| load_stored_mutes(store, &subscriptions)).await?;
            self.mutes = mutes;
        }
        let mut statuses: Vec<_> = self.connections.values().map(|(connection, _)| connection.get_status()).collect();
        statuses.sort_by(|left, right| left.notifier.cmp(&right.notifier));
        if statuses == stored_statuses {
            return Ok(());
        }
        let save = move |writer: &store::StoreWriter| {
            writer.replace_chat_connections(statuses.iter().map(|status| (status.notifier.as_str(), status)))
        };
        store.run_exclusive(|store| store.write_transaction(Durability::Lazy, save)).await
    }
}

async fn run_connection(connection: Arc<Connection>) {
    match connection.bot.clone() {
        Bot::Slack(slack) => slack::run_connection(connection, slack).await,
        Bot::Mattermost(mattermost) => mattermost::run_connection(connection, mattermost).await,
    }
}
