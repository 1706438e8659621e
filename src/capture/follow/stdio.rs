//! What a process has written to a file, but glibc still holds.
//!
//! V8 never flushes its jitdump, and the last function that it compiled is often the hottest.

use crate::base::addr::{Address, ProcessAddr, Span};
use crate::base::mapping::path_of;
use crate::capture::scan::ProcessScan;
use crate::perfdata::Fields;
use crate::proc::Process;

/// The symbol that heads glibc's list of streams.
const STREAMS: &str = "_IO_list_all";
const MOST_STREAMS: usize = 64;
const MOST_BUFFERED: u64 = 4 << 20;

/// What we need of a `FILE`.
struct Stream {
    unwritten: Span<ProcessAddr>,
    next: ProcessAddr,
    descriptor: u32,
}

impl Stream {
    /// The offsets are those of a 64-bit `FILE`, which is part of glibc's ABI.
    fn read(process: &Process, addr: ProcessAddr) -> Option<Self> {
        let bytes = process.memory(Span::sized(addr, 120)).ok()?;
        let word = |offset| Fields(&bytes).at(offset).u64();
        let write_base = word(32)?;
        let write_ptr = word(40)?;
        let chain = word(104)?;
        let fileno = word(112)?;
        Some(Self {
            unwritten: Span {
                start: ProcessAddr(write_base),
                end: ProcessAddr(write_ptr),
            },
            next: ProcessAddr(chain),
            descriptor: fileno as u32,
        })
    }

    fn has_unwritten(&self) -> bool {
        (1..=MOST_BUFFERED).contains(&self.unwritten.end.since(self.unwritten.start))
    }

    fn writes_to(&self, process: &Process, name: &str) -> bool {
        let path = process.link(&format!("fd/{}", self.descriptor));
        path.is_some_and(|path| *path_of(&path).base() == *name.as_bytes())
    }
}

/// The address of the head of the process's list of streams.
pub(super) fn streams_of(scan: &ProcessScan) -> Option<ProcessAddr> {
    let [addr] = scan.library("libc.so")?.variables([STREAMS])?;
    Some(ProcessAddr(addr))
}

/// What a stream had in its buffer.
pub(super) struct Buffer {
    pub bytes: Vec<u8>,
    /// The position of its descriptor afterwards. The kernel moves that only when a write is complete.
    pub position: u64,
}

/// The buffer of the stream that writes to a file called `name`.
pub(super) fn unwritten(process: &Process, streams: ProcessAddr, name: &str) -> Option<Buffer> {
    let head = process.memory(Span::sized(streams, 8)).ok()?;
    let mut addr = ProcessAddr(Fields(&head).u64()?);
    for _ in 0..MOST_STREAMS {
        let stream = Stream::read(process, addr)?;
        if stream.has_unwritten() && stream.writes_to(process, name) {
            let bytes = process.memory(stream.unwritten).ok()?;
            // The process keeps running, so the bytes count only if the stream is the same afterwards.
            let is_unchanged = Stream::read(process, addr)?.unwritten == stream.unwritten;
            let position = process.position_of(stream.descriptor)?;
            return is_unchanged.then_some(Buffer { bytes, position });
        }
        addr = stream.next;
    }
    None
}
