//! The second step of a plan: the records that take the place of each mapping's own.

use super::{Action, Choice, HIDDEN_MEMORY, Plan, Planner, file_key};
use crate::base::id::BuildId;
use crate::base::mapping::{Backing, UNVERIFIED};
use crate::base::text::Name;
use crate::inject::corrections::{self, CorrectedFile, Corrections};
use crate::inject::publish::Publisher;
use crate::perfdata::map_lookup::reads_map;
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, TimedMapping, Timeline};
use crate::resolve::{Resolution, Resolver};
use crate::symbols::elf::compare::same_program;
use crate::symbols::mapped_binary::MappedBinary;
use rustc_hash::FxHashSet;

/// What the host has at the path of a binary.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnHost {
    Nothing,
    Same,
    Other,
}

fn on_host(resolver: &Resolver<'_>, code: &MappedBinary) -> OnHost {
    let Some(host) = resolver.evidence.on_host(&code.name) else {
        return OnHost::Nothing;
    };
    match (&host.elf, code.elf()) {
        (Ok(host), Some(own)) if same_program(host, own) => OnHost::Same,
        _ => OnHost::Other,
    }
}

/// The record under a name that no file has, and without a build ID that would lead perf to one.
fn hidden(record: &Mmap) -> Mmap {
    if reads_map(record) {
        return record.renamed(Name::new(HIDDEN_MEMORY));
    }
    let path = record.name.without_suffix(UNVERIFIED);
    record.renamed(Name::new([&path, UNVERIFIED.as_bytes()].concat()))
}

/// A part of the record, for perf to look up in the map. It keeps its identity, so that we can
/// still check perf's names against our own.
fn as_anonymous(record: &Mmap, resolution: &Resolution) -> Mmap {
    let mut part = record.part(resolution.span);
    if resolution.outcome.is_ok() {
        part.name = Name::new("//anon");
    }
    part
}

/// A mapping's record, and a copy for each systrap worker that was there when it was made.
fn with_workers(timeline: &Timeline, choice: &Choice, mapped: &TimedMapping) -> Vec<Mmap> {
    let mut records = vec![mapped.record.clone()];
    for &worker in choice.workers_of(mapped.space) {
        let worker = timeline.space(worker);
        if mapped.time > worker.since && worker.exited.is_none_or(|end| mapped.time < end) {
            records.push(mapped.record.for_process(worker.pid));
        }
    }
    records
}

/// Puts `records` in the place of a mapping's own, unless that would change nothing or one cannot be written.
fn replace(plan: &mut Plan, mapped: &TimedMapping, records: &[Mmap]) {
    let mut new = Vec::new();
    for record in records {
        if !record.write(&mut new) {
            return;
        }
    }
    let mut old = Vec::new();
    mapped.record.write(&mut old);
    if new != old || mapped.is_restored() {
        plan.records_at(mapped.origin).extend(new);
        plan.changed += 1;
    }
}

impl Planner {
    /// The plan for a choice. Each mapping's `corrections` come right after its record.
    pub(in crate::inject) fn plan(
        &mut self,
        resolver: &Resolver<'_>,
        choice: &Choice,
        corrections: &Corrections,
        publisher: &Publisher<'_>,
    ) -> Plan {
        let timeline = resolver.timeline();
        // A record with no samples takes the name that its file's code has been given, so those come last.
        let (sampled, others): (Vec<MapId>, Vec<MapId>) = choice
            .records
            .iter()
            .partition(|id| choice.actions.contains_key(id));
        self.reserve_names(timeline, choice, &others);

        let mut plan = Plan::default();
        for id in sampled.into_iter().chain(others) {
            let mapped = timeline.map(id);
            let mut records = Vec::new();
            for record in with_workers(timeline, choice, mapped) {
                records.extend(self.replacements(resolver, choice, id, record, publisher));
            }
            if let Some(spans) = corrections.get(&id)
                && let Some(file) = self.corrected_file(resolver, id, publisher)
            {
                records.extend(file.base_record(&mapped.record));
                for &span in spans {
                    records.push(file.record(&mapped.record, span));
                }
            }
            replace(&mut plan, mapped, &records);
        }
        plan
    }

    /// Keeps our entries from taking the name of a record that stays as it is.
    fn reserve_names(&mut self, timeline: &Timeline, choice: &Choice, unsampled: &[MapId]) {
        let mut handed_over = FxHashSet::default();
        for (&id, action) in &choice.actions {
            let record = &timeline.map(id).record;
            match action {
                Action::Keep | Action::Identify(_) => {
                    self.dso_names.reserve(&record.name, record.file)
                }
                Action::HandOver => _ = handed_over.insert(file_key(record)),
                Action::Hide => {}
            }
        }
        for &id in unsampled {
            let record = &timeline.map(id).record;
            if !handed_over.contains(&file_key(record)) {
                self.dso_names.reserve(&record.name, record.file);
            }
        }
    }

    /// What takes the place of `record`, which is that of the mapping `id` or a worker's copy of it.
    fn replacements(
        &mut self,
        resolver: &Resolver<'_>,
        choice: &Choice,
        id: MapId,
        record: Mmap,
        publisher: &Publisher<'_>,
    ) -> Vec<Mmap> {
        let space = resolver.timeline().map(id).space;
        let Some(&action) = choice.actions.get(&id) else {
            return vec![self.like_its_code(space, record)];
        };
        match action {
            Action::HandOver => {
                let mut parts = Vec::new();
                for resolution in &resolver.resolutions(id).0 {
                    parts.push(if choice.by_map.contains(&record.pid) {
                        as_anonymous(&record, resolution)
                    } else {
                        self.hand_over(resolver, space, &record, resolution, publisher)
                    });
                }
                parts
            }
            Action::Hide => vec![hidden(&record)],
            // Earlier in a stream, an entry of ours got this name, and perf would take that for it.
            _ if self.dso_names.is_taken(&record.name, record.file) => vec![hidden(&record)],
            Action::Keep => vec![record],
            Action::Identify(build_id) => {
                self.note_renaming(space, &record, &record.name, build_id);
                let name = record.name.clone();
                vec![record.of_file(record.span, record.offset, name, build_id)]
            }
        }
    }

    /// The record for one resolution, under the build ID of its cache entry.
    pub(in crate::inject) fn hand_over(
        &mut self,
        resolver: &Resolver<'_>,
        space: AddressSpaceId,
        record: &Mmap,
        resolution: &Resolution,
        publisher: &Publisher<'_>,
    ) -> Mmap {
        let is_file = record.backing() == Backing::File;
        if let Ok(code) = &resolution.outcome
            && let Some(entry) = publisher.entry(code)
        {
            let name = self.rename(resolver, record, code, entry, on_host(resolver, code));
            let is_as_recorded = resolution.span == record.span && code.offset == record.offset;
            if is_file && is_as_recorded && record.file != FileId::Unknown {
                self.note_renaming(space, record, &name, entry);
            }
            return record.of_file(resolution.span, code.offset, name, entry);
        }
        let part = record.part(resolution.span);
        if is_file || (reads_map(record) && resolver.perf_may_misread_map(space)) {
            hidden(&part)
        } else {
            part
        }
    }

    /// The file that a kept mapping's corrections are parts of.
    pub(in crate::inject) fn corrected_file(
        &mut self,
        resolver: &Resolver<'_>,
        id: MapId,
        publisher: &Publisher<'_>,
    ) -> Option<CorrectedFile> {
        let record = &resolver.timeline().map(id).record;
        let resolutions = resolver.resolutions(id);
        let code = resolutions.binaries().next()?;
        let entry = publisher.entry(code)?;
        let name = match on_host(resolver, code) {
            OnHost::Same => self.dso_names.second_path(&code.name, entry),
            other => self.rename(resolver, record, code, entry, other),
        };
        let base = if resolver.session.facts.events.copy_stacks() {
            corrections::base_for_unwinding(code, record.span)
        } else {
            None
        };
        Some(CorrectedFile {
            name,
            entry,
            kept: record.clone(),
            base,
        })
    }

    /// The name under which perf gets our `entry` for the binary in `record`.
    fn rename(
        &mut self,
        resolver: &Resolver<'_>,
        record: &Mmap,
        code: &MappedBinary,
        entry: BuildId,
        on_host: OnHost,
    ) -> Name {
        let name = self.dso_names.name(code, entry, on_host == OnHost::Other);
        let in_header = &resolver.session.facts.build_ids;
        if record.backing() == Backing::File
            && in_header.contains_key(&record.name)
            && !in_header.contains_key(&name)
        {
            self.new_paths.insert(name.clone(), entry);
        }
        name
    }

    fn note_renaming(&mut self, space: AddressSpaceId, record: &Mmap, name: &Name, id: BuildId) {
        for space in [Some(space), None] {
            self.renamed
                .insert((space, file_key(record)), (name.clone(), id));
        }
    }

    /// Gives a file's other records, such as those of its data, the name and ID of its code.
    /// Without that, perf 6.x unwinds only the first frame.
    fn like_its_code(&self, space: AddressSpaceId, record: Mmap) -> Mmap {
        for space in [Some(space), None] {
            if let Some((name, id)) = self.renamed.get(&(space, file_key(&record))) {
                return record.of_file(record.span, record.offset, name.clone(), *id);
            }
        }
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::addr::{FileOffset, ProcessAddr, Span};
    use crate::perfdata::CpuMode;
    use crate::perfdata::recording::timeline::Origin;

    fn record(name: &str) -> Mmap {
        let span = Span::sized(ProcessAddr(0x1000), 0x1000);
        Mmap::new(1, CpuMode::User, span, FileOffset(0), Name::new(name), &[])
    }

    fn mapped(record: Mmap, size: usize) -> TimedMapping {
        let origin = Origin {
            size,
            ..Origin::default()
        };
        TimedMapping {
            record,
            time: 1,
            origin,
            space: AddressSpaceId(1),
        }
    }

    #[test]
    fn a_hidden_record_has_a_name_that_leads_perf_nowhere() {
        for (name, expected) in [
            ("/bin/app", "/bin/app (unverified)"),
            ("/bin/app (unverified)", "/bin/app (unverified)"),
            ("//anon", HIDDEN_MEMORY),
        ] {
            assert_eq!(hidden(&record(name)).name, Name::new(expected));
        }
    }

    #[test]
    fn an_unchanged_record_is_written_only_if_the_recording_lacks_it() {
        let app = record("/bin/app");
        for (size, new, changes) in [(96, &app, 0), (96, &hidden(&app), 1), (0, &app, 1)] {
            let mut plan = Plan::default();
            replace(
                &mut plan,
                &mapped(app.clone(), size),
                std::slice::from_ref(new),
            );
            assert_eq!(plan.changed, changes);
            assert_eq!(plan.is_empty(), changes == 0);
        }
    }

    #[test]
    fn a_file_s_data_gets_the_name_of_its_code_in_the_same_process_first() {
        let app = record("/bin/app");
        let id = BuildId::new(&[7; 20]).unwrap();
        let mut planner = Planner::default();
        planner.note_renaming(AddressSpaceId(1), &app, &Name::new("/first"), id);
        planner.note_renaming(AddressSpaceId(2), &app, &Name::new("/second"), id);
        for (space, name, expected) in [
            (1, "/bin/app", "/first"),
            (3, "/bin/app", "/second"),
            (1, "/bin/other", "/bin/other"),
        ] {
            let data = planner.like_its_code(AddressSpaceId(space), record(name));
            assert_eq!(data.name, Name::new(expected));
        }
    }
}
