//! Answers the judge from the simulated machine.

use super::builds::Build;
use super::perf::Cache;
use super::world::{BOOTED, FileNo, PERF_OFFSET, Root, World};
use crate::blob::Blob;
use crate::history::{History, Seen};
use crate::id::{Boot, BuildId, Digest, Pid, ProcessId};
use crate::jit::Log;
use crate::reason::Miss;
use crate::replay::Clocks;
use crate::replay::candidate::{Candidate, Candidates, Found, Origin};
use crate::replay::evidence::{Cached, Evidence, Left, Machine, Search, Source, Testimony};
use crate::symbols::Binary;
use crate::text::Name;
use std::rc::Rc;
use std::sync::Arc;

pub(super) struct Simulated<'a> {
    world: &'a World,
    cache: &'a Cache,
    machine: Machine,
}

fn testimony(history: &History<Build>, from: Source) -> Testimony {
    let open = |seen: &Seen<Build>| Seen {
        region: seen.region.with_binary(|placed| Ok(placed.binary.binary())),
        first: seen.first,
        last: seen.last,
    };
    let (process, looks, regions) =
        (history.process.clone(), history.looks.clone(), history.regions.iter().map(open).collect());
    let started = BOOTED + process.id.start as i64;
    Testimony { history: History { process, looks, regions }, from, started, jit_map: None }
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
            machine: Machine { boot, hostname: String::new(), us: Vec::new(), demangle: Default::default() },
        }
    }

    fn candidate(&self, origin: Origin, file: FileNo) -> Candidate {
        let file = &self.world.files[file];
        Candidate { place: String::new(), origin, state: Some(file.state), elf: Ok(file.build.elf().clone()) }
    }

    fn at(&self, root: Root, name: &Name) -> Option<FileNo> {
        self.world.paths.iter().find(|((at, path), _)| *at == root && **name == *path.as_bytes()).map(|(_, file)| *file)
    }
}

impl Evidence for Simulated<'_> {
    fn machine(&self) -> &Machine {
        &self.machine
    }

    fn clocks(&self, _: Option<i32>) -> Clocks {
        Clocks { now: self.world.now, wall: BOOTED + self.world.now, offset: Some(PERF_OFFSET), id: None }
    }

    fn look(&self, pid: Pid) -> Option<Testimony> {
        let (identity, look, regions) = self.world.look(self.world.processes.get(&pid)?);
        Some(testimony(&History::of_one(identity, look, regions), Source::Live))
    }

    fn snapshots(&self, pid: Pid, _: &dyn Fn(&Boot) -> bool) -> Vec<Testimony> {
        let all = self.world.snapshots.values().filter(|history| history.process.id.pid == pid);
        all.map(|history| testimony(history, Source::Stored { boot: String::new() })).collect()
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
        let places = [
            (Origin::Target, search.near.and_then(|near| self.at(self.world.processes[&near.pid].root, path))),
            (Origin::Host, self.at(Root::Host, path)),
            (Origin::Cache, search.build_id.and_then(|id| self.cache.get(id))),
        ];
        let found = choose(&mut places.into_iter().filter_map(|(origin, file)| Some(self.candidate(origin, file?))))?;
        let binary = Build::of(&found.elf).binary();
        Ok((found, binary))
    }

    fn on_host(&self, path: &Name) -> Option<Rc<Candidate>> {
        Some(Rc::new(self.candidate(Origin::Host, self.at(Root::Host, path)?)))
    }

    fn in_cache(&self, id: BuildId) -> Rc<Cached> {
        Rc::new(Cached { binary: self.cache.get(id).map(|file| self.candidate(Origin::Cache, file)), debug: None })
    }

    fn entry(&self, _: BuildId) -> Option<Arc<Binary>> {
        None
    }

    fn digest(&self, file: &Blob) -> Option<Digest> {
        file.digest().ok()
    }

    fn jit_logs(&self, _: ProcessId, _: &Source) -> Vec<Log> {
        Vec::new()
    }

    fn left_log(&self, _: &Name) -> Option<Left> {
        None
    }

    fn merged_logs(&self, _: Pid) -> Vec<Log> {
        Vec::new()
    }

    fn module_changes(&self, _: &dyn Fn(&Boot) -> bool) -> Vec<crate::module::ModuleChange> {
        Vec::new()
    }

    fn forget(&mut self) {}
}
