//! The tables of field offsets and type sizes that HotSpot exports for debuggers.

use crate::runtimes::memory::Memory;
use rustc_hash::FxHashMap;

/// The variables of libjvm.so that lead to the tables, in the order in which [`VmTables::read`] takes them.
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
/// No real table is this long.
const MAX_ENTRIES: u64 = 8192;
const POINTER_SIZE: u64 = 8;

/// A field of one of HotSpot's C++ classes.
#[derive(Clone, Copy)]
pub(super) struct Field {
    /// Its offset in an object, or its address if it is static.
    pub at: u64,
    size: usize,
}

impl Field {
    /// Its value in the object at the address `object`.
    pub fn of(self, object: u64, memory: &mut Memory<'_>) -> Option<u64> {
        memory.number(object.wrapping_add(self.at), self.size)
    }

    pub fn static_value(self, memory: &mut Memory<'_>) -> Option<u64> {
        self.of(0, memory)
    }
}

/// An array in the JVM's memory.
struct VmArray {
    start: u64,
    stride: u64,
}

impl VmArray {
    fn entry(&self, index: u64) -> u64 {
        self.start.wrapping_add(self.stride.wrapping_mul(index))
    }
}

/// `gHotSpotVMStructs`, which has an entry for each field, and the offsets of an entry's members.
struct StructTable {
    entries: VmArray,
    class_name: u64,
    field_name: u64,
    type_name: u64,
    is_static: u64,
    offset: u64,
    address: u64,
}

/// `gHotSpotVMTypes`, which has an entry for each type, and the offsets of an entry's members.
struct TypeTable {
    entries: VmArray,
    name: u64,
    size: u64,
}

/// The string that the pointer at `offset` in `entry` leads to.
fn string_member(memory: &mut Memory<'_>, entry: u64, offset: u64) -> Option<String> {
    let pointer = memory.word(entry.wrapping_add(offset))?;
    memory.string(pointer)
}

impl TypeTable {
    /// The name and the size of a type. `None` at the end of the table.
    fn read(&self, index: u64, memory: &mut Memory<'_>) -> Option<(String, u64)> {
        let entry = self.entries.entry(index);
        let name = string_member(memory, entry, self.name)?;
        let size = memory.word(entry.wrapping_add(self.size))?;
        Some((name, size))
    }
}

impl StructTable {
    /// A field, with a name like `Class::field`. `None` at the end of the table.
    fn read(
        &self,
        index: u64,
        sizes: &FxHashMap<String, u64>,
        memory: &mut Memory<'_>,
    ) -> Option<(String, Field)> {
        let entry = self.entries.entry(index);
        let class = string_member(memory, entry, self.class_name)?;
        let name = string_member(memory, entry, self.field_name)?;
        // Pointers to most types are not listed as types.
        let mut size = POINTER_SIZE;
        if let Some(type_name) = string_member(memory, entry, self.type_name)
            && let Some(&listed) = sizes.get(type_name.trim_start_matches("const "))
        {
            size = listed.min(POINTER_SIZE);
        }
        let is_static = memory.number(entry.wrapping_add(self.is_static), 4)? != 0;
        let member = if is_static { self.address } else { self.offset };
        let field = Field {
            at: memory.word(entry.wrapping_add(member))?,
            size: size as usize,
        };
        Some((format!("{class}::{name}"), field))
    }
}

pub(super) struct VmTables {
    fields: FxHashMap<String, Field>,
    sizes: FxHashMap<String, u64>,
}

impl VmTables {
    /// `exports` are the addresses of [`EXPORTS`].
    pub fn read(memory: &mut Memory<'_>, exports: [u64; 12]) -> Option<Self> {
        let mut exports = exports.into_iter();
        let mut next_value = || memory.word(exports.next()?);
        let structs = StructTable {
            entries: VmArray {
                start: next_value()?,
                stride: next_value()?,
            },
            class_name: next_value()?,
            field_name: next_value()?,
            type_name: next_value()?,
            is_static: next_value()?,
            offset: next_value()?,
            address: next_value()?,
        };
        let types = TypeTable {
            entries: VmArray {
                start: next_value()?,
                stride: next_value()?,
            },
            name: next_value()?,
            size: next_value()?,
        };
        let sizes = (0..MAX_ENTRIES)
            .map_while(|index| types.read(index, memory))
            .collect();
        let fields = (0..MAX_ENTRIES)
            .map_while(|index| structs.read(index, &sizes, memory))
            .collect();
        Some(Self { fields, sizes })
    }

    /// The error is the name.
    pub fn field(&self, name: &str) -> Result<Field, String> {
        self.fields.get(name).copied().ok_or_else(|| name.into())
    }

    /// A field that some versions of the JVM have under `other_name`. The error is `name`.
    pub fn field_or(&self, name: &str, other_name: &str) -> Result<Field, String> {
        let field = self.fields.get(name).or(self.fields.get(other_name));
        field.copied().ok_or_else(|| name.into())
    }

    /// The size of a type. The error is its name.
    pub fn size(&self, name: &str) -> Result<u64, String> {
        self.sizes.get(name).copied().ok_or_else(|| name.into())
    }

    /// The value of a boolean `-XX` option.
    pub fn flag(&self, memory: &mut Memory<'_>, wanted: &str) -> Option<bool> {
        let class = ["JVMFlag", "Flag"]
            .into_iter()
            .find(|class| self.sizes.contains_key(*class))?;
        let field = |name: &str| self.fields.get(&format!("{class}::{name}"));
        let flags = VmArray {
            start: field("flags")?.static_value(memory)?,
            stride: self.sizes[class],
        };
        let count = field("numFlags")?.static_value(memory)?;
        let name_field = field("_name")?;
        for index in 0..count.min(MAX_ENTRIES) {
            let flag = flags.entry(index);
            if let Some(name) = name_field.of(flag, memory)
                && memory.string(name).as_deref() == Some(wanted)
            {
                let value = field("_addr")?.of(flag, memory)?;
                return Some(memory.number(value, 1)? != 0);
            }
        }
        None
    }
}
