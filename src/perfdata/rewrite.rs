//! Copies a file with some records replaced, and keeps every offset in it true.

use super::blocks::{self, Blocks};
use super::header::{self, Header};
use super::reader::{Form, Item, Reader};
use super::{Fields, features, words};
use crate::addr::{Address, FileOffset, Span};
use crate::blob::Blob;
use crate::error::invalid;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// A record's size, and the records that take its place, by its position. With a size of 0 they go before it.
pub(crate) type Edits = BTreeMap<u64, (usize, Vec<u8>)>;

pub(crate) fn write_edited(item: Item<'_>, edits: &Edits, out: &mut impl Write) -> io::Result<()> {
    match edits.get(&item.position).filter(|_| item.record().is_some()) {
        Some((old, new)) => out.write_all(new).and_then(|()| out.write_all(item.bytes.get(*old..).unwrap_or_default())),
        None => out.write_all(item.bytes),
    }
}

/// One file of a recording.
#[derive(Clone)]
pub(crate) struct Part {
    pub file: Blob,
    /// `None` in pipe mode, and for the `data.N` files of a folder.
    pub header: Option<Header>,
    /// The records. After a first reading, only the whole ones.
    pub data: Span<FileOffset>,
    /// The size of the records without compression, if they have any. A first reading finds out.
    pub unpacked_size: Option<u64>,
}

impl Part {
    pub fn reader(&self, forgiving: bool) -> Reader<impl io::Read + use<>> {
        Reader::new(self.file.slice(self.data.start.0, self.data.len()).into_reader(), forgiving)
    }

    /// Whether the file is as a writer that ended normally leaves it.
    pub fn is_finished(&self) -> bool {
        match &self.header {
            Some(header) => !header.unfinished && header.data == self.data,
            None => self.data.end.0 == self.file.len(),
        }
    }

    fn copy(&self, span: Span<FileOffset>, out: &mut Blocks) -> io::Result<()> {
        out.copy(&self.file.slice(span.start.0, span.len()))
    }

    /// Writes front to back, so `out` may be a pipe. Edited records are written uncompressed.
    pub fn rewrite(&self, edits: &Edits, out: &mut std::fs::File) -> io::Result<()> {
        let unpacked = self.unpacked_size.filter(|_| !edits.is_empty());
        let size = edits
            .values()
            .fold(unpacked.unwrap_or(self.data.len()), |size, (old, new)| size + new.len() as u64 - *old as u64);
        blocks::write(out, self.data.start.0 + size, |out| self.fill(edits, size, unpacked.is_some(), out))
    }

    fn fill(&self, edits: &Edits, size: u64, unpacking: bool, out: &mut Blocks) -> io::Result<()> {
        if edits.is_empty() && self.is_finished() {
            return out.copy(&self.file);
        }
        let (patches, rest) = match &self.header {
            Some(header) => self.patches(header, size, edits, unpacking)?,
            None => (BTreeMap::new(), Span::default()),
        };
        // A size of 0 means that the data runs to the end of the file.
        if size == 0 && !rest.is_empty() {
            return Err(invalid("its first record is damaged"));
        }
        self.copy_patched(Span { start: FileOffset(0), end: self.data.start }, &patches, out)?;
        if unpacking {
            let mut reader = self.reader(false);
            while let Some(item) = reader.next()? {
                if item.form != Form::Container {
                    write_edited(item, edits, out)?;
                }
            }
        } else {
            let mut at = self.data.start;
            for (&position, (old, new)) in edits {
                self.copy(Span { start: at, end: self.data.start.plus(position) }, out)?;
                out.write_all(new)?;
                at = self.data.start.plus(position + *old as u64);
            }
            self.copy(Span { start: at, end: self.data.end }, out)?;
        }
        self.copy_patched(rest, &patches, out)
    }

    fn copy_patched(&self, span: Span<FileOffset>, patches: &Patches, out: &mut Blocks) -> io::Result<()> {
        let mut at = span.start;
        for (&start, bytes) in
            patches.range(span.start..span.end.max(span.start)).filter(|(_, bytes)| !bytes.is_empty())
        {
            if start < at || start.plus(bytes.len() as u64) > span.end {
                return Err(invalid("its header's tables overlap, a layout that cannot be rewritten safely"));
            }
            self.copy(Span { start: at, end: start }, out)?;
            out.write_all(bytes)?;
            at = start.plus(bytes.len() as u64);
        }
        self.copy(Span { start: at, end: span.end }, out)
    }

    /// The tables that hold offsets, corrected for data of `size` bytes, and what follows the data.
    fn patches(
        &self,
        old: &Header,
        size: u64,
        edits: &Edits,
        unpacking: bool,
    ) -> io::Result<(Patches, Span<FileOffset>)> {
        let data = Span::sized(self.data.start, size);
        let shift = |place: Span<FileOffset>| match place.start >= old.data.end {
            true => Span::sized(data.end.plus(place.start.since(old.data.end)), place.len()),
            false => place,
        };
        let features = old.features.iter().map(|&(feature, place)| (feature, shift(place))).collect();
        let new =
            Header { data, attrs: shift(old.attrs), event_types: shift(old.event_types), features, ..old.clone() };
        let mut attrs = self.file.read(old.attrs.start.0, old.attrs.len())?;
        for entry in attrs.chunks_exact_mut(old.attr_size as usize) {
            let ids = entry.split_at_mut(old.attr_size as usize - 16).1;
            ids.copy_from_slice(&header::encode_place(shift(header::place(&mut Fields(ids)).unwrap_or_default())));
        }
        let mut patches = Patches::from([(FileOffset(0), new.encode()), (old.data.end, new.encode_feature_table())]);
        if patches.insert(old.attrs.start, attrs).is_some_and(|other| !other.is_empty()) {
            return Err(invalid("its header's tables overlap, a layout that cannot be rewritten safely"));
        }
        if let Some(place) = old.feature(features::AUXTRACE_INDEX).filter(|place| place.len() > 8) {
            let moves = if unpacking { self.unpacked_positions()? } else { BTreeMap::new() };
            let growth = edits.iter().scan(0u64, |total, (&position, (old, new))| {
                *total = total.wrapping_add(new.len() as u64).wrapping_sub(*old as u64);
                Some((position, *total))
            });
            let growth: BTreeMap<u64, u64> = growth.collect();
            // A count, then an offset and a size for each AUXTRACE record.
            let mut index: Vec<u64> = Fields(&self.file.read(place.start.0, place.len())?).words().collect();
            for offset in index.iter_mut().skip(1).step_by(2) {
                let stored = FileOffset(*offset).since(self.data.start);
                let position = moves.get(&stored).copied().unwrap_or(stored);
                let grown = growth.range(..position).next_back().map_or(0, |(_, total)| *total);
                *offset = self.data.start.plus(position).plus(grown).0;
            }
            patches.insert(place.start, words(&index));
        }
        Ok((patches, Span { start: old.data.end, end: FileOffset(self.file.len()) }))
    }

    /// For each AUXTRACE record, its position by its offset in the compressed data.
    fn unpacked_positions(&self) -> io::Result<BTreeMap<u64, u64>> {
        let (mut reader, mut moves, mut stored) = (self.reader(false), BTreeMap::new(), 0);
        while let Some(item) = reader.next()? {
            if item.record().is_some_and(|record| record.kind() == super::kind::AUXTRACE) {
                moves.insert(stored, item.position);
            }
            stored = reader.consumed;
        }
        Ok(moves)
    }
}

/// Bytes that replace as many at an offset in the input.
type Patches = BTreeMap<FileOffset, Vec<u8>>;
