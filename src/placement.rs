//! Where in which binary some mapped code is, and so what it is called.

use crate::addr::{Address, ElfAddr, FileOffset, ProcessAddr, Span};
use crate::demangle::Demangle;
use crate::elf::Elf;
use crate::id::{Container, FileTimes};
use crate::mapping::{Backing, JIT};
use crate::proof::Proof;
use crate::reason::Reason;
use crate::symbols::{Binary, Entry, Frame, Source, SymbolTable, demangled};
use crate::text::Name;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

/// `B` is the binary, or what stands for it in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placement<B = Arc<Binary>> {
    pub binary: B,
    /// The offset of the code's first byte.
    pub offset: FileOffset,
    /// The path to show, which may not be one to open.
    pub name: Name,
    #[serde(rename = "place")]
    pub found_in: String,
    pub proof: Proof,
    /// Whether the process has this file at the mapping's path, which is where perf looks.
    pub in_root: bool,
    /// The generation of its inode, or 0.
    pub generation: u64,
    /// The mapped inode's times, if the binary is that inode and no copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub times: Option<FileTimes>,
    /// For a gVisor guest's program, the guest's container. A stub serves many in turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Box<Container>>,
}

impl<B> Placement<B> {
    pub fn new(binary: B, offset: FileOffset, name: Name, found_in: impl Into<String>, proof: Proof) -> Self {
        Self {
            binary,
            offset,
            name,
            found_in: found_in.into(),
            proof,
            in_root: false,
            generation: 0,
            times: None,
            container: None,
        }
    }

    pub fn with_binary<C>(&self, binary: C) -> Placement<C> {
        let Self { offset, proof, in_root, generation, times, .. } = *self;
        let (name, found_in) = (self.name.clone(), self.found_in.clone());
        Placement {
            binary,
            offset,
            name,
            found_in,
            proof,
            in_root,
            generation,
            times,
            container: self.container.clone(),
        }
    }
}

impl Placement {
    pub fn elf(&self) -> Option<&Elf> {
        self.binary.elf()
    }

    /// The same binary, from `offset` on.
    pub fn at(&self, offset: FileOffset) -> Self {
        Self { offset, ..self.clone() }
    }

    /// The same placement, starting `distance` bytes further on.
    pub fn advanced(&self, distance: u64) -> Self {
        self.at(self.offset.plus(distance))
    }

    /// gVisor's own code in a stub, under one name, if this is some.
    pub fn of_gvisor(backing: Backing, start: ProcessAddr) -> Option<Self> {
        /// Where systrap puts the code that patched system calls jump to.
        const TRAP_TABLE: Span<ProcessAddr> = Span { start: ProcessAddr(0x6_0000), end: ProcessAddr(0x7_0000) };
        static LABELS: LazyLock<[Placement; 2]> = LazyLock::new(|| {
            ["[gvisor stub]", "[gvisor syscall trampoline]"].map(|label| {
                let table = SymbolTable::new([(Span::sized(ElfAddr(0), 1 << 30), label, Source::Label)]);
                let name = Name::new(format!("/{label}"));
                Placement::new(Binary::of_names(table), FileOffset(0), name, "gVisor's layout", Proof::Position)
            })
        });
        match backing {
            // All of the guest's memory comes from a file, so this is not the guest's.
            Backing::Anonymous => Some(LABELS[0].clone()),
            Backing::Pool if TRAP_TABLE.contains(start) => Some(LABELS[1].clone()),
            _ => None,
        }
    }

    /// The code at `span`, if a table of a JIT's names has any of it.
    pub fn in_jit_names(names: &Arc<Binary>, span: Span<ProcessAddr>) -> Option<Self> {
        let placed =
            || Self::new(names.clone(), FileOffset(span.start.0), Name::new(JIT), "its JIT map", Proof::Position);
        (!names.table().within(Span::sized(ElfAddr(span.start.0), span.len())).is_empty()).then(placed)
    }

    /// How to tell its binary from another build, for a message.
    pub fn identity(&self) -> Option<(Name, String)> {
        Some((self.name.clone(), self.elf()?.identity()))
    }

    /// The address, as linked, that is `distance` bytes into the code.
    pub fn addr(&self, distance: u64) -> Option<ElfAddr> {
        self.binary.addr_of(self.offset.plus(distance))
    }

    /// The function `distance` bytes into the code.
    pub fn entry(&self, distance: u64) -> Result<&Entry, Reason> {
        self.entry_in(self.binary.table(), distance)
    }

    /// The same, from a table of the binary that is at hand.
    pub fn entry_in<'a>(&self, table: &'a SymbolTable, distance: u64) -> Result<&'a Entry, Reason> {
        match self.addr(distance).and_then(|addr| table.find(addr)) {
            Some(entry) if entry.source == Source::Contested => Err(Reason::Contested),
            None if *self.name == *JIT.as_bytes() => Err(Reason::Anonymous),
            entry => entry.ok_or(Reason::NoSymbol),
        }
    }

    /// The addresses of the function at `addr`, if this code is mapped at `span`.
    pub fn function_around(&self, span: Span<ProcessAddr>, addr: ProcessAddr) -> Option<Span<ProcessAddr>> {
        let distance = addr.since(span.start);
        let (linked, function) = (self.addr(distance)?, self.entry(distance).ok()?.span);
        let before = linked.since(function.start).min(distance);
        let after = function.end.since(linked).min(span.end.since(addr)).checked_sub(1)?;
        // A symbol may claim more than its segment has.
        let is_whole = self.addr(distance - before) == Some(ElfAddr(linked.0 - before))
            && self.addr(distance + after) == Some(linked.plus(after));
        is_whole.then(|| Span::sized(ProcessAddr(addr.0 - before), before + after + 1))
    }

    /// The name of one function. Nothing else is demangled for it.
    pub fn name_of(&self, entry: &Entry, style: Demangle) -> String {
        let label = self.binary.table().label(entry, &self.name);
        // perf does not demangle a JIT's names.
        if entry.source == Source::JitMap { label.into_owned() } else { demangled(&label, style) }
    }

    /// The function `distance` bytes into the code, after the calls that are inlined there.
    pub fn frames(&self, distance: u64, style: Demangle) -> Result<Vec<Frame>, Reason> {
        let function = self.name_of(self.entry(distance)?, style);
        let mut frames = self.addr(distance).map(|addr| self.binary.source_frames(addr)).unwrap_or_default();
        // The table's name for the outermost one, so that it is the same with and without lines.
        let outermost =
            Frame { function, inlined: false, ..frames.pop().unwrap_or_else(|| Frame::named(String::new())) };
        frames.retain(|frame| !frame.function.is_empty());
        frames.iter_mut().for_each(|frame| frame.function = demangled(&frame.function, style));
        frames.push(outermost);
        Ok(frames)
    }

    /// The functions of `table` in this code if it is mapped at `span`, cut to it, in address order.
    pub fn functions<'a>(
        &'a self,
        table: &'a SymbolTable,
        span: Span<ProcessAddr>,
    ) -> impl Iterator<Item = (Span<ProcessAddr>, Cow<'a, str>)> {
        self.binary.code_in(Span::sized(self.offset, span.len())).into_iter().flat_map(move |(offset, linked)| {
            let start = span.start.plus(offset.since(self.offset));
            table.within(linked).iter().filter_map(move |entry| {
                let part = entry.span.intersect(linked)?;
                Some((
                    Span::sized(start.plus(part.start.since(linked.start)), part.len()),
                    table.label(entry, &self.name),
                ))
            })
        })
    }
}

/// Each binary once, in the order of first appearance.
pub(crate) fn distinct<'a>(placements: impl Iterator<Item = &'a Placement>) -> Vec<&'a Placement> {
    let mut seen = rustc_hash::FxHashSet::default();
    placements.filter(|placed| seen.insert(Arc::as_ptr(&placed.binary))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_ends_with_its_symbol_or_its_mapping() {
        let functions = [(0x0ff0, 0x20), (0x1010, 0x10), (0x1ff0, 0x20)];
        let table = SymbolTable::new(functions.map(|(at, len)| (Span::sized(ElfAddr(at), len), "f", Source::Symtab)));
        let placed = Placement::new(Binary::of_names(table), FileOffset(0x1000), Name::new("app"), "", Proof::Position);
        let around = |addr| {
            let found = placed.function_around(Span::sized(ProcessAddr(0x5000), 0x1000), ProcessAddr(addr));
            found.map(|span| span.start.0..span.end.0)
        };
        let expected = [Some(0x5000..0x5010), Some(0x5010..0x5020), None, Some(0x5ff0..0x6000)];
        assert_eq!([0x500f, 0x5010, 0x5020, 0x5fff].map(around), expected);
    }
}
