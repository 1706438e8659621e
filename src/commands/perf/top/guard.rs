//! Keeps perf top from naming code after a file that the code is not from.
//!
//! The kernel reports each new mapping to perf and to us at once. At the first sample in it, perf
//! opens the host's file at the mapping's path, and that call waits at our gate:
//!
//! ```text
//! container   maps its own /lib/x.so
//! guard          compares it with the host's /lib/x.so         refuses
//! perf top                                    opens /lib/x.so ───┘ shows addresses
//! ```
//!
//! The call does not say which mapping it is for. So once a path has stood for two files, the
//! host's is refused for all later mappings. The earlier ones have shadows, and keep their names.

use crate::base::id::{Inode, Pid, Stamp};
use crate::base::mapping::Backing;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::commands::perf::selection::all_processes;
use crate::inject::unaided;
use crate::perfdata::record::{Change, FileId, Mmap};
use crate::perfdata::{RawRecord, kind};
use crate::proc::Process;
use crate::proc::events::EventRings;
use crate::proc::select::Selector;
use crate::store::perf_map::{self, MapSlot};
use crate::symbols::elf::MAGIC;
use crate::sys::blob::Blob;
use crate::sys::clock;
use crate::sys::fs::{self, Root};
use crate::sys::open_gate::{OpenGate, OpenRequest};
use crate::sys::perf_event::{Attr, EventScope};
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// The size of each CPU's buffer for the kernel's mapping records.
const BUFFER_BYTES: usize = 1 << 20;

/// How long the guard waits for a record or a request before it checks whether perf has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The descriptors among which perf has its first events.
const FIRST_DESCRIPTORS: Range<u32> = 3..64;

/// What perf top samples. We listen to the same processes, since the mappings of others cannot mislead it.
pub(super) enum TopTargets<'a> {
    /// With `-p` or `-t`, perf top samples none of their children.
    Processes(Vec<Pid>),
    /// The selector, and the directories of the cgroups that it stands for.
    Cgroups(&'a Selector, Vec<PathBuf>),
    Everyone,
}

/// What the mappings of one path have shown about the host's file there.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HostFile {
    /// This file has the right names for all of them.
    Right(Inode),
    /// One of them is from another file, or from one that we could not compare.
    Misleading,
}

pub(super) struct Guard<'a> {
    gate: OpenGate,
    policy: OpenPolicy<'a>,
}

/// Decides which files perf may open.
struct OpenPolicy<'a> {
    env: &'a Env,
    sampled: TopTargets<'a>,
    events: EventRings,
    /// The processes that have a shadow.
    shadowed: Vec<Pid>,
    /// Whether perf has read all the maps files that it is going to read.
    is_perf_sampling: bool,
    /// When we began to listen, by the wall clock.
    started: i64,
    /// The mapped files that have been compared with the host's.
    compared: FxHashSet<(PathBuf, FileId)>,
    by_path: FxHashMap<PathBuf, HostFile>,
    /// The misleading files again, since a symlink on the host may lead perf to one under another path.
    misleading: FxHashSet<Inode>,
    /// Whether the kernel has dropped records, so that there are mappings that we do not know of.
    has_lost_records: bool,
}

/// Asks the kernel for a record of each executable mapping that these processes make.
fn listen(sampled: &TopTargets<'_>, processes: &[Process]) -> io::Result<EventRings> {
    let mut attr = Attr::dummy();
    attr.0.set_mmap(1);
    attr.0.set_mmap2(1);
    let mut events = EventRings::new(BUFFER_BYTES, None)?;
    match sampled {
        TopTargets::Processes(_) => {
            events.follow(attr, EventRings::threads_of(processes))?;
        }
        TopTargets::Cgroups(_, directories) => {
            for directory in directories {
                events.add(attr, EventScope::Cgroup(File::open(directory)?.as_fd()))?;
            }
        }
        TopTargets::Everyone => {
            events.add(attr, EventScope::Everyone)?;
        }
    }
    Ok(events)
}

impl<'a> Guard<'a> {
    pub fn new(env: &'a Env, sampled: TopTargets<'a>, processes: &[Process]) -> io::Result<Self> {
        let gate = OpenGate::new()?;
        // Many threads on many CPUs may need more descriptors than we can have. Listening to everyone needs few.
        let events = match listen(&sampled, processes) {
            Ok(events) => events,
            Err(_) => listen(&TopTargets::Everyone, &[])?,
        };
        let policy = OpenPolicy {
            env,
            sampled,
            events,
            shadowed: Vec::new(),
            is_perf_sampling: false,
            started: clock::wall(),
            compared: FxHashSet::default(),
            by_path: FxHashMap::default(),
            misleading: FxHashSet::default(),
            has_lost_records: false,
        };
        Ok(Self { gate, policy })
    }

    /// Answers at the gate, on another thread, for as long as `run_perf` takes.
    pub fn serve_during<T>(self, shadowed: &[Pid], run_perf: impl FnOnce(&OpenGate) -> T) -> T {
        let Self { gate, mut policy } = self;
        policy.shadowed = shadowed.to_vec();
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    policy.take_turn(&gate);
                }
            });
            let result = run_perf(&gate);
            is_over.store(true, Ordering::Relaxed);
            result
        })
    }
}

impl OpenPolicy<'_> {
    /// Waits a moment for records or a request, and deals with what has come.
    fn take_turn(&mut self, gate: &OpenGate) {
        self.events.wait(&[gate.as_fd()], POLL_INTERVAL);
        // The request is taken first, so that the record which led to it is among those that we then read.
        let request = gate.next_request();
        self.read_records();
        if let Some(request) = request {
            let is_allowed = self.allows(&request);
            gate.answer(request, is_allowed);
        }
    }

    fn allows(&mut self, request: &OpenRequest) -> bool {
        // perf reads symbols on a thread of its own. A main thread opens a library in order to run
        // it, as perf does when it starts, and objdump does for perf's annotation.
        if request.is_from_main_thread() {
            return true;
        }
        if !self.is_perf_sampling && self.has_opened_events(request.thread) {
            self.is_perf_sampling = true;
            self.note_processes_without_shadows();
        }
        !self.could_mislead(request)
    }

    /// perf opens its events once it has read the maps files, so they are among its first descriptors.
    fn has_opened_events(&self, thread: Pid) -> bool {
        let Ok(perf) = self.env.proc.process(thread) else {
            return false;
        };
        let event = Some(Name::new("anon_inode:[perf_event]"));
        FIRST_DESCRIPTORS
            .into_iter()
            .any(|fd| perf.link(&format!("fd/{fd}")) == event)
    }

    /// A process that was forked between our scan and perf's start has no shadow, and the kernel
    /// makes no record of the mappings that it inherits. perf has their true paths from its maps file.
    fn note_processes_without_shadows(&mut self) {
        let listed = match self.sampled {
            TopTargets::Processes(_) => return,
            TopTargets::Cgroups(selector, _) => selector.list(&self.env.proc, false),
            TopTargets::Everyone => all_processes(self.env),
        };
        for process in listed.unwrap_or_default() {
            let pid = process.id.pid;
            if self.shadowed.contains(&pid) {
                continue;
            }
            for mapping in process.mappings().unwrap_or_default() {
                if mapping.executable {
                    self.note(&Mmap::of_mapping(&mapping, pid, &[]));
                }
            }
        }
    }

    fn read_records(&mut self) {
        let mut bytes = Vec::new();
        self.events.drain(&mut bytes);
        for record in RawRecord::split(&bytes) {
            if record.kind() == kind::LOST {
                self.has_lost_records = true;
            } else if let Some(Change::Mmap(mapping)) = Change::parse(record) {
                self.note(&mapping);
            }
        }
    }

    /// Compares a mapped file with the host's. That is done at once, since its process may not live long.
    fn note(&mut self, mapping: &Mmap) {
        let is_sampled = match &self.sampled {
            TopTargets::Processes(pids) => pids.contains(&mapping.pid),
            TopTargets::Cgroups(..) | TopTargets::Everyone => true,
        };
        if !is_sampled || mapping.backing() != Backing::File {
            return;
        }
        let path = mapping.name.as_path().to_owned();
        if !self.compared.insert((path.clone(), mapping.file)) {
            return;
        }
        let host_inode = Root::HOST.inode_at(&path).ok();
        let host_file = match host_inode {
            Some(inode) if self.host_has_names_for(mapping, inode) => HostFile::Right(inode),
            _ => {
                self.misleading.extend(host_inode);
                HostFile::Misleading
            }
        };
        if self.by_path.get(&path) != Some(&HostFile::Misleading) {
            self.by_path.insert(path, host_file);
        }
    }

    fn host_has_names_for(&self, mapping: &Mmap, host_inode: Inode) -> bool {
        let FileId::Inode { inode, .. } = mapping.file else {
            return false;
        };
        if inode == host_inode {
            return true;
        }
        let Ok(on_host) = Root::HOST.open(mapping.name.as_path()) else {
            return false;
        };
        if is_mapped_as(&on_host, inode) {
            return true;
        }
        match self.open_in_its_root(mapping) {
            Some(own) if is_mapped_as(&own, inode) => unaided::has_names_for(&on_host, &own),
            _ => false,
        }
    }

    /// The file that the mapping's process now has at its path.
    fn open_in_its_root(&self, mapping: &Mmap) -> Option<Blob> {
        let process = self.env.proc.process(mapping.pid).ok()?;
        process.root().ok()?.open(mapping.name.as_path()).ok()
    }

    /// Whether perf could take wrong names from the file that it is opening.
    fn could_mislead(&self, request: &OpenRequest) -> bool {
        let Ok(path) = request.path() else {
            return true;
        };
        let Ok(metadata) = request.file.metadata() else {
            return true;
        };
        let stamp = Stamp::from(&metadata);
        if self.misleading.contains(&stamp.inode) || self.is_stale_map(&path, stamp) {
            return true;
        }
        for binary in unaided::binaries_served_by(&path) {
            if self.by_path.get(&binary) == Some(&HostFile::Misleading) {
                return true;
            }
        }
        match self.by_path.get(&path) {
            Some(HostFile::Misleading) => true,
            // The host's file may have been replaced since it was mapped.
            Some(&HostFile::Right(inode)) => inode != stamp.inode,
            None => self.has_lost_records && self.is_binary_outside_cache(&path, &request.file),
        }
    }

    /// Whether this is a JIT's map from an earlier owner of its pid.
    fn is_stale_map(&self, path: &Path, stamp: Stamp) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(pid) = perf_map::pid_in(&name) else {
            return false;
        };
        if path != perf_map::path(pid) {
            return false;
        }
        match self.env.proc.process(pid) {
            Ok(owner) => {
                perf_map::occupant(path, Some(&owner)) == MapSlot::Abandoned
                    || perf_map::is_ours_for_earlier_owner(&owner)
            }
            Err(_) => perf_map::is_from_before(stamp, self.started),
        }
    }

    /// perf finds the files in its cache by build ID, and not by a mapping's path.
    fn is_binary_outside_cache(&self, path: &Path, file: &File) -> bool {
        let cache = self.env.cache.root.canonicalize();
        if cache.is_ok_and(|cache| path.starts_with(cache)) {
            return false;
        }
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0).is_ok() && magic == *MAGIC
    }
}

/// Whether the kernel's record for a mapping of `file` would have this inode.
fn is_mapped_as(file: &Blob, recorded: Inode) -> bool {
    let Some(Stamp { inode, .. }) = file.stamp() else {
        return false;
    };
    if inode == recorded {
        return true;
    }
    // On btrfs and some overlays, a mapping has another device than `stat` gives.
    file.file().and_then(|file| fs::inode_in_maps(&file)) == Some(recorded)
}
