//! What a process has written to a file, but glibc still holds.
//!
//! V8 never flushes its jitdump, and the last function that it compiled is often the hottest.

use crate::addr::{Address, ProcessAddr, Span};
use crate::perfdata::Fields;
use crate::process::Process;
use crate::text::Name;

/// The symbol that heads glibc's list of streams.
pub(super) const STREAMS: &str = "_IO_list_all";
const MOST_STREAMS: usize = 64;
const MOST_BUFFERED: u64 = 4 << 20;

struct Stream {
    unwritten: Span<ProcessAddr>,
    next: u64,
    descriptor: u32,
}

/// The offsets are those of a 64-bit `FILE`, which is part of glibc's ABI.
fn stream(process: &Process, at: u64) -> Option<Stream> {
    let bytes = process.memory(Span::sized(ProcessAddr(at), 120)).ok()?;
    let word = |offset| Fields(&bytes).at(offset).u64();
    let unwritten = Span { start: ProcessAddr(word(32)?), end: ProcessAddr(word(40)?) };
    Some(Stream { unwritten, next: word(104)?, descriptor: word(112)? as u32 })
}

/// The buffer of the stream that writes to a file called `name`.
pub(super) fn unwritten(process: &Process, streams: ProcessAddr, name: &str) -> Option<Vec<u8>> {
    let first = Fields(&process.memory(Span::sized(streams, 8)).ok()?).u64()?;
    let with_stream = |at: u64| Some((at, stream(process, at)?));
    let all = std::iter::successors(with_stream(first), |(_, stream)| with_stream(stream.next)).take(MOST_STREAMS);
    let is_it = |path: Name| *crate::mapping::path_of(&path).base() == *name.as_bytes();
    let mut filled =
        all.filter(|(_, stream)| (1..=MOST_BUFFERED).contains(&stream.unwritten.end.since(stream.unwritten.start)));
    let (at, found) =
        filled.find(|(_, stream)| process.link(&format!("fd/{}", stream.descriptor)).is_some_and(is_it))?;
    let bytes = process.memory(found.unwritten).ok()?;
    (stream(process, at)?.unwritten == found.unwritten).then_some(bytes)
}
