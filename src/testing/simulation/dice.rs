//! Invents a history from a seed.

use super::builds::{Build, BuildKind, PER_KIND};
use super::perf::PerfOptions;
use super::story::{Step, Story};
use super::world::{BOOTED, PATHS, Rootfs};
use crate::base::id::Pid;
use crate::sys::clock::SECOND;
use fastrand::Rng;
use std::ops::Range;

pub(super) fn invent_story(seed: u64) -> Story {
    let mut dice = Dice::new(seed);
    let mut story = Story::default();
    for root in [Rootfs::Host, Rootfs::Container] {
        for (path, kind) in PATHS {
            let install = Step::Replace(root, path, dice.build(kind), dice.old_time());
            story.take(install, SECOND);
        }
    }
    // There may be two recordings, since an earlier one leaves files in perf's cache.
    for _ in 0..dice.rng.u32(1..3) {
        dice.roll_some(&mut story, 0..12);
        story.take(Step::Record(dice.perf_options()), SECOND / 10);
        dice.roll_some(&mut story, 4..32);
        story.take(Step::Stop, SECOND / 10);
    }
    dice.roll_some(&mut story, 0..12);

    story.world.now += SECOND;
    // The resolver scans whatever still runs.
    for pid in living_pids(&story) {
        story.world.note_scan(pid);
    }
    story
}

fn living_pids(story: &Story) -> Vec<Pid> {
    story.world.processes.keys().copied().collect()
}

/// The random choices of one history. The order of the draws decides which history a seed gives.
struct Dice {
    rng: Rng,
    shares_ids: bool,
    has_containers: bool,
    /// How often processes are scanned, from 0 for never to 3.
    scan_rate: u32,
}

impl Dice {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            shares_ids: rng.bool(),
            has_containers: rng.bool(),
            scan_rate: rng.u32(0..4),
            rng,
        }
    }

    fn build(&mut self, kind: BuildKind) -> Build {
        // Build 0 has the same ID as build 1.
        let first = if self.shares_ids { 0 } else { 1 };
        Build::new(kind, self.rng.usize(first..PER_KIND))
    }

    /// Half of the time, a modification time from before the boot, as `cp -p` would give a file.
    fn old_time(&mut self) -> Option<i64> {
        if self.rng.bool() {
            Some(BOOTED - self.rng.i64(1..1000) * SECOND)
        } else {
            None
        }
    }

    fn perf_options(&mut self) -> PerfOptions {
        PerfOptions {
            ids_in_records: self.rng.bool(),
            enters: self.rng.u32(0..4) > 0,
            reads_ids_at_end: self.rng.u32(0..4) > 0,
        }
    }

    fn root(&mut self) -> Rootfs {
        if self.has_containers && self.rng.bool() {
            Rootfs::Container
        } else {
            Rootfs::Host
        }
    }

    /// The time before a step. Some steps come closer together than the clocks can tell.
    fn pause(&mut self) -> i64 {
        if self.rng.u32(0..8) == 0 {
            self.rng.i64(1..SECOND / 500)
        } else {
            SECOND / 20
        }
    }

    fn roll_some(&mut self, story: &mut Story, how_many: Range<u32>) {
        for _ in 0..self.rng.u32(how_many) {
            for step in self.next_steps(story) {
                story.take(step, self.pause());
            }
        }
    }

    /// One step, or the few that reload a plugin or run a job.
    fn next_steps(&mut self, story: &Story) -> Vec<Step> {
        let living = living_pids(story);
        // There are only four pids, so that they are often reused.
        let new_pid = self.rng.u32(10..14);
        let any_root = self.root();
        let pid = self.rng.choice(&living).copied().unwrap_or(new_pid);
        let own_root = story
            .world
            .processes
            .get(&pid)
            .map_or(any_root, |process| process.root);
        let (program, _) = PATHS[self.rng.usize(0..2)];
        let (plugin, _) = PATHS[self.rng.usize(3..5)];
        let (path, kind) = PATHS[self.rng.usize(0..5)];
        let write = if self.rng.bool() {
            Step::Rewrite
        } else {
            Step::Replace
        };
        let choices = if living.is_empty() {
            1
        } else {
            22 + 2 * self.scan_rate
        };

        match self.rng.u32(0..choices) {
            0 => vec![
                Step::Spawn(new_pid, any_root, program),
                Step::Open(new_pid, plugin),
            ],
            1 => vec![
                Step::Spawn(new_pid, any_root, program),
                Step::Sample(new_pid, 0),
                Step::Exit(new_pid),
            ],
            2 => vec![Step::Fork {
                parent: pid,
                child: new_pid,
            }],
            3 => vec![Step::Exec(pid, program)],
            4 => vec![Step::Open(pid, plugin)],
            5 => vec![Step::Close(pid)],
            6 | 7 => vec![
                Step::Close(pid),
                write(
                    own_root,
                    plugin,
                    self.build(BuildKind::Plugin),
                    self.old_time(),
                ),
                Step::Open(pid, plugin),
            ],
            8 | 9 => vec![Step::Exit(pid)],
            10 | 11 => vec![write(any_root, path, self.build(kind), self.old_time())],
            12 => vec![Step::Unlink(any_root, path)],
            13 => vec![Step::Chmod(any_root, path)],
            14..22 => vec![Step::Sample(pid, self.rng.usize(0..5))],
            _ => vec![Step::Scan(pid)],
        }
    }
}
