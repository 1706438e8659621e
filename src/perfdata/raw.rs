//! What all records have in common: a header with a type, a `misc` field and a size.

use super::fields::Fields;
use std::iter;

pub(super) const RECORD_HEADER_SIZE: usize = 8;

/// Record types.
pub(crate) mod kind {
    pub use perf_event_open_sys::bindings::{
        PERF_RECORD_CALLCHAIN_DEFERRED as CALLCHAIN_DEFERRED, PERF_RECORD_CGROUP as CGROUP,
        PERF_RECORD_COMM as COMM, PERF_RECORD_EXIT as EXIT, PERF_RECORD_FORK as FORK,
        PERF_RECORD_KSYMBOL as KSYMBOL, PERF_RECORD_LOST as LOST,
        PERF_RECORD_LOST_SAMPLES as LOST_SAMPLES, PERF_RECORD_MMAP as MMAP,
        PERF_RECORD_MMAP2 as MMAP2, PERF_RECORD_NAMESPACES as NAMESPACES,
        PERF_RECORD_SAMPLE as SAMPLE, PERF_RECORD_SWITCH as SWITCH,
        PERF_RECORD_SWITCH_CPU_WIDE as SWITCH_CPU_WIDE,
    };

    // The perf tool writes the rest, so the kernel's headers do not have them.
    pub const HEADER_ATTR: u32 = 64;
    pub const HEADER_EVENT_TYPE: u32 = 65;
    pub const TRACING_DATA: u32 = 66;
    pub const HEADER_BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const ID_INDEX: u32 = 69;
    pub const AUXTRACE: u32 = 71;
    pub const EVENT_UPDATE: u32 = 78;
    pub const HEADER_FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// The bits of a record's `misc` field. What the high ones mean depends on the record's type.
pub(super) mod misc {
    use perf_event_open_sys::bindings as abi;

    pub const CPUMODE_MASK: u16 = abi::PERF_RECORD_MISC_CPUMODE_MASK as u16;
    pub const CPUMODE_UNKNOWN: u16 = abi::PERF_RECORD_MISC_CPUMODE_UNKNOWN as u16;
    pub const KERNEL: u16 = abi::PERF_RECORD_MISC_KERNEL as u16;
    pub const USER: u16 = abi::PERF_RECORD_MISC_USER as u16;
    pub const MMAP_DATA: u16 = abi::PERF_RECORD_MISC_MMAP_DATA as u16;
    pub const MMAP_BUILD_ID: u16 = abi::PERF_RECORD_MISC_MMAP_BUILD_ID as u16;
    pub const COMM_EXEC: u16 = abi::PERF_RECORD_MISC_COMM_EXEC as u16;

    /// The perf tool's flag for an entry in the table of build IDs that states the size of its ID.
    pub const BUILD_ID_SIZE: u16 = 1 << 15;
    /// The perf tool's flag for a count of samples that the user's `--filter` left out.
    pub const LOST_SAMPLES_BPF: u16 = 1 << 15;
}

/// Whose code a record is about: the low bits of its `misc` field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CpuMode {
    User,
    Kernel,
    /// A hypervisor or a virtual machine's guest.
    Other,
}

impl CpuMode {
    pub fn of(misc: u16) -> Self {
        match misc & misc::CPUMODE_MASK {
            misc::KERNEL => Self::Kernel,
            misc::USER | misc::CPUMODE_UNKNOWN => Self::User,
            _ => Self::Other,
        }
    }

    /// The `misc` field for a record that we write. We write none about a guest.
    pub(super) fn to_misc(self) -> u16 {
        match self {
            Self::Kernel => misc::KERNEL,
            Self::User | Self::Other => misc::USER,
        }
    }
}

/// The bytes of one record, with its header.
#[derive(Clone, Copy)]
pub(crate) struct RawRecord<'a>(pub &'a [u8]);

impl<'a> RawRecord<'a> {
    #[inline]
    pub fn kind(self) -> u32 {
        Fields(self.0).u32().unwrap_or(0)
    }

    #[inline]
    pub fn misc(self) -> u16 {
        Fields(self.0).at(4).u16().unwrap_or(0)
    }

    #[inline]
    pub fn body(self) -> Fields<'a> {
        Fields(self.0).at(RECORD_HEADER_SIZE)
    }

    /// The size that the record at the start of `bytes` states.
    #[inline]
    pub fn stated_size(bytes: &[u8]) -> Option<usize> {
        Fields(bytes).at(6).u16().map(usize::from)
    }

    /// The whole records at the start of `bytes`, such as a ring buffer's content.
    pub fn split(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        iter::from_fn(move || {
            let size = Self::stated_size(bytes)?;
            if size < RECORD_HEADER_SIZE {
                return None;
            }
            bytes.split_off(..size).map(RawRecord)
        })
    }
}

/// Appends a record whose body is made of `parts`. False if they are too long for one.
pub(crate) fn put_record(out: &mut Vec<u8>, kind: u32, misc: u16, parts: &[&[u8]]) -> bool {
    let body_size: usize = parts.iter().map(|part| part.len()).sum();
    let Ok(size) = u16::try_from(RECORD_HEADER_SIZE + body_size) else {
        return false;
    };
    out.reserve(size.into());
    out.extend(kind.to_le_bytes());
    out.extend(misc.to_le_bytes());
    out.extend(size.to_le_bytes());
    for part in parts {
        out.extend_from_slice(part);
    }
    true
}
