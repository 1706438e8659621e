//! Corrects the offsets in a file's header and tables after its data has changed size.

use super::edits::{Edits, Growth, overlapping_tables};
use super::features;
use super::fields::{Fields, words};
use super::header::{Header, SECTION_SIZE, encode_section, take_section};
use super::raw::kind;
use super::reader::RecordReader;
use crate::base::addr::{Address, FileOffset, Span};
use crate::sys::blob::Blob;
use std::collections::BTreeMap;
use std::io;

/// How the records of a rewritten file are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    /// Those that were compressed still are.
    AsStored,
    Unpacked,
}

/// A file as it is, and how it is to change.
pub(super) struct FileEdit<'a> {
    pub file: &'a Blob,
    pub header: &'a Header,
    /// The place of its whole records, and of the data that is to replace them.
    pub old_data: Span<FileOffset>,
    pub new_data: Span<FileOffset>,
    pub edits: &'a Edits,
    pub packing: Packing,
    /// The numbers of the feature sections that get another content, each with that content.
    pub features: &'a [(usize, Vec<u8>)],
}

impl FileEdit<'_> {
    /// The edits to all that is outside the data, by their offsets in the old file.
    pub fn patches(&self) -> io::Result<Edits> {
        let old = self.header;
        let new = self.new_header();
        let attrs = self.new_attrs()?;
        let auxtrace_index = self.new_auxtrace_index()?;

        let mut patches = Edits::new();
        let same_size = [
            (FileOffset(0), new.encode()),
            (old.data.end, new.encode_feature_table()),
            (old.attrs.start, attrs),
        ];
        for (start, bytes) in same_size.into_iter().chain(auxtrace_index) {
            add_patch(&mut patches, start, bytes.len(), bytes)?;
        }
        for (section, new) in self.replaced_features() {
            add_patch(
                &mut patches,
                section.start,
                section.len() as usize,
                new.to_vec(),
            )?;
        }
        Ok(patches)
    }

    /// The place and the new content of each feature section that gets one.
    fn replaced_features(&self) -> impl Iterator<Item = (Span<FileOffset>, &[u8])> {
        self.features
            .iter()
            .filter_map(|(number, new)| Some((self.header.feature(*number)?, &new[..])))
    }

    /// Where a section of the old file is in the new one.
    fn moved(&self, section: Span<FileOffset>) -> Span<FileOffset> {
        let old_data_end = self.header.data.end;
        if section.start < old_data_end {
            return section;
        }
        let mut start = self.new_data.end.plus(section.start.since(old_data_end));
        let mut size = section.len();
        for (replaced, new) in self.replaced_features() {
            if section == replaced {
                size = new.len() as u64;
            } else if section.start >= replaced.end {
                start = start.plus((new.len() as u64).wrapping_sub(replaced.len()));
            }
        }
        Span::sized(start, size)
    }

    fn new_header(&self) -> Header {
        let mut header = self.header.clone();
        header.data = self.new_data;
        header.attrs = self.moved(header.attrs);
        header.event_types = self.moved(header.event_types);
        for (_, section) in &mut header.features {
            *section = self.moved(*section);
        }
        header
    }

    /// The table of attributes. Each of its entries ends with the place of that event's IDs.
    fn new_attrs(&self) -> io::Result<Vec<u8>> {
        let section = self.header.attrs;
        let entry_size = self.header.attr_size as usize;
        let mut attrs = self.file.read(section.start.0, section.len())?;
        for entry in attrs.chunks_exact_mut(entry_size) {
            let field = &mut entry[entry_size - SECTION_SIZE..];
            let ids = take_section(&mut Fields(field)).unwrap_or_default();
            field.copy_from_slice(&encode_section(self.moved(ids)));
        }
        Ok(attrs)
    }

    /// The offset of the AUXTRACE index and its new content, unless it lists nothing.
    /// It has a count, and then an offset and a size for each AUXTRACE record.
    fn new_auxtrace_index(&self) -> io::Result<Option<(FileOffset, Vec<u8>)>> {
        let section = match self.header.feature(features::AUXTRACE_INDEX) {
            Some(section) if section.len() > 8 => section,
            _ => return Ok(None),
        };
        let unpacked_positions = match self.packing {
            Packing::Unpacked => self.unpacked_auxtrace_positions()?,
            Packing::AsStored => BTreeMap::new(),
        };
        let mut growth = Growth::default();
        let mut growth_after = BTreeMap::new();
        for (&position, (old_size, new)) in self.edits {
            growth.add_edit(*old_size, new.len());
            growth_after.insert(position, growth);
        }

        let bytes = self.file.read(section.start.0, section.len())?;
        let mut index: Vec<u64> = Fields(&bytes).words().collect();
        for offset in index.iter_mut().skip(1).step_by(2) {
            let stored = FileOffset(*offset).since(self.old_data.start);
            let mut position = unpacked_positions.get(&stored).copied().unwrap_or(stored);
            if let Some((_, growth)) = growth_after.range(..position).next_back() {
                position = growth.moved(position);
            }
            *offset = self.new_data.start.plus(position).0;
        }
        Ok(Some((section.start, words(&index))))
    }

    /// For the offset of each AUXTRACE record in the stored data, its position without compression.
    fn unpacked_auxtrace_positions(&self) -> io::Result<BTreeMap<u64, u64>> {
        let records = self.file.slice(self.old_data.start.0, self.old_data.len());
        let mut reader = RecordReader::new(records.into_reader(), false);
        let mut positions = BTreeMap::new();
        let mut stored = 0;
        while let Some(item) = reader.next()? {
            if let Some(record) = item.record()
                && record.kind() == kind::AUXTRACE
            {
                positions.insert(stored, item.position);
            }
            stored = reader.consumed;
        }
        Ok(positions)
    }
}

/// Has `bytes` replace the table at `start`, unless that is empty.
fn add_patch(
    patches: &mut Edits,
    start: FileOffset,
    old_size: usize,
    bytes: Vec<u8>,
) -> io::Result<()> {
    if old_size > 0 && patches.insert(start.0, (old_size, bytes)).is_some() {
        return Err(overlapping_tables());
    }
    Ok(())
}
