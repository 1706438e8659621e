//! From the command line to a command, and from its outcome to an exit status.
//!
//! `arguments` declares the options with their help texts, and `values` parses what is typed for them. `convert`
//! turns the parsed options into the types that the rest of the crate works with, and `dispatch` calls the command.

mod arguments;
mod convert;
mod dispatch;
mod values;

use crate::base::error::{ErrorKind, Result};
use crate::base::log;
use crate::commands::Outcome;
use crate::sys::process;
use arguments::Cli;
use clap::{CommandFactory, Parser};
use std::process::ExitCode;

const EXIT_DONE: u8 = 0;
const EXIT_FAILED: u8 = 1;
const EXIT_BAD_USAGE: u8 = 2;
/// A binary is missing or a name is unproven under `--strict`, or `parity` has found a mismatch.
const EXIT_CHECK_FAILED: u8 = 3;

/// The command line's definition, for man pages.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the program.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let is_strict = cli.common.strict;
    log::enable(cli.common.log_level(), cli.common.json);
    process::prepare();
    let result = dispatch::run(cli);
    ExitCode::from(finish(result, is_strict))
}

/// Prints the error, if there is one, and returns the exit status.
fn finish(result: Result<Outcome>, is_strict: bool) -> u8 {
    match result {
        Ok(Outcome::Incomplete) if is_strict => EXIT_CHECK_FAILED,
        Ok(Outcome::Complete | Outcome::Incomplete) => EXIT_DONE,
        Ok(Outcome::Mismatch) => EXIT_CHECK_FAILED,
        Ok(Outcome::ChildExited(status)) => process::mirror(status),
        // The reader of our output has had enough, as `head` does.
        Err(error) if error.kind == ErrorKind::BrokenPipe => EXIT_DONE,
        Err(error) => {
            log::error(&error);
            if error.kind == ErrorKind::Usage {
                EXIT_BAD_USAGE
            } else {
                EXIT_FAILED
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Error;

    #[test]
    fn the_definition_is_consistent() {
        command().debug_assert();
    }

    #[test]
    fn each_result_has_its_exit_status() {
        let broken_pipe = Error::new("").with_kind(ErrorKind::BrokenPipe);
        for (result, is_strict, status) in [
            (Ok(Outcome::Complete), true, 0),
            (Ok(Outcome::Incomplete), false, 0),
            (Ok(Outcome::Incomplete), true, 3),
            (Ok(Outcome::Mismatch), false, 3),
            (Err(broken_pipe), false, 0),
            (Err(Error::new("")), false, 1),
            (Err(Error::usage("")), false, 2),
        ] {
            assert_eq!(finish(result, is_strict), status);
        }
    }
}
