//! The records that describe processes and their memory.

use super::{Mode, Raw, kind, padded, pair, put_record, words};
use crate::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::id::{BuildId, Inode, Pid};
use crate::mapping::{Backing, Mapping};
use crate::text::{Name, until_nul};

const MMAP_DATA: u16 = 1 << 13;
const COMM_EXEC: u16 = 1 << 13;
const MMAP_BUILD_ID: u16 = 1 << 14;
const READ_AND_EXECUTE: u32 = 5;
const PRIVATE: u32 = 2;
const HUGETLB: u32 = 0x4_0000;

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
    /// perf leaves the generation out of the records that it makes up.
    pub fn without_generation(self) -> Self {
        if let Self::Inode { inode, .. } = self { Self::Inode { inode, generation: 0 } } else { self }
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
    tail: Box<[u8]>,
}

impl Mmap {
    /// A record for code that was mapped before the recording began.
    pub fn new(pid: Pid, mode: Mode, span: Span<ProcessAddr>, offset: FileOffset, name: Name, trailer: &[u8]) -> Self {
        let (misc, file) = (if mode == Mode::Kernel { 1 } else { 2 }, FileId::Unknown);
        let (protection, flags) = (READ_AND_EXECUTE, PRIVATE);
        Self { pid, tid: pid, span, offset, file, name, misc, protection, flags, tail: trailer.into() }
    }

    /// The record that perf would make up for a line of maps.
    pub fn of_mapping(mapping: &Mapping, pid: Pid, trailer: &[u8]) -> Self {
        let name = if mapping.name.is_empty() { Name::new("//anon") } else { mapping.name.clone() };
        let mut record = Self::new(pid, Mode::User, mapping.span, mapping.offset, name, trailer);
        if mapping.inode.number != 0 {
            record.file = FileId::Inode { inode: mapping.inode, generation: 0 };
        }
        if mapping.executable { record } else { record.into_data() }
    }

    /// Whether `perf inject --jit` made it, for one of the files that it writes.
    pub fn is_from_jitdump(&self) -> bool {
        is_jitted(&self.name)
    }

    pub fn backing(&self) -> Backing {
        Backing::of(&self.name)
    }

    fn parse(record: Raw<'_>) -> Option<Self> {
        let (mut body, misc) = (record.body(), record.misc());
        let (pid, tid, start, len, offset) = (body.u32()?, body.u32()?, body.u64()?, body.u64()?, body.u64()?);
        let (mut file, mut protection, mut flags) =
            (FileId::Unknown, if misc & MMAP_DATA == 0 { READ_AND_EXECUTE } else { 1 }, PRIVATE);
        if record.kind() == kind::MMAP2 {
            if misc & MMAP_BUILD_ID != 0 {
                let id = body.array::<24>()?;
                file = BuildId::new(&id[4..][..usize::from(id[0]).min(20)]).map_or(file, FileId::Build);
            } else {
                let (inode, generation) =
                    (Inode { major: body.u32()?, minor: body.u32()?, number: body.u64()? }, body.u64()?);
                if inode != Inode::default() {
                    file = FileId::Inode { inode, generation };
                }
            }
            (protection, flags) = (body.u32()?, body.u32()?);
        }
        let name = until_nul(body.0);
        let (span, tail) =
            (Span::sized(ProcessAddr(start), len), body.at((name.len() + 1).next_multiple_of(8)).0.into());
        if is_jitted(name) {
            // perf makes that up.
            file = file.without_generation();
        }
        Some(Self {
            pid,
            tid,
            span,
            offset: FileOffset(offset),
            file,
            name: Name::new(name),
            misc,
            protection,
            flags,
            tail,
        })
    }

    pub fn mode(&self) -> Mode {
        Mode::of(self.misc)
    }

    pub fn is_code(&self) -> bool {
        self.misc & MMAP_DATA == 0
    }

    /// Whether perf takes it for anonymous memory whatever its name.
    pub fn is_hugetlb(&self) -> bool {
        self.flags & HUGETLB != 0
    }

    pub fn into_data(self) -> Self {
        Self { misc: self.misc | MMAP_DATA, protection: 1, ..self }
    }

    pub fn for_process(&self, pid: Pid) -> Self {
        Self { pid, tid: pid, ..self.clone() }
    }

    pub fn part(&self, span: Span<ProcessAddr>) -> Self {
        Self { span, offset: self.offset.plus(span.start.since(self.span.start)), ..self.clone() }
    }

    /// The same record, for another part of another file.
    pub fn of_file(&self, span: Span<ProcessAddr>, offset: FileOffset, name: Name, id: BuildId) -> Self {
        Self { span, offset, name, file: FileId::Build(id), flags: self.flags & !HUGETLB, ..self.clone() }
    }

    /// The same memory, with no file that perf could find for it.
    pub fn renamed(&self, name: Name) -> Self {
        let file = if matches!(self.file, FileId::Build(_)) { FileId::Unknown } else { self.file };
        Self { name, file, flags: self.flags & !HUGETLB, ..self.clone() }
    }

    /// Appends it as an MMAP2 record. False if it does not fit in one.
    pub fn write(&self, out: &mut Vec<u8>) -> bool {
        let (misc, identity) = match self.file {
            FileId::Build(id) => {
                let mut identity = [&[id.as_bytes().len() as u8, 0, 0, 0], id.as_bytes()].concat();
                identity.resize(24, 0);
                (self.misc | MMAP_BUILD_ID, identity)
            }
            FileId::Inode { inode, generation } => {
                (self.misc & !MMAP_BUILD_ID, words(&[pair(inode.major, inode.minor), inode.number, generation]))
            }
            FileId::Unknown => (self.misc & !MMAP_BUILD_ID, vec![0; 24]),
        };
        let place = words(&[pair(self.pid, self.tid), self.span.start.0, self.span.len(), self.offset.0]);
        let access = words(&[pair(self.protection, self.flags)]);
        put_record(out, kind::MMAP2, misc, &[&place, &identity, &access, &padded(&self.name, 8), &self.tail])
    }
}

fn is_jitted(path: &[u8]) -> bool {
    path.ends_with(b".so") && path.rsplit(|&byte| byte == b'/').next().is_some_and(|base| base.starts_with(b"jitted-"))
}

/// A record that changes what later samples mean.
#[derive(Clone)]
pub(crate) enum Change {
    Mmap(Mmap),
    Comm {
        pid: Pid,
        tid: Pid,
        name: Name,
        exec: bool,
    },
    Fork {
        pid: Pid,
        tid: Pid,
        parent: Pid,
        parent_tid: Pid,
    },
    Exit {
        pid: Pid,
        tid: Pid,
    },
    /// Kernel code that came to be at run time, such as a BPF program.
    KernelSymbol {
        span: Span<ProcessAddr>,
        name: Name,
        removed: bool,
    },
    /// The kernel dropped this many records.
    Lost(u64),
    /// How many of the dropped ones were samples.
    LostSamples(u64),
}

impl Change {
    pub fn parse(record: Raw<'_>) -> Option<Self> {
        let mut body = record.body();
        Some(match record.kind() {
            kind::MMAP | kind::MMAP2 => Self::Mmap(Mmap::parse(record)?),
            kind::COMM => {
                let (pid, tid) = (body.u32()?, body.u32()?);
                Self::Comm { pid, tid, name: Name::new(until_nul(body.0)), exec: record.misc() & COMM_EXEC != 0 }
            }
            kind::FORK => {
                let (pid, parent, tid, parent_tid) = (body.u32()?, body.u32()?, body.u32()?, body.u32()?);
                Self::Fork { pid, tid, parent, parent_tid }
            }
            kind::EXIT => Self::Exit { pid: body.u32()?, tid: body.at(4).u32()? },
            kind::KSYMBOL => {
                let (addr, len, _, flags) = (body.u64()?, body.u32()?, body.u16()?, body.u16()?);
                let (span, name) = (Span::sized(ProcessAddr(addr), len.into()), Name::new(until_nul(body.0)));
                Self::KernelSymbol { span, name, removed: flags & 1 != 0 }
            }
            kind::LOST => Self::Lost(body.at(8).u64()?),
            kind::LOST_SAMPLES => Self::LostSamples(body.u64()?),
            _ => return None,
        })
    }
}

pub(crate) fn write_comm(out: &mut Vec<u8>, pid: Pid, tid: Pid, name: &[u8], trailer: &[u8]) {
    put_record(out, kind::COMM, 2, &[&words(&[pair(pid, tid)]), &padded(name, 8), trailer]);
}

fn write_symbol(out: &mut Vec<u8>, span: Span<ProcessAddr>, flags: u16, name: &[u8], trailer: &[u8]) {
    const BPF: u32 = 1;
    let fields = words(&[span.start.0, pair(span.len() as u32, BPF | u32::from(flags) << 16)]);
    put_record(out, kind::KSYMBOL, 0, &[&fields, &padded(name, 8), trailer]);
}

pub(crate) fn write_bpf_symbol(out: &mut Vec<u8>, span: Span<ProcessAddr>, name: &[u8], trailer: &[u8]) {
    write_symbol(out, span, 0, name, trailer);
}

/// perf forgets the kernel mapping that starts there, a module's too.
pub(crate) fn write_symbol_removal(out: &mut Vec<u8>, span: Span<ProcessAddr>, trailer: &[u8]) {
    write_symbol(out, span, 1, b"module", trailer);
}
