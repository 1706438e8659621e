//! Which kernel module was where during a recording.
//!
//! perf lists only the modules that were there at its start, and the kernel writes no record when one comes or goes.
//! Our scans show that, but only as a time between two scans.
//!
//! ```text
//! scans       ^                ^       ^                   ^                time →
//! saw      nothing             f       f                   g
//! result      |  f [unproven]  |   f   |  unknown: f or g  |  g
//! ```

use super::Resolver;
use super::module::{Module, ModuleChange, name_of};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::reason::Reason;
use crate::base::text::Name;
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::{MapId, Timeline};
use std::ops::Range;
use std::rc::Rc;

const NEVER: Range<u64> = u64::MAX..u64::MAX;

/// What a scan of ours has of a module.
#[derive(Clone)]
pub(crate) struct ModuleSymbols {
    /// Its lines of kallsyms.
    pub lines: Rc<str>,
    pub is_proven: bool,
}

/// Code at some addresses, with the earliest and the latest that it came and went.
#[derive(Clone, Debug, PartialEq)]
struct Stay {
    span: Span<ProcessAddr>,
    came: Range<u64>,
    went: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Unproven,
    Proven,
    Gone,
}

impl Stay {
    /// The time in which nothing else that we know of can have been at its addresses.
    fn alone(&self, all: &[Self]) -> Range<u64> {
        let mut time = self.came.start..self.went.end;
        for other in all {
            if !other.span.overlaps(self.span) || other == self {
                continue;
            }
            if other.came.start < self.came.end {
                time.start = time.start.max(other.went.end.min(self.came.end));
            }
            if other.went.end > self.went.start {
                time.end = time.end.min(other.came.start.max(self.went.start));
            }
        }
        time
    }

    /// The phases that it goes through within `recording`, each with its start. It is the one candidate in `alone`.
    fn phases(&self, alone: Range<u64>, recording: &Range<u64>) -> Vec<(u64, Phase)> {
        let mut phases = Vec::new();
        for (time, phase) in [
            (alone.start..self.came.end, Phase::Unproven),
            (self.came.end..self.went.start, Phase::Proven),
            (
                self.went.start.max(self.came.end)..alone.end,
                Phase::Unproven,
            ),
            (alone.end..u64::MAX, Phase::Gone),
        ] {
            let start = time.start.max(recording.start);
            if start < time.end.min(recording.end) {
                phases.push((start, phase));
            }
        }
        phases
    }
}

/// One time that a module was loaded.
struct ModuleLoad {
    module: Module,
    symbols: Rc<str>,
    stay: Stay,
    /// Whether something was watching when it came.
    was_seen_to_come: bool,
    /// Whether it is one that perf listed at its start.
    is_listed: bool,
}

/// A mapping of the kernel that the recording lacks.
struct Addition {
    time: u64,
    span: Span<ProcessAddr>,
    /// `None` ends what is there.
    module: Option<(Name, ModuleSymbols)>,
}

impl ModuleLoad {
    fn symbols(&self, is_proven: bool) -> ModuleSymbols {
        ModuleSymbols {
            lines: self.symbols.clone(),
            is_proven,
        }
    }

    fn additions(&self, all: &[Stay], recording: &Range<u64>) -> Vec<Addition> {
        let mut alone = self.stay.alone(all);
        if !self.was_seen_to_come {
            // Any number of others may have been there since the last scan, which may be days ago.
            alone.start = self.stay.came.end;
        }
        let mut current = if self.is_listed {
            Phase::Proven
        } else {
            Phase::Gone
        };
        let mut additions = Vec::new();
        for (time, phase) in self.stay.phases(alone, recording) {
            if phase == current {
                continue;
            }
            current = phase;
            let module = match phase {
                Phase::Gone => None,
                _ => Some((
                    self.module.name.clone(),
                    self.symbols(phase == Phase::Proven),
                )),
            };
            let span = self.module.span;
            additions.push(Addition { time, span, module });
        }
        additions
    }
}

impl Resolver<'_> {
    /// A module's symbols, if a scan of ours saw a module of its name at its place.
    pub fn module_symbols(&self, id: MapId) -> Option<Result<ModuleSymbols, Reason>> {
        self.modules.get(&id).cloned()
    }

    /// Finds the symbols of the modules that the recording lists, and adds those that came and went later.
    pub(super) fn restore_modules(&mut self) {
        let timeline = self.timeline();
        let mut listed = timeline.space(Timeline::KERNEL).maps.clone();
        listed.retain(|&id| timeline.map(id).is_module());
        let was_injected = listed.iter().any(
            |&id| matches!(timeline.map(id).record.file, FileId::Build(entry) if entry.is_derived()),
        );
        let kernel = self.provenance().kernel.as_ref();
        let has_addresses = kernel.is_some_and(|kernel| kernel.base.0 != 0);
        let Some((start, end)) = self.session.window else {
            return;
        };
        if was_injected || !has_addresses {
            return;
        }
        let mut loads = self.loads();
        loads.retain(|load| load.stay.came.start <= end && load.stay.went.end >= start);
        let mut stays = self.bpf_programs();
        for id in listed {
            let record = &self.timeline().map(id).record;
            match self.find_listed(record, &mut loads, start) {
                Some(symbols) => _ = self.modules.insert(id, symbols),
                None => stays.push(Stay {
                    span: record.span,
                    came: 0..0,
                    went: start..u64::MAX,
                }),
            }
        }
        stays.extend(loads.iter().map(|load| load.stay.clone()));
        let mut additions = Vec::new();
        for load in &loads {
            additions.extend(load.additions(&stays, &(start..end)));
        }
        self.add_to_timeline(additions);
    }

    /// The loads of modules in the recording's boot, as far as scans have shown them.
    fn loads(&self) -> Vec<ModuleLoad> {
        let provenance = self.provenance();
        let changes: Vec<ModuleChange> = self
            .evidence
            .module_changes(&|boot| provenance.may_be(boot));
        let mut loads = Vec::<ModuleLoad>::new();
        let mut last_change = 0;
        for change in changes {
            let now = self.clocks().of_scan(&change.scan).bounds();
            let scan_before = match change.after {
                Some(time) => self.clocks().of_ours(time, &change.scan).bounds().start,
                None => last_change,
            };
            for load in &mut loads {
                if load.stay.went == NEVER && change.went.contains(&load.module) {
                    load.stay.went = scan_before..now.end;
                }
            }
            for (module, symbols) in change.came {
                let stay = Stay {
                    span: module.span,
                    came: scan_before..now.end,
                    went: NEVER,
                };
                loads.push(ModuleLoad {
                    module,
                    symbols: symbols.into(),
                    stay,
                    was_seen_to_come: change.after.is_some(),
                    is_listed: false,
                });
            }
            last_change = now.start;
        }
        loads
    }

    /// BPF programs share the modules' addresses, and their records have exact times.
    fn bpf_programs(&self) -> Vec<Stay> {
        let timeline = self.timeline();
        let mut stays = Vec::new();
        for &id in &timeline.space(Timeline::KERNEL).maps {
            let mapped = timeline.map(id);
            let name = mapped.record.name.strip_prefix(Timeline::SYMBOL);
            if name.is_none_or(<[u8]>::is_empty) {
                continue;
            }
            let span = mapped.record.span;
            let end = timeline
                .lookup(Timeline::KERNEL, span.start, mapped.time)
                .during
                .end;
            stays.push(Stay {
                span,
                came: mapped.time.saturating_sub(1)..mapped.time,
                went: end..end,
            });
        }
        stays
    }

    /// Finds the load of a module that perf listed at the time `start`, and notes that it was there then.
    fn find_listed(
        &self,
        record: &Mmap,
        loads: &mut [ModuleLoad],
        start: u64,
    ) -> Option<Result<ModuleSymbols, Reason>> {
        let mut fitting = loads.iter_mut().filter(|load| {
            load.stay.came.start <= start && self.is_record_of(record, &load.module)
        });
        let first = fitting.next()?;
        first.is_listed = true;
        first.stay.came.end = first.stay.came.end.min(start);
        first.stay.went.start = first.stay.went.start.max(start);
        if fitting.any(|other| other.symbols != first.symbols) {
            return Some(Err(Reason::UnseenKernelCode));
        }
        Some(Ok(first.symbols(true)))
    }

    fn is_record_of(&self, record: &Mmap, module: &Module) -> bool {
        let is_another_build = match (module.build_id, self.stated_build_id(record)) {
            (Some(scanned), Some(recorded)) => !scanned.matches(recorded),
            _ => false,
        };
        module.name == name_of(&record.name)
            && module.span.start == record.span.start
            && !is_another_build
    }

    fn add_to_timeline(&mut self, additions: Vec<Addition>) {
        // The log does not say for how long a module stayed if another watcher saw it go. An earlier run could still
        // see that module itself, so its account stands unless the log proves modules where it has none.
        let carried = &self.session.findings;
        let proves_a_module = additions
            .iter()
            .any(|addition| matches!(&addition.module, Some((_, symbols)) if symbols.is_proven));
        let has_news = carried.modules.is_empty() && proves_a_module;
        if additions.is_empty() || (carried.written.is_some() && !has_news) {
            if !carried.modules.is_empty() {
                let mappings = carried.modules.clone();
                self.session.timeline.restore_kernel(mappings);
            }
            return;
        }
        let mut mappings = Vec::new();
        for addition in &additions {
            let name = addition.module.as_ref().map(|(name, _)| name.clone());
            mappings.push((addition.time, addition.span, name));
        }
        let ids = self.session.timeline.restore_kernel(mappings);
        for (id, addition) in ids.into_iter().zip(additions) {
            if let Some((_, symbols)) = addition.module {
                self.modules.insert(id, Ok(symbols));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Phase::{Gone, Proven, Unproven};
    use super::*;

    fn stay(start: u64, came: Range<u64>, went: Range<u64>) -> Stay {
        Stay {
            span: Span::sized(ProcessAddr(start), 16),
            came,
            went,
        }
    }

    #[test]
    fn the_time_between_two_owners_belongs_to_neither() {
        let all = [
            stay(0, 0..10, 20..30),
            stay(8, 20..30, NEVER),
            stay(32, 20..30, 40..50),
        ];
        assert_eq!(
            all.each_ref().map(|own| own.alone(&all)),
            [0..20, 30..u64::MAX, 20..50]
        );
    }

    #[test]
    fn an_exact_time_narrows_the_doubt() {
        let module = stay(0, 20..30, 40..50);
        let programs = [stay(0, 0..1, 24..24), stay(0, 46..47, NEVER)];
        assert_eq!(module.alone(&programs), 24..46);
    }

    #[test]
    fn a_module_is_proven_only_between_two_scans_that_saw_it() {
        let module = stay(0, 20..30, 40..50);
        for (alone, recording, expected) in [
            (
                20..50,
                0..100,
                &[(20, Unproven), (30, Proven), (40, Unproven), (50, Gone)][..],
            ),
            (30..40, 0..100, &[(30, Proven), (40, Gone)]),
            (20..50, 35..45, &[(35, Proven), (40, Unproven)]),
        ] {
            assert_eq!(module.phases(alone, &recording), expected);
        }
    }
}
