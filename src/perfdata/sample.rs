//! SAMPLE records.

use super::attr::field::*;
use super::attr::{Event, Events};
use super::{Fields, Mode, Raw};
use crate::addr::ProcessAddr;
use crate::id::Pid;

/// Bits of `read_format`.
const TIMES: u64 = 1 | 2;
const COUNTER_ID: u64 = 4;
const GROUP: u64 = 8;
const LOST: u64 = 16;
const USER_DEFERRED: u64 = -640i64 as u64;

pub(crate) struct Sample<'a> {
    /// An index into the recording's events.
    pub event: usize,
    pub mode: Mode,
    pub ip: ProcessAddr,
    pub pid: Pid,
    pub tid: Pid,
    /// `u64::MAX` in a recording without timestamps: after every mapping.
    pub time: u64,
    pub period: u64,
    layout: &'a Event,
    rest: Fields<'a>,
}

/// The stack-related fields, which take longer to reach.
#[derive(Default)]
pub(crate) struct Stack<'a> {
    /// The call chain, with its markers.
    pub entries: Fields<'a>,
    /// Stands for the user-space part of the chain, which comes in a record of its own.
    cookie: Option<u64>,
    /// The entries of a branch stack, if they are calls.
    calls: &'a [u8],
    /// Whether it has user-space registers and was meant to have `memory`.
    pub is_copied: bool,
    /// The registers that the event's mask selects, lowest first. Empty for 32-bit code.
    registers: &'a [u8],
    mask: u64,
    /// A copy of the user stack, from the stack pointer up.
    pub memory: &'a [u8],
}

impl<'a> Sample<'a> {
    #[inline(always)]
    pub fn parse(record: Raw<'a>, events: &'a Events) -> Option<Self> {
        let (event, layout) = events.of(record)?;
        let mut rest = record.body().at(layout.size_of(IDENTIFIER));
        let mut field = |skipped: usize, wanted: u64, absent: u64| {
            rest = rest.at(skipped);
            if layout.has(wanted) { rest.u64() } else { Some(absent) }
        };
        let (ip, thread, time) = (field(0, IP, 0)?, field(0, TID, u64::MAX)?, field(0, TIME, u64::MAX)?);
        let period = field(layout.gap, PERIOD, layout.period)?;
        let (mode, pid, tid) = (Mode::of(record.misc()), thread as Pid, (thread >> 32) as Pid);
        Some(Self { event, mode, ip: ProcessAddr(ip), pid, tid, time, period, layout, rest })
    }

    /// All that follows the fixed fields. The addresses of its callers are among that, however they were recorded.
    pub fn rest(&self) -> Fields<'a> {
        self.rest
    }

    /// The bytes of the times, which stand once, and of each counter.
    fn read_sizes(&self) -> (usize, usize) {
        let size = |bits: u64| 8 * (self.layout.read_format & bits).count_ones() as usize;
        (size(TIMES), 8 + size(COUNTER_ID | LOST))
    }

    /// The ID and the running total of each counter that was read with it, as for `{a,b}:S`.
    pub fn counters(&self) -> Option<impl Iterator<Item = (u64, u64)> + use<'a>> {
        let (format, (times, each), rest) = (self.layout.read_format, self.read_sizes(), self.rest);
        if !self.layout.has(READ) || format & COUNTER_ID == 0 {
            return None;
        }
        let (count, first, id) =
            if format & GROUP != 0 { (rest.at(0).u64()?, 8 + times, 8) } else { (1, 0, 8 + times) };
        let counters = (0..count as usize).map(move |index| rest.at(first + index * each));
        Some(counters.map_while(move |mut counter| counter.at(id).u64().zip(counter.u64())))
    }

    /// As much of it as is intact.
    pub fn stack(&self) -> Stack<'a> {
        let mut stack = Stack { mask: self.layout.registers, ..Stack::default() };
        self.read_stack(&mut stack);
        stack
    }

    fn read_stack(&self, stack: &mut Stack<'a>) -> Option<()> {
        const HARDWARE_INDEX: u64 = 1 << 17;
        const BRANCH_COUNTERS: u64 = 1 << 19;
        let (layout, mut rest) = (self.layout, self.rest);
        if layout.has(READ) {
            let values = if layout.read_format & GROUP != 0 { rest.u64()? } else { 1 };
            let (times, each) = self.read_sizes();
            rest.take(values.checked_mul(each as u64)?.checked_add(times as u64)?)?;
        }
        if layout.has(CALLCHAIN) {
            let count = rest.u64()?;
            let mut chain = rest.take(count.checked_mul(8)?)?;
            if let Some((before, end)) = chain.split_last_chunk::<16>()
                && Fields(end).u64() == Some(USER_DEFERRED)
            {
                (chain, stack.cookie) = (before, Fields(end).at(8).u64());
            }
            stack.entries = Fields(chain);
        }
        if layout.has(RAW) {
            let size = rest.u32()?;
            rest.take(size.into())?;
        }
        if layout.has(BRANCH_STACK) {
            let (count, extra) = (rest.u64()?, |bit: u64| if layout.branch_type & bit != 0 { 8 } else { 0 });
            rest.take(extra(HARDWARE_INDEX))?;
            let entries = rest.take(count.checked_mul(24)?)?;
            stack.calls = if layout.has_call_stack() { entries } else { &[] };
            rest.take(count * extra(BRANCH_COUNTERS))?;
        }
        if layout.has(REGS_USER) {
            let abi = rest.u64()?;
            let registers = rest.take(if abi == 0 { 0 } else { 8 * u64::from(layout.registers.count_ones()) })?;
            stack.registers = if abi == 2 { registers } else { &[] };
            stack.is_copied = abi != 0 && layout.has(STACK_USER);
        }
        if layout.has(STACK_USER) {
            let size = rest.u64()?;
            let memory = rest.take(size)?;
            stack.memory = memory.get(..usize::try_from(rest.u64()?).ok()?)?;
        }
        Some(())
    }
}

/// A call chain, innermost first: the addresses between its markers, and whose code they are in.
#[inline]
pub(crate) fn chain(entries: Fields<'_>, mut mode: Mode) -> impl Iterator<Item = (Mode, Fields<'_>)> {
    let marked = |entry: &[u8; 8]| match i64::from_le_bytes(*entry) {
        -128 => Some(Mode::Kernel),
        -512 => Some(Mode::User),
        -4095..0 => Some(Mode::Other),
        _ => None,
    };
    entries.0.as_chunks().0.chunk_by(move |_, next| marked(next).is_none()).filter_map(move |run| {
        let marker = marked(run.first()?);
        mode = marker.unwrap_or(mode);
        Some((mode, Fields(run[marker.is_some().into()..].as_flattened()))).filter(|(_, run)| !run.0.is_empty())
    })
}

impl<'a> Stack<'a> {
    pub fn cookie(&self) -> Option<u64> {
        self.cookie
    }

    /// The calls that have not returned, innermost first: where each is, and where it led.
    pub fn calls(&self) -> impl Iterator<Item = (ProcessAddr, ProcessAddr)> + use<'a> {
        let call = |mut entry: Fields<'_>| Some((ProcessAddr(entry.u64()?), ProcessAddr(entry.u64()?)));
        self.calls.chunks_exact(24).map(Fields).filter_map(call)
    }

    pub fn has_registers(&self) -> bool {
        !self.registers.is_empty()
    }

    /// The register with this number in the kernel's `perf_regs.h`.
    pub fn register(&self, number: u32) -> Option<u64> {
        let index = (self.mask & ((1 << number) - 1)).count_ones() as usize;
        Fields(self.registers).at(8 * index).u64().filter(|_| self.mask >> number & 1 != 0)
    }
}
