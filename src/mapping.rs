//! The lines of /proc/PID/maps.

use crate::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::id::Inode;
use crate::text::{Name, hex, word};
use serde::{Deserialize, Serialize};

/// What the kernel appends to the name of a file that has been unlinked.
pub(crate) const DELETED: &str = " (deleted)";
/// What we append to the name of a mapping that perf would take other code for.
pub(crate) const UNVERIFIED: &str = " (unverified)";
/// The library that all JIT code is shown in.
pub(crate) const JIT: &str = "/[JIT]";
/// What stands for the name of JIT code whose owner is not known.
pub(crate) const CONTESTED: &str = "[contested JIT code]";
/// Under this name perf treats a vDSO like any other library.
pub(crate) const VDSO: &str = "/linux-vdso.so.1";

/// The path in a mapping's name, without the marks that the kernel and `inject` add.
pub(crate) fn path_of(name: &Name) -> Name {
    name.without_suffix(UNVERIFIED).without_suffix(DELETED)
}

/// Whether a mapping is only there to announce a jitdump.
pub(crate) fn is_jit_marker(name: &Name) -> bool {
    let base = path_of(name).base();
    base.starts_with(b"jit-") && base.ends_with(b".dump")
}

/// What to call a mapping that has no binary.
pub(crate) fn display_name(name: &Name) -> String {
    if name.is_empty() { "//anon".into() } else { path_of(name).to_string() }
}

/// A path as a gVisor stub or sentry shows it, as the guest knows it. The gofer keeps the container's root at /root.
pub(crate) fn guest_path(path: &Name) -> Name {
    path.strip_prefix(b"/root").filter(|rest| rest.starts_with(b"/")).map_or_else(|| path.clone(), Name::new)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Mapping {
    pub span: Span<ProcessAddr>,
    pub offset: FileOffset,
    pub inode: Inode,
    pub name: Name,
    pub executable: bool,
    pub writable: bool,
}

/// What is behind a mapping, going by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    File,
    /// Memory with no file.
    Anonymous,
    /// A file that gVisor hands out page by page, so that an offset means something only for a while.
    Pool,
    Vdso,
    /// Other pages that the kernel provides.
    Kernel,
}

impl Backing {
    pub fn of(name: &Name) -> Self {
        let anonymous = ["//anon", "[heap]", "[stack", "[anon", "/dev/zero", "/anon_hugepage", "/SYSV"];
        // .NET and Erlang map their JIT's memory twice, to write to it and to run it.
        let doubled = ["/memfd:doublemapper", "/memfd:vmem"];
        let pools = ["memfd:runsc-memory", ".gvisor.filestore", "runsc-filestore"];
        let starts = |name: &[u8], prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
        match &**name {
            whole if whole.starts_with(b"[vdso]") => Self::Vdso,
            whole if whole.is_empty() || starts(whole, &anonymous) || starts(whole, &doubled) => Self::Anonymous,
            [b'[', ..] => Self::Kernel,
            whole if whole.rsplit(|&byte| byte == b'/').next().is_some_and(|base| starts(base, &pools)) => Self::Pool,
            _ => Self::File,
        }
    }
}

impl Mapping {
    pub fn backing(&self) -> Backing {
        Backing::of(&self.name)
    }

    pub fn offset_at(&self, addr: ProcessAddr) -> FileOffset {
        self.offset.plus(addr.since(self.span.start))
    }

    pub fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.span.len())
    }

    /// The part of this mapping at `span`.
    pub fn part(&self, span: Span<ProcessAddr>) -> Self {
        Self { span, offset: self.offset_at(span.start), ..self.clone() }
    }

    /// Whether it maps the same thing at the same place. A file may have been renamed or deleted between.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.span, self.offset, self.inode) == (other.span, other.offset, other.inode)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let halves = |text: &[u8], separator: u8| {
            let at = text.iter().position(|&byte| byte == separator)?;
            Some((hex(&text[..at])?, hex(&text[at + 1..])?))
        };
        let (range, rest) = word(line);
        let (access, rest) = word(rest);
        let (offset, rest) = word(rest);
        let (device, rest) = word(rest);
        let (number, name) = word(rest);
        let ((start, end), (major, minor)) = (halves(range, b'-')?, halves(device, b':')?);
        Some(Self {
            span: Span { start: ProcessAddr(start), end: ProcessAddr(end) },
            offset: FileOffset(hex(offset)?),
            inode: Inode {
                major: major as u32,
                minor: minor as u32,
                number: std::str::from_utf8(number).ok()?.parse().ok()?,
            },
            name: unescape(name),
            executable: access.get(2) == Some(&b'x'),
            writable: access.get(1) == Some(&b'w'),
        })
    }

    /// The mapping as a line of a maps file.
    pub fn line(&self) -> Vec<u8> {
        let (Span { start, end }, Inode { major, minor, number }) = (self.span, self.inode);
        let (write, execute) = (if self.writable { 'w' } else { '-' }, if self.executable { 'x' } else { '-' });
        let fields = format!(
            "{:08x}-{:08x} r{write}{execute}p {:08x} {major:02x}:{minor:02x} {number} ",
            start.0, end.0, self.offset.0
        );
        let name = self.name.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\\012"[..]);
        [fields.as_bytes(), &name, b"\n"].concat()
    }
}

/// The kernel escapes a newline, and nothing else.
fn unescape(mut name: &[u8]) -> Name {
    let mut bytes = Vec::new();
    while let Some(at) = memchr::memchr_iter(b'\\', name).find(|&at| name[at..].starts_with(b"\\012")) {
        bytes.extend([&name[..at], b"\n"].concat());
        name = &name[at + 4..];
    }
    if bytes.is_empty() { Name::new(name) } else { Name::new([&bytes, name].concat()) }
}

/// Sorted and without overlaps, even if the process changed its mappings while they were read.
pub(crate) fn parse(text: &[u8]) -> Vec<Mapping> {
    let mut mappings: Vec<Mapping> = text.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect();
    mappings.retain(|mapping| !mapping.span.is_empty());
    mappings.dedup_by(|next, kept| next.span.start < kept.span.end);
    mappings
}
