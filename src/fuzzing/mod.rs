//! One entry for each parser, for `fuzz/run` and the property tests.
//!
//! Each takes any bytes, works in memory alone, and panics if an invariant does not hold.

mod binaries;
pub(crate) mod image;
mod jit;
mod recordings;
mod stored;
#[cfg(test)]
mod tests;
mod texts;

use crate::symbols::SymbolTable;
use crate::text::printable;

/// Parses its input and checks the result.
pub type Parser = fn(&[u8]);

/// Every entry, by name.
pub const PARSERS: [(&str, Parser); 15] = [
    ("elf", binaries::elf),
    ("pclntab", binaries::pclntab),
    ("dwarf", binaries::dwarf),
    ("perf-data", recordings::perf_data),
    ("table", stored::table),
    ("snapshot", stored::snapshot),
    ("pack", stored::pack),
    ("maps", texts::maps),
    ("map-file", texts::map_file),
    ("jitdump", jit::dump),
    ("jit-notes", jit::notes),
    ("jvm-memory", jit::jvm_memory),
    ("jvm-log", jit::jvm_log),
    ("kallsyms", texts::kallsyms),
    ("demangle", texts::demangle),
];

/// Entries are in order, never overlap, and can be found.
fn check_table(table: &SymbolTable) {
    assert!(table.entries().windows(2).all(|pair| pair[0].span.end <= pair[1].span.start));
    for entry in table.entries() {
        assert_eq!(table.find(entry.span.start).map(|found| found.span), Some(entry.span));
    }
}

/// Names are safe to show.
fn check_names(table: &SymbolTable) {
    for name in table.entries().iter().map(|entry| table.name(entry)) {
        assert_eq!(printable(name.as_bytes()), name);
    }
}

/// Property tests give the same result on every run.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
