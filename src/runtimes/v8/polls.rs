//! Notes between walks when each isolate's count of full collections changes.
//!
//! A walk takes milliseconds, and a count only microseconds to read. The closer the time of a collection is known, the
//! fewer samples there are that may be from either side of it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;

struct Poll {
    collections: u32,
    /// When it began and ended, by the clock of our scans.
    during: Range<i64>,
    is_logged: bool,
}

impl Poll {
    fn log(&mut self, isolate: u64, lines: &mut String) {
        if !self.is_logged {
            let Range { start, end } = self.during;
            let collections = self.collections;
            _ = writeln!(lines, "@ {isolate:x} {collections:x} {start:x} {end:x}");
            self.is_logged = true;
        }
    }
}

/// Of the polls that find one count, only the first and the last are logged.
#[derive(Default)]
pub(crate) struct Polls {
    /// The last poll of each isolate.
    latest: BTreeMap<u64, Poll>,
    lines: String,
}

impl Polls {
    /// `counts` are all that [`super::Counter::poll`] has given in this time.
    pub fn add(&mut self, counts: Vec<(u64, u32)>, during: Range<i64>) {
        let mut ended = std::mem::take(&mut self.latest);
        for (isolate, collections) in counts {
            let mut poll = Poll {
                collections,
                during: during.clone(),
                is_logged: false,
            };
            match ended.get(&isolate) {
                Some(previous) if previous.collections == collections => _ = ended.remove(&isolate),
                _ => poll.log(isolate, &mut self.lines),
            }
            self.latest.insert(isolate, poll);
        }
        for (isolate, mut poll) in ended {
            poll.log(isolate, &mut self.lines);
        }
    }

    /// The lines for the changes since the last call.
    pub fn take_changes(&mut self) -> String {
        std::mem::take(&mut self.lines)
    }

    /// The same, with the latest polls too.
    pub fn take_all(&mut self) -> String {
        for (&isolate, poll) in &mut self.latest {
            poll.log(isolate, &mut self.lines);
        }
        self.take_changes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_and_the_last_poll_of_a_count_are_logged() {
        let mut polls = Polls::default();
        for (time, collections) in (0..).zip([4, 4, 4, 5, 5, 5]) {
            polls.add(vec![(9, collections)], time..time + 1);
        }
        assert_eq!(polls.take_changes(), "@ 9 4 0 1\n@ 9 5 3 4\n@ 9 4 2 3\n");
        assert_eq!(polls.take_all(), "@ 9 5 5 6\n");
        polls.add(Vec::new(), 6..7);
        assert_eq!(polls.take_all(), "");
    }
}
