//! Failures of a whole operation.

use std::{fmt, io};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A failure: the thing, the cause and, where there is one, the next step.
#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
    pub(crate) details: Vec<String>,
    pub(crate) help: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    Failed,
    Usage,
    /// The process is gone, or never had user memory.
    NoProcess,
    Denied,
    NoSpace,
    /// The reader of our output has had enough.
    BrokenPipe,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Failed, message: message.into(), details: Vec::new(), help: None }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(message).kind(ErrorKind::Usage)
    }

    pub(crate) fn kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn detail(mut self, line: impl Into<String>) -> Self {
        self.details.push(line.into());
        self
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::text::printable(self.message.as_bytes()))?;
        let help = self.help.iter().map(|help| format!("help: {help}"));
        let mut lines = self.details.iter().cloned().chain(help);
        lines.try_for_each(|line| write!(f, "\n  {}", crate::text::printable(line.as_bytes())))
    }
}

impl std::error::Error for Error {}

pub(crate) const MORE_FILES: &str = "raise the hard limit on open files (`ulimit -Hn`, or LimitNOFILE= in a unit)";

/// The system's words for an error, without its number.
pub(crate) fn cause(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

/// Says what was being done when a system call failed.
pub(crate) trait Context<T> {
    fn context(self, what: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl FnOnce() -> String) -> Result<T> {
        use io::ErrorKind::*;
        self.map_err(|error| {
            let error = error.into();
            let failure = Error::new(format!("{}: {}", what(), cause(&error)));
            match error.kind() {
                BrokenPipe => failure.kind(ErrorKind::BrokenPipe),
                StorageFull | QuotaExceeded | FileTooLarge => failure
                    .kind(ErrorKind::NoSpace)
                    .help("free some space there (`perfmap-gen gc` prunes the store) and run it again"),
                PermissionDenied => failure.kind(ErrorKind::Denied).help("check its owner and mode, or run as root"),
                ReadOnlyFilesystem => failure.help("choose a writable place"),
                NotFound => failure.help("check the path"),
                _ if error.raw_os_error() == Some(libc::EMFILE) => failure.help(MORE_FILES),
                _ => failure,
            }
        })
    }
}

/// An error for bytes that are not what their format says.
pub(crate) fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// Tells a failure to read the target's file, which costs only that file, from one to write ours.
pub(crate) fn is_the_target_s_fault(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData || error.raw_os_error() == Some(libc::EIO)
}
