//! Kernel names that outlast the boot.
//!
//! perf shifts the kernel's own symbols rightly, but it takes those of a module from whatever kallsyms
//! it finds, where the module is elsewhere. So each module gets an entry of ours, under a name that
//! kallsyms does not have.

use super::dso_names::DsoNames;
use super::plan::{Plan, ReadWhere};
use super::publish::Publisher;
use super::vmlinux;
use crate::base::addr::{ElfAddr, FileOffset, ProcessAddr, Span};
use crate::base::error::Result;
use crate::base::id::{BuildId, Pid};
use crate::base::reason::Reason;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::capture::evidence::kernel::Kernel;
use crate::perfdata::CpuMode;
use crate::perfdata::features::KERNEL;
use crate::perfdata::record::{FileId, Mmap, write_symbol_removal};
use crate::perfdata::recording::timeline::{MapId, Origin, Timeline};
use crate::perfdata::recording::{Recording, Usage};
use crate::resolve::Resolver;
use crate::resolve::module::name_of;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// The entry of ours that each module has been given.
pub(super) type ModuleEntries = FxHashMap<MapId, BuildId>;

/// The time and place of the earliest sample at or after each of `times`, which are in order.
fn next_samples(
    recording: &Recording,
    resolver: &Resolver<'_>,
    times: &[u64],
) -> Result<BTreeMap<u64, Origin>> {
    let mut earliest: Vec<Option<(u64, Origin)>> = vec![None; times.len() + 1];
    recording.for_each_sample(&resolver.session, "placing", |sample, origin| {
        let this = (sample.time, origin);
        let known = &mut earliest[times.partition_point(|&time| time <= sample.time)];
        if known.is_none_or(|known| this < known) {
            *known = Some(this);
        }
    })?;
    Ok(earliest.into_iter().flatten().collect())
}

/// Whether a recording shows where its kernel was, and has no copy of that kernel from `perf record --kcore`.
fn needs_our_names(recording: &Recording, resolver: &Resolver<'_>) -> bool {
    if let Some(directory) = &recording.directory
        && directory.join("kcore_dir").exists()
    {
        return false;
    }
    let kernel = resolver.provenance().kernel.as_ref();
    kernel.is_some_and(|kernel| kernel.base.0 != 0)
}

/// Adds the records for the kernel and its modules to a plan.
pub(super) struct Editor<'a, 'r, 'p> {
    env: &'a Env,
    resolver: &'a Resolver<'r>,
    reader: ReadWhere,
    publisher: &'a mut Publisher<'p>,
    plan: &'a mut Plan,
    dso_names: DsoNames,
    entries: ModuleEntries,
}

impl<'a, 'r, 'p> Editor<'a, 'r, 'p> {
    pub fn new(
        env: &'a Env,
        resolver: &'a Resolver<'r>,
        reader: ReadWhere,
        publisher: &'a mut Publisher<'p>,
        plan: &'a mut Plan,
    ) -> Self {
        Self {
            env,
            resolver,
            reader,
            publisher,
            plan,
            dso_names: DsoNames::default(),
            entries: ModuleEntries::default(),
        }
    }

    pub fn edit(mut self, recording: &Recording, usage: &Usage) -> Result<ModuleEntries> {
        if !needs_our_names(recording, self.resolver) {
            return Ok(self.entries);
        }
        let kernel = Kernel::found_here(self.env, self.resolver);
        let timeline = self.resolver.timeline();
        let (unlisted, listed): (Vec<MapId>, Vec<MapId>) = timeline
            .space(Timeline::KERNEL)
            .maps
            .iter()
            .partition(|&&id| timeline.map(id).is_restored());
        self.edit_listed(&kernel, &listed, usage)?;
        if !unlisted.is_empty() {
            self.add_unlisted(&kernel, recording, &listed, &unlisted)?;
        }
        Ok(self.entries)
    }

    /// Puts the kernel's symbols into perf's cache. Returns the build ID that its record needs, if that changes.
    fn publish_kernel(&mut self, kernel: &Kernel<'_>) -> Result<Option<BuildId>> {
        match self.reader {
            ReadWhere::Here => {
                if let Some(id) = kernel.build_id() {
                    self.publisher.publish_kernel(id, || kernel.kallsyms().ok());
                }
                self.publish_carried(kernel)
            }
            // Without an ID, perf would take the kernel that runs on the other machine for it.
            ReadWhere::Elsewhere if self.resolver.provenance().kernel_build_id.is_none() => {
                Ok(kernel.build_id())
            }
            ReadWhere::Elsewhere => Ok(None),
        }
    }

    /// Makes an entry of the kernel's names that the recording carries, where perf has no other source of them.
    fn publish_carried(&mut self, kernel: &Kernel<'_>) -> Result<Option<BuildId>> {
        let Some(table) = self.resolver.carried_kernel() else {
            return Ok(None);
        };
        let Some(recorded) = &self.resolver.provenance().kernel else {
            return Ok(None);
        };
        let is_cached = kernel
            .build_id()
            .is_some_and(|id| self.publisher.has_kernel(id));
        // perf shifts the symbols of another boot of the same kernel by itself.
        if is_cached || matches!(kernel.kallsyms(), Ok(_) | Err(Reason::OtherBoot)) {
            return Ok(None);
        }
        let symbol = recorded.symbol.to_string();
        let base = (ElfAddr(recorded.base.0), symbol.as_str());
        match vmlinux::image(&table, &[base]) {
            Some(image) => self.publisher.publish_kernel_image(image).map(Some),
            None => Ok(None),
        }
    }

    /// Changes the records that perf wrote at its start, of the kernel and of the modules that have samples.
    fn edit_listed(&mut self, kernel: &Kernel<'_>, listed: &[MapId], usage: &Usage) -> Result<()> {
        let resolver = self.resolver;
        let new_kernel_id = self.publish_kernel(kernel)?;
        let sampled: FxHashSet<MapId> = usage.in_kernel.iter().filter_map(|(id, _)| *id).collect();
        let this_boot = &resolver.evidence.machine().boot;
        let may_find_other_kallsyms =
            self.reader == ReadWhere::Elsewhere || resolver.provenance().is_same_kernel(this_boot);
        for &id in listed {
            let mapped = resolver.timeline().map(id);
            let record = &mapped.record;
            let is_sampled = !usage.is_complete || sampled.contains(&id);
            let has_our_name = record.name.starts_with(b"/[");
            if mapped.is_module()
                && is_sampled
                && !has_our_name
                && (may_find_other_kallsyms || kernel.module(id).is_ok())
            {
                let new = self.hand_over(kernel, id, record)?;
                self.plan.add_mapping(mapped.origin, &new);
            } else if record.name.starts_with(KERNEL.as_bytes())
                && let Some(build_id) = new_kernel_id
            {
                let new = record.of_file(record.span, record.offset, record.name.clone(), build_id);
                self.plan.add_mapping(mapped.origin, &new);
            }
        }
        Ok(())
    }

    /// Adds records for the modules that came and went during the recording.
    fn add_unlisted(
        &mut self,
        kernel: &Kernel<'_>,
        recording: &Recording,
        listed: &[MapId],
        unlisted: &[MapId],
    ) -> Result<()> {
        let Some(start) = self.resolver.session.before_samples else {
            return Ok(());
        };
        // While its modules are all as /proc has them, perf puts /proc/kcore's ranges in their place.
        let decoy = self.record(Span::sized(ProcessAddr(1), 1), Name::new("[none.ko]"), 0);
        decoy.write(self.plan.records_at(start));

        let timeline = self.resolver.timeline();
        let mut loaded: Vec<Span<ProcessAddr>> = Vec::new();
        for &id in listed {
            if timeline.map(id).is_module() {
                loaded.push(timeline.map(id).record.span);
            }
        }
        let times: Vec<u64> = unlisted.iter().map(|&id| timeline.map(id).time).collect();
        let samples = next_samples(recording, self.resolver, &times)?;
        for &id in unlisted {
            let mapped = timeline.map(id);
            let span = mapped.record.span;
            let Some((&time, &origin)) = samples.range(mapped.time..).next() else {
                break;
            };
            // perf lets the kernel's mappings overlap, and then finds any one of them. So a module must be removed
            // before anything takes its place, even the same module with other names.
            for replaced in loaded.extract_if(.., |other| other.overlaps(span)) {
                let trailer = self.trailer(time);
                write_symbol_removal(self.plan.records_at(origin), replaced, &trailer);
            }
            if mapped.is_module() {
                let record = self.record(span, mapped.record.name.clone(), time);
                let new = self.hand_over(kernel, id, &record)?;
                new.write(self.plan.records_at(origin));
                loaded.push(span);
            }
            self.plan.changed += 1;
        }
        Ok(())
    }

    fn trailer(&self, time: u64) -> Vec<u8> {
        let events = &self.resolver.session.facts.events;
        events.trailer(Pid::MAX, Pid::MAX, time)
    }

    fn record(&self, span: Span<ProcessAddr>, name: Name, time: u64) -> Mmap {
        let trailer = self.trailer(time);
        Mmap::new(
            Pid::MAX,
            CpuMode::Kernel,
            span,
            FileOffset(0),
            name,
            &trailer,
        )
    }

    /// A module's record under a name that kallsyms does not have, and with our entry if we have its symbols.
    fn hand_over(&mut self, kernel: &Kernel<'_>, id: MapId, record: &Mmap) -> Result<Mmap> {
        // Without the slash, perf 6.1 looks for a kallsyms in the entry.
        let name = format!("/{}", name_of(&record.name)).replace(']', ".ko]");
        let mut new = record.renamed(Name::new(&name));
        new.file = match kernel.module(id) {
            Ok(table) => FileId::Build(self.publisher.publish_names(&table)?),
            // perf may have the module's own file.
            Err(_) => match self.resolver.session.facts.build_ids.get(&record.name) {
                Some(&Some(in_header)) => FileId::Build(in_header),
                _ => self.resolver.timeline().map(id).record.file,
            },
        };
        if let FileId::Build(entry) = new.file {
            new.name = self.dso_names.unique(&name, entry);
            if entry.is_derived() {
                self.entries.insert(id, entry);
            }
        }
        Ok(new)
    }
}
