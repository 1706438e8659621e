//! Source lines and inlined calls.

use super::load::DebugInfo;
use super::metered::{Meter, MeteredReader};
use crate::base::addr::ElfAddr;
use crate::base::limits;
use crate::base::text::printable;
use crate::symbols::debug_files::DebugFiles;
use crate::symbols::elf::Elf;
use crate::symbols::frame::Frame;
use addr2line::{Context, LookupContinuation, LookupResult};
use std::sync::Arc;

/// A binary's DWARF, ready for looking up addresses. All look-ups share one budget.
pub(in crate::symbols) struct SourceLines {
    info: DebugInfo,
    context: Context<MeteredReader>,
    meter: Meter,
}

impl SourceLines {
    pub fn load(elf: &Elf, debug: &DebugFiles) -> Option<Self> {
        let mut meter = DebugInfo::meter(elf, debug);
        let info = meter.run(|| DebugInfo::load(elf, debug))?;
        let context = meter
            .run(|| Context::from_arc_dwarf(info.main.clone()))
            .ok()?;
        Some(Self {
            info,
            context,
            meter,
        })
    }

    /// The frames at `addr`, innermost call first. Their names are still mangled.
    pub fn frames(&mut self, addr: ElfAddr) -> Vec<Frame> {
        // addr2line adds one to the address, which would overflow.
        if addr.0 == u64::MAX {
            return Vec::new();
        }
        self.meter
            .run(|| find_frames(&self.info, &self.context, addr))
    }
}

/// What is left of a file's budget once the lines at `addr` have been looked up.
#[cfg(test)]
pub(crate) fn reads_left_after_lines(elf: &Elf, addr: ElfAddr) -> u64 {
    let mut meter = Meter::of([elf]);
    meter.run(|| {
        if let Some(info) = DebugInfo::load(elf, &DebugFiles::default())
            && let Ok(context) = Context::from_arc_dwarf(info.main.clone())
        {
            find_frames(&info, &context, addr);
        }
    });
    meter.reads_left
}

fn find_frames(info: &DebugInfo, context: &Context<MeteredReader>, addr: ElfAddr) -> Vec<Frame> {
    let mut lookup = context.find_frames(addr.0);
    let mut found = loop {
        match lookup {
            LookupResult::Output(Ok(found)) => break found,
            LookupResult::Output(Err(_)) => return Vec::new(),
            LookupResult::Load { load, continuation } => {
                lookup = continuation.resume(info.split_unit(load.dwo_id).map(Arc::new));
            }
        }
    };

    let mut frames = Vec::new();
    let mut text_size = 0;
    while frames.len() < limits::FRAMES
        && let Ok(Some(frame)) = found.next()
    {
        let frame = convert_frame(frame);
        text_size += frame.text_size();
        if text_size > Frame::MAX_TEXT {
            // Without its outer frames the list would mislead.
            return Vec::new();
        }
        frames.push(frame);
    }
    frames
}

fn convert_frame(found: addr2line::Frame<'_, MeteredReader>) -> Frame {
    let mut frame = Frame::named(String::new());
    frame.inlined = true;
    if let Some(function) = found.function {
        frame.function = printable_name(function.name.bytes());
    }
    if let Some(location) = found.location {
        frame.file = location.file.map(|file| printable_name(file.as_bytes()));
        frame.line = location.line;
    }
    frame
}

fn printable_name(bytes: &[u8]) -> String {
    printable(&bytes[..bytes.len().min(limits::NAME)]).into_owned()
}
