//! Writes files that appear whole or not at all.
//!
//! An [`AtomicFile`] gets its name only when it is finished. An [`OutputFile`] is what `-o` points to, which is such a file
//! unless it is standard output, a pipe or a device.

mod file;
mod output;

pub(crate) use file::{
    AtomicFile, TEMP_PREFIX, create_private_dir, directory_of, write, write_synced,
};
pub(crate) use output::{OutputFile, cannot_write, is_same_file, write_output};
