//! Properties of the parsers, and inputs that once cost too much or gave a wrong answer.

mod addresses;
mod dwarf;
mod go;
mod jvm;
mod mutations;
mod recordings;
mod symbols;
mod v8;

use super::elf_builder::{ElfBuilder, TEXT};
use crate::symbols::elf::Elf;
use crate::symbols::{Binary, SymbolTable};
use crate::sys::blob::Blob;
use std::sync::Arc;

fn parse(image: ElfBuilder) -> Elf {
    Elf::parse(Blob::from_bytes(image.finish())).unwrap()
}

fn binary(image: ElfBuilder) -> Arc<Binary> {
    Binary::alone(parse(image))
}

fn names(table: &SymbolTable) -> Vec<&str> {
    table
        .entries()
        .iter()
        .map(|entry| table.name(entry))
        .collect()
}

fn name_bytes(table: &SymbolTable) -> usize {
    names(table).iter().map(|name| name.len()).sum()
}
