//! A history: the steps that can happen, and what each does to the world and to perf's recording.

use super::builds::Build;
use super::perf::{Cache, Perf, PerfOptions};
use super::world::{LIBC, Rootfs, SimProcess, World};
use crate::base::addr::ProcessAddr;
use crate::base::id::{Pid, ProcessId};
use crate::perfdata::kind;
use crate::perfdata::recording::Session;

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// A new process runs this program.
    Spawn(Pid, Rootfs, &'static str),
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
    Replace(Rootfs, &'static str, Build, Option<i64>),
    /// The same inode gets new content.
    Rewrite(Rootfs, &'static str, Build, Option<i64>),
    Unlink(Rootfs, &'static str),
    Chmod(Rootfs, &'static str),
    Scan(Pid),
    /// A sample in this one of its mappings.
    Sample(Pid, usize),
    Record(PerfOptions),
    Stop,
}

pub(super) struct FinishedRecording {
    /// The model that wrote it, which knows the truth about each sample.
    pub perf: Perf,
    /// What the resolver gets to see of it.
    pub session: Session,
}

#[derive(Default)]
pub(super) struct Story {
    pub world: World,
    pub cache: Cache,
    /// The perf that is recording, if there is one.
    perf: Option<Perf>,
    /// The latest finished recording.
    pub recording: Option<FinishedRecording>,
    /// The steps that were possible, each with its time.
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

    /// Returns `None` if the step is impossible, as does each of the functions that take one.
    fn try_to(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Spawn(pid, root, path) => self.spawn(pid, root, path)?,
            Step::Fork { parent, child } => self.fork(parent, child)?,
            Step::Exec(pid, path) => self.exec(pid, path)?,
            Step::Open(pid, path) => self.open(pid, path)?,
            Step::Close(pid) => self.close(pid)?,
            Step::Exit(pid) => {
                self.world.processes.remove(&pid)?;
                self.record_task(kind::EXIT, pid, pid);
            }
            Step::Replace(root, path, build, modified) => {
                self.world.replace(root, path, build, modified)
            }
            // Proof may assume that nobody overwrites a file and sets its time back while perf records.
            Step::Rewrite(.., Some(_)) if self.perf.is_some() => return None,
            Step::Rewrite(root, path, build, modified) => {
                self.world.rewrite(root, path, build, modified)
            }
            Step::Unlink(root, path) => self.world.unlink(root, path),
            Step::Chmod(root, path) => {
                let file = *self.world.paths.get(&(root, path))?;
                self.world.touch(file);
            }
            Step::Scan(pid) if !self.is_running(pid) => return None,
            Step::Scan(pid) => self.world.snapshot(pid),
            Step::Sample(pid, which) => {
                let mappings = &self.world.processes.get(&pid)?.mappings;
                let mapping = mappings[which.min(mappings.len() - 1)];
                self.perf.as_mut()?.sample(&self.world, pid, mapping);
            }
            Step::Record(options) => self.perf = Some(Perf::start(&self.world, options)),
            Step::Stop => {
                let perf = self.perf.take()?;
                let session = perf.finish(&mut self.world, &mut self.cache);
                self.recording = Some(FinishedRecording { perf, session });
            }
        }
        Some(())
    }

    fn is_running(&self, pid: Pid) -> bool {
        self.world.processes.contains_key(&pid)
    }

    fn can_run(&self, root: Rootfs, program: &'static str) -> bool {
        let paths = &self.world.paths;
        paths.contains_key(&(root, program)) && paths.contains_key(&(root, LIBC))
    }

    fn new_id(&self, pid: Pid) -> ProcessId {
        ProcessId {
            pid,
            start: self.world.now as u64,
        }
    }

    /// Gives perf a fork or an exit, if it is recording.
    fn record_task(&mut self, kind: u32, pid: Pid, parent: Pid) {
        if let Some(perf) = &mut self.perf {
            perf.task(&self.world, kind, pid, parent);
        }
    }

    fn spawn(&mut self, pid: Pid, root: Rootfs, program: &'static str) -> Option<()> {
        if self.is_running(pid) || !self.can_run(root, program) {
            return None;
        }
        let process = SimProcess {
            id: self.new_id(pid),
            root,
            base: ProcessAddr(0),
            mappings: Vec::new(),
        };
        self.world.processes.insert(pid, process);
        self.record_task(kind::FORK, pid, 1);
        self.exec(pid, program)
    }

    fn fork(&mut self, parent: Pid, child: Pid) -> Option<()> {
        if self.is_running(child) {
            return None;
        }
        let mut process = self.world.processes.get(&parent)?.clone();
        process.id = self.new_id(child);
        self.record_task(kind::FORK, child, parent);
        self.world.processes.insert(child, process);
        Some(())
    }

    fn exec(&mut self, pid: Pid, program: &'static str) -> Option<()> {
        let root = self.world.processes.get(&pid)?.root;
        if !self.can_run(root, program) {
            return None;
        }
        let world = &mut self.world;
        let process = world.processes.get_mut(&pid)?;
        // This stands in for address randomization, since no other exec has the same time.
        process.base = ProcessAddr((1 << 44) + (world.now as u64) / 1000 * (1 << 20));
        process.mappings.clear();
        world.now += 1000;
        if let Some(perf) = &mut self.perf {
            perf.exec(world, pid);
            perf.vdso(&world.processes[&pid], Perf::time(world));
        }
        self.open(pid, program)?;
        self.open(pid, LIBC)
    }

    fn open(&mut self, pid: Pid, path: &'static str) -> Option<()> {
        if !self.is_running(pid) {
            return None;
        }
        let mapping = self.world.map(pid, path)?;
        if let Some(perf) = &mut self.perf {
            perf.mmap(&self.world, pid, mapping);
        }
        Some(())
    }

    fn close(&mut self, pid: Pid) -> Option<()> {
        let mappings = &mut self.world.processes.get_mut(&pid)?.mappings;
        // The first two are the program and libc.
        if mappings.len() <= 2 {
            return None;
        }
        mappings.pop();
        Some(())
    }

    /// Whether a file was overwritten and given an old time, or two of the builds share an ID. Real machines rarely
    /// see either, and each makes a likely name wrong.
    pub fn is_deceptive(&self) -> bool {
        let mut builds = Vec::<Build>::new();
        for (_, step) in &self.steps {
            match *step {
                Step::Rewrite(.., Some(_)) => return true,
                Step::Rewrite(_, _, build, None) | Step::Replace(_, _, build, _) => {
                    builds.push(build)
                }
                _ => {}
            }
        }
        let shares_its_id = |build: &Build| {
            let mut others = builds.iter().filter(|other| *other != build);
            build.id().is_some() && others.any(|other| other.id() == build.id())
        };
        builds.iter().any(shares_its_id)
    }
}
