//! Holds the judge and the plan to the truth, in invented histories.
//!
//! `HISTORIES=1000000 cargo test --release --lib simulation -- --nocapture` tries more of them.

mod builds;
mod evidence;
mod perf;
mod real;
mod story;
mod world;

use crate::perfdata::record::FileId;
use crate::proof::Proof;
use crate::recording::{Counter, Usage};
use crate::replay::Replay;
use crate::stock_perf::plan::{Action, Planner, Reader};
use builds::{Build, Kind};
use evidence::Simulated;
use perf::{Perf, Sampled};
use rayon::prelude::*;
use std::collections::BTreeMap;
use story::Story;
use world::{BOOTED, PERF_OFFSET, Root, World};

#[derive(Default)]
struct Tally {
    samples: BTreeMap<&'static str, u64>,
    /// The shortest history that shows each kind of fault.
    faults: BTreeMap<&'static str, String>,
}

impl Tally {
    fn add(mut self, more: Self) -> Self {
        more.samples.into_iter().for_each(|(outcome, count)| *self.samples.entry(outcome).or_default() += count);
        for (fault, report) in more.faults {
            if self.faults.get(fault).is_none_or(|known| report.len() < known.len()) {
                self.faults.insert(fault, report);
            }
        }
        self
    }
}

/// One sample, and all that is true of it.
struct Case<'a> {
    world: &'a World,
    perf: &'a Perf,
    sample: &'a Sampled,
    truth: Build,
    stated: Option<crate::id::BuildId>,
    /// The first and the last time in the recording, by our clock.
    window: (i64, i64),
}

impl Case<'_> {
    /// Enough to be clear of any doubt about the clocks.
    const MARGIN: i64 = 20_000_000;

    fn mapped(&self) -> &world::Mapped {
        &self.world.mappings[self.sample.mapping]
    }

    fn is_unchanged(&self) -> bool {
        self.world.files[self.mapped().file].state.times.changed + Self::MARGIN
            < BOOTED + self.sample.time as i64 - PERF_OFFSET
    }

    /// Whether a look at the sampled process saw this very mapping, at a time that ties it to the record.
    fn was_seen(&self) -> bool {
        let sampled = self.sample.time as i64 - PERF_OFFSET;
        let is_live = self.world.processes.get(&self.sample.pid).is_some_and(|now| now.id == self.sample.process.id);
        let stored = self.world.snapshots.get(&self.sample.process.id).into_iter().flat_map(|history| &history.looks);
        let is_older =
            self.world.files[self.mapped().file].state.times.changed + Self::MARGIN < BOOTED + self.perf.started;
        let is_identified = matches!(self.sample.record.file, FileId::Inode { .. }) || (is_older && !self.is_misread());
        let mut own = stored.map(|look| look.time).chain(is_live.then_some(self.world.now));
        own.any(|time| {
            let is_during = (sampled + Self::MARGIN..self.window.1 - Self::MARGIN).contains(&time);
            let is_after = time > sampled + Self::MARGIN && self.is_unchanged() && is_identified;
            self.mapped().seen.contains(&(self.sample.pid, time))
                && (self.truth.kind() != Kind::Plugin || is_during || is_after)
        })
    }

    /// Whether its inode is on record, and is still at its path on the host, unchanged.
    fn is_on_disk(&self) -> bool {
        let at_path = self.world.paths.get(&(Root::Host, self.mapped().path)) == Some(&self.mapped().file);
        at_path && self.is_unchanged() && matches!(self.sample.record.file, FileId::Inode { .. })
    }

    fn is_misread(&self) -> bool {
        self.stated.is_some_and(|id| Some(id) != self.truth.id())
    }

    /// Whether the inode in the record shows that perf read another file, which is still there to compare.
    fn misreading_shows(&self) -> bool {
        let Some(&host) = self.world.paths.get(&(Root::Host, self.mapped().path)) else { return false };
        let (host, is_inode) = (&self.world.files[host], |inode| self.world.files[host].state.inode == inode);
        let others_are_intact = world::PATHS.iter().all(|(path, _)| {
            self.world
                .paths
                .get(&(Root::Host, *path))
                .is_some_and(|&file| self.world.files[file].state.born < Some(BOOTED + self.perf.started))
        });
        let is_other = matches!(self.sample.record.file, FileId::Inode { inode, .. } if !is_inode(inode));
        is_other && others_are_intact && host.build.id() == self.stated && !self.perf.options.enters
    }

    /// The assumption of a weak proof that this history broke, with no trace of that left. Nothing else excuses a wrong name.
    fn deception(&self, proof: Proof, named: Build) -> Option<&'static str> {
        let is_shared = named.id().is_some() && named.id() == self.truth.id();
        match proof {
            _ if self.was_seen() || self.is_on_disk() => None,
            Proof::BuildId | Proof::PerfBuildId if is_shared => Some("deceived: two builds with one ID"),
            Proof::PerfBuildId if self.is_misread() && !self.misreading_shows() => {
                Some("deceived: perf read another file's ID")
            }
            Proof::EarlierLook
                if self.stated.is_none_or(|_| self.is_misread() || is_shared || named.id() != self.stated) =>
            {
                Some("deceived: reloaded after the last look")
            }
            _ => None,
        }
    }
}

fn try_history(seed: u64) -> Tally {
    let mut story = Story::invent(seed);
    let (Some((perf, session)), mut tally) = (story.recording.take(), Tally::default()) else { unreachable!() };
    let window = session.window.map_or((0, 0), |(first, last)| (first as i64 - PERF_OFFSET, last as i64 - PERF_OFFSET));
    let replay = Replay::new(session, Simulated::new(&story.world, &story.cache));
    let counter = Counter::of_spots(&replay.session, &mut replay.cursor());
    let usage = (!counter.needs_samples()).then(|| Usage { is_complete: true, ..counter.finish() });
    let choice = Planner::default().choose(&replay, usage.as_ref(), Reader::Here);
    for sample in &perf.samples {
        let (mapped, timeline) = (&story.world.mappings[sample.mapping], replay.timeline());
        let image = timeline.image_at(sample.pid, sample.time).0.unwrap();
        let id = timeline.lookup(image, mapped.addr, sample.time).owner.unwrap();
        let stated = replay.stated_build_id(&timeline.map(id).record);
        let case = Case { world: &story.world, perf: &perf, sample, truth: mapped.build, stated, window };
        let verdict =
            replay.verdicts(id).placements().next().map(|placed| (Build::of(placed.elf().unwrap()), placed.proof));
        let by_perf = match choice.actions[&id] {
            Action::Keep => perf::reads(&story.world, &story.cache, sample, stated),
            Action::HandOver => verdict.map(|(named, _)| named),
            Action::Hide => None,
        };
        let outcome = match verdict {
            _ if by_perf.is_some() && by_perf != verdict.map(|(named, _)| named) => Err("stock perf would not agree"),
            Some((named, _)) if named == case.truth => Ok("right"),
            Some((named, proof)) => case.deception(proof, named).ok_or("a wrong name"),
            None if case.was_seen() || case.is_on_disk() => Err("no name, although it can be proven"),
            None => Ok("unnamed"),
        };
        if let Err(fault) = outcome {
            let steps: String =
                story.steps.iter().map(|(time, step)| format!("\n{:9} {step:?}", time / 1000)).collect();
            let (path, pid, time) = (mapped.path, sample.pid, (sample.time as i64 - PERF_OFFSET) / 1000);
            let report =
                format!("history {seed}: {path} of pid {pid} at {time} is {:?}, judged {verdict:?}{steps}", case.truth);
            tally.faults.insert(fault, report);
        }
        *tally.samples.entry(outcome.unwrap_or_else(|fault| fault)).or_default() += 1;
    }
    tally
}

#[test]
fn no_name_is_wrong_and_what_a_look_saw_is_named() {
    let histories = std::env::var("HISTORIES").map_or(5000, |count| count.parse().unwrap());
    let Tally { samples, faults } = (0..histories).into_par_iter().map(try_history).reduce(Tally::default, Tally::add);
    println!("{samples:#?}");
    faults.iter().for_each(|(fault, report)| println!("{fault}: {report}"));
    assert!(faults.is_empty(), "{:?}", faults.keys());
    assert!(samples["right"] > 2 * histories && samples["unnamed"] > 0, "the histories are too tame");
}
