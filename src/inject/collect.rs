//! Collects the findings that a recording is to carry: the names that its samples and their callers need.

use super::kernel::ModuleEntries;
use super::publish::Publisher;
use super::unaided::{PerfVisibility, visibility};
use crate::base::addr::{Address, ElfAddr, FileOffset, ProcessAddr, Span};
use crate::base::id::{Inode, Pid};
use crate::base::mapping::Mapping;
use crate::base::proof::{Proof, without_mark};
use crate::base::reason::Reason;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::capture::evidence::kernel::Kernel;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::findings::{
    BinaryNumber, Findings, FoundCode, FoundFunction, FoundGuest, FoundMapping, RecordKey,
};
use crate::perfdata::recording::frame_layout::FrameLayout;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, TimedMapping, Timeline};
use crate::perfdata::recording::{Containers, Usage};
use crate::resolve::{Resolution, Resolver};
use crate::symbols::mapped_binary::MappedBinary;
use crate::symbols::{Binary, SymbolTable};
use crate::unwind::KnownBinaries;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::LazyCell;
use std::sync::Arc;

/// What gets a number in the findings. Each of these has a cache entry of its own.
#[derive(PartialEq, Eq, Hash)]
struct NumberedBinary {
    binary: *const Binary,
    /// What its nameless functions go by.
    base_name: Name,
    is_proven: bool,
}

/// The kernel itself or one of its modules.
struct KernelPart {
    number: BinaryNumber,
    table: Arc<SymbolTable>,
}

/// A stream's findings are taken batch by batch, and each batch has only what is new.
pub(super) struct Collector<'a> {
    env: &'a Env,
    /// The check of the stacks needs the same tables, and shares them.
    pub known: KnownBinaries,
    new: Findings,
    /// Each is held, so that no other takes its address.
    binaries: FxHashMap<NumberedBinary, (BinaryNumber, Arc<Binary>)>,
    /// By module, and the kernel itself under `None`. A part whose symbols are not to be had is `None`.
    kernel_parts: FxHashMap<Option<MapId>, Option<KernelPart>>,
    numbers_given: u32,
    // The rest is what earlier findings have had.
    functions: FxHashSet<(BinaryNumber, FileOffset)>,
    entries: FxHashSet<BinaryNumber>,
    packages: FxHashSet<BinaryNumber>,
    mappings: FxHashSet<MapId>,
    spaces: FxHashSet<AddressSpaceId>,
    guests: FxHashSet<FoundGuest>,
    containers: Containers,
}

impl<'a> Collector<'a> {
    pub fn new(env: &'a Env) -> Self {
        Self {
            env,
            known: KnownBinaries::default(),
            new: Findings::default(),
            binaries: FxHashMap::default(),
            kernel_parts: FxHashMap::default(),
            numbers_given: 0,
            functions: FxHashSet::default(),
            entries: FxHashSet::default(),
            packages: FxHashSet::default(),
            mappings: FxHashSet::default(),
            spaces: FxHashSet::default(),
            guests: FxHashSet::default(),
            containers: Default::default(),
        }
    }

    /// The findings for the samples that `usage` has counted. `modules` has the entries that were made for those.
    pub fn collect(
        &mut self,
        resolver: &Resolver<'_>,
        usage: &Usage,
        publisher: &Publisher<'_>,
        modules: &ModuleEntries,
    ) -> Findings {
        for (&id, hits) in &usage.hits {
            if !id.is_jit() {
                self.add_mapping(resolver, id, hits, publisher);
            }
        }
        let mut spaces: Vec<AddressSpaceId> = usage.spaces.iter().copied().collect();
        spaces.sort_unstable();
        for space in spaces {
            self.add_guests(resolver, space);
            self.add_containers(resolver, space);
            self.add_ancestors(resolver.timeline(), space);
        }
        self.add_kernel(resolver, usage, modules);
        self.add_unlisted_modules(resolver.timeline());
        std::mem::take(&mut self.new)
    }

    /// Has the next findings say anew what is in these mappings.
    pub fn take_back(&mut self, mappings: &[MapId]) {
        for id in mappings {
            self.mappings.remove(id);
        }
    }

    /// Lets go of each binary that is not `in_use`.
    pub fn release(&mut self, in_use: &FxHashSet<*const Binary>) {
        let released = self
            .binaries
            .extract_if(|key, _| !in_use.contains(&key.binary));
        let numbers: FxHashSet<BinaryNumber> = released.map(|(_, (number, _))| number).collect();
        if !numbers.is_empty() {
            self.functions
                .retain(|(number, _)| !numbers.contains(number));
            self.entries.retain(|number| !numbers.contains(number));
            self.packages.retain(|number| !numbers.contains(number));
        }
        self.known.release(in_use);
    }

    /// Drops what earlier findings have had of the processes that have left the timeline, whose `pids` these are.
    pub fn forget_ended(&mut self, timeline: &Timeline, pids: &FxHashSet<Pid>) {
        self.mappings.retain(|&id| timeline.has_map(id));
        self.spaces.retain(|&id| timeline.has_space(id));
        // A later finding for a pid takes the place of the earlier one, so it must have that one's containers too.
        self.containers.retain(|pid, stays| {
            !pids.contains(pid) || stays.iter().any(|(_, container)| container.is_some())
        });
    }

    fn next_number(&mut self) -> BinaryNumber {
        self.numbers_given += 1;
        BinaryNumber(self.numbers_given - 1)
    }

    fn number_of(&mut self, code: &MappedBinary) -> BinaryNumber {
        let key = NumberedBinary {
            binary: Arc::as_ptr(&code.binary),
            base_name: code.name.base(),
            is_proven: code.is_proven(),
        };
        if let Some((number, _)) = self.binaries.get(&key) {
            return *number;
        }
        let number = self.next_number();
        self.binaries.insert(key, (number, code.binary.clone()));
        number
    }

    fn add_mapping(
        &mut self,
        resolver: &Resolver<'_>,
        id: MapId,
        hits: &[(ProcessAddr, u64)],
        publisher: &Publisher<'_>,
    ) {
        let resolutions = resolver.resolutions(id);
        let mut found = Vec::new();
        for resolution in &resolutions.0 {
            found.extend(self.add_code(resolution, publisher));
        }
        // The addresses are in order, so those of one function follow each other.
        let mut latest_function = Span::default();
        for &(addr, _) in hits {
            if latest_function.contains(addr) {
                continue;
            }
            let Some(Resolution {
                span,
                outcome: Ok(code),
            }) = resolutions.containing(addr)
            else {
                continue;
            };
            let distance = addr.since(span.start);
            latest_function = code.function_around(*span, addr).unwrap_or_default();
            if code.check_name(distance).is_err() {
                self.add_package(resolver, id, code);
            }
            if let Some(mut function) = self.new_function(code, distance) {
                if resolver.session.facts.events.follow_frame_pointers()
                    && let Some((layout, _)) = self.known.layout_at(resolver, id, addr)
                {
                    function.frames = layout.clone();
                }
                self.new.functions.push(function);
            }
        }
        if !self.mappings.insert(id) {
            return;
        }
        let misleads = found.is_empty() && may_mislead_perf(resolver, id);
        if misleads || !found.is_empty() {
            self.new.mappings.push(FoundMapping {
                record: RecordKey::of(resolver.timeline().map(id)),
                code: found,
                misleads,
            });
        }
    }

    /// Adds the binary in one part of a mapping, if there is one.
    fn add_code(&mut self, part: &Resolution, publisher: &Publisher<'_>) -> Option<FoundCode> {
        let code = part.outcome.as_ref().ok()?;
        if publisher.has_failed(code) {
            return None;
        }
        let binary = self.number_of(code);
        if let Some(entry) = publisher.entry(code)
            && self.entries.insert(binary)
        {
            self.new.entries.push((binary, entry));
        }
        let build_id = match code.elf() {
            Some(elf) if code.in_root => elf.build_id,
            _ => None,
        };
        Some(FoundCode {
            span: part.span,
            binary,
            offset: code.offset,
            path: code.name.clone(),
            proof: code.proof,
            build_id,
        })
    }

    /// Adds where a binary is from, so that a later run can still fetch its debug file.
    fn add_package(&mut self, resolver: &Resolver<'_>, id: MapId, code: &MappedBinary) {
        let binary = self.number_of(code);
        if !self.packages.insert(binary) {
            return;
        }
        let packaging = resolver.packaging(id, code);
        if !packaging.is_empty() {
            self.new.packages.push((binary, packaging));
        }
    }

    /// The function `distance` bytes into some code, unless the findings have it already.
    fn new_function(&mut self, code: &MappedBinary, distance: u64) -> Option<FoundFunction> {
        let demangled = code.binary.shown_already();
        let table = code.binary.any_table();
        let addr = code.addr(distance)?;
        let function = table.find(addr)?;
        let offset = code.offset.plus(distance);
        let start = FileOffset(offset.0.saturating_sub(addr.since(function.span.start)));
        let binary = self.number_of(code);
        if !self.functions.insert((binary, start)) {
            return None;
        }
        let name = match demangled {
            Some(table) => table.label(function, &code.name).into_owned(),
            None => code.name_of(function, self.env.demangle),
        };
        Some(FoundFunction {
            binary,
            span: Span::sized(start, function.span.len()),
            // The mark follows from the mapping's proof, which later evidence may raise.
            name: without_mark(&name).to_owned(),
            source: function.source as u8,
            frames: FrameLayout::default(),
        })
    }

    /// Adds the programs that a gVisor stub has run.
    fn add_guests(&mut self, resolver: &Resolver<'_>, id: AddressSpaceId) {
        let space = resolver.timeline().space(id);
        for guest in resolver.guests(id).iter() {
            let found = FoundGuest {
                pid: space.pid,
                started: space.since,
                since: guest.since,
                comm: guest.comm.clone(),
            };
            if self.guests.insert(found.clone()) {
                self.new.guests.push(found);
            }
        }
    }

    fn add_containers(&mut self, resolver: &Resolver<'_>, id: AddressSpaceId) {
        let pid = resolver.timeline().space(id).pid;
        let stays = self.containers.entry(pid).or_default();
        let known = stays.len();
        for stay in resolver.containers(id) {
            if !stays.contains(&stay) {
                stays.push(stay);
            }
        }
        if stays.len() > known && stays.iter().any(|(_, container)| container.is_some()) {
            stays.sort();
            self.new.containers.insert(pid, stays.clone());
        }
    }

    /// Adds what only scans have shown of a process and of those whose mappings it has: which systrap leader it works
    /// for, and the mappings that perf has no record of.
    fn add_ancestors(&mut self, timeline: &Timeline, id: AddressSpaceId) {
        for ancestor in timeline.lineage(id).chain(timeline.space(id).leader) {
            if !self.spaces.insert(ancestor) {
                continue;
            }
            let ancestor = timeline.space(ancestor);
            if let Some(leader) = ancestor.leader
                && ancestor.parent.is_none()
            {
                let leader = timeline.space(leader);
                self.new.leaders.push((ancestor.pid, leader.pid));
            }
            for &id in &ancestor.maps {
                let mapped = timeline.map(id);
                if mapped.is_restored() {
                    self.new.dropped.push((ancestor.pid, as_mapping(mapped)));
                }
            }
        }
    }

    fn add_kernel(&mut self, resolver: &Resolver<'_>, usage: &Usage, entries: &ModuleEntries) {
        let timeline = resolver.timeline();
        let kernel = LazyCell::new(|| Kernel::found_here(self.env, resolver));
        let mut addrs: Vec<_> = usage.in_kernel.iter().copied().collect();
        addrs.sort_unstable();
        for (mapping, addr) in addrs {
            // The record of a BPF program has its name.
            if mapping.is_some_and(|id| timeline.map(id).record.name.starts_with(Timeline::SYMBOL))
            {
                continue;
            }
            let module = mapping.filter(|&id| timeline.map(id).is_module());
            if !self.kernel_parts.contains_key(&module) {
                let table = match module {
                    Some(id) => kernel.module(id).ok(),
                    None => kernel.core(),
                };
                let part = table.map(|table| KernelPart {
                    number: self.add_kernel_part(timeline, module, entries),
                    table,
                });
                self.kernel_parts.insert(module, part);
            }
            let base = module.map_or(ProcessAddr(0), |id| timeline.map(id).record.span.start);
            self.add_kernel_function(module, ElfAddr(addr.since(base)));
        }
    }

    fn add_kernel_function(&mut self, module: Option<MapId>, addr: ElfAddr) {
        let Some(KernelPart { number, table }) = &self.kernel_parts[&module] else {
            return;
        };
        let Some(function) = table.find(addr) else {
            return;
        };
        let span = Span::sized(FileOffset(function.span.start.0), function.span.len());
        if self.functions.insert((*number, span.start)) {
            self.new.functions.push(FoundFunction {
                binary: *number,
                span,
                name: table.name(function).to_owned(),
                source: function.source as u8,
                frames: FrameLayout::default(),
            });
        }
    }

    /// Adds the comings and goings of modules, which perf has no records of.
    fn add_unlisted_modules(&mut self, timeline: &Timeline) {
        if !self.spaces.insert(Timeline::KERNEL) {
            return;
        }
        for &id in &timeline.space(Timeline::KERNEL).maps {
            let mapped = timeline.map(id);
            if mapped.is_restored() {
                let record = &mapped.record;
                let name = mapped.is_module().then(|| record.name.clone());
                self.new.modules.push((mapped.time, record.span, name));
            }
        }
    }

    /// Gives a number to a module, or else to the kernel itself.
    fn add_kernel_part(
        &mut self,
        timeline: &Timeline,
        module: Option<MapId>,
        entries: &ModuleEntries,
    ) -> BinaryNumber {
        let binary = self.next_number();
        let Some(id) = module else {
            self.new.kernel = Some(binary);
            return binary;
        };
        let mapped = timeline.map(id);
        let path = mapped.record.name.clone();
        let code = FoundCode {
            span: mapped.record.span,
            binary,
            offset: FileOffset(0),
            path,
            proof: Proof::Position,
            build_id: None,
        };
        self.new.mappings.push(FoundMapping {
            record: RecordKey::of(mapped),
            code: vec![code],
            misleads: false,
        });
        if let Some(&entry) = entries.get(&id) {
            self.new.entries.push((binary, entry));
        }
        binary
    }
}

/// Whether a later run must hide a mapping that has no code, even if it lacks our evidence.
fn may_mislead_perf(resolver: &Resolver<'_>, id: MapId) -> bool {
    let was_replaced = |part: &Resolution| matches!(&part.outcome, Err(miss) if miss.reason == Reason::LostRecords);
    resolver.resolutions(id).0.iter().any(was_replaced)
        || resolver.misled_before(id)
        || (resolver.may_be_local() && visibility(resolver, id) == PerfVisibility::Misled)
}

fn as_mapping(TimedMapping { record, .. }: &TimedMapping) -> Mapping {
    let inode = match record.file {
        FileId::Inode { inode, .. } => inode,
        _ => Inode::default(),
    };
    let name = record.name.clone();
    Mapping {
        span: record.span,
        offset: record.offset,
        inode,
        name,
        executable: true,
        writable: false,
    }
}
