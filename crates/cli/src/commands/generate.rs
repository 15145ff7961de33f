//! `sjoule generate`: the man pages and shell completions, for `make install` and the packages.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::{Outcome, SUCCESS};

/// Write the man pages to DIR/man, and the shell completions to DIR/completions
#[derive(clap::Args)]
pub struct Arguments {
    dir: PathBuf,
}

/// `whole` is the command line of the tool.
pub fn run(arguments: &Arguments, whole: &Command) -> Outcome {
    write_all(&arguments.dir, for_users(whole))
        .with_context(|| format!("cannot write to {}", arguments.dir.display()))?;
    Ok(SUCCESS)
}

fn write_all(dir: &Path, mut tool: Command) -> anyhow::Result<()> {
    let (man, completions) = (dir.join("man"), dir.join("completions"));
    fs::create_dir_all(&man)?;
    fs::create_dir_all(&completions)?;

    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut tool, "sjoule", &completions)?;
    }
    for command in tool.get_subcommands().chain([&tool]) {
        let page = Man::new(command.clone()).source(concat!("sjoule ", env!("CARGO_PKG_VERSION")));
        fs::write(man.join(page.get_filename()), render(&page, command)?)?;
    }
    Ok(())
}

/// The command line without its hidden subcommands, because clap would offer completions for them.
fn for_users(whole: &Command) -> Command {
    let mut tool = Command::new("sjoule")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
        .subcommand_required(true)
        .disable_help_subcommand(true);
    tool.build();
    tool
}

/// The man page. The examples get their own section, in which lines are not reflowed.
fn render(page: &Man, command: &Command) -> anyhow::Result<Vec<u8>> {
    let mut text = Vec::new();
    page.render_title(&mut text)?;
    page.render_name_section(&mut text)?;
    page.render_synopsis_section(&mut text)?;
    page.render_description_section(&mut text)?;
    page.render_options_section(&mut text)?;
    if command.has_subcommands() {
        page.render_subcommands_section(&mut text)?;
    }
    let after_help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (examples, status) = after_help.split_once("\n\n").unwrap_or((&after_help, ""));
    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]).control("nf", []);
    for line in examples.lines().skip(1) {
        roff.text([roman(line.trim_start())]);
    }
    roff.control("fi", []);
    if !status.is_empty() {
        roff.control("SH", ["EXIT STATUS"]).text([roman(status)]);
    }
    roff.control("SH", ["SEE ALSO"]).text([roman("sjoule(1), sacct(1), acct_gather.conf(5)")]);
    roff.to_writer(&mut text)?;
    Ok(text)
}
