//! SAMPLE records.

use super::attr::field::*;
use super::attr::{Event, Events};
use super::{Fields, Mode, Raw};
use crate::addr::ProcessAddr;
use crate::id::Pid;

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
    chain: &'a [u8],
    /// The registers that the event's mask selects, lowest first. Empty for 32-bit code.
    registers: &'a [u8],
    mask: u64,
    /// A copy of the user stack, from the stack pointer up.
    pub memory: &'a [u8],
}

impl<'a> Sample<'a> {
    #[inline]
    pub fn parse(record: Raw<'a>, events: &'a Events) -> Option<Self> {
        let (event, layout) = events.of(record)?;
        let mut rest = record.body().at(layout.size_of(IDENTIFIER));
        let mut field = |skipped: u64, wanted: u64, absent: u64| {
            rest = rest.at(layout.size_of(skipped));
            if layout.has(wanted) { rest.u64() } else { Some(absent) }
        };
        let (ip, thread, time) = (field(0, IP, 0)?, field(0, TID, u64::MAX)?, field(0, TIME, u64::MAX)?);
        let period = field(ADDR | ID | STREAM_ID | CPU, PERIOD, layout.period)?;
        let (mode, pid, tid) = (Mode::of(record.misc()), thread as Pid, (thread >> 32) as Pid);
        Some(Self { event, mode, ip: ProcessAddr(ip), pid, tid, time, period, layout, rest })
    }

    /// Every word after the fixed fields. The addresses of its callers are among them, however they were recorded.
    pub fn words(&self) -> impl Iterator<Item = u64> + use<'a> {
        self.rest.words()
    }

    /// As much of it as is intact.
    pub fn stack(&self) -> Stack<'a> {
        let mut stack = Stack { mask: self.layout.registers, ..Stack::default() };
        self.read_stack(&mut stack);
        stack
    }

    fn read_stack(&self, stack: &mut Stack<'a>) -> Option<()> {
        const GROUP: u64 = 8;
        const HARDWARE_INDEX: u64 = 1 << 17;
        const BRANCH_COUNTERS: u64 = 1 << 19;
        let (layout, mut rest) = (self.layout, self.rest);
        if layout.has(READ) {
            let words = |bits: u64| u64::from((layout.read_format & bits).count_ones());
            let values = if layout.read_format & GROUP != 0 { rest.u64()? } else { 1 };
            // Both times stand once; each value may have an ID and a count of lost samples.
            rest.take(values.checked_mul(8 + 8 * words(4 | 16))?.checked_add(8 * words(1 | 2))?)?;
        }
        if layout.has(CALLCHAIN) {
            let count = rest.u64()?;
            stack.chain = rest.take(count.checked_mul(8)?)?;
        }
        if layout.has(RAW) {
            let size = rest.u32()?;
            rest.take(size.into())?;
        }
        if layout.has(BRANCH_STACK) {
            let (count, extra) = (rest.u64()?, |bit: u64| if layout.branch_type & bit != 0 { 8 } else { 0 });
            rest.take(count.checked_mul(24 + extra(BRANCH_COUNTERS))?.checked_add(extra(HARDWARE_INDEX))?)?;
        }
        if layout.has(REGS_USER) {
            let abi = rest.u64()?;
            let registers = rest.take(if abi == 0 { 0 } else { 8 * u64::from(layout.registers.count_ones()) })?;
            stack.registers = if abi == 2 { registers } else { &[] };
        }
        if layout.has(STACK_USER) {
            let size = rest.u64()?;
            let memory = rest.take(size)?;
            stack.memory = memory.get(..usize::try_from(rest.u64()?).ok()?)?;
        }
        Some(())
    }
}

impl<'a> Stack<'a> {
    /// The call chain, innermost first, and whose code each address is in.
    pub fn chain(&self, mut mode: Mode) -> impl Iterator<Item = (Mode, ProcessAddr)> + use<'a> {
        Fields(self.chain).words().filter_map(move |entry| {
            mode = match entry as i64 {
                -128 => Mode::Kernel,
                -512 => Mode::User,
                -4095..0 => Mode::Other,
                _ => return Some((mode, ProcessAddr(entry))),
            };
            None
        })
    }

    /// The register with this number in the kernel's `perf_regs.h`.
    pub fn register(&self, number: u32) -> Option<u64> {
        let index = (self.mask & ((1 << number) - 1)).count_ones() as usize;
        Fields(self.registers).at(8 * index).u64().filter(|_| self.mask >> number & 1 != 0)
    }
}
