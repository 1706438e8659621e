//! The address spaces of a recording, at every moment of it.
//!
//! Only the few records that change an address space are put in time order. Samples can then be
//! looked up in any order, so they never have to be held or sorted.

use crate::addr::{ProcessAddr, Span};
use crate::id::Pid;
use crate::lifetime::{Lifetime, Lifetimes};
use crate::mapping::{Backing, JIT};
use crate::perfdata::Mode;
use crate::perfdata::record::{Change, Mmap};
use crate::text::Name;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// An index into [`Timeline::maps`], or else a JIT's function, which has no record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MapId(pub u32);

impl MapId {
    pub const FIRST_JIT: Self = Self(1 << 31);

    pub fn is_jit(self) -> bool {
        self >= Self::FIRST_JIT
    }
}

/// An index into [`Timeline::images`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ImageId(pub u32);

/// Where a record is in a recording.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    pub part: usize,
    pub position: u64,
    /// 0 for a record that is not there, and belongs before the one at `position`.
    pub size: usize,
}

pub(crate) struct Mapped {
    pub record: Mmap,
    /// 0 for a mapping that was there before the recording began.
    pub time: u64,
    pub origin: Origin,
    pub image: ImageId,
}

/// One address space: a process from its fork or exec to its next exec.
#[derive(Default)]
pub(crate) struct Image {
    pub pid: Pid,
    pub since: u64,
    pub exited: Option<u64>,
    /// The image that it started as a copy of.
    pub parent: Option<ImageId>,
    /// The image that made it, by fork or by exec.
    pub creator: Option<ImageId>,
    pub children: Vec<ImageId>,
    /// The image whose later mappings it gets too, as systrap's workers do.
    pub leader: Option<ImageId>,
    /// Its own code mappings, oldest first.
    pub maps: Vec<MapId>,
    /// Whether it maps code from gVisor's memory.
    pub has_pool: bool,
    lifetimes: Lifetimes<MapId>,
}

pub(crate) type Hit = Lifetime<MapId>;

/// A sample without a timestamp comes after everything.
pub(crate) const LATEST: u64 = u64::MAX - 1;

pub(crate) struct Timeline {
    pub maps: Vec<Mapped>,
    pub images: Vec<Image>,
    pub lost_records: u64,
    pub lost_samples: u64,
    /// What stands for the record of a JIT's function.
    jit: Mapped,
    by_pid: FxHashMap<Pid, Vec<ImageId>>,
    comms: FxHashMap<Pid, Vec<(u64, Name)>>,
}

impl Default for Timeline {
    fn default() -> Self {
        let (maps, by_pid, comms) = Default::default();
        let record = Mmap::new(0, Mode::User, Default::default(), Default::default(), Name::new(JIT), &[]);
        let jit = Mapped { record, time: 0, origin: Origin::default(), image: Self::KERNEL };
        Self { maps, images: vec![Image::default()], lost_records: 0, lost_samples: 0, jit, by_pid, comms }
    }
}

impl Mapped {
    /// Whether it is a kernel module, and not the kernel itself or one symbol.
    pub fn is_module(&self) -> bool {
        let name = &self.record.name;
        self.image == Timeline::KERNEL
            && (name.starts_with(b"/") || name.starts_with(b"["))
            && !name.starts_with(b"[kernel.")
            && !name.base().starts_with(b"vmlinux")
    }
}

impl Timeline {
    /// The kernel, its modules and its BPF programs.
    pub const KERNEL: ImageId = ImageId(0);
    /// How the name of a mapping starts that stands for one kernel symbol.
    pub const SYMBOL: &[u8] = b"symbol:";

    /// The address space that code in this mode is in, for a process whose own is `image`.
    #[inline]
    pub fn space(mode: Mode, image: Option<ImageId>) -> Option<ImageId> {
        match mode {
            Mode::User => image,
            Mode::Kernel => Some(Self::KERNEL),
            Mode::Other => None,
        }
    }

    pub fn map(&self, id: MapId) -> &Mapped {
        self.maps.get(id.0 as usize).unwrap_or(&self.jit)
    }

    pub fn image(&self, id: ImageId) -> &Image {
        &self.images[id.0 as usize]
    }

    pub fn image_mut(&mut self, id: ImageId) -> &mut Image {
        &mut self.images[id.0 as usize]
    }

    pub fn image_ids(&self) -> impl Iterator<Item = ImageId> + use<> {
        (1..self.images.len() as u32).map(ImageId)
    }

    /// `id`, then the image that it is a copy of, and so on.
    pub fn lineage(&self, id: ImageId) -> impl Iterator<Item = ImageId> {
        // Deeper than any real chain of forks without an exec, so that a forged one stays cheap.
        std::iter::successors(Some(id), |&id| self.image(id).parent).take(256)
    }

    /// The address spaces whose mappings the samples in these can lead to.
    pub fn behind(&self, images: &FxHashSet<ImageId>) -> FxHashSet<ImageId> {
        let with_leaders = images.iter().flat_map(|&image| [Some(image), self.image(image).leader]).flatten();
        with_leaders.flat_map(|image| self.lineage(image)).collect()
    }

    /// Applies a batch of changes, which may be in any order.
    pub fn extend(&mut self, mut changes: Vec<(u64, Origin, Change)>, timed: bool) {
        changes.sort_by_key(|(time, ..)| *time);
        for (time, origin, change) in changes {
            match change {
                Change::Mmap(record) => self.add(record, time, origin),
                Change::Comm { pid, tid, name, exec } => {
                    if exec {
                        let creator = self.current(pid);
                        self.start(Image { pid, since: time, creator, ..Image::default() });
                    }
                    self.comms.entry(tid).or_default().push((time, name));
                }
                // perf makes up a fork for each process that it finds running. Nothing is inherited then.
                Change::Fork { .. } if timed && time == 0 => {}
                Change::Fork { pid, tid, parent, parent_tid } => {
                    let name = self.comm(parent_tid, time).0.cloned();
                    self.comms.entry(tid).or_default().extend(name.map(|name| (time, name)));
                    if pid != parent {
                        let parent = self.current(parent);
                        let child = self.start(Image { pid, since: time, parent, creator: parent, ..Image::default() });
                        parent.into_iter().for_each(|parent| self.image_mut(parent).children.push(child));
                    }
                }
                Change::Exit { pid, tid } => {
                    if let Some(image) = self.current(pid).filter(|_| pid == tid) {
                        self.image_mut(image).exited = Some(time);
                    }
                }
                Change::KernelSymbol { span, name, removed } => {
                    let name = Name::new([Self::SYMBOL, if removed { &[] } else { &name }].concat());
                    self.add(Mmap::new(Pid::MAX, Mode::Kernel, span, Default::default(), name, &[]), time, origin);
                }
                Change::Lost(count) => self.lost_records = self.lost_records.saturating_add(count),
                Change::LostSamples(count) => self.lost_samples = self.lost_samples.saturating_add(count),
            }
        }
    }

    fn current(&self, pid: Pid) -> Option<ImageId> {
        self.by_pid.get(&pid)?.last().copied()
    }

    fn start(&mut self, image: Image) -> ImageId {
        let id = ImageId(self.images.len() as u32);
        self.by_pid.entry(image.pid).or_default().push(id);
        self.images.push(image);
        id
    }

    fn add(&mut self, record: Mmap, time: u64, origin: Origin) {
        let owner = match record.mode() {
            Mode::Kernel => Self::KERNEL,
            Mode::User => {
                self.current(record.pid).unwrap_or_else(|| self.start(Image { pid: record.pid, ..Image::default() }))
            }
            Mode::Other => return,
        };
        self.add_to(owner, record, time, origin);
    }

    /// Adds a mapping from before the recording that has no record, unless another is in its place.
    pub fn restore(&mut self, record: Mmap, origin: Origin) {
        let owner = self.image_at(record.pid, 0).0.unwrap_or_else(|| {
            let id = self.start(Image { pid: record.pid, ..Image::default() });
            self.by_pid.entry(record.pid).or_default().rotate_right(1);
            id
        });
        if self.image(owner).lifetimes.latest(record.span).next().is_none() {
            self.add_to(owner, record, 0, origin);
            self.image_mut(owner).maps.rotate_right(1);
        }
    }

    /// Adds mappings of the kernel that have no record, each from its time on. `None` ends what is there.
    pub fn restore_kernel(&mut self, mappings: Vec<(u64, Span<ProcessAddr>, Option<Name>)>) -> Vec<MapId> {
        let first = self.maps.len() as u32;
        let added: Vec<_> = (first..).take(mappings.len()).map(MapId).collect();
        for (time, span, name) in mappings {
            let name = name.unwrap_or(Name::new(Self::SYMBOL));
            let record = Mmap::new(Pid::MAX, Mode::Kernel, span, Default::default(), name, &[]);
            self.maps.push(Mapped { record, time, origin: Origin::default(), image: Self::KERNEL });
        }
        let (maps, kernel) = (&self.maps, &mut self.images[Self::KERNEL.0 as usize]);
        kernel.maps.extend(&added);
        kernel.maps.sort_by_key(|id| maps[id.0 as usize].time);
        kernel.lifetimes = Lifetimes::default();
        for (&id, Mapped { record, time, .. }) in kernel.maps.iter().map(|id| (id, &maps[id.0 as usize])) {
            kernel.lifetimes.insert(record.span, *time, Some(id));
        }
        added
    }

    fn add_to(&mut self, owner: ImageId, record: Mmap, time: u64, origin: Origin) {
        let id = MapId(self.maps.len() as u32);
        let image = self.image_mut(owner);
        if record.is_code() {
            image.maps.push(id);
            image.has_pool |= record.backing() == Backing::Pool;
            image.lifetimes.insert(record.span, time, Some(id));
        }
        self.maps.push(Mapped { record, time, origin, image: owner });
    }

    /// When the process exited or ran another program, or the end of time.
    pub fn end_of(&self, id: ImageId) -> u64 {
        let image = self.image(id);
        image.exited.unwrap_or(u64::MAX).min(self.image_at(image.pid, image.since).1.end)
    }

    /// The address space of `pid` at `time`, and for how long it is that one.
    pub fn image_at(&self, pid: Pid, time: u64) -> (Option<ImageId>, Range<u64>) {
        let images = self.by_pid.get(&pid).map_or(&[][..], |images| images);
        let (found, during) = entry_at(images, time, |&id| self.image(id).since);
        (found.copied(), during)
    }

    /// Every address space that `pid` had between two times.
    pub fn images_during(&self, pid: Pid, first: u64, last: u64) -> &[ImageId] {
        let images = self.by_pid.get(&pid).map_or(&[][..], |images| images);
        let until = |time: u64| images.partition_point(|&id| self.image(id).since <= time);
        &images[until(first).saturating_sub(1)..until(last)]
    }

    /// The name of a thread at `time`, and for how long it has it.
    pub fn comm(&self, tid: Pid, time: u64) -> (Option<&Name>, Range<u64>) {
        let (found, during) = entry_at(self.comms.get(&tid).map_or(&[][..], |names| names), time, |(since, _)| *since);
        (found.map(|(_, name)| name), during)
    }

    pub fn lookup(&self, image: ImageId, addr: ProcessAddr, time: u64) -> Hit {
        let mut hit = self.lookup_inherited(image, addr, time);
        if let Some(leader) = self.image(image).leader {
            let shared = self.lookup_inherited(leader, addr, time);
            let made = |map: Option<MapId>| map.map(|map| self.map(map).time);
            hit.owner = if made(shared.owner) > made(hit.owner) { shared.owner } else { hit.owner };
            hit.narrow(&shared);
        }
        hit
    }

    fn lookup_inherited(&self, image: ImageId, addr: ProcessAddr, time: u64) -> Hit {
        let mut hit = self.image(image).lifetimes.at(addr, time);
        for (child, parent) in self.lineage(image).zip(self.lineage(image).skip(1)) {
            if hit.owner.is_some() {
                break;
            }
            let inherited = self.image(parent).lifetimes.at(addr, self.image(child).since);
            (hit.owner, hit.span) = (inherited.owner, hit.span.intersect(inherited.span).unwrap_or_default());
        }
        hit
    }
}

/// The last entry from at or before `time`, and the times for which that is so.
pub(crate) fn entry_at<T>(entries: &[T], time: u64, since: impl Fn(&T) -> u64) -> (Option<&T>, Range<u64>) {
    let next = entries.partition_point(|entry| since(entry) <= time);
    let found = next.checked_sub(1).map(|index| &entries[index]);
    (found, found.map_or(0, &since)..entries.get(next).map_or(u64::MAX, &since))
}
