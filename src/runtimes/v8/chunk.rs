//! Finds the instruction streams in one chunk of executable memory.
//!
//! A chunk cannot be read object by object, since the part that V8 is allocating from has no header. So it is searched
//! for the words that objects start with. V8 does not wipe what it frees, so some of those are dead code's.
//!
//! Dead code does no harm while it is whole, since nothing runs at its addresses. Once other code has been put inside
//! it, it must not be taken for the owner of those addresses. That always leaves the start of a later object within
//! it. So each stream comes with the room that it has, up to the next start.

use super::heap::{Heap, Object, small_integer};
use super::isolate::Isolate;
use super::layout::WORD;
use crate::base::addr::PAGE;

/// V8 takes memory in chunks that are aligned to this size. Only one with a single large object is larger.
pub(crate) const CHUNK_SIZE: u64 = 256 << 10;
/// Each object in executable memory starts at a multiple of this.
const ALIGNMENT: usize = 16;

/// What seems to be an `InstructionStream`.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub object: Object,
    /// The `Code` that its header points to.
    pub code: Object,
    /// If it reaches beyond this address, it has been written over.
    pub limit: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    /// A stream, with the word after its map.
    Stream(u64),
    /// Free memory, with the word after its map.
    Free(u64),
    /// A page that cannot be read, and so may hold anything.
    Unreadable,
}

/// The streams that start in a chunk, without those that lie in free memory.
pub(super) fn streams_in(heap: &mut Heap<'_>, isolate: &Isolate, chunk: u64) -> Vec<Stream> {
    let starts = starts_in(heap, isolate, chunk);
    let mut streams = Vec::new();
    let mut free_until = 0;
    for (index, &(addr, start)) in starts.iter().enumerate() {
        if addr < free_until {
            continue;
        }
        match start {
            Start::Stream(word) => {
                if let Some(code) = Object::of_word(word) {
                    streams.push(Stream {
                        object: Object(addr),
                        code,
                        limit: starts.get(index + 1).map_or(u64::MAX, |(next, _)| *next),
                    });
                }
            }
            Start::Free(word) => {
                let units = small_integer(word).unwrap_or(0).max(0) as u64;
                let size = units * heap.layout.release.free_size_unit;
                if addr - chunk + size <= CHUNK_SIZE {
                    free_until = addr.saturating_add(size);
                }
            }
            Start::Unreadable => {}
        }
    }
    streams
}

/// Each place at which an object starts or has started, in order.
fn starts_in(heap: &mut Heap<'_>, isolate: &Isolate, chunk: u64) -> Vec<(u64, Start)> {
    let lowest_free_map = isolate.free_maps.first().copied().unwrap_or(0);
    let highest_free_map = isolate.free_maps.last().copied().unwrap_or(0);
    let mut starts = Vec::new();
    for page in (chunk..chunk.saturating_add(CHUNK_SIZE)).step_by(PAGE as usize) {
        let Some(bytes) = heap.memory.rest_of_page(page) else {
            starts.push((page, Start::Unreadable));
            continue;
        };
        for (index, &slot) in bytes.as_chunks::<ALIGNMENT>().0.iter().enumerate() {
            let words = u128::from_le_bytes(slot);
            let map = words as u64;
            let next = (words >> (8 * WORD)) as u64;
            let start = if map == isolate.stream_map {
                Start::Stream(next)
            } else if map >= lowest_free_map
                && map <= highest_free_map
                && isolate.free_maps.binary_search(&map).is_ok()
            {
                Start::Free(next)
            } else {
                continue;
            };
            starts.push((page + (index * ALIGNMENT) as u64, start));
        }
    }
    starts
}
