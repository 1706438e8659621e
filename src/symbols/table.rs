//! A sorted list of functions that never overlap.

use super::Source;
use super::source::Function;
use crate::addr::{ElfAddr, Span, containing, overlapping};
use crate::demangle::{Demangle, Demangler};
use crate::limits;
use crate::text::{Name, is_plain, printable};
use rayon::prelude::*;
use std::borrow::Cow;
use std::io::{self, Write};

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub span: Span<ElfAddr>,
    pub source: Source,
    part: u16,
    name_at: u32,
    name_len: u32,
}

impl Entry {
    /// False for a function of which only the bounds are known.
    pub fn is_named(&self) -> bool {
        self.name_len > 0 && self.source != Source::EhFrame
    }
}

#[derive(Default)]
pub(crate) struct SymbolTable {
    entries: Vec<Entry>,
    /// Every name, already printable, in a binary's string tables or in the parts that threads made.
    names: Vec<String>,
}

/// The functions that one thread takes on at a time.
const PART: usize = 4096;

const ENCODED_ENTRY: usize = 21;

impl SymbolTable {
    /// Raise it with any change to what goes into a table or how one is encoded: stored ones are filed under it.
    pub const REVISION: u32 = 4;

    /// Takes functions in address order. One that overlaps its predecessor is left out.
    pub fn new<N: AsRef<[u8]>>(functions: impl IntoIterator<Item = (Span<ElfAddr>, N, Source)>) -> Self {
        Self::with_names(functions.into_iter().take(limits::SYMBOLS), 0, |name: N, names| {
            names.push_str(&printable(&name.as_ref()[..name.as_ref().len().min(limits::NAME)]));
        })
    }

    /// The same, but a name that is part of one of these string tables stays there, since most are never looked at.
    /// The result lacks those names until [`Self::holding`] gives it the tables.
    pub(super) fn pointing_into<'a>(tables: impl Iterator<Item = &'a [u8]>, mut functions: Vec<Function<'_>>) -> Self {
        let usable = tables.zip(1..u16::MAX).filter(|(table, _)| table.len() < limits::NAMES && is_plain(table, 0));
        let usable: Vec<_> = usable.map(|(table, part)| (table.as_ptr_range(), part)).collect();
        let place = |name: &[u8]| {
            let (table, part) = usable.iter().find(|(table, _)| !name.is_empty() && table.contains(&name.as_ptr()))?;
            Some((*part, (name.as_ptr().addr() - table.start.addr()) as u32, name.len() as u32))
        };
        functions.truncate(limits::SYMBOLS);
        let others = functions.iter().filter(|function| place(&function.name).is_none());
        let Self { entries: others, names } =
            Self::new(others.map(|function| (function.span, &function.name, function.source)));
        let mut others = others.into_iter();
        let entries = functions.iter().filter_map(|&Function { span, ref name, source }| match place(name) {
            Some((part, name_at, name_len)) => Some(Entry { span, source, part, name_at, name_len }),
            None => others.next(),
        });
        let mut table = Self { entries: Vec::with_capacity(functions.len()), names };
        table.entries.extend(entries);
        table
    }

    pub(super) fn holding(mut self, tables: impl Iterator<Item = Vec<u8>>) -> Self {
        for table in tables {
            let is_needed = self.entries.iter().any(|entry| usize::from(entry.part) == self.names.len());
            self.names.push(is_needed.then(|| String::from_utf8(table).ok()).flatten().unwrap_or_default());
        }
        self
    }

    /// `room` is a guess at the bytes that `write` will append in all.
    fn with_names<N>(
        functions: impl Iterator<Item = (Span<ElfAddr>, N, Source)>,
        room: usize,
        mut write: impl FnMut(N, &mut String),
    ) -> Self {
        let (mut entries, mut names) = (Vec::<Entry>::with_capacity(functions.size_hint().0), String::new());
        _ = names.try_reserve(room);
        for (span, name, source) in functions {
            if span.is_empty() || entries.last().is_some_and(|last| span.start < last.span.end) {
                continue;
            }
            let at = names.len();
            // Past the limit a function keeps its bounds and goes by its address.
            if at < limits::NAMES && names.try_reserve(8 * limits::NAME.min(at)).is_ok() {
                write(name, &mut names);
            }
            entries.push(Entry { span, source, part: 0, name_at: at as u32, name_len: (names.len() - at) as u32 });
        }
        Self { entries, names: vec![names] }
    }

    /// One table from new ones that follow each other in address order.
    fn join(parts: Vec<Self>) -> Self {
        let entries = Vec::with_capacity(parts.iter().map(|part| part.entries.len()).sum());
        let (mut whole, mut size) = (Self { entries, names: Vec::new() }, 0);
        for Self { entries, mut names } in parts {
            size += names.iter().map(String::len).sum::<usize>();
            let (part, fits) = (whole.names.len() as u16, size <= limits::NAMES);
            whole.entries.extend(entries.into_iter().map(|entry| Entry {
                part,
                name_len: entry.name_len * u32::from(fits),
                ..entry
            }));
            whole.names.push(names.pop().filter(|_| fits).unwrap_or_default());
        }
        whole
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn find(&self, addr: ElfAddr) -> Option<&Entry> {
        containing(&self.entries, addr, |entry| entry.span)
    }

    pub fn within(&self, span: Span<ElfAddr>) -> &[Entry] {
        overlapping(&self.entries, span, |entry| entry.span)
    }

    /// Empty for a function of which only the bounds are known.
    pub fn name(&self, entry: &Entry) -> &str {
        let range = entry.name_at as usize..entry.name_at as usize + entry.name_len as usize;
        self.names.get(usize::from(entry.part)).and_then(|names| names.get(range)).unwrap_or_default()
    }

    /// The name, or `libfoo.so+0x1a40` for a nameless function in `file`.
    pub fn label(&self, entry: &Entry, file: &Name) -> Cow<'_, str> {
        match self.name(entry) {
            "" => format!("{}+{:#x}", file.base(), entry.span.start.0).into(),
            name => name.into(),
        }
    }

    /// The same table with every name demangled, on every core.
    pub fn demangled(&self, style: Demangle) -> Self {
        let parts = self.entries.par_chunks(PART).map_init(Demangler::default, |demangler, entries| {
            let size = entries.iter().map(|entry| entry.name_len as usize).sum::<usize>();
            let functions = entries.iter().map(|entry| (entry.span, self.name(entry), entry.source));
            Self::with_names(functions, 2 * size + 8 * limits::NAME, |name, names| {
                // Short names that expand to the cap must not multiply into gigabytes.
                write_shown(
                    demangler,
                    name,
                    if names.len() < 32 * size + (4 << 20) { style } else { Demangle::None },
                    names,
                )
            })
        });
        Self::join(parts.collect())
    }

    /// A count, then each entry's bounds, name length and source, then the names, then a checksum.
    pub fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        let (mut bytes, mut sum) = ((self.entries.len() as u64).to_le_bytes().to_vec(), crc32fast::Hasher::new());
        let mut write = |bytes: &mut Vec<u8>| {
            sum.update(bytes);
            out.write_all(bytes).map(|()| bytes.clear())
        };
        for entry in &self.entries {
            bytes.extend(entry.span.start.0.to_le_bytes());
            bytes.extend(entry.span.end.0.to_le_bytes());
            bytes.extend(entry.name_len.to_le_bytes());
            bytes.push(entry.source as u8);
        }
        write(&mut bytes)?;
        for entries in self.entries.chunks(PART) {
            entries.iter().for_each(|entry| bytes.extend(self.name(entry).as_bytes()));
            write(&mut bytes)?;
        }
        out.write_all(&sum.finalize().to_le_bytes())
    }

    pub fn decode(blob: &crate::blob::Blob) -> Option<Self> {
        let count = u64::from_le_bytes(*blob.read(0, 8).ok()?.first_chunk()?);
        let head = blob.read(8, count.checked_mul(ENCODED_ENTRY as u64)?).ok()?;
        let (mut entries, mut name_at, mut last_end) = (Vec::with_capacity(count as usize), 0u32, ElfAddr(0));
        for entry in head.chunks_exact(ENCODED_ENTRY) {
            let addr = |at: usize| Some(ElfAddr(u64::from_le_bytes(*entry[at..].first_chunk()?)));
            let (span, name_len) =
                (Span { start: addr(0)?, end: addr(8)? }, u32::from_le_bytes(*entry[16..].first_chunk()?));
            if span.is_empty() || span.start < last_end {
                return None;
            }
            entries.push(Entry { span, source: *Source::ALL.get(usize::from(entry[20]))?, part: 0, name_at, name_len });
            (name_at, last_end) = (name_at.checked_add(name_len)?, span.end);
        }
        let (names, mut sum) = (blob.slice(8 + head.len() as u64, u64::MAX), crc32fast::Hasher::new());
        sum.update(&count.to_le_bytes());
        sum.update(&head);
        // The names take its place in memory.
        drop(head);
        let mut names = names.read(0, names.len()).ok()?;
        let stored = names.split_off(names.len().checked_sub(4)?);
        sum.update(&names);
        let names = String::from_utf8(names).ok().filter(|_| stored == sum.finalize().to_le_bytes())?;
        (name_at as usize == names.len()).then(|| Self { entries, names: vec![names] })
    }
}

pub(crate) fn demangled(name: &str, style: Demangle) -> String {
    let mut shown = String::new();
    write_shown(&mut Demangler::default(), name, style, &mut shown);
    shown
}

/// Appends `name` demangled. Rust's escapes can spell any character, so the result is checked too.
pub(crate) fn write_shown(demangler: &mut Demangler, name: &str, style: Demangle, out: &mut String) {
    let at = out.len();
    demangler.write(name, style, out);
    if !is_plain(&out.as_bytes()[at..], b' ') {
        let escaped = printable(&out.as_bytes()[at..]).into_owned();
        out.replace_range(at.., &escaped);
    }
}
