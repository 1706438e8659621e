//! Samples in JIT code.
//!
//! A JIT has many functions in one mapping, and several in turn at one address. So each function gets a [`MapId`] of
//! its own when a sample first meets it, and is then like any mapping.
//!
//! [`sources`] and [`left`] find the logs that speak of an address space, and [`family`] the relatives that share its
//! logs or its memory. `runtimes` works out from those which function was where, and when, once [`late`] has said
//! whether a map's lines came in time. [`advice`] says what to do if there are no logs.

mod advice;
mod family;
mod late;
mod left;
mod sources;

use super::indexed::{IndexedSnapshot, is_random};
use super::{Resolutions, Resolver};
use crate::base::addr::{FileOffset, ProcessAddr, Span};
use crate::base::id::ProcessId;
use crate::base::mapping::{Backing, JIT};
use crate::base::proof::{Proof, is_marked, without_mark};
use crate::base::reason::Reason;
use crate::base::text::Name;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::findings::{FoundJitFunction, JitOwner};
use crate::perfdata::recording::timeline::{AddressSpaceId, Hit, MapId};
use crate::perfdata::recording::{Cursor, JitIndex};
use crate::runtimes::GrowingMaps;
use crate::runtimes::{FunctionRef, JitCode, LoadPhase, Owner};
use crate::symbols::Binary;
use crate::symbols::mapped_binary::MappedBinary;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

/// What stands for any address that had several functions at times that are not known.
const CONTESTED: MapId = MapId::FIRST_JIT;
/// A JIT may list a function first and make it executable then, within this many nanoseconds.
const LISTED_JUST_BEFORE: u64 = 100_000_000;

enum Function {
    Logged(FunctionRef),
    /// An index into the JIT code that the recording carries.
    Carried(usize),
}

impl Function {
    fn key(&self) -> (usize, usize) {
        match self {
            Self::Logged(function) => function.key(),
            // No log is at the address 0.
            Self::Carried(index) => (0, *index),
        }
    }
}

/// A function that a sample has met.
struct Sampled {
    function: Function,
    resolutions: OnceCell<Rc<Resolutions>>,
}

/// What has been worked out from the logs as they were last read.
#[derive(Default)]
pub(super) struct Jits {
    of_spaces: RefCell<FxHashMap<AddressSpaceId, Option<Rc<JitCode>>>>,
    of_ancestors: RefCell<FxHashMap<ProcessId, Option<Rc<JitCode>>>>,
    /// A function's [`MapId`] follows from its index here.
    functions: RefCell<IndexMap<(usize, usize), Sampled, FxBuildHasher>>,
    brought_listed_code: RefCell<FxHashMap<(AddressSpaceId, MapId), bool>>,
    advice: RefCell<FxHashMap<AddressSpaceId, advice::Advice>>,
    is_forked: RefCell<FxHashMap<AddressSpaceId, bool>>,
    perf_may_misread_map: RefCell<FxHashMap<AddressSpaceId, bool>>,
    sharers: RefCell<FxHashMap<(AddressSpaceId, MapId), Option<family::Sharers>>>,
    /// For each piece of shared memory, the code of the processes that have it and that have logs.
    in_shared_memory: RefCell<FxHashMap<FileId, Rc<[Rc<JitCode>]>>>,
    /// The lives of each process's workers that have ended. A stream forgets those workers.
    ended_workers: RefCell<FxHashMap<AddressSpaceId, Vec<Range<u64>>>>,
    /// When each child began to list its code in a log of its own. Later lines do not change that.
    first_listings: RefCell<FxHashMap<AddressSpaceId, u64>>,
    first_runs: OnceCell<late::FirstRuns>,
    lateness: RefCell<FxHashMap<AddressSpaceId, late::Lateness>>,
    /// A stream's last samples come after their process has gone, so these stay until it is released.
    snapshots: RefCell<FxHashMap<AddressSpaceId, Vec<Rc<IndexedSnapshot>>>>,
    maps: RefCell<ReadMaps>,
}

/// The perf maps that have been read, so that the next reading need take only their new lines.
#[derive(Default)]
pub(crate) struct ReadMaps(FxHashMap<MapWriter, GrowingMaps>);

/// One program of one process, with the clock that its lines' times were converted to.
#[derive(Clone, PartialEq, Eq, Hash)]
struct MapWriter {
    process: ProcessId,
    boot: String,
    since: u64,
    clock: Option<i32>,
}

impl Jits {
    /// Makes the next questions read the logs again.
    pub fn forget(&mut self) {
        *self = Self {
            snapshots: std::mem::take(&mut self.snapshots),
            maps: std::mem::take(&mut self.maps),
            lateness: std::mem::take(&mut self.lateness),
            ended_workers: std::mem::take(&mut self.ended_workers),
            first_listings: std::mem::take(&mut self.first_listings),
            ..Self::default()
        };
    }

    /// Drops what was kept for an address space that has ended.
    pub fn release(&mut self, space: AddressSpaceId, since: u64) {
        self.lateness.get_mut().remove(&space);
        self.ended_workers.get_mut().remove(&space);
        self.first_listings.get_mut().remove(&space);
        for snapshot in self.snapshots.get_mut().remove(&space).unwrap_or_default() {
            let maps = &mut self.maps.get_mut().0;
            maps.retain(|writer, _| writer.process != snapshot.process.id || writer.since != since);
        }
    }

    /// Drops what was kept for the other address spaces.
    pub fn retain(&mut self, keep: impl Fn(AddressSpaceId) -> bool) {
        self.lateness.get_mut().retain(|&id, _| keep(id));
        self.ended_workers.get_mut().retain(|&id, _| keep(id));
        self.first_listings.get_mut().retain(|&id, _| keep(id));
        self.snapshots.get_mut().retain(|&id, _| keep(id));
    }
}

impl JitIndex for Resolver<'_> {
    fn covers(&self, space: AddressSpaceId, map: MapId) -> bool {
        let resolutions = self.resolutions(map);
        let has_unknown_code = resolutions.0.iter().any(|part| part.outcome.is_err());
        has_unknown_code && self.has_jit_names(space)
    }

    fn refine(&self, space: AddressSpaceId, mut hit: Hit, addr: ProcessAddr, time: u64) -> Hit {
        let Some(mapping) = hit.owner else {
            return hit;
        };
        let resolutions = self.resolutions(mapping);
        let Some(resolution) = resolutions.containing(addr) else {
            return hit;
        };
        hit.span = hit.span.intersect(resolution.span).unwrap_or_default();
        if resolution.outcome.is_ok() {
            return hit;
        }
        let mut function = None;
        if let Some(code) = self.jit_code(space) {
            let mut logged = match self.sharers(space, mapping) {
                Some(sharers) => code.in_shared_memory(&sharers.code, addr, time),
                None => code.at(addr, time),
            };
            // A function that may not have come yet is proven only if nothing was there before it.
            if let Some(Owner::Function(arriving, LoadPhase::Arriving)) = &mut logged.owner
                && self.may_inherit_unlisted_code(space, addr, &mut logged.span)
            {
                arriving.is_proven = false;
            }
            hit.narrow(&logged);
            function = logged
                .owner
                .map(|owner| self.id_of_logged(owner, &code, space, mapping));
        }
        if let Some(carried) = self.carried_jit_at(space, addr, time) {
            hit.narrow(&carried);
            if let Some(index) = carried.owner {
                function = self.logged_or_carried(space, function, index);
            }
        }
        hit.owner = function.or(hit.owner);
        hit
    }
}

impl Resolver<'_> {
    /// Looks up addresses, JIT code included.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor::with_jit(self.timeline(), self)
    }

    /// Whether any JIT's log has been read since the last [`Self::catch_up`].
    pub fn has_read_jit_logs(&self) -> bool {
        self.jits.of_spaces.borrow().values().any(Option::is_some)
    }

    /// The maps that this recording has needed, for the next file of the same session.
    pub fn into_read_maps(self) -> ReadMaps {
        let mut maps = self.jits.maps.take();
        maps.0.retain(|_, maps| maps.is_in_use());
        maps
    }

    pub fn resume_maps(&mut self, maps: ReadMaps) {
        self.jits.maps = maps.into();
    }

    fn id_of(&self, function: Function) -> MapId {
        let mut functions = self.jits.functions.borrow_mut();
        let entry = functions.entry(function.key());
        let id = MapId(CONTESTED.0 + 1 + entry.index() as u32);
        entry.or_insert(Sampled {
            function,
            resolutions: OnceCell::new(),
        });
        id
    }

    /// `mapping` is the one that the sample was in.
    fn id_of_logged(
        &self,
        owner: Owner,
        code: &JitCode,
        space: AddressSpaceId,
        mapping: MapId,
    ) -> MapId {
        let Owner::Function(mut function, _) = owner else {
            return CONTESTED;
        };
        let sharers = self.sharers(space, mapping);
        if self.may_be_mapped_over(&function, code, space, mapping)
            || self.may_be_another_guest_s(&function, space)
            || sharers.is_some_and(|sharers| sharers.may_be_more)
        {
            function.is_proven = false;
        }
        self.id_of(Function::Logged(function))
    }

    /// A sandbox's log is matched to a stub by its addresses, and any guest may have code at one that is not random.
    fn may_be_another_guest_s(&self, function: &FunctionRef, space: AddressSpaceId) -> bool {
        !function.kind().is_of_walks() && !is_random(function.span().start) && self.is_stub(space)
    }

    /// Whether code that the runtime does not list may have taken a function's place.
    ///
    /// A new mapping has the same record as a change of protection, or as a mapping that has grown. A JIT does those
    /// in order to add code, which it then lists. A record that brings no listed code is a sign of other code.
    fn may_be_mapped_over(
        &self,
        function: &FunctionRef,
        code: &JitCode,
        space: AddressSpaceId,
        mapping: MapId,
    ) -> bool {
        let mapped = self.timeline().map(mapping);
        let since = mapped.time.saturating_sub(LISTED_JUST_BEFORE);
        // gVisor maps pages again as it pleases, and walks see for themselves what has gone.
        if function.listed_by() >= since
            || function.kind().is_of_walks()
            || mapped.record.backing() != Backing::Anonymous
            || self.is_pool(mapping)
        {
            return false;
        }
        let mut known = self.jits.brought_listed_code.borrow_mut();
        let brought_listed_code = known
            .entry((space, mapping))
            .or_insert_with(|| code.lists_any(mapped.record.span, since));
        !*brought_listed_code
    }

    /// Chooses between what the logs say now and the carried JIT code with this index.
    fn logged_or_carried(
        &self,
        space: AddressSpaceId,
        logged: Option<MapId>,
        index: usize,
    ) -> Option<MapId> {
        match self.carried_jit(index) {
            JitOwner::Nothing => logged,
            JitOwner::Contested => logged.or(Some(CONTESTED)),
            JitOwner::Function(carried) => match logged {
                Some(logged) if self.improves_on(space, logged, carried) => Some(logged),
                _ => Some(self.id_of(Function::Carried(index))),
            },
        }
    }

    /// Whether what the logs say now is to be taken for a function that the recording carries. A log that is
    /// found later knows less of the times, so another name counts only if the user has given that log.
    fn improves_on(
        &self,
        space: AddressSpaceId,
        logged: MapId,
        carried: &FoundJitFunction,
    ) -> bool {
        let resolutions = self.jit_resolution(logged);
        let Some(found) = resolutions.binaries().next() else {
            return false;
        };
        let Binary::Jit(function) = &*found.binary else {
            return false;
        };
        if function.name() == carried.name {
            carried.entry.is_none() || !function.code.is_empty()
        } else if without_mark(function.name()) == without_mark(&carried.name) {
            is_marked(&carried.name)
        } else {
            let pid = self.timeline().space(space).pid;
            !self.evidence.merged_logs(pid).is_empty()
        }
    }

    pub(super) fn jit_resolution(&self, id: MapId) -> Rc<Resolutions> {
        let functions = self.jits.functions.borrow();
        let index = id.0.checked_sub(CONTESTED.0 + 1);
        let Some((_, sampled)) = index.and_then(|index| functions.get_index(index as usize)) else {
            let everywhere = Span::sized(ProcessAddr(0), u64::MAX);
            return Rc::new(Resolutions::one(everywhere, Err(Reason::Contested.into())));
        };
        let resolutions = &sampled.resolutions;
        resolutions
            .get_or_init(|| Rc::new(self.resolve_function(&sampled.function)))
            .clone()
    }

    fn resolve_function(&self, function: &Function) -> Resolutions {
        match function {
            Function::Logged(function) => {
                let proof = if function.is_proven {
                    Proof::Position
                } else {
                    Proof::Likely
                };
                let place = function.kind().place();
                let name = Name::new(JIT);
                let code = MappedBinary::new(function.binary(), FileOffset(0), name, place, proof);
                Resolutions::one(function.span(), Ok(code))
            }
            Function::Carried(index) => match self.carried_jit(*index) {
                JitOwner::Function(function) => {
                    Resolutions::one(function.span, Ok(self.place_carried_function(function)))
                }
                JitOwner::Contested | JitOwner::Nothing => Resolutions(Vec::new()),
            },
        }
    }

    /// Whether a log may name some code of an address space. It reads none for a process that has only files.
    pub fn may_have_jit(&self, space: AddressSpaceId) -> bool {
        if self.has_carried_jit(space) {
            return true;
        }
        let is_worth_reading = self.jits.of_spaces.borrow().contains_key(&space)
            || self
                .records(space)
                .any(|record| matches!(record.backing(), Backing::Anonymous | Backing::Pool));
        is_worth_reading && self.jit_code(space).is_some()
    }

    /// Whether a log or the recording itself names JIT code of an address space.
    pub fn has_jit_names(&self, space: AddressSpaceId) -> bool {
        self.has_carried_jit(space) || self.jit_code(space).is_some()
    }
}
