//! One entry for each parser, for `fuzz/run` and the property tests.
//!
//! Each takes any bytes, works in memory alone, and panics if an invariant does not hold.

mod binaries;
pub(crate) mod elf_builder;
mod jit;
mod recordings;
mod stored;
#[cfg(test)]
mod tests;
mod texts;
mod v8;

use crate::base::text::printable;
use crate::symbols::SymbolTable;

/// Parses its input and checks the result.
pub type Parser = fn(&[u8]);

/// Every entry, by name.
pub const PARSERS: [(&str, Parser); 18] = [
    ("elf", binaries::elf),
    ("pclntab", binaries::pclntab),
    ("dwarf", binaries::dwarf),
    ("perf-data", recordings::perf_data),
    ("appendix", recordings::appendix),
    ("table", stored::table),
    ("snapshot", stored::snapshot),
    ("pack", stored::pack),
    ("maps", texts::maps),
    ("map-file", texts::map_file),
    ("jitdump", jit::dump),
    ("jit-notes", jit::notes),
    ("jvm-memory", jit::jvm_memory),
    ("jvm-log", jit::jvm_log),
    ("v8-memory", v8::memory),
    ("v8-log", v8::log),
    ("kallsyms", texts::kallsyms),
    ("demangle", texts::demangle),
];

/// Entries are in order, never overlap, and can be found.
fn check_table(table: &SymbolTable) {
    for pair in table.entries().windows(2) {
        assert!(pair[0].span.end <= pair[1].span.start);
    }
    for entry in table.entries() {
        assert_eq!(
            table.find(entry.span.start).map(|found| found.span),
            Some(entry.span)
        );
    }
}

/// Names are safe to show.
fn check_names(table: &SymbolTable) {
    for name in table.entries().iter().map(|entry| table.name(entry)) {
        assert_eq!(printable(name.as_bytes()), name);
    }
}
