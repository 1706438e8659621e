//! Decides which mapping records to change, and to what.

use super::map_route::MapRoute;
use super::usage::Usage;
use crate::blob::BlobKey;
use crate::error::Result;
use crate::id::BuildId;
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::rewrite::Edits;
use crate::process::timeline::{ImageId, MapId, Timeline};
use crate::resolve::replay::{Replay, Resolution, Sight, UNVERIFIED};
use crate::resolve::{Placed, VDSO, distinct};
use crate::store::perf_cache::PerfCache;
use crate::symbols::Binary;
use crate::text::Name;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Which mappings get an entry in the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Those that perf would get wrong or know less about.
    Needed,
    /// All that have samples, for a machine that has none of the files.
    Sampled,
}

/// A file as a recording's records tell it from others.
type FileKey = (Name, FileId);

fn file_key(record: &Mmap) -> FileKey {
    (record.name.clone(), record.file.without_generation())
}

pub(crate) struct Planner<'a> {
    cache: &'a PerfCache,
    reach: Reach,
    /// The file that each name stands for in the output. perf 6.x keeps one binary for each name,
    /// and 7.x lets a record without a build ID inherit that of another with its name.
    owners: FxHashMap<Name, FileId>,
    /// The binary that each last part of a name stands for. `perf report` tells libraries apart by
    /// that alone, and adds up their functions at one address under the name of either.
    bases: FxHashMap<Name, Arc<Binary>>,
    published: FxHashMap<(Vec<BlobKey>, Name), Option<BuildId>>,
    /// What the records of each file have become, in one address space and anywhere.
    renamed: FxHashMap<(Option<ImageId>, FileKey), (Name, BuildId)>,
    /// The cache entries that samples lead to.
    pub entries: FxHashSet<BuildId>,
    pub changed: u64,
    planned: usize,
}

impl<'a> Planner<'a> {
    pub fn new(cache: &'a PerfCache, reach: Reach) -> Self {
        let (owners, bases, published, renamed, entries) = Default::default();
        Self { cache, reach, owners, bases, published, renamed, entries, changed: 0, planned: 0 }
    }

    /// The edits, by part, for the mappings that came since the last call. A stream has no `usage`,
    /// since its samples are still to come.
    pub fn plan(
        &mut self,
        replay: &Replay<'_>,
        usage: Option<&Usage>,
        route: Option<&mut MapRoute>,
    ) -> Result<BTreeMap<usize, Edits>> {
        let timeline = replay.timeline();
        let all = (self.planned..timeline.maps.len())
            .map(|index| MapId(index as u32))
            .filter(|&id| timeline.map(id).image != Timeline::KERNEL);
        let relevant = usage.filter(|_| !replay.session.facts.has_trace).map(|usage| usage.relevant(timeline));
        let is_relevant = |image: ImageId| relevant.as_ref().is_none_or(|relevant| relevant.contains(&image));
        let (code, others): (Vec<_>, Vec<_>) =
            all.partition(|&id| timeline.map(id).record.is_code() && is_relevant(timeline.map(id).image));
        self.planned = timeline.maps.len();

        let fixed = self.choose(replay, &code, usage);
        let fixed_files: FxHashSet<_> = fixed.iter().map(|&id| file_key(&timeline.map(id).record)).collect();
        let untouched = code.iter().filter(|id| !fixed.contains(id));
        let (seen, unseen): (Vec<&MapId>, Vec<_>) = untouched.partition(|&&id| replay.resolve(id).sight == Sight::Sees);
        for &&id in &seen {
            for placed in replay.resolve(id).placements() {
                self.bases.entry(timeline.map(id).record.name.base()).or_insert_with(|| placed.binary.clone());
            }
        }
        let bystanders = others.iter().filter(|&&id| !fixed_files.contains(&file_key(&timeline.map(id).record)));
        for &id in seen.into_iter().chain(unseen).chain(bystanders) {
            let (name, file) = file_key(&timeline.map(id).record);
            self.owners.entry(name).or_insert(file);
        }
        let mut workers = FxHashMap::<_, Vec<_>>::default();
        for worker in timeline.image_ids().filter(|&image| usage.is_none_or(|usage| usage.images.contains(&image))) {
            timeline
                .image(worker)
                .leader
                .into_iter()
                .for_each(|leader| workers.entry(leader).or_default().push(worker));
        }
        let route = route.map(|route| route.prepare(replay, &code, &fixed, &workers));
        let resolutions: Vec<_> = code.iter().filter(|id| fixed.contains(id)).map(|&id| replay.resolve(id)).collect();
        let placements = distinct(resolutions.iter().flat_map(|resolution| resolution.placements()));
        let resolver = replay.resolver;
        placements.par_iter().for_each(|placed| _ = resolver.shown(&placed.binary));

        let mut edits = BTreeMap::<usize, Edits>::new();
        for (id, is_code) in code.iter().map(|&id| (id, true)).chain(others.iter().map(|&id| (id, false))) {
            let mapped = timeline.map(id);
            // Under systrap the samples carry the pids of workers, which never map anything themselves.
            let alive = |worker: &&ImageId| {
                mapped.time > timeline.image(**worker).since
                    && timeline.image(**worker).exited.is_none_or(|end| mapped.time < end)
            };
            let workers = workers
                .get(&mapped.image)
                .into_iter()
                .flatten()
                .filter(alive)
                .map(|&worker| timeline.image(worker).pid);
            let mut records = Vec::new();
            for record in [mapped.record.clone()].into_iter().chain(workers.map(|pid| mapped.record.for_process(pid))) {
                let by_map = route.as_ref().is_some_and(|route| route.contains(&record.pid));
                match is_code {
                    true if fixed.contains(&id) && by_map => {
                        records.extend(MapRoute::anonymous(&record, &replay.resolve(id)))
                    }
                    true if fixed.contains(&id) => records.extend(self.fix(replay, id, &record)?),
                    true => records.push(self.defuse(&replay.resolve(id), record)),
                    false => records.push(self.follow_suit(mapped.image, record)),
                }
            }
            let (mut old, mut new) = (Vec::new(), Vec::new());
            mapped.record.write(&mut old);
            if records.iter().all(|record| record.write(&mut new)) && (new != old || mapped.origin.size == 0) {
                let edit = edits.entry(mapped.origin.part).or_default().entry(mapped.origin.position);
                edit.or_insert((mapped.origin.size, Vec::new())).1.extend(new);
                self.changed += 1;
            }
        }
        Ok(edits)
    }

    /// The records to point at an entry in the cache.
    fn choose(&mut self, replay: &Replay<'_>, code: &[MapId], usage: Option<&Usage>) -> FxHashSet<MapId> {
        let (timeline, facts) = (replay.timeline(), &replay.session.facts);
        let mut wanted: FxHashSet<*const Binary> = FxHashSet::default();
        let mut used: FxHashSet<MapId> = usage.iter().flat_map(|usage| &usage.callers).copied().collect();
        for &(map, addr) in usage.iter().flat_map(|usage| usage.hits.keys()) {
            used.insert(map);
            let resolution = replay.resolve(map);
            let Some((placed, distance)) = resolution.at(addr).ok().filter(|_| resolution.sight == Sight::Sees) else {
                continue;
            };
            // Where we have no name, perf may stretch a neighbour's over the address.
            if !placed.entry(distance).is_ok_and(|entry| placed.binary.perf_knows(entry)) {
                wanted.insert(Arc::as_ptr(&placed.binary));
            }
        }
        let mut namesakes = FxHashMap::<Name, Vec<Arc<Binary>>>::default();
        for resolution in used.iter().map(|&id| replay.resolve(id)) {
            for placed in distinct(resolution.placements()) {
                namesakes.entry(placed.name.base()).or_default().push(placed.binary.clone());
            }
        }
        let confusable = namesakes.values().filter(|all| all.iter().any(|other| !other.is_copy_of(&all[0])));
        wanted.extend(confusable.flatten().map(Arc::as_ptr));
        // Callers and traced branches can be anywhere, so there the samples do not tell.
        let open_ended = usage.is_none() || facts.events.have_stacks() || facts.has_trace;
        let all_used = facts.has_trace || facts.events.copy_stacks();
        let mut judged = FxHashSet::default();
        for &id in code {
            let is_used = all_used || used.contains(&id);
            if let (FileId::Build(derived), true) = (timeline.map(id).record.file, is_used) {
                self.entries.extend(derived.is_derived().then_some(derived));
            }
            for placed in replay.resolve(id).placements() {
                let binary = &placed.binary;
                let knows_more = || {
                    !binary.perf_has_symtab()
                        && *placed.name != *VDSO.as_bytes()
                        && binary.table().entries().iter().any(|entry| !binary.perf_knows(entry))
                };
                let is_wanted = match self.reach {
                    Reach::Needed => open_ended && judged.insert(Arc::as_ptr(binary)) && knows_more(),
                    Reach::Sampled => is_used,
                };
                wanted.extend(is_wanted.then_some(Arc::as_ptr(binary)));
            }
        }
        let chosen = |id: &MapId| {
            let (resolution, record) = (replay.resolve(*id), &timeline.map(*id).record);
            let settled =
                resolution.sight == Sight::Sees && matches!(record.file, FileId::Build(id) if id.is_derived());
            let needed = resolution.sight != Sight::Sees && self.reach == Reach::Needed;
            let gains = |placed: &Placed| {
                wanted.contains(&Arc::as_ptr(&placed.binary))
                    && (placed.binary.elf.is_some() || self.reach == Reach::Sampled)
            };
            !settled && resolution.placements().any(|placed| needed || gains(placed))
        };
        code.iter().copied().filter(chosen).collect()
    }

    /// One record for each piece, under the build ID of its cache entry.
    fn fix(&mut self, replay: &Replay<'_>, id: MapId, record: &Mmap) -> Result<Vec<Mmap>> {
        let (resolution, mut records) = (replay.resolve(id), Vec::new());
        for piece in &resolution.pieces {
            let entry = piece.outcome.as_ref().ok().map(|placed| self.publish(replay, placed)).transpose()?.flatten();
            let (Ok(placed), Some(entry)) = (&piece.outcome, entry) else {
                records.push(self.defuse(&resolution, record.part(piece.span)));
                continue;
            };
            let name = self.name_for(replay, placed, entry);
            if piece.span == record.span
                && placed.offset == record.offset
                && record.file != FileId::Unknown
                && !record.is_memory()
            {
                for image in [Some(replay.timeline().map(id).image), None] {
                    self.renamed.insert((image, file_key(record)), (name.clone(), entry));
                }
            }
            records.push(record.of_file(piece.span, placed.offset, name, entry));
        }
        Ok(records)
    }

    fn publish(&mut self, replay: &Replay<'_>, placed: &Placed) -> Result<Option<BuildId>> {
        let key = (placed.binary.blobs().map(|blob| blob.key()).collect(), placed.name.base());
        if let Some(known) = self.published.get(&key) {
            return Ok(*known);
        }
        let entry = replay.resolver.publish(placed, self.cache, replay.session.facts.events.copy_stacks())?;
        self.entries.extend(entry);
        self.published.insert(key, entry);
        Ok(entry)
    }

    /// The binary's own path if no other file goes by it, and else one like it.
    fn name_for(&mut self, replay: &Replay<'_>, placed: &Placed, entry: BuildId) -> Name {
        let path = Name::new([if placed.name.starts_with(b"/") { &b""[..] } else { b"/" }, &placed.name].concat());
        if !self.bases.entry(path.base()).or_insert_with(|| placed.binary.clone()).is_copy_of(&placed.binary) {
            return Name::new([&path, entry.tag().as_bytes()].concat());
        }
        // An unrelated file at the path breaks perf 7's unwinding.
        if !replay.is_shadowed(placed)
            && *self.owners.entry(path.clone()).or_insert(FileId::Build(entry)) == FileId::Build(entry)
        {
            return path;
        }
        Name::new([format!("/perfmap-gen/{}", &entry.tag()[1..]).as_bytes(), &path].concat())
    }

    /// Renames a mapping that perf would take another file for, so that it stays unknown.
    fn defuse(&self, resolution: &Resolution, mut record: Mmap) -> Mmap {
        let owner = self.owners.get(&record.name).filter(|_| !record.is_memory() && resolution.sight != Sight::Sees);
        let taken = owner.is_some_and(|owner| matches!(owner, FileId::Build(_)) && *owner != record.file);
        if (resolution.sight == Sight::Misled || taken) && !record.name.ends_with(UNVERIFIED.as_bytes()) {
            record.name = Name::new([&record.name, UNVERIFIED.as_bytes()].concat());
        }
        record
    }

    /// Gives a file's other records, such as those of its data, the name and ID of its code.
    /// Without that, perf 6.x unwinds only the first frame.
    fn follow_suit(&self, image: ImageId, record: Mmap) -> Mmap {
        match [Some(image), None].into_iter().find_map(|image| self.renamed.get(&(image, file_key(&record)))) {
            Some((name, entry)) => record.of_file(record.span, record.offset, name.clone(), *entry),
            None => record,
        }
    }
}
