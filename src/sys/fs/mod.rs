//! Opens files whose paths a hostile target chose.
//!
//! A [`Root`] resolves a path inside the target's root directory, whatever symlinks are in the way. Only regular files
//! are opened, and each call gives up after a deadline, since the target may be serving the filesystem itself.
//! [`state`] then says which file was opened, so that it can be compared with the one that was mapped.

mod filesystem;
mod identity;
mod regular;
mod root;
mod search;

pub(crate) use identity::{cached_inode, inode_in_maps, state};
pub(crate) use regular::{is_oversized, open_link};
pub(crate) use root::{FileTree, Root};
