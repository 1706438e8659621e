//! The words of call chains that have been scanned already. Millions of frames have only thousands of return addresses.
//! Without this, `inject` of the benchmark's large recording takes more than twice as long.

use super::timeline::AddressSpaceId;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Each process has addresses of its own, so the table is emptied at this size.
const MOST_WORDS: usize = 1 << 17;

/// For each word, the time from the sample that it was scanned for until its meaning changes.
#[derive(Default)]
pub(super) struct SeenWords(FxHashMap<(AddressSpaceId, u64), Range<u64>>);

impl SeenWords {
    /// Gives `word` to `scan`, unless an earlier sample had it with the same meaning. Both this and `scan` answer
    /// until when that meaning holds.
    #[inline]
    pub fn scan_once(
        &mut self,
        space: AddressSpaceId,
        time: u64,
        word: u64,
        scan: &mut impl FnMut(u64) -> u64,
    ) -> u64 {
        match self.0.get(&(space, word)) {
            Some(valid) if valid.contains(&time) => valid.end,
            _ => self.scan_anew(space, time, word, scan),
        }
    }

    #[inline(never)]
    fn scan_anew(
        &mut self,
        space: AddressSpaceId,
        time: u64,
        word: u64,
        scan: &mut impl FnMut(u64) -> u64,
    ) -> u64 {
        if self.0.len() >= MOST_WORDS {
            self.0.clear();
        }
        let until = scan(word);
        self.0.insert((space, word), time..until);
        until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_skipped_only_later_in_one_address_space_while_its_meaning_holds() {
        let mut seen = SeenWords::default();
        for (space, time, word, is_scanned) in [
            (1, 20, 7, true),
            (1, 30, 7, false),
            (1, 30, 8, true),
            (2, 30, 7, true),
            (1, 10, 7, true),
            (1, 49, 7, false),
            (1, 50, 7, true),
        ] {
            let mut was_scanned = false;
            let until = seen.scan_once(AddressSpaceId(space), time, word, &mut |_| {
                was_scanned = true;
                50
            });
            assert_eq!((was_scanned, until), (is_scanned, 50), "{time}");
        }
    }
}
