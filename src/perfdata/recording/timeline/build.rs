//! Puts the records that change an address space on the timeline.

use super::{AddressSpace, AddressSpaceId, MapId, Origin, TimedMapping, Timeline};
use crate::base::addr::{FileOffset, ProcessAddr, Span};
use crate::base::id::Pid;
use crate::base::lifetime::Lifetimes;
use crate::base::mapping::Backing;
use crate::base::text::Name;
use crate::perfdata::CpuMode;
use crate::perfdata::record::{Change, Mmap};

impl Timeline {
    /// Applies a batch of changes, which may be in any order.
    pub fn extend(&mut self, mut changes: Vec<(u64, Origin, Change)>, has_timestamps: bool) {
        changes.sort_by_key(|(time, ..)| *time);
        for (time, origin, change) in changes {
            // perf synthesizes a fork for each process that it finds running. Nothing is inherited then.
            let is_synthesized = has_timestamps && time == 0;
            if is_synthesized && matches!(change, Change::Fork { .. }) {
                continue;
            }
            self.apply(change, time, origin);
        }
    }

    fn apply(&mut self, change: Change, time: u64, origin: Origin) {
        match change {
            Change::Mmap(record) => self.add_mapping(record, time, origin),
            Change::Comm {
                pid,
                tid,
                name,
                exec,
            } => {
                if exec {
                    self.exec(pid, time);
                }
                self.name_thread(tid, name, time);
            }
            Change::Fork {
                pid,
                tid,
                parent,
                parent_tid,
            } => {
                if let (Some(name), _) = self.comm(parent_tid, time) {
                    self.name_thread(tid, name.clone(), time);
                }
                // A new thread has a FORK record too.
                if pid != parent {
                    self.fork(parent, pid, time);
                } else if let Some(space) = self.current_space(pid) {
                    self.space_mut(space).other_threads += 1;
                }
            }
            Change::Exit { pid, tid } => self.exit(pid, tid, time),
            Change::KernelSymbol {
                span,
                name,
                removed,
            } => {
                let symbol: &[u8] = if removed { &[] } else { &name };
                let name = Name::new([Self::SYMBOL, symbol].concat());
                self.add_mapping(kernel_record(span, name), time, origin);
            }
            Change::Lost(count) => self.losses.add_report(count, time),
            Change::LostSamples(count) => self.losses.add_final_count(count),
        }
    }

    fn name_thread(&mut self, tid: Pid, name: Name, time: u64) {
        self.comms.entry(tid).or_default().push((time, name));
    }

    fn exec(&mut self, pid: Pid, time: u64) {
        self.add_space(AddressSpace {
            pid,
            since: time,
            creator: self.current_space(pid),
            ..AddressSpace::default()
        });
    }

    fn fork(&mut self, parent_pid: Pid, pid: Pid, time: u64) {
        let parent = self.current_space(parent_pid);
        let child = self.add_space(AddressSpace {
            pid,
            since: time,
            parent,
            creator: parent,
            ..AddressSpace::default()
        });
        if let Some(parent) = parent {
            self.space_mut(parent).children.push(child);
        }
    }

    fn exit(&mut self, pid: Pid, tid: Pid, time: u64) {
        self.thread_exits.push((time, tid));
        let Some(id) = self.current_space(pid) else {
            return;
        };
        let space = self.space_mut(id);
        space.last_exit = time.max(space.last_exit);
        if pid == tid {
            space.exited = Some(time);
        } else {
            space.other_threads -= 1;
        }
    }

    fn current_space(&self, pid: Pid) -> Option<AddressSpaceId> {
        self.spaces_of(pid).last().copied()
    }

    fn add_space(&mut self, space: AddressSpace) -> AddressSpaceId {
        let id = AddressSpaceId(self.spaces.next_number());
        self.by_pid.entry(space.pid).or_default().push(id);
        self.spaces.push(space);
        id
    }

    /// Adds the address space that a process had when the recording began.
    fn add_first_space(&mut self, pid: Pid) -> AddressSpaceId {
        let id = self.add_space(AddressSpace {
            pid,
            ..AddressSpace::default()
        });
        // It is older than any other that the process has.
        self.by_pid.entry(pid).or_default().rotate_right(1);
        id
    }

    fn add_mapping(&mut self, record: Mmap, time: u64, origin: Origin) {
        let owner = match record.mode() {
            CpuMode::Kernel => Self::KERNEL,
            CpuMode::User => match self.current_space(record.pid) {
                Some(space) => space,
                None => self.add_first_space(record.pid),
            },
            CpuMode::Other => return,
        };
        self.add_mapping_to(owner, record, time, origin);
    }

    fn add_mapping_to(&mut self, owner: AddressSpaceId, record: Mmap, time: u64, origin: Origin) {
        let id = self.next_map_id();
        let space = self.space_mut(owner);
        if record.is_code() {
            space.maps.push(id);
            space.has_pool |= record.backing() == Backing::Pool;
            space.lifetimes.insert(record.span, time, Some(id));
        }
        self.maps.push(TimedMapping {
            record,
            time,
            origin,
            space: owner,
        });
    }

    /// Adds a mapping from before the recording that has no record, unless another is in its place.
    pub fn restore(&mut self, record: Mmap, origin: Origin) {
        let owner = match self.space_at(record.pid, 0) {
            (Some(space), _) => space,
            (None, _) => self.add_first_space(record.pid),
        };
        let lifetimes = &self.space(owner).lifetimes;
        if lifetimes.latest(record.span).next().is_some() {
            return;
        }
        self.add_mapping_to(owner, record, 0, origin);
        // It is older than the others.
        self.space_mut(owner).maps.rotate_right(1);
    }

    /// Adds mappings of the kernel that have no record, each from its time on. One without a name ends what is there.
    pub fn restore_kernel(
        &mut self,
        mappings: Vec<(u64, Span<ProcessAddr>, Option<Name>)>,
    ) -> Vec<MapId> {
        let mut added = Vec::new();
        for (time, span, name) in mappings {
            added.push(self.next_map_id());
            self.maps.push(TimedMapping {
                record: kernel_record(span, name.unwrap_or(Name::new(Self::SYMBOL))),
                time,
                origin: Origin::default(),
                space: Self::KERNEL,
            });
        }

        // Lifetimes must be inserted in the order of time, so the kernel's are made again from the start.
        let mut maps = [&self.space(Self::KERNEL).maps[..], &added].concat();
        maps.sort_by_key(|&id| self.map(id).time);
        let mut lifetimes = Lifetimes::default();
        for &id in &maps {
            let TimedMapping { record, time, .. } = self.map(id);
            lifetimes.insert(record.span, *time, Some(id));
        }
        let kernel = self.space_mut(Self::KERNEL);
        kernel.maps = maps;
        kernel.lifetimes = lifetimes;
        added
    }
}

/// The kernel's mappings have a pid of -1.
fn kernel_record(span: Span<ProcessAddr>, name: Name) -> Mmap {
    Mmap::new(Pid::MAX, CpuMode::Kernel, span, FileOffset(0), name, &[])
}
