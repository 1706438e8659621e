//! Kernel names that outlast the boot.
//!
//! perf shifts the kernel's own symbols rightly, but it takes those of a module from whatever kallsyms
//! it finds, where the module is elsewhere. So each module gets an entry of ours, under a name that
//! kallsyms does not have.

use super::naming::Naming;
use super::plan::{Plan, Reader, records_at};
use super::publish::Publisher;
use crate::addr::{FileOffset, ProcessAddr, Span};
use crate::env::Env;
use crate::error::Result;
use crate::evidence::kernel::{Kernel, KernelFlags};
use crate::id::Pid;
use crate::perfdata::Mode;
use crate::perfdata::features::KERNEL;
use crate::perfdata::record::{FileId, Mmap, write_symbol_removal};
use crate::recording::timeline::{MapId, Mapped, Origin, Timeline};
use crate::recording::{Recording, Usage};
use crate::replay::Replay;
use crate::text::Name;
use std::collections::BTreeMap;

/// The earliest sample at or after each of `times`, which are in order.
fn next_samples(recording: &Recording, replay: &Replay<'_>, times: &[u64]) -> Result<BTreeMap<u64, Origin>> {
    let mut first = vec![None; times.len() + 1];
    recording.for_each_sample(&replay.session, "placing", |sample, origin| {
        let known = &mut first[times.partition_point(|&time| time <= sample.time)];
        *known = Some(known.map_or((sample.time, origin), |known: (u64, Origin)| known.min((sample.time, origin))));
    })?;
    Ok(first.into_iter().flatten().collect())
}

/// Adds the edits for the kernel and its modules, and says how many those are.
pub(super) fn edit(
    (env, recording, replay): (&Env, &Recording, &Replay<'_>),
    usage: &Usage,
    reader: Reader,
    publisher: &mut Publisher<'_>,
    plan: &mut Plan,
) -> Result<u64> {
    let (timeline, provenance) = (replay.timeline(), replay.provenance());
    let has_own_copy = recording.folder.as_ref().is_some_and(|folder| folder.join("kcore_dir").exists());
    if has_own_copy || provenance.kernel.as_ref().is_none_or(|kernel| kernel.base.0 == 0) {
        return Ok(0);
    }
    let (kernel, all) = (Kernel::new(env, replay, &KernelFlags::default())?, &timeline.image(Timeline::KERNEL).maps);
    let (mut naming, mut changed) = (Naming::default(), 0);
    let is_used = |id: MapId| replay.session.facts.events.have_stacks() || usage.in_kernel.contains(&id);
    if let Some(id) = kernel.build_id().filter(|_| reader == Reader::Here) {
        publisher.publish_kernel(id, || kernel.kallsyms().ok());
    }
    let is_restored = |id: &MapId| timeline.map(*id).origin.size == 0;
    let (later, listed): (Vec<MapId>, Vec<_>) = all.iter().copied().partition(is_restored);
    let mut renamed = |id: MapId, record: &Mmap| -> Result<Mmap> {
        // Without the slash, perf 6.1 looks for a kallsyms in the entry.
        let name = format!("/{}", crate::module::name_of(&record.name)).replace(']', ".ko]");
        let own = replay.session.facts.build_ids.get(&record.name).copied().flatten();
        let mut record = Mmap::renamed(record, Name::new(&name));
        record.file = match kernel.module(id) {
            Ok(table) => FileId::Build(publisher.publish_names(&table)?),
            // perf may have the module's own file.
            Err(_) => own.map_or(timeline.map(id).record.file, FileId::Build),
        };
        if let FileId::Build(entry) = record.file {
            record.name = naming.unique(&name, entry);
        }
        Ok(record)
    };
    let may_mislead = reader == Reader::Elsewhere || provenance.is_same_kernel(&replay.evidence.machine().boot);
    for &id in &listed {
        let Mapped { record, origin, .. } = timeline.map(id);
        let is_ours = record.name.starts_with(b"/[");
        if timeline.map(id).is_module() && is_used(id) && !is_ours && (may_mislead || kernel.module(id).is_ok()) {
            changed += u64::from(renamed(id, record)?.write(records_at(plan, *origin)));
        } else if record.name.starts_with(KERNEL.as_bytes())
            && let (None, Some(own), Reader::Elsewhere) = (provenance.kernel_build_id, kernel.build_id(), reader)
        {
            // Or perf would take the kernel that runs there for it.
            changed += u64::from(
                record.of_file(record.span, record.offset, record.name.clone(), own).write(records_at(plan, *origin)),
            );
        }
    }
    let Some(start) = replay.session.before_samples.filter(|_| !later.is_empty()) else { return Ok(changed) };
    let record = |span, name: &Name, time| {
        let trailer = replay.session.facts.events.trailer(Pid::MAX, Pid::MAX, time);
        (Mmap::new(Pid::MAX, Mode::Kernel, span, FileOffset(0), name.clone(), &trailer), trailer)
    };
    // While its modules are all as /proc has them, perf puts /proc/kcore's ranges in their place.
    record(Span::sized(ProcessAddr(1), 1), &Name::new("[none.ko]"), 0).0.write(records_at(plan, start));
    let times: Vec<_> = later.iter().map(|&id| timeline.map(id).time).collect();
    let samples = next_samples(recording, replay, &times)?;
    for (&id, time) in later.iter().zip(times) {
        let Some((&time, &origin)) = samples.range(time..).next() else { break };
        let mapped = timeline.map(id);
        let (record, trailer) = record(mapped.record.span, &mapped.record.name, time);
        if mapped.is_module() {
            renamed(id, &record)?.write(records_at(plan, origin));
        } else {
            write_symbol_removal(records_at(plan, origin), record.span, &trailer);
        }
        changed += 1;
    }
    Ok(changed)
}
