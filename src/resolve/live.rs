//! A look at a running process.

use super::{Placed, Resolver};
use crate::addr::{FileOffset, ProcessAddr, containing};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::error::Result;
use crate::locate::{Found, Surroundings, Wanted};
use crate::log;
use crate::process::maps::{Backing, DELETED, Mapping};
use crate::process::{Process, container, gvisor};
use crate::reason::{Miss, Reason};
use crate::store::perf_map;
use crate::store::snapshot::{Identity, Placement, Proof, Region, Sighting};
use crate::symbols::{Binary, DebugFiles};
use crate::sys::{clock, query};
use crate::text::Name;
use std::sync::Arc;

/// Under this name perf treats a vDSO like any other library.
pub(crate) const VDSO: &str = "/linux-vdso.so.1";

#[derive(Clone)]
pub(crate) struct Observation {
    pub process: Process,
    pub identity: Identity,
    pub sighting: Sighting,
    /// All its executable memory, in address order.
    pub regions: Vec<Region<Arc<Binary>>>,
    /// The JIT map in its container, or the one that the user merged.
    pub jit: Option<Arc<Binary>>,
    /// Whether it exited during the look, so that some regions may be missing.
    pub exited: bool,
}

impl Observation {
    pub fn placements(&self) -> impl Iterator<Item = &Placed> {
        self.regions.iter().filter_map(|region| region.outcome.as_ref().ok())
    }

    /// The code at `addr`, and how far into it that is.
    pub fn at(&self, addr: ProcessAddr) -> std::result::Result<(&Placed, u64), Reason> {
        let region = containing(&self.regions, addr, |region| region.mapping.span).ok_or(Reason::NotMapped)?;
        Ok((region.outcome.as_ref().map_err(|miss| miss.reason)?, addr.0 - region.mapping.span.start.0))
    }

    /// The same, for a systrap worker that shares this process's memory.
    pub fn for_worker(&self, worker: &Process) -> Self {
        let identity = Identity {
            id: worker.id,
            nested_pids: worker.nested_pids.clone(),
            leader: Some(self.identity.id),
            ..self.identity.clone()
        };
        Self { process: worker.clone(), identity, ..self.clone() }
    }
}

/// One look in progress.
pub(super) struct Look<'a> {
    pub resolver: &'a Resolver,
    pub process: &'a Process,
    pub around: &'a Surroundings,
    pub mappings: &'a [Mapping],
}

impl Resolver {
    pub fn observe(&self, process: &Process) -> Result<Observation> {
        let before = process.mappings()?;
        let seen = self.look(process, &before);
        // An exec during the look takes the old program's memory away.
        let failed =
            seen.regions.iter().any(|region| region.outcome.is_err() && region.mapping.backing() != Backing::Anonymous);
        let vdso =
            |all: &[Mapping]| all.iter().find(|mapping| mapping.backing() == Backing::Vdso).map(|vdso| vdso.span);
        match failed.then(|| process.mappings().ok()).flatten() {
            Some(after) if vdso(&after) != vdso(&before) => Ok(self.look(process, &after)),
            _ => Ok(seen),
        }
    }

    fn look(&self, process: &Process, mappings: &[Mapping]) -> Observation {
        let time = clock::now();
        let around = Surroundings::of(process);
        let look = Look { resolver: self, process, around: &around, mappings };
        // The sentry has a copy of the stub code too.
        let sandbox = around.sandbox.clone().or_else(|| gvisor::Sandbox::of_sentry(process));
        let (mut regions, mut loose) = (Vec::<Region<_>>::new(), Vec::new());
        for mapping in mappings.iter().filter(|mapping| mapping.executable) {
            let label = sandbox.as_ref().and_then(|_| gvisor::label(mapping.backing(), mapping.span.start));
            let outcome = match (label, mapping.backing()) {
                (Some(label), _) => Ok(self.label(label)),
                (_, Backing::Kernel) => continue,
                (_, Backing::Vdso) => look.vdso(mapping),
                (_, Backing::File) => look.continued(&regions, mapping).unwrap_or_else(|| look.file(mapping)),
                (_, Backing::Anonymous) => Err(Reason::Anonymous.into()),
                (_, Backing::Pool) => Err(Reason::SandboxOnly.into()),
            };
            match outcome {
                Err(miss) if mapping.backing() != Backing::File || miss.reason == Reason::NotElf => {
                    loose.push((mapping.clone(), miss))
                }
                outcome => regions.push(Region { mapping: mapping.clone(), outcome }),
            }
        }
        let mut matched = look.match_content(&regions, loose);
        let by_content = matched.iter().any(|region| region.outcome.is_ok());
        // What was read from memory counts only if the mapping was the same before and after.
        let after = if by_content {
            process.mappings().ok()
        } else {
            process.link("exe").map(|_| Vec::new()).or_else(|| process.mappings().ok())
        };
        if by_content {
            let same = |now: &Mapping, part: &Mapping| now.span.covers(part.span) && now.part(part.span) == *part;
            let now = after.as_deref().unwrap_or_default();
            matched.retain(|region| {
                containing(now, region.mapping.span.start, |now| now.span).is_some_and(|now| same(now, &region.mapping))
            });
        }
        regions.append(&mut matched);
        regions.sort_by_key(|region| region.mapping.span);

        let anchor = if around.sandbox.is_some() { Backing::Anonymous } else { Backing::Vdso };
        let anchor = mappings
            .iter()
            .find(|mapping| mapping.executable && mapping.backing() == anchor)
            .map(|mapping| mapping.span.start);
        let sighting = Sighting { time, perf_offset: by_content.then(clock::perf_offset).flatten(), anchor };
        let stub_of = around.sandbox.as_ref();
        let identity = Identity {
            id: process.id,
            nested_pids: process.nested_pids.clone(),
            comm: process.comm.clone(),
            container: container::id_of(process).or(sandbox.map(|sandbox| sandbox.container())),
            sentry: stub_of.map(|sandbox| sandbox.sentry.id),
            leader: stub_of.and_then(|sandbox| sandbox.leader_of(process)).map(|leader| leader.id),
        };
        let has_jit = regions.iter().any(|region| region.outcome.is_err());
        let jit = has_jit.then(|| look.jit_map()).flatten().map(Binary::from_map);
        Observation { process: process.clone(), identity, sighting, regions, jit, exited: after.is_none() }
    }

    /// Says what a user should know about how a file was found.
    pub(super) fn mention(found: &Found, path: &Name) {
        if found.proof == Proof::Unverified {
            log::warn(format!(
                "{path}: using {} unverified; its segments fit, but nothing shows that it is the mapped file",
                found.place
            ));
        } else if found.is_from_host() {
            log::warn(format!("{path}: using the host's file at that path, verified by {}", found.proof.name()));
        }
    }
}

impl Look<'_> {
    /// gVisor maps one segment in many pieces, and one search serves them all.
    fn continued(
        &self,
        regions: &[Region<Arc<Binary>>],
        mapping: &Mapping,
    ) -> Option<std::result::Result<Placed, Miss>> {
        let last = regions.last().filter(|last| last.mapping.part(mapping.span) == *mapping)?;
        Some(
            last.outcome
                .as_ref()
                .map(|placed| placed.with(placed.binary.clone(), mapping.offset))
                .map_err(Clone::clone),
        )
    }

    pub fn file(&self, mapping: &Mapping) -> std::result::Result<Placed, Miss> {
        let wanted = Wanted::live(self.process, self.mappings, mapping);
        let locator = &self.resolver.locator;
        if locator.is_stalled(wanted.inode) && locator.hints.is_empty() {
            return Err(Reason::TimedOut.into());
        }
        let found = locator.find(&wanted, self.around).map_err(|mut miss| {
            miss.tried.insert(0, crate::reason::Attempt { place: Miss::MAPPED.into(), result: wanted.identity() });
            miss
        })?;
        // A process that exits during the look leaves only the host to look in, which is no news.
        if !found.is_from_host() || self.process.mappings().is_ok() {
            Resolver::mention(&found, &wanted.path);
        }
        let in_root = !mapping.name.ends_with(DELETED.as_bytes()) && self.is_in_root(&wanted.path, &found.elf);
        let generation = found
            .elf
            .blob
            .file()
            .filter(|_| wanted.is_inode_of(&found.elf.blob))
            .and_then(query::generation)
            .unwrap_or(0);
        let binary = locator.binary(found.elf, &wanted.path, self.around, DebugFiles::default());
        let name = if self.around.sandbox.is_some() { gvisor::guest_path(&wanted.path) } else { wanted.path };
        Ok(Placement { in_root, generation, ..Placement::new(binary, mapping.offset, name, found.place, found.proof) })
    }

    /// perf enters a live process's mount namespace, and opens the path there.
    fn is_in_root(&self, path: &Name, elf: &Elf) -> bool {
        let inode = |blob: &Blob| blob.stamp().map(|stamp| stamp.inode);
        let own = || self.around.root()?.as_ref().ok()?.open(self.around.own_path(path).as_path()).ok();
        let reachable = self.around.sandbox.is_none() && !self.resolver.locator.is_stalled(inode(&elf.blob));
        !self.around.is_foreign() || (reachable && own().is_some_and(|own| inode(&own) == inode(&elf.blob)))
    }

    /// A vDSO is a whole ELF file in memory, the kernel's or gVisor's.
    pub fn vdso(&self, mapping: &Mapping) -> std::result::Result<Placed, Miss> {
        let image =
            (mapping.span.len() <= 64 << 10).then(|| self.process.memory(mapping.span)).ok_or(Reason::NotElf)?;
        let elf = Elf::parse(Blob::from_bytes(image.map_err(|_| Reason::Denied)?)).ok();
        let elf =
            elf.filter(|elf| elf.soname().is_some_and(|name| name.starts_with(b"linux-"))).ok_or(Reason::NotElf)?;
        let name = Name::new(VDSO);
        let binary = self.resolver.locator.binary(elf, &name, &Surroundings::default(), DebugFiles::default());
        Ok(Placement {
            in_root: mapping.backing() == Backing::Vdso,
            ..Placement::new(binary, FileOffset(0), name, "memory", Proof::Content)
        })
    }

    /// The map that a JIT writes inside its container, under the pid that it knows itself by.
    fn jit_map(&self) -> Option<Blob> {
        let own_pid = *self.process.nested_pids.last()?;
        let root = self.around.root().filter(|_| {
            self.around.sandbox.is_none() && (self.around.is_foreign() || own_pid != self.process.id.pid)
        })?;
        let map = root
            .as_ref()
            .ok()?
            .open(&perf_map::path(own_pid))
            .ok()
            .filter(|map| map.len() <= crate::limits::TEXT_FILE)?;
        let stamp = map.stamp()?;
        let on_host = std::fs::metadata(perf_map::path(self.process.id.pid))
            .is_ok_and(|host| crate::id::Stamp::from(&host).inode == stamp.inode);
        // In a container the same small pids come round again and again.
        (!on_host && !perf_map::is_ours(stamp) && !perf_map::is_from_before(stamp, self.process.started()))
            .then_some(map)
    }
}
