//! `perfmap-gen explain`: why does this code have no name?
//!
//! It prints a [`table`] with one row for each binary, and a next step for each binary that lacks names. The rows
//! come from scanning [`live`] processes, or from resolving the samples of a [`recording`].

pub(super) mod live;
pub(super) mod recording;
mod table;
