//! Walks the code cache, and says how it differs from the last walk.
//!
//! The JVM does not stop for us. A name counts only if its method is in place both before and after it is read.

use super::layout::{Heaps, Layout};
use super::memory::{Memory, ReadPage};
use crate::limits;
use crate::text::printable;
use rustc_hash::FxHashMap;
use std::fmt::Write;

const MOST_HEAPS: u64 = 8;
const MOST_BLOCKS: usize = 1 << 20;
/// The start of a walk's text if compiled code leaves no frame pointers.
pub(super) const NO_FRAME_POINTERS: &str = "! -XX:-PreserveFramePointer";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Blob {
    start: u64,
    end: u64,
    block: u64,
    /// The address of its name.
    name: u64,
    /// For a compiled method, the number of its compilation and the address of its `Method`.
    method: Option<(u64, u64)>,
}

pub(crate) struct Walker {
    layout: Layout,
    /// What the last walk listed, in order.
    listed: Vec<Blob>,
}

struct Walk<'a> {
    layout: &'a Layout,
    memory: Memory<'a>,
    names: FxHashMap<u64, Option<String>>,
}

impl Walk<'_> {
    fn heaps(&mut self) -> Option<Vec<u64>> {
        let memory = &mut self.memory;
        match self.layout.heaps {
            Heaps::One(heap) => Some(vec![heap.of(0, memory)?]),
            Heaps::Several { array, len, items } => {
                let array = array.of(0, memory)?;
                let (len, items) = (len.of(array, memory)?, items.of(array, memory)?);
                (0..len.min(MOST_HEAPS)).map(|index| memory.word(items.wrapping_add(8 * index))).collect()
            }
        }
    }

    /// Adds the blobs of a heap, as far as its blocks hold together.
    fn heap(&mut self, heap: u64, budget: &mut std::ops::Range<usize>, blobs: &mut Vec<Blob>) -> Option<()> {
        let (layout, space) = (self.layout, heap.wrapping_add(self.layout.heap_memory.at));
        let (mut block, high) = (layout.low.of(space, &mut self.memory)?, layout.high.of(space, &mut self.memory)?);
        let bits = layout.segment_bits.of(heap, &mut self.memory).filter(|bits| (4..16).contains(bits))?;
        loop {
            budget.next()?;
            let length =
                layout.block_length.of(block, &mut self.memory).filter(|length| (1..1 << 32).contains(length))?;
            let end = block.checked_add(length << bits).filter(|&end| end <= high)?;
            blobs.extend(self.blob(block).filter(|blob| blob.end <= end));
            block = end;
        }
    }

    fn blob(&mut self, block: u64) -> Option<Blob> {
        let (layout, memory, blob) = (self.layout, &mut self.memory, block.checked_add(self.layout.block_size)?);
        layout.block_used.of(block, memory).filter(|&used| used == 1)?;
        let name = layout.blob_name.of(blob, memory)?;
        let [start, end] = layout
            .code
            .map(|field| field.of(blob, memory).map(|at| if at < blob { blob.saturating_add(at) } else { at }));
        let (start, end) = start.zip(end).filter(|&(start, end)| blob < start && start < end)?;
        let is_method = self.names.entry(name).or_insert_with(|| memory.string(name)).as_ref()?.ends_with("nmethod");
        let method =
            if is_method { Some((layout.compile_id.of(blob, memory)?, layout.method.of(blob, memory)?)) } else { None };
        Some(Blob { start, end, block, name, method })
    }

    fn symbol(&mut self, addr: u64) -> Option<String> {
        let mut bytes = vec![
            0;
            self.layout.symbol_length.of(addr, &mut self.memory).filter(|len| (1..1 << 16).contains(len))?
                as usize
        ];
        self.memory.fill(addr.wrapping_add(self.layout.symbol_body.at), &mut bytes)?;
        (!bytes.contains(&0)).then(|| printable(&bytes).into_owned())
    }

    /// `java/lang/String.indexOf(I)I`, or the name of other code.
    fn name(&mut self, blob: &Blob) -> Option<String> {
        let Some((_, method)) = blob.method else {
            return self.names.get(&blob.name)?.clone().filter(|name| !name.is_empty());
        };
        let (layout, memory) = (self.layout, &mut self.memory);
        let constant = layout.const_method.of(method, memory)?;
        let pool = layout.pool.of(constant, memory)?;
        let (class, slots) =
            (layout.class_name.of(layout.pool_holder.of(pool, memory)?, memory)?, layout.pool_length.of(pool, memory)?);
        let [name, signature] = [layout.name_index, layout.signature_index].map(|index| {
            let index = index.of(constant, memory).filter(|&index| index < slots.min(1 << 16))?;
            // Some versions keep a flag in a slot's lowest bit.
            Some(memory.word(pool.wrapping_add(layout.pool_size).wrapping_add(8 * index))? & !1)
        });
        let (class, name, signature) = (self.symbol(class)?, self.symbol(name?)?, self.symbol(signature?)?);
        (signature.starts_with('(') && !class.contains('.') && !name.contains(['.', '/']))
            .then(|| format!("{class}.{name}{signature}"))
    }
}

impl Walker {
    /// `exports` are the addresses of [`super::EXPORTS`]. The error is the name of something that the JVM's tables lack.
    pub fn new(read: ReadPage<'_>, exports: [u64; 12]) -> Result<Self, String> {
        Ok(Self { layout: Layout::read(&mut Memory::new(read), exports)?, listed: Vec::new() })
    }

    /// A line `- START` for each blob that has gone, and `+ START SIZE ID NAME` for each that has come.
    /// `None` if no code cache is there: not yet, or no longer.
    pub fn walk(&mut self, read: ReadPage<'_>) -> Option<String> {
        let mut walk = Walk { layout: &self.layout, memory: Memory::new(read), names: FxHashMap::default() };
        let (mut blobs, mut budget, heaps) = (Vec::new(), 0..MOST_BLOCKS, walk.heaps()?);
        heaps.iter().for_each(|&heap| _ = walk.heap(heap, &mut budget, &mut blobs));
        blobs.sort_unstable();
        blobs.dedup_by(|next, kept| next.start < kept.end);
        let (mut listed, new): (Vec<_>, Vec<_>) =
            blobs.into_iter().partition(|blob| self.listed.binary_search(blob).is_ok());
        let mut size = 0;
        let named = new.into_iter().filter_map(|blob| {
            Some((blob, (size < limits::JVM_NAMES).then(|| walk.name(&blob))?.inspect(|name| size += name.len())?))
        });
        let mut named: Vec<_> = named.collect();
        walk.memory.forget();
        named.retain(|(blob, _)| walk.blob(blob.block) == Some(*blob));
        // A JVM that exits during a walk has not unloaded its methods.
        (walk.heaps()? == heaps && listed.len() + named.len() > 0).then_some(())?;
        let mut text = String::new();
        if self.listed.is_empty() && !self.layout.keeps_frame_pointers {
            _ = writeln!(text, "{NO_FRAME_POINTERS}");
        }
        self.listed
            .iter()
            .filter(|blob| listed.binary_search(blob).is_err())
            .for_each(|blob| _ = writeln!(text, "- {:x}", blob.start));
        for (blob, name) in named {
            _ = writeln!(
                text,
                "+ {:x} {:x} {:x} {name}",
                blob.start,
                blob.end - blob.start,
                blob.method.map_or(0, |(id, _)| id.max(1))
            );
            listed.push(blob);
        }
        listed.sort_unstable();
        self.listed = listed;
        Some(text)
    }
}
