//! One instance of V8. The main thread and each worker thread has its own, with its own heap, scripts and code.
//!
//! Nothing that is exported leads to an isolate, but each chunk of memory points to its `Heap`, which lies inside it:
//!
//! ```text
//! | roots: the maps ... the list of scripts ... | ... | Heap: ... the count of full collections ... |
//! ```

use super::counter::{Count, Counter};
use super::heap::{Heap, Object};
use super::layout::{HeapPointer, WORD};
use std::hash::{Hash, Hasher};

/// How far into a `Heap` its counts of collections may be.
const COUNTS_WITHIN: u64 = 2 << 10;
/// How far before a `Heap` the root for the list of scripts may be, and how far before that the first root.
const SCRIPTS_WITHIN: u64 = 64 << 10;
const ROOTS_WITHIN: u64 = 16 << 10;
/// A `WeakArrayList` has its capacity, and then these.
const LIST_LENGTH: u64 = 2 * WORD;
const LIST_ITEMS: u64 = 3 * WORD;
/// How many of the oldest scripts may have been collected, and not yet taken out of the list.
const MOST_DEAD_SCRIPTS: u64 = 64;

/// The address of the `Heap` that owns a chunk. It is garbage if the chunk is not V8's.
pub(super) fn owner_of(heap: &mut Heap<'_>, chunk: u64) -> Option<u64> {
    match heap.layout.release.heap_pointer {
        HeapPointer::InHeader(offset) => heap.word(chunk, offset),
        HeapPointer::InMetadata(offset) => {
            let metadata = heap.word(chunk, WORD)?;
            heap.word(metadata, offset)
        }
    }
}

#[derive(Clone)]
pub(super) struct Isolate {
    pub counter: Counter,
    /// The address of the root that holds its list of scripts.
    scripts: u64,
    /// The word that each instruction stream starts with.
    pub stream_map: u64,
    /// The words that free memory may start with, in order.
    pub free_maps: Vec<u64>,
}

impl Isolate {
    /// The isolate around the `Heap` at `addr`, if there is one.
    pub fn find(heap: &mut Heap<'_>, addr: u64) -> Option<Self> {
        let mut counter = words_from(addr, COUNTS_WITHIN).find_map(|at| Counter::at(heap, at))?;
        let scripts =
            words_before(addr, SCRIPTS_WITHIN).find(|&root| oldest_script(heap, root).is_some())?;
        let types = &heap.layout.types;
        let mut stream_map = None;
        let mut free_maps = Vec::new();
        for root in words_before(scripts, ROOTS_WITHIN) {
            let Some(map) = heap.typed_field(Object(root), 0, types.map) else {
                continue;
            };
            let kind = heap.type_of_instances(map)?;
            if kind == types.stream {
                stream_map = Some(map.tagged());
            } else if kind >= types.first_nonstring && !types.occupied.contains(&kind) {
                free_maps.push(map.tagged());
            }
        }
        if free_maps.is_empty() {
            return None;
        }
        free_maps.sort_unstable();
        counter.isolate = identity(heap, &counter, scripts)?;
        Some(Self {
            counter,
            scripts,
            stream_map: stream_map?,
            free_maps,
        })
    }

    /// Tells it from the isolates that have its addresses before or after it.
    pub fn id(&self) -> u64 {
        self.counter.isolate
    }

    /// Its count of full collections as it is now, or `None` if it has gone.
    pub fn collections(&self, heap: &mut Heap<'_>) -> Option<Count> {
        let count = self.counter.read(|addr| {
            heap.memory.forget(addr);
            heap.word(addr, 0)
        })?;
        (identity(heap, &self.counter, self.scripts)? == self.id()).then_some(count)
    }

    /// Its scripts, oldest first, as far as their list can be read.
    pub fn scripts(&self, heap: &mut Heap<'_>) -> Vec<Object> {
        let mut scripts = Vec::new();
        let Some((list, len)) = script_list(heap, self.scripts) else {
            return scripts;
        };
        for index in 0..len {
            let Some(item) = heap.word(list.0, LIST_ITEMS + WORD * index) else {
                break;
            };
            scripts.extend(Object::of_word(item));
        }
        scripts
    }
}

fn words_from(addr: u64, size: u64) -> impl Iterator<Item = u64> {
    (0..size / WORD).map(move |index| addr.wrapping_add(WORD * index))
}

/// The nearest comes first.
fn words_before(addr: u64, size: u64) -> impl Iterator<Item = u64> {
    (1..=size / WORD).map(move |index| addr.wrapping_sub(WORD * index))
}

/// A new worker often gets the addresses of one that has ended, but its heap lies in other, random places.
fn identity(heap: &mut Heap<'_>, counter: &Counter, scripts: u64) -> Option<u64> {
    let mut hasher = rustc_hash::FxHasher::default();
    counter.traits().hash(&mut hasher);
    hasher.write_u64(oldest_script(heap, scripts)?.0);
    Some(hasher.finish())
}

/// The weak list in a root, and its length.
fn script_list(heap: &mut Heap<'_>, root: u64) -> Option<(Object, u64)> {
    let list = heap.typed_field(Object(root), 0, heap.layout.types.weak_list)?;
    Some((list, heap.count(list, LIST_LENGTH)?))
}

/// `None` if the root holds no list of scripts.
fn oldest_script(heap: &mut Heap<'_>, root: u64) -> Option<Object> {
    let (list, len) = script_list(heap, root)?;
    let script = heap.layout.types.script;
    (0..len.min(MOST_DEAD_SCRIPTS))
        .find_map(|index| heap.typed_field(list, LIST_ITEMS + WORD * index, script))
}
