//! The `sluice` command.

mod check;
mod columns;
mod describe;
mod keys;
mod output;
mod replay;
mod size;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::output::printable;

/// Checks rate-limit policies, tries them on recorded traffic, suggests numbers, and looks after blocked keys.
#[derive(Parser)]
#[command(name = "sluice", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Validates a policy, says each rule in plain words, and warns of likely mistakes
    Check {
        /// The policy, in TOML
        file: PathBuf,
    },
    /// Lists who is blocked in a shared store, and bans or releases them
    Keys(keys::Arguments),
    /// Runs recorded traffic through a policy in virtual time
    Replay(replay::Arguments),
    /// Suggests a rate and a burst from what the downstream can take
    Size(size::Arguments),
}

/// Runs the `sluice` command. This function is not part of the library's API.
pub fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let mut out = io::BufWriter::new(io::stdout().lock());
    let result = match command {
        Command::Check { file } => check::run(&file, &mut out),
        Command::Keys(arguments) => keys::run(&arguments, &mut out),
        Command::Replay(arguments) => replay::run(&arguments, &mut out),
        Command::Size(arguments) => size::run(&arguments, &mut out),
    };
    match result.and_then(|()| Ok(out.flush()?)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has seen enough.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            error.to_string().lines().enumerate().for_each(|(index, line)| {
                eprintln!("{}{}", if index == 0 { "error: " } else { "" }, printable(line))
            });
            ExitCode::FAILURE
        }
    }
}
