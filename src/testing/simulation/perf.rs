//! A model of what each version of perf writes during a history, and of which file it reads afterwards.

use super::builds::Build;
use super::world::{BOOTED, FileNo, MappingNo, PERF_OFFSET, Rootfs, SimProcess, World};
use crate::base::addr::{FileOffset, PAGE, ProcessAddr, Span};
use crate::base::id::{BuildId, Pid};
use crate::base::text::Name;
use crate::perfdata::attr::field::{IP, TID, TIME};
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::Session;
use crate::perfdata::{CpuMode, RawRecord, kind, padded, pair, put_record, words};
use std::collections::BTreeMap;

/// The `misc` field of a record from user space.
const USER: u16 = 2;
/// The bit of `misc` that says that a new comm comes from an exec.
const COMM_EXEC: u16 = 1 << 13;
/// The bit of an event's flags that gives every record a pid and a time.
const SAMPLE_ID_ALL: u64 = 1 << 18;

/// A time in the recording, by the clock of our scans.
pub(super) fn our_time(perf_time: u64) -> i64 {
    perf_time as i64 - PERF_OFFSET
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PerfOptions {
    /// 7.x puts build IDs in its records. 6.x has inodes there, and build IDs in its header.
    pub ids_in_records: bool,
    /// Whether it has CAP_SYS_ADMIN, and so can enter a mount namespace.
    pub enters: bool,
    /// False under `-B`, and in pipe mode.
    pub reads_ids_at_end: bool,
}

/// A sample, with the mapping and the process that it was truly taken in.
pub(super) struct SimSample {
    pub pid: Pid,
    pub time: u64,
    pub mapping: MappingNo,
    pub process: SimProcess,
    pub record: Mmap,
}

pub(super) struct Perf {
    pub options: PerfOptions,
    records: Vec<u8>,
    /// The latest record of each mapping in each process.
    announced: BTreeMap<(Pid, MappingNo), Mmap>,
    pub samples: Vec<SimSample>,
    pub started: i64,
}

/// perf's cache, which keeps the first file that it meets with each ID.
#[derive(Default)]
pub(super) struct Cache(Vec<(BuildId, FileNo)>);

impl Cache {
    pub fn get(&self, id: BuildId) -> Option<FileNo> {
        self.0
            .iter()
            .find(|(own, _)| *own == id)
            .map(|(_, file)| *file)
    }
}

/// The file that perf finds at a record's path. It looks in a container only if it `enters` and the process still runs.
fn open(world: &World, record: &Mmap, enters: bool) -> Option<FileNo> {
    let root = match world.processes.get(&record.pid) {
        Some(owner) if enters => owner.root,
        _ => Rootfs::Host,
    };
    world.file_at(root, &record.name)
}

impl Perf {
    /// Starts with the records that perf synthesizes, at time 0, for what runs already.
    pub fn start(world: &World, options: PerfOptions) -> Self {
        let mut perf = Self {
            options,
            records: Vec::new(),
            announced: BTreeMap::new(),
            samples: Vec::new(),
            started: world.now,
        };
        for process in world.processes.values() {
            for &number in &process.mappings {
                let mut record = Mmap::of_mapping(
                    &world.line(process.root, number),
                    process.id.pid,
                    &words(&[0, 0]),
                );
                if options.ids_in_records
                    && let Some(file) = open(world, &record, options.enters)
                    && let Some(id) = world.files[file].build.id()
                {
                    record.file = FileId::Build(id);
                }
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

    pub fn vdso(&mut self, process: &SimProcess, time: u64) {
        let pid = process.id.pid;
        let span = Span::sized(process.base, PAGE);
        Mmap::new(
            pid,
            CpuMode::User,
            span,
            FileOffset(0),
            Name::new("[vdso]"),
            &Self::trailer(pid, time),
        )
        .write(&mut self.records);
    }

    /// The kernel's own record.
    pub fn mmap(&mut self, world: &World, pid: Pid, number: MappingNo) {
        let line = world.line(world.processes[&pid].root, number);
        let file = &world.files[world.mappings[number].file];
        let mut record = Mmap::of_mapping(&line, pid, &Self::trailer(pid, Self::time(world)));
        record.file = match file.build.id() {
            Some(id) if self.options.ids_in_records => FileId::Build(id),
            _ => FileId::Inode {
                inode: file.state.inode,
                generation: file.state.generation,
            },
        };
        self.announce(number, record);
    }

    pub fn exec(&mut self, world: &World, pid: Pid) {
        let parts = [
            &words(&[pair(pid, pid)])[..],
            &padded(b"app", 8),
            &Self::trailer(pid, Self::time(world)),
        ];
        put_record(&mut self.records, kind::COMM, USER | COMM_EXEC, &parts);
    }

    /// A fork or an exit.
    pub fn task(&mut self, world: &World, kind: u32, pid: Pid, parent: Pid) {
        let pids = pair(pid, parent);
        let time = Self::time(world);
        put_record(
            &mut self.records,
            kind,
            USER,
            &[&words(&[pids, pids, time]), &Self::trailer(pid, time)],
        );
        let inherited: Vec<_> = self
            .announced
            .range((parent, 0)..(parent + 1, 0))
            .map(|(key, record)| ((pid, key.1), record.clone()))
            .collect();
        self.announced.extend(inherited);
    }

    pub fn sample(&mut self, world: &World, pid: Pid, mapping: MappingNo) {
        let time = Self::time(world);
        let ProcessAddr(addr) = world.mappings[mapping].addr;
        // Each sample has an address of its own.
        let ip = addr + self.samples.len() as u64;
        let body = words(&[ip, pair(pid, pid), time]);
        put_record(&mut self.records, kind::SAMPLE, USER, &[&body]);
        let process = world.processes[&pid].clone();
        let record = self.announced[&(pid, mapping)].clone();
        self.samples.push(SimSample {
            pid,
            time,
            mapping,
            process,
            record,
        });
    }

    /// Ends the recording, and returns it as the resolver reads it.
    pub fn finish(&self, world: &mut World, cache: &mut Cache) -> Session {
        let mut session = Session::default();
        let attr = words(&[0, 0, 1, IP | TID | TIME, 0, SAMPLE_ID_ALL]);
        session.facts.events.add(&attr, [].into_iter());
        if self.options.reads_ids_at_end {
            for sample in &self.samples {
                self.read_build_id(&sample.record, &mut session, world, cache);
            }
        }
        let mut position = 0;
        for record in RawRecord::split(&self.records) {
            session.take_in(record, 0, position);
            position += record.0.len() as u64;
        }
        session.settle();
        session.written = BOOTED + world.now;
        session
    }

    /// Reads the build ID of the file that has the record's path by now, and puts that file in the cache.
    fn read_build_id(
        &self,
        record: &Mmap,
        session: &mut Session,
        world: &mut World,
        cache: &mut Cache,
    ) {
        let Some(file) = open(world, record, self.options.enters) else {
            return;
        };
        let build = world.files[file].build;
        let Some(id) = build.id() else {
            return;
        };
        if matches!(record.file, FileId::Build(stated) if stated != id) {
            return;
        }
        if !self.options.ids_in_records {
            // A path with two IDs in the header counts as having none.
            let in_header = session
                .facts
                .build_ids
                .entry(record.name.clone())
                .or_insert(Some(id));
            if *in_header != Some(id) {
                *in_header = None;
            }
        }
        if cache.get(id).is_some() {
            return;
        }
        // perf copies a container's file, and makes a hard link to one of the host's.
        let entry = match world.processes.get(&record.pid) {
            Some(owner) if owner.root == Rootfs::Container => {
                world.create(Rootfs::Host, build, None)
            }
            _ => file,
        };
        world.touch(entry);
        world.files[entry].is_cached = true;
        cache.0.push((id, entry));
    }
}

/// The build whose names `perf report` gives a record that is left as it is.
pub(super) fn reads(
    world: &World,
    cache: &Cache,
    sample: &SimSample,
    stated: Option<BuildId>,
) -> Option<Build> {
    let at_path = open(world, &sample.record, true).map(|file| world.files[file].build);
    let id = stated.or(at_path.and_then(Build::id));
    let cached = id
        .and_then(|id| cache.get(id))
        .map(|file| world.files[file].build);
    cached
        .into_iter()
        .chain(at_path)
        .find(|build| build.id() == id)
}
