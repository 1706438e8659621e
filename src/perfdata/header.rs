//! The header of a perf.data file, and the tables that it points to.

use super::features::{self, Facts};
use super::{Fields, words};
use crate::addr::{FileOffset, Span};
use crate::blob::Blob;
use crate::error::invalid;
use std::io;

const MAGIC: &[u8; 8] = b"PERFILE2";
pub(crate) const PIPE_SIZE: u64 = 16;
pub(crate) const FILE_SIZE: u64 = 104;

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
    match (fields.array::<8>().as_ref(), fields.u64()) {
        (Some(MAGIC), Some(PIPE_SIZE)) => Ok(true),
        (Some(MAGIC), Some(FILE_SIZE)) => Ok(false),
        (Some(MAGIC), Some(size)) => {
            Err(invalid(format!("its header of {size} bytes is a layout that cannot be rewritten safely")))
        }
        (Some(b"2ELIFREP"), _) => {
            Err(invalid("it is a big-endian recording, a layout that cannot be rewritten safely"))
        }
        (Some(b"PERFFILE"), _) => {
            Err(invalid("it has the PERFFILE layout of perf before 3.4, which cannot be rewritten safely"))
        }
        _ if start.is_empty() => Err(invalid("it is empty, not a perf.data file")),
        _ => Err(invalid("it is not a perf.data file")),
    }
}

pub(super) fn place(fields: &mut Fields<'_>) -> Option<Span<FileOffset>> {
    Some(Span::sized(FileOffset(fields.u64()?), fields.u64()?))
}

pub(super) fn encode_place(place: Span<FileOffset>) -> Vec<u8> {
    words(&[place.start.0, place.len()])
}

impl Header {
    pub fn read(file: &Blob) -> io::Result<(Self, Facts)> {
        let damaged = || invalid("its header is damaged");
        let bytes = file.read(0, FILE_SIZE)?;
        let mut fields = Fields(&bytes).at(16);
        let places = (fields.u64(), place(&mut fields), place(&mut fields), place(&mut fields));
        let (Some(attr_size @ 80..=4096), Some(attrs), Some(data), Some(event_types)) = places else {
            return Err(damaged());
        };
        if !(FILE_SIZE..=file.len()).contains(&data.start.0) || attrs.overlaps(data) || attrs.len() > 64 << 20 {
            return Err(damaged());
        }
        let mut header = Self { attr_size, attrs, data, event_types, features: Vec::new(), unfinished: false };
        let listed: Vec<usize> = (0..256).filter(|bit| fields.0[bit / 8] >> (bit % 8) & 1 != 0).collect();
        let table = file.read(data.end.0, 16 * listed.len() as u64).unwrap_or_default();
        let places = table.chunks_exact(16).filter_map(|entry| place(&mut Fields(entry)));
        header.features = listed.iter().copied().zip(places).collect();
        let sound = |(_, place): &(usize, Span<FileOffset>)| {
            place.is_empty()
                || (place.start.0 >= data.end.0.saturating_add(table.len() as u64) && place.end.0 <= file.len())
        };
        if data.is_empty() || data.end.0 > file.len() {
            (header.data.end, header.unfinished) = (FileOffset(file.len()), true);
            header.features.clear();
        } else if header.features.len() < listed.len() || !header.features.iter().all(sound) {
            header.unfinished = true;
            header.features.retain(sound);
        }
        let facts = header.facts(file)?;
        Ok((header, facts))
    }

    fn facts(&self, file: &Blob) -> io::Result<Facts> {
        let (mut facts, mut budget) = (Facts::default(), file.len().saturating_sub(self.data.len()));
        for entry in file.read(self.attrs.start.0, self.attrs.len())?.chunks_exact(self.attr_size as usize) {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let ids = place(&mut Fields(ids)).unwrap_or_default();
            // What lies among the records would not survive a rewrite.
            let apart = !ids.overlaps(self.data) && !self.attrs.overlaps(self.data);
            budget = budget
                .checked_sub(ids.len())
                .filter(|_| apart)
                .ok_or_else(|| invalid("its list of events is damaged"))?;
            let ids = if ids.is_empty() { Vec::new() } else { file.read(ids.start.0, ids.len())? };
            facts.events.add(attr, Fields(&ids).words());
        }
        if facts.events.list.is_empty() {
            return Err(invalid("its header lists no events"));
        }
        for &(feature, place) in self.features.iter().filter(|(feature, _)| Facts::WANTED.contains(feature)) {
            facts.add_feature(feature, &file.read(place.start.0, place.len()).unwrap_or_default());
        }
        // The second field is the method: 1 is zstd.
        let method = self
            .feature(features::COMPRESSION)
            .and_then(|place| Fields(&file.slice(place.start.0, place.len()).read(0, 8).ok()?).at(4).u32());
        if let Some(method) = method.filter(|&method| method > 1) {
            return Err(invalid(format!("it uses compression method {method}, and only zstd is known")));
        }
        Ok(facts)
    }

    pub fn feature(&self, wanted: usize) -> Option<Span<FileOffset>> {
        self.features.iter().find(|(feature, _)| *feature == wanted).map(|(_, place)| *place)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bits = [0; 32];
        self.features.iter().for_each(|(feature, _)| bits[feature / 8] |= 1 << (feature % 8));
        let places = [self.attrs, self.data, self.event_types].map(encode_place).concat();
        [&MAGIC[..], &words(&[FILE_SIZE, self.attr_size]), &places, &bits].concat()
    }

    pub fn encode_feature_table(&self) -> Vec<u8> {
        self.features.iter().flat_map(|(_, place)| encode_place(*place)).collect()
    }

    /// The header of a new file, and all that comes before its data, for these attributes and IDs.
    pub fn start(events: &[(&[u8], Vec<u64>)]) -> (Self, Vec<u8>) {
        let (mut ids, mut attrs) = (Vec::new(), Vec::new());
        for (attr, own) in events {
            attrs.extend([attr, &words(&[FILE_SIZE + ids.len() as u64, 8 * own.len() as u64])[..]].concat());
            ids.extend(words(own));
        }
        let place = Span::sized(FileOffset(FILE_SIZE + ids.len() as u64), attrs.len() as u64);
        let attr_size = place.len() / events.len().max(1) as u64;
        let header = Self { attr_size, attrs: place, data: Span::sized(place.end, 0), ..Self::default() };
        let bytes = [header.encode(), ids, attrs].concat();
        (header, bytes)
    }

    /// Lists `features`, which are in ascending order, and returns all that follows the data.
    pub fn finish(&mut self, features: &[(usize, Vec<u8>)]) -> Vec<u8> {
        let mut at = FileOffset(self.data.end.0 + 16 * features.len() as u64);
        for (feature, bytes) in features {
            let place = Span::sized(at, bytes.len() as u64);
            self.features.push((*feature, place));
            at = place.end;
        }
        self.encode_feature_table()
            .into_iter()
            .chain(features.iter().flat_map(|(_, bytes)| bytes.iter().copied()))
            .collect()
    }
}
