//! The one place that decides whether a file is the mapped one.

use super::{Trust, content};
use crate::addr::{Address, FileOffset, PAGE, ProcessAddr, Span};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::error::cause;
use crate::id::{BuildId, Inode};
use crate::process::Process;
use crate::process::maps::{DELETED, Mapping};
use crate::reason::Reason;
use crate::store::snapshot::Proof;
use crate::sys::{fs, query};
use crate::text::Name;
use std::cell::{Cell, OnceCell};

/// A mapping, and all that is known about its file.
#[derive(Default)]
pub(crate) struct Wanted<'a> {
    pub span: Span<ProcessAddr>,
    pub offset: FileOffset,
    /// Without ` (deleted)`.
    pub path: Name,
    pub inode: Option<Inode>,
    /// The inode's generation, or 0.
    pub generation: u64,
    /// The process that maps it right now, and all of that process's mappings.
    pub live: Option<(&'a Process, &'a [Mapping])>,
    /// For a recorded mapping, the wall time by which it had been made. Since then its inode may
    /// have been rewritten, or freed and used again.
    pub mapped_by: i64,
    /// Whether it is the process's executable.
    pub is_main: bool,
    pub build_id: OnceCell<Option<BuildId>>,
    pub memory_is_silent: Cell<bool>,
}

impl<'a> Wanted<'a> {
    pub fn live(process: &'a Process, all: &'a [Mapping], mapping: &Mapping) -> Self {
        Self {
            span: mapping.span,
            offset: mapping.offset,
            path: mapping.name.without_suffix(DELETED),
            inode: Some(mapping.inode),
            live: Some((process, all)),
            is_main: all.iter().find(|other| other.inode.number != 0).is_some_and(|first| first.inode == mapping.inode),
            ..Self::default()
        }
    }

    /// The pages come from the file, so they would not answer either.
    pub fn give_up_on_memory(&self) {
        self.memory_is_silent.set(true);
    }

    fn process(&self) -> Option<&'a Process> {
        self.live.map(|(process, _)| process).filter(|_| !self.memory_is_silent.get())
    }

    pub fn build_id(&self) -> Option<BuildId> {
        *self.build_id.get_or_init(|| {
            let (process, (_, all)) = (self.process()?, self.live?);
            process.mapped_build_id(self.span.start).or_else(|| {
                let before = &all[..all.partition_point(|other| other.span.start <= self.span.start)];
                let head = before
                    .iter()
                    .rev()
                    .take(64)
                    .find(|other| Some(other.inode) == self.inode && other.offset.0 == 0)?;
                header_at(process, head.span.start)?.build_id
            })
        })
    }

    pub fn identity(&self) -> String {
        match (self.build_id(), self.inode) {
            (Some(id), _) => format!("build ID {id}"),
            (None, Some(inode)) => inode.to_string(),
            (None, None) => "no identity".into(),
        }
    }

    /// Whether `file` is the mapped inode, with the content that it had then.
    pub fn is_inode_of(&self, file: &Blob) -> bool {
        let Some((mapped, stamp)) = self.inode.zip(file.stamp()) else { return false };
        if self.live.is_some() {
            return mapped == stamp.inode;
        }
        let same = mapped == stamp.inode || (mapped.number == stamp.inode.number && fs::has_ambiguous_device(file));
        let generation = || file.file().and_then(query::generation);
        same && (self.generation == 0 || generation().is_none_or(|own| own == self.generation))
            && fs::written_at(file).is_some_and(|written| written <= self.mapped_by)
    }

    /// Whether the mapped code is the same as `elf`'s, if the memory can be read and holds any.
    fn has_content_of(&self, elf: &Elf) -> Option<bool> {
        let (process, mapped) = (self.process()?, Span::sized(self.offset, self.span.len()));
        let Some(code) = elf.code().find(|code| code.in_file().overlaps(mapped)) else { return Some(false) };
        let bias = self.span.start.0.wrapping_sub(code.addr_of(self.offset).0);
        let agreement = content::compare(process, &content::Load { elf: elf.clone(), bias }, self.span, true).ok()?;
        if agreement.contradicted { Some(false) } else { agreement.is_strong().then_some(true) }
    }

    /// Whether one of `elf`'s code segments would be mapped exactly like this, for some page size.
    fn fits(&self, elf: &Elf) -> bool {
        let mapped = Span::sized(self.offset, self.span.len());
        let pages =
            |code: Span<FileOffset>, size: u64| (code.start.0 & !(size - 1), code.end.0.checked_next_multiple_of(size));
        elf.code().any(|code| {
            let placed = !elf.fixed || code.addr_of(self.offset).0 == self.span.start.0;
            placed
                && [PAGE, 4 * PAGE, 16 * PAGE]
                    .iter()
                    .any(|&size| pages(code.in_file(), size) == (mapped.start.0, Some(mapped.end.0)))
        })
    }
}

/// The ELF header and notes in the page at `addr`, if it holds any.
pub(super) fn header_at(process: &Process, addr: ProcessAddr) -> Option<Elf> {
    Elf::parse(Blob::from_bytes(process.memory(Span::sized(addr, PAGE)).ok()?)).ok()
}

pub(super) fn check(wanted: &Wanted<'_>, file: Blob, trust: Trust) -> Result<(Elf, Proof), (Reason, String)> {
    // A process can exec between our reading its maps and opening the link.
    let handle = trust == Trust::Handle
        && file.stamp().map(|stamp| stamp.inode.number) == wanted.inode.map(|inode| inode.number);
    let same_file = handle || wanted.is_inode_of(&file);
    let unusable = |why: String, reason: Reason| (if same_file { reason } else { Reason::Mismatch }, why);
    let elf = Elf::parse(file).map_err(|error| unusable(cause(&error), Reason::NotElf))?;
    if fs::is_oversized(&elf.blob) {
        return Err(unusable(format!("{} bytes, beyond the limit", elf.blob.len()), Reason::TooLarge));
    }
    if !elf.has_code() {
        return Err(unusable("it holds no code".into(), Reason::NotElf));
    }
    let by_identity = if handle { Proof::Handle } else { Proof::Inode };
    if same_file && wanted.live.is_some() && !fs::is_on_overlay(&elf.blob) {
        return Ok((elf, by_identity));
    }
    let mismatch = |elf: &Elf| Err((Reason::Mismatch, format!("another file, with {}", elf.identity())));
    if let Some(mapped) = wanted.build_id() {
        let same = elf.build_id.is_some_and(|own| own.matches(mapped));
        return if same { Ok((elf, if handle { Proof::Handle } else { Proof::BuildId })) } else { mismatch(&elf) };
    }
    let is_program = || elf.fixed || elf.soname().is_none();
    let vouched = trust == Trust::Path || (trust == Trust::Named && wanted.is_main && is_program());
    match wanted.has_content_of(&elf) {
        Some(false) => mismatch(&elf),
        _ if same_file => Ok((elf, by_identity)),
        Some(true) => Ok((elf, Proof::Content)),
        None if !wanted.fits(&elf) => mismatch(&elf),
        None if vouched => Ok((elf, Proof::Unverified)),
        None => Err((Reason::Unproven, "its segments fit, but nothing shows that it is the same file".into())),
    }
}

/// Whether two files are the same build, of which one may be stripped or hold only debug sections.
pub(crate) fn same_program(one: &Elf, other: &Elf) -> bool {
    if one.build_id.is_some() || other.build_id.is_some() {
        return one.build_id == other.build_id;
    }
    let layout = |elf: &Elf| elf.code().map(|code| (code.addr, code.in_file())).collect::<Vec<_>>();
    let same_bytes = |(_, code): &(_, Span<FileOffset>)| {
        // Stripping changes the file header, which some linkers put in the code segment.
        let start = code.start.0.max(content::HEADER);
        let (ours, mut at) = (one.blob.slice(start, code.end.0.saturating_sub(start)), FileOffset(start));
        let compared = ours.for_each_chunk(|chunk| {
            let theirs = other.blob.read(at.0, chunk.len() as u64)?;
            at = at.plus(chunk.len() as u64);
            if theirs == chunk { Ok(()) } else { Err(std::io::ErrorKind::InvalidData.into()) }
        });
        compared.is_ok()
    };
    one.blob.key() == other.blob.key()
        || (one.has_code() && other.has_code() && layout(one) == layout(other) && layout(one).iter().all(same_bytes))
}
