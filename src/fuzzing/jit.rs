//! The logs of JITs.

use super::{check_names, check_table};
use crate::blob::Blob;
use crate::history::Look;
use crate::jit::hotspot::{LOG_NAME, Walker};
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
    code(name, bytes).map(|code| code.table(9)).unwrap_or_default()
}

pub(super) fn dump(bytes: &[u8]) {
    let Some(code) = code("jit-1.dump", bytes) else { return };
    check_table(&code.table(9));
    check_names(&code.table(9));
    let binaries: Vec<_> = code.all_at(9).map(|(_, function)| function.binary()).collect();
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
    Code::new(vec![map], &Scope::NOW, None).into_iter().for_each(|code| check_table(&code.table(9)));
}

/// Where the image of a JVM's memory is. It starts with the exported variables.
pub(super) const JVM_BASE: u64 = 0x10000;

/// What two walks list, the second of them with the image's last byte changed.
pub(super) fn walks(bytes: &[u8]) -> Option<[String; 2]> {
    let read = |bytes: &[u8], addr: u64, page: &mut [u8]| {
        let Some(rest) = bytes.get(addr.wrapping_sub(JVM_BASE) as usize..) else { return false };
        page.fill(0);
        page.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
        true
    };
    let exports = std::array::from_fn(|index| JVM_BASE + 8 * index as u64);
    let mut walker = Walker::new(&|addr, page| read(bytes, addr, page), exports).ok()?;
    let first = walker.walk(&|addr, page| read(bytes, addr, page))?;
    let changed = [&bytes[..bytes.len() - 1], &[0xff]].concat();
    Some([first, walker.walk(&|addr, page| read(&changed, addr, page)).unwrap_or_default()])
}

pub(super) fn jvm_memory(bytes: &[u8]) {
    walks(bytes).into_iter().for_each(|texts| jvm_log(texts.concat().as_bytes()));
}

pub(super) fn jvm_log(bytes: &[u8]) {
    let arrival = |end: usize, after, by| Arrival { end: end as u64, after, by, clocks: Look::default() };
    let series = vec![vec![
        arrival(bytes.len() / 2, None, 1),
        arrival(bytes.len(), Some(3), 5),
        arrival(bytes.len(), Some(9), 9),
    ]];
    let (log, scope) = (
        Log { series, ..Log::new(LOG_NAME, Blob::from_bytes(bytes.into())) },
        Scope { demangle: crate::Demangle::Full, ..Scope::NOW },
    );
    for table in Code::new(vec![log], &scope, None).iter().flat_map(|code| [0, 4, 9].map(|time| code.table(time))) {
        check_table(&table);
        check_names(&table);
    }
}
