//! Gives the threads of gVisor's stubs the names of the guest programs that they run.

use super::first_sample::FirstSample;
use crate::base::id::Pid;
use crate::base::text::Name;
use crate::inject::plan::Plan;
use crate::perfdata::record::write_comm;
use crate::perfdata::recording::timeline::{AddressSpaceId, LATEST};
use crate::resolve::Resolver;
use crate::resolve::gvisor::STUB_COMM;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The guest that an address space has for some time, if it has one.
struct Tenancy {
    space: AddressSpaceId,
    during: Range<u64>,
    comm: Option<Name>,
}

impl Tenancy {
    fn at(resolver: &Resolver<'_>, space: AddressSpaceId, time: u64) -> Self {
        let (guest, during) = resolver.guest(space, time.min(LATEST));
        let comm = guest.map(|guest| guest.comm.unwrap_or(Name::new(STUB_COMM)));
        Self {
            space,
            during,
            comm,
        }
    }
}

#[derive(Default)]
pub(super) struct GuestComms {
    /// The first sample of each thread in each guest, by thread, address space and the guest's start.
    needed: FxHashMap<(Pid, AddressSpaceId, u64), (FirstSample, Name)>,
    /// That of the last sample. Samples come in runs from one process.
    recent: Option<Tenancy>,
    has_renamed_a_thread: bool,
}

impl GuestComms {
    #[inline]
    pub fn add(&mut self, resolver: &Resolver<'_>, space: AddressSpaceId, sample: FirstSample) {
        let tenancy = match &self.recent {
            Some(recent) if recent.space == space && recent.during.contains(&sample.time) => recent,
            _ => &*self
                .recent
                .insert(Tenancy::at(resolver, space, sample.time)),
        };
        let Some(comm) = &tenancy.comm else {
            return;
        };
        let (first, _) = self
            .needed
            .entry((sample.tid, space, tenancy.during.start))
            .or_insert_with(|| (sample, comm.clone()));
        *first = sample.min(*first);
    }

    /// Adds the records that the samples since the last call need.
    pub fn finish(&mut self, resolver: &Resolver<'_>, plan: &mut Plan) {
        self.recent = None;
        let mut needed: Vec<_> = self.needed.drain().map(|(_, needed)| needed).collect();
        needed.sort_unstable();
        for (sample, comm) in &needed {
            let (recorded, _) = resolver.timeline().comm(sample.tid, sample.time);
            self.has_renamed_a_thread |= recorded != Some(comm);
        }
        // A new thread inherits its comm. So once any thread has one of ours, every guest needs a record.
        if !self.has_renamed_a_thread {
            return;
        }
        for (sample, comm) in &needed {
            let trailer = sample.trailer(resolver);
            let out = plan.records_at(sample.origin);
            write_comm(out, sample.pid, sample.tid, comm, &trailer);
            plan.changed += 1;
        }
    }
}
