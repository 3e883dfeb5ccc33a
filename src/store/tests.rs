use super::*;
use crate::model::{Audience, Event, EventKind, Job, Recipient, Seconds, Timestamp, Visibility};

const NOW: Timestamp = Timestamp::from_unix(1_800_000_000);

fn create_store() -> (tempfile::TempDir, Store) {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::create(directory.path()).unwrap();
    (directory, store)
}

fn create_event(job_id: &str, user: &str) -> Event {
    let job = Job { id: job_id.into(), user: Some(user.into()), ..Job::default() };
    Event { id: format!("event-{job_id}"), ..Event::new(EventKind::Failed, NOW, job) }
}

/// Stores an event of `user` and a queued message for it.
fn insert_queued_message(store: &mut Store, job_id: &str, user: &str) -> QueuedMessage {
    let recipient = Recipient { address: format!("mail:{user}"), target: user.into(), audience: Audience::Owner };
    let insert_rows = |writer: &StoreWriter| {
        let (event, _) = writer.upsert_event(&create_event(job_id, user), job_id, &[], NOW)?;
        let queue = writer.get_or_create_queue(&recipient, "", NOW)?;
        let mut message = QueuedMessage {
            seq: 0,
            id: job_id.into(),
            queue,
            route: StoredRoute::default(),
            thread: Some(job_id.into()),
            is_machine_readable: false,
            is_warning: false,
            form: MessageForm::Single,
            owner: Some(user.into()),
            attempts: 0,
            failing_since: None,
            cached_event: None,
        };
        message.seq = writer.insert_message(&message, event, None, NOW, NOW)?;
        let entry = OutboxEntry {
            event,
            destination: queue.destination,
            is_digest: false,
            visibility: Visibility::Private,
            is_visible_to_owner: true,
        };
        writer.insert_outbox_entry(&entry, message.seq)?;
        Ok(message)
    };
    store.write_transaction(Durability::Lazy, insert_rows).unwrap()
}

fn set_message_state(store: &mut Store, message: &QueuedMessage, state: MessageState) {
    store.write_transaction(Durability::Lazy, |writer| writer.record_attempt(message.seq, state, None, NOW)).unwrap();
}

fn count_events(store: &Store, job_id: &str, user: Option<&str>) -> usize {
    store.load_history(&HistoryFilter { parent_id: job_id, task: None, user }, 10).unwrap().len()
}

#[test]
fn failed_transaction_is_rolled_back() {
    let (_directory, mut store) = create_store();
    let result = store.write_transaction(Durability::Full, |writer| {
        writer.upsert_event(&create_event("1", "ann"), "1", &[], NOW)?;
        Err::<(), _>(rusqlite::Error::InvalidQuery)
    });
    assert!(result.is_err());
    assert_eq!(count_events(&store, "1", None), 0);
}

#[test]
fn repeated_event_is_stored_once_per_user() {
    let (_directory, mut store) = create_store();
    let is_new = ["ann", "ann", "ben"].map(|user| {
        let event = create_event("1", user);
        store.write_transaction(Durability::Lazy, |writer| writer.upsert_event(&event, "1", &[], NOW)).unwrap().1
    });
    assert_eq!(is_new, [true, false, true]);
    assert_eq!(count_events(&store, "1", Some("ben")), 1);
}

#[test]
fn page_has_the_oldest_queued_messages_of_one_queue() {
    let (_directory, mut store) = create_store();
    let sent = insert_queued_message(&mut store, "1", "ann");
    for (job_id, user) in [("2", "ann"), ("3", "ben"), ("4", "ann"), ("5", "ann")] {
        insert_queued_message(&mut store, job_id, user);
    }
    set_message_state(&mut store, &sent, MessageState::Sent);
    let page = store.load_page(sent.queue.seq, 2, NOW).unwrap();
    assert_eq!(Vec::from_iter(page.messages.iter().map(|message| message.id.as_str())), ["2", "4"]);
    assert!(page.has_more);
}

#[test]
fn moving_a_message_applies_the_maximum_visibility() {
    let (_directory, mut store) = create_store();
    let message = insert_queued_message(&mut store, "1", "ann");
    let other_queue = insert_queued_message(&mut store, "2", "ben").queue;
    assert_eq!(store.list_members(message.seq).unwrap()[0].visibility, Visibility::Private);
    store
        .write_transaction(Durability::Lazy, |writer| {
            writer.move_message(message.seq, &other_queue, Visibility::Public)
        })
        .unwrap();
    assert_eq!(store.list_members(message.seq).unwrap()[0].visibility, Visibility::Public);
}

#[test]
fn retry_reopens_only_the_owners_messages() {
    let (_directory, mut store) = create_store();
    for (job_id, user) in [("1", "ann"), ("2", "ben")] {
        let message = insert_queued_message(&mut store, job_id, user);
        set_message_state(&mut store, &message, MessageState::Failed);
    }
    assert_eq!(store.write_transaction(Durability::Lazy, |writer| writer.retry_messages(Some("ann"), NOW)).unwrap(), 1);
    let states = ["ann", "ben"].map(|user| store.list_unsent_groups(Some(user)).unwrap()[0].state);
    assert_eq!(states, [MessageState::Open, MessageState::Failed]);
}

#[test]
fn prune_retains_the_events_of_unsent_messages() {
    let (_directory, mut store) = create_store();
    let sent = insert_queued_message(&mut store, "1", "ann");
    insert_queued_message(&mut store, "2", "ann");
    set_message_state(&mut store, &sent, MessageState::Sent);
    store.write_transaction(Durability::Lazy, |writer| writer.prune_expired_rows(NOW + Seconds::days(1))).unwrap();
    assert_eq!(["1", "2"].map(|job_id| count_events(&store, job_id, None)), [0, 1]);
}

#[test]
fn lease_is_exclusive_until_dropped() {
    let directory = tempfile::tempdir().unwrap();
    let lease = Lease::acquire(directory.path()).unwrap().unwrap();
    let holder = Lease::acquire(directory.path()).unwrap().err().unwrap();
    assert_eq!(holder.pid, std::process::id());
    drop(lease);
    assert!(Lease::acquire(directory.path()).unwrap().is_ok());
}

#[test]
fn lease_of_a_killed_watcher_is_acquired_once_its_child_releases_the_lock() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("lease.1");
    let holder = LeaseHolder { host: host::get_hostname(), pid: i32::MAX as u32 };
    std::fs::write(&path, serde_json::to_vec(&holder).unwrap()).unwrap();
    let inherited_file = File::open(path).unwrap();
    inherited_file.lock().unwrap();
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(100));
        drop(inherited_file);
    });
    assert!(Lease::acquire(directory.path()).unwrap().is_ok());
}

fn count_dictionaries(store: &Store) -> i64 {
    store.db.query_row("SELECT count(*) FROM dictionaries", [], |row| row.get(0)).unwrap()
}

#[test]
fn events_are_readable_after_their_dictionary_is_replaced_or_rolled_back() {
    let (directory, mut store) = create_store();
    let write_events = |writer: &StoreWriter, user: &str| {
        (0..100).try_for_each(|id| writer.upsert_event(&create_event(&id.to_string(), user), "", &[], NOW).map(drop))
    };
    let write_and_fail =
        |writer: &StoreWriter| write_events(writer, "ben").and(Err::<(), _>(rusqlite::Error::InvalidQuery));
    assert!(store.write_transaction(Durability::Lazy, write_and_fail).is_err());
    store.write_transaction(Durability::Lazy, |writer| write_events(writer, "ann")).unwrap();
    assert_eq!(count_dictionaries(&store), 3);
    for reader in [&store, &Store::open(directory.path()).unwrap().unwrap()] {
        for id in (0..100).map(|id| id.to_string()) {
            let history = reader.load_history(&HistoryFilter { parent_id: &id, task: None, user: None }, 9).unwrap();
            assert_eq!(Vec::from_iter(history.into_iter().map(|stored| stored.event)), [create_event(&id, "ann")]);
        }
    }
}

#[test]
fn dictionary_is_pruned_with_the_last_row_that_uses_it() {
    let (_directory, mut store) = create_store();
    let message = insert_queued_message(&mut store, "1", "ann");
    let prune_store = |store: &mut Store| {
        store.write_transaction(Durability::Lazy, |writer| writer.prune_expired_rows(NOW + Seconds::days(2))).unwrap();
        (count_events(store, "1", None), count_dictionaries(store))
    };
    assert_eq!(prune_store(&mut store), (1, 1));
    set_message_state(&mut store, &message, MessageState::Sent);
    assert_eq!(prune_store(&mut store), (0, 0));
}
