//! The logs of JITs.

use super::{check_names, check_table};
use crate::blob::Blob;
use crate::history::Look;
use crate::jit::{Arrival, Code, Facts, Log, Scope};
use crate::stock_perf::jit_file;
use crate::symbols::{Binary, SymbolTable};
use std::rc::Rc;

/// A log that was seen whole at one moment.
fn code(name: &str, bytes: &[u8]) -> Option<Rc<Code>> {
    let seen = Arrival { end: bytes.len() as u64, after: None, by: 1, clocks: Look::default() };
    Code::new(
        vec![Log { series: vec![vec![seen]], ..Log::new(name, Blob::from_bytes(bytes.into())) }],
        &Scope::NOW,
        None,
    )
}

pub(super) fn table(name: &str, bytes: &[u8]) -> SymbolTable {
    code(name, bytes).map(|code| code.table()).unwrap_or_default()
}

pub(super) fn dump(bytes: &[u8]) {
    let Some(code) = code("jit-1.dump", bytes) else { return };
    check_table(&code.table());
    check_names(&code.table());
    let binaries: Vec<_> = code.latest().map(|(_, function)| function.binary()).collect();
    let functions = binaries
        .iter()
        .filter_map(|binary| if let Binary::Jit(function) = &**binary { Some(&**function) } else { None });
    assert!(jit_file::make(&functions.collect::<Vec<_>>()).is_ok());
}

pub(super) fn notes(bytes: &[u8]) {
    let mut facts = Facts::default();
    let series = vec![crate::store::jit::read_notes(bytes, &mut facts)];
    let map =
        Log { series, facts, ..Log::new("perf-1.map", Blob::from_bytes(b"10 8 one\n14 8 two\n10 20 three\n".into())) };
    Code::new(vec![map], &Scope::NOW, None).into_iter().for_each(|code| check_table(&code.table()));
}
