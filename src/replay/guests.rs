//! Who a sample's process is: its container, and for a gVisor stub the guest's program.
//!
//! A guest's exec makes no record. It shows in the mappings: a loader at a new address, or another program.

use super::Replay;
use crate::addr::Address;
use crate::elf::Elf;
use crate::id::Container;
use crate::recording::timeline::{ImageId, MapId, entry_at};
use crate::text::Name;
use std::ops::Range;
use std::rc::Rc;

/// What gVisor's stubs are called on the host.
pub(crate) const STUB_COMM: &[u8] = b"exe";

/// What a stub runs from some time on.
#[derive(Clone, Default)]
pub(crate) struct Guest {
    since: u64,
    /// `None` if its program is not known.
    pub comm: Option<Name>,
    container: Option<Container>,
}

impl Replay<'_> {
    fn find_guests(&self, image: ImageId) -> Rc<[Guest]> {
        let (timeline, own) = (self.timeline(), self.timeline().image(image));
        let mut maps: Vec<MapId> = own
            .maps
            .iter()
            .chain(own.leader.iter().flat_map(|&leader| &timeline.image(leader).maps))
            .copied()
            .collect();
        maps.sort_by_key(|&id| timeline.map(id).time);
        let (mut guests, mut loader) = (Vec::<Guest>::new(), None);
        for id in maps {
            let (since, verdicts) = (timeline.map(id).time, self.verdicts(id));
            for (span, placed) in
                verdicts.0.iter().filter_map(|verdict| Some((verdict.span, verdict.outcome.as_ref().ok()?)))
            {
                let (base, start) = (placed.name.base(), span.start.since(crate::ProcessAddr(placed.offset.0)));
                if base.starts_with(b"ld-") && loader.replace(start) != Some(start) && since != 0 {
                    guests.push(Guest { since, ..Guest::default() });
                } else if placed.elf().is_some_and(Elf::is_program) {
                    // The kernel cuts a comm at this length too.
                    let (comm, container) =
                        (Some(Name::new(&base[..base.len().min(15)])), placed.container.as_deref().cloned());
                    match guests.last_mut() {
                        Some(last) if last.comm.is_none() => (last.comm, last.container) = (comm, container),
                        Some(last) if last.comm == comm && (container.is_none() || last.container == container) => {}
                        _ => guests.push(Guest { since, comm, container }),
                    }
                }
            }
        }
        guests.into()
    }

    /// What a stub runs at a time, and for how long that is so.
    pub fn guest(&self, image: ImageId, time: u64) -> (Option<Guest>, Range<u64>) {
        let find = || if self.is_stub(image) { self.find_guests(image) } else { Rc::default() };
        let known = self.known.guests.borrow().get(&image).cloned();
        let guests = known.unwrap_or_else(|| {
            let guests = find();
            self.known.guests.borrow_mut().entry(image).or_insert(guests).clone()
        });
        let (guest, during) = entry_at(&guests, time, |guest| guest.since);
        (guest.cloned(), during)
    }

    /// Whether the host calls it `exe`, even if an earlier `inject` has given it another name.
    pub fn is_guest(&self, image: ImageId) -> bool {
        let mut family = self.timeline().lineage(image).map(|image| self.timeline().image(image));
        family.any(|image| self.timeline().comm(image.pid, image.since).0.is_some_and(|comm| **comm == *STUB_COMM))
    }

    /// The container of a process, if its pack, a snapshot or the process itself says.
    pub fn container(&self, image: ImageId, time: u64) -> Option<Container> {
        let packed = self.session.containers.get(&self.timeline().image(image).pid);
        if let Some(packed) = packed {
            return entry_at(packed, time, |(since, _)| *since)
                .0
                .or(packed.first())?
                .1
                .clone()
                .map(Container::printable);
        }
        let seen = || self.forebears(image).find_map(|(witness, _)| witness.process.container());
        self.guest(image, time).0.and_then(|guest| guest.container).or_else(seen)
    }

    /// Each container that an address space was in, and since when.
    pub fn containers(&self, image: ImageId) -> impl Iterator<Item = (u64, Option<Container>)> {
        let next = move |&time: &u64| Some(self.guest(image, time).1.end).filter(|&end| end < u64::MAX);
        std::iter::successors(Some(self.timeline().image(image).since), next)
            .map(move |time| (time, self.container(image, time)))
    }
}
