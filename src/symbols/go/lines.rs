//! Source lines and inlined calls, from Go's function table.
//!
//! Three lists give each instruction its file, its line and the inlined call that it is part of. The function's inline
//! tree gives each call's name, and an instruction whose own file, line and call are those of the call site.

use super::pc_values::Run;
use super::pointers::Pointers;
use super::table::{Function, Layout, ListOf, Pclntab};
use crate::base::addr::{Address, ElfAddr, containing};
use crate::base::text::printable;
use crate::base::{limits, log};
use crate::symbols::elf::Elf;
use crate::symbols::frame::Frame;
use std::collections::BTreeMap;

/// Nothing says where the last inline tree ends. Go's runtime allows it a million calls, of up to 20 bytes.
const MAX_TREE_SIZE: u64 = 20 << 20;
/// How many inline trees must be sound before any is believed.
const TREES_CHECKED: usize = 32;
/// The bytes that may be read from any table, however small it is.
const BASE_BUDGET: usize = 1 << 20;

/// A place in the source.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Position {
    /// The offset of the file's path in the table.
    pub file: u32,
    pub line: u32,
    /// The inlined call that it is in, as an index into [`FunctionLines::calls`].
    pub call: Option<u32>,
}

/// The code that came from one position. Its bounds count from the start of the function.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub start: u32,
    pub end: u32,
    pub position: Position,
}

#[derive(Clone, Copy)]
pub(super) struct InlinedCall {
    /// The offset of the called function's name in the table.
    pub name: u32,
    pub site: Position,
    /// How many inlined calls are around it.
    pub depth: usize,
}

#[derive(Default)]
pub(super) struct FunctionLines {
    /// In order. Code whose position is not known has no row.
    pub rows: Vec<Row>,
    /// Each comes after the call that it is in.
    pub calls: Vec<InlinedCall>,
}

impl FunctionLines {
    /// For each call, the file of the function that it calls.
    pub fn files_of_calls(&self) -> Vec<u32> {
        let mut files: Vec<u32> = self.calls.iter().map(|call| call.site.file).collect();
        for row in &self.rows {
            if let Some(call) = row.position.call {
                files[call as usize] = row.position.file;
            }
        }
        files
    }
}

/// The part of a program's data that has the inline trees.
#[derive(Default)]
struct InlineTrees {
    bytes: Vec<u8>,
    /// Where each function's tree starts in `bytes`.
    starts: Vec<Option<usize>>,
}

impl InlineTrees {
    fn read(elf: &Elf, addresses: &[Option<ElfAddr>]) -> Option<Self> {
        let first = *addresses.iter().flatten().min()?;
        let last = *addresses.iter().flatten().max()?;
        let bytes = elf.read_at(first, last.since(first).saturating_add(MAX_TREE_SIZE))?;
        let starts = addresses
            .iter()
            .map(|&addr| Some(addr?.since(first) as usize))
            .collect();
        Some(Self { bytes, starts })
    }

    fn of_function(&self, index: usize) -> Option<&[u8]> {
        self.bytes.get((*self.starts.get(index)?)?..)
    }
}

/// A Go program's source lines. All uses share one budget.
pub(in crate::symbols) struct GoLines {
    pub(super) table: Pclntab,
    trees: InlineTrees,
    /// Functions can share their lists and trees, so a small table could otherwise ask for any amount of work.
    budget: usize,
    /// The functions that have been looked up, by their index.
    decoded: BTreeMap<usize, FunctionLines>,
}

impl GoLines {
    pub fn load(elf: &Elf) -> Option<Self> {
        let pointers = Pointers::new(elf);
        let table = Pclntab::find(&pointers)?;
        let trees = InlineTrees::read(elf, &table.inline_trees(&pointers)).unwrap_or_default();
        if elf.blob.was_rewritten() {
            return None;
        }
        let mut lines = Self {
            budget: BASE_BUDGET + 4 * table.size(),
            table,
            trees,
            decoded: BTreeMap::new(),
        };
        if !lines.are_trees_sound() {
            lines.trees = InlineTrees::default();
        }
        Some(lines)
    }

    /// Go changes its module data without changing the table's magic number. Where a version has moved the address that
    /// the trees are found by, other data stands in their place, and some of it could pass for a call.
    fn are_trees_sound(&mut self) -> bool {
        let starts = &self.trees.starts;
        let with_tree = (0..starts.len()).filter(|&index| starts[index].is_some());
        let checked: Vec<usize> = with_tree.take(TREES_CHECKED).collect();
        checked.into_iter().all(|index| {
            let rows = self.rows(index).unwrap_or_default();
            self.calls(index, &rows).is_some()
        })
    }

    /// Takes the cost of some work, counted in bytes, from the budget. `None` if that is used up.
    pub(super) fn charge(&mut self, cost: usize) -> Option<()> {
        self.budget = self.budget.saturating_sub(cost);
        if self.is_exhausted() { None } else { Some(()) }
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.budget == 0
    }

    /// The lines of the function at `index`. It has none if they are damaged.
    pub(super) fn of_function(&mut self, index: usize) -> FunctionLines {
        let mut rows = self.rows(index).unwrap_or_default();
        let Some(calls) = self.calls(index, &rows) else {
            // An inlined function's line would be taken for a line of the function around it.
            rows.retain(|row| row.position.call.is_none());
            return FunctionLines {
                rows,
                calls: Vec::new(),
            };
        };
        FunctionLines { rows, calls }
    }

    fn list(&mut self, function: &Function, kind: ListOf) -> Option<Vec<Run>> {
        let mut runs = Vec::new();
        self.table
            .list(function, kind, &mut self.budget, &mut runs)?;
        Some(runs)
    }

    /// Starts a row wherever one of the three lists changes its value.
    fn rows(&mut self, index: usize) -> Option<Vec<Row>> {
        let function = self.table.functions[index];
        let length = u32::try_from(function.span.len()).ok()?;
        let files = self.list(&function, ListOf::Files)?;
        let lines = self.list(&function, ListOf::Lines)?;
        let mut calls = self.list(&function, ListOf::InlinedCalls)?;
        if calls.is_empty() {
            calls.push(Run {
                end: length,
                value: -1,
            });
        }

        let mut rows = Vec::with_capacity(lines.len() + calls.len());
        let mut lists = [&files[..], &lines, &calls];
        let mut start = 0;
        while start < length
            && let [[file, ..], [line, ..], [call, ..]] = lists
        {
            let end = length.min(file.end).min(line.end).min(call.end);
            if let Some(file) = self.table.file(&function, file.value)
                && let Ok(line @ 1..) = u32::try_from(line.value)
            {
                let call = u32::try_from(call.value).ok();
                let position = Position { file, line, call };
                rows.push(Row {
                    start,
                    end,
                    position,
                });
            }
            for list in &mut lists {
                if list[0].end == end {
                    *list = &list[1..];
                }
            }
            start = end;
        }
        Some(rows)
    }

    /// The calls that `rows` refer to. `None` if one of them is not sound.
    fn calls(&mut self, index: usize, rows: &[Row]) -> Option<Vec<InlinedCall>> {
        let Some(last) = rows.iter().filter_map(|row| row.position.call).max() else {
            return Some(Vec::new());
        };
        // Where an entry of the tree has the name's offset, which the call site's follows, and the size of an entry.
        let (name_at, entry_size) = match self.table.layout() {
            Layout::Go116 | Layout::Go118 => (12, 20),
            Layout::Go120 => (4, 16),
        };
        let count = last as usize + 1;
        let size = self
            .trees
            .of_function(index)?
            .get(..count * entry_size)?
            .len();
        self.charge(count)?;

        let mut calls = Vec::<InlinedCall>::with_capacity(count);
        for entry in self.trees.of_function(index)?[..size].chunks_exact(entry_size) {
            let name = self.table.u32(&entry[name_at..])?;
            let site = position_at(rows, self.table.u32(&entry[name_at + 4..])?)?;
            let depth = match site.call {
                Some(outer) => calls.get(outer as usize)?.depth + 1,
                None => 0,
            };
            if depth >= limits::FRAMES || !self.table.is_name(name) {
                return None;
            }
            calls.push(InlinedCall { name, site, depth });
        }
        Some(calls)
    }

    /// The frames at `addr`, innermost call first.
    pub fn frames(&mut self, addr: ElfAddr) -> Vec<Frame> {
        let functions = &self.table.functions;
        let Some(&function) = containing(functions, addr, |function| function.span) else {
            return Vec::new();
        };
        let index = functions.partition_point(|other| other.span.end <= addr);
        if !self.decoded.contains_key(&index) && !self.is_exhausted() {
            let lines = self.of_function(index);
            self.decoded.insert(index, lines);
            self.warn_if_exhausted();
        }
        self.frames_in(index, &function, addr).unwrap_or_default()
    }

    fn frames_in(&self, index: usize, function: &Function, addr: ElfAddr) -> Option<Vec<Frame>> {
        let lines = self.decoded.get(&index)?;
        let offset = addr.since(function.span.start).try_into().ok()?;
        let mut position = position_at(&lines.rows, offset)?;
        let mut frames = Vec::new();
        let mut text_size = 0;
        while let Some(call) = position.call {
            let call = lines.calls.get(call as usize)?;
            let frame = self.frame(call.name, position);
            text_size += frame.text_size();
            if text_size > Frame::MAX_TEXT {
                return None;
            }
            frames.push(frame);
            position = call.site;
        }
        frames.push(self.frame(function.name, position));
        Some(frames)
    }

    fn frame(&self, name: u32, position: Position) -> Frame {
        Frame {
            function: printable(self.table.name(name)).into_owned(),
            file: Some(printable(self.table.path(position.file)).into_owned()),
            line: Some(position.line),
            inlined: position.call.is_some(),
        }
    }

    pub(super) fn warn_if_exhausted(&self) {
        if self.is_exhausted() {
            log::warn(
                "a Go binary's source lines are damaged or too costly to read, so only a part of them is used",
            );
        }
    }
}

fn position_at(rows: &[Row], offset: u32) -> Option<Position> {
    let row = rows.get(rows.partition_point(|row| row.end <= offset))?;
    if row.start > offset {
        return None;
    }
    Some(row.position)
}
