//! A sorted list of functions that never overlap.

use super::Source;
use crate::addr::{ElfAddr, Span, containing, overlapping};
use crate::demangle::{Demangle, Demangler};
use crate::limits;
use crate::text::{Name, printable};
use rayon::prelude::*;
use std::borrow::Cow;
use std::io::{self, Write};

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub span: Span<ElfAddr>,
    pub source: Source,
    name_at: u32,
    name_len: u32,
}

#[derive(Default)]
pub(crate) struct SymbolTable {
    entries: Vec<Entry>,
    /// Every name, already printable.
    names: String,
}

const ENCODED_ENTRY: usize = 21;

impl SymbolTable {
    /// Raise it with any change to what goes into a table or how one is encoded: stored ones are filed under it.
    pub const REVISION: u32 = 1;

    /// Takes functions in address order. One that overlaps its predecessor is left out.
    pub fn new<N: AsRef<[u8]>>(functions: impl IntoIterator<Item = (Span<ElfAddr>, N, Source)>) -> Self {
        let mut table = Self::default();
        for (span, name, source) in functions.into_iter().take(limits::SYMBOLS) {
            let name = name.as_ref();
            table.push(span, source, |names| names.push_str(&printable(&name[..name.len().min(limits::NAME)])));
        }
        table
    }

    fn push(&mut self, span: Span<ElfAddr>, source: Source, write_name: impl FnOnce(&mut String)) {
        if span.is_empty() || self.entries.last().is_some_and(|last| span.start < last.span.end) {
            return;
        }
        let at = self.names.len();
        // Past the limit a function keeps its bounds and goes by its address.
        if at < limits::NAMES && self.names.try_reserve(8 * limits::NAME.min(at)).is_ok() {
            write_name(&mut self.names);
        }
        self.entries.push(Entry { span, source, name_at: at as u32, name_len: (self.names.len() - at) as u32 });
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
        self.names
            .get(entry.name_at as usize..)
            .and_then(|rest| rest.get(..entry.name_len as usize))
            .unwrap_or_default()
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
        let parts: Vec<Self> = (self.entries.par_chunks(4096))
            .map_init(Demangler::default, |demangler, entries| {
                let mut part = Self::default();
                // Short names that expand to the cap must not multiply into gigabytes.
                let budget = entries.iter().map(|entry| entry.name_len as usize * 32).sum::<usize>() + (4 << 20);
                for entry in entries {
                    let style = if part.names.len() < budget { style } else { Demangle::None };
                    part.push(entry.span, entry.source, |names| write_shown(demangler, self.name(entry), style, names));
                }
                part
            })
            .collect();
        let mut whole = Self { entries: Vec::with_capacity(self.entries.len()), names: String::new() };
        whole
            .names
            .reserve(parts.iter().map(|part| part.names.len()).sum::<usize>().min(limits::NAMES) + 8 * limits::NAME);
        for part in parts {
            for entry in &part.entries {
                whole.push(entry.span, entry.source, |names| names.push_str(part.name(entry)));
            }
        }
        whole
    }

    /// A count, then each entry's bounds, name length and source, then the names.
    pub fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        let mut head = Vec::with_capacity(8 + self.entries.len() * ENCODED_ENTRY);
        head.extend((self.entries.len() as u64).to_le_bytes());
        for entry in &self.entries {
            head.extend(entry.span.start.0.to_le_bytes());
            head.extend(entry.span.end.0.to_le_bytes());
            head.extend(entry.name_len.to_le_bytes());
            head.push(entry.source as u8);
        }
        out.write_all(&head)?;
        out.write_all(self.names.as_bytes())
    }

    pub fn decode(blob: &crate::blob::Blob) -> Option<Self> {
        let count = u64::from_le_bytes(*blob.read(0, 8).ok()?.first_chunk()?);
        let head = blob.read(8, count.checked_mul(ENCODED_ENTRY as u64)?).ok()?;
        let names = blob.slice(8 + head.len() as u64, u64::MAX);
        let names = String::from_utf8(names.read(0, names.len()).ok()?).ok()?;
        let (mut entries, mut name_at, mut last_end) = (Vec::with_capacity(count as usize), 0u32, ElfAddr(0));
        for entry in head.chunks_exact(ENCODED_ENTRY) {
            let addr = |at: usize| Some(ElfAddr(u64::from_le_bytes(*entry[at..].first_chunk()?)));
            let (span, name_len) =
                (Span { start: addr(0)?, end: addr(8)? }, u32::from_le_bytes(*entry[16..].first_chunk()?));
            if span.is_empty() || span.start < last_end {
                return None;
            }
            entries.push(Entry { span, source: *Source::ALL.get(usize::from(entry[20]))?, name_at, name_len });
            (name_at, last_end) = (name_at.checked_add(name_len)?, span.end);
        }
        (name_at as usize == names.len()).then_some(Self { entries, names })
    }
}

/// Appends `name` demangled. Rust's escapes can spell any character, so the result is checked too.
pub(crate) fn write_shown(demangler: &mut Demangler, name: &str, style: Demangle, out: &mut String) {
    let at = out.len();
    demangler.write(name, style, out);
    if let Cow::Owned(escaped) = printable(&out.as_bytes()[at..]) {
        out.replace_range(at.., &escaped);
    }
}
