//! A stack usually ends as the one before it did, and those outer frames need no second look.

use super::timeline::ImageId;
use crate::perfdata::Fields;
use std::ops::Range;

#[derive(Default)]
pub(crate) struct OuterFrames {
    words: Vec<u8>,
    image: Option<ImageId>,
    /// From the last sample until one of its addresses changes its meaning.
    valid: Range<u64>,
}

impl OuterFrames {
    /// Gives `look` the words of a stack, but for those that an earlier sample had with the same meaning.
    /// It answers until when that meaning holds.
    #[inline]
    pub fn skip(&mut self, stack: Fields<'_>, image: ImageId, time: u64, look: impl FnMut(u64) -> u64) {
        if self.image.replace(image) != Some(image) || !self.valid.contains(&time) {
            self.words.clear();
            self.valid.end = u64::MAX;
        }
        let same = stack.words().rev().zip(Fields(&self.words).words().rev()).take_while(|(new, old)| new == old);
        let new = stack.words().len() - same.count();
        self.valid = time..stack.words().take(new).map(look).fold(self.valid.end, u64::min);
        self.words.clear();
        self.words.extend(stack.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_skipped_only_later_in_one_address_space_while_their_meaning_holds() {
        let mut outer = OuterFrames::default();
        let mut looked_at = |words: &[u64], image, time| {
            let mut seen = Vec::new();
            outer.skip(Fields(&crate::perfdata::words(words)), ImageId(image), time, |word| {
                seen.push(word);
                if word == 3 { 50 } else { u64::MAX }
            });
            seen
        };
        assert_eq!(looked_at(&[1, 2, 3], 1, 10), [1, 2, 3]);
        assert_eq!(looked_at(&[4, 5, 2, 3], 1, 20), [4, 5]);
        assert_eq!(looked_at(&[2, 3], 1, 15), [2, 3]);
        assert_eq!(looked_at(&[2, 3], 2, 30), [2, 3]);
        assert_eq!(looked_at(&[1, 2, 3], 2, 49), [1]);
        assert_eq!(looked_at(&[1, 2, 3], 2, 50), [1, 2, 3]);
    }
}
