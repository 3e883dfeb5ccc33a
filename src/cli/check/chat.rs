//! Tests the token of each bot that receives commands, and reports the watcher's connections.

use super::CheckReport;
use crate::context::AppContext;
use crate::notify::{SendError, Transport};
use crate::service::{Principal, load_status};
use crate::store::{Lease, Store};

pub async fn check_bots(report: &mut CheckReport, context: &AppContext, transport: &Transport) {
    let config = &context.config;
    for (name, bot) in config.list_bots() {
        if !config.rule_set.notifiers[name].notifier.list_secret_errors().is_empty() {
            continue;
        }
        match bot.check_token(transport).await {
            Ok(()) => report
                .add_success(format!("notifier {name}: {} accepts the token for commands", bot.get_service_name())),
            Err(error) => report.add_failure(
                format!("notifier {name} cannot receive commands: {error}"),
                match error {
                    SendError::Transient { .. } => {
                        "Check its URL. If this machine reaches the outside only through a proxy, set `proxy`."
                    }
                    _ => "Check its URL and tokens; see docs/chat.md.",
                },
            ),
        }
    }
    if Lease::find_holder(&config.state_dir).is_none() {
        return;
    }
    let store = Store::open(&config.state_dir).ok().flatten();
    let status = store.and_then(|store| load_status(&store, &Principal::Operator, context.clock.now()).ok());
    for connection in status.unwrap_or_default().chat {
        let subject = format!("notifier {}: the watcher is", connection.notifier);
        let service = connection.service;
        match connection.error {
            _ if connection.is_connected => report.add_success(format!("{subject} connected to {service}")),
            Some(error) => report.add_failure(
                format!("{subject} not connected to {service}: {error}"),
                "It keeps trying, and still sends notifications. A proxy must allow WebSocket connections.",
            ),
            None => report.add_warning(format!("{subject} still connecting to {service}"), ""),
        }
    }
}
