//! perf.data: reading it record by record, and writing it back with some records changed.

pub(crate) mod attr;
mod blocks;
pub(crate) mod features;
pub(crate) mod header;
pub(crate) mod reader;
pub(crate) mod record;
pub(crate) mod rewrite;
pub(crate) mod sample;

/// Record types.
pub(crate) mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const KSYMBOL: u32 = 17;
    pub const CALLCHAIN_DEFERRED: u32 = 22;
    pub const HEADER_ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const HEADER_BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;

    pub const AUXTRACE: u32 = 71;
    pub const EVENT_UPDATE: u32 = 78;
    pub const HEADER_FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// Whose code a record is about: the low bits of its `misc` field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Mode {
    User,
    Kernel,
    /// A hypervisor or a virtual machine's guest.
    Other,
}

impl Mode {
    fn of(misc: u16) -> Self {
        match misc & 7 {
            1 => Self::Kernel,
            0 | 2 => Self::User,
            _ => Self::Other,
        }
    }
}

/// Reads little-endian fields off the front of a slice.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn take(&mut self, len: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(len).ok()?)
    }

    /// The field at `offset`, without moving on.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self(self.0.get(offset..).unwrap_or_default())
    }

    /// Every remaining 64-bit field.
    pub fn words(self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator + Clone + 'a {
        self.0.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
    }
}

/// One record, with its 8-byte header.
#[derive(Clone, Copy)]
pub(crate) struct Raw<'a>(pub &'a [u8]);

impl<'a> Raw<'a> {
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
        Fields(self.0).at(8)
    }

    /// The size that the record at the start of `bytes` states.
    #[inline]
    pub fn stated_size(bytes: &[u8]) -> Option<usize> {
        Fields(bytes).at(6).u16().map(usize::from)
    }

    /// The whole records at the start of `bytes`, such as a ring buffer's content.
    pub fn split(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || bytes.split_off(..Self::stated_size(bytes).filter(|&size| size >= 8)?).map(Raw))
    }
}

/// Appends a record made of `parts`. False if they are too long for one.
pub(crate) fn put_record(out: &mut Vec<u8>, kind: u32, misc: u16, parts: &[&[u8]]) -> bool {
    let Ok(size) = u16::try_from(8 + parts.iter().map(|part| part.len()).sum::<usize>()) else { return false };
    out.extend([&kind.to_le_bytes()[..], &misc.to_le_bytes(), &size.to_le_bytes()].concat());
    out.extend(parts.concat());
    true
}

/// `text` with a NUL after it, padded to a multiple of `align`.
pub(crate) fn padded(text: &[u8], align: usize) -> Vec<u8> {
    let mut bytes = text.to_vec();
    bytes.resize((text.len() + 1).next_multiple_of(align), 0);
    bytes
}

pub(crate) fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Two 32-bit fields as one 64-bit one.
pub(crate) fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}
