//! A binary's functions, sorted by address and without overlaps.
//!
//! A [`SymbolTable`] is a list of [`Entry`] values, whose names lie in a few large buffers. [`encoding`] writes a
//! table for the store and reads it back.

mod encoding;

use super::demangle::{Demangle, Demangler, write_shown};
use super::source::{ElfFunction, NameSource};
use crate::base::addr::{ElfAddr, Span, containing, overlapping};
use crate::base::limits;
use crate::base::text::{Name, is_plain, printable};
use rayon::prelude::*;
use std::borrow::Cow;
use std::ops::Range;

/// One function of a [`SymbolTable`].
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub span: Span<ElfAddr>,
    pub source: NameSource,
    /// Which of the table's buffers holds the name.
    buffer: u16,
    name_at: u32,
    name_len: u32,
}

impl Entry {
    /// False for a function of which only the bounds are known.
    pub fn is_named(&self) -> bool {
        self.name_len > 0 && self.source != NameSource::EhFrame
    }
}

#[derive(Default)]
pub(crate) struct SymbolTable {
    entries: Vec<Entry>,
    /// The names, already printable. A buffer is one of the binary's string tables, or the work of one thread.
    buffers: Vec<String>,
}

/// How many functions are demangled or written at a time.
const BATCH: usize = 4096;

impl SymbolTable {
    /// Raise it with any change to what goes into a table or a symbol file, or to how one is encoded. Stored tables,
    /// and the IDs of symbol files, are filed under it.
    pub const REVISION: u32 = 4;

    /// Takes functions in address order. One that overlaps its predecessor is left out.
    pub fn new<N: AsRef<[u8]>>(
        functions: impl IntoIterator<Item = (Span<ElfAddr>, N, NameSource)>,
    ) -> Self {
        let functions = functions.into_iter().take(limits::SYMBOLS);
        Self::build(functions, 0, |name: N, buffer| {
            let name = name.as_ref();
            buffer.push_str(&printable(&name[..name.len().min(limits::NAME)]));
        })
    }

    /// Makes a table with one buffer, to which `write_name` appends each name. `capacity` is a guess at its final size.
    fn build<N>(
        functions: impl Iterator<Item = (Span<ElfAddr>, N, NameSource)>,
        capacity: usize,
        mut write_name: impl FnMut(N, &mut String),
    ) -> Self {
        let mut entries = Vec::<Entry>::with_capacity(functions.size_hint().0);
        let mut buffer = String::new();
        _ = buffer.try_reserve(capacity);
        for (span, name, source) in functions {
            let overlaps = entries
                .last()
                .is_some_and(|last| span.start < last.span.end);
            if span.is_empty() || overlaps {
                continue;
            }
            let at = buffer.len();
            // Past the limit, or with no memory left, a function keeps its bounds and goes by its address.
            if at < limits::NAMES && buffer.try_reserve(8 * limits::NAME.min(at)).is_ok() {
                write_name(name, &mut buffer);
            }
            entries.push(Entry {
                span,
                source,
                buffer: 0,
                name_at: at as u32,
                name_len: (buffer.len() - at) as u32,
            });
        }
        Self {
            entries,
            buffers: vec![buffer],
        }
    }

    /// Like [`Self::new`], but a name that lies in one of `string_tables` is not copied, since most are never read.
    ///
    /// `functions` borrow from the string tables, so those can only be moved in afterwards. The result lacks their
    /// names until [`Self::adopt_string_tables`] has done that.
    pub(super) fn pointing_into<'a>(
        string_tables: impl Iterator<Item = &'a [u8]>,
        mut functions: Vec<ElfFunction<'_>>,
    ) -> Self {
        let string_tables = StringTables::new(string_tables);
        functions.truncate(limits::SYMBOLS);

        let to_copy = functions
            .iter()
            .filter(|function| string_tables.entry_for(function).is_none())
            .map(|function| (function.span, &function.name, function.source));
        let copied = Self::new(to_copy);

        let mut copied_entries = copied.entries.into_iter();
        let mut entries = Vec::with_capacity(functions.len());
        for function in &functions {
            match string_tables.entry_for(function) {
                Some(entry) => entries.push(entry),
                None => entries.extend(copied_entries.next()),
            }
        }
        Self {
            entries,
            buffers: copied.buffers,
        }
    }

    /// Takes the string tables that [`Self::pointing_into`] was given, and frees those that no entry points into.
    pub(super) fn adopt_string_tables(&mut self, string_tables: impl Iterator<Item = Vec<u8>>) {
        for string_table in string_tables {
            let index = self.buffers.len();
            let is_needed = self
                .entries
                .iter()
                .any(|entry| usize::from(entry.buffer) == index);
            let buffer = if is_needed {
                String::from_utf8(string_table).unwrap_or_default()
            } else {
                String::new()
            };
            self.buffers.push(buffer);
        }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The function that holds `addr`.
    pub fn find(&self, addr: ElfAddr) -> Option<&Entry> {
        containing(&self.entries, addr, |entry| entry.span)
    }

    /// The functions that overlap `span`.
    pub fn within(&self, span: Span<ElfAddr>) -> &[Entry] {
        overlapping(&self.entries, span, |entry| entry.span)
    }

    /// Empty for a function of which only the bounds are known.
    pub fn name(&self, entry: &Entry) -> &str {
        let Some(buffer) = self.buffers.get(usize::from(entry.buffer)) else {
            return "";
        };
        let start = entry.name_at as usize;
        let end = start + entry.name_len as usize;
        buffer.get(start..end).unwrap_or_default()
    }

    /// The name, or `libfoo.so+0x1a40` for a nameless function in `file`.
    pub fn label(&self, entry: &Entry, file: &Name) -> Cow<'_, str> {
        match self.name(entry) {
            "" => format!("{}+{:#x}", file.base(), entry.span.start.0).into(),
            name => name.into(),
        }
    }

    /// The same table with every name demangled. The work is spread over all cores.
    pub fn demangled(&self, style: Demangle) -> Self {
        let batches = self.entries.par_chunks(BATCH);
        let batches = batches.map_init(Demangler::default, |demangler, entries| {
            self.demangle_batch(entries, demangler, style)
        });
        Self::concat(batches.collect())
    }

    fn demangle_batch(
        &self,
        entries: &[Entry],
        demangler: &mut Demangler,
        style: Demangle,
    ) -> Self {
        let mangled_size: usize = entries.iter().map(|entry| entry.name_len as usize).sum();
        let capacity = 2 * mangled_size + 8 * limits::NAME;
        // A short name can expand to the longest that is allowed, and many of them would take gigabytes.
        let max_size = 32 * mangled_size + (4 << 20);
        let functions = entries
            .iter()
            .map(|entry| (entry.span, self.name(entry), entry.source));
        Self::build(functions, capacity, |name, buffer| {
            let style = if buffer.len() < max_size {
                style
            } else {
                Demangle::None
            };
            write_shown(demangler, name, style, buffer);
        })
    }

    /// Joins tables that have one buffer each and follow each other in address order.
    fn concat(batches: Vec<Self>) -> Self {
        let count = batches.iter().map(|batch| batch.entries.len()).sum();
        let mut entries = Vec::with_capacity(count);
        let mut buffers = Vec::new();
        let mut total_size = 0;
        for mut batch in batches {
            let names = batch.buffers.pop().unwrap_or_default();
            total_size += names.len();
            // Past the limit a function keeps its bounds and goes by its address.
            let fits = total_size <= limits::NAMES;
            let buffer = buffers.len() as u16;
            entries.extend(batch.entries.into_iter().map(|entry| Entry {
                buffer,
                name_len: if fits { entry.name_len } else { 0 },
                ..entry
            }));
            buffers.push(if fits { names } else { String::new() });
        }
        Self { entries, buffers }
    }
}

/// The string tables that can serve as a table's buffers: where each is in memory, and which buffer it will be.
struct StringTables(Vec<(Range<*const u8>, u16)>);

impl StringTables {
    fn new<'a>(tables: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut usable = Vec::new();
        // Buffer 0 is for the names that are copied.
        for (table, buffer) in tables.zip(1..u16::MAX) {
            if table.len() < limits::NAMES && is_plain(table, 0) {
                usable.push((table.as_ptr_range(), buffer));
            }
        }
        Self(usable)
    }

    /// The entry for `function`, if its name is a slice of one of the tables.
    fn entry_for(&self, function: &ElfFunction<'_>) -> Option<Entry> {
        if function.name.is_empty() {
            return None;
        }
        let name = function.name.as_ptr();
        let (table, buffer) = self.0.iter().find(|(table, _)| table.contains(&name))?;
        Some(Entry {
            span: function.span,
            source: function.source,
            buffer: *buffer,
            name_at: (name.addr() - table.start.addr()) as u32,
            name_len: function.name.len() as u32,
        })
    }
}
