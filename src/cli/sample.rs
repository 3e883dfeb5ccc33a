//! Sends a sample failure message to test a notifier.

use crate::config::Config;
use crate::context::AppContext;
use crate::model::{Job, Recipient, Text};
use crate::notify::{Envelope, Notifier, SendError, Transport};

/// Returns the recipients of `notifier` for a job owned by `user`.
pub fn list_recipients(notifier: &dyn Notifier, user: &str, config: &Config) -> Vec<Recipient> {
    notifier.resolve_recipients(&Job { user: Some(user.into()), ..Job::default() }, &config.addresses)
}

/// Returns the send result for each of the notifier's destinations.
pub async fn send_sample(
    name: &str,
    notifier: &dyn Notifier,
    user: &str,
    context: &AppContext,
    transport: &Transport,
) -> Vec<(Text, Result<(), SendError>)> {
    let mut results = Vec::new();
    for Recipient { target, .. } in list_recipients(notifier, user, &context.config) {
        let message = crate::render::create_test_message(user, context.clock.now());
        let sent =
            notifier.send_message(Envelope { message: &message, target: &target, thread_id: None }, transport).await;
        results.push((crate::deliver::format_destination(name, &target), sent.map(drop)));
    }
    results
}
