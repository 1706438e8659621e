//! The binaries of the simulation. Each has one function, with a name of its own.

use crate::addr::{ElfAddr, FileOffset, PAGE};
use crate::blob::Blob;
use crate::elf::{Elf, Segment};
use crate::fuzzing::image::{FIRST, Image, TEXT};
use crate::id::BuildId;
use crate::perfdata::{pair, words};
use crate::symbols::Binary;
use object::elf;
use std::sync::{Arc, LazyLock};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Kind {
    Program,
    /// Every program needs it.
    Libc,
    Plugin,
}

/// An index into [`BUILDS`]. Of the five of each kind, the first two share an ID and the last has none.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) struct Build(usize);

pub(super) const EACH: usize = 5;

static BUILDS: LazyLock<Vec<Arc<Binary>>> = LazyLock::new(|| (0..3 * EACH).map(|number| make(Build(number))).collect());

fn make(build: Build) -> Arc<Binary> {
    const NAME: u64 = 96;
    let tags: &[u64] = match build.kind() {
        Kind::Program => &[1, NAME, 0x6fff_fffb, 0x800_0000],
        Kind::Libc => &[14, NAME],
        Kind::Plugin => &[],
    };
    let mut dynamic = words(&[tags, &[5, FIRST]].concat());
    dynamic.resize(NAME as usize, 0);
    dynamic.extend(b"libc.so\0");
    let symbols = words(&[0, 0, 0, pair(1, 0x12 | 1 << 16), TEXT.start.0, PAGE]);
    let image = Image::new().section(".dynamic", &dynamic).typed(".symtab", elf::SHT_SYMTAB, 0, &symbols);
    let image = image.typed(".strtab", elf::SHT_STRTAB, 0, format!("\0function_{}\0", build.0).as_bytes());
    let mut file = Elf::parse(Blob::from_bytes(image.section(".number", &vec![0; 8 * build.0]).finish())).unwrap();
    let (code, data) = (Segment { file_size: PAGE, ..file.segments[0] }, file.segments[1]);
    let at = FileOffset(FIRST - data.addr.0);
    let dynamic = Segment { kind: elf::PT_DYNAMIC, offset: at, addr: ElfAddr(FIRST), file_size: NAME, ..data };
    (file.segments, file.build_id, file.fixed) = (vec![code, data, dynamic], build.id(), build.0 == 2);
    Binary::alone(file)
}

impl Build {
    pub fn new(kind: Kind, number: usize) -> Self {
        Self(kind as usize * EACH + number)
    }

    pub fn kind(self) -> Kind {
        [Kind::Program, Kind::Libc, Kind::Plugin][self.0 / EACH]
    }

    pub fn id(self) -> Option<BuildId> {
        BuildId::new(&[self.0 as u8 / EACH as u8 + 1, (self.0 % EACH).max(1) as u8])
            .filter(|_| self.0 % EACH < EACH - 1)
    }

    pub fn binary(self) -> Arc<Binary> {
        BUILDS[self.0].clone()
    }

    pub fn elf(self) -> &'static Elf {
        BUILDS[self.0].elf().unwrap()
    }

    pub fn of(elf: &Elf) -> Self {
        (0..3 * EACH).map(Self).find(|build| build.elf().blob.len() == elf.blob.len()).unwrap()
    }
}
