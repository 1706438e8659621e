//! Finds the records of a jitdump that put code at an address, also in a file that is damaged or still growing.

use super::lines::BiasVotes;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::Pid;
use crate::base::limits;
use crate::base::text::until_nul;
use crate::perfdata::Fields;
use crate::runtimes::load::{ByteRange, ListedFunction, byte_range};
use crate::sys::blob::Blob;
use rustc_hash::FxHashMap;
use std::mem;

const MAGIC: [u8; 4] = *b"DTiJ";
pub(super) const HEADER_SIZE: usize = 40;

/// The offsets of the fields of the file's header.
mod header {
    pub const TOTAL_SIZE: usize = 8;
    pub const PADDING: usize = 16;
    pub const PID: usize = 20;
    pub const FLAGS: usize = 32;
}

const JITDUMP_FLAGS_ARCH_TIMESTAMP: u64 = 1;
const V8_PADDING: u32 = 0xdead_beef;

/// A record starts with its type, its size and its timestamp.
const RECORD_HEADER_SIZE: usize = 16;
/// The size of a load record without its name and its code.
const LOAD_FIXED_SIZE: u64 = 56;

const JIT_CODE_LOAD: u32 = 0;
const JIT_CODE_MOVE: u32 = 1;
const JIT_CODE_DEBUG_INFO: u32 = 2;
const JIT_CODE_UNWINDING_INFO: u32 = 4;

/// Whether `bytes` start as a jitdump does.
pub(crate) fn is_one(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC)
}

/// The process that created `file`, by the pid that it knows itself by. `None` unless the file is a jitdump.
pub(crate) fn writer(file: &Blob) -> Option<Pid> {
    let start = file.read(0, HEADER_SIZE as u64).ok()?;
    if !is_one(&start) {
        return None;
    }
    Fields(&start).at(header::PID).u32()
}

/// Whether its timestamps are by the processor's cycle counter, and not by CLOCK_MONOTONIC.
pub(super) fn counts_cycles(dump: &[u8]) -> bool {
    let flags = Fields(dump).at(header::FLAGS).u64().unwrap_or(0);
    flags & JITDUMP_FLAGS_ARCH_TIMESTAMP != 0
}

/// V8 can be told by the padding in its header.
pub(super) fn is_from_v8(dump: &[u8]) -> bool {
    Fields(dump).at(header::PADDING).u32() == Some(V8_PADDING)
}

/// A record that loads or moves a function.
pub(super) struct CodeRecord {
    pub function: ListedFunction,
    /// By the writer's clock.
    pub timestamp: i64,
    /// The offset at which the record ends.
    pub end: usize,
    /// Whether it has another pid than the file's header.
    pub is_by_child: bool,
}

#[derive(Default)]
pub(super) struct ParsedDump {
    /// In the order of the file, up to its last whole record.
    pub records: Vec<CodeRecord>,
    /// The first thing that is wrong with the file, if anything is.
    pub damage: Option<String>,
}

struct RecordHeader {
    /// The record's offset in the file.
    start: usize,
    kind: u32,
    size: usize,
    timestamp: i64,
}

impl RecordHeader {
    fn read(dump: &[u8], start: usize) -> Option<Self> {
        let mut fields = Fields(dump).at(start);
        Some(Self {
            start,
            kind: fields.u32()?,
            size: fields.u32()? as usize,
            timestamp: fields.u64()? as i64,
        })
    }

    fn end(&self) -> usize {
        self.start + self.size
    }

    fn has_plausible_size(&self) -> bool {
        (RECORD_HEADER_SIZE..=limits::JIT_RECORD).contains(&self.size)
    }

    /// `None` if its size is implausible, or runs past the end of the file.
    fn body<'a>(&self, dump: &'a [u8]) -> Option<Fields<'a>> {
        if !self.has_plausible_size() {
            return None;
        }
        let body = dump.get(self.start + RECORD_HEADER_SIZE..self.end())?;
        Some(Fields(body))
    }

    fn body_range(&self) -> ByteRange {
        let start = self.start + RECORD_HEADER_SIZE;
        byte_range(start, self.size - RECORD_HEADER_SIZE)
    }
}

pub(super) fn parse(dump: &[u8]) -> ParsedDump {
    let header_size = Fields(dump).at(header::TOTAL_SIZE).u32();
    let pid = Fields(dump).at(header::PID).u32();
    let (Some(header_size), Some(pid)) = (header_size, pid) else {
        return ParsedDump::default();
    };
    if !is_one(dump) || (header_size as usize) < HEADER_SIZE {
        return ParsedDump {
            records: Vec::new(),
            damage: Some("it does not start as a little-endian jitdump does".into()),
        };
    }

    let mut parser = DumpParser {
        pid,
        ..DumpParser::default()
    };
    let mut damage = None;
    let mut at = header_size as usize;
    while let Some(record) = RecordHeader::read(dump, at) {
        let body = record.body(dump);
        if let Some(body) = body
            && parser.add(&record, body).is_some()
        {
            at = record.end();
            continue;
        }
        // Each child of CPython 3.13 writes the parent's buffer again, so sound records may follow a damaged one.
        let next = find_next_load(dump, at, pid);
        parser.next_unwinding = ByteRange::default();
        let is_being_written = record.has_plausible_size() && body.is_none() && next.is_none();
        if !is_being_written && damage.is_none() {
            let size = record.size;
            damage = Some(format!(
                "the record at byte {at} has a size of {size}, which does not fit it"
            ));
        }
        at = next.unwrap_or(dump.len());
    }
    let line_bias = parser.bias_votes.bias(dump);
    for record in &mut parser.records {
        record.function.line_bias = line_bias;
    }
    ParsedDump {
        records: parser.records,
        damage,
    }
}

#[derive(Default)]
struct DumpParser {
    /// The process that created the file.
    pid: u32,
    records: Vec<CodeRecord>,
    /// Where in `records` each function was loaded, by the number that the runtime gave it.
    by_code_index: FxHashMap<u64, usize>,
    /// The source lines of functions that are yet to be loaded, by their addresses.
    pending_lines: FxHashMap<u64, ByteRange>,
    bias_votes: BiasVotes,
    /// The unwind table of the next function that is loaded.
    next_unwinding: ByteRange,
}

impl DumpParser {
    /// `None` if the body is too short for its content.
    fn add(&mut self, record: &RecordHeader, mut body: Fields<'_>) -> Option<()> {
        match record.kind {
            JIT_CODE_LOAD => self.add_load(record, body)?,
            JIT_CODE_MOVE => self.add_move(record, body)?,
            JIT_CODE_DEBUG_INFO => {
                self.bias_votes.add(body);
                let addr = body.u64()?;
                self.pending_lines.insert(addr, record.body_range());
            }
            JIT_CODE_UNWINDING_INFO => self.next_unwinding = record.body_range(),
            _ => {}
        }
        Some(())
    }

    fn add_load(&mut self, record: &RecordHeader, mut body: Fields<'_>) -> Option<()> {
        let unwinding = mem::take(&mut self.next_unwinding);
        let pid = body.u32()?;
        let _tid = body.u32()?;
        let _vma = body.u64()?;
        let addr = body.u64()?;
        let code_size = body.u64()?;
        let code_index = body.u64()?;

        // The name, its NUL and the code follow.
        let name_start = record.end() - body.0.len();
        let name_len = until_nul(body.0).len();
        body.take(code_size.checked_add(name_len as u64 + 1)?)?;

        let function = ListedFunction {
            span: Span::sized(ProcessAddr(addr), code_size),
            text: 0,
            name: byte_range(name_start, name_len),
            code: byte_range(name_start + name_len + 1, code_size as usize),
            lines: self.pending_lines.remove(&addr).unwrap_or_default(),
            line_bias: 0,
            unwinding,
        };
        // A forked child may go on writing to its parent's file.
        let is_by_child = pid != self.pid;
        if !is_by_child {
            self.by_code_index.insert(code_index, self.records.len());
        }
        self.push(record, function, is_by_child);
        Some(())
    }

    fn add_move(&mut self, record: &RecordHeader, mut body: Fields<'_>) -> Option<()> {
        let _pid_and_tid = body.u64()?;
        let _vma = body.u64()?;
        let _old_addr = body.u64()?;
        let new_addr = body.u64()?;
        let code_size = body.u64()?;
        let code_index = body.u64()?;
        if let Some(&loaded) = self.by_code_index.get(&code_index) {
            let mut function = self.records[loaded].function.clone();
            function.span = Span::sized(ProcessAddr(new_addr), code_size);
            self.push(record, function, false);
        }
        Some(())
    }

    fn push(&mut self, record: &RecordHeader, function: ListedFunction, is_by_child: bool) {
        self.records.push(CodeRecord {
            function,
            timestamp: record.timestamp,
            end: record.end(),
            is_by_child,
        });
    }
}

/// The offset of the first record after `damaged` that surely loads code for `pid`.
fn find_next_load(dump: &[u8], damaged: usize, pid: u32) -> Option<usize> {
    // The pid is the first field after a record's header.
    let first = damaged + 1;
    let pid = pid.to_le_bytes();
    memchr::memmem::find_iter(dump.get(first + RECORD_HEADER_SIZE..)?, &pid)
        .map(|distance| first + distance)
        .find(|&start| looks_like_load(Fields(dump).at(start)))
}

fn looks_like_load(record: Fields<'_>) -> bool {
    let word_at = |offset| record.at(offset).u64().unwrap_or(0);
    let kind = word_at(0) as u32;
    let size = word_at(0) >> 32;
    let vma = word_at(24);
    let addr = word_at(32);
    let code_size = word_at(40);
    let Some(name_size) = size.checked_sub(code_size.saturating_add(LOAD_FIXED_SIZE)) else {
        return false;
    };
    kind == JIT_CODE_LOAD
        && vma == addr
        && addr != 0
        && (2..limits::NAME as u64).contains(&name_size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtimes::tests::{dump, load, moved};

    #[test]
    fn a_torn_end_is_no_damage_and_records_after_damage_are_found() {
        let first = load(1, 0x100, "a", 1);
        let second = load(2, 0x200, "b", 2);
        let torn = second[..30].to_vec();
        for (rest, addrs, is_damaged) in [
            (vec![moved(2, 0x300, 1)], &[0x100, 0x300][..], false),
            (vec![moved(2, 0x300, 9)], &[0x100], false),
            (vec![torn], &[0x100], false),
            (vec![vec![0; 21]], &[0x100], true),
            (vec![vec![0; 21], second], &[0x100, 0x200], true),
        ] {
            let parsed = parse(&dump(&[first.clone(), rest.concat()]));
            let records = parsed.records.iter();
            let found: Vec<_> = records.map(|record| record.function.span.start.0).collect();
            assert_eq!(found, addrs);
            assert_eq!(parsed.damage.is_some(), is_damaged, "{addrs:?}");
        }
    }
}
