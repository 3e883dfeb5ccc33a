//! Fills in `init`'s options by prompting on the terminal.

use super::InitArgs;
use crate::cli::destinations::Destination;
use crate::cli::print_lines;
use crate::config::{self, quote_toml};
use crate::notify::SmtpSettings;
use anyhow::bail;
use std::io::Write;

/// Prompts until `validate` returns no error message. Empty input gives `None`.
fn prompt_until_valid(prompt: &str, validate: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<String>> {
    loop {
        write!(std::io::stdout(), "{prompt} ")?;
        std::io::stdout().flush()?;
        let Some(line) = std::io::stdin().lines().next().transpose()? else {
            bail!("no answer, so nothing was written")
        };
        match (line.trim(), validate(line.trim())) {
            ("", _) => return Ok(None),
            (answer, None) => return Ok(Some(answer.into())),
            (_, Some(message)) => print_lines(format!("  {message}")),
        }
    }
}

fn prompt_for_smtp_setting(prompt: &str, key: &str) -> anyhow::Result<Option<String>> {
    prompt_until_valid(prompt, |answer| {
        config::parse_toml::<SmtpSettings>(&format!("{key} = {}", quote_toml(answer)), "")
            .err()
            .map(|error| error.message)
    })
}

pub fn prompt_for_options(args: &mut InitArgs) -> anyhow::Result<()> {
    print_lines("Press Enter to accept the default in brackets.\n");
    let (subject, default) = if args.site {
        ("Where should staff be notified of incidents", "nowhere")
    } else {
        ("Where do you want to be notified", "email")
    };
    let mut options = args.destinations.list_options();
    let kinds = options.each_ref().map(|(kind, ..)| *kind);
    let is_unknown = |answer: &str| !kinds.iter().any(|kind| kind.eq_ignore_ascii_case(answer));
    let choice = prompt_until_valid(&format!("{subject}: {}? [{default}]", kinds.join(", ")), |answer| {
        (is_unknown(answer) && answer != default).then(|| "type one of those".into())
    })?;
    let choice = choice.as_deref().unwrap_or(default).to_ascii_lowercase();
    if let Some((kind, key, value)) = options.iter_mut().find(|(kind, ..)| *kind == choice) {
        let prompt = if *kind == "email" { "Mail address:" } else { "The webhook's URL:" };
        while value.is_none() {
            **value = prompt_until_valid(prompt, |answer| {
                Destination::new(kind, key, answer).err().map(|error| error.to_string())
            })?;
        }
    }

    if (args.site || choice == "email") && args.smtp.is_none() {
        args.smtp =
            prompt_for_smtp_setting("Mail relay, such as smtp://mail.example.org: [this machine's sendmail]", "url")?;
    }
    if args.site && args.domain.is_none() {
        args.domain = prompt_for_smtp_setting("Users' mail domain, as in alice@DOMAIN: [none]", "domain")?;
    }
    if (args.site || args.smtp.is_some()) && args.from.is_none() {
        args.from = prompt_for_smtp_setting("Sender, such as HPC <hpc@example.org>: [your own user]", "from")?;
    }
    if args.site && !args.mail_prog {
        let is_yes = |answer: &str| ["y", "yes"].contains(&&*answer.to_ascii_lowercase());
        let is_no = |answer: &str| ["n", "no"].contains(&&*answer.to_ascii_lowercase());
        let answer = prompt_until_valid("Take over Slurm's own mail (--mail-type)? [no]", |answer| {
            (!is_yes(answer) && !is_no(answer)).then(|| "type yes or no".into())
        })?;
        args.mail_prog = answer.as_deref().is_some_and(is_yes);
    } else if !args.site && args.users.is_empty() && args.accounts.is_empty() {
        let accounts =
            prompt_until_valid("To watch a whole group, its Slurm accounts: [only your own jobs]", |_| None)?;
        args.accounts = accounts
            .iter()
            .flat_map(|list| list.split([',', ' ']))
            .filter(|name| !name.is_empty())
            .map(String::from)
            .collect();
    }
    print_lines("");
    Ok(())
}
