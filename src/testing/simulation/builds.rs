//! The binaries of the simulation. Each has one function, with a name of its own.

use crate::base::addr::{ElfAddr, FileOffset, PAGE};
use crate::base::id::BuildId;
use crate::perfdata::{pair, words};
use crate::symbols::Binary;
use crate::symbols::elf::{Elf, Segment};
use crate::sys::blob::Blob;
use crate::testing::fuzzing::elf_builder::{ElfBuilder, FIRST, GLOBAL_FUNCTION_IN_TEXT, TEXT};
use object::elf;
use std::sync::{Arc, LazyLock};

/// The number of the one program that is not position-independent.
const FIXED_PROGRAM: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum BuildKind {
    Program,
    /// Every program needs it.
    Libc,
    Plugin,
}

/// An index into [`BUILDS`]. Of the five of each kind, the first two share an ID and the last has none.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) struct Build(usize);

pub(super) const PER_KIND: usize = 5;

static BUILDS: LazyLock<Vec<Arc<Binary>>> = LazyLock::new(|| {
    (0..3 * PER_KIND)
        .map(|number| make(Build(number)))
        .collect()
});

/// Where the name of libc is in the `.dynamic` section, which is its own string table.
const LIBC_NAME: u64 = 96;

fn dynamic_section(kind: BuildKind) -> Vec<u8> {
    const DT_NEEDED: u64 = 1;
    const DT_STRTAB: u64 = 5;
    const DT_SONAME: u64 = 14;
    const DT_FLAGS_1: u64 = 0x6fff_fffb;
    const DF_1_PIE: u64 = 0x800_0000;

    let tags: &[u64] = match kind {
        BuildKind::Program => &[DT_NEEDED, LIBC_NAME, DT_FLAGS_1, DF_1_PIE],
        BuildKind::Libc => &[DT_SONAME, LIBC_NAME],
        BuildKind::Plugin => &[],
    };
    let mut section = words(&[tags, &[DT_STRTAB, FIRST]].concat());
    section.resize(LIBC_NAME as usize, 0);
    section.extend(b"libc.so\0");
    section
}

fn make(build: Build) -> Arc<Binary> {
    let symbols = words(&[
        0,
        0,
        0,
        pair(1, GLOBAL_FUNCTION_IN_TEXT),
        TEXT.start.0,
        PAGE,
    ]);
    let names = format!("\0function_{}\0", build.0);
    // The last section gives each build a size of its own, by which `Build::of` knows it.
    let bytes = ElfBuilder::new()
        .section(".dynamic", &dynamic_section(build.kind()))
        .typed(".symtab", elf::SHT_SYMTAB, 0, &symbols)
        .typed(".strtab", elf::SHT_STRTAB, 0, names.as_bytes())
        .section(".number", &vec![0; 8 * build.0])
        .finish();
    let mut file = Elf::parse(Blob::from_bytes(bytes)).unwrap();

    let code = Segment {
        file_size: PAGE,
        ..file.segments[0]
    };
    let data = file.segments[1];
    let dynamic = Segment {
        kind: elf::PT_DYNAMIC,
        offset: FileOffset(FIRST - data.addr.0),
        addr: ElfAddr(FIRST),
        file_size: LIBC_NAME,
        ..data
    };
    file.segments = vec![code, data, dynamic];
    file.build_id = build.id();
    file.has_fixed_address = build.0 == FIXED_PROGRAM;
    Binary::alone(file)
}

impl Build {
    pub fn new(kind: BuildKind, number: usize) -> Self {
        Self(kind as usize * PER_KIND + number)
    }

    pub fn kind(self) -> BuildKind {
        [BuildKind::Program, BuildKind::Libc, BuildKind::Plugin][self.0 / PER_KIND]
    }

    pub fn id(self) -> Option<BuildId> {
        let number = self.0 % PER_KIND;
        if number == PER_KIND - 1 {
            return None;
        }
        BuildId::new(&[self.kind() as u8 + 1, number.max(1) as u8])
    }

    pub fn binary(self) -> Arc<Binary> {
        BUILDS[self.0].clone()
    }

    pub fn elf(self) -> &'static Elf {
        BUILDS[self.0].elf().unwrap()
    }

    /// The build that a parsed file is.
    pub fn of(elf: &Elf) -> Self {
        (0..3 * PER_KIND)
            .map(Self)
            .find(|build| build.elf().blob.len() == elf.blob.len())
            .unwrap()
    }
}
