//! Which logs speak of which address space, and what they make of a sample in JIT code.
//!
//! A JIT's function gets a [`MapId`] when a sample first meets it, and is then like any mapping.

use super::evidence::Left;
use super::witness::{Witness, is_random};
use super::{Replay, Verdict, Verdicts};
use crate::addr::{FileOffset, ProcessAddr, Span};
use crate::history::Look;
use crate::id::{Pid, ProcessId};
use crate::jit::runtime::{Runtime, Situation};
use crate::jit::{Code, FunctionRef, Log, Owner, Scope};
use crate::mapping::{Backing, JIT, is_jit_marker, path_of};
use crate::perfdata::record::{FileId, Mmap};
use crate::placement::Placement;
use crate::proof::Proof;
use crate::reason::{Reason, Taken};
use crate::recording::timeline::{Hit, ImageId, MapId};
use crate::recording::{Cursor, JitIndex};
use crate::symbols::map_file;
use crate::sys::clock::{SECOND, ticks_to_nanos};
use crate::text::Name;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

type Inherited = Option<(Rc<Code>, Range<u64>)>;
type Met = (FunctionRef, OnceCell<Rc<Verdicts>>);

#[derive(Default)]
pub(super) struct Jits {
    of_images: RefCell<FxHashMap<ImageId, Option<Rc<Code>>>>,
    of_forebears: RefCell<FxHashMap<ProcessId, Option<Rc<Code>>>>,
    functions: RefCell<IndexMap<(usize, u32), Met, FxBuildHasher>>,
    advice: RefCell<FxHashMap<ImageId, (Arc<str>, bool)>>,
    perf_finds_map: RefCell<FxHashMap<ImageId, bool>>,
    /// A stream's last samples come after their process has gone, so these are never forgotten.
    witnesses: RefCell<FxHashMap<ImageId, Vec<Rc<Witness>>>>,
}

impl Jits {
    /// Makes the next questions read the logs again.
    pub fn forget(&mut self) {
        *self = Self { witnesses: std::mem::take(&mut self.witnesses), ..Self::default() };
    }
}

const CONTESTED: MapId = MapId::FIRST_JIT;

impl JitIndex for Replay<'_> {
    fn covers(&self, image: ImageId, map: MapId) -> bool {
        self.verdicts(map).0.iter().any(|verdict| verdict.outcome.is_err()) && self.jit_code(image).is_some()
    }

    fn refine(&self, image: ImageId, mut hit: Hit, addr: ProcessAddr, time: u64) -> Hit {
        let verdicts = hit.owner.map(|map| self.verdicts(map));
        let Some(verdict) = verdicts.as_ref().and_then(|verdicts| verdicts.containing(addr)) else { return hit };
        hit.span = hit.span.intersect(verdict.span).unwrap_or_default();
        let Some(found) = self.jit_code(image).filter(|_| verdict.outcome.is_err()).map(|code| code.at(addr, time))
        else {
            return hit;
        };
        hit.narrow(&found);
        hit.owner = match found.owner {
            None => hit.owner,
            Some(Owner::Contested) => Some(CONTESTED),
            Some(Owner::Function(function, _)) => {
                let mut functions = self.jits.functions.borrow_mut();
                let entry = functions.entry(function.key());
                let id = MapId(CONTESTED.0 + 1 + entry.index() as u32);
                entry.or_insert((function, OnceCell::new()));
                Some(id)
            }
        };
        hit
    }
}

impl Replay<'_> {
    /// Looks up addresses, JIT code included.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor::with_jit(self.timeline(), self)
    }

    pub(super) fn jit_verdict(&self, id: MapId) -> Rc<Verdicts> {
        let (functions, one) =
            (self.jits.functions.borrow(), |span, outcome| Rc::new(Verdicts(vec![Verdict { span, outcome }])));
        let Some((_, (function, verdicts))) =
            (id.0 - CONTESTED.0).checked_sub(1).and_then(|index| functions.get_index(index as usize))
        else {
            return one(Span::sized(ProcessAddr(0), u64::MAX), Err(Reason::Contested.into()));
        };
        let placed = || {
            Placement::new(function.binary(), FileOffset(0), Name::new(JIT), function.kind().place(), Proof::Position)
        };
        verdicts.get_or_init(|| one(function.span(), Ok(placed()))).clone()
    }

    fn jit_witnesses(&self, image: ImageId) -> Vec<Rc<Witness>> {
        let (now, mut known) = (self.own_witnesses(image), self.jits.witnesses.borrow_mut());
        let kept = known.entry(image).or_default();
        if !now.is_empty() {
            *kept = now.iter().map(|witness| witness.bare()).collect();
        }
        kept.clone()
    }

    /// Whether a log may name some code of an address space. It reads none for a process that has only files.
    pub fn may_have_jit(&self, image: ImageId) -> bool {
        let has_memory =
            || self.records(image).any(|record| matches!(record.backing(), Backing::Anonymous | Backing::Pool));
        (self.jits.of_images.borrow().contains_key(&image) || has_memory()) && self.jit_code(image).is_some()
    }

    /// What names the JIT code of an address space, if anything does.
    pub fn jit_code(&self, image: ImageId) -> Option<Rc<Code>> {
        if let Some(known) = self.jits.of_images.borrow().get(&image) {
            return known.clone();
        }
        let timeline = self.timeline();
        let mut code = None;
        if let Some(leader) = timeline.image(image).leader.filter(|&leader| timeline.image(leader).leader.is_none()) {
            code = self.jit_code(leader);
        } else if self.is_stub(image) {
            code = self.read(self.guest_logs(image), 0..u64::MAX, false, None);
        } else {
            for image in timeline.lineage(image).collect::<Vec<_>>().into_iter().rev() {
                let known = self.jits.of_images.borrow().get(&image).cloned();
                code = known.unwrap_or_else(|| self.own_code(image, code));
                self.jits.of_images.borrow_mut().insert(image, code.clone());
            }
        }
        self.jits.of_images.borrow_mut().entry(image).or_insert(code).clone()
    }

    fn read(&self, logs: Vec<Log>, life: Range<u64>, has_our_clock: bool, inherited: Inherited) -> Option<Rc<Code>> {
        let window = self.session.window;
        let of_ours = |look: &Look, time| window.map(|_| self.clocks().of_ours(time, look).bounds());
        let of_monotonic = |look: Option<&Look>, time| {
            window.and(self.clocks().of_monotonic(time, look)).map(|moment| moment.bounds())
        };
        let samples = window.filter(|_| has_our_clock).map(|(first, last)| first..last);
        let (has_stacks, demangle) = (self.session.facts.events.have_stacks(), self.evidence.machine().demangle);
        Code::new(
            logs,
            &Scope { life, samples, has_stacks, demangle, of_ours: &of_ours, of_monotonic: &of_monotonic },
            inherited,
        )
    }

    fn merged(&self, pid: Pid) -> Vec<Log> {
        let mut logs = self.evidence.merged_logs(pid);
        logs.iter_mut().filter(|_| !self.is_local()).for_each(|log| log.series.clear());
        logs
    }

    /// The logs of the process or sentry that each witness leads to.
    fn logs_of(&self, witnesses: &[Rc<Witness>], owner: impl Fn(&Witness) -> Option<ProcessId>) -> Vec<Log> {
        let owners: std::collections::BTreeMap<_, _> =
            witnesses.iter().filter_map(|witness| Some((owner(witness)?, &witness.from))).collect();
        owners.into_iter().flat_map(|(owner, from)| self.evidence.jit_logs(owner, from)).collect()
    }

    fn own_code(&self, id: ImageId, parent: Option<Rc<Code>>) -> Option<Rc<Code>> {
        let (image, witnesses) = (self.timeline().image(id), self.jit_witnesses(id));
        let mut logs = self.logs_of(&witnesses, |witness| Some(witness.process.id));
        logs.extend(witnesses.iter().filter_map(|witness| witness.jit_map.clone()).chain(self.merged(image.pid)));
        if !witnesses.iter().any(|witness| witness.is_live()) {
            logs.extend(self.left_logs(id, &witnesses));
        }
        let inherited = match image.parent {
            Some(_) => parent.map(|code| (code, image.since..image.since)),
            None => witnesses.iter().find_map(|witness| self.inherited(witness)),
        };
        self.read(logs, image.since..self.timeline().image_at(image.pid, image.since).1.end, true, inherited)
    }

    /// What a process inherited in forks before the recording.
    fn inherited(&self, witness: &Witness) -> Inherited {
        let family: Vec<_> = [&witness.process.id].into_iter().chain(&witness.process.forebears).take(8).collect();
        family.windows(2).rev().fold(None, |inherited, pair| {
            let read = || {
                let logs = [self.evidence.jit_logs(*pair[1], &witness.from), self.merged(pair[1].pid)].concat();
                self.read(logs, 0..u64::MAX, true, inherited)
            };
            let code = self.jits.of_forebears.borrow_mut().entry(*pair[1]).or_insert_with(read).clone()?;
            let started =
                witness.started.saturating_sub(ticks_to_nanos(witness.process.id.start.saturating_sub(pair[0].start)));
            // A start time is rounded down to a tick, as a file's time is.
            Some((code, self.clocks().of_file(started, witness.looks.last()).bounds()))
        })
    }

    fn guest_logs(&self, id: ImageId) -> Vec<Log> {
        let (timeline, witnesses) = (self.timeline(), self.jit_witnesses(id));
        let stub = witnesses.first().map(|witness| witness.process.leader.unwrap_or(witness.process.id).pid);
        let mut logs = self.logs_of(&witnesses, |witness| witness.process.sentry);
        logs.retain(|log| stub.is_some_and(|stub| log.facts.guests.contains(&stub)));
        logs.extend(self.logs_of(&witnesses, |witness| Some(witness.process.leader.unwrap_or(witness.process.id))));
        logs.extend(witnesses.iter().filter_map(|witness| witness.jit_map.clone()));
        // Any pid that the user has seen for the guest will do.
        let workers = timeline.image_ids().filter(|&other| other == id || timeline.image(other).leader == Some(id));
        let sentry = witnesses.first().and_then(|witness| witness.process.sentry).map(|sentry| sentry.pid);
        let pids: std::collections::BTreeSet<_> =
            workers.map(|worker| timeline.image(worker).pid).chain(stub).chain(sentry).collect();
        logs.into_iter().chain(pids.into_iter().flat_map(|pid| self.merged(pid))).collect()
    }

    fn records(&self, image: ImageId) -> impl Iterator<Item = &Mmap> {
        let (timeline, leader) = (self.timeline(), self.timeline().image(image).leader);
        let images = timeline.lineage(image).chain(leader);
        images.flat_map(|image| &timeline.image(image).maps).map(|&id| &timeline.map(id).record)
    }

    pub fn runtime(&self, image: ImageId) -> Option<&'static Runtime> {
        Runtime::of(self.records(image).map(|record| &record.name))
    }

    fn host_map(&self, image: ImageId) -> Option<Left> {
        self.evidence.left_log(&Name::new(format!("/tmp/perf-{}.map", self.timeline().image(image).pid)))
    }

    /// Whether a file was last written before the process started.
    fn is_stale(&self, left: &Left, image: ImageId, witnesses: &[Rc<Witness>]) -> bool {
        let (modified, since) = (left.state.times.modified, self.timeline().image(image).since);
        witnesses.iter().any(|witness| modified < witness.started - SECOND / 50)
            || modified < self.evidence.machine().boot.booted
            || (since != 0 && self.clocks().of_file(modified, None).latest < since as i64)
    }

    /// The files that a process has left on the host.
    fn left_logs(&self, id: ImageId, witnesses: &[Rc<Witness>]) -> Vec<Log> {
        // One that was made after the recording may be a later owner's, which would have other random addresses.
        let is_its = |left: &Left| {
            let start = left.log.bytes.slice(0, 64).read_text().unwrap_or_default();
            left.state.born.is_none_or(|born| born <= self.session.written)
                || map_file::lines(&start).next().flatten().is_some_and(|line| is_random(line.span.start))
        };
        let map = self
            .host_map(id)
            .filter(|left| !left.is_ours && self.is_local() && !self.is_stale(left, id, witnesses) && is_its(left));
        let own = self.timeline().image(id).maps.iter().map(|&id| &self.timeline().map(id).record);
        let dumps = own.filter(|record| is_jit_marker(&record.name) && self.is_local()).take(4).filter_map(|record| {
            let is_it = |left: &Left| match record.file {
                FileId::Inode { inode, generation } => left.state.is_inode(inode, generation),
                _ => {
                    left.state.born.is_some_and(|born| born <= self.session.written)
                        && !self.is_stale(left, id, witnesses)
                }
            };
            // A child that was forked before the recording has its parent's mapping too.
            let pid = crate::jit::log::parse_name(&path_of(&record.name).base())?.1;
            let is_own = pid == record.pid
                || witnesses.iter().any(|witness| witness.process.nested_pids.contains(&pid))
                || (witnesses.is_empty()
                    && matches!(record.file, FileId::Inode { .. })
                    && self.timeline().image_at(pid, 0).0.is_none());
            self.evidence.left_log(&path_of(&record.name)).filter(|left| is_own && is_it(left))
        });
        map.into_iter().chain(dumps).map(|left| left.log).collect()
    }

    /// Whether perf, left alone, may take names for anonymous code from a file that we would not go by.
    pub fn perf_may_misread_map(&self, image: ImageId) -> bool {
        let decide = || {
            // perf gives a forked child its parent's map.
            let is_doubtful = |image| {
                self.host_map(image)
                    .is_some_and(|left| !left.is_ours || self.is_stale(&left, image, &self.jit_witnesses(image)))
            };
            self.jit_code(image).is_some()
                || self.timeline().lineage(image).any(is_doubtful)
                || self.is_in_container(self.timeline().image(image).pid)
        };
        *self.jits.perf_finds_map.borrow_mut().entry(image).or_insert_with(decide)
    }

    /// The one thing to do about a mapping that has no names for this reason.
    pub fn next_step(&self, id: MapId, reason: Reason, taken: Taken) -> Arc<str> {
        let image = self.timeline().map(id).image;
        if !matches!(reason, Reason::Anonymous | Reason::Unobserved | Reason::SandboxOnly) || id.is_jit() {
            return reason.next_step(taken).into();
        }
        let (advice, is_guest_jit) =
            self.jits.advice.borrow_mut().entry(image).or_insert_with(|| self.jit_advice(image, taken)).clone();
        if reason == Reason::Anonymous || is_guest_jit { advice } else { reason.next_step(taken).into() }
    }

    /// The advice, and whether it is for a runtime under gVisor, whose code looks like any other there.
    fn jit_advice(&self, image: ImageId, taken: Taken) -> (Arc<str>, bool) {
        let (witnesses, runtime) = (self.jit_witnesses(image), self.runtime(image));
        let command = witnesses.iter().find_map(|witness| witness.process.guest_command.as_deref());
        let situation = Situation {
            runtime,
            pid: self.timeline().image(self.timeline().image(image).leader.unwrap_or(image)).pid,
            has_logs: self.jit_code(image).is_some()
                || self.records(image).any(|record| record.name.starts_with(JIT.as_bytes())),
            is_asked: witnesses.iter().any(|witness| witness.process.lists_code)
                || self.records(image).any(|record| is_jit_marker(&record.name)),
            was_watched: taken.watching,
            was_seen: !witnesses.is_empty(),
            guest_command: self.is_stub(image).then(|| command.unwrap_or("runsc --root=ROOT exec ID")),
        };
        (situation.advice().into(), runtime.is_some() && self.is_stub(image))
    }
}
