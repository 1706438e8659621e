//! The header of a perf.data file, and the tables that it points to.
//!
//! ```text
//! | header | IDs of the events | attributes | data: the records | feature table | feature sections |
//! ```
//!
//! That is the usual order, but only the feature table has a fixed place. A section is found by its offset and size.

use super::attr::Events;
use super::features::{self, RecordingInfo};
use super::fields::{Fields, words};
use super::raw::kind;
use crate::base::addr::{FileOffset, Span};
use crate::base::error::invalid;
use crate::sys::blob::Blob;
use std::io;
use std::ops::RangeInclusive;

pub(crate) const MAGIC: &[u8; 8] = b"PERFILE2";
/// The size of the header in pipe mode, where it has only the magic and this size.
pub(crate) const PIPE_SIZE: u64 = 16;
pub(crate) const FILE_SIZE: u64 = 104;
/// The bytes that say where a section is: its offset and its size.
pub(super) const SECTION_SIZE: usize = 16;
/// The header ends with a bitmap of the features that the file has.
const FEATURE_BITS: usize = 256;
/// The plausible sizes of an entry in the table of attributes, and of the whole table.
const ATTR_SIZES: RangeInclusive<u64> = 80..=4096;
const MAX_ATTRS_SIZE: u64 = 64 << 20;
const COMPRESSION_ZSTD: u32 = 1;

/// Where things are in a file that is not in pipe mode.
#[derive(Clone, Default)]
pub(crate) struct Header {
    /// The size of an entry in `attrs`: an attribute, then the place of its IDs.
    pub attr_size: u64,
    pub attrs: Span<FileOffset>,
    pub data: Span<FileOffset>,
    pub event_types: Span<FileOffset>,
    /// Each feature's number and place. Their table follows the data.
    pub features: Vec<(usize, Span<FileOffset>)>,
    /// Whether the writer never came back to finish the header, or the file was cut short.
    pub unfinished: bool,
}

/// Checks the first 16 bytes, and says whether they start a pipe-mode recording.
pub(crate) fn is_pipe(start: &[u8]) -> io::Result<bool> {
    let mut fields = Fields(start);
    let magic = fields.array::<8>();
    let size = fields.u64();
    match (magic.as_ref(), size) {
        (Some(MAGIC), Some(PIPE_SIZE)) => Ok(true),
        (Some(MAGIC), Some(FILE_SIZE)) => Ok(false),
        (Some(MAGIC), Some(size)) => Err(invalid(format!(
            "its header of {size} bytes is a layout that cannot be rewritten safely"
        ))),
        (Some(b"2ELIFREP"), _) => Err(invalid(
            "it is a big-endian recording, a layout that cannot be rewritten safely",
        )),
        (Some(b"PERFFILE"), _) => Err(invalid(
            "it has the PERFFILE layout of perf before 3.4, which cannot be rewritten safely",
        )),
        _ if start.is_empty() => Err(invalid("it is empty, not a perf.data file")),
        _ => Err(invalid("it is not a perf.data file")),
    }
}

/// The error for a file or a stream in which one recording follows another.
pub(crate) fn joined() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        "it is several recordings that were joined, as by `cat`",
    )
}

/// Fails if another recording follows this one in its file. In pipe mode, the reader of the records finds that out.
pub(super) fn check_is_alone(file: &Blob) -> io::Result<()> {
    let start = file.read(0, file.len().min(PIPE_SIZE))?;
    if !matches!(is_pipe(&start), Ok(false)) {
        return Ok(());
    }
    let (header, _) = Header::read(file)?;
    // A recording that was cut in its data has no feature table. A later cut may leave no sign but the next recording.
    let earliest_end = if header.unfinished {
        header.data.start
    } else {
        header.data.end
    };
    let sections = header.features.iter().map(|(_, section)| section.end);
    let stated_end = sections.fold(header.data.end, FileOffset::max);

    // A chunk is searched with the end of the one before, where the magic may begin.
    let mut window = Vec::new();
    let mut window_start = earliest_end.0;
    file.slice(earliest_end.0, u64::MAX)
        .for_each_chunk(|chunk| {
            let searched = window.len().saturating_sub(MAGIC.len() - 1);
            window.drain(..searched);
            window_start += searched as u64;
            window.extend_from_slice(chunk);
            for offset in memchr::memmem::find_iter(&window, MAGIC) {
                let at = window_start + offset as u64;
                if at >= stated_end.0 || starts_recording(&file.slice(at, u64::MAX)) == Some(true) {
                    return Err(joined());
                }
            }
            Ok(())
        })
}

/// Whether the magic at the start of `bytes` is followed by a recording's first event. A sample of perf's own stack
/// may hold a header too, but no more than that.
fn starts_recording(bytes: &Blob) -> Option<bool> {
    let u32_at = |offset: u64| Fields(&bytes.read(offset, 4).ok()?).u32();
    if is_pipe(&bytes.read(0, PIPE_SIZE).ok()?).ok()? {
        return Some(u32_at(PIPE_SIZE)? == kind::HEADER_ATTR);
    }
    let header = bytes.read(0, FILE_SIZE).ok()?;
    let header = Header::take_sections(&mut Fields(&header).at(PIPE_SIZE as usize))?;
    // An attribute has its type first, and then its own size.
    let own_size = u32_at(header.attrs.start.0.checked_add(4)?)?;
    Some(u64::from(own_size) + SECTION_SIZE as u64 == header.attr_size)
}

pub(super) fn take_section(fields: &mut Fields<'_>) -> Option<Span<FileOffset>> {
    let start = FileOffset(fields.u64()?);
    let size = fields.u64()?;
    Some(Span::sized(start, size))
}

pub(super) fn encode_section(section: Span<FileOffset>) -> Vec<u8> {
    words(&[section.start.0, section.len()])
}

impl Header {
    /// Reads the header of a file that is not in pipe mode, and what its tables say about the recording.
    pub fn read(file: &Blob) -> io::Result<(Self, RecordingInfo)> {
        let bytes = file.read(0, FILE_SIZE)?;
        let mut fields = Fields(&bytes).at(PIPE_SIZE as usize);
        let mut header = match Self::take_sections(&mut fields) {
            Some(header) if header.is_plausible(file) => header,
            _ => return Err(invalid("its header is damaged")),
        };
        header.read_feature_table(file, fields.0);

        // perf writes the size of the data last, so it is 0 if perf was killed.
        if header.data.is_empty() || header.data.end.0 > file.len() {
            header.data.end = FileOffset(file.len());
            header.unfinished = true;
            header.features.clear();
        }
        let info = header.read_info(file)?;
        header.check_compression(file)?;
        Ok((header, info))
    }

    fn take_sections(fields: &mut Fields<'_>) -> Option<Self> {
        Some(Self {
            attr_size: fields.u64()?,
            attrs: take_section(fields)?,
            data: take_section(fields)?,
            event_types: take_section(fields)?,
            features: Vec::new(),
            unfinished: false,
        })
    }

    fn is_plausible(&self, file: &Blob) -> bool {
        ATTR_SIZES.contains(&self.attr_size)
            && (FILE_SIZE..=file.len()).contains(&self.data.start.0)
            && !self.attrs.overlaps(self.data)
            && self.attrs.len() <= MAX_ATTRS_SIZE
    }

    /// Lists the features of `bitmap` that the file has whole. If it lacks any, it is unfinished.
    fn read_feature_table(&mut self, file: &Blob, bitmap: &[u8]) {
        let listed: Vec<usize> = (0..FEATURE_BITS)
            .filter(|bit| bitmap[bit / 8] & (1 << (bit % 8)) != 0)
            .collect();
        let table_size = (SECTION_SIZE * listed.len()) as u64;
        let table = file.read(self.data.end.0, table_size).unwrap_or_default();
        let table_end = self.data.end.0.saturating_add(table.len() as u64);
        let mut entries = Fields(&table);
        for &feature in &listed {
            let Some(section) = take_section(&mut entries) else {
                break;
            };
            if section.is_empty() || (section.start.0 >= table_end && section.end.0 <= file.len()) {
                self.features.push((feature, section));
            }
        }
        self.unfinished = self.features.len() < listed.len();
    }

    fn read_info(&self, file: &Blob) -> io::Result<RecordingInfo> {
        let mut info = RecordingInfo {
            events: self.read_events(file)?,
            ..RecordingInfo::default()
        };
        for &(feature, section) in &self.features {
            if RecordingInfo::WANTED.contains(&feature) {
                let bytes = file.read(section.start.0, section.len());
                info.add_feature(feature, &bytes.unwrap_or_default());
            }
        }
        Ok(info)
    }

    fn read_events(&self, file: &Blob) -> io::Result<Events> {
        let mut events = Events::default();
        // All the lists of IDs together cannot be larger than the file is without its data.
        let mut room_for_ids = file.len().saturating_sub(self.data.len());
        let table = file.read(self.attrs.start.0, self.attrs.len())?;
        for entry in table.chunks_exact(self.attr_size as usize) {
            let (attr, section) = entry.split_at(entry.len() - SECTION_SIZE);
            let section = take_section(&mut Fields(section)).unwrap_or_default();
            // What lies among the records would not survive a rewrite.
            let is_among_records = section.overlaps(self.data) || self.attrs.overlaps(self.data);
            if is_among_records || section.len() > room_for_ids {
                return Err(invalid("its list of events is damaged"));
            }
            room_for_ids -= section.len();
            let mut ids = Vec::new();
            if !section.is_empty() {
                ids = file.read(section.start.0, section.len())?;
            }
            events.add(attr, Fields(&ids).words());
        }
        if events.list.is_empty() {
            return Err(invalid("its header lists no events"));
        }
        Ok(events)
    }

    fn check_compression(&self, file: &Blob) -> io::Result<()> {
        match self.compression_method(file) {
            Some(method) if method > COMPRESSION_ZSTD => Err(invalid(format!(
                "it uses compression method {method}, and only zstd is known"
            ))),
            _ => Ok(()),
        }
    }

    fn compression_method(&self, file: &Blob) -> Option<u32> {
        let section = self.feature(features::COMPRESSION)?;
        let start = file.slice(section.start.0, section.len()).read(0, 8).ok()?;
        let mut fields = Fields(&start);
        let _version = fields.u32()?;
        fields.u32()
    }

    /// Where a feature's section is, if the file has one.
    pub fn feature(&self, wanted: usize) -> Option<Span<FileOffset>> {
        let mut features = self.features.iter();
        let (_, section) = features.find(|(feature, _)| *feature == wanted)?;
        Some(*section)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bitmap = [0u8; FEATURE_BITS / 8];
        for (feature, _) in &self.features {
            bitmap[feature / 8] |= 1 << (feature % 8);
        }
        let mut bytes = MAGIC.to_vec();
        bytes.extend(words(&[FILE_SIZE, self.attr_size]));
        for section in [self.attrs, self.data, self.event_types] {
            bytes.extend(encode_section(section));
        }
        bytes.extend(bitmap);
        bytes
    }

    pub fn encode_feature_table(&self) -> Vec<u8> {
        self.features
            .iter()
            .flat_map(|(_, section)| encode_section(*section))
            .collect()
    }

    /// The header of a new file, and all that comes before its data, for these attributes and IDs.
    pub fn start(events: &[(&[u8], Vec<u64>)]) -> (Self, Vec<u8>) {
        let mut all_ids = Vec::new();
        let mut attrs = Vec::new();
        for (attr, ids) in events {
            let ids_start = FileOffset(FILE_SIZE + all_ids.len() as u64);
            attrs.extend_from_slice(attr);
            attrs.extend(encode_section(Span::sized(ids_start, 8 * ids.len() as u64)));
            all_ids.extend(words(ids));
        }
        let attrs_start = FileOffset(FILE_SIZE + all_ids.len() as u64);
        let section = Span::sized(attrs_start, attrs.len() as u64);
        let header = Self {
            attr_size: section.len() / events.len().max(1) as u64,
            attrs: section,
            data: Span::sized(section.end, 0),
            ..Self::default()
        };
        let bytes = [header.encode(), all_ids, attrs].concat();
        (header, bytes)
    }

    /// Lists `features`, which are in ascending order, and returns all that follows the data.
    pub fn finish(&mut self, features: &[(usize, Vec<u8>)]) -> Vec<u8> {
        let table_size = (SECTION_SIZE * features.len()) as u64;
        let mut next_start = FileOffset(self.data.end.0 + table_size);
        for (feature, content) in features {
            let section = Span::sized(next_start, content.len() as u64);
            self.features.push((*feature, section));
            next_start = section.end;
        }
        let mut bytes = self.encode_feature_table();
        for (_, content) in features {
            bytes.extend(content);
        }
        bytes
    }
}
