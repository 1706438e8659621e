//! Our own reports, which `perfmap-gen report` writes.
//!
//! ```text
//! recording ─► profile::build ─► Profile ─► profile::filter ─► output::Format::write ─► table, flame graph, …
//! ```
//!
//! - [`profile`] finds each sample's callers, names every frame, and adds up the samples that have the same stack.
//!   The result is a [`profile::Profile`], which is plain data.
//! - [`output`] writes a profile, with one file for each format. A format reads nothing but the profile and the
//!   options in an [`output::View`].
//!
//! To add an output format, follow the steps at the top of `output/mod.rs`. Nothing in `profile` has to change.

pub(crate) mod clock;
pub(crate) mod output;
pub(crate) mod profile;
