//! Copies a file with some records replaced, and keeps every offset in it true.

use super::cleaning::{Cleaning, cleaned};
pub(crate) use super::edits::{Edits, write_edited};
use super::edits::{Growth, splice};
use super::header::Header;
use super::journal::Journal;
use super::reader::{Form, Item, RecordReader};
use super::relocate::{FileEdit, Packing};
use super::{appendix, blocks};
use crate::base::addr::{FileOffset, Span};
use crate::base::error::invalid;
use crate::sys::blob::Blob;
use std::fs::File;
use std::io::{self, Write};

/// The number of one of the header's feature sections, and another content for it.
pub(crate) type NewFeature = (usize, Vec<u8>);

/// All that changes in one file.
#[derive(Clone, Copy)]
pub(crate) struct Changes<'a> {
    pub edits: &'a Edits,
    /// Those that the file does not have are not added.
    pub features: &'a [NewFeature],
    /// The content of our [`appendix`], if there is to be one.
    pub appendix: &'a [u8],
    pub cleaning: Option<&'a Cleaning>,
}

impl<'a> Changes<'a> {
    pub fn of_records(edits: &'a Edits) -> Self {
        Self {
            edits,
            features: &[],
            appendix: &[],
            cleaning: None,
        }
    }
}

/// One file of a recording.
#[derive(Clone)]
pub(crate) struct DataFile {
    pub file: Blob,
    /// `None` in pipe mode, and for the `data.N` files of a directory.
    pub header: Option<Header>,
    /// The records. After a first reading, only the whole ones.
    pub data: Span<FileOffset>,
    /// The size of the records without compression, if they have any. A first reading finds out.
    pub unpacked_size: Option<u64>,
}

/// All of a new file but its data.
struct FileFrame {
    before: Blob,
    after: Blob,
}

impl DataFile {
    pub(super) fn with_header(file: Blob, header: Header) -> Self {
        Self {
            file,
            data: header.data,
            header: Some(header),
            unpacked_size: None,
        }
    }

    /// A file that is all records from `start` on.
    pub(super) fn without_header(file: Blob, start: u64) -> Self {
        let data = Span {
            start: FileOffset(start),
            end: FileOffset(file.len()),
        };
        Self {
            file,
            header: None,
            data,
            unpacked_size: None,
        }
    }

    /// If it is `forgiving`, it takes a damaged record for the end.
    pub fn reader(&self, forgiving: bool) -> RecordReader<impl io::Read + use<>> {
        RecordReader::new(self.records().into_reader(), forgiving)
    }

    /// The data, as it is stored.
    pub fn records(&self) -> Blob {
        self.file.slice(self.data.start.0, self.data.len())
    }

    /// The content of one of the header's feature sections, if it has any.
    pub fn feature(&self, number: usize) -> Option<Vec<u8>> {
        let section = self.header.as_ref()?.feature(number)?;
        if section.is_empty() {
            return None;
        }
        self.file.read(section.start.0, section.len()).ok()
    }

    /// Whether the file is as a writer that ended normally leaves it.
    pub fn is_finished(&self) -> bool {
        match &self.header {
            Some(header) => !header.unfinished && header.data == self.data,
            None => self.data.end.0 == self.file.len(),
        }
    }

    /// The positions of edits are those without compression, so a compressed file must be unpacked to apply any.
    fn must_unpack_for(&self, edits: &Edits) -> bool {
        self.unpacked_size.is_some() && !edits.is_empty()
    }

    /// What it takes to undo `edits`.
    pub fn journal(&self, edits: &Edits) -> io::Result<Journal> {
        let mut journal = Journal::default();
        let mut growth = Growth::default();
        self.for_each_edit(edits, |position, new, original| {
            journal.add(growth.moved(position), new, original);
            growth.add_edit(original.len(), new.len());
        })?;
        Ok(journal)
    }

    /// Gives `each` the position of every edit, its new bytes, and the bytes that those replace.
    fn for_each_edit(
        &self,
        edits: &Edits,
        mut each: impl FnMut(u64, &[u8], &[u8]),
    ) -> io::Result<()> {
        if !self.must_unpack_for(edits) {
            for (&position, (old_size, new)) in edits {
                let original = self.records().read(position, *old_size as u64)?;
                each(position, new, &original);
            }
            return Ok(());
        }
        let mut reader = self.reader(false);
        while let Some(item) = reader.next()? {
            if item.record().is_some()
                && let Some((old_size, new)) = edits.get(&item.position)
            {
                let original = item.bytes.get(..*old_size).unwrap_or_default();
                each(item.position, new, original);
            }
        }
        Ok(())
    }

    /// The file with changes to its data as that is stored, without a copy.
    pub fn changed(&self, changes: Changes<'_>) -> io::Result<Blob> {
        let data = splice(&self.records(), changes.edits)?;
        let FileFrame { before, after } =
            self.surroundings(changes, data.len(), Packing::AsStored)?;
        Ok(Blob::join(vec![before, data, after]))
    }

    /// Writes front to back, so `out` may be a pipe. Edited records are written uncompressed.
    pub fn rewrite(&self, changes: Changes<'_>, out: &mut File) -> io::Result<()> {
        if self.header.is_some() || changes.appendix.is_empty() {
            return self.write(changes, out);
        }
        // Whoever reads a pipe must learn that an appendix will come before meeting our first change.
        let mut marked = changes.edits.clone();
        if let Some((_, first_records)) = marked.values_mut().next() {
            first_records.splice(..0, appendix::marker());
        }
        let changes = Changes {
            edits: &marked,
            ..changes
        };
        self.write(changes, out)
    }

    fn write(&self, changes: Changes<'_>, out: &mut File) -> io::Result<()> {
        // Unless the records have to be read one by one, all between two edits is copied in one piece.
        if !self.must_unpack_for(changes.edits) && changes.cleaning.is_none() {
            let file = self.changed(changes)?;
            return blocks::write(out, file.len(), |out| out.copy(&file));
        }
        let mut data_size = self.unpacked_size.unwrap_or(self.data.len());
        for (old_size, new) in changes.edits.values() {
            data_size = data_size + new.len() as u64 - *old_size as u64;
        }
        let FileFrame { before, after } =
            self.surroundings(changes, data_size, Packing::Unpacked)?;
        blocks::write(out, before.len() + data_size, |out| {
            out.copy(&before)?;
            self.write_unpacked(changes, out)?;
            out.copy(&after)
        })
    }

    fn write_unpacked(&self, changes: Changes<'_>, out: &mut impl Write) -> io::Result<()> {
        let mut reader = self.reader(false);
        while let Some(item) = reader.next()? {
            if item.form == Form::Container {
                continue;
            }
            let cleared = match (item.record(), changes.cleaning) {
                (Some(record), Some(Cleaning { events, own_tasks })) => {
                    cleaned(record, events, own_tasks.as_ref())
                }
                _ => None,
            };
            let bytes = cleared.as_deref().unwrap_or(item.bytes);
            write_edited(Item { bytes, ..item }, changes.edits, out)?;
        }
        Ok(())
    }

    /// What comes before and after new data of `data_size` bytes.
    fn surroundings(
        &self,
        changes: Changes<'_>,
        data_size: u64,
        packing: Packing,
    ) -> io::Result<FileFrame> {
        let mut before = self.file.slice(0, self.data.start.0);
        let Some(header) = &self.header else {
            let after = Blob::from_bytes(appendix::records(changes.appendix));
            return Ok(FileFrame { before, after });
        };
        let mut after = self.file.slice(header.data.end.0, u64::MAX);

        let is_header_still_true = changes.edits.is_empty()
            && changes.features.is_empty()
            && packing == Packing::AsStored
            && self.is_finished();
        if !is_header_still_true {
            let relocation = FileEdit {
                file: &self.file,
                header,
                old_data: self.data,
                new_data: Span::sized(self.data.start, data_size),
                edits: changes.edits,
                packing,
                features: changes.features,
            };
            let mut patches_before = relocation.patches()?;
            let mut patches_after = Edits::new();
            for (offset, patch) in patches_before.split_off(&self.data.start.0) {
                if let Some(offset) = offset.checked_sub(header.data.end.0) {
                    patches_after.insert(offset, patch);
                }
            }
            before = splice(&before, &patches_before)?;
            after = splice(&after, &patches_after)?;
        }
        if !changes.appendix.is_empty() {
            let appendix = Blob::from_bytes(appendix::with_trailer(changes.appendix));
            after = Blob::join(vec![after, appendix]);
        }
        // A size of 0 would mean that the data runs to the end of the file.
        if data_size == 0 && after.len() > 0 {
            return Err(invalid("its first record is damaged"));
        }
        Ok(FileFrame { before, after })
    }
}
