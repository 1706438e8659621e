//! The events of a recording. Each has a `perf_event_attr`, which decides the layout of its records.

use super::fields::{Fields, pair};
use super::raw::{RECORD_HEADER_SIZE, RawRecord, kind};
use super::task_fields::TaskFields;
use field::*;
use perf_event_open_sys::bindings as abi;
use rustc_hash::FxHashMap;

/// The bits of `sample_type`, each of which adds a field to a sample.
pub(crate) mod field {
    use perf_event_open_sys::bindings as abi;

    pub const IP: u64 = abi::PERF_SAMPLE_IP as u64;
    pub const TID: u64 = abi::PERF_SAMPLE_TID as u64;
    pub const TIME: u64 = abi::PERF_SAMPLE_TIME as u64;
    pub const ADDR: u64 = abi::PERF_SAMPLE_ADDR as u64;
    pub const READ: u64 = abi::PERF_SAMPLE_READ as u64;
    pub const CALLCHAIN: u64 = abi::PERF_SAMPLE_CALLCHAIN as u64;
    pub const ID: u64 = abi::PERF_SAMPLE_ID as u64;
    pub const CPU: u64 = abi::PERF_SAMPLE_CPU as u64;
    pub const PERIOD: u64 = abi::PERF_SAMPLE_PERIOD as u64;
    pub const STREAM_ID: u64 = abi::PERF_SAMPLE_STREAM_ID as u64;
    pub const RAW: u64 = abi::PERF_SAMPLE_RAW as u64;
    pub const BRANCH_STACK: u64 = abi::PERF_SAMPLE_BRANCH_STACK as u64;
    pub const REGS_USER: u64 = abi::PERF_SAMPLE_REGS_USER as u64;
    pub const STACK_USER: u64 = abi::PERF_SAMPLE_STACK_USER as u64;
    pub const IDENTIFIER: u64 = abi::PERF_SAMPLE_IDENTIFIER as u64;
}

/// The offsets of the fields of a `perf_event_attr`.
mod offset {
    pub const TYPE: usize = 0;
    pub const CONFIG: usize = 8;
    pub const SAMPLE_PERIOD: usize = 16;
    pub const SAMPLE_TYPE: usize = 24;
    pub const READ_FORMAT: usize = 32;
    pub const FLAGS: usize = 40;
    pub const BRANCH_SAMPLE_TYPE: usize = 72;
    pub const SAMPLE_REGS_USER: usize = 80;
    /// The low half of this word is `sample_stack_user`, and the high half is `clockid`.
    pub const STACK_AND_CLOCKID: usize = 88;
}

/// Its one-bit fields.
mod flag {
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const MMAP: u64 = 1 << 8;
    pub const FREQ: u64 = 1 << 10;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const USE_CLOCKID: u64 = 1 << 25;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
    pub const WRITE_BACKWARD: u64 = 1 << 27;
    pub const DEFER_CALLCHAIN: u64 = 1 << 38;
}

/// An event's type, its config, and perf's names for it, of which the usual one is first.
type GenericEvent = (u32, u64, &'static [&'static str]);

const fn hardware(config: u32, names: &'static [&'static str]) -> GenericEvent {
    (abi::PERF_TYPE_HARDWARE, config as u64, names)
}

const fn software(config: u32, names: &'static [&'static str]) -> GenericEvent {
    (abi::PERF_TYPE_SOFTWARE, config as u64, names)
}

/// The events that have the same numbers on every machine.
pub(crate) const GENERIC: [GenericEvent; 20] = [
    hardware(abi::PERF_COUNT_HW_CPU_CYCLES, &["cycles", "cpu-cycles"]),
    hardware(abi::PERF_COUNT_HW_INSTRUCTIONS, &["instructions"]),
    hardware(abi::PERF_COUNT_HW_CACHE_REFERENCES, &["cache-references"]),
    hardware(abi::PERF_COUNT_HW_CACHE_MISSES, &["cache-misses"]),
    hardware(
        abi::PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
        &["branches", "branch-instructions"],
    ),
    hardware(abi::PERF_COUNT_HW_BRANCH_MISSES, &["branch-misses"]),
    hardware(abi::PERF_COUNT_HW_BUS_CYCLES, &["bus-cycles"]),
    hardware(
        abi::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND,
        &["stalled-cycles-frontend"],
    ),
    hardware(
        abi::PERF_COUNT_HW_STALLED_CYCLES_BACKEND,
        &["stalled-cycles-backend"],
    ),
    hardware(abi::PERF_COUNT_HW_REF_CPU_CYCLES, &["ref-cycles"]),
    software(abi::PERF_COUNT_SW_CPU_CLOCK, &["cpu-clock"]),
    software(abi::PERF_COUNT_SW_TASK_CLOCK, &["task-clock"]),
    software(abi::PERF_COUNT_SW_PAGE_FAULTS, &["page-faults", "faults"]),
    software(
        abi::PERF_COUNT_SW_CONTEXT_SWITCHES,
        &["context-switches", "cs"],
    ),
    software(
        abi::PERF_COUNT_SW_CPU_MIGRATIONS,
        &["cpu-migrations", "migrations"],
    ),
    software(abi::PERF_COUNT_SW_PAGE_FAULTS_MIN, &["minor-faults"]),
    software(abi::PERF_COUNT_SW_PAGE_FAULTS_MAJ, &["major-faults"]),
    software(abi::PERF_COUNT_SW_ALIGNMENT_FAULTS, &["alignment-faults"]),
    software(abi::PERF_COUNT_SW_EMULATION_FAULTS, &["emulation-faults"]),
    software(abi::PERF_COUNT_SW_DUMMY, &["dummy"]),
];

fn privilege_modifier(flags: u64) -> &'static str {
    if flags & flag::EXCLUDE_USER != 0 {
        ":k"
    } else if flags & flag::EXCLUDE_KERNEL != 0 {
        ":u"
    } else {
        ""
    }
}

fn generic_name(event_type: u32, config: u64, flags: u64) -> Option<String> {
    for (generic_type, generic_config, names) in GENERIC {
        if generic_type == event_type && generic_config == config {
            return Some(format!("{}{}", names[0], privilege_modifier(flags)));
        }
    }
    None
}

/// The name of an event until the recording gives it another.
fn default_name(event_type: u32, config: u64, flags: u64) -> String {
    generic_name(event_type, config, flags).unwrap_or_else(|| {
        let modifier = privilege_modifier(flags);
        format!("event {event_type}:{config:#x}{modifier}")
    })
}

#[derive(Clone, Default)]
pub(crate) struct Event {
    pub name: String,
    /// What it counts, if it is a generic event: its usual name, with no modifier but `:u` or `:k`.
    pub generic_name: Option<String>,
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
    /// Whether the recording has given it a name.
    pub(super) is_named: bool,
    /// Its ID in tracefs, if it is a tracepoint.
    pub tracepoint: Option<u64>,
    /// Where a tracepoint's data names tasks. `None` without its format.
    pub named_tasks: Option<Vec<TaskFields>>,
    /// Whether each new thread gets a counter of its own.
    pub is_inherited: bool,
    /// The bytes of a sample between its time and its period.
    pub(super) gap: usize,
    /// Whether it reports mappings, but not those of other threads, or into a buffer that overwrites them.
    pub(super) misses_mappings: bool,
    /// Whether each context switch has a record, as with `--switch-events`.
    reports_switches: bool,
    /// Whether the user-space part of a call chain may come in a record of its own.
    defers_chains: bool,
    /// Whether records that are no samples end with some of a sample's fields, such as the thread and the time.
    has_trailer: bool,
}

impl Event {
    /// Older versions of `perf_event_attr` are shorter. The fields that they lack count as zero.
    pub fn parse(attr: &[u8]) -> Self {
        let word = |offset| Fields(attr).at(offset).u64().unwrap_or(0);
        let event_type = word(offset::TYPE) as u32;
        let config = word(offset::CONFIG);
        let sample_type = word(offset::SAMPLE_TYPE);
        let flags = word(offset::FLAGS);
        let clockid = (word(offset::STACK_AND_CLOCKID) >> 32) as i32;
        // With a frequency, the field for the period holds that frequency.
        let period = if flags & flag::FREQ != 0 {
            1
        } else {
            word(offset::SAMPLE_PERIOD)
        };
        let is_clock = config == abi::PERF_COUNT_SW_CPU_CLOCK as u64
            || config == abi::PERF_COUNT_SW_TASK_CLOCK as u64;
        // An event on a whole processor is not inherited either, and its samples say which processor that is.
        let is_of_one_thread = flags & flag::INHERIT == 0 && sample_type & CPU == 0;
        Self {
            misses_mappings: flags & flag::MMAP != 0
                && (is_of_one_thread || flags & flag::WRITE_BACKWARD != 0),
            name: default_name(event_type, config, flags),
            generic_name: generic_name(event_type, config, flags),
            sample_type,
            read_format: word(offset::READ_FORMAT),
            branch_type: word(offset::BRANCH_SAMPLE_TYPE),
            registers: word(offset::SAMPLE_REGS_USER),
            period,
            clock: (flags & flag::USE_CLOCKID != 0).then_some(clockid),
            is_time: event_type == abi::PERF_TYPE_SOFTWARE && is_clock,
            is_named: false,
            tracepoint: (event_type == abi::PERF_TYPE_TRACEPOINT).then_some(config),
            named_tasks: None,
            is_inherited: flags & flag::INHERIT != 0,
            gap: 8 * (sample_type & (ADDR | ID | STREAM_ID | CPU)).count_ones() as usize,
            reports_switches: flags & flag::CONTEXT_SWITCH != 0,
            defers_chains: flags & flag::DEFER_CALLCHAIN != 0,
            has_trailer: flags & flag::SAMPLE_ID_ALL != 0,
        }
    }

    pub fn rename(&mut self, name: String) {
        self.name = name;
        self.is_named = true;
    }

    /// Whether its branch stack is the processor's record of the calls that have not returned.
    #[inline]
    pub fn has_call_stack(&self) -> bool {
        self.has(BRANCH_STACK) && self.branch_type & abi::PERF_SAMPLE_BRANCH_CALL_STACK as u64 != 0
    }

    pub fn has_callers(&self) -> bool {
        self.has(CALLCHAIN | STACK_USER) || self.has_call_stack()
    }

    /// Whether its samples have any of these fields.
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
        if self.has_trailer {
            self.size_of(TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER)
        } else {
            0
        }
    }

    /// Where a record has the ID of its event: among the first fields of a sample, and among the last of any other.
    #[inline]
    fn id_offset(&self, record: RawRecord<'_>) -> usize {
        let is_sample = record.kind() == kind::SAMPLE;
        let size = record.0.len();
        match (is_sample, self.has(IDENTIFIER)) {
            (true, true) => RECORD_HEADER_SIZE,
            (true, false) => RECORD_HEADER_SIZE + self.size_of(IP | TID | TIME | ADDR),
            (false, true) => size.saturating_sub(8),
            (false, false) => size.saturating_sub(8 + self.size_of(STREAM_ID | CPU)),
        }
    }
}

/// All the events of a recording.
#[derive(Clone, Default)]
pub(crate) struct Events {
    pub list: Vec<Event>,
    /// An index into `list` for each ID that records carry. An event has one for each counter that perf opened.
    by_id: FxHashMap<u64, usize>,
}

impl Events {
    pub fn add(&mut self, attr: &[u8], ids: impl Iterator<Item = u64>) {
        self.by_id.extend(ids.map(|id| (id, self.list.len())));
        self.list.push(Event::parse(attr));
    }

    pub fn lowest_id(&self) -> Option<u64> {
        self.by_id.keys().min().copied()
    }

    pub fn with_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The first event that has the name of the one at `index`. perf makes one event for each of several cgroups,
    /// and those are one event to the user.
    pub fn first_namesake(&self, index: usize) -> usize {
        let name = &self.list[index].name;
        let first = self.list.iter().position(|event| event.name == *name);
        first.unwrap_or(index)
    }

    /// Whether samples hold addresses besides the one that was executing.
    pub fn have_stacks(&self) -> bool {
        self.list
            .iter()
            .any(|event| event.has(CALLCHAIN | BRANCH_STACK | STACK_USER))
    }

    /// Whether the kernel gives a time to each record that is no sample.
    pub fn have_timestamps(&self) -> bool {
        self.list
            .iter()
            .any(|event| event.has_trailer && event.has(TIME))
    }

    /// Whether they hold addresses outside their call chains.
    pub fn have_addresses_outside_call_chain(&self) -> bool {
        self.list
            .iter()
            .any(|event| event.has(BRANCH_STACK | REGS_USER | STACK_USER) || event.defers_chains)
    }

    /// Whether samples hold call chains for user space, which the kernel makes by following frame pointers.
    pub fn follow_frame_pointers(&self) -> bool {
        self.list
            .iter()
            .any(|event| event.has(CALLCHAIN) && !event.has(STACK_USER))
    }

    /// Whether samples hold a copy of the stack, to be unwound later.
    pub fn copy_stacks(&self) -> bool {
        self.list.iter().any(|event| event.has(STACK_USER))
    }

    /// Whether records may name other tasks than the one that was running.
    pub fn name_tasks(&self) -> bool {
        self.list.iter().any(|event| {
            let may_have_task_fields = match &event.named_tasks {
                Some(tasks) => !tasks.is_empty(),
                None => event.tracepoint.is_some(),
            };
            may_have_task_fields || event.reports_switches
        })
    }

    /// The event of a record, and its index. perf makes sure that all events have their IDs at the same place.
    #[inline]
    pub fn of(&self, record: RawRecord<'_>) -> Option<(usize, &Event)> {
        let first = self.list.first()?;
        if self.list.len() == 1 {
            return Some((0, first));
        }
        let id = self.id_of(record);
        let index = id.and_then(|id| self.with_id(id)).unwrap_or(0);
        Some((index, &self.list[index]))
    }

    /// The trailer for a record of ours. perf takes an ID of 0 for the first event's.
    pub fn trailer(&self, pid: u32, tid: u32, time: u64) -> Vec<u8> {
        let Some(first) = self.list.first() else {
            return Vec::new();
        };
        let mut trailer = Vec::new();
        if first.has(TID) {
            trailer.extend(pair(pid, tid).to_le_bytes());
        }
        if first.has(TIME) {
            trailer.extend(time.to_le_bytes());
        }
        trailer.resize(first.trailer_size(), 0);
        trailer
    }

    /// The field TID or TIME in the trailer of a record that is no sample.
    fn trailer_field(&self, record: RawRecord<'_>, field: u64) -> Option<u64> {
        let (_, event) = self.of(record)?;
        if !event.has_trailer || !event.has(field) {
            return None;
        }
        let mut offset = record.0.len().checked_sub(event.trailer_size())?;
        if field == TIME {
            offset += event.size_of(TID);
        }
        Fields(record.0).at(offset).u64()
    }

    pub fn pid_of(&self, record: RawRecord<'_>) -> Option<u32> {
        Some(self.trailer_field(record, TID)? as u32)
    }

    pub fn tid_of(&self, record: RawRecord<'_>) -> Option<u32> {
        Some((self.trailer_field(record, TID)? >> 32) as u32)
    }

    /// The timestamp of a record that is no sample. It is 0 for those that perf synthesized at the start.
    pub fn time_of(&self, record: RawRecord<'_>) -> u64 {
        self.trailer_field(record, TIME).unwrap_or(0)
    }

    /// The ID of the counter that a record is from, if it is one of the kernel's kinds and has that.
    pub fn id_of(&self, record: RawRecord<'_>) -> Option<u64> {
        let first = self.list.first()?;
        if record.kind() >= kind::HEADER_ATTR || !first.has(ID | IDENTIFIER) {
            return None;
        }
        Fields(record.0).at(first.id_offset(record)).u64()
    }

    /// Whether the kernel counts the records that it drops, so that perf can give their total at the end.
    pub fn count_losses(&self) -> bool {
        let lost = abi::PERF_FORMAT_LOST as u64;
        self.list.iter().all(|event| event.read_format & lost != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::{put_record, words};

    #[test]
    fn an_event_is_named_as_perf_would_name_it() {
        for (event_type, config, flags, name) in [
            (0, 0, 0, "cycles"),
            (0, 9, flag::EXCLUDE_USER, "ref-cycles:k"),
            (1, 0, flag::EXCLUDE_KERNEL, "cpu-clock:u"),
            (4, 0x1c2, 0, "event 4:0x1c2"),
        ] {
            let event = Event::parse(&words(&[event_type, config, 0, 0, 0, flags]));
            assert_eq!(event.name, name);
        }
    }

    #[test]
    fn a_trailer_has_the_fields_that_its_event_asks_for() {
        for (sample_type, flags, pid, tid, time) in [
            (TID | TIME | CPU, flag::SAMPLE_ID_ALL, Some(7), Some(8), 9),
            (TID, flag::SAMPLE_ID_ALL, Some(7), Some(8), 0),
            (TIME | ID, flag::SAMPLE_ID_ALL, None, None, 9),
            (TID | TIME, 0, None, None, 0),
        ] {
            let mut events = Events::default();
            events.add(&words(&[0, 0, 1, sample_type, 0, flags]), [].into_iter());
            let mut record = Vec::new();
            put_record(&mut record, kind::SWITCH, 0, &[&events.trailer(7, 8, 9)]);
            assert_eq!(events.pid_of(RawRecord(&record)), pid);
            assert_eq!(events.tid_of(RawRecord(&record)), tid);
            assert_eq!(events.time_of(RawRecord(&record)), time);
        }
    }
}
