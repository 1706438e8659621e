//! Where a recording's samples are: the addresses that need names, and how many samples each has.

use super::callers::CallerScan;
use super::cursor::Cursor;
use super::files::Recording;
use super::sample_counts::{SampleKey, Unsteady};
use super::session::Session;
use super::timeline::{AddressSpaceId, MapId, Timeline};
use crate::base::addr::{PAGE, ProcessAddr};
use crate::base::error::Result;
use crate::base::text::Name;
use crate::perfdata::CpuMode;
use crate::perfdata::sample::{OwnedSample, Sample};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::Range;

/// No code is in the first page, or in the last, whose addresses are the markers of a call chain.
const CODE_ADDRESSES: Range<u64> = PAGE..PAGE.wrapping_neg();
/// The kernel has the upper half of the addresses.
const FIRST_KERNEL_ADDRESS: u64 = 1 << 63;
/// A sample may have 64 KiB, so no more than this many are kept for their callers.
const MOST_FIRST_CALLERS: usize = 256;

#[derive(Default)]
pub(crate) struct Usage {
    /// The user-space addresses of each mapping with their samples, in order. One that only call chains have has none.
    pub hits: BTreeMap<MapId, Vec<(ProcessAddr, u64)>>,
    /// Whether `hits` has every address that perf will look up.
    pub is_complete: bool,
    /// The address spaces that have samples, in the kernel or out of it.
    pub spaces: FxHashSet<AddressSpaceId>,
    /// The kernel's addresses that samples or call chains have, each with its mapping.
    pub in_kernel: FxHashSet<(Option<MapId>, ProcessAddr)>,
    /// The number of samples that are not in user space.
    pub kernel: u64,
    /// The number of user-space samples that are in no mapping.
    pub unmapped: u64,
    /// The first sample that has a caller in each file, if the session's picks may have missed a file that is seldom called.
    pub first_callers: Vec<OwnedSample>,
}

impl Usage {
    /// Where the samples and their callers are.
    pub fn of(recording: &Recording, session: &Session, cursor: &mut Cursor<'_>) -> Result<Self> {
        let mut counter = UsageCounter::of_sample_counts(session, cursor).with_callers(session);
        if counter.needs_samples() {
            recording.for_each_sample(session, "counting", |sample, _| {
                counter.add(session, sample, cursor)
            })?;
        }
        Ok(counter.finish())
    }
}

/// Works out a [`Usage`]. The default one counts each sample that it is given.
#[derive(Default)]
pub(crate) struct UsageCounter {
    counted: PartialUsage,
    /// The samples that are yet to be counted.
    unsteady: Unsteady,
    callers: Option<CallerScan>,
}

impl UsageCounter {
    /// Counts all that the first reading allows, which is all unless an address changed its meaning between two samples.
    pub fn of_sample_counts(session: &Session, cursor: &mut Cursor<'_>) -> Self {
        let mut counted = PartialUsage::default();
        counted.usage.is_complete = !session.facts.events.have_stacks() && !session.facts.has_trace;
        let unsteady = session.sample_counts.take_steady(|key, count| {
            if !cursor.is_steady(key, count) {
                return false;
            }
            if let Some(map) = counted.locate(key, count.first, count.samples, cursor) {
                let hits = counted.usage.hits.entry(map).or_default();
                hits.push((key.addr, count.samples));
            }
            true
        });
        Self {
            counted,
            unsteady,
            callers: None,
        }
    }

    /// Makes it note the addresses of callers too.
    pub fn with_callers(mut self, session: &Session) -> Self {
        self.callers = session.facts.events.have_stacks().then(CallerScan::default);
        self.counted.usage.is_complete = !session.facts.has_trace;
        self
    }

    /// Whether it has to be given the samples.
    pub fn needs_samples(&self) -> bool {
        self.callers.is_some() || !self.unsteady.is_none()
    }

    #[inline]
    pub fn add(&mut self, session: &Session, sample: &Sample<'_>, cursor: &mut Cursor<'_>) {
        self.add_and_share(session, sample, cursor, |_, _| u64::MAX);
    }

    /// The same, and `other` gets the words of the stack too, as from a [`CallerScan`] of its own.
    #[inline]
    pub fn add_and_share(
        &mut self,
        session: &Session,
        sample: &Sample<'_>,
        cursor: &mut Cursor<'_>,
        mut other: impl FnMut(&mut Cursor<'_>, u64) -> u64,
    ) {
        let counted = &mut self.counted;
        let time = sample.time;
        if self.unsteady.has(sample)
            && let Some(map) = counted.locate(&SampleKey::of(sample), time, 1, cursor)
        {
            *counted.more_hits.entry((map, sample.ip)).or_default() += 1;
        }
        let Some(callers) = &mut self.callers else {
            return;
        };
        let space = cursor.space(sample.pid, time).unwrap_or(Timeline::KERNEL);
        callers.scan(session, sample, space, |word| {
            if !CODE_ADDRESSES.contains(&word) {
                return u64::MAX;
            }
            // perf names a return address itself, and we name the call before it.
            let return_until = counted.add_caller(space, ProcessAddr(word), time, cursor);
            let call_until = counted.add_caller(space, ProcessAddr(word - 1), time, cursor);
            return_until.min(call_until).min(other(cursor, word))
        });
        if !counted.new_callers.is_empty() {
            counted.keep_if_first_caller(session, sample);
        }
    }

    pub fn finish(self) -> Usage {
        let mut usage = self.counted.usage;
        for ((map, addr), samples) in self.counted.more_hits {
            usage.hits.entry(map).or_default().push((addr, samples));
        }
        for hits in usage.hits.values_mut() {
            sort_and_add_up(hits);
        }
        usage
    }
}

/// Leaves one entry for each address, in order.
fn sort_and_add_up(hits: &mut Vec<(ProcessAddr, u64)>) {
    hits.sort_unstable_by_key(|(addr, _)| *addr);
    hits.dedup_by(|(addr, samples), (kept_addr, kept_samples)| {
        let is_same = addr == kept_addr;
        if is_same {
            *kept_samples += *samples;
        }
        is_same
    });
}

/// What has been counted so far.
#[derive(Default)]
struct PartialUsage {
    /// Its hits are in no order yet.
    usage: Usage,
    /// The hits of the samples that were given one by one.
    more_hits: FxHashMap<(MapId, ProcessAddr), u64>,
    /// The mappings that callers have been in, those of them that the latest sample has added, and their names.
    called: FxHashSet<MapId>,
    new_callers: Vec<MapId>,
    called_files: FxHashSet<Name>,
}

impl PartialUsage {
    /// Returns the user-space mapping of some samples, for the caller to count them in. If there is none, it counts
    /// them itself.
    #[inline]
    fn locate(
        &mut self,
        key: &SampleKey,
        time: u64,
        samples: u64,
        cursor: &mut Cursor<'_>,
    ) -> Option<MapId> {
        let own = cursor.space(key.pid, time);
        self.usage.spaces.extend(own);
        let space = Timeline::space_for_mode(key.mode, own);
        let map = space.and_then(|space| cursor.map(space, key.addr, time));
        match key.mode {
            CpuMode::User if map.is_some() => return map,
            CpuMode::User => self.usage.unmapped += samples,
            CpuMode::Kernel => {
                self.usage.kernel += samples;
                self.usage.in_kernel.insert((map, key.addr));
            }
            CpuMode::Other => self.usage.kernel += samples,
        }
        None
    }

    /// Notes an address from the stack of a process whose address space is `own`. Returns until when the address
    /// keeps its meaning.
    #[inline]
    fn add_caller(
        &mut self,
        own: AddressSpaceId,
        addr: ProcessAddr,
        time: u64,
        cursor: &mut Cursor<'_>,
    ) -> u64 {
        let space = if addr.0 >= FIRST_KERNEL_ADDRESS {
            Timeline::KERNEL
        } else {
            own
        };
        let hit = cursor.hit(space, addr, time);
        if let Some(map) = hit.owner {
            if space == Timeline::KERNEL {
                self.usage.in_kernel.insert((Some(map), addr));
            } else {
                self.more_hits.entry((map, addr)).or_default();
                if !map.is_jit() && self.called.insert(map) {
                    self.new_callers.push(map);
                }
            }
        }
        hit.during.end
    }

    fn keep_if_first_caller(&mut self, session: &Session, sample: &Sample<'_>) {
        let mut is_first = false;
        for map in self.new_callers.drain(..) {
            let record = &session.timeline.map(map).record;
            is_first |= record.is_code() && self.called_files.insert(record.name.clone());
        }
        let kept = &mut self.usage.first_callers;
        if is_first && session.picks.is_estimate() && kept.len() < MOST_FIRST_CALLERS {
            kept.push(sample.to_owned());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::addr::{FileOffset, Span};
    use crate::base::id::Pid;
    use crate::perfdata::attr::field::{IP, TID, TIME};
    use crate::perfdata::record::Mmap;
    use crate::perfdata::{RawRecord, kind, pair, put_record, words};

    #[test]
    fn a_module_counts_though_it_came_and_went_between_two_samples_at_its_address() {
        let mut session = Session::default();
        let mut records = Vec::new();
        session.facts.events.add(
            &words(&[0, 0, 1, IP | TID | TIME, 0, 1 << 18]),
            [].into_iter(),
        );
        for (name, time) in [("first", 10), ("second", 20), ("idle", 30), ("last", 40)] {
            let span = Span::sized(ProcessAddr(0x8000), 0x1000);
            let trailer = words(&[0, time]);
            Mmap::new(
                Pid::MAX,
                CpuMode::Kernel,
                span,
                FileOffset(0),
                Name::new(name),
                &trailer,
            )
            .write(&mut records);
            if name != "idle" {
                put_record(
                    &mut records,
                    kind::SAMPLE,
                    1,
                    &[&words(&[0x8010, pair(1, 1), time + 5])],
                );
            }
        }
        for record in RawRecord::split(&records) {
            session.take_in(record, 0, 0);
        }
        session.settle();
        let mut cursor = Cursor::new(&session.timeline);
        let mut counter = UsageCounter::of_sample_counts(&session, &mut cursor);
        assert!(counter.needs_samples());
        for record in RawRecord::split(&records).filter(|record| record.kind() == kind::SAMPLE) {
            counter.add(
                &session,
                &Sample::parse(record, &session.facts.events).unwrap(),
                &mut cursor,
            );
        }
        let usage = counter.finish();
        assert_eq!(
            (usage.kernel, usage.in_kernel),
            (
                3,
                [0, 1, 3]
                    .map(|id| (Some(MapId(id)), ProcessAddr(0x8010)))
                    .into_iter()
                    .collect()
            )
        );
    }
}
