//! One look at a running process.

mod group;
mod save;
mod unplaced;

use crate::addr::{FileOffset, ProcessAddr, containing};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::elf::compare::{Load, header_at};
use crate::env::Env;
use crate::error::Result;
use crate::history::{Identity, Look, Region};
use crate::id::{BuildId, Container, Inode};
use crate::jit::runtime::{Runtime, Situation};
use crate::locate::{Query, Surroundings};
use crate::log;
use crate::mapping::{self, Backing, DELETED, Mapping, VDSO};
use crate::placement::Placement;
use crate::process::gvisor::Sandbox;
use crate::process::{Process, container};
use crate::proof::Proof;
use crate::reason::{Miss, Reason};
use crate::replay::candidate::{Found, Origin, Wanted};
use crate::replay::live::Live;
use crate::symbols::{Binary, DebugFiles};
use crate::sys::clock;
use crate::text::Name;
pub(crate) use group::{Observer, selected, warn_of_platform};
use rustc_hash::FxHashMap;
pub(crate) use save::{save, save_quiet};
use std::cell::{LazyCell, RefCell};
use std::sync::Arc;

type Outcome = std::result::Result<Placement, Miss>;

#[derive(Clone)]
pub(crate) struct Observation {
    pub process: Process,
    pub identity: Identity,
    pub look: Look,
    /// All its executable memory, in address order.
    pub regions: Vec<Region>,
    /// The mappings that announce a jitdump.
    pub markers: Vec<Mapping>,
    /// The names that its JIT code has, once they have been asked for.
    pub jit: Option<Arc<Binary>>,
    /// Whether it exited during the look, so that some regions may be missing.
    pub exited: bool,
}

impl Observation {
    pub fn of(env: &Env, process: &Process) -> Result<Self> {
        let before = process.mappings()?;
        let seen = look(env, process, &before);
        // An exec during the look takes the old program's memory away.
        let failed =
            seen.regions.iter().any(|region| region.outcome.is_err() && region.mapping.backing() != Backing::Anonymous);
        let vdso =
            |all: &[Mapping]| all.iter().find(|mapping| mapping.backing() == Backing::Vdso).map(|vdso| vdso.span);
        match failed.then(|| process.mappings().ok()).flatten() {
            Some(after) if vdso(&after) != vdso(&before) => Ok(look(env, process, &after)),
            _ => Ok(seen),
        }
    }

    /// Whether it has code that only a JIT's log could name.
    pub fn may_have_jit(&self) -> bool {
        !self.markers.is_empty()
            || self.regions.iter().any(|region| region.outcome.is_err() || region.mapping.name.ends_with(b"/libjvm.so"))
    }

    /// What names a region: its binary, or else the JIT's names if any are in it.
    pub fn named(&self, Region { mapping, outcome }: &Region) -> Outcome {
        outcome.clone().or_else(|miss| {
            self.jit
                .as_ref()
                .and_then(|names| Placement::in_jit_names(names, mapping.span))
                .ok_or_else(|| miss.shown_for(&mapping.name))
        })
    }

    fn runtime(&self) -> Option<&'static Runtime> {
        Runtime::of(self.regions.iter().map(|region| &region.mapping.name))
    }

    /// What to do about its JIT code that has no name.
    pub fn jit_advice(&self) -> String {
        let Identity { id, leader, lists_code, guest_command, .. } = &self.identity;
        let (pid, guest_command) = (leader.unwrap_or(*id).pid, guest_command.as_deref());
        let (runtime, has_logs) = (self.runtime(), self.jit.is_some());
        Situation { runtime, pid, has_logs, is_asked: *lists_code, was_watched: true, was_seen: true, guest_command }
            .advice()
    }

    /// The 64-bit library whose own name starts so, as it is loaded.
    pub fn library(&self, name: &str) -> Option<Load> {
        self.regions.iter().find_map(|Region { mapping, outcome }| {
            let placed = outcome.as_ref().ok()?;
            let elf = placed
                .elf()
                .filter(|elf| elf.wide && elf.soname().is_some_and(|own| own.starts_with(name.as_bytes())))?;
            Load::of_code(elf, placed.offset, mapping.span)
        })
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.regions.iter().filter_map(|region| region.outcome.as_ref().ok())
    }

    /// The code at `addr`, and how far into it that is.
    pub fn at(&self, addr: ProcessAddr) -> std::result::Result<(Placement, u64), Reason> {
        let region = containing(&self.regions, addr, |region| region.mapping.span).ok_or(Reason::NotMapped)?;
        Ok((self.named(region).map_err(|miss| miss.reason)?, addr.0 - region.mapping.span.start.0))
    }

    /// Whether there is more to name than gVisor's own code. Idle stubs wait in a pool.
    pub fn runs_code(&self) -> bool {
        self.regions.iter().any(|region| region.outcome.as_ref().map_or(true, |placed| placed.elf().is_some()))
    }
}

/// One look in progress.
struct Looking<'a> {
    env: &'a Env,
    process: &'a Process,
    around: &'a Surroundings,
    mappings: &'a [Mapping],
    /// The files that the kernel has vouched for. Any other mapping of one needs no search.
    files: RefCell<FxHashMap<(Inode, Name), Placement>>,
}

fn look(env: &Env, process: &Process, mappings: &[Mapping]) -> Observation {
    let (time, wall, around) = (clock::now(), Some(clock::wall()), Surroundings::of(process));
    let looking = Looking { env, process, around: &around, mappings, files: RefCell::default() };
    // The sentry has a copy of the stub code too.
    let sandbox = around.sandbox.clone().or_else(|| Sandbox::of_sentry(process));
    let (mut regions, mut unplaced) = (Vec::new(), Vec::new());
    let is_marker = |mapping: &&Mapping| mapping::is_jit_marker(&mapping.name);
    let (markers, code): (Vec<_>, Vec<_>) = mappings.iter().filter(|mapping| mapping.executable).partition(is_marker);
    for mapping in code {
        let label = sandbox.as_ref().and_then(|_| Placement::of_gvisor(mapping.backing(), mapping.span.start));
        let outcome = match (label, mapping.backing()) {
            (Some(label), _) => Ok(label),
            (_, Backing::Kernel) => continue,
            (_, Backing::Vdso) => looking.vdso(mapping),
            (_, Backing::File) => looking.file(mapping),
            (_, Backing::Anonymous) => Err(Reason::Anonymous.into()),
            (_, Backing::Pool) => Err(Reason::SandboxOnly.into()),
        };
        match outcome {
            Err(miss) if mapping.backing() != Backing::File || miss.reason == Reason::NotElf => {
                unplaced.push((mapping.clone(), miss))
            }
            outcome => regions.push(Region { mapping: mapping.clone(), outcome }),
        }
    }
    let mut matched = looking.match_content(&regions, unplaced);
    let by_content = matched.iter().any(|region| region.outcome.is_ok());
    let is_alive = if by_content {
        // What was read from memory counts only if the mapping was the same before and after.
        let after = process.mappings();
        matched.retain(|Region { mapping, .. }| {
            let now = containing(after.as_deref().unwrap_or_default(), mapping.span.start, |now| now.span);
            now.is_some_and(|now| now.span.covers(mapping.span) && now.part(mapping.span) == *mapping)
        });
        after.is_ok()
    } else {
        process.link("exe").is_some() || process.mappings().is_ok()
    };
    regions.append(&mut matched);
    regions.sort_by_key(|region| region.mapping.span);

    let stub_of = around.sandbox.as_ref();
    let anchor = if stub_of.is_some() { Backing::Anonymous } else { Backing::Vdso };
    let anchor = mappings.iter().find(|mapping| mapping.executable && mapping.backing() == anchor);
    let perf_offset = if by_content { clock::perf_offset() } else { None };
    let look = Look { time, perf_offset, anchor: anchor.map(|mapping| mapping.span.start), wall, ..Look::default() };
    let container = match stub_of {
        Some(sandbox) => Some(looking.label_guest(sandbox, &mut regions)),
        None => container::of(process),
    };
    let identity = Identity {
        id: process.id,
        nested_pids: process.nested_pids.clone(),
        comm: process.comm.clone(),
        container_name: container.as_ref().and_then(|container| container.name.clone()),
        pod: container.as_ref().and_then(|container| container.pod.clone()),
        container: container.map(|container| container.id),
        sentry: stub_of.map(|sandbox| sandbox.sentry.id),
        leader: stub_of.and_then(|sandbox| sandbox.leader_of(process)).map(|leader| leader.id),
        foreign: around.is_foreign(),
        ..Identity::default()
    };
    let markers = markers.into_iter().cloned().collect();
    let mut seen =
        Observation { process: process.clone(), identity, look, regions, markers, jit: None, exited: !is_alive };
    if let Some(sandbox) = stub_of.filter(|_| seen.may_have_jit()) {
        seen.identity.guest_command = Some(sandbox.command());
    } else if seen.may_have_jit() {
        let forebears = std::iter::successors(process.original(), Process::original);
        seen.identity.forebears = forebears.take(4).map(|forebear| forebear.id).collect();
        seen.identity.lists_code =
            !seen.markers.is_empty() || seen.runtime().is_some_and(|runtime| runtime.is_asked(&process.settings()));
    }
    seen
}

/// Says what a user should know about how a file was found.
pub(crate) fn mention(found: &Found, path: &Name) {
    if found.proof == Proof::Unverified {
        log::warn(format!(
            "{path}: using {} unverified; its segments fit, but nothing shows that it is the mapped file",
            found.place
        ));
    } else if found.origin == Origin::Host {
        log::warn(format!("{path}: using the host's file at that path, verified by {}", found.proof.name()));
    }
}

impl Looking<'_> {
    /// Finds a guest's container by the gofer that serves its files, and notes that with its program.
    fn label_guest(&self, sandbox: &Sandbox, regions: &mut [Region]) -> Container {
        let files = self.mappings.iter().filter(|mapping| mapping.backing() == Backing::File).take(8);
        let mapped = files.filter_map(|mapping| self.process.open_link(Process::mapping_link(mapping.span)).ok());
        let matched = regions.iter().filter_map(|region| Some(region.outcome.as_ref().ok()?.elf()?.blob.clone()));
        let container =
            sandbox.container_with(mapped.chain(matched).filter_map(|file| Some(crate::sys::fs::state(&file)?.mount)));
        let placements = regions.iter_mut().filter_map(|region| region.outcome.as_mut().ok());
        placements
            .filter(|placed| placed.elf().is_some_and(Elf::is_program))
            .for_each(|placed| placed.container = Some(container.clone().into()));
        container
    }

    fn file(&self, mapping: &Mapping) -> Outcome {
        let key = (mapping.inode, mapping.name.clone());
        let holds_it = |placed: &&Placement| {
            placed.elf().is_some_and(|elf| elf.loads().any(|segment| segment.in_file().overlaps(mapping.in_file())))
        };
        if let Some(placed) = self.files.borrow().get(&key).filter(holds_it) {
            return Ok(placed.at(mapping.offset));
        }
        let placed = self.find(mapping)?;
        if matches!(placed.proof, Proof::Handle | Proof::Inode | Proof::BuildId) {
            self.files.borrow_mut().insert(key, placed.clone());
        }
        Ok(placed)
    }

    fn find(&self, mapping: &Mapping) -> Outcome {
        let (locator, around) = (&self.env.locator, self.around);
        let first = self.mappings.iter().find(|other| other.inode.number != 0);
        let wanted = Wanted {
            span: mapping.span,
            offset: mapping.offset,
            path: mapping.name.without_suffix(DELETED),
            inode: Some(mapping.inode),
            is_first: first.is_some_and(|first| first.inode == mapping.inode),
        };
        if locator.is_stalled(wanted.inode) && locator.hints.is_empty() {
            return Err(Reason::TimedOut.into());
        }
        // The pages come from the file, so they would not answer either.
        let answers = || !locator.is_stalled(wanted.inode);
        let memory =
            |span| if answers() { self.process.memory(span) } else { Err(std::io::ErrorKind::TimedOut.into()) };
        let build_id = LazyCell::new(|| answers().then(|| self.build_id(mapping))?);
        let live = Live { build_id: &|| *build_id, memory: &memory, started: self.process.started() };
        let query = Query { wanted: &wanted, build_id: live.build_id, around, caches: None };
        let found = locator.find(query, &|candidates| live.choose(&wanted, candidates))?;
        // A process that exits during the look leaves only the host to look in, which is no news.
        if found.origin != Origin::Host || self.process.mappings().is_ok() {
            mention(&found, &wanted.path);
        }
        let in_root = !mapping.name.ends_with(DELETED.as_bytes()) && self.is_in_root(&wanted.path, &found.elf);
        let binary = locator.binary(found.elf, &wanted.path, around, DebugFiles::default());
        let name = if around.sandbox.is_some() { mapping::guest_path(&wanted.path) } else { wanted.path.clone() };
        let (generation, times) =
            (found.state.map_or(0, |state| state.generation), found.state.map(|state| state.times));
        Ok(Placement {
            in_root,
            generation,
            times,
            ..Placement::new(binary, mapping.offset, name, found.place, found.proof)
        })
    }

    /// From the kernel, or else from the file's first page if that is mapped.
    fn build_id(&self, mapping: &Mapping) -> Option<BuildId> {
        self.process.mapped_build_id(mapping.span.start).or_else(|| {
            let before =
                &self.mappings[..self.mappings.partition_point(|other| other.span.start <= mapping.span.start)];
            let head =
                before.iter().rev().take(64).find(|other| other.inode == mapping.inode && other.offset.0 == 0)?;
            header_at(&|span| self.process.memory(span), head.span.start)?.build_id
        })
    }

    /// perf enters a live process's mount namespace, and opens the path there.
    fn is_in_root(&self, path: &Name, elf: &Elf) -> bool {
        let inode = |blob: &Blob| blob.stamp().map(|stamp| stamp.inode);
        let own = || self.around.root()?.as_ref().ok()?.open(self.around.own_path(path).as_path()).ok();
        let is_reachable = self.around.sandbox.is_none() && !self.env.locator.is_stalled(inode(&elf.blob));
        !self.around.is_foreign() || (is_reachable && own().is_some_and(|own| inode(&own) == inode(&elf.blob)))
    }

    /// A vDSO is a whole ELF file in memory, the kernel's or gVisor's.
    fn vdso(&self, mapping: &Mapping) -> Outcome {
        let image =
            (mapping.span.len() <= 64 << 10).then(|| self.process.memory(mapping.span)).ok_or(Reason::NotElf)?;
        let elf = Elf::parse(Blob::from_bytes(image.map_err(|_| Reason::Denied)?)).ok();
        let elf =
            elf.filter(|elf| elf.soname().is_some_and(|name| name.starts_with(b"linux-"))).ok_or(Reason::NotElf)?;
        let name = Name::new(VDSO);
        let binary = self.env.locator.binary(elf, &name, &Surroundings::default(), DebugFiles::default());
        Ok(Placement {
            in_root: mapping.backing() == Backing::Vdso,
            ..Placement::new(binary, FileOffset(0), name, "memory", Proof::Content)
        })
    }
}
