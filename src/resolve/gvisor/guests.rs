//! Which program a stub was running.
//!
//! A guest's exec makes no record. It shows in the mappings: a loader at a new address, or another program.

use crate::base::addr::{Address, ProcessAddr};
use crate::base::id::Container;
use crate::base::text::Name;
use crate::perfdata::recording::timeline::{AddressSpaceId, entry_at};
use crate::resolve::Resolver;
use crate::symbols::elf::Elf;
use crate::symbols::mapped_binary::MappedBinary;
use std::ops::Range;
use std::rc::Rc;

/// What gVisor's stubs are called on the host.
pub(crate) const STUB_COMM: &[u8] = b"exe";
/// The kernel cuts a comm at this length.
const LONGEST_COMM: usize = 15;

/// What a stub runs from some time on.
#[derive(Clone, Default)]
pub(crate) struct Guest {
    pub since: u64,
    /// `None` if its program is not known.
    pub comm: Option<Name>,
    pub container: Option<Container>,
}

/// The guests of one stub, from its mappings in the order of time.
#[derive(Default)]
struct Succession {
    guests: Vec<Guest>,
    /// Where the latest loader's file would start.
    loader_base: Option<u64>,
}

impl Succession {
    fn add(&mut self, file: &MappedBinary, addr: ProcessAddr, time: u64) {
        let name = file.name.base();
        if name.starts_with(b"ld-") {
            let base = addr.since(ProcessAddr(file.offset.0));
            if self.loader_base.replace(base) != Some(base) && time != 0 {
                self.guests.push(Guest {
                    since: time,
                    ..Guest::default()
                });
                return;
            }
        }
        if file.elf().is_some_and(Elf::is_program) {
            self.add_program(Guest {
                since: time,
                comm: Some(Name::new(&name[..name.len().min(LONGEST_COMM)])),
                container: file.container.as_deref().cloned(),
            });
        }
    }

    fn add_program(&mut self, program: Guest) {
        match self.guests.last_mut() {
            // Its loader was mapped first.
            Some(last) if last.comm.is_none() => {
                last.comm = program.comm;
                last.container = program.container;
            }
            Some(last) if last.goes_on_as(&program) => {}
            _ => self.guests.push(program),
        }
    }
}

impl Guest {
    fn goes_on_as(&self, next: &Self) -> bool {
        self.comm == next.comm && (next.container.is_none() || self.container == next.container)
    }
}

fn count_named(guests: &[Guest]) -> usize {
    guests.iter().filter(|guest| guest.comm.is_some()).count()
}

impl Resolver<'_> {
    /// What an address space has run in turn, if it is a stub's.
    pub fn guests(&self, space: AddressSpaceId) -> Rc<[Guest]> {
        if let Some(known) = self.known.guests.borrow().get(&space) {
            return known.clone();
        }
        let found = self.find_guests(space);
        let carried = self.carried_guests(space);
        let guests: Rc<[Guest]> = if count_named(&carried) > count_named(&found) {
            carried.into()
        } else {
            found.into()
        };
        self.known.guests.borrow_mut().insert(space, guests.clone());
        guests
    }

    /// What a stub runs at a time, and for how long that is so.
    pub fn guest(&self, space: AddressSpaceId, time: u64) -> (Option<Guest>, Range<u64>) {
        let guests = self.guests(space);
        let (guest, during) = entry_at(&guests, time, |guest| guest.since);
        (guest.cloned(), during)
    }

    fn find_guests(&self, space: AddressSpaceId) -> Vec<Guest> {
        if !self.is_stub(space) {
            return Vec::new();
        }
        let timeline = self.timeline();
        let mut maps = timeline.space(space).maps.clone();
        if let Some(leader) = timeline.space(space).leader {
            maps.extend(&timeline.space(leader).maps);
        }
        maps.sort_by_key(|&id| timeline.map(id).time);
        let mut succession = Succession::default();
        for id in maps {
            for resolution in &self.resolutions(id).0 {
                if let Ok(file) = &resolution.outcome {
                    succession.add(file, resolution.span.start, timeline.map(id).time);
                }
            }
        }
        succession.guests
    }

    /// Those that the recording carries. The names of their programs may be all that is left of those.
    fn carried_guests(&self, space: AddressSpaceId) -> Vec<Guest> {
        let own = self.timeline().space(space);
        let mut guests = Vec::new();
        for found in &self.session.findings.guests {
            if found.pid == own.pid && found.started == own.since {
                guests.push(Guest {
                    since: found.since,
                    comm: found.comm.clone(),
                    container: None,
                });
            }
        }
        guests.sort_by_key(|guest| guest.since);
        guests
    }
}
