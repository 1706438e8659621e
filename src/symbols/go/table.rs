//! Finds Go's function table, and reads its header and its records.

use super::pc_values::{self, Run};
use super::pointers::Pointers;
use crate::base::addr::{Address, ElfAddr, Span};
use crate::base::limits;
use crate::base::text::until_nul;
use crate::symbols::elf::{Elf, Segment};
use memchr::memmem;
use object::{Endian, Endianness};

/// What follows the first byte of every little-endian header: the rest of the magic number, and padding.
const HEADER_PATTERN: &[u8] = b"\xff\xff\xff\0\0";
/// The header's words follow the magic number, the padding, the quantum and the word size.
const HEADER_WORDS_AT: usize = 8;
/// Which word holds the start of Go's text, in the header and in the runtime's module data.
const TEXT_WORD_IN_HEADER: u64 = 2;
const TEXT_WORD_IN_MODULE: u64 = 22;

// The fields of a function's record, counted from the end of its address.
const NAME_AT: usize = 0;
const STACK_DEPTHS_AT: usize = 12;
const FILES_AT: usize = 16;
const LINES_AT: usize = 20;
const LIST_COUNT_AT: usize = 24;
const UNIT_AT: usize = 28;
/// A record ends with further pc-value lists (pcdata) and with pointers (funcdata). These two describe inlining.
const INLINED_CALLS_LIST: usize = 2;
const INLINE_TREE_POINTER: usize = 3;

const MAX_PATH_LEN: usize = 4096;

// A hostile file can hold any number of things that look like a table, so the searches are bounded.
const MAX_SEGMENTS_SEARCHED: usize = 8;
const MAX_TABLES_TRIED: usize = 16;
const MAX_POINTERS_TRIED: usize = 64;

/// The first version of Go that has each layout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// Addresses are pointers. The later layouts have 32-bit offsets in their place.
    Go116,
    Go118,
    Go120,
}

impl Layout {
    fn of_magic(magic: u32) -> Option<Self> {
        match magic {
            0xffff_fffa => Some(Self::Go116),
            0xffff_fff0 => Some(Self::Go118),
            0xffff_fff1 => Some(Self::Go120),
            _ => None,
        }
    }

    /// The size of a record's fixed fields after its address. The last byte is the number of its pointers.
    fn fixed_fields_size(self) -> usize {
        match self {
            Self::Go116 | Self::Go118 => 36,
            Self::Go120 => 40,
        }
    }
}

/// Its offsets count from the start of the table.
#[derive(Clone, Copy)]
struct Header {
    layout: Layout,
    /// The size of the smallest instruction.
    quantum: u32,
    function_count: usize,
    names_at: usize,
    units_at: usize,
    paths_at: usize,
    pc_values_at: usize,
    functions_at: usize,
}

impl Header {
    /// The header at the start of `bytes`, if there is a plausible one.
    fn parse(elf: &Elf, bytes: &[u8]) -> Option<Self> {
        let layout = Layout::of_magic(elf.u32(bytes)?)?;
        let &[0, 0, quantum @ (1 | 2 | 4), word_size] = bytes.get(4..HEADER_WORDS_AT)? else {
            return None;
        };
        let function_count = header_word(elf, bytes, 0)?;
        if usize::from(word_size) != elf.word_size()
            || !(1..limits::SYMBOLS).contains(&function_count)
        {
            return None;
        }
        // The offsets follow the counts of functions and files, and in the newer headers the start of the text.
        let first: usize = if layout == Layout::Go116 { 2 } else { 3 };
        let offset =
            |index: usize| header_word(elf, bytes, first + index).filter(|&at| at < bytes.len());
        Some(Self {
            layout,
            quantum: quantum.into(),
            function_count,
            names_at: offset(0)?,
            units_at: offset(1)?,
            paths_at: offset(2)?,
            pc_values_at: offset(3)?,
            functions_at: offset(4)?,
        })
    }
}

fn header_word(elf: &Elf, header: &[u8], index: usize) -> Option<usize> {
    let bytes = header.get(HEADER_WORDS_AT + index * elf.word_size()..)?;
    usize::try_from(elf.word(bytes)?).ok()
}

#[derive(Clone, Copy)]
pub(super) struct Function {
    pub span: Span<ElfAddr>,
    /// The offset of its name, for [`Pclntab::name`].
    pub name: u32,
    /// Where its record goes on after the address.
    record_at: usize,
}

/// What a function has a pc-value list of.
#[derive(Clone, Copy)]
pub(super) enum ListOf {
    StackDepths,
    /// Numbers for [`Pclntab::file`].
    Files,
    Lines,
    /// Indexes into the function's inline tree, or -1 for its own code.
    InlinedCalls,
}

pub(super) struct Pclntab {
    addr: ElfAddr,
    /// The bytes from the header on. They may go past the table's end.
    bytes: Vec<u8>,
    endian: Endianness,
    word_size: usize,
    header: Header,
    /// In address order, and without overlaps.
    pub functions: Vec<Function>,
}

impl Pclntab {
    pub fn find(pointers: &Pointers<'_>) -> Option<Self> {
        let elf = pointers.elf;
        let own_section = elf
            .sections
            .iter()
            .find(|section| section.name.ends_with(".gopclntab") && section.has_bytes());
        if let Some(section) = own_section {
            let bytes = elf.data(section).ok()?;
            let header = Header::parse(elf, &bytes)?;
            return Self::new(elf, section.addr, header, bytes).with_functions(pointers);
        }
        if !may_be_go(elf) {
            return None;
        }
        // An external linker merges the table into another section, so its header has to be searched for.
        let mut tries_left = MAX_TABLES_TRIED;
        elf.loads()
            .take(MAX_SEGMENTS_SEARCHED)
            .find_map(|segment| Self::search(pointers, segment, &mut tries_left))
    }

    fn search(pointers: &Pointers<'_>, segment: &Segment, tries_left: &mut usize) -> Option<Self> {
        let elf = pointers.elf;
        let bytes = elf.blob.read(segment.offset.0, segment.file_size).ok()?;
        for found in memmem::find_iter(&bytes, HEADER_PATTERN) {
            let Some(at) = found.checked_sub(1) else {
                continue;
            };
            let Some(header) = Header::parse(elf, &bytes[at..]) else {
                continue;
            };
            *tries_left = tries_left.checked_sub(1)?;
            let addr = segment.addr.plus(at as u64);
            // A Go program that this one carries as data has a table too, for the same addresses. The runtime's module
            // data points only at the program's own.
            if module_data(pointers, addr, &header).is_none() {
                continue;
            }
            let table = Self::new(elf, addr, header, bytes[at..].to_vec());
            if let Some(table) = table.with_functions(pointers) {
                return Some(table);
            }
        }
        None
    }

    fn new(elf: &Elf, addr: ElfAddr, header: Header, bytes: Vec<u8>) -> Self {
        Self {
            addr,
            bytes,
            endian: elf.endian,
            word_size: elf.word_size(),
            header,
            functions: Vec::new(),
        }
    }

    /// `None` if any function is damaged or lies outside the code, since this is then not the program's table.
    fn with_functions(mut self, pointers: &Pointers<'_>) -> Option<Self> {
        let text = self.text_start(pointers)?;
        let code: Vec<_> = pointers.elf.code().map(Segment::in_memory).collect();
        // Functions can share a name or a list of stack depths, so the bytes that are read need a bound.
        let mut budget = 8 * self.bytes.len();
        let mut depths = Vec::new();
        for index in 0..self.header.function_count {
            let mut function = self.function(pointers, index, text)?;
            budget = budget.checked_sub(self.name(function.name).len())?;
            // The list of stack depths gives the true length. Padding, or C code, may follow the function.
            if self
                .list(&function, ListOf::StackDepths, &mut budget, &mut depths)
                .is_some()
                && let Some(last) = depths.last()
            {
                let length = function.span.len().min(last.end.into());
                function.span = Span::sized(function.span.start, length);
            }
            if !code.iter().any(|segment| segment.covers(function.span)) {
                return None;
            }
            self.functions.push(function);
        }
        Some(self)
    }

    /// What the functions' addresses count from. That is past the start of `.text` when C code comes first.
    fn text_start(&self, pointers: &Pointers<'_>) -> Option<ElfAddr> {
        if self.layout() == Layout::Go116 {
            return Some(ElfAddr(0));
        }
        let in_header = HEADER_WORDS_AT as u64 + TEXT_WORD_IN_HEADER * self.word_size as u64;
        match pointers.read(self.addr.plus(in_header)) {
            Some(start) => Some(ElfAddr(start)),
            // Go 1.26 leaves it out of the header.
            None => self.module_word(pointers, TEXT_WORD_IN_MODULE),
        }
    }

    fn module_word(&self, pointers: &Pointers<'_>, index: u64) -> Option<ElfAddr> {
        let module = module_data(pointers, self.addr, &self.header)?;
        let slot = module.plus(index * self.word_size as u64);
        pointers.read(slot).map(ElfAddr)
    }

    /// The list of functions has two fields for each: its address, and the offset of its record. One more address
    /// marks the end of Go's text. The result has all the room up to the next function.
    fn function(&self, pointers: &Pointers<'_>, index: usize, text: ElfAddr) -> Option<Function> {
        let start = text.plus(self.list_field(pointers, 2 * index)?);
        let offset = usize::try_from(self.list_field(pointers, 2 * index + 1)?).ok()?;
        let end = text.plus(self.list_field(pointers, 2 * index + 2)?);
        // A record starts by repeating the address.
        let record_at = offset.checked_add(self.header.functions_at + self.field_size())?;
        if end < start || record_at >= self.bytes.len() {
            return None;
        }
        let name = self.u32_at(record_at + NAME_AT)?;
        self.bytes.get(self.header.names_at + name as usize)?;
        Some(Function {
            span: Span { start, end },
            name,
            record_at,
        })
    }

    fn field_size(&self) -> usize {
        match self.layout() {
            Layout::Go116 => self.word_size,
            Layout::Go118 | Layout::Go120 => 4,
        }
    }

    fn list_field(&self, pointers: &Pointers<'_>, index: usize) -> Option<u64> {
        let at = self.header.functions_at + index * self.field_size();
        match self.layout() {
            Layout::Go116 => self.pointer_at(pointers, at),
            Layout::Go118 | Layout::Go120 => self.u32_at(at).map(u64::from),
        }
    }

    fn pointer_at(&self, pointers: &Pointers<'_>, at: usize) -> Option<u64> {
        pointers.decode(self.addr.plus(at as u64), self.bytes.get(at..)?)
    }

    fn u32_at(&self, at: usize) -> Option<u32> {
        self.u32(self.bytes.get(at..)?)
    }

    /// The number at the start of `bytes`, in the table's byte order.
    pub fn u32(&self, bytes: &[u8]) -> Option<u32> {
        Some(self.endian.read_u32(*bytes.first_chunk()?))
    }

    fn string_at(&self, at: usize, max_len: usize) -> &[u8] {
        let rest = self.bytes.get(at..).unwrap_or_default();
        until_nul(&rest[..rest.len().min(max_len)])
    }

    pub fn layout(&self) -> Layout {
        self.header.layout
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The addresses that are surely the table's, which are those before its list of functions.
    pub fn known_extent(&self) -> Span<ElfAddr> {
        Span::sized(self.addr, self.header.functions_at as u64)
    }

    /// Whether the function is the first on its stack, or writes the stack pointer. Go 1.16 does not say.
    pub fn starts_or_switches_stack(&self, function: &Function) -> bool {
        const TOP_FRAME: u8 = 1;
        const WRITES_STACK_POINTER: u8 = 2;
        let flags_at = function.record_at + self.layout().fixed_fields_size() - 3;
        let flags = self.bytes.get(flags_at);
        flags.is_some_and(|flags| flags & (TOP_FRAME | WRITES_STACK_POINTER) != 0)
    }

    pub fn name(&self, offset: u32) -> &[u8] {
        self.string_at(self.header.names_at + offset as usize, limits::NAME)
    }

    /// Whether a name starts at this offset.
    pub fn is_name(&self, offset: u32) -> bool {
        let at = self.header.names_at + offset as usize;
        let has_text = self.bytes.get(at).is_some_and(|&byte| byte != 0);
        has_text && (offset == 0 || self.bytes[at - 1] == 0)
    }

    /// The offset of a file's path, for [`Self::path`]. Each compilation unit numbers its files itself.
    pub fn file(&self, function: &Function, number: i32) -> Option<u32> {
        let first = self.u32_at(function.record_at + UNIT_AT)?;
        let index = first.checked_add(number.try_into().ok()?)?;
        let offset = self.u32_at(self.header.units_at + 4 * index as usize)?;
        match self.bytes.get(self.header.paths_at + offset as usize)? {
            0 => None,
            _ => Some(offset),
        }
    }

    pub fn path(&self, offset: u32) -> &[u8] {
        self.string_at(self.header.paths_at + offset as usize, MAX_PATH_LEN)
    }

    /// Fills `runs` with one of a function's lists, or empties it if there is no such list. `None` if it is damaged.
    pub fn list(
        &self,
        function: &Function,
        kind: ListOf,
        budget: &mut usize,
        runs: &mut Vec<Run>,
    ) -> Option<()> {
        runs.clear();
        let field = match kind {
            ListOf::StackDepths => STACK_DEPTHS_AT,
            ListOf::Files => FILES_AT,
            ListOf::Lines => LINES_AT,
            ListOf::InlinedCalls if self.list_count(function)? <= INLINED_CALLS_LIST => {
                return Some(());
            }
            ListOf::InlinedCalls => self.layout().fixed_fields_size() + 4 * INLINED_CALLS_LIST,
        };
        let offset = self.u32_at(function.record_at + field)? as usize;
        if offset == 0 {
            return Some(());
        }
        let bytes = self.bytes.get(self.header.pc_values_at + offset..)?;
        pc_values::decode(bytes, self.header.quantum, budget, runs)
    }

    fn list_count(&self, function: &Function) -> Option<usize> {
        Some(self.u32_at(function.record_at + LIST_COUNT_AT)? as usize)
    }

    /// The address of each function's inline tree, in the order of [`Self::functions`].
    pub fn inline_trees(&self, pointers: &Pointers<'_>) -> Vec<Option<ElfAddr>> {
        // From Go 1.18 on, a record's pointers are offsets from an address in the module data (`gofunc`).
        let base = match self.layout() {
            Layout::Go116 => None,
            Layout::Go118 => self.module_word(pointers, 38),
            Layout::Go120 => self.module_word(pointers, 40),
        };
        self.functions
            .iter()
            .map(|function| self.inline_tree(pointers, function, base))
            .collect()
    }

    fn inline_tree(
        &self,
        pointers: &Pointers<'_>,
        function: &Function,
        base: Option<ElfAddr>,
    ) -> Option<ElfAddr> {
        let lists_at = function.record_at + self.layout().fixed_fields_size();
        if usize::from(*self.bytes.get(lists_at - 1)?) <= INLINE_TREE_POINTER {
            return None;
        }
        let lists_end = lists_at + 4 * self.list_count(function)?;
        let size = self.field_size();
        let at = lists_end.next_multiple_of(size) + INLINE_TREE_POINTER * size;
        if self.layout() == Layout::Go116 {
            return self.pointer_at(pointers, at).map(ElfAddr);
        }
        match self.u32_at(at)? {
            u32::MAX => None,
            offset => Some(base?.plus(offset.into())),
        }
    }
}

/// Go's linker leaves sections of its own. A file that has lost its section headers could be anything.
fn may_be_go(elf: &Elf) -> bool {
    let is_marked = elf
        .sections
        .iter()
        .any(|section| matches!(&*section.name, ".go.buildinfo" | ".note.go.buildid"));
    is_marked || elf.section(".text").is_none()
}

/// The address of the runtime's module data, which starts with pointers to the table at `table` and to its names.
fn module_data(pointers: &Pointers<'_>, table: ElfAddr, header: &Header) -> Option<ElfAddr> {
    let names = table.plus(header.names_at as u64);
    let word_size = pointers.elf.word_size() as u64;
    let is_module = |slot: &ElfAddr| pointers.read(slot.plus(word_size)) == Some(names.0);

    let writable = pointers.elf.loads().filter(|segment| segment.is_writable());
    for segment in writable.take(MAX_SEGMENTS_SEARCHED) {
        let slots = slots_with(pointers.elf, segment, table);
        if let Some(found) = slots.into_iter().find(is_module) {
            return Some(found);
        }
    }
    let relocated = pointers.relocated().iter();
    let to_table = relocated.filter(|(_, target)| **target == table.0);
    to_table
        .map(|(slot, _)| *slot)
        .take(MAX_POINTERS_TRIED)
        .find(is_module)
}

/// The first words of a segment that hold `target`.
fn slots_with(elf: &Elf, segment: &Segment, target: ElfAddr) -> Vec<ElfAddr> {
    let bytes = elf.blob.read(segment.offset.0, segment.file_size);
    let word_size = elf.word_size();
    let bytes = bytes.unwrap_or_default();
    let words = bytes.chunks_exact(word_size).enumerate();
    words
        .filter(|(_, word)| elf.word(word) == Some(target.0))
        .map(|(index, _)| segment.addr.plus((index * word_size) as u64))
        .take(MAX_POINTERS_TRIED)
        .collect()
}
