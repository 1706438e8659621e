//! Identities of files, processes, containers and boots.

use crate::base::addr::ProcessAddr;
use crate::base::text::printable;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;

/// A process id, as numbered where perf runs.
pub(crate) type Pid = u32;

/// A GNU build ID, cut to the 20 bytes that perf keeps. Its owner chose it, so it may be forged.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct BuildId {
    bytes: [u8; 20],
    len: u8,
}

/// The first bytes of each ID that this tool derives for perf's cache.
const DERIVED: [u8; 4] = *b"pmap";

impl BuildId {
    /// `None` for an ID that is empty or all zeros, which stands for no ID.
    pub fn new(id: &[u8]) -> Option<Self> {
        let len = id.len().min(20);
        let mut bytes = [0; 20];
        bytes[..len].copy_from_slice(&id[..len]);
        if bytes == [0; 20] {
            return None;
        }
        Some(Self {
            bytes,
            len: len as u8,
        })
    }

    /// An ID that follows from content alone, so that no binary can claim another's cache entry. It has the 4 bytes
    /// of [`DERIVED`], 6 of the binary's hash, and 10 of the symbol file's.
    pub fn derive(binary: Digest, symbol_file: Digest) -> Self {
        let mut bytes = [0; 20];
        bytes[..4].copy_from_slice(&DERIVED);
        bytes[4..10].copy_from_slice(&binary.0[..6]);
        bytes[10..].copy_from_slice(&symbol_file.0[..10]);
        Self { bytes, len: 20 }
    }

    /// Whether it is the ID of one of our entries in perf's cache, and not that of a real binary.
    pub fn is_derived(self) -> bool {
        self.len == 20 && self.bytes.starts_with(&DERIVED)
    }

    pub fn is_derived_from(self, binary: Digest) -> bool {
        self.is_derived() && self.bytes[4..10] == binary.0[..6]
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }

    /// Equality that ignores the zeros with which old perf pads a short ID.
    pub fn matches(self, other: Self) -> bool {
        self.bytes == other.bytes
    }

    /// `#1a2b3c4d`, which sets a binary apart from others of its name.
    pub fn tag(self) -> String {
        format!("#{}", hex::encode(&self.bytes[16..]))
    }

    /// `ab/cdef…`, the name below a `.build-id` directory.
    pub fn as_path(self) -> String {
        let hex = self.to_string();
        format!("{}/{}", &hex[..2], &hex[2..])
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

impl FromStr for BuildId {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::decode(text)
            .ok()
            .and_then(|id| Self::new(&id))
            .ok_or("not a build ID")
    }
}

/// The BLAKE3 hash of some content.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Digest {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| "not a BLAKE3 hash")?;
        Ok(Self(bytes))
    }
}

/// Lets serde and `{:?}` use a type's `Display` and `FromStr`.
macro_rules! stored_as_text {
    ($($name:ident),*) => {$(
        impl From<$name> for String {
            fn from(id: $name) -> String {
                id.to_string()
            }
        }
        impl TryFrom<String> for $name {
            type Error = &'static str;
            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}
stored_as_text!(BuildId, Digest);

/// A device and an inode number. Alone it identifies a file only while something holds that file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Inode {
    pub major: u32,
    pub minor: u32,
    pub number: u64,
}

impl fmt::Display for Inode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "inode {} on device {:02x}:{:02x}",
            self.number, self.major, self.minor
        )
    }
}

/// One state of one file: any write or replacement changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Stamp {
    pub inode: Inode,
    pub size: u64,
    /// Nanoseconds since the epoch, as is `changed`.
    pub modified: i64,
    pub changed: i64,
}

impl From<&Metadata> for Stamp {
    fn from(meta: &Metadata) -> Self {
        Self {
            inode: Inode {
                major: rustix::fs::major(meta.dev()),
                minor: rustix::fs::minor(meta.dev()),
                number: meta.ino(),
            },
            size: meta.len(),
            modified: in_nanoseconds(meta.mtime(), meta.mtime_nsec()),
            changed: in_nanoseconds(meta.ctime(), meta.ctime_nsec()),
        }
    }
}

/// It saturates, since a file's owner can set any time.
fn in_nanoseconds(seconds: i64, nanoseconds: i64) -> i64 {
    seconds
        .saturating_mul(1_000_000_000)
        .saturating_add(nanoseconds)
}

/// A container, and what people call it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Container {
    pub id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// `NAMESPACE/NAME`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
}

impl Container {
    /// A container of which only the ID is known.
    pub fn unnamed(id: String) -> Self {
        Self {
            id,
            name: None,
            pod: None,
        }
    }

    /// The same container with its text escaped, so that it is safe to show whoever wrote it.
    pub fn printable(self) -> Self {
        fn escaped(text: String) -> String {
            printable(text.as_bytes()).into_owned()
        }
        Self {
            id: escaped(self.id),
            name: self.name.map(escaped),
            pod: self.pod.map(escaped),
        }
    }

    /// Whether `wanted` is its whole ID, or its name in any case.
    pub fn has_name(&self, wanted: &str) -> bool {
        self.id == wanted
            || self
                .name
                .as_ref()
                .is_some_and(|name| name.eq_ignore_ascii_case(wanted))
    }

    /// The start of its ID, as `docker ps` shows it.
    pub fn short_id(&self) -> String {
        self.id.chars().take(12).collect()
    }
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "{name} ({})", self.short_id())?,
            None => f.write_str(&self.id)?,
        }
        if let Some(pod) = &self.pod {
            write!(f, " in pod {pod}")?;
        }
        Ok(())
    }
}

/// A process within one boot. The start time tells apart the owners of a reused pid.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct ProcessId {
    pub pid: Pid,
    /// Clock ticks since boot.
    pub start: u64,
}

/// When a file was last written, as its owner may set it, and last changed in any way, as nobody can.
/// Both are nanoseconds since the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileTimes {
    pub modified: i64,
    pub changed: i64,
}

/// What the filesystem says about a file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileState {
    pub inode: Inode,
    /// Tells apart the files that have had one inode number; 0 if unknown.
    pub generation: u64,
    pub times: FileTimes,
    pub born: Option<i64>,
    pub owner: u32,
    /// The ID of the mount that it was opened through. No hard link leads from one mount to another.
    pub mount: u64,
    pub filesystem: Filesystem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filesystem {
    /// A write copies a file up and keeps its inode number, while mappings keep the old bytes.
    Overlay,
    Btrfs,
    Other,
}

impl FileState {
    /// Whether this is the inode of a record. On overlayfs and btrfs, records and `fstat` give different devices.
    pub fn is_inode(&self, inode: Inode, generation: u64) -> bool {
        let is_same = match self.filesystem {
            Filesystem::Overlay | Filesystem::Btrfs => self.inode.number == inode.number,
            Filesystem::Other => self.inode == inode,
        };
        is_same && generations_agree(generation, self.generation)
    }
}

/// A generation of 0 is unknown, and so contradicts no other.
pub(crate) fn generations_agree(one: u64, other: u64) -> bool {
    one == other || one == 0 || other == 0
}

/// One boot of one kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Boot {
    pub id: String,
    /// Nanoseconds since the epoch.
    pub booted: i64,
    pub os_release: String,
    pub kernel_build_id: Option<BuildId>,
    /// Where KASLR put the kernel, if we may know.
    pub kernel_text: Option<ProcessAddr>,
    #[serde(default)]
    pub kernel_stext: Option<ProcessAddr>,
}

impl Boot {
    /// The symbols that a recording may give the kernel's place by, best first. arm64 may list no `_text`.
    pub fn kernel_bases(&self) -> impl Iterator<Item = (&'static str, ProcessAddr)> + use<> {
        [("_text", self.kernel_text), ("_stext", self.kernel_stext)]
            .into_iter()
            .filter_map(|(name, at)| Some((name, at?)))
    }

    pub fn kernel_base(&self) -> Option<(&'static str, ProcessAddr)> {
        self.kernel_bases().next()
    }
}
