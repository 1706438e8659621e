//! Properties of the parsers, and inputs that once cost too much or gave a wrong answer.

mod addresses;
mod dwarf;
mod go;
mod jvm;
mod mutations;
mod recordings;
mod symbols;

use super::image::{Image, TEXT};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::symbols::{Binary, SymbolTable};
use std::sync::Arc;

fn parse(image: Image) -> Elf {
    Elf::parse(Blob::from_bytes(image.finish())).unwrap()
}

fn binary(image: Image) -> Arc<Binary> {
    Binary::alone(parse(image))
}

fn names(table: &SymbolTable) -> Vec<&str> {
    table.entries().iter().map(|entry| table.name(entry)).collect()
}

fn name_bytes(table: &SymbolTable) -> usize {
    names(table).iter().map(|name| name.len()).sum()
}
