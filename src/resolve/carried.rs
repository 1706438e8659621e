//! The findings that a recording carries, as one more source of evidence.
//!
//! They name what nothing else can any longer. New evidence adds to them, and replaces them only if it is stronger.

use super::{Resolution, Resolver};
use crate::base::addr::{ElfAddr, FileOffset, ProcessAddr, Span, SpanMap};
use crate::base::id::{BuildId, Pid};
use crate::base::lifetime::{Lifetime, Lifetimes};
use crate::base::mapping::JIT;
use crate::base::packaging::Packaging;
use crate::base::proof::Proof;
use crate::base::text::Name;
use crate::perfdata::recording::findings::Findings;
use crate::perfdata::recording::findings::{
    BinaryNumber, FoundCode, FoundJitFunction, FoundMapping, JitOwner, RecordKey,
};
use crate::perfdata::recording::frame_layout::FrameLayout;
use crate::perfdata::recording::timeline::{AddressSpaceId, LATEST, MapId};
use crate::symbols::demangle::Demangle;
use crate::symbols::elf::Elf;
use crate::symbols::elf::write::{ExtraSection, FileShape, SymbolFile};
use crate::symbols::mapped_binary::{IN_RECORDING, MappedBinary};
use crate::symbols::{
    Binary, DebugFiles, Entry, JitFunction, NameSource, SymbolTable, demangled, has_copied_dwarf,
    names_at,
};
use rustc_hash::FxHashMap;
use std::cell::{LazyCell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The findings, ready to be looked up.
#[derive(Default)]
pub(crate) struct Carried {
    /// The functions of each binary, with their offsets for addresses.
    names: FxHashMap<BinaryNumber, Arc<Binary>>,
    entries: FxHashMap<BinaryNumber, BuildId>,
    packages: FxHashMap<BinaryNumber, Packaging>,
    /// Indexes into the findings' mappings.
    mappings: FxHashMap<RecordKey, usize>,
    /// Indexes into the findings' functions, for those that have a frame layout, by where each starts.
    layouts: FxHashMap<(BinaryNumber, FileOffset), usize>,
    /// Indexes into the findings' JIT code.
    jit: FxHashMap<Pid, Lifetimes<usize>>,
    /// Each binary that was found anew, and the same with the carried names, unless it contradicts those.
    completed: RefCell<FxHashMap<(*const Binary, BinaryNumber), Completed>>,
}

struct Completed {
    /// The binary as it was found. It is held so that no other takes its address.
    _found: Arc<Binary>,
    with_carried_names: Option<Arc<Binary>>,
}

impl Carried {
    pub fn of(findings: &Findings) -> Self {
        let mut mappings = FxHashMap::default();
        for (index, found) in findings.mappings.iter().enumerate() {
            mappings.insert(found.record.clone(), index);
        }
        let mut layouts = FxHashMap::default();
        for (index, function) in findings.functions.iter().enumerate() {
            if !function.frames.is_empty() {
                layouts.insert((function.binary, function.span.start), index);
            }
        }
        Self {
            layouts,
            names: names_by_binary(findings),
            entries: findings.entries.iter().copied().collect(),
            packages: findings.packages.iter().cloned().collect(),
            mappings,
            jit: jit_code_by_pid(findings),
            completed: RefCell::default(),
        }
    }
}

fn names_by_binary(findings: &Findings) -> FxHashMap<BinaryNumber, Arc<Binary>> {
    let mut by_binary = BTreeMap::<_, Vec<_>>::new();
    for function in &findings.functions {
        let span = Span {
            start: ElfAddr(function.span.start.0),
            end: ElfAddr(function.span.end.0),
        };
        let source = NameSource::of_byte(function.source);
        let functions = by_binary.entry(function.binary).or_default();
        functions.push((span, &function.name, source));
    }
    let mut names = FxHashMap::default();
    for (binary, mut functions) in by_binary {
        functions.sort_by_key(|(span, ..)| *span);
        names.insert(binary, Binary::of_names(SymbolTable::new(functions)));
    }
    names
}

fn jit_code_by_pid(findings: &Findings) -> FxHashMap<Pid, Lifetimes<usize>> {
    let mut in_time_order: Vec<_> = findings.jit.iter().enumerate().collect();
    in_time_order.sort_by_key(|(_, code)| code.time);
    let mut by_pid = FxHashMap::<_, Lifetimes<_>>::default();
    for (index, code) in in_time_order {
        let lifetimes = by_pid.entry(code.pid).or_default();
        lifetimes.insert(code.span, code.time.min(LATEST), Some(index));
    }
    by_pid
}

/// A binary in the place of some carried code, with the proof that the earlier run had.
fn in_place_of(carried: &FoundCode, binary: Arc<Binary>) -> MappedBinary {
    let path = carried.path.clone();
    MappedBinary::new(binary, carried.offset, path, IN_RECORDING, carried.proof)
}

/// How a binary that was found anew compares with the names that a recording carries for it.
enum Comparison<'a> {
    /// It has the same functions. These are the carried ones that it has no name for, at its own addresses.
    Lacks(Vec<(Span<ElfAddr>, &'a Entry)>),
    /// It has other functions, or other names for them.
    Differs,
}

fn compare<'a>(binary: &Binary, carried: &'a SymbolTable) -> Comparison<'a> {
    let table = binary.table();
    let aliases = LazyCell::new(|| binary.all_symbols());
    let mut lacking = Vec::new();
    let mut has_other_names = false;
    for function in carried.entries() {
        if !function.is_named() {
            continue;
        }
        let Some(start) = binary.addr_of(FileOffset(function.span.start.0)) else {
            return Comparison::Differs;
        };
        let name = carried.name(function);
        match table.find(start) {
            Some(own) if own.span.start != start => return Comparison::Differs,
            Some(own) if own.is_named() => {
                if !is_shown_as(table.name(own), name) {
                    let aliases = names_at(&aliases, start);
                    has_other_names |= !aliases.iter().any(|alias| is_shown_as(alias, name));
                }
            }
            _ => lacking.push((Span::sized(start, function.span.len()), function)),
        }
    }
    // A stripped copy has lost some aliases too, so its other names are no sign of another build.
    if has_other_names && lacking.is_empty() {
        Comparison::Differs
    } else {
        Comparison::Lacks(lacking)
    }
}

/// Whether a symbol is shown as `shown` under any setting of `--demangle`.
fn is_shown_as(symbol: &str, shown: &str) -> bool {
    symbol == shown
        || demangled(symbol, Demangle::Short) == shown
        || demangled(symbol, Demangle::Full) == shown
}

/// Whether a file that contradicts the carried names takes their place.
fn overrules(new: Proof, carried: Proof) -> bool {
    // The certain proofs are all as good as each other, and the user's later word replaces an earlier one.
    new.max(Proof::Content) < carried.max(Proof::Content) || carried == Proof::Unverified
}

impl Resolver<'_> {
    /// Takes in the findings of a stream, which come to light only after its first records.
    pub fn adopt(&mut self, findings: Findings) {
        self.carried = Carried::of(&findings);
        self.session.findings = findings;
        self.resolutions.get_mut().clear();
    }

    fn found_mapping(&self, id: MapId) -> Option<&FoundMapping> {
        if self.carried.mappings.is_empty() {
            return None;
        }
        let key = RecordKey::of(self.timeline().map(id));
        let index = *self.carried.mappings.get(&key)?;
        self.session.findings.mappings.get(index)
    }

    /// Whether an earlier run saw that perf would take other code's names for a mapping.
    pub fn misled_before(&self, id: MapId) -> bool {
        self.found_mapping(id).is_some_and(|found| found.misleads)
    }

    /// The entry that the earlier run made for a binary, if perf's cache still has it.
    fn carried_entry(&self, number: BinaryNumber) -> Option<Arc<Binary>> {
        self.evidence.entry(*self.carried.entries.get(&number)?)
    }

    /// That entry, or else the binary's carried names.
    fn carried_binary(&self, number: BinaryNumber) -> Option<Arc<Binary>> {
        match self.carried_entry(number) {
            Some(entry) => Some(entry),
            None => self.carried.names.get(&number).cloned(),
        }
    }

    fn carried_code(&self, id: MapId) -> &[FoundCode] {
        self.found_mapping(id).map_or(&[], |found| &found.code)
    }

    fn carried_packaging(&self, carried: &FoundCode) -> Packaging {
        let known = self.carried.packages.get(&carried.binary);
        known.cloned().unwrap_or_default()
    }

    /// The distribution and package of some `code` in the mapping `id`.
    pub fn packaging(&self, id: MapId, code: &MappedBinary) -> Packaging {
        for carried in self.carried_code(id) {
            let packaging = self.carried_packaging(carried);
            if carried.path == code.name && !packaging.is_empty() {
                return Packaging {
                    is_binary_missing: !code.elf().is_some_and(Elf::has_code),
                    ..packaging
                };
            }
        }
        code.binary.packaging()
    }

    /// The build ID and the packaging of each binary that a mapping may turn out to hold. Unlike
    /// [`Self::resolutions`], this starts no search for debug files.
    pub fn possible_builds(&self, id: MapId) -> Vec<(Option<BuildId>, Packaging)> {
        if id.is_jit() {
            return Vec::new();
        }
        let mut builds = Vec::new();
        for code in self.resolve(id).binaries() {
            if let Some(elf) = code.elf() {
                builds.push((elf.build_id, self.packaging(id, code)));
            }
        }
        for carried in self.carried_code(id) {
            let entry = self.carried_entry(carried.binary);
            let in_entry = entry.and_then(|entry| entry.elf()?.build_id);
            builds.push((
                carried.build_id.or(in_entry),
                self.carried_packaging(carried),
            ));
        }
        builds
    }

    /// The functions of a kernel module, by their distance from its start.
    pub fn carried_module(&self, id: MapId) -> Option<Arc<SymbolTable>> {
        let code = self.found_mapping(id)?.code.first()?;
        Some(self.carried_binary(code.binary)?.table().clone())
    }

    /// The frame layout of the function that is at `addr` in a mapping, and starts at `start` in its binary.
    pub fn carried_layout(
        &self,
        id: MapId,
        addr: ProcessAddr,
        start: FileOffset,
    ) -> Option<&FrameLayout> {
        if id.is_jit() {
            return None;
        }
        let found = self.found_mapping(id)?;
        let code = found.code.iter().find(|code| code.span.contains(addr))?;
        let index = *self.carried.layouts.get(&(code.binary, start))?;
        Some(&self.session.findings.functions.get(index)?.frames)
    }

    /// The functions of the kernel itself.
    pub fn carried_kernel(&self) -> Option<Arc<SymbolTable>> {
        let number = self.session.findings.kernel?;
        Some(self.carried.names.get(&number)?.table().clone())
    }

    /// Combines what the evidence says about a mapping now with what was found before.
    pub(super) fn with_carried(&self, id: MapId, new: Vec<Resolution>) -> Vec<Resolution> {
        let Some(found) = self.found_mapping(id) else {
            return new;
        };
        let whole = self.timeline().map(id).record.span;
        let mut combined = Vec::new();
        for carried in &found.code {
            let span = carried.span;
            if !whole.covers(span) {
                continue;
            }
            let around = new.iter().find(|resolution| resolution.span.covers(span));
            let new_code = around.and_then(|resolution| resolution.part(span).outcome.ok());
            if let Some(code) = self.combine(carried, new_code) {
                let outcome = Ok(code);
                combined.push(Resolution { span, outcome });
            }
        }
        // Where they overlap, the combined ones win.
        let all = [new, combined].concat();
        let mut latest = SpanMap::default();
        for (index, resolution) in all.iter().enumerate() {
            latest.insert(resolution.span, index);
        }
        latest
            .iter()
            .map(|(span, index)| all[index].part(span))
            .collect()
    }

    /// The code at a carried range, given what is `new`ly found there.
    fn combine(&self, carried: &FoundCode, new: Option<MappedBinary>) -> Option<MappedBinary> {
        let new = new
            .or_else(|| self.same_build_on_host(carried))
            .or_else(|| self.with_new_debug_files(carried));
        if let Some(new) = new {
            if new.offset == carried.offset
                && let Some(binary) = self.completed(&new.binary, carried.binary)
            {
                let proof = new.proof.min(carried.proof);
                return Some(MappedBinary {
                    binary,
                    proof,
                    ..new
                });
            }
            if overrules(new.proof, carried.proof) {
                return Some(new);
            }
        }
        Some(in_place_of(carried, self.carried_binary(carried.binary)?))
    }

    /// The file at a binary's path, if it has the build ID of the one that the earlier run had. That run may have
    /// had evidence that this one lacks, as when root has made the recording and another user reads it.
    fn same_build_on_host(&self, carried: &FoundCode) -> Option<MappedBinary> {
        let id = carried.build_id?;
        let host = self.evidence.on_host(&carried.path)?;
        let elf = host.elf.as_ref().ok()?;
        if !elf.has_build_id(id) {
            return None;
        }
        let mut code = in_place_of(carried, self.evidence.binary(elf.clone(), &carried.path));
        code.in_root = true;
        Some(code)
    }

    /// The copy of a binary in our cache entry, if debug files for it can be found now.
    fn with_new_debug_files(&self, carried: &FoundCode) -> Option<MappedBinary> {
        let entry = self.carried_entry(carried.binary)?;
        let elf = entry.elf()?;
        if !elf.has_code() {
            return None;
        }
        let binary = self.evidence.binary(elf.clone(), &carried.path);
        if binary.debug().files.is_empty() {
            return None;
        }
        Some(in_place_of(carried, binary))
    }

    /// `binary` with all that was known of it before, as from a debug file that is gone. `None` if it is another.
    fn completed(&self, binary: &Arc<Binary>, number: BinaryNumber) -> Option<Arc<Binary>> {
        let mut known = self.carried.completed.borrow_mut();
        let entry = known.entry((Arc::as_ptr(binary), number));
        let completed = entry.or_insert_with(|| Completed {
            _found: binary.clone(),
            with_carried_names: self.complete(binary, number),
        });
        completed.with_carried_names.clone()
    }

    fn complete(&self, binary: &Arc<Binary>, number: BinaryNumber) -> Option<Arc<Binary>> {
        let (Some(elf), Some(names)) = (binary.elf(), self.carried.names.get(&number)) else {
            return Some(binary.clone());
        };
        let Comparison::Lacks(lacking) = compare(binary, names.table()) else {
            return None;
        };
        let with_lines = if binary.debug().with_dwarf(elf).is_none() {
            self.entry_with_lines(number)
        } else {
            None
        };
        if lacking.is_empty() && with_lines.is_none() {
            return Some(binary.clone());
        }
        let mut debug: DebugFiles = binary.debug().clone();
        let mut dwarf = Vec::new();
        if let Some(entry) = with_lines {
            dwarf = ExtraSection::dwarf_of(entry.debug().files.first()?);
            debug.supplement = entry.debug().supplement.clone();
        }
        let functions = lacking
            .iter()
            .map(|&(span, entry)| (span, names.table().name(entry).into(), entry.source as u8));
        let file = SymbolFile::new(&FileShape::of(elf), functions, None, dwarf).ok()?;
        debug.files.push(Elf::parse(file.bytes).ok()?);
        binary.with_debug_files(debug)
    }

    fn entry_with_lines(&self, number: BinaryNumber) -> Option<Arc<Binary>> {
        let id = *self.carried.entries.get(&number)?;
        // It is much quicker to find out whether the entry has lines than whether it is whole.
        let cached = self.evidence.in_cache(id);
        if cached.debug.as_ref().is_some_and(has_copied_dwarf) {
            self.evidence.entry(id)
        } else {
            None
        }
    }

    pub(super) fn has_carried_jit(&self, space: AddressSpaceId) -> bool {
        let pid = self.timeline().space(space).pid;
        self.carried.jit.contains_key(&pid)
    }

    /// Which of the carried JIT code is at an address, as an index for [`Self::carried_jit`].
    pub(super) fn carried_jit_at(
        &self,
        space: AddressSpaceId,
        addr: ProcessAddr,
        time: u64,
    ) -> Option<Lifetime<usize>> {
        let space = self.timeline().space(space);
        let mut code = self.carried.jit.get(&space.pid)?.at(addr, time);
        // An earlier address space with this pid took its code with it.
        if let Some(index) = code.owner
            && self.session.findings.jit[index].time < space.since
        {
            code.owner = None;
        }
        Some(code)
    }

    pub(super) fn carried_jit(&self, index: usize) -> &JitOwner {
        &self.session.findings.jit[index].owner
    }

    pub(super) fn place_carried_function(&self, function: &FoundJitFunction) -> MappedBinary {
        let proof = Proof::of_jit_name(&function.name);
        if let Some((id, offset)) = function.entry
            && let Some(entry) = self.evidence.entry(id)
        {
            return MappedBinary::new(entry, offset, Name::new(JIT), IN_RECORDING, proof);
        }
        let name = function.name.as_bytes();
        let only_a_name = JitFunction::new(name, function.span.len(), Vec::new(), Vec::new());
        let binary = Arc::new(Binary::Jit(Box::new(only_a_name)));
        MappedBinary::new(binary, FileOffset(0), Name::new(JIT), IN_RECORDING, proof)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(functions: &[(u64, &str)]) -> SymbolTable {
        SymbolTable::new(
            functions
                .iter()
                .map(|&(start, name)| (Span::sized(ElfAddr(start), 16), name, NameSource::Symtab)),
        )
    }

    #[test]
    fn a_binary_agrees_with_the_carried_names_lacks_some_or_is_another() {
        let carried = table(&[(0, "main"), (16, "app::work")]);
        let lacking = |functions: &[(u64, &str)]| match compare(
            &Binary::of_names(table(functions)),
            &carried,
        ) {
            Comparison::Lacks(functions) => Some(functions.len()),
            Comparison::Differs => None,
        };
        assert_eq!(
            lacking(&[(0, "main"), (16, "_ZN3app4workEv"), (32, "more")]),
            Some(0)
        );
        assert_eq!(lacking(&[(0, "main"), (16, "")]), Some(1));
        assert_eq!(lacking(&[]), Some(2));
        assert_eq!(lacking(&[(0, "main"), (16, "renamed")]), None);
        assert_eq!(lacking(&[(8, "")]), None);
    }

    #[test]
    fn only_stronger_evidence_or_the_user_s_later_word_overrules() {
        assert!(overrules(Proof::Inode, Proof::BuildId));
        assert!(overrules(Proof::Unverified, Proof::Unverified));
        assert!(!overrules(Proof::BuildId, Proof::BuildId));
        assert!(!overrules(Proof::Handle, Proof::Inode));
        assert!(!overrules(Proof::Unverified, Proof::PerfBuildId));
    }
}
