//! Answers the resolver from the simulated machine.

use super::builds::Build;
use super::perf::Cache;
use super::world::{BOOTED, FileNo, PERF_OFFSET, Rootfs, World};
use crate::base::id::{Boot, BuildId, Digest, Pid, ProcessId};
use crate::base::reason::Miss;
use crate::base::text::Name;
use crate::resolve::Clocks;
use crate::resolve::candidate::{Candidate, Candidates, Found, Provider};
use crate::resolve::evidence::{
    Cached, Evidence, FoundSnapshot, Left, Machine, Search, SnapshotSource,
};
use crate::resolve::module::ModuleChange;
use crate::resolve::snapshot::{Seen, Snapshot};
use crate::runtimes::Log;
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::sys::blob::Blob;
use std::rc::Rc;
use std::sync::Arc;

/// The evidence that a simulated machine has. It has no JITs, sandboxes or kernel modules.
pub(super) struct Simulated<'a> {
    world: &'a World,
    cache: &'a Cache,
    machine: Machine,
}

/// A snapshot as the resolver gets it, with a real binary in place of each build.
fn found_snapshot(stored: &Snapshot<Build>, from: SnapshotSource) -> FoundSnapshot {
    let mut regions = Vec::new();
    for seen in &stored.regions {
        regions.push(Seen {
            region: seen.region.with_binary(|mapped| Ok(mapped.binary.binary())),
            first: seen.first,
            last: seen.last,
        });
    }
    FoundSnapshot {
        snapshot: Snapshot {
            process: stored.process.clone(),
            scans: stored.scans.clone(),
            regions,
        },
        from,
        started: BOOTED + stored.process.id.start as i64,
        jit_map: None,
    }
}

impl<'a> Simulated<'a> {
    pub fn new(world: &'a World, cache: &'a Cache) -> Self {
        let boot = Boot {
            id: String::new(),
            booted: BOOTED,
            os_release: String::new(),
            kernel_build_id: None,
            kernel_text: None,
            kernel_stext: None,
        };
        Self {
            world,
            cache,
            machine: Machine {
                boot,
                hostname: String::new(),
                us: Vec::new(),
                demangle: Default::default(),
            },
        }
    }

    fn candidate(&self, origin: Provider, file: FileNo) -> Candidate {
        let file = &self.world.files[file];
        Candidate {
            place: String::new(),
            origin,
            state: Some(file.state),
            elf: Ok(file.build.elf().clone()),
        }
    }
}

impl Evidence for Simulated<'_> {
    fn machine(&self) -> &Machine {
        &self.machine
    }

    fn clocks(&self, _: Option<i32>) -> Clocks {
        Clocks {
            now: self.world.now,
            wall: BOOTED + self.world.now,
            offset: Some(PERF_OFFSET),
            id: None,
            precision: 0,
        }
    }

    fn scan(&self, pid: Pid) -> Option<FoundSnapshot> {
        let (identity, scan, regions) = self.world.scan(self.world.processes.get(&pid)?);
        Some(found_snapshot(
            &Snapshot::of_one(identity, scan, regions),
            SnapshotSource::Live,
        ))
    }

    fn snapshots(&self, pid: Pid, _: &dyn Fn(&Boot) -> bool) -> Vec<FoundSnapshot> {
        let mut found = Vec::new();
        for snapshot in self.world.snapshots.values() {
            if snapshot.process.id.pid == pid {
                let source = SnapshotSource::Stored {
                    boot: String::new(),
                };
                found.push(found_snapshot(snapshot, source));
            }
        }
        found
    }

    fn stubs(&self, _: ProcessId) -> Vec<Pid> {
        Vec::new()
    }

    fn search(
        &self,
        search: &Search<'_>,
        choose: &dyn Fn(Candidates<'_>) -> Result<Found, Miss>,
    ) -> Result<(Found, Arc<Binary>), Miss> {
        let path = &search.wanted.path;
        let mut candidates = Vec::new();
        if let Some(near) = search.near
            && let Some(file) = self
                .world
                .file_at(self.world.processes[&near.pid].root, path)
        {
            candidates.push(self.candidate(Provider::Target, file));
        }
        if let Some(file) = self.world.file_at(Rootfs::Host, path) {
            candidates.push(self.candidate(Provider::Host, file));
        }
        if let Some(file) = search.build_id.and_then(|id| self.cache.get(id)) {
            candidates.push(self.candidate(Provider::Cache, file));
        }
        let found = choose(&mut candidates.into_iter())?;
        let binary = Build::of(&found.elf).binary();
        Ok((found, binary))
    }

    fn on_host(&self, path: &Name) -> Option<Rc<Candidate>> {
        let file = self.world.file_at(Rootfs::Host, path)?;
        Some(Rc::new(self.candidate(Provider::Host, file)))
    }

    fn in_cache(&self, id: BuildId) -> Rc<Cached> {
        let binary = self
            .cache
            .get(id)
            .map(|file| self.candidate(Provider::Cache, file));
        Rc::new(Cached {
            binary,
            ..Cached::default()
        })
    }

    fn entry(&self, _: BuildId) -> Option<Arc<Binary>> {
        None
    }

    fn binary(&self, elf: Elf, _: &Name) -> Arc<Binary> {
        Binary::alone(elf)
    }

    fn digest(&self, file: &Blob) -> Option<Digest> {
        file.digest().ok()
    }

    fn jit_logs(&self, _: ProcessId, _: &SnapshotSource) -> Vec<Log> {
        Vec::new()
    }

    fn left_log(&self, _: &Name) -> Option<Left> {
        None
    }

    fn kept_maps(&self, _: Pid) -> Vec<(i64, Left)> {
        Vec::new()
    }

    fn merged_logs(&self, _: Pid) -> Vec<Log> {
        Vec::new()
    }

    fn module_changes(&self, _: &dyn Fn(&Boot) -> bool) -> Vec<ModuleChange> {
        Vec::new()
    }

    fn forget(&self) {}
}
