//! `init`.

mod prompts;
mod site;

use super::destinations::Destinations;
use super::keep_alive::{self, format_config_option};
use super::subscribe::{RuleOptions, add_notifier};
use super::{create_context, load_context, print_lines, sample};
use crate::config::{Config, ConfigEditor, ConfigError, OWNER, Site, SlurmSettings, quote_toml, write_file};
use crate::context::AppContext;
use anyhow::bail;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

/// Write a first configuration, send a test, and show how to keep the watcher alive
///
/// On a terminal, and with no destination given, it prompts for the settings. Where the site already runs a watcher, `jobherald subscribe` is all that a user needs.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  jobherald init                                  Interactive setup
  jobherald init --slack                          Your own jobs, in Slack; prompts for the URL
  jobherald init --mattermost --accounts nlp      A group's jobs, in its channel
  jobherald init --keep-alive                     Only show how to keep a watcher alive here
  sudo jobherald init --site --smtp smtp://mail.example.org --domain example.org")]
pub struct InitArgs {
    /// For every user of the cluster: writes /etc/jobherald/config.toml and site.toml. Destinations are then notified of incidents
    #[arg(long)]
    site: bool,
    /// With --site: take over Slurm's own mail. Adds a `requested` rule and creates MailProg's spool directory
    #[arg(long, requires = "site")]
    mail_prog: bool,
    /// Whose jobs to watch [default: your own]
    #[arg(long, value_name = "USER,…", value_delimiter = ',', conflicts_with = "site")]
    users: Vec<String>,
    /// Watch everyone's jobs in these accounts
    #[arg(long, value_name = "ACCOUNT,…", value_delimiter = ',', conflicts_with = "site")]
    accounts: Vec<String>,
    /// The cluster's name in messages [default: Slurm's]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
    /// Send no test message
    #[arg(long)]
    no_test: bool,
    /// The relay, such as smtp://mail.example.org [default: this machine's sendmail]
    #[arg(long, value_name = "URL", help_heading = "Mail")]
    smtp: Option<String>,
    /// The sender, such as 'HPC <hpc@example.org>'
    #[arg(long, value_name = "ADDRESS", help_heading = "Mail")]
    from: Option<String>,
    /// The domain appended to a user name to form the mail address
    #[arg(long, help_heading = "Mail")]
    domain: Option<String>,
    /// Show how to keep a watcher alive on this machine
    #[arg(long, group = "step", conflicts_with = "site", help_heading = STEP_HEADING)]
    keep_alive: bool,
    /// Print a systemd unit for this program: a user's, or with --site the site's
    #[arg(long, group = "step", help_heading = STEP_HEADING)]
    unit: bool,
    /// Write the public site.toml from the site's configuration
    #[arg(long, group = "step", help_heading = STEP_HEADING)]
    declare: bool,
    #[command(flatten)]
    destinations: Destinations,
}

const STEP_HEADING: &str = "One step alone";

pub async fn run_init(mut args: InitArgs, config_path: Option<PathBuf>) -> anyhow::Result<()> {
    let is_site_config = args.site || args.declare;
    let path = config_path.clone().unwrap_or_else(if is_site_config {
        Site::get_config_path
    } else {
        Config::get_default_path
    });
    if args.unit {
        return Ok(std::io::stdout().write_all(keep_alive::render_unit(args.site, config_path.as_deref()).as_bytes())?);
    } else if args.keep_alive {
        print_lines(keep_alive::format_instructions(&load_context(config_path.as_deref())?).await);
        return Ok(());
    }
    let output_paths = [(!args.declare).then(|| path.clone()), is_site_config.then(Site::get_path)];
    if let Some(path) = output_paths.iter().flatten().find(|path| path.symlink_metadata().is_ok() && !args.force) {
        bail!(ConfigError::new(format!(
            "{} exists, and was left as it is: edit it, or add --force to replace it",
            path.display()
        )));
    } else if args.declare {
        return site::write_site_file(&load_context(Some(&path))?.config);
    } else if path == Path::new("-") {
        bail!(ConfigError::new("--config must name the file to write".into()));
    }

    if args.destinations.list_options().iter().all(|(.., value)| value.is_none()) && std::io::stdin().is_terminal() {
        prompts::prompt_for_options(&mut args)?;
    }
    let slurm_conf = keep_alive::query_slurm_conf(SlurmSettings::default()).await;
    args.cluster = args.cluster.or(slurm_conf.get("ClusterName").cloned());
    let text = build_config(&mut args)?.to_string();
    let context = Config::parse(&text, Some(&path))
        .and_then(create_context)
        .map_err(|error| ConfigError::new(format!("nothing was written: {}", error.message)))?;
    let config = &context.config;

    if args.site {
        site::create_directory()?;
    }
    write_file(&path, &text, 0o600)?;
    print_lines(format!("Wrote {}, which only you can read.", path.display()));
    if args.site {
        site::write_site_file(config)?;
    }
    if args.mail_prog {
        site::create_spool(config, slurm_conf.get("SlurmUser").map(String::as_str))?;
    }
    let undelivered = if args.no_test { Vec::new() } else { send_test_messages(&context).await? };
    if slurm_conf.is_empty() {
        print_lines("Slurm did not respond on this host; `jobherald check` shows the error.");
    }
    if args.site {
        print_lines(format!("\n{}", site::format_next_steps(config, args.mail_prog)));
    } else {
        if config.get_other_site_watcher().is_some() {
            print_lines(
                "This site runs a watcher: for your own jobs, `jobherald subscribe` would do without one of your own.",
            );
        }
        print_lines(format!("\nMessages need a watcher. {}", keep_alive::format_instructions(&context).await));
    }
    if !undelivered.is_empty() {
        let option = format_config_option(Some(&path));
        bail!(
            "no test reached {}\nFix the configuration, then run `jobherald check --send{option}`.",
            undelivered.join("; ")
        );
    }
    Ok(())
}

fn build_config(args: &mut InitArgs) -> anyhow::Result<ConfigEditor> {
    let format_line = |key, value: &Option<String>| {
        value.as_ref().map_or_else(String::new, |value| format!("{key} = {}\n", quote_toml(value)))
    };
    let format_list = |key, names: &[String]| match names {
        [] => String::new(),
        names => format!("{key} = {}\n", toml::Value::from(names.to_vec())),
    };
    let mut editor = ConfigEditor::new(
        "# jobherald's configuration. After a change, run `jobherald check` and reload the watcher.",
    )?;
    editor.set_value("cluster", args.cluster.as_deref());
    editor.set_value("state_dir", args.site.then_some("/var/lib/jobherald"));
    let scope = if args.site {
        "users = \"all\"".into()
    } else {
        format_list("users", &args.users) + &format_list("accounts", &args.accounts)
    };
    editor.append_tables(&format!("[[source]]\ntype = \"slurm\"\n{scope}"))?;
    let smtp =
        [format_line("url", &args.smtp), format_line("from", &args.from), format_line("domain", &args.domain)].concat();
    if !smtp.is_empty() {
        editor.append_tables(&format!("[smtp]\n{smtp}"))?;
    }

    let destinations = args.destinations.read_values()?;
    let mut names =
        destinations.iter().map(|new| add_notifier(&mut editor, new, None)).collect::<Result<Vec<_>, _>>()?;
    let is_group = !args.users.is_empty() || !args.accounts.is_empty();
    let rules = if args.site {
        for rule in RuleOptions::list_site_rules() {
            editor.add_rule(&rule, None, OWNER)?;
        }
        if args.mail_prog {
            editor.add_rule("name = \"requested with --mail-type\"\nrequested = true", None, OWNER)?;
        }
        vec!["name = \"incidents\"\non = \"incident\"".into()]
    } else if is_group {
        RuleOptions::list_failure_rules()
    } else {
        RuleOptions::default().build_rules(false)?
    };
    if names.is_empty() && !args.site {
        if is_group {
            bail!(ConfigError::new(
                "specify the group's destination: --slack URL, --mattermost URL or --email ADDRESS".into()
            ));
        }
        names.push(OWNER.into());
    }
    for name in &names {
        rules.iter().try_for_each(|rule| editor.add_rule(rule, None, name))?;
        if is_group || args.site {
            RuleOptions::default()
                .build_rules(true)?
                .iter()
                .try_for_each(|rule| editor.add_rule(rule, Some("weekly mon 08:00"), name))?;
        }
    }
    Ok(editor)
}

/// Returns the destinations that failed. `owner` is tested only if it is the only notifier.
async fn send_test_messages(context: &AppContext) -> anyhow::Result<Vec<String>> {
    let config = &context.config;
    let transport = context.create_transport()?;
    let mut undelivered = Vec::new();
    let notifiers = &config.rule_set.notifiers;
    for (name, entry) in notifiers.iter().filter(|(name, _)| *name != OWNER || notifiers.len() == 1) {
        for (destination, result) in
            sample::send_sample(name, &*entry.notifier, &config.user, context, &transport).await
        {
            match result {
                Ok(()) => print_lines(format!("Sent a test message to {destination}.")),
                Err(error) => undelivered.push(format!("{destination}: {error}")),
            }
        }
    }
    Ok(undelivered)
}
