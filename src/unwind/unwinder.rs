//! Answers the questions that a walk or a chain's check asks about the code of one sample, and remembers the answers.

use super::arch::Arch;
use super::binaries::KnownBinaries;
use super::callers::Frames;
use super::chain::{self, ChainedCode};
use super::cut::Cut;
use super::finder::{FunctionIdentity, RuleFinder};
use super::frame::StackFrame;
use super::recent::{RecentStates, StatesAtSample};
use super::rule::{Caller, Rule, SampledCode, UnwindRow, within_call};
use super::skipped::{self, SkippingCode};
use super::walk;
use crate::base::addr::ProcessAddr;
use crate::perfdata::Fields;
use crate::perfdata::chain_repair::ChainRepair;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::frame_layout::FrameState;
use crate::perfdata::recording::timeline::{AddressSpaceId, LATEST, MapId};
use crate::perfdata::sample::Stack;
use crate::resolve::Resolver;
use rustc_hash::FxHashMap;

/// Remembers what has been worked out about the code, for all the samples of a recording.
pub(super) struct Unwinder<'a> {
    /// This is `None` if the recording is from an architecture that we cannot unwind.
    arch: Option<Arch>,
    finder: RuleFinder<'a>,
    rules: FxHashMap<RuleKey, Rule>,
    /// For an address in a mapping, the kind of code whose call ends with that byte, if one does.
    callers: FxHashMap<(MapId, ProcessAddr), Option<Caller>>,
}

#[derive(PartialEq, Eq, Hash)]
struct RuleKey {
    map: MapId,
    pc: ProcessAddr,
    was_interrupted: bool,
}

impl<'a> Unwinder<'a> {
    pub fn new(resolver: &'a Resolver<'a>, known: KnownBinaries) -> Self {
        Self {
            arch: Arch::of(&resolver.session),
            finder: RuleFinder::new(resolver, known),
            rules: FxHashMap::default(),
            callers: FxHashMap::default(),
        }
    }

    pub fn into_known(self) -> KnownBinaries {
        self.finder.known
    }

    /// The code that an address space had at a time. `None` if we cannot unwind this architecture.
    #[inline]
    pub fn code_at<'b, 'c>(
        &'b mut self,
        cursor: &'b mut Cursor<'c>,
        space: AddressSpaceId,
        time: u64,
    ) -> Option<CodeAtSample<'a, 'b, 'c>> {
        Some(CodeAtSample {
            arch: self.arch?,
            unwinder: self,
            cursor,
            space,
            time,
        })
    }
}

/// The code of a process, as it was at the time of one sample.
pub(super) struct CodeAtSample<'a, 'b, 'c> {
    unwinder: &'b mut Unwinder<'a>,
    cursor: &'b mut Cursor<'c>,
    arch: Arch,
    space: AddressSpaceId,
    time: u64,
}

impl CodeAtSample<'_, '_, '_> {
    /// Calls `each` with an address in every user-space frame, starting with the interrupted one.
    pub fn unwind(&mut self, stack: &Stack<'_>, each: impl FnMut(ProcessAddr)) -> Result<(), Cut> {
        let registers = self.arch.registers(|number| stack.register(number));
        walk::walk(self.arch, registers, stack.memory, self, each)
    }

    /// The return address of the arm64 function at `pc`, if that is still only in the link register. Such a function
    /// has no frame yet, so a call chain that follows frame pointers skips its caller.
    pub fn unsaved_return_address(
        &mut self,
        stack: &Stack<'_>,
        pc: ProcessAddr,
    ) -> Option<ProcessAddr> {
        if self.arch != Arch::Arm {
            return None;
        }
        let link = stack.register(self.arch.link().into())?;
        let map = self.map(pc)?;
        if self.unwinder.finder.frame_state(map, pc) != FrameState::InLinkRegister {
            return None;
        }
        Some(ProcessAddr(self.arch.without_signature(link)))
    }

    /// Drops the frames of a call chain that cannot be trusted. If callers are missing, the result says why.
    #[inline]
    pub fn check_chain(
        self,
        recent: &mut RecentStates,
        frames: &mut Frames,
        first_user: usize,
        added: &[usize],
    ) -> Option<Cut> {
        let states = recent.at(self.space, self.time.min(LATEST));
        let mut code = ChainAtSample { code: self, states };
        chain::check(frames, first_user, added, &mut code)
    }

    /// What is wrong with the user-space part of a call chain.
    pub fn chain_repair(
        self,
        recent: &mut RecentStates,
        chain: Fields<'_>,
        top: &Stack<'_>,
    ) -> ChainRepair {
        let registers = self.arch.registers(|number| top.register(number));
        let frame = StackFrame::sampled(self.arch, registers, top.memory);
        let states = recent.at(self.space, self.time.min(LATEST));
        let mut code = ChainAtSample { code: self, states };
        skipped::find(chain.words().map(ProcessAddr), frame, &mut code)
    }

    #[inline]
    fn map(&mut self, addr: ProcessAddr) -> Option<MapId> {
        self.cursor.map(self.space, addr, self.time)
    }

    fn function(&mut self, addr: ProcessAddr) -> Option<FunctionIdentity> {
        let map = self.map(addr)?;
        self.unwinder.finder.function(map, addr)
    }
}

impl SampledCode for CodeAtSample<'_, '_, '_> {
    #[inline]
    fn rule(&mut self, pc: ProcessAddr, was_interrupted: bool) -> Option<&Rule> {
        let addr = if was_interrupted { pc } else { within_call(pc) };
        let map = self.map(addr)?;
        let key = RuleKey {
            map,
            pc,
            was_interrupted,
        };
        let Unwinder { finder, rules, .. } = self.unwinder;
        // If each rule is worked out anew, the benchmark's report of rustc takes 1.4 times as long.
        let known = rules.entry(key);
        Some(
            known.or_insert_with(|| finder.rule(self.arch, self.space, map, addr, was_interrupted)),
        )
    }

    fn caller_at(&mut self, word: u64) -> Option<Caller> {
        let addr = ProcessAddr(word.checked_sub(1)?);
        let map = self.map(addr)?;
        let Unwinder {
            finder, callers, ..
        } = self.unwinder;
        let known = callers.entry((map, addr));
        *known.or_insert_with(|| finder.caller(self.arch, map, addr))
    }

    fn is_one_function(&mut self, one: ProcessAddr, other: ProcessAddr) -> bool {
        let function = self.function(one);
        function.is_some() && self.function(other) == function
    }
}

struct ChainAtSample<'a, 'b, 'c, 'd> {
    code: CodeAtSample<'a, 'b, 'c>,
    states: StatesAtSample<'d>,
}

impl ChainAtSample<'_, '_, '_, '_> {
    #[inline(never)]
    fn look_up_state(&mut self, addr: ProcessAddr) -> FrameState {
        let code = &mut self.code;
        let hit = code.cursor.hit(code.space, addr, code.time);
        let Some(map) = hit.owner else {
            return FrameState::Unknown;
        };
        let state = code.unwinder.finder.frame_state(map, addr);
        self.states.insert(addr, state, hit.during.clone());
        state
    }
}

impl ChainedCode for ChainAtSample<'_, '_, '_, '_> {
    #[inline]
    fn state(&mut self, addr: ProcessAddr) -> FrameState {
        match self.states.get(addr) {
            Some(state) => state,
            None => self.look_up_state(addr),
        }
    }

    #[inline]
    fn may_be_call(&mut self, addr: ProcessAddr) -> bool {
        // An address has a state only once some chain has been trusted that far.
        self.states.get(addr).is_some() || self.is_call(addr)
    }

    fn is_call(&mut self, addr: ProcessAddr) -> bool {
        let Some(map) = self.code.map(addr) else {
            return false;
        };
        !self.code.unwinder.finder.is_between_go_functions(map, addr)
            && self.code.caller_at(addr.0.wrapping_add(1)).is_some()
    }

    fn cause_at(&mut self, addr: ProcessAddr) -> Cut {
        match self.code.map(addr) {
            Some(map) => self.code.unwinder.finder.chain_cause(map, addr),
            None => Cut::NoBinary,
        }
    }

    fn cause_without_frame(&mut self, addr: ProcessAddr) -> Cut {
        match self.code.map(addr) {
            Some(map) => self.code.unwinder.finder.cause_without_frame(map, addr),
            None => Cut::NoFramePointer,
        }
    }

    fn must_have_caller(&mut self, addr: ProcessAddr) -> bool {
        self.cause_at(addr) == Cut::JitChain
            && self
                .code
                .unwinder
                .finder
                .runtime_has_frames(self.code.space)
    }
}

impl SkippingCode for ChainAtSample<'_, '_, '_, '_> {
    #[inline]
    fn frame_state(&mut self, addr: ProcessAddr) -> FrameState {
        self.state(addr)
    }

    fn row(&mut self, pc: ProcessAddr, was_interrupted: bool) -> Option<&UnwindRow> {
        match self.code.rule(pc, was_interrupted)? {
            Rule::Row(row) if !row.is_signal => Some(row),
            _ => None,
        }
    }

    fn caller_of_switch(&mut self, addr: ProcessAddr, callee: ProcessAddr) -> Option<ProcessAddr> {
        let map = self.code.map(addr)?;
        self.code
            .unwinder
            .finder
            .caller_of_switch(map, addr, callee)
    }
}
