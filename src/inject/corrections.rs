//! Adds to the names of a binary that perf sees, with mappings of our entry over only the functions that need it.

use super::own_names::OwnNames;
use crate::base::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::base::id::BuildId;
use crate::base::text::Name;
use crate::perfdata::record::Mmap;
use crate::perfdata::recording::timeline::MapId;
use crate::symbols::mapped_binary::MappedBinary;
use std::collections::BTreeMap;

/// The ranges of each kept mapping for which perf needs our symbols, in order.
pub(super) type Corrections = BTreeMap<MapId, Vec<Span<ProcessAddr>>>;

/// The ranges around `addrs`, which are in order, that perf would miss or misname in code that is mapped at `whole`.
pub(super) fn needed(
    own_names: &OwnNames,
    code: &MappedBinary,
    whole: Span<ProcessAddr>,
    addrs: impl Iterator<Item = ProcessAddr>,
) -> Vec<Span<ProcessAddr>> {
    let mut spans: Vec<Span<ProcessAddr>> = Vec::new();
    for addr in addrs {
        if spans.last().is_some_and(|last| last.contains(addr)) {
            continue;
        }
        let Some(linked) = code.addr(addr.since(whole.start)) else {
            continue;
        };
        let Some(function) = own_names.correction(&code.binary, linked) else {
            continue;
        };
        let start = ProcessAddr(addr.0.saturating_sub(linked.since(function.start)));
        let end = ProcessAddr(addr.0.saturating_add(function.end.since(linked)));
        spans.extend(Span { start, end }.intersect(whole));
    }
    spans
}

/// Our entry for a kept mapping, under a name of its own.
pub(super) struct CorrectedFile {
    pub name: Name,
    pub entry: BuildId,
    pub kept: Mmap,
    /// Where the start of the file is in memory, if an unwinder has to be told.
    pub base: Option<ProcessAddr>,
}

/// perf 6.x takes the lowest difference between the address and the offset of a file's mappings for where that file
/// is loaded. Those of its code alone give the right one unless, as with lld, the code is further on in memory.
pub(super) fn base_for_unwinding(
    code: &MappedBinary,
    mapped: Span<ProcessAddr>,
) -> Option<ProcessAddr> {
    let elf = code.elf()?;
    let in_file = Span::sized(code.offset, mapped.len());
    let segment = elf.code().find(|own| own.in_file().overlaps(in_file))?;
    let file_start = elf.loads().next()?.addr_of(FileOffset(0));
    let distance = segment.addr_of(code.offset).since(file_start);
    if distance == code.offset.0 {
        return None;
    }
    Some(ProcessAddr(mapped.start.0.wrapping_sub(distance)))
}

impl CorrectedFile {
    /// The record that puts the entry over `span`. It has the process and the time of `like`.
    pub fn record(&self, like: &Mmap, span: Span<ProcessAddr>) -> Mmap {
        let offset = self.kept.part(span).offset;
        like.of_file(span, offset, self.name.clone(), self.entry)
    }

    /// The record that shows an unwinder where the file is loaded. It covers one unused byte of the ELF header.
    pub fn base_record(&self, like: &Mmap) -> Option<Mmap> {
        const PADDING: u64 = 15;
        let span = Span::sized(self.base?.plus(PADDING), 1);
        let record = like.of_file(span, FileOffset(PADDING), self.name.clone(), self.entry);
        Some(record.into_data())
    }
}
