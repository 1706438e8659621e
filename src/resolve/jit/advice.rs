//! The next step for code that has no names. For a JIT's code, it depends on the runtime.

use crate::base::mapping::{Backing, JIT, is_jit_marker};
use crate::base::reason::{Reason, StepsTaken};
use crate::base::text::Name;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use crate::resolve::Resolver;
use crate::runtimes::advice::{PythonUse, Situation, Stacks};
use crate::runtimes::runtime::Runtime;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

/// What the advice for an address space goes by.
pub(super) type Advice = Rc<Situation>;

impl Resolver<'_> {
    fn paths(&self, space: AddressSpaceId) -> impl Iterator<Item = &Name> {
        self.records(space).map(|record| &record.name)
    }

    pub fn runtime(&self, space: AddressSpaceId) -> Option<&'static Runtime> {
        Runtime::of(self.paths(space))
    }

    /// The one thing to do about a mapping that has no names for this reason.
    pub fn next_step(&self, id: MapId, reason: Reason, taken: StepsTaken) -> Arc<str> {
        let is_runtime_s_code = matches!(reason, Reason::Anonymous | Reason::Assembly);
        // Under gVisor, a runtime's code looks like any other code that no binary matches.
        let may_be_guest_s_jit = matches!(reason, Reason::Unobserved | Reason::SandboxOnly);
        if (is_runtime_s_code || may_be_guest_s_jit) && !id.is_jit() {
            let mapped = self.timeline().map(id);
            let situation = self.situation(mapped.space);
            let is_guest_runtime =
                situation.guest_command.is_some() && !situation.runtimes.is_empty();
            if is_runtime_s_code || is_guest_runtime {
                return situation.advice(&mapped.record.name, reason).into();
            }
        }
        reason.next_step(taken).into()
    }

    /// How to see the Python functions of the recording's CPythons. There is no advice if they have few of the
    /// samples, as where a script only starts another program.
    pub fn python_advice(&self) -> BTreeSet<String> {
        /// The samples that the advice is about must be one in this many.
        const NOTABLE: u64 = 20;
        let mut advice = BTreeSet::new();
        let mut samples_in_python = 0;
        for (space, samples) in self.samples_by_space() {
            if let Some(python) = self.python_use(space)
                && let Some(text) = python.advice()
            {
                samples_in_python += samples;
                advice.insert(text);
            }
        }
        if samples_in_python < self.session.samples / NOTABLE {
            advice.clear();
        }
        advice
    }

    /// Roughly how many samples each address space has.
    fn samples_by_space(&self) -> FxHashMap<AddressSpaceId, u64> {
        let mut cursor = Cursor::new(self.timeline());
        let mut samples = FxHashMap::default();
        for (key, count) in self.session.sample_counts.roughly() {
            if let Some(space) = cursor.space(key.pid, count.last) {
                *samples.entry(space).or_default() += count.samples;
            }
        }
        samples
    }

    fn python_use(&self, space: AddressSpaceId) -> Option<PythonUse> {
        let mut python = PythonUse::of(self.paths(space))?;
        let may_have_trampolines = self.is_stub(space)
            || self
                .paths(space)
                .any(|path| Backing::of(path) == Backing::Anonymous);
        if may_have_trampolines {
            let situation = self.situation(space);
            // Where its settings are not known, the advice for its unnamed code says how to get the map.
            let is_unknown = !situation.was_seen || situation.guest_command.is_some();
            python.lists_functions = situation.is_asked || situation.has_logs || is_unknown;
        }
        let events = &self.session.facts.events;
        python.stacks = Some(if events.copy_stacks() {
            Stacks::Dwarf
        } else if events.have_stacks() {
            Stacks::FramePointers
        } else {
            Stacks::None
        });
        Some(python)
    }

    fn situation(&self, space: AddressSpaceId) -> Rc<Situation> {
        if let Some(known) = self.jits.advice.borrow().get(&space) {
            return known.clone();
        }
        let timeline = self.timeline();
        let snapshots = self.jit_snapshots(space);
        let guest_command = snapshots
            .iter()
            .find_map(|snapshot| snapshot.process.guest_command.as_deref())
            .unwrap_or("runsc --root=ROOT exec ID");
        let was_injected = self
            .paths(space)
            .any(|path| path.starts_with(JIT.as_bytes()));
        let has_jitdump = self.paths(space).any(is_jit_marker);
        let leader = timeline.space(space).leader.unwrap_or(space);
        let situation = Rc::new(Situation {
            runtimes: Runtime::all_of(self.paths(space)),
            pid: timeline.space(leader).pid,
            has_logs: was_injected || self.has_jit_names(space),
            is_asked: has_jitdump || snapshots.iter().any(|own| own.process.lists_code),
            was_watched: self.was_watched(),
            was_seen: !snapshots.is_empty(),
            guest_command: self.is_stub(space).then(|| guest_command.to_owned()),
        });
        self.jits
            .advice
            .borrow_mut()
            .insert(space, situation.clone());
        situation
    }
}
