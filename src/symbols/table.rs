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
    /// Every name, already printable, in the parts that threads made. Joining those would cost a copy.
    names: Vec<String>,
}

/// The functions that one thread takes on at a time.
pub(super) const PART: usize = 4096;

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
    pub(super) fn join(parts: Vec<Self>) -> Self {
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
        let mut head = Vec::with_capacity(8 + self.entries.len() * ENCODED_ENTRY);
        head.extend((self.entries.len() as u64).to_le_bytes());
        for entry in &self.entries {
            head.extend(entry.span.start.0.to_le_bytes());
            head.extend(entry.span.end.0.to_le_bytes());
            head.extend(entry.name_len.to_le_bytes());
            head.push(entry.source as u8);
        }
        let mut sum = crc32fast::Hasher::new();
        for part in [&head[..]].into_iter().chain(self.names.iter().map(String::as_bytes)) {
            sum.update(part);
            out.write_all(part)?;
        }
        out.write_all(&sum.finalize().to_le_bytes())
    }

    pub fn decode(blob: &crate::blob::Blob) -> Option<Self> {
        let count = u64::from_le_bytes(*blob.read(0, 8).ok()?.first_chunk()?);
        let head = blob.read(8, count.checked_mul(ENCODED_ENTRY as u64)?).ok()?;
        let names = blob.slice(8 + head.len() as u64, u64::MAX);
        let (mut names, mut sum) = (names.read(0, names.len()).ok()?, crc32fast::Hasher::new());
        let stored = names.split_off(names.len().checked_sub(4)?);
        [&count.to_le_bytes()[..], &head, &names].iter().for_each(|part| sum.update(part));
        let names = String::from_utf8(names).ok().filter(|_| stored == sum.finalize().to_le_bytes())?;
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
    if let Cow::Owned(escaped) = printable(&out.as_bytes()[at..]) {
        out.replace_range(at.., &escaped);
    }
}
