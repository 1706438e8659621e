//! What a binary says about the V8 in it.

use crate::base::addr::{ElfAddr, PAGE};
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::symbols::elf::symtab::Symtab;
use object::elf::SHT_DYNSYM;
use std::collections::BTreeMap;

/// How the name of each constant that V8 exports for debuggers starts.
const CONSTANT_PREFIX: &str = "v8dbg_";
/// The variables that hold V8's major and minor version.
const VERSION_VARIABLES: [&str; 2] = [
    "_ZN2v88internal7Version6major_E",
    "_ZN2v88internal7Version6minor_E",
];

#[derive(Default)]
pub(crate) struct Exports {
    pub version: [u32; 2],
    /// The value of each constant, by its name without the prefix.
    pub constants: BTreeMap<String, u32>,
}

impl Exports {
    /// `None` if it exports none of V8's constants. They never change, so they are read from the file.
    pub fn of(elf: &Elf) -> Option<Self> {
        let table = exported_symbols(elf)?;
        let mut exports = Self::default();
        for (name, addr) in table.starting_with(CONSTANT_PREFIX) {
            let name = String::from_utf8_lossy(name).into_owned();
            exports.constants.insert(name, initial_value(elf, addr));
        }
        if exports.constants.is_empty() {
            return None;
        }
        for (number, name) in exports.version.iter_mut().zip(VERSION_VARIABLES) {
            if let Some(addr) = table.address_of(name) {
                *number = initial_value(elf, addr);
            }
        }
        Some(exports)
    }

    /// Each of these three methods fails with the name of what is missing.
    pub(super) fn constant(&self, name: &str) -> Result<u64, String> {
        match self.constants.get(name) {
            Some(&value) => Ok(value.into()),
            None => Err(name.into()),
        }
    }

    /// The offset of `Class__field`. Its constant ends with a C++ type, which changes between versions.
    pub(super) fn field(&self, name: &str) -> Result<u64, String> {
        let prefix = format!("class_{name}__");
        match self.constants.range(prefix.clone()..).next() {
            Some((found, &value)) if found.starts_with(&prefix) => Ok(value.into()),
            _ => Err(name.into()),
        }
    }

    pub(super) fn instance_type(&self, name: &str) -> Result<u64, String> {
        let suffix = format!("__{name}");
        match self.types().find(|(found, _)| found.ends_with(&suffix)) {
            Some((_, value)) => Ok(value),
            None => Err(name.into()),
        }
    }

    pub(super) fn types(&self) -> impl Iterator<Item = (&str, u64)> {
        let all = self.constants.iter();
        all.filter_map(|(name, &value)| Some((name.strip_prefix("type_")?, value.into())))
    }
}

fn exported_symbols(elf: &Elf) -> Option<Symtab<'_>> {
    Symtab::read(elf, elf.section_of_kind(SHT_DYNSYM)?).ok()
}

/// A variable that starts as zero takes no room in the file.
fn initial_value(elf: &Elf, addr: ElfAddr) -> u32 {
    let bytes = elf.read_at(addr, 4).unwrap_or_default();
    elf.u32(&bytes).unwrap_or(0)
}

pub(crate) fn is_libnode(elf: &Elf) -> bool {
    elf.soname()
        .is_some_and(|name| name.starts_with(b"libnode"))
}

/// The page at which V8's builtins start, if the binary has V8 and names for those.
pub(crate) fn start_of_builtins(binary: &Binary) -> Option<ElfAddr> {
    let elf = binary.elf()?;
    let may_have_v8 = elf.is_program() || is_libnode(elf);
    if !may_have_v8
        || exported_symbols(elf)?
            .starting_with(CONSTANT_PREFIX)
            .is_empty()
    {
        return None;
    }
    let table = binary.table();
    let mut functions = table.entries().iter();
    let first = functions.find(|entry| table.name(entry).starts_with("Builtins_"))?;
    Some(ElfAddr(first.span.start.0 / PAGE * PAGE))
}
