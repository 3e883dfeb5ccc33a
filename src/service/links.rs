//! Links a chat account to a user of the cluster, through a code that only that user can obtain.

use crate::host::{Account, DirectoryError};
use crate::model::{Seconds, Text, Timestamp};
use crate::store::chat::{ChatAccount, LinkedUser, RecordKind};
use crate::store::{self, Durability, Store};
use crate::util::text::compute_fingerprint;
use ring::rand::{SecureRandom, SystemRandom};

pub const CODE_TTL: Seconds = Seconds::minutes(10);
/// 32 characters, so that each random byte selects one without bias. None resembles another.
const CODE_ALPHABET: &[u8; 32] = b"23456789ABCDEFGHJKLMNPQRSTUVWXYZ";
/// 60 bits.
const CODE_LENGTH: usize = 12;
const MAX_FAILURES: u32 = 5;
/// Counted from an account's latest wrong code.
const FAILURE_TTL: Seconds = Seconds::minutes(15);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("That code is invalid, expired or already used. Run `jobherald link` on the cluster for a new one.")]
    InvalidCode,
    #[error("Too many wrong codes. Try again in {} minutes.", FAILURE_TTL / Seconds::minutes(1))]
    TooManyFailures,
    #[error("the system's random number generator failed")]
    NoRandomness,
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    #[error(transparent)]
    Store(#[from] rusqlite::Error),
}

/// It may block on the directory service.
pub fn look_up_user(name: Text) -> Result<LinkedUser, DirectoryError> {
    Ok(LinkedUser { uid: Account::find_by_name(&name)?.map(|account| account.uid), name })
}

pub fn create_link_code(store: &mut Store, user: &LinkedUser, now: Timestamp) -> Result<String, LinkError> {
    let mut bytes = [0; CODE_LENGTH];
    SystemRandom::new().fill(&mut bytes).map_err(|_| LinkError::NoRandomness)?;
    let code: String = bytes.iter().map(|&byte| char::from(CODE_ALPHABET[usize::from(byte % 32)])).collect();
    store
        .write_transaction(Durability::Full, |writer| writer.save_link_code(user, &hash_code(&code), now + CODE_TTL))?;
    Ok(code)
}

/// Returns the name of the user to whom `account` is now linked.
pub fn redeem_link_code(
    store: &mut Store,
    account: &ChatAccount,
    code: &str,
    now: Timestamp,
) -> Result<Text, LinkError> {
    let key = format!("{}/{}", account.server, account.id);
    let failure_count: u32 = store.find_chat_record(RecordKind::LinkFailures, &key, now)?.unwrap_or(0);
    if failure_count >= MAX_FAILURES {
        return Err(LinkError::TooManyFailures);
    }
    let user = store.write_transaction(Durability::Full, |writer| {
        let user = writer.take_link_code(&hash_code(code), now)?;
        match &user {
            Some(user) => writer.save_link(account, user)?,
            None => {
                writer.save_chat_record(RecordKind::LinkFailures, &key, &(failure_count + 1), now + FAILURE_TTL, now)?
            }
        }
        Ok(user)
    })?;
    user.map(|user| user.name).ok_or(LinkError::InvalidCode)
}

/// With `None`, at every server. Returns the number of links.
pub fn remove_links(store: &mut Store, user: &str, server: Option<&str>) -> store::Result<usize> {
    store.write_transaction(Durability::Full, |writer| writer.delete_links(user, server))
}

/// Ignores letter case and punctuation.
fn hash_code(code: &str) -> String {
    let characters = code.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_uppercase());
    compute_fingerprint(&[b"link code", &characters.collect::<Vec<_>>()])
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::from_unix(1_800_000_000);

    fn create_account(id: &str, team: Option<&str>) -> ChatAccount {
        ChatAccount { server: "server".into(), id: id.into(), team: team.map(String::from) }
    }

    fn create_store_and_code() -> (tempfile::TempDir, Store, String) {
        let directory = tempfile::tempdir().unwrap();
        let mut store = Store::create(directory.path()).unwrap();
        let code = create_link_code(&mut store, &LinkedUser { name: "alice".into(), uid: Some(1) }, NOW).unwrap();
        (directory, store, code)
    }

    #[test]
    fn code_links_one_account_once() {
        let (_directory, mut store, code) = create_store_and_code();
        let account = create_account("U1", Some("T1"));
        assert_eq!(redeem_link_code(&mut store, &account, &code.to_lowercase(), NOW).unwrap(), "alice");
        let second_use = redeem_link_code(&mut store, &create_account("U2", None), &code, NOW);
        assert!(matches!(second_use, Err(LinkError::InvalidCode)));
        let is_linked = |store: &Store, id, team| store.find_linked_user(&create_account(id, team)).unwrap().is_some();
        assert!(is_linked(&store, "U1", Some("T1")) && is_linked(&store, "U1", None));
        assert!(!is_linked(&store, "U1", Some("T2")) && !is_linked(&store, "U2", None));
        assert_eq!(remove_links(&mut store, "alice", None).unwrap(), 1);
        assert!(!is_linked(&store, "U1", None));
    }

    #[test]
    fn code_expires() {
        let (_directory, mut store, code) = create_store_and_code();
        let result = redeem_link_code(&mut store, &create_account("U1", None), &code, NOW + CODE_TTL);
        assert!(matches!(result, Err(LinkError::InvalidCode)));
    }

    #[test]
    fn wrong_codes_lock_out_only_their_sender() {
        let (_directory, mut store, code) = create_store_and_code();
        let account = create_account("U1", None);
        for _ in 0..MAX_FAILURES {
            assert!(matches!(redeem_link_code(&mut store, &account, "wrong", NOW), Err(LinkError::InvalidCode)));
        }
        assert!(matches!(redeem_link_code(&mut store, &account, &code, NOW), Err(LinkError::TooManyFailures)));
        assert!(redeem_link_code(&mut store, &create_account("U2", None), &code, NOW).is_ok());
    }
}
