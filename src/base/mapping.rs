//! The lines of /proc/PID/maps.

use crate::base::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::base::id::{Inode, Pid};
use crate::base::text::{Name, base_name, hex, word};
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

/// How the names of memory that has no file start.
const ANONYMOUS: &[&str] = &[
    "//anon",
    "[heap]",
    "[stack",
    "[anon",
    "/dev/zero",
    "/anon_hugepage",
    "/SYSV",
];
/// .NET and Erlang map their JIT's memory twice through a memfd, once to write to it and once to run it.
const JIT_MEMFDS: &[&str] = &["/memfd:doublemapper", "/memfd:vmem"];
/// How the base names of gVisor's pools of pages start.
const POOLS: &[&str] = &["memfd:runsc-memory", ".gvisor.filestore", "runsc-filestore"];
/// The kernel writes a newline in a name like this, and escapes nothing else.
const ESCAPED_NEWLINE: &[u8] = b"\\012";

/// The path in a mapping's name, without the marks that the kernel and `inject` add.
pub(crate) fn path_of(name: &Name) -> Name {
    name.without_suffix(UNVERIFIED).without_suffix(DELETED)
}

/// Whether a mapping's name shows that it is only there to announce a jitdump. With another name, only the file can.
pub(crate) fn is_jit_marker(name: &Name) -> bool {
    let base = path_of(name).base();
    (base.starts_with(b"jit-") && base.ends_with(b".dump")) || pid_in_jitdump_name(&base).is_some()
}

/// The pid in `jit-PID.dump`, or in JavaScriptCore's `jit-TID-PID-RANDOM`, which may end in `.dump` too.
pub(crate) fn pid_in_jitdump_name(file_name: &[u8]) -> Option<Pid> {
    const RANDOM_LEN: usize = 6;
    let name = str::from_utf8(file_name).ok()?.strip_prefix("jit-")?;
    let stem = name.strip_suffix(".dump");
    if let Some(pid) = stem.and_then(|digits| digits.parse().ok()) {
        return Some(pid);
    }
    let (tid, rest) = stem.unwrap_or(name).split_once('-')?;
    let (pid, random) = rest.split_once('-')?;
    let is_random = random.len() == RANDOM_LEN && random.chars().all(|c| c.is_ascii_alphanumeric());
    if !is_random || tid.parse::<Pid>().is_err() {
        return None;
    }
    pid.parse().ok()
}

/// What to call a mapping that has no binary.
pub(crate) fn display_name(name: &Name) -> String {
    if name.is_empty() {
        "//anon".into()
    } else {
        path_of(name).to_string()
    }
}

/// A path as a gVisor stub or sentry shows it, as the guest knows it. The gofer keeps the container's root at /root.
pub(crate) fn guest_path(path: &Name) -> Name {
    match path.strip_prefix(b"/root") {
        Some(rest) if rest.starts_with(b"/") => Name::new(rest),
        _ => path.clone(),
    }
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
        if name.starts_with(b"[vdso]") {
            Self::Vdso
        } else if name.is_empty()
            || starts_with_any(name, ANONYMOUS)
            || starts_with_any(name, JIT_MEMFDS)
        {
            Self::Anonymous
        } else if name.starts_with(b"[") {
            Self::Kernel
        } else if starts_with_any(base_name(name), POOLS) {
            Self::Pool
        } else {
            Self::File
        }
    }
}

fn starts_with_any(name: &[u8], prefixes: &[&str]) -> bool {
    prefixes
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()))
}

impl Mapping {
    pub fn backing(&self) -> Backing {
        Backing::of(&self.name)
    }

    pub fn offset_at(&self, addr: ProcessAddr) -> FileOffset {
        self.offset.plus(addr.since(self.span.start))
    }

    /// The part of its file that it maps.
    pub fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.span.len())
    }

    /// The part of this mapping at `span`.
    pub fn part(&self, span: Span<ProcessAddr>) -> Self {
        Self {
            span,
            offset: self.offset_at(span.start),
            ..self.clone()
        }
    }

    /// Whether it maps the same thing at the same place. A file may have been renamed or deleted between.
    pub fn is_like(&self, other: &Self) -> bool {
        self.span == other.span && self.offset == other.offset && self.inode == other.inode
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let (range, rest) = word(line);
        let (access, rest) = word(rest);
        let (offset, rest) = word(rest);
        let (device, rest) = word(rest);
        let (number, name) = word(rest);
        let (start, end) = hex_pair(range, b'-')?;
        let (major, minor) = hex_pair(device, b':')?;
        Some(Self {
            span: Span {
                start: ProcessAddr(start),
                end: ProcessAddr(end),
            },
            offset: FileOffset(hex(offset)?),
            inode: Inode {
                major: major as u32,
                minor: minor as u32,
                number: str::from_utf8(number).ok()?.parse().ok()?,
            },
            name: unescape(name),
            executable: access.get(2) == Some(&b'x'),
            writable: access.get(1) == Some(&b'w'),
        })
    }

    /// The mapping as a line of a maps file.
    pub fn line(&self) -> Vec<u8> {
        let Inode {
            major,
            minor,
            number,
        } = self.inode;
        let write = if self.writable { 'w' } else { '-' };
        let execute = if self.executable { 'x' } else { '-' };
        let fields = format!(
            "{:08x}-{:08x} r{write}{execute}p {:08x} {major:02x}:{minor:02x} {number} ",
            self.span.start.0, self.span.end.0, self.offset.0
        );
        let name_lines: Vec<_> = self.name.split(|&byte| byte == b'\n').collect();
        [fields.as_bytes(), &name_lines.join(ESCAPED_NEWLINE), b"\n"].concat()
    }
}

/// The two hexadecimal numbers on either side of `separator`.
fn hex_pair(text: &[u8], separator: u8) -> Option<(u64, u64)> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((hex(&text[..at])?, hex(&text[at + 1..])?))
}

fn unescape(name: &[u8]) -> Name {
    // Hardly any name has a backslash, and this runs for every line.
    if memchr::memchr(b'\\', name).is_none() {
        return Name::new(name);
    }
    let mut bytes = Vec::new();
    let mut start = 0;
    for at in memchr::memmem::find_iter(name, ESCAPED_NEWLINE) {
        bytes.extend_from_slice(&name[start..at]);
        bytes.push(b'\n');
        start = at + ESCAPED_NEWLINE.len();
    }
    bytes.extend_from_slice(&name[start..]);
    Name::new(bytes)
}

/// The mappings in a maps file. They are sorted and do not overlap, even if they changed while the file was read.
pub(crate) fn parse(text: &[u8]) -> Vec<Mapping> {
    let mut mappings: Vec<Mapping> = text
        .split(|&byte| byte == b'\n')
        .filter_map(Mapping::parse)
        .collect();
    mappings.retain(|mapping| !mapping.span.is_empty());
    mappings.dedup_by(|next, kept| next.span.start < kept.span.end);
    mappings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_says_what_is_behind_a_mapping() {
        for (name, backing) in [
            ("", Backing::Anonymous),
            ("[anon:jit]", Backing::Anonymous),
            ("/memfd:doublemapper (deleted)", Backing::Anonymous),
            ("[vdso]", Backing::Vdso),
            ("[vsyscall]", Backing::Kernel),
            ("/memfd:runsc-memory (deleted)", Backing::Pool),
            ("/a/.gvisor.filestore.1", Backing::Pool),
            ("/runsc-filestore/app", Backing::File),
            ("/memfd:app (deleted)", Backing::File),
        ] {
            assert_eq!(Backing::of(&Name::new(name)), backing, "{name}");
        }
    }

    #[test]
    fn a_jitdump_s_usual_names_have_its_pid() {
        for (name, pid) in [
            ("jit-7.dump", Some(7)),
            ("jit-9-7-aB3dEf.dump", Some(7)),
            ("jit-9-7-aB3dEf", Some(7)),
            ("jit-7", None),
            ("jit-9-7-lib.so", None),
            ("jit-x-7-aB3dEf", None),
            ("perf-7.map", None),
        ] {
            assert_eq!(pid_in_jitdump_name(name.as_bytes()), pid, "{name}");
        }
    }

    #[test]
    fn a_line_comes_back_as_it_was_read() {
        let line = b"00001000-00002000 r-xp 00003000 fe:01 42 /a b\\012\\c\\012\n";
        let mapping = &parse(line)[0];
        assert_eq!(mapping.name, Name::new("/a b\n\\c\n"));
        assert_eq!(mapping.line(), line);
    }
}
