//! The runtimes whose code is read from their memory: how each is recognized, and what one walk of it reads.

use super::resident::ResidentMemory;
use crate::base::addr::{ElfAddr, ProcessAddr, Span};
use crate::base::id::BuildId;
use crate::base::mapping::Backing;
use crate::capture::scan::ProcessScan;
use crate::proc::Process;
use crate::runtimes::runtime::JVM_MAP;
use crate::runtimes::{hotspot, v8};
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::Load;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

const MOST_FIRST_WALKS: u32 = 5;
const FIRST_WALK_PAUSE: Duration = Duration::from_millis(10);

/// A binary that may hold an engine.
pub(super) struct Candidate {
    library: Load,
    pub is_jvm: bool,
}

/// Tells a candidate from the one that a process has after an exec.
pub(super) type CandidateKey = (Option<BuildId>, u64, u64);

impl Candidate {
    pub fn jvm_in(scan: &ProcessScan) -> Option<Self> {
        Some(Self {
            library: scan.library("libjvm.so")?,
            is_jvm: true,
        })
    }

    /// V8 is in Node's library, or else in the program, whatever that is called.
    pub fn v8_in(scan: &ProcessScan) -> Option<Self> {
        let library =
            first_code(scan, v8::is_libnode).or_else(|| first_code(scan, Elf::is_program))?;
        Some(Self {
            library,
            is_jvm: false,
        })
    }

    pub fn key(&self) -> CandidateKey {
        let Load { elf, bias } = &self.library;
        (elf.build_id, elf.blob.len(), *bias)
    }

    /// `None` if it does not export what its engine would.
    pub fn examine(self) -> Option<Engine> {
        let exports = if self.is_jvm {
            Exports::HotSpot(self.library.variables(hotspot::EXPORTS)?)
        } else {
            Exports::V8(v8::Exports::of(&self.library.elf)?)
        };
        Some(Engine {
            library: self.library,
            exports,
        })
    }
}

/// How a binary that passes `is_wanted` is loaded. V8 maps its builtins a second time from the middle of the file, so
/// this goes by the mapping with the lowest offset.
fn first_code(scan: &ProcessScan, is_wanted: fn(&Elf) -> bool) -> Option<Load> {
    let wanted = scan
        .binaries()
        .find(|mapped| mapped.elf().is_some_and(is_wanted))?;
    let mut parts = Vec::new();
    for region in &scan.regions {
        if let Ok(mapped) = &region.outcome
            && Arc::ptr_eq(&mapped.binary, &wanted.binary)
        {
            parts.push((mapped.offset, region.mapping.span));
        }
    }
    let (offset, span) = parts.into_iter().min()?;
    Load::of_code(wanted.elf()?, offset, span)
}

enum Exports {
    /// The addresses of the variables in [`hotspot::EXPORTS`].
    HotSpot([u64; hotspot::EXPORTS.len()]),
    V8(v8::Exports),
}

/// HotSpot or V8, in one process.
pub(super) struct Engine {
    library: Load,
    exports: Exports,
}

/// It knows what the log lists so far.
pub(super) enum Walker {
    HotSpot(Box<hotspot::Walker>),
    V8(Box<v8::Walker>),
}

impl Walker {
    pub fn counters(&self) -> Vec<v8::Counter> {
        match self {
            Self::HotSpot(_) => Vec::new(),
            Self::V8(walker) => walker.counters(),
        }
    }
}

/// The result of a walk that could read the process's memory.
pub(super) enum Walked {
    /// The lines to add to the log.
    Changes(String),
    /// Nothing has been compiled, which is no failure.
    NoCode,
    /// Its structures are not there: not yet, or no longer.
    NotFound,
}

impl Engine {
    pub fn log_name(&self) -> &'static str {
        match self.exports {
            Exports::HotSpot(_) => hotspot::LOG_NAME,
            Exports::V8(_) => v8::LOG_NAME,
        }
    }

    /// Whether its code is so lasting that what a first walk finds is taken to have been there when that walk began.
    pub fn has_lasting_code(&self) -> bool {
        matches!(self.exports, Exports::HotSpot(_))
    }

    /// Says that its code could not be read, and what to do about that.
    pub fn describe_failure(&self, process: &Process, failure: &str) -> String {
        let pid = process.id.pid;
        match self.exports {
            Exports::HotSpot(_) => {
                format!(
                    "the code cache of the JVM with pid {pid} is not read: {failure}; {JVM_MAP}"
                )
            }
            Exports::V8(_) => format!(
                "the JavaScript of the Node with pid {pid} is not read from its memory: {failure}; \
                 start it with --perf-basic-prof"
            ),
        }
    }

    /// Walks its code once. `walker` is filled in if this is the first time.
    pub fn walk(&self, process: &Process, walker: &mut Option<Walker>) -> io::Result<Walked> {
        match &self.exports {
            Exports::HotSpot(exports) => self.walk_hotspot(process, *exports, walker),
            Exports::V8(exports) => self.walk_v8(process, exports, walker),
        }
    }

    /// A walk of HotSpot follows its pointers, so it meets only memory that is in use. Some of that is in files that
    /// the JVM has mapped and not touched, such as its archive of classes.
    fn walk_hotspot(
        &self,
        process: &Process,
        exports: [u64; hotspot::EXPORTS.len()],
        kept: &mut Option<Walker>,
    ) -> io::Result<Walked> {
        let memory = process.open_memory()?;
        let read = |addr, page: &mut [u8]| {
            memory.read_exact_at(page, addr).is_ok() || self.read_constant_page(addr, page)
        };
        let mut walker = match kept.take() {
            Some(Walker::HotSpot(walker)) => walker,
            _ => Box::new(hotspot::Walker::new(&read, exports).map_err(|name| {
                io::Error::other(format!(
                    "its layout is not one that we know: it has no {name}"
                ))
            })?),
        };
        let changes = walker.walk(&read);
        *kept = Some(Walker::HotSpot(walker));
        Ok(changes.map_or(Walked::NotFound, Walked::Changes))
    }

    fn walk_v8(
        &self,
        process: &Process,
        exports: &v8::Exports,
        kept: &mut Option<Walker>,
    ) -> io::Result<Walked> {
        if let Some(Walker::V8(walker)) = kept {
            return self.walk_v8_once(process, walker);
        }
        // The first walk may be the only one, so it is tried again if it meets a collection.
        let mut tries = 1;
        loop {
            let mut walker = v8::Walker::new(exports).map_err(io::Error::other)?;
            let walked = self.walk_v8_once(process, &mut walker)?;
            if !walker.met_collection() || tries == MOST_FIRST_WALKS {
                *kept = Some(Walker::V8(Box::new(walker)));
                return Ok(walked);
            }
            std::thread::sleep(FIRST_WALK_PAUSE * tries);
            tries += 1;
        }
    }

    fn walk_v8_once(&self, process: &Process, walker: &mut v8::Walker) -> io::Result<Walked> {
        let memory = ResidentMemory::open(process)?;
        let read =
            |addr, page: &mut [u8]| memory.read(addr, page) || self.read_constant_page(addr, page);
        let chunks = memory.chunks_in(&jit_memory(process), v8::CHUNK_SIZE);
        Ok(match walker.walk(&read, &chunks) {
            Some(changes) => Walked::Changes(changes),
            None if chunks.is_empty() => Walked::NoCode,
            None => Walked::NotFound,
        })
    }

    /// Reads a read-only page from the library's file, for a process that has not touched it.
    fn read_constant_page(&self, addr: u64, page: &mut [u8]) -> bool {
        let Load { elf, bias } = &self.library;
        let linked = ElfAddr(addr.wrapping_sub(*bias));
        for segment in elf.loads() {
            if !segment.is_writable() && segment.in_memory().contains(linked) {
                let offset = segment.offset_of(linked);
                return elf.blob.read_into(offset.0, page).is_ok();
            }
        }
        false
    }
}

/// The executable memory that has no file.
fn jit_memory(process: &Process) -> Vec<Span<ProcessAddr>> {
    let mut spans = Vec::new();
    for mapping in process.mappings().unwrap_or_default() {
        if mapping.executable && matches!(mapping.backing(), Backing::Anonymous | Backing::Pool) {
            spans.push(mapping.span);
        }
    }
    spans
}
