//! The machine that this program runs on, and the user who runs it.

mod clock;
mod groups;

pub use clock::Clock;
pub use groups::find_group_id;

use crate::util::text::Text;
use nix::unistd::{self, Gid, Uid, User};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

/// A user of this machine.
#[derive(Clone, Debug)]
pub struct Account {
    pub name: Text,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

/// A static build has no NSS, so it finds LDAP and SSSD users through the system's own commands.
const IS_STATIC: bool = cfg!(target_env = "musl");

/// The user directory (NSS) did not respond, so the user may or may not exist.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot look up user {user}: {cause}")]
pub struct DirectoryError {
    pub user: String,
    pub cause: String,
}

fn run_with_timeout(program: &str, arguments: &[&str]) -> std::io::Result<Output> {
    Command::new("timeout").args(["5", program]).args(arguments).output()
}

/// Each of these may block on a directory service.
impl Account {
    /// `Ok(None)` only if the directory reported that there is no such user.
    pub fn find_by_name(name: &str) -> Result<Option<Self>, DirectoryError> {
        let account = Self::resolve_entry(name, User::from_name(name))?;
        // getent takes a name of digits for a uid.
        Ok(account.filter(|account| account.name.eq_ignore_ascii_case(name)))
    }

    pub fn find_by_uid(uid: u32) -> Result<Option<Self>, DirectoryError> {
        Self::resolve_entry(&uid.to_string(), User::from_uid(Uid::from_raw(uid)))
    }

    /// Treats a directory error as an unknown user.
    pub fn lookup_name(name: &str) -> Option<Self> {
        Self::find_by_name(name).ok().flatten()
    }

    pub fn lookup_uid(uid: u32) -> Option<Self> {
        Self::find_by_uid(uid).ok().flatten()
    }

    fn resolve_entry(key: &str, entry: nix::Result<Option<User>>) -> Result<Option<Self>, DirectoryError> {
        let result = match entry {
            Ok(Some(user)) => Ok(Some(user.into())),
            _ if IS_STATIC => Self::query_getent(key),
            Ok(None) => Ok(None),
            Err(errno) => Err(errno.into()),
        };
        result.map_err(|error| DirectoryError { user: key.into(), cause: error.to_string() })
    }

    fn query_getent(key: &str) -> std::io::Result<Option<Self>> {
        const KEY_NOT_FOUND: i32 = 2;
        const COMMAND_NOT_FOUND: i32 = 127;
        let output = match run_with_timeout("getent", &["passwd", "--", key]) {
            // Without these commands, /etc/passwd is the only directory.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            output => output?,
        };
        match output.status.code() {
            Some(0) => Ok(Self::parse_passwd_line(&String::from_utf8_lossy(&output.stdout))),
            Some(KEY_NOT_FOUND | COMMAND_NOT_FOUND) => Ok(None),
            _ => Err(std::io::Error::other(format!("getent failed or timed out ({})", output.status))),
        }
    }

    fn parse_passwd_line(line: &str) -> Option<Self> {
        let [name, _, uid, gid, _, home, ..] = line.trim_end().split(':').collect::<Vec<_>>()[..] else { return None };
        Some(Self { name: name.into(), uid: uid.parse().ok()?, gid: gid.parse().ok()?, home: home.into() })
    }

    pub fn query_group_ids(&self) -> Vec<u32> {
        let query_id_command = || {
            let output = run_with_timeout("id", &["-G", "--", &self.name]).ok().filter(|id| id.status.success())?;
            String::from_utf8_lossy(&output.stdout).split_whitespace().map(|gid| gid.parse().ok()).collect()
        };
        let query_libc = || {
            let groups =
                unistd::getgrouplist(&std::ffi::CString::new(self.name.as_str()).ok()?, Gid::from_raw(self.gid))
                    .ok()?;
            Some(groups.into_iter().map(Gid::as_raw).collect())
        };
        IS_STATIC.then(query_id_command).flatten().or_else(query_libc).unwrap_or_else(|| vec![self.gid])
    }
}

impl From<User> for Account {
    fn from(user: User) -> Self {
        Self { name: user.name.into(), uid: user.uid.as_raw(), gid: user.gid.as_raw(), home: user.dir }
    }
}

static CURRENT_ACCOUNT: LazyLock<Option<Account>> = LazyLock::new(|| Account::lookup_uid(get_uid()));

/// glibc reserves 64 MiB of address space for each thread's arena, which can exceed a login node's `ulimit -v`.
/// Call it before any thread is started.
pub fn limit_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
        if getrlimit(Resource::RLIMIT_AS).is_ok_and(|(limit, _)| limit != RLIM_INFINITY) {
            // SAFETY: `mallopt` takes two integers, and no other thread is allocating.
            unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1) };
        }
    }
}

/// Whether `anstream` passes colour codes to stdout.
pub fn is_stdout_coloured() -> bool {
    static CHOICE: LazyLock<anstream::ColorChoice> = LazyLock::new(|| anstream::AutoStream::choice(&std::io::stdout()));
    *CHOICE != anstream::ColorChoice::Never
}

pub fn get_uid() -> u32 {
    Uid::effective().as_raw()
}

pub fn get_user_name() -> Text {
    CURRENT_ACCOUNT.as_ref().map_or_else(|| get_uid().to_string().into(), |account| account.name.clone())
}

pub fn get_home_directory() -> PathBuf {
    std::env::home_dir().or_else(|| Some(CURRENT_ACCOUNT.as_ref()?.home.clone())).unwrap_or_else(|| "/".into())
}

pub fn get_state_directory() -> PathBuf {
    let state_home = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    state_home.unwrap_or_else(|| get_home_directory().join(".local/state")).join("jobherald")
}

pub fn get_hostname() -> String {
    unistd::gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().into())
}

/// Whether other machines may write to `path` too: NFS, Lustre, GPFS, Ceph, FUSE, BeeGFS, PanFS, SMB, AFS or WEKA.
pub fn is_on_network_filesystem(path: &Path) -> bool {
    const NETWORK_FILESYSTEM_TYPES: [u32; 11] = [
        0x6969,
        0x0bd0_0bd0,
        0x4750_4653,
        0x00c3_6400,
        0x6573_5546,
        0x1983_0326,
        0xaad7_aaea,
        0xff53_4d42,
        0xfe53_4d42,
        0x5346_414f,
        0x1803_1977,
    ];
    nix::sys::statfs::statfs(path)
        .is_ok_and(|filesystem| NETWORK_FILESYSTEM_TYPES.contains(&(filesystem.filesystem_type().0 as u32)))
}
