//! What each perf writes of a history, and reads afterwards. `real` holds this to real recordings.

use super::builds::Build;
use super::world::{BOOTED, FileNo, MappingNo, PERF_OFFSET, Process, Root, World};
use crate::addr::{FileOffset, PAGE, ProcessAddr, Span};
use crate::id::{BuildId, Pid};
use crate::perfdata::attr::field::{IP, TID, TIME};
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::{Mode, Raw, kind, padded, pair, put_record, words};
use crate::recording::Session;
use crate::text::Name;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    /// 7.x puts build IDs in its records. 6.x has inodes there, and build IDs in its header.
    pub ids_in_records: bool,
    /// Whether it has CAP_SYS_ADMIN, and so can enter a mount namespace.
    pub enters: bool,
    /// False under `-B`, and in pipe mode.
    pub reads_ids_at_end: bool,
}

pub(super) struct Sampled {
    pub pid: Pid,
    pub time: u64,
    pub mapping: MappingNo,
    pub process: Process,
    pub record: Mmap,
}

pub(super) struct Perf {
    pub options: Options,
    records: Vec<u8>,
    /// The latest record of each mapping in each process.
    announced: BTreeMap<(Pid, MappingNo), Mmap>,
    pub samples: Vec<Sampled>,
    pub started: i64,
}

/// perf's cache, which keeps the first file that it meets with each ID.
#[derive(Default)]
pub(super) struct Cache(Vec<(BuildId, FileNo)>);

impl Cache {
    pub fn get(&self, id: BuildId) -> Option<FileNo> {
        self.0.iter().find(|(own, _)| *own == id).map(|(_, file)| *file)
    }
}

/// The file that perf meets at a record's path.
fn open(world: &World, record: &Mmap, enters: bool) -> Option<FileNo> {
    let root = world.processes.get(&record.pid).filter(|_| enters).map_or(Root::Host, |owner| owner.root);
    world.paths.iter().find(|((at, path), _)| *at == root && *record.name == *path.as_bytes()).map(|(_, file)| *file)
}

impl Perf {
    /// Starts with the records that perf makes up, at time 0, for what runs already.
    pub fn start(world: &World, options: Options) -> Self {
        let mut perf =
            Self { options, records: Vec::new(), announced: BTreeMap::new(), samples: Vec::new(), started: world.now };
        for process in world.processes.values() {
            for &number in &process.mappings {
                let mut record = Mmap::of_mapping(&world.line(process.root, number), process.id.pid, &words(&[0, 0]));
                let read = open(world, &record, options.enters).and_then(|file| world.files[file].build.id());
                record.file = read.filter(|_| options.ids_in_records).map_or(record.file, FileId::Build);
                perf.announce(number, record);
            }
            perf.vdso(process, 0);
        }
        perf
    }

    fn trailer(pid: Pid, time: u64) -> Vec<u8> {
        words(&[pair(pid, pid), time])
    }

    pub fn time(world: &World) -> u64 {
        (world.now + PERF_OFFSET) as u64
    }

    fn announce(&mut self, number: MappingNo, record: Mmap) {
        record.write(&mut self.records);
        self.announced.insert((record.pid, number), record);
    }

    pub fn vdso(&mut self, process: &Process, time: u64) {
        let (pid, span) = (process.id.pid, Span::sized(process.base, PAGE));
        Mmap::new(pid, Mode::User, span, FileOffset(0), Name::new("[vdso]"), &Self::trailer(pid, time))
            .write(&mut self.records);
    }

    /// The kernel's own record.
    pub fn mmap(&mut self, world: &World, pid: Pid, number: MappingNo) {
        let (line, file) = (world.line(world.processes[&pid].root, number), &world.files[world.mappings[number].file]);
        let mut record = Mmap::of_mapping(&line, pid, &Self::trailer(pid, Self::time(world)));
        let by_inode = FileId::Inode { inode: file.state.inode, generation: file.state.generation };
        record.file = file.build.id().filter(|_| self.options.ids_in_records).map_or(by_inode, FileId::Build);
        self.announce(number, record);
    }

    pub fn exec(&mut self, world: &World, pid: Pid) {
        let parts = [&words(&[pair(pid, pid)])[..], &padded(b"app", 8), &Self::trailer(pid, Self::time(world))];
        put_record(&mut self.records, kind::COMM, 2 | 1 << 13, &parts);
    }

    /// A fork or an exit.
    pub fn task(&mut self, world: &World, kind: u32, pid: Pid, parent: Pid) {
        let (pids, time) = (pair(pid, parent), Self::time(world));
        put_record(&mut self.records, kind, 2, &[&words(&[pids, pids, time]), &Self::trailer(pid, time)]);
        let inherited: Vec<_> = self
            .announced
            .range((parent, 0)..(parent + 1, 0))
            .map(|(key, record)| ((pid, key.1), record.clone()))
            .collect();
        self.announced.extend(inherited);
    }

    pub fn sample(&mut self, world: &World, pid: Pid, mapping: MappingNo) {
        let (time, ProcessAddr(addr)) = (Self::time(world), world.mappings[mapping].addr);
        put_record(
            &mut self.records,
            kind::SAMPLE,
            2,
            &[&words(&[addr + self.samples.len() as u64, pair(pid, pid), time])],
        );
        let (process, record) = (world.processes[&pid].clone(), self.announced[&(pid, mapping)].clone());
        self.samples.push(Sampled { pid, time, mapping, process, record });
    }

    /// Reads the build ID of each file that has samples, and puts that file in the cache.
    pub fn finish(&self, world: &mut World, cache: &mut Cache) -> Session {
        let mut session = Session::default();
        session.facts.events.add(&words(&[0, 0, 1, IP | TID | TIME, 0, 1 << 18]), [].into_iter());
        for sample in self.samples.iter().filter(|_| self.options.reads_ids_at_end) {
            let Some(file) = open(world, &sample.record, self.options.enters) else { continue };
            let (build, name) = (world.files[file].build, &sample.record.name);
            let Some(id) =
                build.id().filter(|&id| !matches!(sample.record.file, FileId::Build(stated) if stated != id))
            else {
                continue;
            };
            if !self.options.ids_in_records {
                let known = session.facts.build_ids.entry(name.clone()).or_insert(Some(id));
                known.take_if(|known| *known != id);
            }
            if cache.get(id).is_none() {
                let is_foreign =
                    world.processes.get(&sample.record.pid).is_some_and(|owner| owner.root == Root::Container);
                let entry = if is_foreign { world.create(Root::Host, build, None) } else { file };
                world.touch(entry);
                world.files[entry].is_cached = true;
                cache.0.push((id, entry));
            }
        }
        let mut position = 0;
        for record in Raw::split(&self.records) {
            session.take_in(record, 0, position);
            position += record.0.len() as u64;
        }
        session.settle();
        session.written = BOOTED + world.now;
        session
    }
}

/// The build whose names `perf report` gives a record that is left as it is.
pub(super) fn reads(world: &World, cache: &Cache, sample: &Sampled, stated: Option<BuildId>) -> Option<Build> {
    let at_path = open(world, &sample.record, true).map(|file| world.files[file].build);
    let id = stated.or(at_path.and_then(Build::id));
    let cached = id.and_then(|id| cache.get(id)).map(|file| world.files[file].build);
    cached.into_iter().chain(at_path).find(|build| build.id() == id)
}
