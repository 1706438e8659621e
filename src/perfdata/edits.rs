//! Replacements for some of the records in a file, or for other bytes of it.

use super::reader::Item;
use crate::base::error::invalid;
use crate::sys::blob::Blob;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// For the position of a record, its size and the records that take its place. With a size of 0 they go before it.
pub(crate) type Edits = BTreeMap<u64, (usize, Vec<u8>)>;

/// Writes one item of a stream, or what takes its place.
pub(crate) fn write_edited(item: Item<'_>, edits: &Edits, out: &mut impl Write) -> io::Result<()> {
    if item.record().is_some()
        && let Some((old_size, new)) = edits.get(&item.position)
    {
        out.write_all(new)?;
        return out.write_all(item.bytes.get(*old_size..).unwrap_or_default());
    }
    out.write_all(item.bytes)
}

/// `bytes` with edits applied, without a copy. The edits' positions are offsets in it.
pub(super) fn splice(bytes: &Blob, edits: &Edits) -> io::Result<Blob> {
    if edits.is_empty() {
        return Ok(bytes.clone());
    }
    let mut pieces = Vec::new();
    let mut previous_end = 0;
    for (&position, (old_size, new)) in edits {
        let end = position.saturating_add(*old_size as u64);
        if position < previous_end || end > bytes.len() {
            return Err(overlapping_tables());
        }
        pieces.push(bytes.slice(previous_end, position - previous_end));
        pieces.push(Blob::from_bytes(new.clone()));
        previous_end = end;
    }
    pieces.push(bytes.slice(previous_end, u64::MAX));
    Ok(Blob::join(pieces))
}

pub(super) fn overlapping_tables() -> io::Error {
    invalid("its header's tables overlap, a layout that cannot be rewritten safely")
}

/// How far the edits so far have moved the bytes after them. It wraps, since they may have moved back.
#[derive(Clone, Copy, Default)]
pub(super) struct Growth(u64);

impl Growth {
    pub fn add_edit(&mut self, old_size: usize, new_size: usize) {
        self.0 = self.0.wrapping_add(new_size as u64);
        self.0 = self.0.wrapping_sub(old_size as u64);
    }

    pub fn moved(self, position: u64) -> u64 {
        position.wrapping_add(self.0)
    }
}
