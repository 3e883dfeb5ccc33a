//! `completions` and `man-pages`, both generated from the same text as `--help`.

use super::Cli;
use anyhow::Context;
use clap::CommandFactory;
use std::io::Write;
use std::path::PathBuf;

/// Print a shell's completions
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(jobherald completions bash)    In ~/.bashrc
  jobherald completions fish > ~/.config/fish/completions/jobherald.fish")]
pub struct Completions {
    shell: clap_complete::Shell,
}

/// Write a man page for each command
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  jobherald man-pages ~/.local/share/man/man1")]
pub struct ManPages {
    directory: PathBuf,
}

pub fn print_completions(Completions { shell }: Completions) -> anyhow::Result<()> {
    // The library panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "jobherald", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn write_man_pages(ManPages { directory }: ManPages) -> anyhow::Result<()> {
    std::fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &directory))
        .with_context(|| format!("cannot write to {}", directory.display()))
}
