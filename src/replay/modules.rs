//! Which module was where during a recording. perf lists only those that were there at its start.

use super::Replay;
use crate::addr::{ProcessAddr, Span};
use crate::module::{Module, ModuleChange, name_of};
use crate::perfdata::record::FileId;
use crate::reason::Reason;
use crate::recording::timeline::{MapId, Mapped, Timeline};
use std::ops::Range;
use std::rc::Rc;

const NEVER: Range<u64> = u64::MAX..u64::MAX;

/// Code at some addresses, with the earliest and the latest that it came and went.
#[derive(Clone, Debug, PartialEq)]
struct Stay {
    span: Span<ProcessAddr>,
    came: Range<u64>,
    went: Range<u64>,
}

impl Stay {
    /// The time in which nothing else that we know of can have been at its addresses.
    fn alone<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Range<u64> {
        let (mut start, mut end) = (self.came.start, self.went.end);
        for other in others.filter(|other| other.span.overlaps(self.span) && *other != self) {
            if other.came.start < self.came.end {
                start = start.max(other.went.end.min(self.came.end));
            }
            if other.went.end > self.went.start {
                end = end.min(other.came.start.max(self.went.start));
            }
        }
        start..end
    }
}

struct Loaded {
    module: Module,
    symbols: Rc<str>,
    stay: Stay,
    /// Whether something was watching when it came.
    was_seen_to_come: bool,
}

impl Replay<'_> {
    /// A module's lines of kallsyms, if a look of ours saw a module of its name at its place.
    pub fn module_symbols(&self, id: MapId) -> Option<Result<Rc<str>, Reason>> {
        self.modules.get(&id).cloned()
    }

    fn loads(&self, changes: Vec<ModuleChange>) -> Vec<Loaded> {
        let (mut all, mut before) = (Vec::<Loaded>::new(), 0);
        for ModuleChange { after, look, went, came } in changes {
            let now = self.clocks().of_look(&look).bounds();
            let between = after.map_or(before, |after| self.clocks().of_ours(after, &look).bounds().start)..now.end;
            for loaded in all.iter_mut().filter(|loaded| loaded.stay.went == NEVER && went.contains(&loaded.module)) {
                loaded.stay.went = between.clone();
            }
            all.extend(came.into_iter().map(|(module, symbols)| {
                let stay = Stay { span: module.span, came: between.clone(), went: NEVER };
                Loaded { module, symbols: symbols.into(), stay, was_seen_to_come: after.is_some() }
            }));
            before = now.start;
        }
        all
    }

    /// The BPF programs, whose records have exact times.
    fn programs(&self) -> Vec<Stay> {
        let timeline = self.timeline();
        let is_program = |Mapped { record, .. }: &&Mapped| {
            record.name.starts_with(Timeline::SYMBOL) && *record.name != *Timeline::SYMBOL
        };
        let all = timeline.image(Timeline::KERNEL).maps.iter().map(|&id| timeline.map(id)).filter(is_program);
        let stay = |Mapped { record, time, .. }: &Mapped| {
            let during = timeline.lookup(Timeline::KERNEL, record.span.start, *time).during;
            Stay { span: record.span, came: time.saturating_sub(1)..*time, went: during.end..during.end }
        };
        all.map(stay).collect()
    }

    /// Finds the symbols of the modules that the recording lists, and adds those that came and went later.
    pub(super) fn restore_modules(&mut self) {
        let (timeline, provenance) = (self.timeline(), self.provenance());
        let listed: Vec<_> =
            timeline.image(Timeline::KERNEL).maps.iter().copied().filter(|&id| timeline.map(id).is_module()).collect();
        let is_done =
            listed.iter().any(|&id| matches!(timeline.map(id).record.file, FileId::Build(id) if id.is_derived()));
        let is_placed = provenance.kernel.as_ref().is_some_and(|kernel| kernel.base.0 != 0);
        let Some((start, end)) = self.session.window.filter(|_| is_placed && !is_done) else { return };
        let mut loads = self.loads(self.evidence.module_changes(&|boot| provenance.may_be(boot)));
        loads.retain(|Loaded { stay, .. }| stay.came.start <= end && stay.went.end >= start);

        let (mut found, mut others, mut at_start) = (Vec::new(), self.programs(), Vec::new());
        for id in listed {
            let record = &timeline.map(id).record;
            let recorded = match record.file {
                FileId::Build(id) => Some(id),
                _ => self.session.facts.build_ids.get(&record.name).copied().flatten(),
            };
            let fits = |&index: &usize| {
                let Loaded { module, stay, .. } = &loads[index];
                (&module.name, module.span.start) == (&name_of(&record.name), record.span.start)
                    && stay.came.start <= start
                    && module.build_id.zip(recorded).is_none_or(|(ours, theirs)| ours.matches(theirs))
            };
            let fitting: Vec<_> = (0..loads.len()).filter(fits).collect();
            let Some(&first) = fitting.first() else {
                others.push(Stay { span: record.span, came: 0..0, went: start..u64::MAX });
                continue;
            };
            let is_one = fitting.iter().all(|&index| loads[index].symbols == loads[first].symbols);
            found.push((id, if is_one { Ok(loads[first].symbols.clone()) } else { Err(Reason::UnseenKernelCode) }));
            let went = &mut loads[first].stay.went;
            went.start = went.start.max(start);
            at_start.push(first);
        }
        others.extend(loads.iter().map(|loaded| loaded.stay.clone()));
        let (mut changes, mut symbols) = (Vec::new(), Vec::new());
        for (index, Loaded { module, stay, was_seen_to_come, symbols: own }) in loads.iter().enumerate() {
            let (alone, is_listed) = (stay.alone(others.iter()), at_start.contains(&index));
            let since = if *was_seen_to_come { alone.start } else { stay.came.end };
            let is_new = !is_listed && since < alone.end.min(end);
            if is_new {
                symbols.push((changes.len(), own.clone()));
                changes.push((since.max(start), module.span, Some(module.name.clone())));
            }
            if alone.end < end && (is_new || is_listed) {
                changes.push((alone.end, module.span, None));
            }
        }
        if !changes.is_empty() {
            let added = self.session.timeline.restore_kernel(changes);
            found.extend(symbols.into_iter().map(|(index, symbols)| (added[index], Ok(symbols))));
        }
        self.modules = found.into_iter().collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stay(start: u64, came: Range<u64>, went: Range<u64>) -> Stay {
        Stay { span: Span::sized(ProcessAddr(start), 16), came, went }
    }

    #[test]
    fn the_time_between_two_owners_belongs_to_neither() {
        let all = [stay(0, 0..10, 20..30), stay(8, 20..30, NEVER), stay(32, 20..30, 40..50)];
        assert_eq!(all.each_ref().map(|own| own.alone(all.iter())), [0..20, 30..u64::MAX, 20..50]);
    }

    #[test]
    fn an_exact_time_narrows_the_doubt() {
        let (module, programs) = (stay(0, 20..30, 40..50), [stay(0, 0..1, 24..24), stay(0, 46..47, NEVER)]);
        assert_eq!(module.alone(programs.iter()), 24..46);
    }
}
