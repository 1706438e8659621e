//! MMAP and MMAP2 records, which say that a process has mapped a file or some anonymous memory.

use super::features::MAX_BUILD_ID_SIZE;
use super::fields::{Fields, padded, pair, words};
use super::raw::{CpuMode, RawRecord, kind, misc, put_record};
use crate::base::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::base::id::{BuildId, Inode, Pid};
use crate::base::mapping::{Backing, Mapping};
use crate::base::text::{Name, until_nul};

const READ: u32 = libc::PROT_READ as u32;
const READ_AND_EXECUTE: u32 = (libc::PROT_READ | libc::PROT_EXEC) as u32;
const PRIVATE: u32 = libc::MAP_PRIVATE as u32;
const SHARED: u32 = libc::MAP_SHARED as u32;
const HUGETLB: u32 = libc::MAP_HUGETLB as u32;

/// An MMAP2 record has this many bytes for either a device, an inode and a generation, or a build ID.
const FILE_ID_SIZE: usize = 24;
/// A build ID comes after its size and three reserved bytes.
const BUILD_ID_OFFSET: usize = 4;

/// What a mapping record says about which file it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FileId {
    /// Anonymous memory, or an MMAP record, which says nothing.
    Unknown,
    /// The generation is 0 where it is not known.
    Inode {
        inode: Inode,
        generation: u64,
    },
    Build(BuildId),
}

impl FileId {
    /// perf leaves the generation out of the records that it synthesizes.
    pub fn without_generation(self) -> Self {
        match self {
            Self::Inode { inode, .. } => Self::Inode {
                inode,
                generation: 0,
            },
            other => other,
        }
    }

    /// Takes the field of an MMAP2 record whose header has `misc`.
    fn take(body: &mut Fields<'_>, misc: u16) -> Option<Self> {
        if misc & misc::MMAP_BUILD_ID != 0 && can_start_build_id(body.0) {
            let field = body.array::<FILE_ID_SIZE>()?;
            let size = usize::from(field[0]).min(MAX_BUILD_ID_SIZE);
            let id = BuildId::new(&field[BUILD_ID_OFFSET..][..size]);
            return Some(id.map_or(Self::Unknown, Self::Build));
        }
        let inode = Inode {
            major: body.u32()?,
            minor: body.u32()?,
            number: body.u64()?,
        };
        let generation = body.u64()?;
        if inode == Inode::default() {
            return Some(Self::Unknown);
        }
        Some(Self::Inode { inode, generation })
    }

    fn encode(self) -> Vec<u8> {
        let mut field = match self {
            Self::Build(id) => [&[id.as_bytes().len() as u8, 0, 0, 0], id.as_bytes()].concat(),
            Self::Inode { inode, generation } => {
                words(&[pair(inode.major, inode.minor), inode.number, generation])
            }
            Self::Unknown => Vec::new(),
        };
        field.resize(FILE_ID_SIZE, 0);
        field
    }
}

/// Whether a field starts with the size of a build ID and its reserved bytes, and not with a device's major number.
///
/// While another perf asks for build IDs, the kernel (as of 6.18) sets their flag in our records too, although those
/// hold a device and an inode.
fn can_start_build_id(field: &[u8]) -> bool {
    match *field {
        [size, ..] if usize::from(size) == MAX_BUILD_ID_SIZE => true,
        [size, 0, 0, 0, ..] => (1..MAX_BUILD_ID_SIZE).contains(&size.into()),
        _ => false,
    }
}

/// An MMAP or MMAP2 record.
#[derive(Clone)]
pub(crate) struct Mmap {
    pub pid: Pid,
    pub tid: Pid,
    pub span: Span<ProcessAddr>,
    pub offset: FileOffset,
    pub file: FileId,
    pub name: Name,
    misc: u16,
    protection: u32,
    flags: u32,
    /// What follows the name: the event's trailer, which perf reads from the record's end.
    trailer: Box<[u8]>,
}

impl Mmap {
    /// A record for code that was mapped before the recording began.
    pub fn new(
        pid: Pid,
        mode: CpuMode,
        span: Span<ProcessAddr>,
        offset: FileOffset,
        name: Name,
        trailer: &[u8],
    ) -> Self {
        Self {
            pid,
            tid: pid,
            span,
            offset,
            file: FileId::Unknown,
            name,
            misc: mode.to_misc(),
            protection: READ_AND_EXECUTE,
            flags: PRIVATE,
            trailer: trailer.into(),
        }
    }

    /// The record that perf would synthesize for a line of maps.
    pub fn of_mapping(mapping: &Mapping, pid: Pid, trailer: &[u8]) -> Self {
        let name = if mapping.name.is_empty() {
            Name::new("//anon")
        } else {
            mapping.name.clone()
        };
        let mut record = Self::new(
            pid,
            CpuMode::User,
            mapping.span,
            mapping.offset,
            name,
            trailer,
        );
        if mapping.inode.number != 0 {
            record.file = FileId::Inode {
                inode: mapping.inode,
                generation: 0,
            };
        }
        if mapping.executable {
            record
        } else {
            record.into_data()
        }
    }

    /// Whether `perf inject --jit` made it, for one of the files that it writes.
    pub fn is_from_jitdump(&self) -> bool {
        is_jitted(&self.name)
    }

    /// Whether a forked child has this very memory, and no copy of it.
    pub fn is_shared(&self) -> bool {
        self.flags & SHARED != 0
    }

    pub fn backing(&self) -> Backing {
        Backing::of(&self.name)
    }

    pub(super) fn parse(record: RawRecord<'_>) -> Option<Self> {
        let misc = record.misc();
        let mut body = record.body();
        let pid = body.u32()?;
        let tid = body.u32()?;
        let start = ProcessAddr(body.u64()?);
        let len = body.u64()?;
        let offset = FileOffset(body.u64()?);

        // An MMAP record lacks the next three fields, and says only whether the mapping is data.
        let mut file = FileId::Unknown;
        let mut protection = READ_AND_EXECUTE;
        let mut flags = PRIVATE;
        if record.kind() == kind::MMAP2 {
            file = FileId::take(&mut body, misc)?;
            protection = body.u32()?;
            flags = body.u32()?;
        } else if misc & misc::MMAP_DATA != 0 {
            protection = READ;
        }

        let name = until_nul(body.0);
        let trailer = body.at((name.len() + 1).next_multiple_of(8));
        // `perf inject --jit` writes a generation that is not the file's.
        if is_jitted(name) {
            file = file.without_generation();
        }
        Some(Self {
            pid,
            tid,
            span: Span::sized(start, len),
            offset,
            file,
            name: Name::new(name),
            misc,
            protection,
            flags,
            trailer: trailer.0.into(),
        })
    }

    pub fn mode(&self) -> CpuMode {
        CpuMode::of(self.misc)
    }

    pub fn is_code(&self) -> bool {
        self.misc & misc::MMAP_DATA == 0
    }

    /// Whether perf takes it for anonymous memory whatever its name.
    pub fn is_hugetlb(&self) -> bool {
        self.flags & HUGETLB != 0
    }

    pub fn into_data(self) -> Self {
        Self {
            misc: self.misc | misc::MMAP_DATA,
            protection: READ,
            ..self
        }
    }

    pub fn for_process(&self, pid: Pid) -> Self {
        Self {
            pid,
            tid: pid,
            ..self.clone()
        }
    }

    /// The same record at another time.
    pub fn with_trailer(self, trailer: &[u8]) -> Self {
        Self {
            trailer: trailer.into(),
            ..self
        }
    }

    /// The same record for only some of its addresses.
    pub fn part(&self, span: Span<ProcessAddr>) -> Self {
        Self {
            span,
            offset: self.offset.plus(span.start.since(self.span.start)),
            ..self.clone()
        }
    }

    /// The same record, for another part of another file.
    pub fn of_file(
        &self,
        span: Span<ProcessAddr>,
        offset: FileOffset,
        name: Name,
        id: BuildId,
    ) -> Self {
        Self {
            span,
            offset,
            name,
            file: FileId::Build(id),
            flags: self.flags & !HUGETLB,
            ..self.clone()
        }
    }

    /// The same memory, with no file that perf could find for it.
    pub fn renamed(&self, name: Name) -> Self {
        let file = match self.file {
            FileId::Build(_) => FileId::Unknown,
            other => other,
        };
        Self {
            name,
            file,
            flags: self.flags & !HUGETLB,
            ..self.clone()
        }
    }

    /// Appends it as an MMAP2 record. False if it does not fit in one.
    pub fn write(&self, out: &mut Vec<u8>) -> bool {
        let misc = match self.file {
            FileId::Build(_) => self.misc | misc::MMAP_BUILD_ID,
            _ => self.misc & !misc::MMAP_BUILD_ID,
        };
        let body = [
            &self.pid.to_le_bytes()[..],
            &self.tid.to_le_bytes(),
            &words(&[self.span.start.0, self.span.len(), self.offset.0]),
            &self.file.encode(),
            &self.protection.to_le_bytes(),
            &self.flags.to_le_bytes(),
            &padded(&self.name, 8),
            &self.trailer,
        ];
        put_record(out, kind::MMAP2, misc, &body)
    }
}

/// `perf inject --jit` writes a file `jitted-PID-INDEX.so` for each function.
fn is_jitted(path: &[u8]) -> bool {
    if !path.ends_with(b".so") {
        return false;
    }
    let file_name = path.rsplit(|&byte| byte == b'/').next();
    file_name.is_some_and(|name| name.starts_with(b"jitted-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_with_flag(file: FileId) -> Option<FileId> {
        FileId::take(&mut Fields(&file.encode()), misc::MMAP_BUILD_ID)
    }

    #[test]
    fn an_inode_is_not_taken_for_a_build_id_because_of_a_stray_flag() {
        for major in [0, 253, 254, 259] {
            let inode = Inode {
                major,
                minor: 1,
                number: 77,
            };
            let generation = 5;
            let file = FileId::Inode { inode, generation };
            assert!(read_with_flag(file) == Some(file), "{major}");
        }
        for size in [8, 16, 20] {
            let file = FileId::Build(BuildId::new(&vec![7; size]).unwrap());
            assert!(read_with_flag(file) == Some(file), "{size}");
        }
    }
}
