//! The formats that this tool writes itself.

use super::{check_names, check_table};
use crate::store::pack::Pack;
use crate::store::snapshot::StoredSnapshot;
use crate::symbols::SymbolTable;
use crate::symbols::demangle::Demangle;
use crate::sys::blob::Blob;

/// The input gets a right checksum, since a wrong one would stop a fuzzer at once.
pub(super) fn table(bytes: &[u8]) {
    let bytes = [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat();
    let Some(table) = SymbolTable::decode(&Blob::from_bytes(bytes.clone())) else {
        return;
    };
    check_table(&table);
    check_names(&table.demangled(Demangle::Short));
    let mut encoded = Vec::new();
    table.encode(&mut encoded).unwrap();
    assert_eq!(encoded, bytes);
    assert_eq!(table.encoded_size(), bytes.len() as u64);
}

pub(super) fn snapshot(bytes: &[u8]) {
    let Ok(mut snapshot) = StoredSnapshot::parse(bytes) else {
        return;
    };
    snapshot.objects().for_each(drop);
    let regions: Vec<_> = snapshot
        .snapshot
        .regions
        .iter()
        .map(|seen| seen.region.clone())
        .collect();
    let scan = snapshot.snapshot.scans.last().copied().unwrap_or_default();
    // The same scan is added twice, then with one mapping fewer, and then with all of them mapped anew.
    for (skipped, remapped) in [(0, false), (0, false), (1, false), (0, true)] {
        snapshot.snapshot.add(
            scan,
            regions.iter().skip(skipped).cloned().collect(),
            remapped,
        );
    }
    assert_eq!(
        StoredSnapshot::parse(&serde_json::to_vec(&snapshot).unwrap()).unwrap(),
        snapshot
    );
}

pub(super) fn pack(bytes: &[u8]) {
    _ = Pack::read(&Blob::from_bytes(bytes.to_vec()));
}
