//! Site setup: the public site file, MailProg's spool directory and the systemd service.

use crate::cli::keep_alive::{format_config_option, get_executable_path, quote_for_shell};
use crate::cli::{check, mail_prog, print_lines};
use crate::config::{Config, Site, write_file};
use anyhow::Context;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const HEADER: &str =
    "# Declares to users' commands that this site runs a watcher. It is world-readable: keep secrets out.
# `jobherald init --declare --force` writes it again from the configuration.";

/// Users need access to the directory, regardless of the umask.
pub fn create_directory() -> anyhow::Result<()> {
    let Some(directory) = Site::get_path().parent().filter(|directory| !directory.exists()).map(Path::to_owned) else {
        return Ok(());
    };
    create_with_mode(&directory, 0o755)
}

fn create_with_mode(directory: &Path, mode: u32) -> anyhow::Result<()> {
    fs::create_dir_all(directory)
        .and_then(|()| fs::set_permissions(directory, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot create {}", directory.display()))
}

pub fn write_site_file(config: &Config) -> anyhow::Result<()> {
    create_directory()?;
    write_file(&Site::get_path(), &format!("{HEADER}\n\n{}", toml::to_string(&check::build_site(config))?), 0o644)?;
    print_lines(format!("Wrote {}, which declares this watcher to users' commands.", Site::get_path().display()));
    Ok(())
}

/// `slurm_user` is as `scontrol show config` prints it.
pub fn create_spool(config: &Config, slurm_user: Option<&str>) -> anyhow::Result<()> {
    let directory = Site::get_mail_spool(Some(&check::build_site(config)));
    create_with_mode(&directory, 0o700)?;
    let uid = slurm_user.and_then(check::parse_slurm_user).map(|(_, uid)| uid);
    match uid.map(|uid| std::os::unix::fs::chown(&directory, Some(uid), None)) {
        Some(Ok(())) => print_lines(format!(
            "Made {}, the spool directory for slurmctld's MailProg invocations.",
            directory.display()
        )),
        _ => print_lines(format!("Made {}. Give it to Slurm's SlurmUser with chown.", directory.display())),
    }
    Ok(())
}

pub fn format_next_steps(config: &Config, has_mail_prog: bool) -> String {
    let option = format_config_option(config.path.as_deref());
    let is_packaged = Path::new("/usr/lib/systemd/system/jobherald.service").exists();
    let is_default_setup = config.path == Some(Site::get_config_path()) && std::env::var_os("SLURM_CONF").is_none();
    let mut steps = format!(
        "Its rules mail every user whose batch job fails, probably failed, has crashed or will never start.
To see what it would send, and send nothing:
    jobherald check{option}
    jobherald watch --dry-run{option}

To start it:\n"
    );
    if !is_packaged || !is_default_setup {
        steps += &format!("    jobherald init --site --unit{option} > /etc/systemd/system/jobherald.service\n");
    }
    steps += "    systemctl enable --now jobherald\n\n";
    steps += &format!(
        "Users' own watchers serve their subscriptions until then. Once it runs, copy {} to the other login nodes.",
        Site::get_path().display()
    );
    if has_mail_prog {
        let (program, install_command) = plan_mail_prog(&get_executable_path());
        steps += "\n\nThen, with the watcher on the controller, hand it Slurm's mail:\n";
        if let Some(command) = install_command {
            steps += &format!("    {command} {}\n", quote_for_shell(&program));
        }
        steps += &format!("    MailProg={}    (in slurm.conf)\n    scontrol reconfigure", program.display());
    }
    steps
}

/// Returns the path for `MailProg`, and the command that creates it when given that path, if one is needed.
fn plan_mail_prog(executable: &Path) -> (PathBuf, Option<String>) {
    let is_public = |path: &Path| path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o001 != 0);
    let is_in_venv = executable.ancestors().nth(2).is_some_and(|prefix| prefix.join("pyvenv.cfg").exists());
    // SlurmUser cannot follow a link into a private home, and pipx and uv delete their venvs at a reinstall.
    if is_in_venv || !executable.ancestors().all(is_public) {
        let copy = Path::new("/usr/local/bin").join(mail_prog::NAME);
        return (copy, Some(format!("install -m 755 {}", quote_for_shell(executable))));
    }
    let link = executable.with_file_name(mail_prog::NAME);
    let command = (!link.exists()).then(|| format!("ln -s {}", quote_for_shell(executable)));
    (link, command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mail_prog_is_a_copy_if_a_link_would_break() {
        let prefix = tempfile::tempdir_in("/tmp").unwrap();
        let executable = prefix.path().join("bin/jobherald");
        create_with_mode(executable.parent().unwrap(), 0o755).unwrap();
        write_file(&executable, "", 0o755).unwrap();
        let copy = ("/usr/local/bin/jobherald-mail".into(), Some(format!("install -m 755 {}", executable.display())));

        create_with_mode(prefix.path(), 0o700).unwrap();
        assert_eq!(plan_mail_prog(&executable), copy);

        create_with_mode(prefix.path(), 0o755).unwrap();
        let link = (prefix.path().join("bin/jobherald-mail"), Some(format!("ln -s {}", executable.display())));
        assert_eq!(plan_mail_prog(&executable), link);

        fs::write(prefix.path().join("pyvenv.cfg"), "").unwrap();
        assert_eq!(plan_mail_prog(&executable), copy);
    }
}
