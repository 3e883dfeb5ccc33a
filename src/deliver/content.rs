//! Reads a message's events back from the store.

use crate::model::{Event, Timestamp, Visibility};
use crate::render::{Message, MessageKind};
use crate::store::{MessageForm, MessageMember, Result, Store};

/// Events in one read transaction.
const CHUNK_SIZE: usize = 1000;

pub fn load_message(store: &Store, seq: i64, now: Timestamp) -> Result<Message> {
    let header = store.get_message_header(seq)?;
    let mut members = store.list_members(seq)?;
    let form = match header.form {
        MessageForm::Digest => MessageKind::Digest { from: header.created, to: header.due.min(now) },
        MessageForm::Array | MessageForm::ArrayEnd => {
            MessageKind::Array { finished: header.form == MessageForm::ArrayEnd }
        }
        _ if members.len() == 1 => MessageKind::Single,
        _ => MessageKind::Summary,
    };
    let first_member = members.get(..1).ok_or(rusqlite::Error::QueryReturnedNoRows)?;
    let mut first_task = None;
    if matches!(form, MessageKind::Array { .. }) {
        first_task = store.load_events(first_member)?.pop().map(|event| event.job);
        // An array's summary also counts the tasks that no rule sent to this destination.
        members = store.list_array_members(seq)?;
    }
    // Another cluster or user may have a job with the array's id.
    let is_same_array = |event: &Event| {
        first_task.as_ref().is_none_or(|task| task.cluster == event.job.cluster && task.user == event.job.user)
    };
    let mut read_error = None;
    let chunks = members.chunks(CHUNK_SIZE).map(|chunk| load_member_events(store, chunk));
    let events = chunks.map_while(|chunk| chunk.map_err(|error| read_error = Some(error)).ok()).flatten();
    let message = Message::new(
        header.id,
        form,
        events.filter(|(event, _)| is_same_array(event)).map(|(event, visibility)| event.with_visibility(visibility)),
    );
    read_error.map_or(Ok(message), Err)
}

fn load_member_events(store: &Store, members: &[MessageMember]) -> Result<Vec<(Event, Visibility)>> {
    let events = store.load_events(members)?;
    Ok(events.into_iter().zip(members.iter().map(|member| member.visibility)).collect())
}
