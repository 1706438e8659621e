//! Source lines and inlined calls.

use super::dwarf::{DebugInfo, Reader};
use super::{DebugFiles, Frame};
use crate::addr::ElfAddr;
use crate::elf::Elf;
use crate::limits;
use crate::text::printable;
use addr2line::{LookupContinuation, LookupResult};
use std::sync::Arc;

pub(super) struct Lines {
    info: DebugInfo,
    context: addr2line::Context<Reader>,
}

impl Lines {
    pub fn load(elf: &Elf, debug: &DebugFiles) -> Option<Self> {
        let info = DebugInfo::load(elf, debug)?;
        Some(Self { context: addr2line::Context::from_arc_dwarf(info.main.clone()).ok()?, info })
    }

    /// The innermost call first. Names are still mangled.
    pub fn frames(&self, addr: ElfAddr) -> Vec<Frame> {
        let mut lookup = self.context.find_frames(addr.0);
        let frames = loop {
            match lookup {
                LookupResult::Output(frames) => break frames,
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(self.info.split(load.dwo_id).map(Arc::new));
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
        frames.collect()
    }
}
