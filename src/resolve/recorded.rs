//! Recorded mappings of files.

use super::replay::{Replay, Resolution, Sight, UNVERIFIED};
use super::witness::{Handle, Witness, any_is_of, is_random};
use super::{Placed, Resolver};
use crate::addr::{Address, FileOffset, PAGE};
use crate::elf::Elf;
use crate::id::BuildId;
use crate::locate::{Surroundings, Wanted, verify};
use crate::perfdata::record::{FileId, Mmap};
use crate::process::gvisor;
use crate::process::maps::{Backing, DELETED};
use crate::process::timeline::{ImageId, LATEST, MapId};
use crate::reason::{Attempt, Miss, Reason};
use crate::store::snapshot::{Lifetime, Placement, Proof};
use crate::store::{Store, perf_cache};
use crate::symbols::DebugFiles;
use crate::sys::clock::SECOND;
use crate::sys::fs::{self, Root};
use crate::text::Name;
use std::rc::Rc;

/// The path in a record, without the marks that the kernel and `inject` add.
fn path_of(record: &Mmap) -> Name {
    record.name.without_suffix(UNVERIFIED).without_suffix(DELETED)
}

/// What the build ID in the recording's header is worth for one mapping.
enum HeaderId {
    Absent,
    Trusted(BuildId),
    /// perf read it from the path when the recording ended, and may have met another file there.
    Doubtful,
}

impl Replay<'_> {
    pub(super) fn file(&self, id: MapId) -> Resolution {
        let record = &self.timeline().map(id).record;
        let is_vdso = Backing::of(&record.name) == Backing::Vdso;
        let outcome = self.witnessed(id).or_else(|seen| match is_vdso {
            true => self.own_vdso(record).ok_or(seen.unwrap_or(Reason::Unobserved.into())),
            false => {
                self.among_kin(id).map_or_else(|| self.search(id).map_err(|miss| Self::more_telling(seen, miss)), Ok)
            }
        });
        let sight = if is_vdso { Sight::Sees } else { self.sight(id, outcome.as_ref().ok()) };
        Resolution::whole(record, outcome, sight)
    }

    /// What was tried while the process lived says more than what can be tried now.
    fn more_telling(seen: Option<Miss>, now: Miss) -> Miss {
        seen.filter(|_| !matches!(now.reason, Reason::Mismatch | Reason::Unproven)).unwrap_or(now)
    }

    /// A mapping that an earlier `inject` rewrote.
    pub(super) fn injected(&self, id: MapId, derived: BuildId) -> Resolution {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let original = self.viewpoints(mapped.image).find_map(|(witness, _)| {
            let mut placements = witness.overlapping(record.span).filter_map(|life| self.witnesses.outcome(life).ok());
            placements.find(|placed| {
                let code = placed.binary.elf.as_ref().map(|elf| &elf.blob);
                let digest = code.and_then(|code| {
                    self.resolver.store().ok().and_then(|store| store.known_digest(code)).or(code.digest().ok())
                });
                digest.is_some_and(|digest| derived.is_derived_from(digest))
            })
        });
        let is_cached = self.resolver.locator.cache.link(derived).join(perf_cache::SYMBOLS).exists();
        let cached =
            || self.cached.borrow_mut().entry(derived).or_insert_with(|| self.resolver.load_cached(derived)).clone();
        // The original has the mangled names; the entry has what was known when it was made.
        let richer = |placed: &Placed| !is_cached || placed.binary.perf_has_symtab();
        let name = record.name.without_suffix(&derived.tag());
        let placed = match original.filter(richer) {
            Some(placed) => Some(Placed { name, ..placed.with(placed.binary.clone(), record.offset) }),
            None => {
                cached().map(|binary| Placement::new(binary, record.offset, name, perf_cache::PLACE, Proof::BuildId))
            }
        };
        let tried = vec![Attempt {
            place: "perf's cache".into(),
            result: format!("no entry {derived}; give the --buildid-dir that inject used"),
        }];
        Resolution::whole(
            record,
            placed.ok_or(Miss { reason: Reason::NotFound, tried }),
            if is_cached { Sight::Sees } else { Sight::Blind },
        )
    }

    /// `placed`, which was seen as `life`, for all of `record`, if the record is of the same file.
    fn transfer(&self, life: &Lifetime<Handle>, placed: Placed, record: &Mmap) -> Option<Placed> {
        let (seen, elf) = (&life.region.mapping, placed.binary.elf.as_ref()?);
        let same = match record.file {
            FileId::Build(id) => elf.build_id.is_some_and(|own| own.matches(id)),
            // Not the device: on overlayfs, maps and records may give different ones.
            FileId::Inode { inode, generation } => {
                inode.number == seen.inode.number
                    && (generation == 0 || placed.generation == 0 || generation == placed.generation)
            }
            FileId::Unknown => path_of(record) == seen.name.without_suffix(DELETED),
        };
        // The binary need not start where its file does.
        let offset = FileOffset(record.offset.since(seen.offset)).plus(placed.offset.0);
        let inside = placed.offset == seen.offset
            || offset.0.checked_add(record.span.len()).is_some_and(|end| end < elf.blob.len() + PAGE);
        (same && inside).then(|| placed.with(placed.binary.clone(), offset))
    }

    /// Whether it was `id` that had these addresses when `life` was seen.
    fn was_current(&self, id: MapId, witness: &Witness, life: &Lifetime<Handle>, image: ImageId) -> bool {
        let (timeline, ours) = (self.timeline(), self.timeline().map(id));
        let addr = life.region.mapping.span.start.max(ours.record.span.start);
        // A library that is closed, rewritten and opened again keeps its inode. gVisor, and
        // mprotect, only announce one mapping again.
        let repeats = |other: MapId| {
            let theirs = timeline.map(other);
            let is_content = matches!(ours.record.file, FileId::Build(_)) || witness.identity.sentry.is_some();
            other == id
                || is_content
                || (theirs.record.file == ours.record.file && theirs.time.abs_diff(ours.time) < SECOND as u64 / 20)
        };
        let current = |time: u64| timeline.lookup(image, addr, time).map.is_some_and(repeats);
        !ours.contested
            || witness.sightings_of(life).iter().any(|sighting| current(self.provenance().time_of(sighting)))
    }

    /// The binary that this very mapping was seen to have, or why it had none then.
    pub(super) fn witnessed(&self, id: MapId) -> Result<Placed, Option<Miss>> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let mut failure = None;
        for (witness, image) in self.viewpoints(mapped.image) {
            for life in witness.overlapping(record.span) {
                let seen = &life.region.mapping;
                let same_place = matches!(seen.backing(), Backing::File | Backing::Vdso)
                    && seen.offset_at(record.span.start) == record.offset;
                let same_process =
                    || is_random(record.span.start) || any_is_of(witness.sightings_of(life), self.timeline(), image);
                if !same_place || !same_process() || !self.was_current(id, &witness, life, image) {
                    continue;
                }
                match self.witnesses.outcome(life).map(|placed| self.transfer(life, placed, record)) {
                    Ok(Some(placed)) => return Ok(placed),
                    Ok(None) => {}
                    Err(miss) => _ = failure.get_or_insert(miss),
                }
            }
        }
        Err(failure)
    }

    /// The stubs of the sandbox that `witness` is in.
    pub(super) fn fellow_stubs(&self, witness: &Witness) -> Vec<Rc<Witness>> {
        let Some(sentry) = witness.identity.sentry else { return Vec::new() };
        let boot = witness.boot.clone().or_else(|| Some(self.resolver.store().ok()?.boot_folder()));
        let stubs = boot.map(|boot| Store::stubs(&boot, sentry)).unwrap_or_default();
        stubs
            .into_iter()
            .flat_map(|pid| self.witnesses_of(pid).to_vec())
            .filter(|stub| stub.identity.sentry == Some(sentry))
            .collect()
    }

    /// The same file, as seen in a process that held it open and so kept its inode from being
    /// reused: a forebear, or a stub of the same sandbox.
    fn among_kin(&self, id: MapId) -> Option<Placed> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let path = path_of(record);
        let alike = |life: &&Lifetime<Handle>| {
            let seen = &life.region.mapping;
            let same_device = !matches!(record.file, FileId::Inode { inode, .. } if inode != seen.inode);
            record.file != FileId::Unknown && same_device && seen.name.without_suffix(DELETED) == path
        };
        let in_witness = |witness: &Witness| {
            witness
                .regions
                .iter()
                .filter(alike)
                .find_map(|life| self.transfer(life, self.witnesses.outcome(life).ok()?, record))
        };
        let mut forebears = self.forebears(mapped.image).peekable();
        let stubs = forebears.peek().map(|nearest| self.fellow_stubs(nearest)).unwrap_or_default();
        // Its own earlier mapping may be closed by now, and a guest's or a build ID's cannot mislead.
        let held = |witness: &Rc<Witness>| {
            witness.identity.id.pid != record.pid
                || witness.identity.sentry.is_some()
                || matches!(record.file, FileId::Build(_))
        };
        forebears.filter(held).chain(stubs).find_map(|witness| {
            // Whether this process has the file in its own root is another question.
            let placed = in_witness(&witness)?;
            Some(Placed { in_root: placed.in_root && !record.name.ends_with(DELETED.as_bytes()), ..placed })
        })
    }

    /// Every 64-bit process of one boot has the same vDSO as we do.
    fn own_vdso(&self, record: &Mmap) -> Option<Placed> {
        let us = self.witnesses_of(std::process::id());
        let life = us.first()?.regions.iter().find(|life| life.region.mapping.backing() == Backing::Vdso)?;
        self.witnesses
            .outcome(life)
            .ok()
            .filter(|_| is_random(record.span.start) && life.region.mapping.span.len() == record.span.len())
    }

    fn wanted(&self, id: MapId) -> Wanted<'static> {
        let (timeline, mapped, record) = (self.timeline(), self.timeline().map(id), &self.timeline().map(id).record);
        let (inode, generation, build_id) = match record.file {
            FileId::Inode { inode, generation } if self.provenance().is_local => (Some(inode), generation, None),
            FileId::Build(id) => (None, 0, Some(id)),
            _ => (None, 0, None),
        };
        let made = self
            .session
            .window
            .filter(|_| inode.is_some())
            .map(|(first, _)| self.provenance().wall_time(mapped.time.max(first)));
        Wanted {
            span: record.span,
            offset: record.offset,
            path: path_of(record),
            inode,
            generation,
            mapped_by: made.unwrap_or(i64::MAX).min(self.session.written.saturating_add(SECOND)),
            is_main: timeline.image(mapped.image).maps.first() == Some(&id),
            build_id: build_id.into(),
            ..Wanted::default()
        }
    }

    /// What is at a recorded name on the host: nothing, an ELF file or some other file.
    pub(crate) fn on_host(&self, name: &Name) -> Option<Result<Elf, ()>> {
        let open = || {
            Root::HOST
                .open(name.as_path())
                .ok()
                .filter(|_| name.starts_with(b"/"))
                .map(|file| Elf::parse(file).map_err(drop))
        };
        self.host_files.borrow_mut().entry(name.clone()).or_insert_with(open).clone()
    }

    fn header_id(&self, id: MapId) -> HeaderId {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let name = record.name.without_suffix(UNVERIFIED);
        let Some(listed) = self.session.facts.build_ids.get(&name).filter(|_| !matches!(record.file, FileId::Build(_)))
        else {
            return HeaderId::Absent;
        };
        let Some(listed) = *listed else { return HeaderId::Doubtful };
        let host = self.provenance().is_local.then(|| self.on_host(&name)).flatten().and_then(Result::ok);
        let trusted = match host.filter(|host| host.build_id.is_some_and(|own| own.matches(listed))) {
            Some(host) if self.wanted(id).is_inode_of(&host.blob) || record.file == FileId::Unknown => true,
            // perf read the host's file, unless that was installed afterwards or the process was
            // still there for perf to read its own.
            Some(host) => fs::written_at(&host.blob).is_some_and(|written| {
                let stayed = self.timeline().image(mapped.image).exited.is_none()
                    && self.timeline().image_at(record.pid, LATEST).0 == Some(mapped.image);
                written > self.session.written || (stayed && written <= self.wanted(id).mapped_by)
            }),
            None => self.files_at.get(&record.name).is_none_or(|files| files.len() == 1),
        };
        if trusted { HeaderId::Trusted(listed) } else { HeaderId::Doubtful }
    }

    /// Looks for the file now, near the closest relative of the process that is still alive.
    fn search(&self, id: MapId) -> Result<Placed, Miss> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let alive = self.forebears(mapped.image).find_map(|witness| witness.live.clone());
        let around = alive.as_ref().map(Surroundings::of).unwrap_or_default();
        let mut wanted = self.wanted(id);
        if let HeaderId::Trusted(listed) = self.header_id(id) {
            wanted.build_id = Some(listed).into();
        }
        let found = self.resolver.locator.find(&wanted, &around).map_err(|mut miss| {
            miss.tried.insert(0, Attempt { place: Miss::MAPPED.into(), result: wanted.identity() });
            Miss {
                reason: if self.provenance().is_local || !self.resolver.locator.hints.is_empty() {
                    miss.reason
                } else {
                    Reason::OtherMachine
                },
                ..miss
            }
        })?;
        let in_root = !around.is_foreign() && !record.name.ends_with(DELETED.as_bytes());
        // Where perf would use the host's file anyway, saying so for each library would be noise.
        if !(in_root && found.is_from_host()) {
            Resolver::mention(&found, &wanted.path);
        }
        let binary = self.resolver.locator.binary(found.elf, &wanted.path, &around, DebugFiles::default());
        let name = if self.is_stub(mapped.image) { gvisor::guest_path(&wanted.path) } else { wanted.path };
        Ok(Placement { in_root, ..Placement::new(binary, record.offset, name, found.place, found.proof) })
    }

    fn sight(&self, id: MapId, placed: Option<&Placed>) -> Sight {
        let record = &self.timeline().map(id).record;
        let (host, listed) = (self.on_host(&record.name), self.session.facts.build_ids.get(&record.name));
        let Some((placed, elf)) = placed.and_then(|placed| Some((placed, placed.binary.elf.as_ref()?))) else {
            let misleading = match self.header_id(id) {
                HeaderId::Absent => host.is_some_and(|host| host.is_ok()) && !matches!(record.file, FileId::Build(_)),
                HeaderId::Trusted(_) => false,
                HeaderId::Doubtful => listed.is_some(),
            };
            return if misleading && self.provenance().is_local { Sight::Misled } else { Sight::Blind };
        };
        let same_id = |id: &Option<BuildId>| id.zip(elf.build_id).is_some_and(|(listed, own)| listed.matches(own));
        let whole_file = placed.offset == record.offset && !record.is_hugetlb();
        let is_it = |host: &Elf| {
            verify::same_program(host, elf) && host.blob.len() == elf.blob.len() && Self::same_bytes(host, elf)
        };
        match host {
            _ if placed.place == perf_cache::PLACE && host.as_ref().is_none_or(Result::is_ok) => Sight::Sees,
            Some(Ok(host)) if is_it(&host) && placed.in_root && whole_file && listed.is_none_or(same_id) => Sight::Sees,
            Some(_) => Sight::Misled,
            None => Sight::Blind,
        }
    }

    /// Without a build ID, two builds can have the same code and other names.
    fn same_bytes(host: &Elf, ours: &Elf) -> bool {
        ours.build_id.is_some()
            || host.blob.key() == ours.blob.key()
            || host.blob.digest().ok() == ours.blob.digest().ok()
    }

    /// Whether the host has some other file at the path that `placed` goes by.
    pub fn is_shadowed(&self, placed: &Placed) -> bool {
        let is_it = |host: &Elf| placed.binary.elf.as_ref().is_some_and(|elf| verify::same_program(host, elf));
        self.on_host(&placed.name).is_some_and(|host| !host.is_ok_and(|host| is_it(&host)))
    }
}
