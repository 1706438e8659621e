//! A table as the store keeps it. All numbers are little-endian.
//!
//! ```text
//! count: u64
//! count times: start: u64, end: u64, length of the name: u32, source: u8
//! the names, with nothing between them
//! CRC-32 of all the above: u32
//! ```

use super::{BATCH, Entry, SymbolTable};
use crate::base::addr::{ElfAddr, Span};
use crate::symbols::source::NameSource;
use crate::sys::blob::Blob;
use crc32fast::Hasher;
use std::io::{self, Write};

const COUNT_SIZE: u64 = 8;
const ENTRY_SIZE: usize = 21;
const CHECKSUM_SIZE: usize = 4;

impl SymbolTable {
    /// How many bytes [`Self::encode`] writes.
    pub fn encoded_size(&self) -> u64 {
        let names: u64 = self
            .entries
            .iter()
            .map(|entry| u64::from(entry.name_len))
            .sum();
        COUNT_SIZE + (self.entries.len() * ENTRY_SIZE + CHECKSUM_SIZE) as u64 + names
    }

    pub fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        let mut checksum = Hasher::new();
        let mut bytes = (self.entries.len() as u64).to_le_bytes().to_vec();
        for entry in &self.entries {
            bytes.extend(entry.span.start.0.to_le_bytes());
            bytes.extend(entry.span.end.0.to_le_bytes());
            bytes.extend(entry.name_len.to_le_bytes());
            bytes.push(entry.source as u8);
        }
        checksum.update(&bytes);
        out.write_all(&bytes)?;

        for batch in self.entries.chunks(BATCH) {
            bytes.clear();
            for entry in batch {
                bytes.extend(self.name(entry).as_bytes());
            }
            checksum.update(&bytes);
            out.write_all(&bytes)?;
        }
        out.write_all(&checksum.finalize().to_le_bytes())
    }

    /// `None` if the table is damaged.
    pub fn decode(blob: &Blob) -> Option<Self> {
        let count = u64::from_le_bytes(*blob.read(0, COUNT_SIZE).ok()?.first_chunk()?);
        let entries_size = count.checked_mul(ENTRY_SIZE as u64)?;
        let encoded_entries = blob.read(COUNT_SIZE, entries_size).ok()?;
        let (entries, names_size) = decode_entries(&encoded_entries)?;

        let mut checksum = Hasher::new();
        checksum.update(&count.to_le_bytes());
        checksum.update(&encoded_entries);
        // Freeing these first lets the names take their place in memory.
        drop(encoded_entries);

        let rest = blob.slice(COUNT_SIZE + entries_size, u64::MAX);
        let mut names = rest.read(0, rest.len()).ok()?;
        let stored_checksum = names.split_off(names.len().checked_sub(CHECKSUM_SIZE)?);
        checksum.update(&names);
        if stored_checksum != checksum.finalize().to_le_bytes()
            || names.len() != names_size as usize
        {
            return None;
        }
        Some(Self {
            entries,
            buffers: vec![String::from_utf8(names).ok()?],
        })
    }
}

/// The entries, and the size of all their names.
fn decode_entries(bytes: &[u8]) -> Option<(Vec<Entry>, u32)> {
    let mut entries = Vec::with_capacity(bytes.len() / ENTRY_SIZE);
    let mut name_at = 0u32;
    let mut previous_end = ElfAddr(0);
    for encoded in bytes.chunks_exact(ENTRY_SIZE) {
        let entry = decode_entry(encoded, name_at)?;
        if entry.span.is_empty() || entry.span.start < previous_end {
            return None;
        }
        name_at = name_at.checked_add(entry.name_len)?;
        previous_end = entry.span.end;
        entries.push(entry);
    }
    Some((entries, name_at))
}

fn decode_entry(bytes: &[u8], name_at: u32) -> Option<Entry> {
    let (start, rest) = bytes.split_first_chunk()?;
    let (end, rest) = rest.split_first_chunk()?;
    let (name_len, rest) = rest.split_first_chunk()?;
    Some(Entry {
        span: Span {
            start: ElfAddr(u64::from_le_bytes(*start)),
            end: ElfAddr(u64::from_le_bytes(*end)),
        },
        source: NameSource::decode(*rest.first()?)?,
        buffer: 0,
        name_at,
        name_len: u32::from_le_bytes(*name_len),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_read_back_unless_a_byte_of_it_has_changed() {
        let functions = [
            (Span::sized(ElfAddr(0x10), 8), "main", NameSource::Symtab),
            (Span::sized(ElfAddr(0x20), 4), "", NameSource::EhFrame),
            (Span::sized(ElfAddr(0x24), 4), "puts@plt", NameSource::Plt),
        ];
        let mut bytes = Vec::new();
        SymbolTable::new(functions).encode(&mut bytes).unwrap();

        let table = SymbolTable::decode(&Blob::from_bytes(bytes.clone())).unwrap();
        let entries = table.entries().iter();
        let read = entries.map(|entry| (entry.span, table.name(entry), entry.source));
        assert_eq!(read.collect::<Vec<_>>(), functions);

        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert!(
                SymbolTable::decode(&Blob::from_bytes(damaged)).is_none(),
                "{at}"
            );
        }
    }
}
