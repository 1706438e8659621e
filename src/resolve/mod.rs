//! The one resolver: from a mapping to its binary, and from an address to its frames or a reason.

mod dropped;
pub(crate) mod kernel;
mod live;
mod loose;
mod pool;
mod provenance;
mod recorded;
pub(crate) mod replay;
mod save;
mod witness;

use crate::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::demangle::{Demangle, Demangler};
use crate::error::Result;
use crate::id::Digest;
use crate::locate::{Flags, Hints, Locator};
use crate::process::procfs::Proc;
use crate::reason::Reason;
use crate::store::Store;
use crate::store::perf_cache::PerfCache;
use crate::store::snapshot::{Placement, Proof};
use crate::symbols::{Binary, Entry, Frame, SymbolTable, write_shown};
use crate::text::Name;
pub(crate) use live::{Observation, VDSO};
use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

/// Code, and the binary that it is from.
pub(crate) type Placed = Placement<Arc<Binary>>;

/// The options that every command that resolves takes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub flags: Flags,
    pub proc: Option<PathBuf>,
    pub store: Option<PathBuf>,
    pub buildid_dir: Option<PathBuf>,
    pub demangle: Demangle,
}

pub(crate) struct Resolver {
    pub proc: Arc<Proc>,
    pub locator: Locator,
    pub demangle: Demangle,
    /// Its failure matters only to commands that need it.
    store: Result<Store>,
    pub store_was_given: bool,
    labels: Mutex<Vec<(&'static str, Arc<Binary>)>>,
}

impl Resolver {
    pub fn new(settings: &Settings) -> Result<Self> {
        let proc = Proc::open(settings.proc.as_deref())?;
        let locator =
            Locator::new(Hints::open(&settings.flags, &proc)?, PerfCache::new(settings.buildid_dir.as_deref()));
        let store = Store::open(settings.store.as_deref(), &proc);
        Ok(Self {
            proc,
            locator,
            demangle: settings.demangle,
            store,
            store_was_given: settings.store.is_some(),
            labels: Mutex::default(),
        })
    }

    pub fn store(&self) -> Result<&Store> {
        self.store.as_ref().map_err(Clone::clone)
    }

    /// gVisor's own code, under one name.
    fn label(&self, label: &'static str) -> Placed {
        let mut labels = crate::lock(&self.labels);
        let known = labels.iter().find(|(name, _)| *name == label).map(|(_, binary)| binary.clone());
        let binary = known.unwrap_or_else(|| {
            let binary = Binary::label(label, 1 << 30);
            labels.push((label, binary.clone()));
            binary
        });
        Placement::new(binary, FileOffset(0), Name::new(format!("/{label}")), "gVisor's layout", Proof::Position)
    }

    /// All that decides a binary's names besides its files.
    pub fn edition(&self) -> String {
        format!("{} {} {:?}", env!("CARGO_PKG_VERSION"), SymbolTable::REVISION, self.demangle)
    }

    /// What a finished table is filed under, if the store may know its files.
    fn table_key(&self, binary: &Binary) -> Option<Digest> {
        let store = self.store.as_ref().ok().filter(|_| binary.elf.is_some())?;
        let mut key = self.edition().into_bytes();
        for blob in binary.blobs() {
            key.extend(store.known_digest(blob)?.0);
        }
        Some(Digest::of(&key))
    }

    /// Whether the store has never seen one of the binary's files, and so has no table for it.
    pub fn is_new(&self, binary: &Binary) -> bool {
        self.table_key(binary).is_none()
    }

    /// The binary's functions with all their names demangled, from the store if it has them.
    pub fn shown<'a>(&self, binary: &'a Binary) -> &'a SymbolTable {
        crate::get_or_race::<Arc<_>>(&binary.shown, || {
            let stored = self.table_key(binary).and_then(|key| self.store.as_ref().ok()?.table(key));
            match stored {
                Some(table) => Arc::new(table),
                // perf does not demangle a JIT's names.
                None if self.demangle == Demangle::None || binary.elf.is_none() => binary.table().clone(),
                None => Arc::new(binary.table().demangled(self.demangle)),
            }
        })
    }

    /// The functions in code that is mapped at `span`, cut to it, in address order.
    pub fn functions<'a>(
        &self,
        placed: &'a Placed,
        span: Span<ProcessAddr>,
    ) -> impl Iterator<Item = (Span<ProcessAddr>, Cow<'a, str>)> + use<'a> {
        let table = self.shown(&placed.binary);
        placed.binary.code_in(Span::sized(placed.offset, span.len())).into_iter().flat_map(move |(offset, linked)| {
            let start = span.start.plus(offset.since(placed.offset));
            table.within(linked).iter().filter_map(move |entry| {
                let part = entry.span.intersect(linked)?;
                Some((
                    Span::sized(start.plus(part.start.since(linked.start)), part.len()),
                    table.label(entry, &placed.name),
                ))
            })
        })
    }

    /// The name of one function. Nothing else is demangled for it.
    pub fn name(&self, placed: &Placed, entry: &Entry) -> String {
        let label = placed.binary.table().label(entry, &placed.name);
        if placed.binary.elf.is_some() { self.demangled(&label) } else { label.into_owned() }
    }

    pub fn demangled(&self, name: &str) -> String {
        let mut shown = String::new();
        write_shown(&mut Demangler::default(), name, self.demangle, &mut shown);
        shown
    }

    /// The function `distance` bytes into the code, after the calls that are inlined there.
    pub fn frames(&self, placed: &Placed, distance: u64) -> std::result::Result<Vec<Frame>, Reason> {
        let function = self.name(placed, placed.entry(distance)?);
        let mut frames = placed
            .binary
            .addr_of(placed.offset.plus(distance))
            .map(|addr| placed.binary.source_frames(addr))
            .unwrap_or_default();
        // The table's name for the outermost one, so that it is the same with and without lines.
        let outermost =
            Frame { function, inlined: false, ..frames.pop().unwrap_or_else(|| Frame::named(String::new())) };
        frames.retain(|frame| !frame.function.is_empty());
        frames.iter_mut().for_each(|frame| frame.function = self.demangled(&frame.function));
        frames.push(outermost);
        Ok(frames)
    }
}

impl Placed {
    /// The function `distance` bytes into the code.
    pub fn entry(&self, distance: u64) -> std::result::Result<&Entry, Reason> {
        self.binary
            .addr_of(self.offset.plus(distance))
            .and_then(|addr| self.binary.table().find(addr))
            .ok_or(Reason::NoSymbol)
    }

    /// The same placement, starting `distance` bytes further on.
    pub fn advanced(&self, distance: u64) -> Self {
        self.with(self.binary.clone(), self.offset.plus(distance))
    }

    /// Code at `addr` that a JIT's map names. `pid` is the map's owner.
    pub fn in_jit_map(map: &Arc<Binary>, addr: ProcessAddr, pid: crate::id::Pid) -> Self {
        Self::new(
            map.clone(),
            FileOffset(addr.0),
            Name::new(format!("/[JIT] tid {pid}")),
            "its JIT map",
            Proof::Position,
        )
    }

    /// How to tell its binary from another build, for a message.
    pub fn identity(&self) -> Option<(Name, String)> {
        Some((self.name.clone(), self.binary.elf.as_ref()?.identity()))
    }
}

/// Each binary once, in the order of first appearance.
pub(crate) fn distinct<'a>(placements: impl Iterator<Item = &'a Placed>) -> Vec<&'a Placed> {
    let mut seen = rustc_hash::FxHashSet::default();
    placements.filter(|placed| seen.insert(Arc::as_ptr(&placed.binary))).collect()
}
