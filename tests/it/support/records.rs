//! Builds recordings record by record, for hardware and kernels that a test cannot count on.
//!
//! The numbers are those of `linux/perf_event.h` and of perf's own file format.

/// The types of records.
pub mod kind {
    pub const MMAP: u64 = 1;
    pub const SAMPLE: u64 = 9;
    pub const MMAP2: u64 = 10;
    pub const CALLCHAIN_DEFERRED: u64 = 22;
    pub const HEADER_ATTR: u64 = 64;
    pub const TRACING_DATA: u64 = 66;
    pub const EVENT_UPDATE: u64 = 78;
    pub const HEADER_FEATURE: u64 = 80;
}

/// The bits of a record's `misc` field.
pub mod misc {
    pub const KERNEL: u64 = 1;
    pub const USER: u64 = 2;
    pub const MMAP_BUILD_ID: u64 = 1 << 14;
}

/// The bits of an event's `sample_type`.
pub mod field {
    pub const IP: u64 = 1;
    pub const TID: u64 = 2;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
}

/// The markers in a call chain that say where the addresses after them are.
pub mod context {
    pub const KERNEL: u64 = -128i64 as u64;
    pub const USER: u64 = -512i64 as u64;
    pub const USER_DEFERRED: u64 = -640i64 as u64;
}

/// The offsets of fields in the header of a perf.data file.
pub mod header {
    pub const DATA_OFFSET: usize = 40;
    pub const DATA_SIZE: usize = 48;
    pub const FEATURES: usize = 72;
}

/// The `pid` and `tid` fields for a thread of process 7, which is the only one in these recordings.
pub const fn thread(tid: u64) -> u64 {
    7 | tid << 32
}

pub const MAIN_THREAD: u64 = thread(7);

pub fn words(values: &[u64]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

/// The offset or size that a file has at byte `at`.
pub fn word_at(file: &[u8], at: usize) -> usize {
    u64::from_le_bytes(file[at..at + 8].try_into().unwrap()) as usize
}

/// The start of a recording in pipe mode: the magic, and the header's size.
pub fn pipe_header() -> Vec<u8> {
    [&b"PERFILE2"[..], &words(&[16])].concat()
}

pub fn record(kind: u64, misc: u64, body: Vec<u8>) -> Vec<u8> {
    let size = 8 + body.len() as u64;
    [words(&[kind | misc << 32 | size << 48]), body].concat()
}

/// Maps one page of a file whose build ID is twenty bytes of 0x11. `path` must be padded with NULs already.
pub fn mmap_with_build_id(start: u64, offset: u64, path: &[u8]) -> Vec<u8> {
    let place = words(&[MAIN_THREAD, start, 0x1000, offset]);
    let id_size = [20, 0, 0, 0];
    let read_and_execute = words(&[5]);
    let body = [&place[..], &id_size, &[0x11; 20], &read_and_execute, path].concat();
    record(kind::MMAP2, misc::USER | misc::MMAP_BUILD_ID, body)
}
