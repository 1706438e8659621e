//! Where in which binary some mapped code is, and so what it is called.

use super::binary::Binary;
use super::demangle::{Demangle, demangled};
use super::elf::Elf;
use super::frame::Frame;
use super::source::NameSource;
use super::table::{Entry, SymbolTable};
use crate::base::addr::{Address, ElfAddr, FileOffset, ProcessAddr, Span};
use crate::base::id::{Container, FileTimes};
use crate::base::mapping::{Backing, JIT};
use crate::base::proof::Proof;
use crate::base::reason::Reason;
use crate::base::text::Name;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

/// What messages call the place that a recording's own names come from.
pub(crate) const IN_RECORDING: &str = "the recording";

/// The part of a binary that a mapping holds, and how well that is proven.
///
/// It does not know its own address, so its methods take a distance from the start of the mapping. `B` is the binary,
/// or what stands for it in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MappedBinary<B = Arc<Binary>> {
    pub binary: B,
    /// The offset of the code's first byte.
    pub offset: FileOffset,
    /// The path to show, which may not be one to open.
    pub name: Name,
    /// Where the binary was found, in words for a message.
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

impl<B> MappedBinary<B> {
    pub fn new(
        binary: B,
        offset: FileOffset,
        name: Name,
        found_in: impl Into<String>,
        proof: Proof,
    ) -> Self {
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

    pub fn with_binary<C>(&self, binary: C) -> MappedBinary<C> {
        MappedBinary {
            binary,
            offset: self.offset,
            name: self.name.clone(),
            found_in: self.found_in.clone(),
            proof: self.proof,
            in_root: self.in_root,
            generation: self.generation,
            times: self.times,
            container: self.container.clone(),
        }
    }
}

impl MappedBinary {
    pub fn elf(&self) -> Option<&Elf> {
        self.binary.elf()
    }

    pub fn is_proven(&self) -> bool {
        self.proof.proves_names()
    }

    /// Whether a recording's own list of a binary's names is all that there is of that binary.
    pub fn has_only_carried_names(&self) -> bool {
        self.found_in == IN_RECORDING && matches!(*self.binary, Binary::Names(_))
    }

    /// The same binary, from `offset` on.
    pub fn at(&self, offset: FileOffset) -> Self {
        Self {
            offset,
            ..self.clone()
        }
    }

    /// The same mapped binary, starting `distance` bytes further on.
    pub fn advanced(&self, distance: u64) -> Self {
        self.at(self.offset.plus(distance))
    }

    /// A label for the mapping at `start` in a stub, if that holds gVisor's own code.
    pub fn of_gvisor(backing: Backing, start: ProcessAddr) -> Option<Self> {
        /// Where systrap puts the code that patched system calls jump to.
        const TRAP_TABLE: Span<ProcessAddr> = Span {
            start: ProcessAddr(0x6_0000),
            end: ProcessAddr(0x7_0000),
        };
        static STUB: LazyLock<MappedBinary> =
            LazyLock::new(|| MappedBinary::gvisor_label("[gvisor stub]"));
        static TRAMPOLINE: LazyLock<MappedBinary> =
            LazyLock::new(|| MappedBinary::gvisor_label("[gvisor syscall trampoline]"));
        match backing {
            // All of the guest's memory comes from a file, so this is not the guest's.
            Backing::Anonymous => Some(STUB.clone()),
            Backing::Pool if TRAP_TABLE.contains(start) => Some(TRAMPOLINE.clone()),
            _ => None,
        }
    }

    /// A binary that gives one name to all of its first gigabyte.
    fn gvisor_label(label: &str) -> Self {
        let table =
            SymbolTable::new([(Span::sized(ElfAddr(0), 1 << 30), label, NameSource::Label)]);
        Self::new(
            Binary::of_names(table),
            FileOffset(0),
            Name::new(format!("/{label}")),
            "gVisor's layout",
            Proof::Position,
        )
    }

    /// The code at `span`, if a table of a JIT's names has any of it.
    pub fn in_jit_names(names: &Arc<Binary>, span: Span<ProcessAddr>) -> Option<Self> {
        let addresses = Span::sized(ElfAddr(span.start.0), span.len());
        if names.table().within(addresses).is_empty() {
            return None;
        }
        Some(Self::new(
            names.clone(),
            FileOffset(span.start.0),
            Name::new(JIT),
            "its JIT map",
            Proof::Position,
        ))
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
    pub fn function_at(&self, distance: u64) -> Result<&Entry, Reason> {
        self.function_in(self.binary.table(), distance)
    }

    /// Like [`Self::function_at`], in a table of the binary that the caller has at hand.
    pub fn function_in<'a>(
        &self,
        table: &'a SymbolTable,
        distance: u64,
    ) -> Result<&'a Entry, Reason> {
        match self.addr(distance).and_then(|addr| table.find(addr)) {
            Some(entry) if entry.source == NameSource::Contested => Err(Reason::Contested),
            Some(entry) => Ok(entry),
            None if *self.name == *JIT.as_bytes() => Err(Reason::Anonymous),
            None => Err(Reason::NoSymbol),
        }
    }

    /// Checks that the function `distance` bytes into the code has a name, and not only bounds.
    pub fn check_name(&self, distance: u64) -> Result<(), Reason> {
        if self
            .function_in(self.binary.any_table(), distance)?
            .is_named()
        {
            Ok(())
        } else {
            Err(Reason::NoSymbol)
        }
    }

    /// The addresses of the function at `addr`, if this code is mapped at `span`.
    pub fn function_around(
        &self,
        span: Span<ProcessAddr>,
        addr: ProcessAddr,
    ) -> Option<Span<ProcessAddr>> {
        let distance = addr.since(span.start);
        let linked = self.addr(distance)?;
        let function = self
            .function_in(self.binary.any_table(), distance)
            .ok()?
            .span;
        // These count the function's bytes on each side of `addr`, as far as they are mapped.
        let before = linked.since(function.start).min(distance);
        let from_addr = function.end.since(linked).min(span.end.since(addr));
        let after = from_addr.checked_sub(1)?;
        // A symbol may claim more than its segment has.
        if self.addr(distance - before) != Some(ElfAddr(linked.0 - before))
            || self.addr(distance + after) != Some(linked.plus(after))
        {
            return None;
        }
        Some(Span::sized(
            ProcessAddr(addr.0 - before),
            before + after + 1,
        ))
    }

    /// The name of one function. Nothing else is demangled for it.
    pub fn name_of(&self, entry: &Entry, style: Demangle) -> String {
        let label = self.binary.table().label(entry, &self.name);
        // perf does not demangle a JIT's names.
        let name = if entry.source == NameSource::JitMap {
            label
        } else {
            demangled(&label, style).into()
        };
        self.proof.qualify(name).into_owned()
    }

    /// The function `distance` bytes into the code, after the calls that are inlined there.
    pub fn frames(&self, distance: u64, style: Demangle) -> Result<Vec<Frame>, Reason> {
        let function = self.name_of(self.function_at(distance)?, style);
        let mut frames = match self.addr(distance) {
            Some(addr) => self.binary.source_frames(addr),
            None => Vec::new(),
        };
        // The outermost frame takes the table's name, so that it is the same with and without lines.
        let outermost = match frames.pop() {
            Some(frame) => Frame {
                function,
                inlined: false,
                ..frame
            },
            None => Frame::named(function),
        };
        frames.retain(|frame| !frame.function.is_empty());
        for frame in &mut frames {
            let name = demangled(&frame.function, style);
            frame.function = self.proof.qualify(name.into()).into_owned();
        }
        frames.push(outermost);
        Ok(frames)
    }

    /// The functions of `table` in this code if it is mapped at `span`, cut to it, in address order.
    pub fn functions<'a>(
        &'a self,
        table: &'a SymbolTable,
        span: Span<ProcessAddr>,
    ) -> impl Iterator<Item = (Span<ProcessAddr>, Cow<'a, str>)> {
        let code = self.binary.code_in(Span::sized(self.offset, span.len()));
        code.into_iter().flat_map(move |(offset, linked)| {
            let mapped_at = span.start.plus(offset.since(self.offset));
            table.within(linked).iter().filter_map(move |entry| {
                let part = entry.span.intersect(linked)?;
                let start = mapped_at.plus(part.start.since(linked.start));
                let name = self.proof.qualify(table.label(entry, &self.name));
                Some((Span::sized(start, part.len()), name))
            })
        })
    }
}

/// Each binary once, in the order of first appearance.
pub(crate) fn distinct<'a>(
    binaries: impl Iterator<Item = &'a MappedBinary>,
) -> Vec<&'a MappedBinary> {
    let mut seen = FxHashSet::default();
    binaries
        .filter(|mapped| seen.insert(Arc::as_ptr(&mapped.binary)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_ends_with_its_symbol_or_its_mapping() {
        let functions = [(0x0ff0, 0x20), (0x1010, 0x10), (0x1ff0, 0x20)];
        let table = SymbolTable::new(
            functions.map(|(at, len)| (Span::sized(ElfAddr(at), len), "f", NameSource::Symtab)),
        );
        let mapped = MappedBinary::new(
            Binary::of_names(table),
            FileOffset(0x1000),
            Name::new("app"),
            "",
            Proof::Position,
        );
        let around = |addr| {
            let found =
                mapped.function_around(Span::sized(ProcessAddr(0x5000), 0x1000), ProcessAddr(addr));
            found.map(|span| span.start.0..span.end.0)
        };
        let expected = [
            Some(0x5000..0x5010),
            Some(0x5010..0x5020),
            None,
            Some(0x5ff0..0x6000),
        ];
        assert_eq!([0x500f, 0x5010, 0x5020, 0x5fff].map(around), expected);
    }
}
