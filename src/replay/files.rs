//! Recorded mappings of files.
//!
//! A file's content has a lifetime too: from its last change until someone sees it. It is a
//! mapping's content if that overlaps the time in which the mapping was in use.
//!
//! ```text
//! the mapping       [ made ........ last sample ]
//! its inode                  [ changed .................. seen ]      time →
//! ```

use super::Replay;
use super::candidate::{Candidate, Flaw, Origin, Wanted, mismatch};
use super::clocks::Clocks;
use super::evidence::{Search, Source};
use super::witness::{Witness, any_is_at, is_random};
use crate::addr::{Address, PAGE, Span};
use crate::elf::Elf;
use crate::history::{Look, Seen};
use crate::id::{BuildId, generations_agree};
use crate::mapping::{self, Backing, DELETED, path_of};
use crate::perfdata::record::{FileId, Mmap};
use crate::placement::Placement;
use crate::proof::Proof;
use crate::reason::{Miss, Reason};
use crate::recording::timeline::{ImageId, MapId};
use std::cell::OnceCell;
use std::cmp::Reverse;

/// A time in which a mapping is known to have been there, by the recording's clock.
pub(super) struct InUse {
    /// `None` in a recording without timestamps.
    during: Option<(i64, i64)>,
    /// When the recording was finished, by the wall clock. It bounds the rest even across a suspend.
    written: i64,
    clocks: Clocks,
}

impl InUse {
    /// The moment when it was made.
    fn at_first(self) -> Self {
        Self { during: self.during.map(|(start, _)| (start, start)), ..self }
    }

    /// Whether it was surely still in use after a file got the time `stamp`, which `look` read.
    pub fn is_after(&self, stamp: i64, look: Option<&Look>) -> bool {
        stamp <= self.written && self.during.is_none_or(|(_, end)| self.clocks.of_file(stamp, look).latest <= end)
    }

    /// Whether it was surely last used before that.
    fn is_before(&self, stamp: i64, look: Option<&Look>) -> bool {
        stamp > self.written || self.during.is_some_and(|(_, end)| self.clocks.of_file(stamp, look).earliest > end)
    }

    /// Whether it was surely made before `look`.
    fn began_before(&self, look: &Look) -> bool {
        match self.during {
            Some((start, _)) => self.clocks.of_look(look).earliest >= start,
            None => look.wall.is_some_and(|wall| wall >= self.written),
        }
    }
}

/// One recorded mapping of a file, on trial.
struct Trial<'a> {
    replay: &'a Replay<'a>,
    id: MapId,
    record: &'a Mmap,
    time: u64,
    image: ImageId,
    build_id: OnceCell<Option<(BuildId, Proof)>>,
}

/// How a region that was seen relates to the record.
#[derive(Clone, Copy)]
enum Relation {
    /// It is at the same place, in this address space.
    SamePlace(ImageId),
    /// It is elsewhere, in a process that may or may not have been running when the record was made.
    Elsewhere { was_running: bool },
}

/// The best proof, and among equals the copy with the most debug files, as after `--debug-dir`.
fn best(placements: impl IntoIterator<Item = Placement>) -> Option<Placement> {
    placements
        .into_iter()
        .min_by_key(|placed| (placed.proof.max(Proof::Content), Reverse(placed.binary.known_debug_files())))
}

impl Replay<'_> {
    pub(super) fn in_use(&self, id: MapId) -> InUse {
        let (mapped, clocks) = (self.timeline().map(id), self.clocks());
        if mapped.record.is_from_jitdump() {
            // perf made both the record and the file, after the recording.
            return InUse { during: None, written: i64::MAX, clocks };
        }
        let during = self.session.window.map(|(first, _)| {
            let start = mapped.time.max(first);
            (start as i64, self.last_sample_in(id).max(start) as i64)
        });
        InUse { during, written: self.session.written, clocks }
    }

    fn trial(&self, id: MapId) -> Trial<'_> {
        let mapped = self.timeline().map(id);
        let (record, time, image) = (&mapped.record, mapped.time, mapped.image);
        Trial { replay: self, id, record, time, image, build_id: OnceCell::new() }
    }

    /// The binary that a look saw at this very place, or why it had none then.
    pub(super) fn seen_in_place(&self, id: MapId) -> Result<Placement, Option<Miss>> {
        self.trial(id).seen_in_place()
    }

    /// Asks for more evidence only while there may be better to be had.
    pub(super) fn file(&self, id: MapId) -> Result<Placement, Miss> {
        let trial = self.trial(id);
        let (seen, failure) = trial.seen_in_place().map_or_else(|miss| (None, miss), |placed| (Some(placed), None));
        let is_certain = |placed: &Option<Placement>| placed.as_ref().is_some_and(|placed| placed.proof.is_certain());
        if trial.record.backing() == Backing::Vdso {
            return seen.or_else(|| trial.own_vdso()).ok_or(failure.unwrap_or(Reason::Unobserved.into()));
        }
        let seen = if is_certain(&seen) { seen } else { best(seen.into_iter().chain(trial.seen_in_relatives())) };
        if let Some(placed) = seen.clone().filter(|placed| placed.proof.is_certain()) {
            return Ok(placed);
        }
        match (seen, trial.search()) {
            (Some(seen), Ok(found)) => Ok(if found.proof < seen.proof { found } else { seen }),
            (None, Ok(found)) => Ok(found),
            (Some(seen), Err(_)) => Ok(seen),
            (None, Err(now)) if now.reason == Reason::Unproven => trial.held_by_our_ancestors().ok_or(now),
            // What was tried while the process lived says more than what can be tried now.
            (None, Err(now)) => Err(failure.filter(|_| now.reason != Reason::Mismatch).unwrap_or(now)),
        }
    }
}

impl Trial<'_> {
    fn build_id(&self) -> Option<(BuildId, Proof)> {
        *self.build_id.get_or_init(|| self.replay.build_id(self.id))
    }

    fn seen_in_place(&self) -> Result<Placement, Option<Miss>> {
        let (record, mut found, mut failure) = (self.record, Vec::new(), None);
        let has_it = |image: ImageId| {
            let heir = self.replay.timeline().image(image);
            image == self.image || heir.since >= self.time || heir.leader.is_some()
        };
        for (witness, image) in self.replay.viewpoints(self.image).filter(|(_, image)| has_it(*image)) {
            // An heir sees no more than the process itself did.
            if image != self.image && found.iter().any(|placed: &Placement| placed.proof.is_certain()) {
                break;
            }
            for seen in witness.overlapping(record.span) {
                let mapping = &seen.region.mapping;
                let same_place = matches!(mapping.backing(), Backing::File | Backing::Vdso)
                    && mapping.offset_at(record.span.start) == record.offset
                    && (is_random(record.span.start)
                        || any_is_at(witness.looks_at(seen), self.replay.timeline(), image));
                match &seen.region.outcome {
                    Ok(_) if same_place => found.extend(self.weigh(&witness, seen, Relation::SamePlace(image))),
                    Err(miss) if same_place => _ = failure.get_or_insert_with(|| miss.clone()),
                    _ => {}
                }
            }
        }
        best(found).ok_or(failure)
    }

    /// The same file as seen in a forebear, or in a stub of the same sandbox.
    fn seen_in_relatives(&self) -> Option<Placement> {
        let timeline = self.replay.timeline();
        let in_forebears = self.replay.forebears(self.image).filter_map(|(witness, image)| {
            // A history goes on across an exec, which ends every mapping.
            self.seen_in(&witness, |seen| {
                timeline.end_of(image) >= self.time && any_is_at(witness.looks_at(seen), timeline, image)
            })
        });
        let in_stubs =
            self.replay.fellow_stubs(self.image).into_iter().filter_map(|stub| self.seen_in(&stub, |_| false));
        best(in_forebears.chain(in_stubs))
    }

    /// Any other perf that links libc into its cache changes that file. Our shell has held it all along.
    fn held_by_our_ancestors(&self) -> Option<Placement> {
        let (start, _) = self.replay.in_use(self.id).during?;
        let mut witnesses =
            self.replay.evidence.machine().us.iter().flat_map(|&pid| self.replay.witnesses_of(pid).to_vec());
        witnesses.find_map(|witness| match witness.from {
            Source::Live if self.replay.clocks().of_file(witness.started, None).latest < start => {
                self.seen_in(&witness, |_| true).filter(|placed| placed.proof.is_certain())
            }
            _ => None,
        })
    }

    fn seen_in(&self, witness: &Witness, was_running: impl Fn(&Seen) -> bool) -> Option<Placement> {
        let path = path_of(&self.record.name);
        let alike = witness.regions.iter().filter(|seen| match self.record.file {
            FileId::Inode { inode, .. } => inode == seen.region.mapping.inode,
            FileId::Build(_) => seen.region.mapping.name.starts_with(&path),
            FileId::Unknown => false,
        });
        let placed = best(
            alike.filter_map(|seen| self.weigh(witness, seen, Relation::Elsewhere { was_running: was_running(seen) })),
        )?;
        // Whether this process has the file in its own root is another question.
        Some(Placement { in_root: placed.in_root && !self.record.name.ends_with(DELETED.as_bytes()), ..placed })
    }

    /// What was seen, as a placement for all of the record, if there is a proof that it is the same file.
    fn weigh(&self, witness: &Witness, seen: &Seen, relation: Relation) -> Option<Placement> {
        let (record, mapping, placed) = (self.record, &seen.region.mapping, seen.region.outcome.as_ref().ok()?);
        let (elf, last_look) = (placed.elf()?, witness.looks_at(seen).last()?);
        // The binary need not start where its file does, and then the file's build ID is not its own.
        let (offset, is_inside) =
            (placed.offset.plus(record.offset.since(mapping.offset)), placed.offset != mapping.offset);
        let in_file = Span::sized(offset, record.span.len());
        if !elf.loads().any(|segment| segment.in_file().overlaps(in_file))
            || (is_inside && in_file.end.0 >= elf.blob.len() + PAGE)
        {
            return None;
        }
        let by_id = || self.build_id().filter(|_| !is_inside).map(|(id, proof)| elf.has_build_id(id).then_some(proof));
        let same_path = path_of(&record.name) == path_of(&mapping.name);
        let is_inode = match record.file {
            FileId::Inode { inode, generation } => {
                (inode.number == mapping.inode.number && generations_agree(generation, placed.generation))
                    .then_some(())?;
                // On overlayfs, maps and records may give different devices.
                inode == mapping.inode || same_path
            }
            FileId::Build(_) if self.time != 0 && by_id() == Some(None) => return None,
            _ => false,
        };
        // A path, unlike an inode, can go to another file while the first is still in use.
        let is_unchanged = || {
            let in_use = if is_inode { self.replay.in_use(self.id) } else { self.replay.in_use(self.id).at_first() };
            placed
                .times
                .is_some_and(|times| in_use.began_before(last_look) && in_use.is_after(times.changed, Some(last_look)))
        };
        let is_certain = match relation {
            Relation::SamePlace(image) => {
                witness.is_permanent(seen)
                    || mapping.backing() == Backing::Vdso
                    || self.was_current(witness, seen, image)
                    || ((is_inode || (record.name == mapping.name && by_id() != Some(None))) && is_unchanged())
            }
            Relation::Elsewhere { was_running } => {
                is_inode && ((was_running && witness.is_permanent(seen)) || is_unchanged())
            }
        };
        if is_certain {
            return Some(placed.at(offset));
        }
        let proof = match by_id() {
            _ if !(is_inode || same_path) || self.was_rewritten(seen, placed, last_look) => return None,
            Some(proof) => proof?,
            // A sentry keeps the files of its guests open.
            None if witness.process.sentry.is_some() => Proof::EarlierLook,
            None if matches!(relation, Relation::SamePlace(_)) && self.may_be_seen_by(witness, seen) => {
                Proof::EarlierLook
            }
            None => return None,
        };
        Some(Placement { proof: proof.max(placed.proof), ..placed.at(offset) })
    }

    /// Whether a look came while this very record stood. Any new mapping would have made another.
    fn was_current(&self, witness: &Witness, seen: &Seen, image: ImageId) -> bool {
        let (timeline, Some((first, last))) = (self.replay.timeline(), self.replay.session.window) else {
            return false;
        };
        let start = self.time.max(timeline.image(image).since).max(first);
        let hit = timeline.lookup(image, seen.region.mapping.span.start.max(self.record.span.start), start);
        let (end, exit) = (hit.during.end.min(last), timeline.end_of(image).min(last));
        let changed = seen.region.outcome.as_ref().ok().and_then(|placed| placed.times).map(|times| times.changed);
        let is_during = |look: &Look| {
            let (moment, quiet) = (self.replay.clocks().of_look(look), look.quiet_for.filter(|_| self.time == 0));
            moment.earliest.saturating_add(quiet.unwrap_or(0)) >= start as i64
                && moment.latest < end as i64
                // Any look that saw the address space came before its end.
                && moment.earliest < exit as i64
                && changed <= look.wall
        };
        hit.owner == Some(self.id) && witness.looks_at(seen).iter().any(is_during)
    }

    /// Whether nothing says that a look saw an earlier or a later mapping than this one.
    fn may_be_seen_by(&self, witness: &Witness, seen: &Seen) -> bool {
        let (clocks, looks) = (self.replay.clocks(), witness.looks_at(seen));
        let end = self.replay.in_use(self.id).during.map_or(i64::MAX, |(_, end)| end);
        // A binary inside another file has no times, nor has any in a snapshot from before they were kept.
        let is_inside = seen.region.outcome.as_ref().is_ok_and(|placed| placed.offset != seen.region.mapping.offset);
        let is_early = |look: &Look| is_inside || look.wall.is_none() || clocks.of_look(look).earliest <= end;
        looks.first().is_some_and(is_early)
            && looks.last().is_some_and(|look| clocks.of_look(look).latest >= self.time as i64)
    }

    /// Whether the file that a look saw was written between that look and the mapping's use.
    fn was_rewritten(&self, seen: &Seen, placed: &Placement, look: &Look) -> bool {
        let (Some(times), in_use) = (placed.times, self.replay.in_use(self.id)) else { return false };
        let now = self.replay.evidence.on_host(&path_of(&self.record.name)).and_then(|host| host.state);
        let since = now.filter(|now| now.inode == seen.region.mapping.inode && now.times.modified != times.modified);
        in_use.is_before(times.modified, Some(look))
            || since.is_some_and(|now| {
                // A time from before the look was set by hand, and so says nothing.
                let was_set = look.wall.is_some_and(|wall| now.times.modified < wall);
                !in_use.is_before(if was_set { now.times.changed } else { now.times.modified }, None)
            })
    }

    /// Every 64-bit process of one boot has the same vDSO as we do.
    fn own_vdso(&self) -> Option<Placement> {
        let us = self.replay.evidence.machine().us.first().filter(|_| self.replay.is_local())?;
        let us = self.replay.witnesses_of(*us);
        let ours = &us.first()?.regions.iter().find(|seen| seen.region.mapping.backing() == Backing::Vdso)?.region;
        ours.outcome
            .clone()
            .ok()
            .filter(|_| is_random(self.record.span.start) && ours.mapping.span.len() == self.record.span.len())
    }

    /// Looks for the file now.
    fn search(&self) -> Result<Placement, Miss> {
        let (replay, record) = (self.replay, self.record);
        let inode = match record.file {
            FileId::Inode { inode, generation } if replay.is_local() => Some((inode, generation)),
            _ => None,
        };
        let wanted = Wanted {
            span: record.span,
            offset: record.offset,
            path: path_of(&record.name),
            inode: inode.map(|(inode, _)| inode),
            is_first: replay.timeline().image(self.image).maps.first() == Some(&self.id),
        };
        // Whoever has the pid now is where perf would look, even after an exec.
        let relatives = replay.forebears(self.image).map(|(witness, _)| witness);
        let near = relatives.chain(replay.witnesses_of(record.pid).to_vec()).find(|witness| witness.is_live());
        let build_id = self.build_id().map(|(id, _)| id);
        let is_inode = |candidate: &Candidate| {
            candidate.state.zip(inode).is_some_and(|(state, (inode, generation))| state.is_inode(inode, generation))
        };
        let search = Search { wanted: &wanted, build_id, near: near.as_ref().map(|witness| witness.process.id) };
        let found = replay.evidence.search(&search, &|candidates| {
            // With no inode on record, nothing can better a build ID.
            let enough = if inode.is_some() { Proof::Inode } else { Proof::PerfBuildId };
            wanted.choose(candidates, enough, &|| build_id, is_inode, |candidate, elf, is_inode| {
                self.check(&wanted, candidate, elf, is_inode)
            })
        });
        let (found, binary) = found
            .map_err(|miss| if replay.is_local() { miss } else { Miss { reason: Reason::OtherMachine, ..miss } })?;
        let in_root =
            !near.is_some_and(|witness| witness.process.foreign) && !record.name.ends_with(DELETED.as_bytes());
        let name = if replay.is_stub(self.image) { mapping::guest_path(&wanted.path) } else { wanted.path };
        Ok(Placement { in_root, ..Placement::new(binary, record.offset, name, found.place, found.proof) })
    }

    fn check(&self, wanted: &Wanted, candidate: &Candidate, elf: &Elf, is_inode: bool) -> Result<Proof, Flaw> {
        let (in_use, state) = (self.replay.in_use(self.id), candidate.state.filter(|_| self.replay.is_local()));
        if is_inode && state.is_some_and(|state| in_use.is_after(state.times.changed, None)) {
            return Ok(Proof::Inode);
        }
        let Some((id, proof)) = self.build_id() else { return wanted.by_fit(elf, candidate.origin) };
        // A build that only renames functions keeps its ID. perf's own copy is new too, but was not there before.
        let is_newer = state.is_some_and(|state| {
            in_use.is_before(state.times.modified, None)
                && match candidate.origin {
                    Origin::Handle | Origin::Target | Origin::Host => true,
                    Origin::Cache => state.born.is_some_and(|born| !in_use.is_before(born, None)),
                    Origin::Folder | Origin::Named | Origin::Vouched => false,
                }
        });
        if !elf.has_build_id(id) {
            Err(mismatch(elf))
        } else if proof == Proof::PerfBuildId && state.is_some() && !wanted.lies_in(elf) {
            Err((Reason::Unproven, "it has the build ID that perf read, but its segments do not fit".into()))
        } else if is_newer {
            Err((Reason::Unproven, "it has the recorded build ID, but was written after the samples".into()))
        } else {
            Ok(proof)
        }
    }
}
