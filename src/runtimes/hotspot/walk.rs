//! Walks the code cache, and says how it differs from the last walk.
//!
//! The cache is made of heaps, a heap is a row of blocks, and a block that is in use holds one code blob.
//! The JVM does not stop for us, so any field may be garbage. A name counts only if its method is in place both before
//! and after the name is read.

use super::layout::{Heaps, VmLayout};
use super::tables::Field;
use crate::base::limits;
use crate::base::text::printable;
use crate::runtimes::memory::{Memory, ReadPage};
use rustc_hash::FxHashMap;
use std::fmt::Write;
use std::ops::Range;

const MAX_HEAPS: u64 = 8;
const MAX_BLOCKS: usize = 1 << 20;
/// The plausible values of the logarithm of a segment's size.
const SEGMENT_BITS: Range<u64> = 4..16;
/// The plausible lengths of a block, in segments.
const BLOCK_LENGTHS: Range<u64> = 1..1 << 32;
/// A class file has 16 bits for the length of a name, and for an index into the constant pool.
const CLASS_FILE_LIMIT: u64 = 1 << 16;

/// The start of a walk's text if compiled code leaves no frame pointers.
pub(super) const NO_FRAME_POINTERS: &str = "! -XX:-PreserveFramePointer";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CodeBlob {
    /// Where its code starts and ends.
    start: u64,
    end: u64,
    /// The address of its block.
    block: u64,
    /// The address of its name.
    name: u64,
    method: Option<CompiledMethod>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CompiledMethod {
    compile_id: u64,
    /// The address of its `Method`.
    addr: u64,
}

/// Follows the code cache of one JVM.
pub(crate) struct Walker {
    layout: VmLayout,
    /// What the last walk listed, in order.
    listed: Vec<CodeBlob>,
}

impl Walker {
    /// `exports` are the addresses of [`super::EXPORTS`]. The error is the name of something that the JVM's tables lack.
    pub fn new(read: ReadPage<'_>, exports: [u64; 12]) -> Result<Self, String> {
        Ok(Self {
            layout: VmLayout::read(&mut Memory::new(read), exports)?,
            listed: Vec::new(),
        })
    }

    /// A line `- START` for each blob that has gone, and `+ START SIZE ID NAME` for each that has come.
    /// `None` if no code cache is there: not yet, or no longer.
    pub fn walk(&mut self, read: ReadPage<'_>) -> Option<String> {
        let mut walk = Walk {
            layout: &self.layout,
            memory: Memory::new(read),
            blob_names: FxHashMap::default(),
            blocks_left: MAX_BLOCKS,
        };
        let heaps = walk.heaps()?;
        let (mut kept, new): (Vec<_>, Vec<_>) = walk
            .blobs_in(&heaps)
            .into_iter()
            .partition(|blob| self.listed.binary_search(blob).is_ok());
        let mut added = walk.with_names(new);

        walk.memory.clear_cache();
        added.retain(|(blob, _)| walk.blob_in(blob.block) == Some(*blob));
        // A JVM that exits during a walk has not unloaded its methods.
        if walk.heaps()? != heaps || (kept.is_empty() && added.is_empty()) {
            return None;
        }

        let changes = self.describe_changes(&kept, &added);
        kept.extend(added.into_iter().map(|(blob, _)| blob));
        kept.sort_unstable();
        self.listed = kept;
        Some(changes)
    }

    fn describe_changes(&self, kept: &[CodeBlob], added: &[(CodeBlob, String)]) -> String {
        let mut text = String::new();
        if self.listed.is_empty() && !self.layout.keeps_frame_pointers {
            _ = writeln!(text, "{NO_FRAME_POINTERS}");
        }
        for blob in &self.listed {
            if kept.binary_search(blob).is_err() {
                _ = writeln!(text, "- {:x}", blob.start);
            }
        }
        for (blob, name) in added {
            let size = blob.end - blob.start;
            // In the log, 0 means code that is no method.
            let id = blob.method.map_or(0, |method| method.compile_id.max(1));
            _ = writeln!(text, "+ {:x} {size:x} {id:x} {name}", blob.start);
        }
        text
    }
}

struct Walk<'a> {
    layout: &'a VmLayout,
    memory: Memory<'a>,
    /// The string at each address that a blob has for its name. Most blobs share a few.
    blob_names: FxHashMap<u64, Option<String>>,
    blocks_left: usize,
}

impl Walk<'_> {
    fn read(&mut self, field: Field, object: u64) -> Option<u64> {
        field.of(object, &mut self.memory)
    }

    fn heaps(&mut self) -> Option<Vec<u64>> {
        match self.layout.heaps {
            Heaps::One(heap) => Some(vec![heap.static_value(&mut self.memory)?]),
            Heaps::Several { array, len, items } => {
                let array = array.static_value(&mut self.memory)?;
                let len = self.read(len, array)?;
                let items = self.read(items, array)?;
                (0..len.min(MAX_HEAPS))
                    .map(|index| self.memory.word(items.wrapping_add(8 * index)))
                    .collect()
            }
        }
    }

    /// The blobs of these heaps in address order, without any that overlaps the one before.
    fn blobs_in(&mut self, heaps: &[u64]) -> Vec<CodeBlob> {
        let mut blobs = Vec::new();
        for &heap in heaps {
            self.add_blobs_of_heap(heap, &mut blobs);
        }
        blobs.sort_unstable();
        blobs.dedup_by(|next, kept| next.start < kept.end);
        blobs
    }

    /// Adds the blobs of a heap, as far as its blocks hold together.
    fn add_blobs_of_heap(&mut self, heap: u64, blobs: &mut Vec<CodeBlob>) -> Option<()> {
        let layout = self.layout;
        let space = heap.wrapping_add(layout.heap_memory.at);
        let mut block = self.read(layout.low, space)?;
        let heap_end = self.read(layout.high, space)?;
        let segment_bits = self.read(layout.segment_bits, heap)?;
        if !SEGMENT_BITS.contains(&segment_bits) {
            return None;
        }
        loop {
            self.blocks_left = self.blocks_left.checked_sub(1)?;
            let length = self.read(layout.block_length, block)?;
            if !BLOCK_LENGTHS.contains(&length) {
                return None;
            }
            let block_end = block.checked_add(length << segment_bits)?;
            if block_end > heap_end {
                return None;
            }
            if let Some(blob) = self.blob_in(block)
                && blob.end <= block_end
            {
                blobs.push(blob);
            }
            block = block_end;
        }
    }

    /// `None` if the block is free, or its blob makes no sense.
    fn blob_in(&mut self, block: u64) -> Option<CodeBlob> {
        let layout = self.layout;
        let blob = block.checked_add(layout.block_size)?;
        if self.read(layout.block_used, block)? != 1 {
            return None;
        }
        let name = self.read(layout.blob_name, blob)?;
        let start = self.code_address(layout.code_start, blob)?;
        let end = self.code_address(layout.code_end, blob)?;
        if start <= blob || end <= start {
            return None;
        }
        let mut method = None;
        if self.blob_name(name)?.ends_with("nmethod") {
            method = Some(CompiledMethod {
                compile_id: self.read(layout.compile_id, blob)?,
                addr: self.read(layout.method, blob)?,
            });
        }
        Some(CodeBlob {
            start,
            end,
            block,
            name,
            method,
        })
    }

    /// Some versions of the JVM keep an address in the field, and others an offset from the blob.
    fn code_address(&mut self, field: Field, blob: u64) -> Option<u64> {
        let value = self.read(field, blob)?;
        if value < blob {
            Some(blob.saturating_add(value))
        } else {
            Some(value)
        }
    }

    fn blob_name(&mut self, addr: u64) -> Option<&str> {
        let name = self.blob_names.entry(addr);
        name.or_insert_with(|| self.memory.string(addr)).as_deref()
    }

    /// The blobs whose names can be read, until those names have reached the limit on their total size.
    fn with_names(&mut self, blobs: Vec<CodeBlob>) -> Vec<(CodeBlob, String)> {
        let mut named = Vec::new();
        let mut total_size = 0;
        for blob in blobs {
            if total_size >= limits::WALKED_NAMES {
                break;
            }
            if let Some(name) = self.name_of(&blob) {
                total_size += name.len();
                named.push((blob, name));
            }
        }
        named
    }

    fn name_of(&mut self, blob: &CodeBlob) -> Option<String> {
        if let Some(method) = blob.method {
            return self.method_name(method.addr);
        }
        let name = self.blob_name(blob.name)?;
        if name.is_empty() {
            return None;
        }
        Some(name.to_owned())
    }

    /// A name like `java/lang/String.indexOf(I)I`.
    fn method_name(&mut self, method: u64) -> Option<String> {
        let layout = self.layout;
        let const_method = self.read(layout.const_method, method)?;
        let pool = self.read(layout.pool, const_method)?;
        let holder = self.read(layout.pool_holder, pool)?;
        let class = self.read(layout.class_name, holder)?;
        let pool_length = self.read(layout.pool_length, pool)?;
        let name_index = self.read(layout.name_index, const_method)?;
        let name = self.pool_entry(pool, pool_length, name_index)?;
        let signature_index = self.read(layout.signature_index, const_method)?;
        let signature = self.pool_entry(pool, pool_length, signature_index)?;

        let class = self.symbol(class)?;
        let name = self.symbol(name)?;
        let signature = self.symbol(signature)?;
        if !signature.starts_with('(') || class.contains('.') || name.contains(['.', '/']) {
            return None;
        }
        Some(format!("{class}.{name}{signature}"))
    }

    /// The pointer in one slot of a constant pool. The slots follow the `ConstantPool` itself.
    fn pool_entry(&mut self, pool: u64, pool_length: u64, index: u64) -> Option<u64> {
        if index >= pool_length.min(CLASS_FILE_LIMIT) {
            return None;
        }
        let slots = pool.wrapping_add(self.layout.pool_size);
        let entry = self.memory.word(slots.wrapping_add(8 * index))?;
        // Some versions keep a flag in a slot's lowest bit.
        Some(entry & !1)
    }

    /// The text of the `Symbol` at `addr`.
    fn symbol(&mut self, addr: u64) -> Option<String> {
        let len = self.read(self.layout.symbol_length, addr)?;
        if !(1..CLASS_FILE_LIMIT).contains(&len) {
            return None;
        }
        let mut bytes = vec![0; len as usize];
        let body = addr.wrapping_add(self.layout.symbol_body.at);
        self.memory.fill(body, &mut bytes)?;
        if bytes.contains(&0) {
            return None;
        }
        Some(printable(&bytes).into_owned())
    }
}
