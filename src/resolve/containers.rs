//! Which container a recorded process was in. A gVisor stub may serve several in turn.

use super::Resolver;
use crate::base::id::Container;
use crate::perfdata::recording::timeline::{AddressSpaceId, entry_at};

impl Resolver<'_> {
    /// The container of a process, if the recording, a snapshot or the process itself says.
    pub fn container(&self, space: AddressSpaceId, time: u64) -> Option<Container> {
        let Some(carried) = self.carried_container(space, time) else {
            return self.scanned_container(space, time);
        };
        if carried.name.is_some() {
            return Some(carried);
        }
        // The earlier run had only the ID, and a scan may have the names.
        match self.scanned_container(space, time) {
            Some(scanned) if scanned.id == carried.id => Some(scanned),
            _ => Some(carried),
        }
    }

    /// Each container that an address space was in, and since when.
    pub fn containers(&self, space: AddressSpaceId) -> Vec<(u64, Option<Container>)> {
        let mut all = Vec::new();
        let mut time = self.timeline().space(space).since;
        loop {
            all.push((time, self.container(space, time)));
            let (_, during) = self.guest(space, time);
            if during.end == u64::MAX {
                return all;
            }
            time = during.end;
        }
    }

    fn carried_container(&self, space: AddressSpaceId, time: u64) -> Option<Container> {
        let pid = self.timeline().space(space).pid;
        let stays = self.session.findings.containers.get(&pid)?;
        let (current, _) = entry_at(stays, time, |(since, _)| *since);
        let (_, container) = current.or(stays.first())?;
        container.clone().map(Container::printable)
    }

    /// The container that scans found for the guest, the process, or else its nearest ancestor.
    fn scanned_container(&self, space: AddressSpaceId, time: u64) -> Option<Container> {
        if let (Some(guest), _) = self.guest(space, time)
            && guest.container.is_some()
        {
            return guest.container;
        }
        let (_, nearest) = self
            .ancestors(space)
            .find(|(snapshot, _)| snapshot.process.container.is_some())?;
        let snapshots = self.own_snapshots(nearest);
        let found = snapshots.iter().filter_map(|own| own.process.container());
        // Not every scan finds a container's names.
        found.min_by_key(|container| (container.name.is_none(), container.pod.is_none()))
    }
}
