//! Whether a recording may lack the record of a mapping.
//!
//! The kernel drops records while a ring buffer is full, and reports that with the next record that fits. A buffer's
//! last loss therefore shows only in the count that perf reads at its end. But some kernels also count samples of a
//! fast software clock as lost where there was room, which says nothing about mappings.

/// perf's ring buffers have 512 KiB unless `-m` is given. One is full with room for less than the largest record.
const FILLS_DEFAULT_BUFFER: u64 = (512 - 64) << 10;
/// perf 7.3 does not note its options. In a short recording, a higher count than this is the sign of a small `-m`.
const MOST_MISCOUNTED: u64 = 16;

#[derive(Clone, Copy, Default)]
pub(crate) struct Losses {
    /// How many records the kernel has reported as dropped.
    reported: u64,
    /// The latest time before which records may have been dropped. The kernel does not say since when.
    last_loss: Option<u64>,
    /// The count that perf has read at its end.
    final_count: u64,
    /// Whether perf was told to record in a way that may miss a mapping at any time.
    pub misses_mappings: bool,
    /// Whether perf is known to have been given `-m`.
    pub has_own_buffer_size: bool,
    /// The size of all the records.
    pub recorded_bytes: u64,
}

impl Losses {
    pub fn add_report(&mut self, count: u64, time: u64) {
        self.reported = self.reported.saturating_add(count);
        self.note_loss(time);
    }

    /// Notes that records may have been dropped at any time before this one.
    pub fn note_loss(&mut self, time: u64) {
        self.last_loss = self.last_loss.max(Some(time));
    }

    pub fn add_final_count(&mut self, count: u64) {
        self.final_count = self.final_count.saturating_add(count);
    }

    pub fn count(&self) -> u64 {
        self.reported.max(self.final_count)
    }

    pub fn unreported(&self) -> u64 {
        self.final_count.saturating_sub(self.reported)
    }

    /// A value that changes with each news of a loss.
    pub fn news(&self) -> impl PartialEq + use<> {
        (self.last_loss, self.reported, self.final_count)
    }

    /// Whether the record of a mapping that was made at `time` or later may be missing.
    pub fn may_follow(&self, time: u64) -> bool {
        self.misses_mappings
            || self.last_loss >= Some(time)
            || (self.unreported() > 0 && self.may_have_filled_a_buffer())
    }

    fn may_have_filled_a_buffer(&self) -> bool {
        self.last_loss.is_some()
            || self.has_own_buffer_size
            || self.recorded_bytes >= FILLS_DEFAULT_BUFFER
            || self.final_count > MOST_MISCOUNTED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_covers_the_time_before_it_and_an_unreported_loss_all_of_it() {
        let mut losses = Losses::default();
        losses.add_report(5, 100);
        losses.add_final_count(5);
        assert!(losses.may_follow(100));
        assert!(!losses.may_follow(101));
        losses.add_final_count(1);
        assert!(losses.may_follow(101));
    }

    #[test]
    fn the_final_count_is_a_loss_unless_no_buffer_can_have_been_full() {
        for (final_count, recorded_bytes, has_own_buffer_size, is_loss) in [
            (0, 1 << 30, true, false),
            (1, 100_000, false, false),
            (1, 500_000, false, true),
            (1, 100_000, true, true),
            (17, 100_000, false, true),
        ] {
            let losses = Losses {
                final_count,
                has_own_buffer_size,
                recorded_bytes,
                ..Losses::default()
            };
            assert_eq!(
                losses.may_follow(100),
                is_loss,
                "{final_count} {recorded_bytes}"
            );
        }
    }
}
