//! Whether a file that has been found is fit for use. Whether it is a mapping's file is for the resolver to say.

use crate::base::error::cause;
use crate::base::reason::Reason;
use crate::resolve::candidate::{Candidate, Flaw, Provider};
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::{same_code, same_program};
use crate::sys::blob::Blob;
use crate::sys::fs;
use std::io;

/// Why something could not be opened or read.
pub(super) fn reason_for(error: &io::Error) -> Reason {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Reason::Denied,
        io::ErrorKind::TimedOut => Reason::TimedOut,
        _ => Reason::NotFound,
    }
}

/// The file, if it could be opened, is an ELF file and is not too large to read.
pub(super) fn elf_file(opened: io::Result<Blob>) -> Result<Elf, Flaw> {
    let file = opened.map_err(|error| (reason_for(&error), cause(&error)))?;
    let elf = Elf::parse(file).map_err(|error| (Reason::NotElf, cause(&error)))?;
    if fs::is_oversized(&elf.blob) {
        let why = format!("{} bytes, beyond the limit", elf.blob.len());
        return Err((Reason::TooLarge, why));
    }
    Ok(elf)
}

/// The same, if it also has code, which a debug file has not.
pub(super) fn binary(opened: io::Result<Blob>) -> Result<Elf, Flaw> {
    let elf = elf_file(opened)?;
    if !elf.has_code() {
        return Err((Reason::NotElf, "it holds no code".into()));
    }
    Ok(elf)
}

/// All that the resolver needs to know about a file.
pub(crate) fn examine(
    place: impl Into<String>,
    origin: Provider,
    opened: io::Result<Blob>,
) -> Candidate {
    let state = opened.as_ref().ok().and_then(fs::state);
    Candidate {
        place: place.into(),
        origin,
        state,
        elf: binary(opened),
    }
}

/// Whether either file gives the same names. Two programs without build IDs can have the same code under different
/// names.
pub(super) fn is_interchangeable(one: &Elf, other: &Elf) -> bool {
    if !same_program(one, other) {
        return false;
    }
    if one.build_id.is_some() || !one.has_symtab() || !other.has_symtab() {
        return true;
    }
    one.data_of(".strtab") == other.data_of(".strtab")
}

/// Whether `file` may be a debug file of `binary`. Builds can share an ID, so it must have the binary's code too, or
/// at least its layout.
pub(super) fn may_describe(file: &Elf, binary: &Elf) -> bool {
    if file.has_code() {
        return same_code(file, binary);
    }
    text_size(binary).is_none_or(|size| text_size(file) == Some(size))
}

fn text_size(elf: &Elf) -> Option<u64> {
    let text = elf
        .sections
        .iter()
        .find(|section| section.name == ".text")?;
    Some(text.size)
}

/// Whether the file has the CRC that a `.gnu_debuglink` section gives.
pub(super) fn has_checksum(file: &Elf, expected: u32) -> bool {
    let mut hasher = crc32fast::Hasher::new();
    let read = file.blob.whole_file().for_each_chunk(|chunk| {
        hasher.update(chunk);
        Ok(())
    });
    read.is_ok() && hasher.finalize() == expected
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_of_no_use_has_a_reason() {
        let cases = [
            (Err(io::ErrorKind::PermissionDenied.into()), Reason::Denied),
            (Err(io::ErrorKind::TimedOut.into()), Reason::TimedOut),
            (Err(io::ErrorKind::NotFound.into()), Reason::NotFound),
            (
                Ok(Blob::from_bytes(b"#!/bin/sh\n".to_vec())),
                Reason::NotElf,
            ),
        ];
        for (opened, expected) in cases {
            assert_eq!(
                binary(opened).err().map(|(reason, _)| reason),
                Some(expected)
            );
        }
    }
}
