//! The formats that this tool writes itself.

use super::check_table;
use crate::blob::Blob;
use crate::demangle::Demangle;
use crate::store::pack::Pack;
use crate::store::snapshot::Snapshot;
use crate::symbols::SymbolTable;

pub(super) fn table(bytes: &[u8]) {
    let bytes = [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat();
    let Some(table) = SymbolTable::decode(&Blob::from_bytes(bytes.clone())) else { return };
    check_table(&table);
    super::check_names(&table.demangled(Demangle::Short));
    let mut encoded = Vec::new();
    table.encode(&mut encoded).unwrap();
    assert_eq!(encoded, bytes);
}

pub(super) fn snapshot(bytes: &[u8]) {
    let Ok(mut snapshot) = Snapshot::parse(bytes) else { return };
    snapshot.objects().for_each(drop);
    let regions: Vec<_> = snapshot.history.regions.iter().map(|life| life.region.clone()).collect();
    let look = snapshot.history.looks.last().copied().unwrap_or_default();
    for (skipped, remapped) in [(0, false), (0, false), (1, false), (0, true)] {
        snapshot.history.add(look, regions.iter().skip(skipped).cloned().collect(), remapped);
    }
    assert_eq!(Snapshot::parse(&serde_json::to_vec(&snapshot).unwrap()).unwrap(), snapshot);
}

pub(super) fn pack(bytes: &[u8]) {
    _ = Pack::read(&Blob::from_bytes(bytes.to_vec()));
}
