//! Helpers for reading ELF's own structures, whose layout depends on the file's class.

use crate::base::limits;
use crate::base::text::until_nul;
use object::read::elf::FileHeader;
use object::{Endianness, Pod};

/// The 32-bit or the 64-bit form of ELF. `object` knows each by its file header.
pub(super) trait ElfClass: FileHeader<Endian = Endianness> {}

impl<H: FileHeader<Endian = Endianness>> ElfClass for H {}

pub(super) type Elf32 = object::elf::FileHeader32<Endianness>;
pub(super) type Elf64 = object::elf::FileHeader64<Endianness>;

/// Calls a function that is generic over [`ElfClass`] with the class of `$elf`.
macro_rules! by_class {
    ($elf:expr, $function:ident($($argument:expr),*)) => {
        if $elf.is_64_bit {
            $function::<$crate::symbols::elf::raw::Elf64>($($argument),*)
        } else {
            $function::<$crate::symbols::elf::raw::Elf32>($($argument),*)
        }
    };
}
pub(super) use by_class;

/// As many whole `T`s as `bytes` holds.
pub(super) fn entries<T: Pod>(bytes: &[u8]) -> &[T] {
    match object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()) {
        Ok((entries, _rest)) => entries,
        Err(()) => &[],
    }
}

/// The name at `offset` in a string table.
pub(super) fn string(table: &[u8], offset: u32) -> &[u8] {
    let rest = table.get(offset as usize..).unwrap_or_default();
    until_nul(&rest[..rest.len().min(limits::NAME)])
}
