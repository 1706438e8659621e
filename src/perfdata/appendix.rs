//! Bytes of our own in a recording, where perf and other readers ignore them. docs/formats.md describes them.
//!
//! A file has them after its last section. A pipe-mode recording is records up to its end, so there they are in
//! records of a type that perf has retired and still skips.

use super::fields::Fields;
use super::raw::{RawRecord, kind, put_record};
use crate::base::error::invalid;
use crate::sys::blob::Blob;
use std::io;

const MAGIC: &[u8; 8] = b"PERFMAPG";
const VERSION: u32 = 1;
/// The size of the content, the version and the magic.
const TRAILER_SIZE: u64 = 20;
/// How much content one record holds at most.
const MAX_RECORD_CONTENT: usize = 60 << 10;
/// perf 7 warns of a record of our type that has less than 80 bytes, of which the content starts at byte 24.
const MIN_PADDED_CONTENT: usize = 56;

/// Takes the version off the front of `fields`, and fails unless it is ours.
fn check_version(fields: &mut Fields<'_>) -> io::Result<()> {
    let version = fields.u32().unwrap_or(0);
    if version == VERSION {
        return Ok(());
    }
    let message =
        format!("the names in it have format version {version}, which needs a newer perfmap-gen");
    Err(io::Error::new(io::ErrorKind::Unsupported, message))
}

/// What goes at the end of a file: `content`, and then a trailer by which a reader finds it.
pub(super) fn with_trailer(content: &[u8]) -> Vec<u8> {
    let size = content.len() as u64;
    [content, &size.to_le_bytes(), &VERSION.to_le_bytes(), MAGIC].concat()
}

/// A file without its appendix, and the content of that. `None` if it has none.
pub(crate) fn split(file: &Blob) -> io::Result<Option<(Blob, Blob)>> {
    let Some(trailer_at) = file.len().checked_sub(TRAILER_SIZE) else {
        return Ok(None);
    };
    let trailer = file.read(trailer_at, TRAILER_SIZE)?;
    if !trailer.ends_with(MAGIC) {
        return Ok(None);
    }
    let mut fields = Fields(&trailer);
    let size = fields.u64().unwrap_or(0);
    check_version(&mut fields)?;
    let start = trailer_at
        .checked_sub(size)
        .ok_or_else(|| invalid("its size is wrong"))?;
    Ok(Some((file.slice(0, start), file.slice(start, size))))
}

fn write_record(out: &mut Vec<u8>, content: &[u8]) {
    let size = (content.len() as u32).to_le_bytes();
    let padded_size = content.len().next_multiple_of(8).max(MIN_PADDED_CONTENT);
    let padding = vec![0; padded_size - content.len()];
    put_record(
        out,
        kind::HEADER_EVENT_TYPE,
        0,
        &[MAGIC, &VERSION.to_le_bytes(), &size, content, &padding],
    );
}

/// The record that comes before our first change to a pipe-mode recording. It tells a reader to look for the others.
pub(crate) fn marker() -> Vec<u8> {
    let mut record = Vec::new();
    write_record(&mut record, &[]);
    record
}

/// The records that hold `content`.
pub(crate) fn records(content: &[u8]) -> Vec<u8> {
    let mut records = Vec::new();
    for chunk in content.chunks(MAX_RECORD_CONTENT) {
        write_record(&mut records, chunk);
    }
    records
}

pub(crate) fn is_ours(record: RawRecord<'_>) -> bool {
    record.kind() == kind::HEADER_EVENT_TYPE && record.body().0.starts_with(MAGIC)
}

/// The content of a record of ours.
pub(crate) fn content(record: RawRecord<'_>) -> io::Result<&[u8]> {
    let mut fields = record.body().at(MAGIC.len());
    check_version(&mut fields)?;
    let content = fields.u32().and_then(|size| fields.take(size.into()));
    content.ok_or_else(|| invalid("a record of it is damaged"))
}
