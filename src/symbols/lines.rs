//! Source lines and inlined calls.

use super::dwarf::DebugInfo;
use super::metered::{Meter, Reader};
use super::source::DebugFiles;
use crate::addr::ElfAddr;
use crate::elf::Elf;
use crate::limits;
use crate::text::printable;
use addr2line::{LookupContinuation, LookupResult};
use serde::Serialize;
use std::sync::Arc;

/// One function at an address: the one that holds it, or one inlined there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// The function's name.
    pub function: String,
    /// The source file, when lines were asked for and DWARF has them.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// Whether the compiler inlined this call into the next frame.
    pub inlined: bool,
}

impl Frame {
    pub(crate) fn named(function: String) -> Self {
        Self { function, file: None, line: None, inlined: false }
    }
}

pub(super) struct Lines {
    info: DebugInfo,
    context: addr2line::Context<Reader>,
    meter: Meter,
}

impl Lines {
    pub fn load(elf: &Elf, debug: &DebugFiles) -> Option<Self> {
        let mut meter = DebugInfo::meter(elf, debug);
        let info = meter.run(|| DebugInfo::load(elf, debug))?;
        let context = meter.run(|| addr2line::Context::from_arc_dwarf(info.main.clone())).ok()?;
        Some(Self { info, context, meter })
    }

    /// The innermost call first. Names are still mangled.
    pub fn frames(&mut self, addr: ElfAddr) -> Vec<Frame> {
        // addr2line adds one to the address.
        if addr.0 == u64::MAX {
            return Vec::new();
        }
        self.meter.run(|| frames(&self.info, &self.context, addr))
    }
}

/// What is left of a file's allowance once the lines at `addr` have been looked up.
#[cfg(test)]
pub(crate) fn reads_left_after_lines(elf: &Elf, addr: ElfAddr) -> u64 {
    let (debug, mut meter) = (DebugFiles::default(), Meter::of([elf]));
    meter.run(|| {
        let info = DebugInfo::load(elf, &debug)?;
        Some(frames(&info, &addr2line::Context::from_arc_dwarf(info.main.clone()).ok()?, addr))
    });
    meter.0
}

fn frames(info: &DebugInfo, context: &addr2line::Context<Reader>, addr: ElfAddr) -> Vec<Frame> {
    let mut lookup = context.find_frames(addr.0);
    let frames = loop {
        match lookup {
            LookupResult::Output(frames) => break frames,
            LookupResult::Load { load, continuation } => {
                lookup = continuation.resume(info.split(load.dwo_id).map(Arc::new));
            }
        }
    };
    let Ok(mut frames) = frames else { return Vec::new() };
    let text = |bytes: &[u8]| printable(&bytes[..bytes.len().min(limits::NAME)]).into_owned();
    let frames = std::iter::from_fn(|| frames.next().ok()?).take(limits::FRAMES).map(|frame| Frame {
        function: frame.function.map(|function| text(function.name.bytes())).unwrap_or_default(),
        file: frame.location.as_ref().and_then(|location| location.file).map(|file| text(file.as_bytes())),
        line: frame.location.and_then(|location| location.line),
        inlined: true,
    });
    // Every frame can bear the same long name. Without its outer frames a list would mislead.
    let mut budget = 16 * limits::NAME;
    let afford = |frame: Frame| {
        budget = budget.checked_sub(frame.function.len() + frame.file.as_ref().map_or(0, String::len))?;
        Some(frame)
    };
    frames.map(afford).collect::<Option<_>>().unwrap_or_default()
}
