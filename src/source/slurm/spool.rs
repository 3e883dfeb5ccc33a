//! The directory in which `jobherald-mail` leaves slurmctld's calls for the watcher.

use crate::parse::mail_call::MailCall;
use anyhow::Context;
use nix::unistd::{AccessFlags, access};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const MAX_CALLS_PER_POLL: usize = 20_000;

pub fn write_call(directory: &Path, call: &MailCall) -> anyhow::Result<()> {
    let name = format!("{}-{}", jiff::Timestamp::now().as_nanosecond(), std::process::id());
    let temp_path = directory.join(format!(".{name}"));
    let write_file = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&temp_path)?;
        file.write_all(&serde_json::to_vec(call)?)?;
        file.sync_data()?;
        fs::rename(&temp_path, directory.join(name + ".call"))?;
        File::open(directory)?.sync_all()
    };
    write_file().with_context(|| format!("cannot write to the spool {}", directory.display()))
}

#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    #[error("others may write to {}, so calls in it could be forged: run `chmod 700` on it", .0.display())]
    WritableByOthers(PathBuf),
    #[error("cannot remove calls from {}: {}; run the watcher as root or as its owner", .0.display(), .1.desc())]
    NotWritable(PathBuf, nix::errno::Errno),
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
}

/// Returns the error that prevents trusting or emptying the spool in `directory`, if any.
pub fn find_permission_error(directory: &Path) -> Option<SpoolError> {
    match fs::metadata(directory).and_then(|metadata| directory.read_dir().map(|_| metadata)) {
        Ok(metadata) if metadata.mode() & 0o022 != 0 => Some(SpoolError::WritableByOthers(directory.into())),
        Ok(_) => {
            access(directory, AccessFlags::W_OK).err().map(|errno| SpoolError::NotWritable(directory.into(), errno))
        }
        Err(error) => Some(SpoolError::Unreadable(directory.into(), error)),
    }
}

/// The files of the pending calls, oldest first.
pub fn list_calls(directory: &Path) -> Vec<PathBuf> {
    if find_permission_error(directory).is_some() {
        return Vec::new();
    }
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "call"))
        .collect();
    paths.sort();
    paths.truncate(MAX_CALLS_PER_POLL);
    paths
}

/// An invalid file is renamed to `.bad`, so that it is not read again.
pub fn read_call(path: &Path) -> Option<MailCall> {
    let call = File::open(path)
        .map_err(anyhow::Error::from)
        .and_then(|file| Ok(serde_json::from_reader(std::io::BufReader::new(file.take(1 << 20)))?));
    call.inspect_err(|error| {
        tracing::warn!("{} is not a valid MailProg spool entry, and is renamed to .bad: {error}", path.display());
        let _ = fs::rename(path, path.with_extension("bad"));
    })
    .ok()
}
