//! SAMPLE records.
//!
//! A sample starts with fields of a fixed size, which [`Sample::parse`] reads for every one. Counter values, the call
//! chain, branches, registers and a copy of the stack follow. Those vary in size, and are read only on demand.

use super::attr::field::*;
use super::attr::{Event, Events};
use super::fields::Fields;
use super::raw::{CpuMode, RawRecord, kind};
use crate::base::addr::ProcessAddr;
use crate::base::id::Pid;
use perf_event_open_sys::bindings as abi;

// The bits of `read_format`.
const FORMAT_TIMES: u64 =
    (abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING) as u64;
const FORMAT_ID: u64 = abi::PERF_FORMAT_ID as u64;
const FORMAT_GROUP: u64 = abi::PERF_FORMAT_GROUP as u64;
const FORMAT_LOST: u64 = abi::PERF_FORMAT_LOST as u64;

// The bits of `branch_sample_type` that add fields.
const BRANCH_HW_INDEX: u64 = abi::PERF_SAMPLE_BRANCH_HW_INDEX as u64;
const BRANCH_COUNTERS: u64 = abi::PERF_SAMPLE_BRANCH_COUNTERS as u64;
/// A branch has its source, its target and some flags.
const BRANCH_SIZE: usize = 24;

const REGS_ABI_NONE: u64 = abi::PERF_SAMPLE_REGS_ABI_NONE as u64;
const REGS_ABI_64: u64 = abi::PERF_SAMPLE_REGS_ABI_64 as u64;

pub(crate) struct Sample<'a> {
    /// An index into the recording's events.
    pub event: usize,
    pub mode: CpuMode,
    pub ip: ProcessAddr,
    pub pid: Pid,
    pub tid: Pid,
    /// In a recording without timestamps this is `u64::MAX`, which is after every mapping.
    pub time: u64,
    pub period: u64,
    layout: &'a Event,
    rest: Fields<'a>,
}

/// A sample that outlives its record, with as much of it as tells about its callers.
pub(crate) struct OwnedSample {
    event: usize,
    mode: CpuMode,
    ip: ProcessAddr,
    pid: Pid,
    tid: Pid,
    time: u64,
    period: u64,
    rest: Vec<u8>,
}

impl OwnedSample {
    /// `events` are those that it was parsed with, and perhaps more.
    pub fn borrow<'a>(&'a self, events: &'a Events) -> Sample<'a> {
        Sample {
            event: self.event,
            mode: self.mode,
            ip: self.ip,
            pid: self.pid,
            tid: self.tid,
            time: self.time,
            period: self.period,
            layout: &events.list[self.event],
            rest: Fields(&self.rest),
        }
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.rest.len()
    }
}

/// The fields of a sample that tell about its callers.
#[derive(Default)]
pub(crate) struct Stack<'a> {
    /// The call chain, with its markers.
    pub entries: Fields<'a>,
    /// All the fields after that.
    pub after_chain: Fields<'a>,
    /// Stands for the user-space part of the chain, which comes in a record of its own.
    cookie: Option<u64>,
    /// The data of a tracepoint, which lies between the call chain and the branches.
    pub raw: &'a [u8],
    /// The entries of a branch stack, if they are calls.
    calls: &'a [u8],
    /// Whether it has user-space registers and was meant to have `memory`.
    pub is_copied: bool,
    /// The registers that `register_mask` selects, lowest first. Empty for 32-bit code.
    registers: &'a [u8],
    register_mask: u64,
    /// A copy of the user stack, from the stack pointer up.
    pub memory: &'a [u8],
    /// All the fields before that copy: the call chain, the branches and the registers.
    pub before_memory: Fields<'a>,
}

/// Takes a one-word field if the sample has it, and gives `default` if not.
#[inline(always)]
fn take_or(rest: &mut Fields<'_>, is_present: bool, default: u64) -> Option<u64> {
    if is_present {
        rest.u64()
    } else {
        Some(default)
    }
}

/// The size of the times among the counter values, which stand once for a whole group.
fn times_size(layout: &Event) -> usize {
    8 * (layout.read_format & FORMAT_TIMES).count_ones() as usize
}

/// The size of the value of one counter, with its other fields.
fn counter_size(layout: &Event) -> usize {
    8 + 8 * (layout.read_format & (FORMAT_ID | FORMAT_LOST)).count_ones() as usize
}

impl<'a> Sample<'a> {
    /// `None` if the record is of another kind, or is damaged.
    #[inline(always)]
    pub fn parse(record: RawRecord<'a>, events: &'a Events) -> Option<Self> {
        if record.kind() != kind::SAMPLE {
            return None;
        }
        let (event, layout) = events.of(record)?;
        let mut rest = record.body().at(layout.size_of(IDENTIFIER));
        let ip = take_or(&mut rest, layout.has(IP), 0)?;
        let pid_and_tid = take_or(&mut rest, layout.has(TID), u64::MAX)?;
        let time = take_or(&mut rest, layout.has(TIME), u64::MAX)?;
        rest = rest.at(layout.gap);
        let period = take_or(&mut rest, layout.has(PERIOD), layout.period)?;
        Some(Self {
            event,
            mode: CpuMode::of(record.misc()),
            ip: ProcessAddr(ip),
            pid: pid_and_tid as Pid,
            tid: (pid_and_tid >> 32) as Pid,
            time,
            period,
            layout,
            rest,
        })
    }

    #[inline]
    pub fn has_callers(&self) -> bool {
        self.layout.has_callers()
    }

    pub fn to_owned(&self) -> OwnedSample {
        let stack = self.stack();
        let mut rest = stack.before_memory.0.to_vec();
        // The part of a stack's copy that the kernel did not fill is left out.
        if !stack.memory.is_empty() {
            let size = (stack.memory.len() as u64).to_le_bytes();
            rest = [&rest, &size[..], stack.memory, &size].concat();
        }
        OwnedSample {
            event: self.event,
            mode: self.mode,
            ip: self.ip,
            pid: self.pid,
            tid: self.tid,
            time: self.time,
            period: self.period,
            rest,
        }
    }

    /// All that follows the fixed fields. The addresses of its callers are among that, however they were recorded.
    pub fn rest(&self) -> Fields<'a> {
        self.rest
    }

    /// The ID and the running total of each counter that was read with it, as for `{a,b}:S`.
    pub fn counters(&self) -> Option<impl Iterator<Item = (u64, u64)> + use<'a>> {
        let layout = self.layout;
        if !layout.has(READ) || layout.read_format & FORMAT_ID == 0 {
            return None;
        }
        // One counter is `value, times, ID`. A group is `count, times`, and then `value, ID` for each member.
        let mut counters = self.rest;
        let mut count = 1;
        let mut id_offset = 8 + times_size(layout);
        if layout.read_format & FORMAT_GROUP != 0 {
            count = counters.u64()? as usize;
            counters = counters.at(times_size(layout));
            id_offset = 8;
        }
        let size = counter_size(layout);
        Some((0..count).map_while(move |index| {
            let mut counter = counters.at(index * size);
            let id = counter.at(id_offset).u64()?;
            Some((id, counter.u64()?))
        }))
    }

    /// As much of its stack as is intact.
    pub fn stack(&self) -> Stack<'a> {
        let mut stack = Stack {
            register_mask: self.layout.registers,
            before_memory: self.rest,
            ..Stack::default()
        };
        stack.read(self.layout, self.rest);
        stack
    }
}

#[inline]
fn skip_counters(layout: &Event, rest: &mut Fields<'_>) -> Option<()> {
    let count = take_or(rest, layout.read_format & FORMAT_GROUP != 0, 1)?;
    let counters_size = count.checked_mul(counter_size(layout) as u64)?;
    rest.take(counters_size.checked_add(times_size(layout) as u64)?)?;
    Some(())
}

impl<'a> Stack<'a> {
    /// Fills itself from the fields after a sample's fixed ones, and stops at the first that is damaged.
    fn read(&mut self, layout: &Event, fields: Fields<'a>) -> Option<()> {
        let mut rest = fields;
        if layout.has(READ) {
            skip_counters(layout, &mut rest)?;
        }
        if layout.has(CALLCHAIN) {
            self.read_call_chain(&mut rest)?;
        }
        self.after_chain = rest;
        self.read_after_chain(layout, fields, rest)
    }

    /// The registers and the copy of the stack in the `after_chain` of a sample that has this layout.
    pub fn of_fields_after_chain(layout: &Event, fields: Fields<'a>) -> Self {
        let mut stack = Self {
            register_mask: layout.registers,
            ..Self::default()
        };
        stack.read_after_chain(layout, fields, fields);
        stack
    }

    /// `rest` is the end of `fields`.
    #[inline]
    fn read_after_chain(
        &mut self,
        layout: &Event,
        fields: Fields<'a>,
        mut rest: Fields<'a>,
    ) -> Option<()> {
        if layout.has(RAW) {
            let size = rest.u32()?;
            self.raw = rest.take(size.into())?;
        }
        if layout.has(BRANCH_STACK) {
            self.read_branches(layout, &mut rest)?;
        }
        if layout.has(REGS_USER) {
            self.read_registers(layout, &mut rest)?;
        }
        self.before_memory = Fields(&fields.0[..fields.0.len() - rest.0.len()]);
        if layout.has(STACK_USER) {
            let size = rest.u64()?;
            let memory = rest.take(size)?;
            let filled = usize::try_from(rest.u64()?).ok()?;
            self.memory = memory.get(..filled)?;
        }
        Some(())
    }

    #[inline]
    fn read_call_chain(&mut self, rest: &mut Fields<'a>) -> Option<()> {
        let count = rest.u64()?;
        let mut chain = rest.take(count.checked_mul(8)?)?;
        // A chain whose user-space part is deferred ends with a marker and a cookie.
        if let Some((before, end)) = chain.split_last_chunk::<16>()
            && Fields(end).u64() == Some(abi::PERF_CONTEXT_USER_DEFERRED)
        {
            chain = before;
            self.cookie = Fields(end).at(8).u64();
        }
        self.entries = Fields(chain);
        Some(())
    }

    #[inline]
    fn read_branches(&mut self, layout: &Event, rest: &mut Fields<'a>) -> Option<()> {
        let count = rest.u64()?;
        if layout.branch_type & BRANCH_HW_INDEX != 0 {
            rest.take(8)?;
        }
        let branches = rest.take(count.checked_mul(BRANCH_SIZE as u64)?)?;
        if layout.has_call_stack() {
            self.calls = branches;
        }
        if layout.branch_type & BRANCH_COUNTERS != 0 {
            rest.take(count * 8)?;
        }
        Some(())
    }

    #[inline]
    fn read_registers(&mut self, layout: &Event, rest: &mut Fields<'a>) -> Option<()> {
        let abi = rest.u64()?;
        // A kernel thread has no user-space registers.
        if abi == REGS_ABI_NONE {
            return Some(());
        }
        let registers = rest.take(8 * u64::from(layout.registers.count_ones()))?;
        if abi == REGS_ABI_64 {
            self.registers = registers;
        }
        self.is_copied = layout.has(STACK_USER);
        Some(())
    }

    pub fn cookie(&self) -> Option<u64> {
        self.cookie
    }

    /// The calls that have not returned, innermost first: where each is, and where it led.
    pub fn calls(&self) -> impl Iterator<Item = (ProcessAddr, ProcessAddr)> + use<'a> {
        self.calls.chunks_exact(BRANCH_SIZE).filter_map(|branch| {
            let mut fields = Fields(branch);
            let from = ProcessAddr(fields.u64()?);
            let to = ProcessAddr(fields.u64()?);
            Some((from, to))
        })
    }

    pub fn has_registers(&self) -> bool {
        !self.registers.is_empty()
    }

    /// The register with this number in the kernel's `perf_regs.h`.
    pub fn register(&self, number: u32) -> Option<u64> {
        let bit = 1 << number;
        if self.register_mask & bit == 0 {
            return None;
        }
        let index = (self.register_mask & (bit - 1)).count_ones() as usize;
        Fields(self.registers).at(8 * index).u64()
    }
}

/// If an entry of a call chain is a marker and no address, whose code the entries after it are in.
#[inline]
fn context_marker(entry: &[u8; 8]) -> Option<CpuMode> {
    match u64::from_le_bytes(*entry) {
        abi::PERF_CONTEXT_KERNEL => Some(CpuMode::Kernel),
        abi::PERF_CONTEXT_USER => Some(CpuMode::User),
        abi::PERF_CONTEXT_MAX.. => Some(CpuMode::Other),
        _ => None,
    }
}

/// A call chain, innermost first: the addresses between its markers, and whose code they are in.
/// `mode` is for the addresses before the first marker.
#[inline]
pub(crate) fn chain(
    entries: Fields<'_>,
    mut mode: CpuMode,
) -> impl Iterator<Item = (CpuMode, Fields<'_>)> {
    let (entries, _) = entries.0.as_chunks();
    let runs = entries.chunk_by(|_, next| context_marker(next).is_none());
    runs.filter_map(move |mut run| {
        if let Some(marked) = context_marker(run.first()?) {
            mode = marked;
            run = &run[1..];
        }
        if run.is_empty() {
            return None;
        }
        Some((mode, Fields(run.as_flattened())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::{put_record, words};

    #[test]
    fn a_call_chain_is_split_at_its_markers() {
        let entries = words(&[
            1,
            abi::PERF_CONTEXT_KERNEL,
            abi::PERF_CONTEXT_GUEST,
            2,
            abi::PERF_CONTEXT_USER,
            3,
            4,
        ]);
        let runs: Vec<_> = chain(Fields(&entries), CpuMode::Kernel)
            .map(|(mode, run)| (mode, Vec::from_iter(run.words())))
            .collect();
        let expected = [
            (CpuMode::Kernel, vec![1]),
            (CpuMode::Other, vec![2]),
            (CpuMode::User, vec![3, 4]),
        ];
        assert_eq!(runs, expected);
    }

    #[test]
    fn counters_are_read_alone_or_as_a_group() {
        let format = FORMAT_ID | FORMAT_TIMES;
        for (read_format, body, expected) in [
            (format, &[50, 0, 0, 7][..], &[(7, 50)][..]),
            (
                format | FORMAT_GROUP | FORMAT_LOST,
                &[2, 0, 0, 50, 7, 0, 60, 8, 0],
                &[(7, 50), (8, 60)],
            ),
        ] {
            let mut events = Events::default();
            events.add(&words(&[0, 0, 1, READ, read_format]), [].into_iter());
            let mut record = Vec::new();
            put_record(&mut record, kind::SAMPLE, 0, &[&words(body)]);
            let sample = Sample::parse(RawRecord(&record), &events).unwrap();
            assert_eq!(Vec::from_iter(sample.counters().unwrap()), expected);
        }
    }
}
