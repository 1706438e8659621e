//! A stack usually ends as the one before it did, and those outer frames need no second scan. Without this, `inject`
//! of the benchmark's Node recording takes 1.3 times as long.

use super::timeline::AddressSpaceId;
use crate::perfdata::Fields;
use std::ops::Range;

#[derive(Default)]
pub(super) struct OuterFrames {
    /// The stack of the last sample, and its address space.
    words: Vec<u8>,
    space: Option<AddressSpaceId>,
    /// From the last sample until one of its addresses changes its meaning.
    valid: Range<u64>,
}

impl OuterFrames {
    /// Gives `scan` the words of a stack, but for those that an earlier sample had with the same meaning.
    /// `scan` answers until when that meaning holds.
    #[inline]
    pub fn scan_new(
        &mut self,
        stack: Fields<'_>,
        space: AddressSpaceId,
        time: u64,
        mut scan: impl FnMut(u64) -> u64,
    ) {
        if self.space != Some(space) || !self.valid.contains(&time) {
            self.space = Some(space);
            self.words.clear();
            self.valid.end = u64::MAX;
        }
        let new_count = stack.words().len() - common_outer_words(stack, Fields(&self.words));
        let mut until = self.valid.end;
        for word in stack.words().take(new_count) {
            until = until.min(scan(word));
        }
        self.valid = time..until;
        self.words.clear();
        self.words.extend(stack.0);
    }
}

/// How many words two stacks have in common at their ends.
#[inline]
fn common_outer_words(one: Fields<'_>, other: Fields<'_>) -> usize {
    let pairs = one.words().rev().zip(other.words().rev());
    pairs.take_while(|(one, other)| one == other).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_skipped_only_later_in_one_address_space_while_their_meaning_holds() {
        let mut outer = OuterFrames::default();
        let mut scanned_at = |words: &[u64], space, time| {
            let mut seen = Vec::new();
            outer.scan_new(
                Fields(&crate::perfdata::words(words)),
                AddressSpaceId(space),
                time,
                |word| {
                    seen.push(word);
                    if word == 3 { 50 } else { u64::MAX }
                },
            );
            seen
        };
        assert_eq!(scanned_at(&[1, 2, 3], 1, 10), [1, 2, 3]);
        assert_eq!(scanned_at(&[4, 5, 2, 3], 1, 20), [4, 5]);
        assert_eq!(scanned_at(&[2, 3], 1, 15), [2, 3]);
        assert_eq!(scanned_at(&[2, 3], 2, 30), [2, 3]);
        assert_eq!(scanned_at(&[1, 2, 3], 2, 49), [1]);
        assert_eq!(scanned_at(&[1, 2, 3], 2, 50), [1, 2, 3]);
    }
}
