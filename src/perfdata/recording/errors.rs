//! The errors for a recording that cannot be read, each with its next step.

use crate::base::error::{Context, Error};
use std::convert::Infallible;
use std::io;

pub(crate) fn unreadable(name: &str, error: io::Error) -> Error {
    let help = match error.kind() {
        io::ErrorKind::NotFound => "make one with `perf record`, or name it with -i",
        io::ErrorKind::InvalidData => "give -i an intact file from `perf record`",
        io::ErrorKind::InvalidInput => "give -i the separate files, or the directory that has them",
        io::ErrorKind::Unsupported => {
            "use the perfmap-gen that wrote it; stock perf reads it as it is"
        }
        _ => "perf makes its files readable only by the user who recorded them",
    };
    let Err(failure) = Err::<Infallible, _>(error).context(|| format!("cannot read {name}"));
    failure.help(help)
}

/// The failure of a stream that ends inside a record.
pub(crate) fn cut_short(name: &str) -> Error {
    Error::new(format!("{name} is cut short, as when perf is killed; the result has all up to its last whole record"))
        .help("see why the program that wrote it ended, and record again")
}
