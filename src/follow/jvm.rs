//! Walks of one JVM's code cache, as a log.

use super::tail::Kept;
use crate::addr::ElfAddr;
use crate::blob::Blob;
use crate::elf::compare::Load;
use crate::history::Look;
use crate::jit::hotspot::{EXPORTS, LOG_NAME, Walker};
use crate::jit::{Arrival, Growing};
use crate::process::Process;
use crate::sys::{clock, deadline};
use crate::{limits, log};
use object::elf::PF_W;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

pub(super) struct Jvm {
    pub library: Arc<Load>,
    exports: [u64; 12],
    walker: Option<Walker>,
    pub kept: Kept,
    size: u64,
    /// When the last walk began that came to an end.
    pub walked: Option<i64>,
    /// Why none has.
    trouble: Option<String>,
}

/// A page that the library's file has as it is in memory. A gVisor stub lacks those that the guest has not touched.
fn constant_page(library: &Load, addr: u64, page: &mut [u8]) -> bool {
    let linked = ElfAddr(addr.wrapping_sub(library.bias));
    let segment = library.elf.loads().find(|load| load.flags.0 & PF_W.0 == 0 && load.in_memory().contains(linked));
    segment.is_some_and(|segment| library.elf.blob.read_into(segment.offset_of(linked).0, page).is_ok())
}

impl Jvm {
    /// `None` for a library that is not HotSpot's.
    pub fn new(library: Load) -> Option<Self> {
        Some(Self::with(library.variables(EXPORTS)?, Arc::new(library)))
    }

    fn with(exports: [u64; 12], library: Arc<Load>) -> Self {
        let kept = Kept { log: Growing { name: LOG_NAME.into(), ..Growing::default() }, ..Kept::default() };
        Self { library, exports, walker: None, kept, size: 0, walked: None, trouble: None }
    }

    /// Begins a new log, which lists everything again, and returns the old one.
    pub fn start_over(&mut self) -> Kept {
        std::mem::replace(self, Self::with(self.exports, self.library.clone())).kept
    }

    pub fn is_full(&self) -> bool {
        self.size > limits::TEXT_FILE / 8 || (self.walker.is_none() && self.walked.is_some())
    }

    pub fn walk(&mut self, process: &Process, clocks: Look) {
        let (began, walker, library, exports) = (clock::now(), self.walker.take(), self.library.clone(), self.exports);
        let walk = |memory: std::fs::File| {
            deadline::within(limits::ANSWER_TIME, move || {
                let read = |addr, page: &mut [u8]| {
                    memory.read_exact_at(page, addr).is_ok() || constant_page(&library, addr, page)
                };
                let lacking = |name| io::Error::other(format!("its layout is not one that we know: it has no {name}"));
                let mut walker = walker.map_or_else(|| Walker::new(&read, exports), Ok).map_err(lacking)?;
                Ok((walker.walk(&read), walker))
            })
        };
        match process.open_memory().and_then(walk) {
            Ok((Some(changes), walker)) => {
                let after = self.walked.replace(began);
                if !changes.is_empty() {
                    self.size += changes.len() as u64;
                    self.kept.log.pieces.push(Blob::from_bytes(changes.into()));
                    // With no earlier walk, a method is taken to have been there when this one began.
                    self.kept.log.arrivals.push(Arrival {
                        end: self.size,
                        after,
                        by: after.map_or(began, |_| clock::now()),
                        clocks,
                    });
                    self.kept.is_unsaved = true;
                }
                self.walker = Some(walker);
            }
            // Its flags may not be set yet either, so the layout is read again.
            Ok((None, walker)) => {
                (self.walker, self.trouble) = (self.walked.and(Some(walker)), Some("it shows no code".into()))
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.trouble = Some("its memory may not be read, which takes CAP_SYS_PTRACE".into())
            }
            Err(error) => self.trouble = Some(crate::error::cause(&error)),
        }
    }

    /// Notes that all that is listed was still there at the last walk.
    pub fn confirm(&mut self, process: &Process, clocks: Look) {
        if let Some(walked) = self.walked {
            self.kept.log.arrivals.push(Arrival { end: self.size, after: Some(walked), by: walked, clocks });
            self.kept.is_unsaved = true;
        } else if let Some(trouble) = self.trouble.as_ref().filter(|_| process.is_alive()) {
            let step = crate::jit::runtime::JVM_MAP;
            log::warn(format!("the code cache of the JVM with pid {} is not read: {trouble}; {step}", process.id.pid));
        }
    }
}
