//! Where this JVM keeps the fields that a walk of its code cache reads.

use super::tables::{EXPORTS, Field, VmTables};
use crate::runtimes::memory::Memory;

/// JDK 8 has one code heap, and later versions have a growable array of them.
pub(super) enum Heaps {
    One(Field),
    Several {
        array: Field,
        len: Field,
        items: Field,
    },
}

/// The fields and sizes that a walk needs. [`VmLayout::read`] has the name of each in HotSpot.
pub(super) struct VmLayout {
    pub heaps: Heaps,
    pub heap_memory: Field,
    pub low: Field,
    pub high: Field,
    pub segment_bits: Field,
    pub block_size: u64,
    pub block_length: Field,
    pub block_used: Field,
    pub blob_name: Field,
    /// Where a blob's code starts and ends: addresses, or offsets from the blob.
    pub code_start: Field,
    pub code_end: Field,
    pub compile_id: Field,
    pub method: Field,
    pub const_method: Field,
    pub pool: Field,
    pub name_index: Field,
    pub signature_index: Field,
    pub pool_size: u64,
    pub pool_length: Field,
    pub pool_holder: Field,
    pub class_name: Field,
    pub symbol_length: Field,
    pub symbol_body: Field,
    pub keeps_frame_pointers: bool,
}

impl VmLayout {
    /// The error is the name of something that the tables lack.
    pub fn read(memory: &mut Memory<'_>, exports: [u64; 12]) -> Result<Self, String> {
        let tables = VmTables::read(memory, exports).ok_or(EXPORTS[0])?;
        let heaps = match tables.field("CodeCache::_heap") {
            Ok(heap) => Heaps::One(heap),
            Err(_) => Heaps::Several {
                array: tables.field("CodeCache::_heaps")?,
                len: tables.field_or("GrowableArrayBase::_len", "GenericGrowableArray::_len")?,
                items: tables.field("GrowableArray<int>::_data")?,
            },
        };
        Ok(Self {
            heaps,
            heap_memory: tables.field("CodeHeap::_memory")?,
            low: tables.field("VirtualSpace::_low")?,
            high: tables.field("VirtualSpace::_high")?,
            segment_bits: tables.field("CodeHeap::_log2_segment_size")?,
            block_size: tables.size("HeapBlock")?,
            block_length: tables.field("HeapBlock::Header::_length")?,
            block_used: tables.field("HeapBlock::Header::_used")?,
            blob_name: tables.field("CodeBlob::_name")?,
            code_start: tables.field_or("CodeBlob::_code_begin", "CodeBlob::_code_offset")?,
            code_end: tables.field_or("CodeBlob::_code_end", "CodeBlob::_data_offset")?,
            compile_id: tables.field("nmethod::_compile_id")?,
            method: tables.field_or("nmethod::_method", "CompiledMethod::_method")?,
            const_method: tables.field("Method::_constMethod")?,
            pool: tables.field("ConstMethod::_constants")?,
            name_index: tables.field("ConstMethod::_name_index")?,
            signature_index: tables.field("ConstMethod::_signature_index")?,
            pool_size: tables.size("ConstantPool")?,
            pool_length: tables.field("ConstantPool::_length")?,
            pool_holder: tables.field("ConstantPool::_pool_holder")?,
            class_name: tables.field("Klass::_name")?,
            symbol_length: tables.field("Symbol::_length")?,
            symbol_body: tables.field("Symbol::_body")?,
            keeps_frame_pointers: tables.flag(memory, "PreserveFramePointer").unwrap_or(true),
        })
    }
}
