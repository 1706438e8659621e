//! Reading and writing the little-endian fields that records are made of.

use crate::base::text::until_nul;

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

    /// Takes a string and the NUL that ends it, and returns the string.
    pub fn c_string(&mut self) -> Option<&'a [u8]> {
        let text = until_nul(self.0);
        self.take(text.len() as u64 + 1)?;
        Some(text)
    }

    /// The fields from `offset` on, of which there are none if that is past the end.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self(self.0.get(offset..).unwrap_or_default())
    }

    /// Every remaining 64-bit field.
    pub fn words(self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator + Clone + 'a {
        let (words, _) = self.0.as_chunks();
        words.iter().map(|word| u64::from_le_bytes(*word))
    }
}

/// `text` with a NUL after it, padded to a multiple of `align`.
pub(crate) fn padded(text: &[u8], align: usize) -> Vec<u8> {
    let mut bytes = text.to_vec();
    bytes.resize((text.len() + 1).next_multiple_of(align), 0);
    bytes
}

/// The bytes of these 64-bit fields.
pub(crate) fn words(values: &[u64]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

/// Two 32-bit fields as one 64-bit one.
pub(crate) fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}
