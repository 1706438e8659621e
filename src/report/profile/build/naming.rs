//! Names an address in a mapping: asks the resolver or the kernel's symbols, and makes locations of the answer.

use super::depth::{Depth, SourceLines};
use crate::base::addr::{ElfAddr, ProcessAddr, Span};
use crate::base::mapping::{CONTESTED, display_name};
use crate::base::reason::{Reason, StepsTaken};
use crate::base::text::Name;
use crate::capture::evidence::kernel::Kernel;
use crate::perfdata::CpuMode;
use crate::perfdata::recording::timeline::MapId;
use crate::report::profile::location::WhyUnknown;
use crate::report::profile::{FxIndexSet, Location, LocationId};
use crate::resolve::Resolver;
use crate::symbols::mapped_binary::MappedBinary;
use crate::symbols::{Binary, Entry, Frame};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// What perf shows for a function or a library that it does not know.
const UNKNOWN: &str = "[unknown]";

/// Names addresses, and numbers the distinct locations.
pub(super) struct LocationTable<'a> {
    resolver: &'a Resolver<'a>,
    kernel: &'a Kernel<'a>,
    depth: Depth,
    locations: FxIndexSet<Location>,
    /// With this, a function is demangled once, however many processes have mapped it.
    functions: FxHashMap<FunctionKey, LocationId>,
}

#[derive(PartialEq, Eq, Hash)]
struct FunctionKey {
    binary: *const Binary,
    library: Name,
    start: ElfAddr,
    /// The same binary may be proven in one mapping and unproven in another.
    is_proven: bool,
}

impl<'a> LocationTable<'a> {
    pub fn new(resolver: &'a Resolver<'a>, kernel: &'a Kernel<'a>, depth: Depth) -> Self {
        Self {
            resolver,
            kernel,
            depth,
            locations: FxIndexSet::default(),
            functions: FxHashMap::default(),
        }
    }

    /// The locations, in the order of their numbers.
    pub fn into_locations(self) -> Vec<Location> {
        self.locations.into_iter().collect()
    }

    /// The locations at an address, innermost first. There are several only where inlined functions have frames.
    #[cold]
    pub fn name(
        &mut self,
        mode: CpuMode,
        map: Option<MapId>,
        addr: ProcessAddr,
    ) -> Vec<LocationId> {
        match (mode, map) {
            (CpuMode::Kernel, _) => vec![self.name_in_kernel(map, addr)],
            (CpuMode::User, Some(map)) => self.name_in_process(map, addr),
            _ => {
                let location = self.unknown(UNKNOWN.into(), None, Reason::NotMapped);
                vec![self.intern(location)]
            }
        }
    }

    /// The addresses of the function at `addr` in a process, if they all have the same location.
    pub fn function_around(&self, map: MapId, addr: ProcessAddr) -> Option<Span<ProcessAddr>> {
        if !self.depth.is_by_function() {
            return None;
        }
        let resolutions = self.resolver.resolutions(map);
        let resolution = resolutions.containing(addr)?;
        let mapped = resolution.outcome.as_ref().ok()?;
        mapped.function_around(resolution.span, addr)
    }

    fn name_in_kernel(&mut self, map: Option<MapId>, addr: ProcessAddr) -> LocationId {
        let (library, function) = self.kernel.resolve(map, addr);
        let location = match function {
            Ok((name, _)) => Location {
                frame: Frame::named(name),
                library: library.to_string(),
                in_kernel: true,
                unknown: None,
                is_nameless: false,
            },
            Err(reason) => Location {
                in_kernel: true,
                ..self.unknown(library.to_string(), None, reason)
            },
        };
        self.intern(location)
    }

    fn name_in_process(&mut self, map: MapId, addr: ProcessAddr) -> Vec<LocationId> {
        let resolutions = self.resolver.resolutions(map);
        let (mapped, distance) = match resolutions.at(addr) {
            Ok(found) => found,
            Err(reason) => {
                let library = display_name(&self.resolver.timeline().map(map).record.name);
                let location = self.unknown(library, Some(map), reason);
                return vec![self.intern(location)];
            }
        };
        let symbol = match mapped.function_at(distance) {
            Ok(symbol) => symbol,
            Err(reason) => {
                let location = self.unknown(mapped.name.to_string(), Some(map), reason);
                return vec![self.intern(location)];
            }
        };
        if self.depth.is_by_function() {
            return vec![self.name_function(mapped, symbol)];
        }
        let mut frames = mapped
            .frames(distance, self.depth.demangle)
            .unwrap_or_default();
        if !self.depth.inlined {
            frames = without_inlined(frames, self.depth.lines);
        }
        let mut ids = Vec::with_capacity(frames.len());
        for mut frame in frames {
            if self.depth.lines == SourceLines::None {
                frame.file = None;
                frame.line = None;
            }
            ids.push(self.intern(location_in(mapped, symbol, frame)));
        }
        ids
    }

    /// The one location of a whole function.
    fn name_function(&mut self, mapped: &MappedBinary, symbol: &Entry) -> LocationId {
        let key = FunctionKey {
            binary: Arc::as_ptr(&mapped.binary),
            library: mapped.name.clone(),
            start: symbol.span.start,
            is_proven: mapped.is_proven(),
        };
        if let Some(&id) = self.functions.get(&key) {
            return id;
        }
        let frame = Frame::named(mapped.name_of(symbol, self.depth.demangle));
        let id = self.intern(location_in(mapped, symbol, frame));
        self.functions.insert(key, id);
        id
    }

    /// The location of code that has no name. With its mapping, the next step can be more specific.
    fn unknown(&self, library: String, map: Option<MapId>, reason: Reason) -> Location {
        let taken = StepsTaken {
            watching: self.resolver.was_watched(),
            ..self.depth.taken
        };
        let next_step = match map {
            Some(map) => self.resolver.next_step(map, reason, taken),
            None => reason.next_step(taken).into(),
        };
        let function = match reason {
            Reason::Contested => CONTESTED,
            _ => UNKNOWN,
        };
        Location {
            frame: Frame::named(function.into()),
            library,
            in_kernel: false,
            unknown: Some(WhyUnknown { reason, next_step }),
            is_nameless: false,
        }
    }

    fn intern(&mut self, location: Location) -> LocationId {
        self.locations.insert_full(location).0 as LocationId
    }
}

fn location_in(mapped: &MappedBinary, symbol: &Entry, frame: Frame) -> Location {
    Location {
        frame,
        library: mapped.name.to_string(),
        in_kernel: false,
        unknown: None,
        is_nameless: !symbol.is_named(),
    }
}

/// Reduces the frames at an address to that of the function into which the others were inlined.
fn without_inlined(frames: Vec<Frame>, lines: SourceLines) -> Vec<Frame> {
    let [innermost, .., outermost] = &frames[..] else {
        return frames;
    };
    let source = match lines {
        SourceLines::Own => outermost,
        SourceLines::Innermost | SourceLines::None => innermost,
    };
    vec![Frame {
        file: source.file.clone(),
        line: source.line,
        ..outermost.clone()
    }]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(function: &str, line: u32) -> Frame {
        Frame {
            line: Some(line),
            ..Frame::named(function.into())
        }
    }

    #[test]
    fn inlined_code_counts_for_the_function_that_holds_it() {
        for (lines, line) in [(SourceLines::Innermost, 1), (SourceLines::Own, 3)] {
            let frames = vec![frame("inner", 1), frame("middle", 2), frame("outer", 3)];
            assert_eq!(without_inlined(frames, lines), [frame("outer", line)]);
        }
    }
}
