//! The logs of JITs.

use super::{check_names, check_table};
use crate::base::scan::Scan;
use crate::inject::jit_file;
use crate::runtimes::hotspot::{LOG_NAME, Walker};
use crate::runtimes::{Arrival, JitCode, Log, LogFacts, LogScope};
use crate::store::jit::read_notes;
use crate::symbols::demangle::Demangle;
use crate::symbols::{Binary, SymbolTable};
use crate::sys::blob::Blob;
use std::rc::Rc;

/// A time by which every log here is complete.
const END: u64 = 9;

/// The code that a log lists, when the log was read whole at one moment.
fn code(name: &str, bytes: &[u8]) -> Option<Rc<JitCode>> {
    let seen = Arrival {
        end: bytes.len() as u64,
        after: None,
        by: 1,
        clocks: Scan::default(),
    };
    JitCode::new(
        vec![Log {
            series: vec![vec![seen]],
            ..Log::new(name, Blob::from_bytes(bytes.into()))
        }],
        &LogScope::NOW,
        None,
    )
}

pub(super) fn table(name: &str, bytes: &[u8]) -> SymbolTable {
    code(name, bytes)
        .map(|code| code.table(END))
        .unwrap_or_default()
}

pub(super) fn dump(bytes: &[u8]) {
    let Some(code) = code("jit-1.dump", bytes) else {
        return;
    };
    check_table(&code.table(END));
    check_names(&code.table(END));
    let binaries: Vec<_> = code
        .all_at(END)
        .map(|(_, function)| function.binary())
        .collect();
    let mut functions = Vec::new();
    for binary in &binaries {
        if let Binary::Jit(function) = &**binary {
            functions.push(&**function);
        }
    }
    assert!(jit_file::make(&functions).is_ok());
}

pub(super) fn notes(bytes: &[u8]) {
    let mut facts = LogFacts::default();
    let series = vec![read_notes(bytes, &mut facts)];
    let map = Log {
        series,
        facts,
        ..Log::new(
            "perf-1.map",
            Blob::from_bytes(b"10 8 one\n14 8 two\n10 20 three\n".into()),
        )
    };
    if let Some(code) = JitCode::new(vec![map], &LogScope::NOW, None) {
        check_table(&code.table(END));
    }
}

/// Where the image of a JVM's memory is. It starts with the exported variables.
pub(super) const JVM_BASE: u64 = 0x10000;

/// Reads the page at `offset` in an image of memory. The rest of the last page reads as zeros.
pub(super) fn read_page(image: &[u8], offset: u64, page: &mut [u8]) -> bool {
    let Some(rest) = image.get(offset as usize..) else {
        return false;
    };
    let len = rest.len().min(page.len());
    page[..len].copy_from_slice(&rest[..len]);
    page[len..].fill(0);
    true
}

/// What two walks list, the second of them with the image's last byte changed.
pub(super) fn walks(bytes: &[u8]) -> Option<[String; 2]> {
    let exports = std::array::from_fn(|index| JVM_BASE + 8 * index as u64);
    let mut walker = Walker::new(
        &|addr, page| read_page(bytes, addr.wrapping_sub(JVM_BASE), page),
        exports,
    )
    .ok()?;
    let first = walker.walk(&|addr, page| read_page(bytes, addr.wrapping_sub(JVM_BASE), page))?;
    let changed = [&bytes[..bytes.len() - 1], &[0xff]].concat();
    let second = walker.walk(&|addr, page| read_page(&changed, addr.wrapping_sub(JVM_BASE), page));
    Some([first, second.unwrap_or_default()])
}

pub(super) fn jvm_memory(bytes: &[u8]) {
    if let Some(logs) = walks(bytes) {
        jvm_log(logs.concat().as_bytes());
    }
}

pub(super) fn jvm_log(bytes: &[u8]) {
    log_of_walks(LOG_NAME, bytes);
}

/// Reads `bytes` as a log of this name, to which two walks each added half.
pub(super) fn log_of_walks(name: &str, bytes: &[u8]) {
    let arrival = |end: usize, after, by| Arrival {
        end: end as u64,
        after,
        by,
        clocks: Scan::default(),
    };
    let series = vec![vec![
        arrival(bytes.len() / 2, None, 1),
        arrival(bytes.len(), Some(3), 5),
        arrival(bytes.len(), Some(9), 9),
    ]];
    let log = Log {
        series,
        ..Log::new(name, Blob::from_bytes(bytes.into()))
    };
    let scope = LogScope {
        demangle: Demangle::Full,
        ..LogScope::NOW
    };
    let Some(code) = JitCode::new(vec![log], &scope, None) else {
        return;
    };
    for time in [0, 4, END] {
        let table = code.table(time);
        check_table(&table);
        check_names(&table);
    }
}
