//! Whether a runtime holds the lines of its map back, as by flushing them on a timer.
//!
//! Its map then looks like that of one which compiles in bursts. The samples may tell the two apart, by showing
//! code that runs before its line is written.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::lifetime::Lifetime;
use crate::base::mapping::Backing;
use crate::perfdata::CpuMode;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::resolve::Resolver;
use crate::runtimes::{JitCode, LogFormat, Owner};
use rustc_hash::FxHashMap;

/// A stream keeps this many samples of a process that have no line yet.
const MOST_UNLISTED: usize = 64;

/// The earliest sample at an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FirstRun {
    addr: ProcessAddr,
    time: u64,
}

/// For each address space, its first runs outside any file, in the order of their addresses.
pub(super) type FirstRuns = FxHashMap<AddressSpaceId, Vec<FirstRun>>;

/// What the samples of one address space have shown. A stream keeps it from one batch to the next.
#[derive(Default)]
pub(super) struct Lateness {
    /// Whether there has been a sign that lines are held back.
    pub is_seen: bool,
    unlisted: Vec<FirstRun>,
    /// A function whose addresses had samples long before its line. Other code may have been there, but hardly twice.
    early_function: Option<Span<ProcessAddr>>,
}

impl Lateness {
    /// Takes in samples of a process that has no log yet.
    pub fn add_unlisted(&mut self, runs: &[FirstRun]) {
        let room = MOST_UNLISTED - self.unlisted.len();
        self.unlisted.extend(runs.iter().take(room));
    }

    /// Takes in samples, and says whether any of them, or of the earlier ones that had no line, came before its line.
    pub fn finds_early_sample(&mut self, runs: &[FirstRun], code: &JitCode) -> bool {
        let earlier = std::mem::take(&mut self.unlisted);
        // The last answer, which most of the next addresses share.
        let mut known = None;
        for &run in runs.iter().chain(&earlier) {
            known.take_if(|known: &mut Lifetime<Owner>| {
                !known.span.contains(run.addr) || !known.during.contains(&run.time)
            });
            let found = known.get_or_insert_with(|| code.at(run.addr, run.time));
            match &found.owner {
                Some(owner) if owner.is_listed() => {}
                Some(_) if code.maps_with_next_write(run.addr, run.time) => return true,
                Some(Owner::Function(function, _)) if function.kind() == LogFormat::Map => {
                    let first = *self.early_function.get_or_insert(function.span());
                    if first != function.span() {
                        return true;
                    }
                }
                None if self.unlisted.len() < MOST_UNLISTED => self.unlisted.push(run),
                _ => {}
            }
        }
        false
    }
}

pub(super) fn any_is_in(runs: &[FirstRun], span: Span<ProcessAddr>) -> bool {
    let first = runs.partition_point(|run| run.addr < span.start);
    runs.get(first).is_some_and(|run| span.contains(run.addr))
}

impl Resolver<'_> {
    /// Keeps some samples of a process that has no log, since a later batch of a stream may bring their lines.
    pub(super) fn note_unlisted(&self, space: AddressSpaceId) {
        let runs = self.first_runs(space);
        if !runs.is_empty() {
            let mut all = self.jits.lateness.borrow_mut();
            all.entry(space).or_default().add_unlisted(runs);
        }
    }

    pub(super) fn first_runs(&self, space: AddressSpaceId) -> &[FirstRun] {
        self.all_first_runs().get(&space).map_or(&[], Vec::as_slice)
    }

    pub(super) fn all_first_runs(&self) -> &FirstRuns {
        self.jits.first_runs.get_or_init(|| self.find_first_runs())
    }

    fn find_first_runs(&self) -> FirstRuns {
        let timeline = self.timeline();
        let mut is_outside_files = FxHashMap::default();
        let mut cursor = Cursor::new(timeline);
        let mut all = FirstRuns::default();
        for (key, count) in self.session.sample_counts.at_exact_addresses() {
            if key.mode == CpuMode::User
                && let Some(space) = cursor.space(key.pid, count.first)
                && let Some(map) = cursor.map(space, key.addr, count.first)
                && *is_outside_files.entry(map).or_insert_with(|| {
                    let backing = timeline.map(map).record.backing();
                    matches!(backing, Backing::Anonymous | Backing::Pool)
                })
            {
                let owner = timeline.space(space).leader.unwrap_or(space);
                all.entry(owner).or_default().push(FirstRun {
                    addr: key.addr,
                    time: count.first,
                });
            }
        }
        all.values_mut().for_each(|runs| runs.sort_unstable());
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtimes::tests::{code, watched};

    #[test]
    fn samples_long_before_their_lines_are_a_sign_only_in_a_second_function() {
        let parts: [(&[u8], _, _); 4] = [
            (b"10 8 a\n", 0, 10),
            (b"20 8 b\n", 30, 40),
            (b"30 8 c\n", 50, 60),
            (b"40 8 d\n", 70, 80),
        ];
        let map = code(&[watched("perf-1.map", &parts)]);
        for (addrs, is_sign) in [([0x30, 0x34], false), ([0x30, 0x40], true)] {
            let runs = addrs.map(|addr| FirstRun {
                addr: ProcessAddr(addr),
                time: 20,
            });
            let found = Lateness::default().finds_early_sample(&runs, &map);
            assert_eq!(found, is_sign, "{addrs:x?}");
        }
    }
}
