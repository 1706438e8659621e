//! What stock perf does when it is left alone.
//!
//! It takes a mapping's build ID from the record, the header or the file at the path, and then the
//! first symbol table among its cache's files for that ID and the file at the path.

use crate::addr::{ElfAddr, Span};
use crate::elf::Elf;
use crate::elf::symtab::Symtab;
use crate::elf::write::is_mangled_type;
use crate::history::Region;
use crate::mapping::{Backing, DELETED};
use crate::perfdata::record::{FileId, Mmap};
use crate::placement::Placement;
use crate::reason::Reason;
use crate::recording::timeline::MapId;
use crate::replay::{Replay, Verdict};
use crate::symbols::{Binary, Source};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PerfVisibility {
    /// It reads the right file.
    Sees,
    /// It finds no file, or we cannot show that it does.
    Blind,
    /// It may read another file.
    Misled,
}

/// Whether perf looks a mapping's code up in /tmp/perf-PID.map. It does not for `[anon:NAME]`.
pub(crate) fn reads_map(record: &Mmap) -> bool {
    let starts = ["/dev/zero", "/anon_hugepage", "[stack", "/SYSV"]
        .iter()
        .any(|start| record.name.starts_with(start.as_bytes()));
    starts || matches!(&*record.name, b"//anon" | b"[heap]") || record.is_hugetlb()
}

pub(crate) fn visibility(replay: &Replay<'_>, id: MapId) -> PerfVisibility {
    use PerfVisibility::*;
    let (record, verdicts) = (&replay.timeline().map(id).record, replay.verdicts(id));
    match (record.file, record.backing()) {
        (FileId::Build(id), _) if id.is_derived() => {
            return if replay.evidence.entry(id).is_some() { Sees } else { Blind };
        }
        (_, Backing::Vdso) if !replay.is_local() => return Blind,
        // perf reads its own vDSO, for a 32-bit process too.
        (_, Backing::Vdso) => return if record.span.start.0 >> 32 == 0 { Misled } else { Sees },
        _ if id.is_jit() => return Blind,
        _ if reads_map(record) && replay.perf_may_misread_map(replay.timeline().map(id).image) => return Misled,
        (_, Backing::File) if !reads_map(record) => {}
        _ => return Blind,
    }
    let (stated, on_host) = (replay.stated_build_id(record), replay.evidence.on_host(&record.name));
    let host = on_host.as_ref().and_then(|host| host.elf.as_ref().ok());
    let host = host.filter(|host| stated.is_none_or(|id| host.has_build_id(id)));
    let cached =
        stated.or(host.and_then(|host| host.build_id)).map(|id| replay.evidence.in_cache(id)).unwrap_or_default();
    let copies: Vec<_> =
        host.into_iter().chain(cached.binary.iter().filter_map(|file| file.elf.as_ref().ok())).collect();
    match &verdicts.0[..] {
        [Verdict { outcome: Ok(placed), .. }] => {
            let is_ours = |file: &Elf| placed.binary.blobs().any(|ours| ours.is_copy_of(&file.blob));
            match copies.iter().copied().chain(&cached.debug).all(is_ours) {
                true if replay.is_in_container(record.pid) => Blind,
                true if host.is_some() && placed.in_root && placed.offset == record.offset => Sees,
                true => Blind,
                false => Misled,
            }
        }
        all => {
            // While the process lives, perf opens the path in its mount namespace.
            let has_another = |reason| reason == Reason::Unproven || (reason == Reason::Mismatch && stated.is_none());
            let in_its_root = !record.name.ends_with(DELETED.as_bytes())
                && all.iter().any(|part| part.outcome.as_ref().is_err_and(|miss| has_another(miss.reason)));
            // A cached debug file is all that perf needs, and we cannot check it without the binary.
            let is_doubted = stated.is_some() && replay.build_id(id).is_none();
            if !copies.is_empty() || in_its_root || is_doubted { Misled } else { Blind }
        }
    }
}

/// The files that perf takes a binary's symbols from, if it sees the binary.
fn symbol_files(binary: &Binary) -> Vec<&Elf> {
    let separate: Vec<_> = binary.debug().files.iter().filter(|file| file.has_symtab()).collect();
    let own = binary.elf().filter(|elf| elf.has_symtab() || separate.is_empty() || !binary.debug().perf_finds);
    own.into_iter().chain(separate).collect()
}

/// Whether perf, if it sees the binary, calls each of these addresses what we do. It does where
/// one symbol with a size has the address to itself.
pub(crate) fn agrees(binary: &Binary, addrs: &[Option<ElfAddr>]) -> bool {
    let table = binary.table();
    let function = |addr: &Option<ElfAddr>| {
        let entry = table.find((*addr)?)?;
        let is_plain = !is_mangled_type(table.name(entry)) && !table.name(entry).starts_with("_R");
        (is_plain && matches!(entry.source, Source::Symtab | Source::DebugFile | Source::Dynsym)).then_some(entry.span)
    };
    let Some(functions) = addrs.iter().map(function).collect::<Option<Vec<_>>>() else { return false };
    let agrees = |file: &Elf| {
        let section = file.section_of_kind(SHT_SYMTAB).or(file.section_of_kind(SHT_DYNSYM))?;
        let mut symbols = Symtab::read(file, section).ok()?.defined();
        symbols.sort_unstable();
        let alone: Vec<Span<ElfAddr>> = alone(&symbols).collect();
        Some(functions.iter().all(|function| alone.binary_search(function).is_ok()))
    };
    // perf's addr2line misnames inlined functions from a dwz file as it stands.
    binary.debug().supplement.is_none() && symbol_files(binary).into_iter().all(|file| agrees(file) == Some(true))
}

/// The symbols of a sorted list that no other touches.
fn alone(symbols: &[Span<ElfAddr>]) -> impl Iterator<Item = Span<ElfAddr>> {
    let mut reach = ElfAddr(0);
    symbols.iter().enumerate().filter_map(move |(index, &symbol)| {
        let is_clear = reach <= symbol.start && symbols.get(index + 1).is_none_or(|next| symbol.end <= next.start);
        // One with no size still takes its own address.
        reach = reach.max(symbol.end).max(ElfAddr(symbol.start.0.saturating_add(1)));
        is_clear.then_some(symbol)
    })
}

/// Whether perf would read the right names for a running process's region. `has_map` is whether it
/// will read a map that has them.
pub(crate) fn sees_live(region: &Region, has_map: bool) -> bool {
    let by_map = has_map && reads_map(&Mmap::of_mapping(&region.mapping, 0, &[]));
    region.outcome.as_ref().is_ok_and(|placed| placed.in_root || by_map)
}

/// Whether we have a source of names that perf cannot read, or cannot find.
pub(crate) fn knows_less(placed: &Placement) -> bool {
    let is_beyond_perf =
        |elf: &Elf| elf.section(".go.buildinfo").or(elf.section(".gnu_debugdata")).is_some() || elf.has_dwarf();
    symbol_files(&placed.binary)
        .first()
        .is_some_and(|file| !file.has_symtab() && (is_beyond_perf(file) || !placed.binary.debug().files.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_labels_and_overlaps_leave_no_symbol_alone() {
        let alone = |symbols: &[(u64, u64)]| -> Vec<u64> {
            let symbols: Vec<_> = symbols.iter().map(|&(start, len)| Span::sized(ElfAddr(start), len)).collect();
            alone(&symbols).filter(|symbol| !symbol.is_empty()).map(|symbol| symbol.start.0).collect()
        };
        assert_eq!(alone(&[(0, 4), (4, 4), (9, 0), (10, 2)]), [0, 4, 10]);
        assert_eq!(alone(&[(0, 4), (0, 4), (4, 0), (4, 4), (8, 4), (10, 0), (12, 1)]), [12]);
        assert_eq!(alone(&[(0, 30), (4, 4), (20, 4), (30, 1)]), [30]);
    }
}
