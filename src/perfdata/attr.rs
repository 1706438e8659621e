//! The events of a recording, which decide the layout of its records.

use super::{Fields, Raw};
use rustc_hash::FxHashMap;

/// The bits of `sample_type`.
pub(crate) mod field {
    pub const IP: u64 = 1;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const IDENTIFIER: u64 = 1 << 16;
}
use field::*;

/// The generic events: type, config and perf's names for each, the usual one first.
pub(crate) const GENERIC: [(u32, u64, &[&str]); 20] = [
    (0, 0, &["cycles", "cpu-cycles"]),
    (0, 1, &["instructions"]),
    (0, 2, &["cache-references"]),
    (0, 3, &["cache-misses"]),
    (0, 4, &["branches", "branch-instructions"]),
    (0, 5, &["branch-misses"]),
    (0, 6, &["bus-cycles"]),
    (0, 7, &["stalled-cycles-frontend"]),
    (0, 8, &["stalled-cycles-backend"]),
    (0, 9, &["ref-cycles"]),
    (1, 0, &["cpu-clock"]),
    (1, 1, &["task-clock"]),
    (1, 2, &["page-faults", "faults"]),
    (1, 3, &["context-switches", "cs"]),
    (1, 4, &["cpu-migrations", "migrations"]),
    (1, 5, &["minor-faults"]),
    (1, 6, &["major-faults"]),
    (1, 7, &["alignment-faults"]),
    (1, 8, &["emulation-faults"]),
    (1, 9, &["dummy"]),
];

#[derive(Clone, Default)]
pub(crate) struct Event {
    pub name: String,
    pub sample_type: u64,
    pub read_format: u64,
    pub branch_type: u64,
    /// Which user registers a sample holds.
    pub registers: u64,
    /// The period of a sample that states none.
    pub period: u64,
    /// The `clockid_t` of its timestamps, unless that is perf's default clock.
    pub clock: Option<i32>,
    /// Whether it counts nanoseconds.
    pub is_time: bool,
    /// Its ID in tracefs, while that is all that is known of it.
    pub unnamed_tracepoint: Option<u64>,
    /// Whether each new thread gets a counter of its own.
    pub is_inherited: bool,
    /// The bytes of a sample between its time and its period.
    pub(super) gap: usize,
    defers_chains: bool,
    has_trailer: bool,
}

impl Event {
    pub fn parse(attr: &[u8]) -> Self {
        let word = |offset| Fields(attr).at(offset).u64().unwrap_or(0);
        let (kind, config, flags) = (word(0) as u32, word(8), word(40));
        let flag = |bit: u32| flags >> bit & 1 != 0;
        let generic = GENERIC.iter().find(|generic| (generic.0, generic.1) == (kind, config));
        let name = generic.map_or_else(|| format!("event {kind}:{config:#x}"), |generic| generic.2[0].into());
        Self {
            name: name
                + if flag(4) {
                    ":k"
                } else if flag(5) {
                    ":u"
                } else {
                    ""
                },
            sample_type: word(24),
            read_format: word(32),
            branch_type: word(72),
            registers: word(80),
            period: if flag(10) { 1 } else { word(16) },
            clock: flag(25).then(|| (word(88) >> 32) as i32),
            is_time: kind == 1 && config <= 1,
            unnamed_tracepoint: (kind == 2).then_some(config),
            is_inherited: flag(1),
            gap: 8 * (word(24) & (ADDR | ID | STREAM_ID | CPU)).count_ones() as usize,
            defers_chains: flag(38),
            has_trailer: flag(18),
        }
    }

    pub fn rename(&mut self, name: String) {
        (self.name, self.unnamed_tracepoint) = (name, None);
    }

    /// Whether its branch stack is the processor's record of the calls that have not returned.
    #[inline]
    pub fn has_call_stack(&self) -> bool {
        self.has(BRANCH_STACK) && self.branch_type & 1 << 11 != 0
    }

    pub fn has_callers(&self) -> bool {
        self.has(CALLCHAIN | STACK_USER) || self.has_call_stack()
    }

    #[inline]
    pub fn has(&self, fields: u64) -> bool {
        self.sample_type & fields != 0
    }

    /// The bytes that these one-word fields take.
    #[inline]
    pub fn size_of(&self, fields: u64) -> usize {
        8 * (self.sample_type & fields).count_ones() as usize
    }

    /// The size of the fields that follow every record but a sample.
    pub fn trailer_size(&self) -> usize {
        if self.has_trailer { self.size_of(TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER) } else { 0 }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Events {
    pub list: Vec<Event>,
    by_id: FxHashMap<u64, usize>,
}

impl Events {
    pub fn add(&mut self, attr: &[u8], ids: impl Iterator<Item = u64>) {
        self.by_id.extend(ids.map(|id| (id, self.list.len())));
        self.list.push(Event::parse(attr));
    }

    pub fn with_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// Whether samples hold addresses besides the one that was executing.
    pub fn have_stacks(&self) -> bool {
        self.list.iter().any(|event| event.has(CALLCHAIN | BRANCH_STACK | STACK_USER))
    }

    /// Whether they hold addresses outside their call chains.
    pub fn hide_addresses(&self) -> bool {
        self.list.iter().any(|event| event.has(BRANCH_STACK | STACK_USER) || event.defers_chains)
    }

    /// Whether samples hold a copy of the stack, to be unwound later.
    pub fn copy_stacks(&self) -> bool {
        self.list.iter().any(|event| event.has(STACK_USER))
    }

    /// The event of a record. perf makes sure that its ID is at the same place in all of them.
    #[inline]
    pub fn of(&self, record: Raw<'_>) -> Option<(usize, &Event)> {
        let first = self.list.first()?;
        if self.list.len() == 1 || !first.has(ID | IDENTIFIER) {
            return Some((0, first));
        }
        let offset = match (record.kind() == super::kind::SAMPLE, first.has(IDENTIFIER)) {
            (true, true) => 8,
            (true, false) => 8 + first.size_of(IP | TID | TIME | ADDR),
            (false, true) => record.0.len().saturating_sub(8),
            (false, false) => record.0.len().saturating_sub(8 + first.size_of(STREAM_ID | CPU)),
        };
        let index = Fields(record.0).at(offset).u64().and_then(|id| self.with_id(id)).unwrap_or(0);
        Some((index, &self.list[index]))
    }

    /// The trailer for a record of ours. perf takes an ID of 0 for the first event's.
    pub fn trailer(&self, pid: u32, tid: u32, time: u64) -> Vec<u8> {
        let Some(first) = self.list.first() else { return Vec::new() };
        let stated = [(TID, super::pair(pid, tid)), (TIME, time)].into_iter().filter(|(field, _)| first.has(*field));
        let mut trailer: Vec<_> = stated.flat_map(|(_, value)| value.to_le_bytes()).collect();
        trailer.resize(first.trailer_size(), 0);
        trailer
    }

    /// The thread of a record that is no sample.
    pub fn tid_of(&self, record: Raw<'_>) -> Option<u32> {
        let (_, event) = self.of(record).filter(|(_, event)| event.has_trailer && event.has(TID))?;
        Fields(record.0).at(record.0.len().checked_sub(event.trailer_size())? + 4).u32()
    }

    /// The timestamp of a record that is no sample; 0 for those that perf made up at the start.
    pub fn time_of(&self, record: Raw<'_>) -> u64 {
        let event = self.of(record).map(|(_, event)| event).filter(|event| event.has_trailer && event.has(TIME));
        let offset =
            event.and_then(|event| Some(record.0.len().checked_sub(event.trailer_size())? + event.size_of(TID)));
        offset.and_then(|offset| Fields(record.0).at(offset).u64()).unwrap_or(0)
    }
}
