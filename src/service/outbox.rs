//! Open digests and failed messages.

use super::Principal;
use crate::deliver::{format_destination, load_message};
use crate::model::{Text, Timestamp};
use crate::render::Message;
use crate::store::{Durability, Result, Store};

/// A digest that events may still join.
pub struct DigestPreview {
    pub destination: Text,
    pub due: Timestamp,
    pub message: Message,
}

pub fn list_digests(store: &Store, principal: &Principal, now: Timestamp) -> Result<Vec<DigestPreview>> {
    let mut previews = Vec::new();
    for digest in store.list_open_digests(principal.get_user())? {
        previews.push(DigestPreview {
            destination: format_destination(&digest.notifier, &digest.target),
            due: digest.due,
            message: load_message(store, digest.seq, now)?,
        });
    }
    Ok(previews)
}

/// Makes the open digests due, and returns their count.
pub fn release_digests(store: &mut Store, principal: &Principal, now: Timestamp) -> Result<usize> {
    store.write_transaction(Durability::Full, |writer| writer.release_digests(principal.get_user(), now))
}

/// Requeues the failed messages, and returns their count.
pub fn retry_messages(store: &mut Store, principal: &Principal, now: Timestamp) -> Result<usize> {
    store.write_transaction(Durability::Full, |writer| writer.retry_messages(principal.get_user(), now))
}
