//! Records that we add just before the first sample that needs them.
//!
//! perf takes records in time order, and a new mapping replaces whatever lay under it. So one record changes what an
//! address means from that sample on. [`Overlays`] goes through the samples and notes the [`FirstSample`] in each
//! range that needs a record. Afterwards it adds these to the plan:
//!
//! | Record | Why |
//! |---|---|
//! | A mapping for each of a JIT's functions ([`jit`]) | perf's map file has no times |
//! | A comm for each gVisor guest ([`comms`]) | All guests have the stub's name |
//! | A mapping over a function that perf would misname | In a stream, the binary's own record has gone out |
//! | A mapping whose proof fell when records were lost | The same |
//! | A nameless mapping over an earlier program's code | perf keeps a process's mappings across an exec |

mod comms;
mod first_sample;
mod jit;

use super::corrections::Corrections;
use super::plan::{Plan, Planner};
use super::publish::Publisher;
use crate::base::addr::{ProcessAddr, containing};
use crate::base::error::Result;
use crate::perfdata::recording::timeline::{
    AddressSpace, AddressSpaceId, Hit, MapId, Origin, Timeline,
};
use crate::perfdata::recording::{CallerScan, Cursor};
use crate::perfdata::sample::Sample;
use crate::resolve::Resolver;
use comms::GuestComms;
use first_sample::{FirstSample, Need, Needs};
use jit::JitOverlays;
use rustc_hash::FxHashSet;
use std::ops::Range;

/// A word of a stack that is outside this range is no address of user code.
const USER_ADDRESSES: Range<u64> = 1 << 12..1 << 57;

#[derive(Default)]
pub(super) struct Overlays {
    ranges: SampledRanges,
    callers: CallerScan,
    comms: GuestComms,
    pub jit: JitOverlays,
}

/// The ranges that need a record, by the kind of record.
#[derive(Default)]
struct SampledRanges {
    in_jit_memory: Needs,
    misnamed: Needs,
    lowered: Needs,
    left_by_exec: Needs,
    /// The mappings of a stream whose proof fell after their records had gone out.
    lowered_mappings: FxHashSet<MapId>,
}

/// One sample, whose addresses are being looked up.
pub(super) struct SampleLookup<'a> {
    timeline: &'a Timeline,
    corrections: &'a Corrections,
    space: AddressSpaceId,
    sample: FirstSample,
}

/// What the look-up of one address has shown.
struct Noted {
    /// Whether the byte before it may need a record of its own.
    may_be_at_edge: bool,
    /// Until when the address has this meaning.
    holds_until: u64,
}

impl SampledRanges {
    /// Notes what a word of a sample needs if it is an address, and returns until when that holds.
    #[inline]
    fn add_word(&mut self, lookup: &SampleLookup<'_>, cursor: &mut Cursor<'_>, word: u64) -> u64 {
        if !USER_ADDRESSES.contains(&word) {
            return u64::MAX;
        }
        let noted = self.add(lookup, cursor, ProcessAddr(word));
        if !noted.may_be_at_edge {
            return noted.holds_until;
        }
        // A call may be the last instruction of its function. Its return address is then in the next one.
        let call = self.add(lookup, cursor, ProcessAddr(word - 1));
        noted.holds_until.min(call.holds_until)
    }

    #[inline]
    fn add(
        &mut self,
        lookup: &SampleLookup<'_>,
        cursor: &mut Cursor<'_>,
        addr: ProcessAddr,
    ) -> Noted {
        let space = lookup.space;
        let sample = lookup.sample;
        let (hit, may_be_jit) = cursor.find(space, addr, sample.time);
        let mut noted = Noted {
            may_be_at_edge: false,
            holds_until: hit.during.end,
        };
        if let Some(id) = hit.owner
            && self.lowered_mappings.contains(&id)
        {
            self.lowered.add(space, hit.clone(), sample);
        }
        if may_be_jit {
            self.in_jit_memory.add(space, hit.clone(), sample);
            noted.may_be_at_edge = hit.span.start == addr;
            return noted;
        }
        let Some(id) = hit.owner else {
            if let Some(stale) = stale_part(lookup.timeline, space, addr, hit) {
                self.left_by_exec.add(space, stale, sample);
            }
            return noted;
        };
        if let Some(functions) = lookup.corrections.get(&id) {
            noted.may_be_at_edge = true;
            if let Some(function) = containing(functions, addr, |function| *function) {
                let mut part = hit.clone();
                part.span = function.intersect(hit.span).unwrap_or_default();
                self.misnamed.add(space, part, sample);
            }
        }
        noted
    }
}

/// The part of an unmapped range in which perf still has a mapping from before an exec.
///
/// The new program's own records replace those, unless they are lost. perf would then give its samples the names of
/// the old program.
fn stale_part(
    timeline: &Timeline,
    space: AddressSpaceId,
    addr: ProcessAddr,
    unmapped: &Hit,
) -> Option<Hit> {
    if !timeline.may_have_lost_records_after(0) {
        return None;
    }
    let mut stale = timeline.mapping_before_exec(space, addr)?;
    stale.span = stale.span.intersect(unmapped.span)?;
    stale.during = unmapped.during.clone();
    Some(stale)
}

impl Overlays {
    /// Whether any sample in these address spaces of a finished recording may need a record.
    pub fn may_be_needed(resolver: &Resolver<'_>, spaces: &FxHashSet<AddressSpaceId>) -> bool {
        let has_jit_or_guests = |&space: &AddressSpaceId| {
            resolver.may_have_jit(space) || !resolver.guests(space).is_empty()
        };
        let timeline = resolver.timeline();
        let began_by_exec = |space: &AddressSpace| space.creator != space.parent;
        let may_have_stale_mappings =
            timeline.may_have_lost_records_after(0) && timeline.spaces().any(began_by_exec);
        may_have_stale_mappings || spaces.iter().any(has_jit_or_guests)
    }

    /// Has each of these mappings written anew, before the next sample in it.
    pub fn take_back(&mut self, mappings: &[MapId]) {
        self.ranges.lowered_mappings.extend(mappings);
    }

    /// Has what a loss has put in doubt covered for `samples` too, although they come before `origin` in the stream.
    pub fn take_back_before<'s>(
        &mut self,
        resolver: &Resolver<'_>,
        samples: impl Iterator<Item = Sample<'s>>,
        origin: Origin,
    ) {
        let mut earlier = Self::default();
        earlier.ranges.lowered_mappings = self.ranges.lowered_mappings.clone();
        let mut cursor = Cursor::new(resolver.timeline());
        for mut sample in samples {
            // Of two records with one time, perf takes the one that came first.
            sample.time -= 1;
            earlier.add(resolver, &sample, origin, &mut cursor, &Corrections::new());
        }
        self.ranges.lowered = earlier.ranges.lowered;
        self.ranges.left_by_exec = earlier.ranges.left_by_exec;
    }

    /// Notes what a sample and its callers need.
    #[inline]
    pub fn add(
        &mut self,
        resolver: &Resolver<'_>,
        sample: &Sample<'_>,
        origin: Origin,
        cursor: &mut Cursor<'_>,
        corrections: &Corrections,
    ) {
        let Some(lookup) = self.add_without_callers(resolver, sample, origin, cursor, corrections)
        else {
            return;
        };
        self.callers
            .scan(&resolver.session, sample, lookup.space, |word| {
                self.ranges.add_word(&lookup, cursor, word)
            });
    }

    /// Notes what a sample itself needs. The result is for [`Self::add_caller`], unless its process is not known.
    #[inline]
    pub fn add_without_callers<'a>(
        &mut self,
        resolver: &'a Resolver<'_>,
        sample: &Sample<'_>,
        origin: Origin,
        cursor: &mut Cursor<'_>,
        corrections: &'a Corrections,
    ) -> Option<SampleLookup<'a>> {
        let lookup = SampleLookup {
            timeline: resolver.timeline(),
            corrections,
            space: cursor.space(sample.pid, sample.time)?,
            sample: FirstSample::of(sample, origin),
        };
        self.comms.add(resolver, lookup.space, lookup.sample);
        self.ranges.add_word(&lookup, cursor, sample.ip.0);
        Some(lookup)
    }

    /// Notes what a word of that sample's stack needs, and returns until when that holds.
    #[inline]
    pub fn add_caller(
        &mut self,
        lookup: &SampleLookup<'_>,
        cursor: &mut Cursor<'_>,
        word: u64,
    ) -> u64 {
        self.ranges.add_word(lookup, cursor, word)
    }

    /// Adds the records that the samples since the last call need, but for those of JIT code. They wait in [`Self::jit`].
    pub fn finish(
        &mut self,
        resolver: &Resolver<'_>,
        publisher: &mut Publisher<'_>,
        planner: &mut Planner,
        plan: &mut Plan,
    ) -> Result<()> {
        self.callers = CallerScan::default();
        for need in self.ranges.left_by_exec.take() {
            plan.add_mapping(need.sample.origin, &need.nameless_record(resolver));
        }
        let misnamed = self.ranges.misnamed.take();
        add_corrections(misnamed, resolver, publisher, planner, plan);
        for need in self.ranges.lowered.take() {
            hand_over_anew(need, resolver, publisher, planner, plan)?;
        }
        self.comms.finish(resolver, plan);
        self.jit.add(&self.ranges.in_jit_memory.take(), resolver);
        Ok(())
    }
}

fn add_corrections(
    needs: Vec<Need>,
    resolver: &Resolver<'_>,
    publisher: &Publisher<'_>,
    planner: &mut Planner,
    plan: &mut Plan,
) {
    let mut has_base = FxHashSet::default();
    for need in needs {
        let Some(file) = planner.corrected_file(resolver, need.mapping, publisher) else {
            continue;
        };
        let origin = need.sample.origin;
        let like = need.nameless_record(resolver);
        if let Some(base) = file.base_record(&like)
            && has_base.insert((need.sample.pid, need.mapping))
        {
            base.write(plan.records_at(origin));
        }
        plan.add_mapping(origin, &file.record(&like, need.span));
    }
}

/// Covers a part of a mapping with the little that is known of it after a loss of records.
fn hand_over_anew(
    need: Need,
    resolver: &Resolver<'_>,
    publisher: &mut Publisher<'_>,
    planner: &mut Planner,
    plan: &mut Plan,
) -> Result<()> {
    let resolutions = resolver.resolutions(need.mapping);
    publisher.publish(resolutions.binaries())?;
    let FirstSample { pid, time, .. } = need.sample;
    let trailer = resolver.session.facts.events.trailer(pid, pid, time);
    let original = &resolver.timeline().map(need.mapping).record;
    let record = original.for_process(pid).with_trailer(&trailer);
    for resolution in &resolutions.0 {
        if let Some(span) = resolution.span.intersect(need.span) {
            let part = resolution.part(span);
            let new = planner.hand_over(resolver, need.space, &record, &part, publisher);
            plan.add_mapping(need.sample.origin, &new);
        }
    }
    Ok(())
}
