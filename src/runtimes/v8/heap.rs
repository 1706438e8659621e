//! V8's objects and strings. Node does not stop for us, so any field may be garbage, and each read may fail.

use super::layout::{Layout, WORD};
use crate::base::addr::PAGE;
use crate::runtimes::memory::{Memory, ReadPage};

/// How many fields one walk may read.
const MAX_FIELDS: usize = 64 << 20;
/// How many objects one string may be made of.
const MAX_STRING_PARTS: usize = 256;
/// The bit of an external string's type which says that only its C++ object knows where its characters are.
const UNCACHED_EXTERNAL: u64 = 1 << 4;

/// The address of an object on V8's heap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Object(pub u64);

impl Object {
    /// The object that a word refers to. A strong reference ends in binary 001, and a weak one in 011.
    pub fn of_word(word: u64) -> Option<Self> {
        match word % WORD {
            1 | 3 if word > WORD => Some(Self(word - word % WORD)),
            _ => None,
        }
    }

    /// The word that refers to it strongly.
    pub fn tagged(self) -> u64 {
        self.0 | 1
    }
}

/// The value of a word that holds a small integer, which V8 keeps in its upper half.
pub(super) fn small_integer(word: u64) -> Option<i32> {
    if word as u32 != 0 {
        return None;
    }
    Some((word >> 32) as i32)
}

/// Characters that lie in a row.
#[derive(Clone, Copy)]
struct Run {
    addr: u64,
    len: u64,
    /// The bytes in each character.
    width: u64,
}

pub(super) struct Heap<'a> {
    pub layout: &'a Layout,
    pub memory: Memory<'a>,
    fields_left: usize,
}

impl<'a> Heap<'a> {
    pub fn new(layout: &'a Layout, read: ReadPage<'a>) -> Self {
        Self {
            layout,
            memory: Memory::new(read),
            fields_left: MAX_FIELDS,
        }
    }

    /// The unsigned number of `size` bytes at `offset` from `base`.
    pub fn number(&mut self, base: u64, offset: u64, size: usize) -> Option<u64> {
        self.fields_left = self.fields_left.checked_sub(1)?;
        self.memory.number(base.wrapping_add(offset), size)
    }

    pub fn word(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.number(base, offset, WORD as usize)
    }

    pub fn integer(&mut self, object: Object, offset: u64) -> Option<i32> {
        small_integer(self.word(object.0, offset)?)
    }

    /// A small integer that is not negative.
    pub fn count(&mut self, object: Object, offset: u64) -> Option<u64> {
        self.integer(object, offset)?.try_into().ok()
    }

    pub fn field(&mut self, object: Object, offset: u64) -> Option<Object> {
        Object::of_word(self.word(object.0, offset)?)
    }

    /// The object in a field, if it is of the type `expected`.
    pub fn typed_field(&mut self, object: Object, offset: u64, expected: u64) -> Option<Object> {
        let value = self.field(object, offset)?;
        (self.type_of(value)? == expected).then_some(value)
    }

    /// An object's first word is its map, which has its type.
    pub fn type_of(&mut self, object: Object) -> Option<u64> {
        let map = self.field(object, 0)?;
        self.type_of_instances(map)
    }

    pub fn type_of_instances(&mut self, map: Object) -> Option<u64> {
        self.number(map.0, self.layout.instance_type, 2)
    }

    pub fn array_length(&mut self, array: Object) -> Option<u64> {
        self.count(array, self.layout.array_length)
    }

    /// The offset of an array's element, if it has that many.
    pub fn element(&mut self, array: Object, index: u64) -> Option<u64> {
        if index >= self.array_length(array)? {
            return None;
        }
        Some(self.layout.array_data + WORD * index)
    }

    pub fn is_string(&mut self, object: Object) -> Option<bool> {
        Some(self.type_of(object)? < self.layout.types.first_nonstring)
    }

    pub fn string_length(&mut self, string: Object) -> Option<u64> {
        self.number(string.0, self.layout.string.length, 4)
    }

    /// Up to `limit` characters of the string in a field. The text is empty if the field holds something else.
    pub fn text_in(&mut self, object: Object, offset: u64, limit: u64) -> Option<String> {
        let mut units = Vec::new();
        if let Some(string) = Object::of_word(self.word(object.0, offset)?)
            && self.is_string(string)?
        {
            self.read_string(string, limit, |unit| units.push(unit))?;
        }
        Some(String::from_utf16_lossy(&units))
    }

    /// Calls `each` with the first `limit` UTF-16 code units of a string.
    pub fn read_string(
        &mut self,
        string: Object,
        limit: u64,
        mut each: impl FnMut(u16),
    ) -> Option<()> {
        let mut left = limit;
        let mut buffer = [0; PAGE as usize];
        for run in self.runs_of(string)? {
            let len = run.len.min(left);
            left -= len;
            let size = len * run.width;
            for offset in (0..size).step_by(buffer.len()) {
                let bytes = &mut buffer[..(size - offset).min(PAGE) as usize];
                self.memory.fill(run.addr.wrapping_add(offset), bytes)?;
                if run.width == 1 {
                    for &byte in &*bytes {
                        each(byte.into());
                    }
                } else {
                    for &pair in bytes.as_chunks().0 {
                        each(u16::from_le_bytes(pair));
                    }
                }
            }
        }
        Some(())
    }

    /// Where a string's characters are. It may be two others joined, a slice of another, or a stand-in for another.
    fn runs_of(&mut self, string: Object) -> Option<Vec<Run>> {
        let fields = &self.layout.string;
        let mut runs = Vec::new();
        let mut pending = vec![string];
        for _ in 0..MAX_STRING_PARTS {
            let Some(part) = pending.pop() else {
                return Some(runs);
            };
            if !self.is_string(part)? {
                return None;
            }
            let shape = self.type_of(part)? & fields.shape_mask;
            if shape == fields.cons_tag {
                pending.push(self.field(part, fields.second)?);
                pending.push(self.field(part, fields.first)?);
            } else if shape == fields.thin_tag {
                pending.push(self.field(part, fields.actual)?);
            } else if shape == fields.sliced_tag {
                runs.push(self.run_of_slice(part)?);
            } else {
                runs.push(self.run_of_flat(part)?);
            }
        }
        None
    }

    fn run_of_slice(&mut self, slice: Object) -> Option<Run> {
        let fields = &self.layout.string;
        let mut parent = self.field(slice, fields.parent)?;
        if self.type_of(parent)? & fields.shape_mask == fields.thin_tag {
            parent = self.field(parent, fields.actual)?;
        }
        let whole = self.run_of_flat(parent)?;
        let offset = self.count(slice, fields.offset)?;
        let len = self.string_length(slice)?;
        if offset + len > whole.len {
            return None;
        }
        Some(Run {
            addr: whole.addr.wrapping_add(offset * whole.width),
            len,
            width: whole.width,
        })
    }

    fn run_of_flat(&mut self, string: Object) -> Option<Run> {
        let fields = &self.layout.string;
        let kind = self.type_of(string)?;
        let shape = kind & fields.shape_mask;
        let addr = if kind >= self.layout.types.first_nonstring {
            return None;
        } else if shape == fields.sequential_tag {
            string.0.wrapping_add(fields.characters)
        } else if shape == fields.external_tag && kind & UNCACHED_EXTERNAL == 0 {
            self.word(string.0, fields.external_characters)?
        } else {
            return None;
        };
        let is_one_byte = kind & fields.one_byte_tag != 0;
        Some(Run {
            addr,
            len: self.string_length(string)?,
            width: if is_one_byte { 1 } else { 2 },
        })
    }
}
