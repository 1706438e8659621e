//! Finds the file behind a mapping, and that file's debug files.
//!
//! The [`Locator`] does the finding. It has the user's [`Hints`], and is given the [`Surroundings`] of each process.
//!
//! - For a mapping of a file, each of the [`places`] offers candidates, and the resolver chooses among them.
//! - Code with no usable file behind it is recognized by its [`content`]. Its binary may be [`embedded`] in a larger
//!   file, or [`scattered`] over gVisor's memory.
//! - [`debug`] finds a binary's debug files, here or in the [`slow`] sources, which are [`archives`] and [`debuginfod`].
//! - [`packages`] finds the distribution and package that a binary is from.
//! - [`merged`] opens the JIT logs that nothing watched.
//!
//! Whichever way a file is found, [`verify`] checks it.

mod archives;
mod content;
mod debug;
#[cfg(feature = "debuginfod")]
mod debuginfod;
/// A library that is built without the client has no servers to ask.
#[cfg(not(feature = "debuginfod"))]
mod debuginfod {
    pub(super) fn default_servers() -> Vec<String> {
        Vec::new()
    }

    pub(super) fn fetch(
        _: crate::base::id::BuildId,
        _: &crate::base::text::Name,
        _: &[&str],
        _: Option<&str>,
    ) -> Option<std::path::PathBuf> {
        None
    }
}
mod directory;
mod embedded;
mod images;
mod locator;
pub(crate) mod merged;
mod named;
mod offer;
mod packages;
mod places;
mod probes;
mod scattered;
mod slow;
mod surroundings;
mod unbacked;
mod verify;

pub(crate) use content::{Recognized, Unrecognized};
pub(crate) use locator::Locator;
pub(crate) use named::{Flags, Hints, SiblingPath};
pub(crate) use places::Query;
pub(crate) use slow::{DebugServer, NeededBinaries};
pub(crate) use surroundings::Surroundings;
pub(crate) use unbacked::UnbackedPage;
pub(crate) use verify::examine;
