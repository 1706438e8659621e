//! Bounds on what hostile input may cost. docs/limits.md lists them for users.

use std::time::Duration;

/// Bytes in one binary or debug file.
pub(crate) const FILE: u64 = 16 << 30;
/// Bytes that one section, decompressed stream or recovered binary may take in memory.
pub(crate) const IN_MEMORY: u64 = 4 << 30;
/// Bytes of a file that is mostly holes, or that must be read whole from a slow filesystem.
pub(crate) const SUSPECT_FILE: u64 = 1 << 30;
/// How many times larger than its input a decompressed section may be, beyond a small allowance.
pub(crate) const EXPANSION: u64 = 200;
/// The same for a section that is not DWARF, each byte of which costs several more in memory.
pub(crate) const TABLE_EXPANSION: u64 = 16;
/// Reads from DWARF for each byte of the files that hold it; three times as many if it is compressed.
pub(crate) const DWARF_READS: u64 = 8;
/// Bytes of stack for reading DWARF.
pub(crate) const DWARF_STACK: usize = 512 << 10;
/// Bytes of names that are repeated, as for each piece of a function that others cut up.
pub(crate) const REPEATED_NAMES: usize = 16 << 20;
/// Functions in one binary.
pub(crate) const SYMBOLS: usize = 16 << 20;
/// Bytes of all the names in one binary.
pub(crate) const NAMES: usize = 1 << 30;
/// Bytes in one name. Longer ones are cut.
pub(crate) const NAME: usize = 64 << 10;
/// Sections or segments in one binary.
pub(crate) const SECTIONS: usize = 1 << 20;
/// Bytes of code in one function of a JIT. A larger one is left out.
pub(crate) const JIT_FUNCTION: u64 = 4 << 30;
/// Bytes of new names in one walk of a JVM's or a Node's code.
pub(crate) const WALKED_NAMES: usize = 64 << 20;
/// Bytes in one record of a jitdump.
pub(crate) const JIT_RECORD: usize = 256 << 20;
/// Bytes in a JIT map, jitdump, kallsyms copy, snapshot or manifest.
pub(crate) const TEXT_FILE: u64 = 1 << 30;
/// Bytes that a compressed recording's records may take in memory, for each byte of it.
pub(crate) const RECORD_EXPANSION: u64 = 64;
/// How many times larger than its file a compressed pack or other archive may be, beyond a small allowance.
pub(crate) const PACK_EXPANSION: u64 = 1000;
/// Bytes in one manifest or index of a container image.
pub(crate) const IMAGE_MANIFEST: u64 = 4 << 20;
/// Manifests, names and layers that one file of images may list.
pub(crate) const IMAGE_REFERENCES: usize = 4096;
/// Bytes for the manifests of one file of images, and for the lists of the files in them.
pub(crate) const IMAGE_LISTING: u64 = 1 << 30;
/// Frames in one unwound stack.
pub(crate) const FRAMES: usize = 1024;
/// Bytes of a sentry's memory that are searched for its indexes of the files that guests wrote.
pub(crate) const SENTRY_HEAP: u64 = 1 << 30;
/// Indexes that one such search finds, and nodes that it reads below their roots.
pub(crate) const SENTRY_NODES: usize = 1 << 20;
/// Bytes that are read of one root's package database.
pub(crate) const PACKAGE_DATABASE: u64 = 128 << 20;
/// Time for reading it.
pub(crate) const PACKAGE_DATABASE_TIME: Duration = Duration::from_secs(3);
/// Directory entries looked at in one search.
pub(crate) const SEARCH_ENTRIES: usize = 500_000;
/// Directory depth of a search.
pub(crate) const SEARCH_DEPTH: usize = 32;
/// Time for one search.
pub(crate) const SEARCH_TIME: Duration = Duration::from_secs(20);
/// Time for a target's filesystem or memory to answer.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(3);
