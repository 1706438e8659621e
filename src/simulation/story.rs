//! Invents a history.

use super::builds::{Build, EACH, Kind};
use super::perf::{Cache, Options, Perf};
use super::world::{BOOTED, PATHS, Process, Root, World};
use crate::addr::ProcessAddr;
use crate::id::{Pid, ProcessId};
use crate::perfdata::kind;
use crate::recording::Session;
use crate::sys::clock::SECOND;
use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// A new process runs this program.
    Spawn(Pid, Root, &'static str),
    Fork {
        parent: Pid,
        child: Pid,
    },
    Exec(Pid, &'static str),
    Open(Pid, &'static str),
    /// It closes its last plugin.
    Close(Pid),
    Exit(Pid),
    /// A new file takes the path. With a time, that is its modification time.
    Replace(Root, &'static str, Build, Option<i64>),
    /// The same inode gets new content.
    Rewrite(Root, &'static str, Build, Option<i64>),
    Unlink(Root, &'static str),
    Chmod(Root, &'static str),
    Look(Pid),
    /// A sample in this one of its mappings.
    Sample(Pid, usize),
    Record(Options),
    Stop,
}

#[derive(Default)]
pub(super) struct Story {
    pub world: World,
    pub cache: Cache,
    perf: Option<Perf>,
    /// The latest finished recording.
    pub recording: Option<(Perf, Session)>,
    pub steps: Vec<(i64, Step)>,
}

impl Story {
    /// Takes a step `pause` after the last, unless it is impossible.
    pub fn take(&mut self, step: Step, pause: i64) {
        self.world.now += pause;
        if self.try_to(step).is_some() {
            self.steps.push((self.world.now, step));
        }
    }

    fn try_to(&mut self, step: Step) -> Option<()> {
        let (world, mut perf) = (&mut self.world, self.perf.as_mut());
        let id = |pid| ProcessId { pid, start: world.now as u64 };
        match step {
            Step::Spawn(pid, root, path) => {
                let can_run = !world.processes.contains_key(&pid)
                    && [path, PATHS[2].0].iter().all(|path| world.paths.contains_key(&(root, path)));
                world.processes.insert(
                    can_run.then_some(pid)?,
                    Process { id: id(pid), root, base: ProcessAddr(0), mappings: Vec::new() },
                );
                perf.iter_mut().for_each(|perf| perf.task(world, kind::FORK, pid, 1));
                return self.try_to(Step::Exec(pid, path));
            }
            Step::Fork { parent, child } => {
                let parent = world.processes.get(&parent).filter(|_| !world.processes.contains_key(&child))?.clone();
                perf.iter_mut().for_each(|perf| perf.task(world, kind::FORK, child, parent.id.pid));
                world.processes.insert(child, Process { id: id(child), ..parent });
            }
            Step::Exec(pid, path) => {
                let process = world.processes.get_mut(&pid)?;
                [path, PATHS[2].0].iter().all(|path| world.paths.contains_key(&(process.root, path))).then_some(())?;
                // As good as random: no other exec has this time.
                (process.base, process.mappings) =
                    (ProcessAddr((1 << 44) + (world.now as u64) / 1000 * (1 << 20)), Vec::new());
                world.now += 1000;
                perf.iter_mut().for_each(|perf| perf.exec(world, pid));
                perf.iter_mut().for_each(|perf| perf.vdso(&world.processes[&pid], Perf::time(world)));
                self.try_to(Step::Open(pid, path)).and(self.try_to(Step::Open(pid, PATHS[2].0)))?;
            }
            Step::Open(pid, path) => {
                let mapping = world.processes.contains_key(&pid).then(|| world.map(pid, path))??;
                perf.iter_mut().for_each(|perf| perf.mmap(world, pid, mapping));
            }
            Step::Close(pid) => {
                _ = world.processes.get_mut(&pid).filter(|process| process.mappings.len() > 2)?.mappings.pop()
            }
            Step::Exit(pid) => {
                world.processes.remove(&pid)?;
                perf.iter_mut().for_each(|perf| perf.task(world, kind::EXIT, pid, pid));
            }
            Step::Replace(root, path, build, modified) => world.replace(root, path, build, modified),
            Step::Rewrite(root, path, build, modified) => world.rewrite(root, path, build, modified),
            Step::Unlink(root, path) => world.unlink(root, path),
            Step::Chmod(root, path) => world.touch(*world.paths.get(&(root, path))?),
            Step::Look(pid) => world.processes.contains_key(&pid).then(|| world.snapshot(pid))?,
            Step::Sample(pid, which) => {
                let mappings = &world.processes.get(&pid)?.mappings;
                perf?.sample(world, pid, mappings[which.min(mappings.len() - 1)]);
            }
            Step::Record(options) => self.perf = Some(Perf::start(world, options)),
            Step::Stop => {
                let perf = self.perf.take()?;
                let session = perf.finish(world, &mut self.cache);
                self.recording = Some((perf, session));
            }
        }
        Some(())
    }

    pub fn invent(seed: u64) -> Self {
        let (mut rng, mut story) = (Rng::with_seed(seed), Self::default());
        let mut dice = Dice { shares_ids: rng.bool(), has_containers: rng.bool(), looks: rng.u32(0..4), rng };
        for (root, (path, kind)) in
            [Root::Host, Root::Container].into_iter().flat_map(|root| PATHS.map(|path| (root, path)))
        {
            story.take(Step::Replace(root, path, dice.build(kind), dice.old_time()), SECOND);
        }
        // An earlier recording leaves files in perf's cache.
        for _ in 0..dice.rng.u32(1..3) {
            (0..dice.rng.u32(0..12)).for_each(|_| dice.roll(&mut story));
            let options = Options {
                ids_in_records: dice.rng.bool(),
                enters: dice.rng.u32(0..4) > 0,
                reads_ids_at_end: dice.rng.u32(0..4) > 0,
            };
            story.take(Step::Record(options), SECOND / 10);
            (0..dice.rng.u32(4..32)).for_each(|_| dice.roll(&mut story));
            story.take(Step::Stop, SECOND / 10);
        }
        (0..dice.rng.u32(0..12)).for_each(|_| dice.roll(&mut story));
        story.world.now += SECOND;
        // The replay looks at whatever still runs.
        story.world.processes.clone().into_keys().for_each(|pid| story.world.note_look(pid));
        story
    }
}

struct Dice {
    rng: Rng,
    shares_ids: bool,
    has_containers: bool,
    /// How keen the watching is.
    looks: u32,
}

impl Dice {
    fn build(&mut self, kind: Kind) -> Build {
        Build::new(kind, self.rng.usize(usize::from(!self.shares_ids)..EACH))
    }

    fn old_time(&mut self) -> Option<i64> {
        self.rng.bool().then(|| BOOTED - self.rng.i64(1..1000) * SECOND)
    }

    /// Takes one step, or the few that reload a plugin or run a job.
    fn roll(&mut self, story: &mut Story) {
        let living: Vec<_> = story.world.processes.keys().copied().collect();
        let (new, any_root) =
            (self.rng.u32(10..14), if self.has_containers && self.rng.bool() { Root::Container } else { Root::Host });
        let pid = self.rng.choice(&living).copied().unwrap_or(new);
        let root = story.world.processes.get(&pid).map_or(any_root, |process| process.root);
        let (program, plugin, (path, kind)) =
            (PATHS[self.rng.usize(0..2)].0, PATHS[self.rng.usize(3..5)].0, PATHS[self.rng.usize(0..5)]);
        let write = if self.rng.bool() { Step::Rewrite } else { Step::Replace };
        let steps = match self.rng.u32(if living.is_empty() { 0..1 } else { 0..22 + 2 * self.looks }) {
            0 => vec![Step::Spawn(new, any_root, program), Step::Open(new, plugin)],
            1 => vec![Step::Spawn(new, any_root, program), Step::Sample(new, 0), Step::Exit(new)],
            2 => vec![Step::Fork { parent: pid, child: new }],
            3 => vec![Step::Exec(pid, program)],
            4 => vec![Step::Open(pid, plugin)],
            5 => vec![Step::Close(pid)],
            6 | 7 => vec![
                Step::Close(pid),
                write(root, plugin, self.build(Kind::Plugin), self.old_time()),
                Step::Open(pid, plugin),
            ],
            8 | 9 => vec![Step::Exit(pid)],
            10 | 11 => vec![write(any_root, path, self.build(kind), self.old_time())],
            12 => vec![Step::Unlink(any_root, path)],
            13 => vec![Step::Chmod(any_root, path)],
            14..22 => vec![Step::Sample(pid, self.rng.usize(0..5))],
            _ => vec![Step::Look(pid)],
        };
        for step in steps {
            // Some come closer together than the clocks can tell.
            story.take(step, if self.rng.u32(0..8) == 0 { self.rng.i64(1..SECOND / 500) } else { SECOND / 20 });
        }
    }
}
