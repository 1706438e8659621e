//! perf.data: reading it record by record, and writing it back with some records changed.
//!
//! A file is a [`header::Header`], a list of events, the records, and then feature sections with facts about the
//! machine. In pipe mode all of that comes as records.
//!
//! - [`reader::RecordReader`] gives the records one by one as [`RawRecord`] bytes, and unpacks compressed ones.
//! - [`attr::Events`] knows which fields they have. With that, [`sample::Sample`] parses a sample, and
//!   [`record::Change`] parses a record that changes what later samples mean, such as a mapping or a fork.
//! - [`rewrite::DataFile`] is one file, and writes a copy of itself with [`rewrite::Edits`] applied. Its
//!   [`journal::Journal`] says how to undo those, and is kept in an [`appendix`] that perf ignores.
//! - [`recording`] is where the rest of the program starts. It opens all the files of a recording, and builds the
//!   timeline that says what was mapped at an address at a time.

pub(crate) mod appendix;
pub(crate) mod attr;
mod blocks;
pub(crate) mod bpf_programs;
mod buffer;
pub(crate) mod chain_repair;
pub(crate) mod cleaning;
pub(crate) mod command_line;
mod edits;
pub(crate) mod features;
mod fields;
pub(crate) mod header;
pub(crate) mod journal;
pub(crate) mod map_lookup;
mod mmap;
mod raw;
pub(crate) mod reader;
pub(crate) mod record;
pub(crate) mod recording;
mod relocate;
pub(crate) mod rewrite;
pub(crate) mod sample;
pub(crate) mod task_fields;
pub(crate) mod tracing_data;
mod unpack;

#[cfg(test)]
pub(crate) use fields::padded;
pub(crate) use fields::{Fields, pair, words};
pub(crate) use raw::{CpuMode, RawRecord, kind, put_record};
