//! Where HotSpot keeps what, by the tables that it exports for debuggers.

use super::memory::Memory;
use rustc_hash::FxHashMap;

/// The variables of libjvm.so that lead to the tables, in the order in which [`Layout::read`] takes them.
pub(crate) const EXPORTS: [&str; 12] = [
    "gHotSpotVMStructs",
    "gHotSpotVMStructEntryArrayStride",
    "gHotSpotVMStructEntryTypeNameOffset",
    "gHotSpotVMStructEntryFieldNameOffset",
    "gHotSpotVMStructEntryTypeStringOffset",
    "gHotSpotVMStructEntryIsStaticOffset",
    "gHotSpotVMStructEntryOffsetOffset",
    "gHotSpotVMStructEntryAddressOffset",
    "gHotSpotVMTypes",
    "gHotSpotVMTypeEntryArrayStride",
    "gHotSpotVMTypeEntryTypeNameOffset",
    "gHotSpotVMTypeEntrySizeOffset",
];
const MOST_ENTRIES: u64 = 8192;

/// A field's offset, or a static field's address.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub at: u64,
    size: usize,
}

impl Field {
    pub fn of(self, object: u64, memory: &mut Memory<'_>) -> Option<u64> {
        memory.number(object.wrapping_add(self.at), self.size)
    }
}

struct Tables {
    fields: FxHashMap<String, Field>,
    sizes: FxHashMap<String, u64>,
}

impl Tables {
    fn read(memory: &mut Memory<'_>, exports: [u64; 12]) -> Option<Self> {
        let values: [u64; 12] =
            exports.iter().map(|&addr| memory.word(addr)).collect::<Option<Vec<_>>>()?.try_into().ok()?;
        let [structs, stride, owner, name, kind, is_static, offset, address, types, type_stride, type_name, size] =
            values;
        let entries = |first: u64, stride: u64| {
            (0..MOST_ENTRIES)
                .map(move |index| move |at: u64| first.wrapping_add(stride.wrapping_mul(index)).wrapping_add(at))
        };
        let text = |memory: &mut Memory<'_>, at: u64| memory.word(at).and_then(|text| memory.string(text));
        let sizes: FxHashMap<_, _> = entries(types, type_stride)
            .map_while(|at| text(memory, at(type_name)).zip(memory.word(at(size))))
            .collect();
        let fields = entries(structs, stride).map_while(|at| {
            let name = format!("{}::{}", text(memory, at(owner))?, text(memory, at(name))?);
            // Pointers to most types are not listed.
            let size = text(memory, at(kind))
                .and_then(|kind| sizes.get(kind.trim_start_matches("const ")))
                .map_or(8, |&size| size.min(8));
            let place = if memory.number(at(is_static), 4)? == 0 { offset } else { address };
            Some((name, Field { at: memory.word(at(place))?, size: size as usize }))
        });
        Some(Self { fields: fields.collect(), sizes })
    }

    /// The first of a field's names that this JVM has.
    fn field(&self, names: &[&str]) -> Result<Field, String> {
        names.iter().find_map(|name| self.fields.get(*name).copied()).ok_or_else(|| names[0].into())
    }

    fn size(&self, name: &str) -> Result<u64, String> {
        self.sizes.get(name).copied().ok_or_else(|| name.into())
    }

    fn flag(&self, memory: &mut Memory<'_>, wanted: &str) -> Option<bool> {
        let kind = ["JVMFlag", "Flag"].into_iter().find(|kind| self.sizes.contains_key(*kind))?;
        let field = |name: &str| self.fields.get(&format!("{kind}::{name}"));
        let (first, count, name) = (field("flags")?.of(0, memory)?, field("numFlags")?.of(0, memory)?, field("_name")?);
        let mut flags =
            (0..count.min(MOST_ENTRIES)).map(|index| first.wrapping_add(index.wrapping_mul(self.sizes[kind])));
        let flag = flags.find(|&flag| {
            name.of(flag, memory).and_then(|name| memory.string(name)).is_some_and(|name| name == wanted)
        })?;
        field("_addr")?.of(flag, memory).and_then(|value| memory.number(value, 1)).map(|value| value != 0)
    }
}

pub(super) enum Heaps {
    One(Field),
    Several { array: Field, len: Field, items: Field },
}

pub(crate) struct Layout {
    pub(super) heaps: Heaps,
    pub(super) heap_memory: Field,
    pub(super) low: Field,
    pub(super) high: Field,
    pub(super) segment_bits: Field,
    pub(super) block_size: u64,
    pub(super) block_length: Field,
    pub(super) block_used: Field,
    pub(super) blob_name: Field,
    /// Where a blob's code starts and ends: addresses, or offsets from the blob.
    pub(super) code: [Field; 2],
    pub(super) compile_id: Field,
    pub(super) method: Field,
    pub(super) const_method: Field,
    pub(super) pool: Field,
    pub(super) name_index: Field,
    pub(super) signature_index: Field,
    pub(super) pool_size: u64,
    pub(super) pool_length: Field,
    pub(super) pool_holder: Field,
    pub(super) class_name: Field,
    pub(super) symbol_length: Field,
    pub(super) symbol_body: Field,
    pub(super) keeps_frame_pointers: bool,
}

impl Layout {
    /// The error is the name of something that the tables lack.
    pub(super) fn read(memory: &mut Memory<'_>, exports: [u64; 12]) -> Result<Self, String> {
        let tables = Tables::read(memory, exports).ok_or(EXPORTS[0])?;
        let field = |name: &str| tables.field(&[name]);
        let heaps = match field("CodeCache::_heap") {
            Ok(heap) => Heaps::One(heap),
            Err(_) => Heaps::Several {
                array: field("CodeCache::_heaps")?,
                len: tables.field(&["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?,
                items: field("GrowableArray<int>::_data")?,
            },
        };
        Ok(Self {
            heaps,
            heap_memory: field("CodeHeap::_memory")?,
            low: field("VirtualSpace::_low")?,
            high: field("VirtualSpace::_high")?,
            segment_bits: field("CodeHeap::_log2_segment_size")?,
            block_size: tables.size("HeapBlock")?,
            block_length: field("HeapBlock::Header::_length")?,
            block_used: field("HeapBlock::Header::_used")?,
            blob_name: field("CodeBlob::_name")?,
            code: [
                tables.field(&["CodeBlob::_code_begin", "CodeBlob::_code_offset"])?,
                tables.field(&["CodeBlob::_code_end", "CodeBlob::_data_offset"])?,
            ],
            compile_id: field("nmethod::_compile_id")?,
            method: tables.field(&["nmethod::_method", "CompiledMethod::_method"])?,
            const_method: field("Method::_constMethod")?,
            pool: field("ConstMethod::_constants")?,
            name_index: field("ConstMethod::_name_index")?,
            signature_index: field("ConstMethod::_signature_index")?,
            pool_size: tables.size("ConstantPool")?,
            pool_length: field("ConstantPool::_length")?,
            pool_holder: field("ConstantPool::_pool_holder")?,
            class_name: field("Klass::_name")?,
            symbol_length: field("Symbol::_length")?,
            symbol_body: field("Symbol::_body")?,
            keeps_frame_pointers: tables.flag(memory, "PreserveFramePointer").unwrap_or(true),
        })
    }
}
