//! `jobherald-mail -s SUBJECT ADDRESS`, as slurmctld calls its `MailProg`: spools the invocation and exits immediately.

use crate::config::{ConfigError, Site};
use crate::parse::mail_call::MailCall;
use crate::source::slurm::spool;
use std::ffi::{OsStr, OsString};
use std::path::Path;

/// The `argv[0]` that selects this mode.
pub const NAME: &str = "jobherald-mail";

/// Slurm 20.11 and older set `argv[0]` to `mail`, whatever the path of MailProg.
pub fn is_program_name(argv0: &OsStr) -> bool {
    Path::new(argv0).ends_with(NAME) || argv0 == "mail"
}

pub fn run_mail_prog(arguments: impl Iterator<Item = OsString>) -> anyhow::Result<()> {
    let to_string = |value: OsString| value.to_string_lossy().into_owned();
    let arguments: Vec<_> = arguments.map(to_string).collect();
    let address = match &arguments[..] {
        [flag, _subject, addresses @ ..] if flag == "-s" && !addresses.is_empty() => addresses.join(","),
        _ => {
            return Err(ConfigError::new(format!(
                "usage: {NAME} -s SUBJECT ADDRESS (it is for MailProg in slurm.conf)"
            ))
            .into());
        }
    };
    let environment = std::env::vars_os()
        .map(|(name, value)| (to_string(name), to_string(value)))
        .filter(|(name, _)| name.starts_with("SLURM_"))
        .collect();
    spool::write_call(&Site::get_mail_spool(Site::load()?.as_ref()), &MailCall { version: 1, address, environment })
}
