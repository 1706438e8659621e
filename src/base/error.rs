//! Failures of a whole operation.

use crate::base::text::printable;
use std::{fmt, io};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The failure of a whole operation.
///
/// Its text names the thing, the cause and, where there is one, the next step. A program should go by
/// [`Error::kind`], since the words may change.
#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
    pub(crate) details: Vec<String>,
    pub(crate) help: Option<String>,
}

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A failure that has no kind of its own. A later release may give it one.
    Failed,
    /// The options are wrong, or contradict each other.
    Usage,
    /// There is no such process, it has exited, or it is a kernel thread and so has no user code.
    NoProcess,
    /// The kernel refused access to a process or a file.
    Denied,
    /// A disk or a quota is full, or a file would be too large.
    NoSpace,
    /// The reader of the output has closed its end.
    BrokenPipe,
    /// Another program, such as a JIT, is writing the map file, which is left as it is.
    MapInUse,
}

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            kind: ErrorKind::Failed,
            message: message.into(),
            details: Vec::new(),
            help: None,
        }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(message).with_kind(ErrorKind::Usage)
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Adds a line below the message.
    pub(crate) fn detail(mut self, line: impl Into<String>) -> Self {
        self.details.push(line.into());
        self
    }

    /// Sets the next step, in the place of any earlier one.
    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self {
            help: Some(help.into()),
            ..self
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(self.message.as_bytes()))?;
        for line in &self.details {
            write!(f, "\n  {}", printable(line.as_bytes()))?;
        }
        if let Some(help) = &self.help {
            write!(f, "\n  help: {}", printable(help.as_bytes()))?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

/// The next step when there are no descriptors left.
pub(crate) const MORE_FILES: &str =
    "raise the hard limit on open files (`ulimit -Hn`, or LimitNOFILE= in a unit)";

/// The system's words for an error, without its number.
pub(crate) fn cause(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error") {
        Some((words, _)) => words.to_owned(),
        None => text,
    }
}

/// Says what was being done when a system call failed.
pub(crate) trait Context<T> {
    fn context(self, what: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| from_io(&error.into(), &what()))
    }
}

/// The failure of `what`, with the kind and the next step that go with the system's error.
fn from_io(error: &io::Error, what: &str) -> Error {
    use io::ErrorKind::*;
    let failure = Error::new(format!("{what}: {}", cause(error)));
    match error.kind() {
        BrokenPipe => failure.with_kind(ErrorKind::BrokenPipe),
        StorageFull | QuotaExceeded | FileTooLarge => failure
            .with_kind(ErrorKind::NoSpace)
            .help("free some space there (`perfmap-gen gc` prunes the store) and run it again"),
        PermissionDenied => failure
            .with_kind(ErrorKind::Denied)
            .help("check its owner and mode, or run as root"),
        ReadOnlyFilesystem => failure.help("choose a writable place"),
        NotFound => failure.help("check the path"),
        _ if error.raw_os_error() == Some(libc::EMFILE) => failure.help(MORE_FILES),
        _ => failure,
    }
}

/// An error for bytes that are not what their format says.
pub(crate) fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// Tells a failure to read the target's file, which costs only that file, from one to write ours.
pub(crate) fn is_caused_by_target(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData || error.raw_os_error() == Some(libc::EIO)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_system_s_error_decides_the_kind_and_the_next_step() {
        for (number, kind, has_help) in [
            (libc::EACCES, ErrorKind::Denied, true),
            (libc::ENOSPC, ErrorKind::NoSpace, true),
            (libc::EDQUOT, ErrorKind::NoSpace, true),
            (libc::EPIPE, ErrorKind::BrokenPipe, false),
            (libc::EMFILE, ErrorKind::Failed, true),
            (libc::EIO, ErrorKind::Failed, false),
        ] {
            let error = from_io(&io::Error::from_raw_os_error(number), "cannot write");
            assert_eq!(error.kind(), kind, "{error}");
            assert_eq!(error.help.is_some(), has_help, "{error}");
            assert!(!error.to_string().contains("os error"), "{error}");
        }
    }
}
