//! Spells the name of some code as V8's own map does, such as `JS:*parse /app/index.js:12:15`.

use super::code::{Code, Compiler, Function};
use super::heap::{Heap, Object};
use super::layout::WORD;
use crate::base::text::printable;
use rustc_hash::FxHashMap;
use std::fmt::Write;

/// Finding a pattern would take a search of the whole heap, so each regular expression has this name.
pub(super) const REGEXP: &str = "RegExp";
/// The name of a function or a script is cut after this many characters.
const MAX_NAME_LENGTH: u64 = 2048;
/// A scope with this many variables, or more, has their names in a table of their own.
const MOST_INLINE_NAMES: u64 = 75;
/// How many characters of source one walk may read.
const MAX_SOURCE_LENGTH: u64 = 256 << 20;
/// How many lines are remembered, in all the scripts of a process.
const MAX_LINES: usize = 8 << 20;

/// A script, by the ID of its isolate and its own.
pub(super) type ScriptId = (u64, u64);

/// Where the lines start in each script that has code. A script's list is empty if its source cannot be read.
#[derive(Default)]
pub(super) struct Lines {
    starts: FxHashMap<ScriptId, Vec<u32>>,
    total: usize,
    /// How many characters have been read in this walk.
    read: u64,
}

/// Collects the places at which lines start, from one character after another.
struct LineFinder {
    starts: Vec<u32>,
    position: u32,
    previous: u16,
    limit: usize,
}

impl LineFinder {
    fn new(limit: usize) -> Self {
        Self {
            starts: vec![0],
            position: 0,
            previous: 0,
            limit,
        }
    }

    #[inline]
    fn add(&mut self, unit: u16) {
        const LINE_FEED: u16 = 0x0a;
        const RETURN: u16 = 0x0d;
        self.position += 1;
        if matches!(unit, LINE_FEED | RETURN | 0x2028 | 0x2029) && self.starts.len() <= self.limit {
            if unit == LINE_FEED && self.previous == RETURN {
                self.starts.pop();
            }
            self.starts.push(self.position);
        }
        self.previous = unit;
    }
}

impl Lines {
    /// Ends a walk, and forgets the scripts that have no code any more.
    pub fn retain(&mut self, has_code: impl Fn(&ScriptId) -> bool) {
        self.starts.retain(|script, _| has_code(script));
        self.total = self.starts.values().map(Vec::len).sum();
        self.read = 0;
    }

    /// `None` if the source has to wait for the next walk.
    fn of(&mut self, heap: &mut Heap<'_>, id: ScriptId, script: Object) -> Option<&[u32]> {
        if !self.starts.contains_key(&id) {
            let starts = self.find(heap, script)?;
            self.total += starts.len();
            self.starts.insert(id, starts);
        }
        Some(&self.starts[&id])
    }

    fn find(&mut self, heap: &mut Heap<'_>, script: Object) -> Option<Vec<u32>> {
        let offset = heap.layout.script.source;
        let source = heap.field(script, offset)?;
        let len = heap.string_length(source).unwrap_or(u64::MAX);
        if len > MAX_SOURCE_LENGTH {
            return Some(Vec::new());
        }
        if self.read + len > MAX_SOURCE_LENGTH {
            return None;
        }
        self.read += len;
        let mut finder = LineFinder::new(MAX_LINES.saturating_sub(self.total));
        let was_read = heap.read_string(source, len, |unit| finder.add(unit));
        // A minor collection may have moved the source while it was read.
        heap.memory.forget(script.0.wrapping_add(offset));
        if heap.field(script, offset)? != source {
            return None;
        }
        if was_read.is_none() || finder.starts.len() > finder.limit {
            return Some(Vec::new());
        }
        Some(finder.starts)
    }
}

/// What the source says of a function.
#[derive(Default)]
struct Declaration {
    name: String,
    /// Where it starts in its script, in characters.
    position: u64,
}

/// A `ScopeInfo` ends like this. From Node 24 on, the positions come before the variables.
///
/// ```text
/// | the variables' names | their details | name | its slot | inferred name | start position | end position |
/// ```
fn declaration_of(heap: &mut Heap<'_>, function: &Function) -> Option<Declaration> {
    if function.index == 0 {
        return Some(Declaration::default());
    }
    let layout = heap.layout;
    let fields = &layout.function;
    let scope = heap.typed_field(function.object, fields.scope, layout.types.scope)?;
    let locals = heap.count(scope, fields.scope_local_count)?;
    let names = if locals < MOST_INLINE_NAMES {
        locals
    } else {
        1
    };
    let name_at = fields.scope_variables + WORD * (names + locals);
    let inferred_name_at = name_at + 2 * WORD;
    let mut position_at = fields.scope_local_count + WORD;
    if position_at == fields.scope_variables {
        position_at = inferred_name_at + WORD;
    }

    // These show that the fields are where they are taken to be.
    heap.integer(scope, name_at + WORD)?;
    heap.field(scope, inferred_name_at)?;
    let position = heap.count(scope, position_at)?;
    if heap.count(scope, position_at + WORD)? < position {
        return None;
    }

    let mut name = heap.text_in(scope, name_at, MAX_NAME_LENGTH)?;
    if name.is_empty() {
        name = heap.text_in(scope, inferred_name_at, MAX_NAME_LENGTH)?;
    }
    Some(Declaration { name, position })
}

/// The signs before a function's name, which say how it was compiled.
fn signs_of(heap: &mut Heap<'_>, code: &Code) -> Option<String> {
    let mut signs = String::new();
    if code.compiler == Compiler::Baseline {
        return Some("^".into());
    }
    if heap.layout.release.shows_osr && code.is_osr(heap)? {
        signs.push('o');
    }
    signs.push(match code.compiler {
        Compiler::Maglev => '+',
        _ => '*',
    });
    if code.is_specialized {
        signs.push('\'');
    }
    Some(signs)
}

/// The name of a function's code. It has no line and column if the script's source cannot be read.
pub(super) fn name_of(
    heap: &mut Heap<'_>,
    lines: &mut Lines,
    isolate: u64,
    code: &Code,
    function: &Function,
) -> Option<String> {
    let fields = &heap.layout.script;
    let signs = signs_of(heap, code)?;
    let Declaration { name, position } = declaration_of(heap, function)?;
    let script = heap.text_in(function.script, fields.name, MAX_NAME_LENGTH)?;
    let mut text = format!("JS:{signs}{name} {script}");

    let starts = lines.of(heap, (isolate, function.script_id), function.script)?;
    let lines_begun = starts.partition_point(|&start| u64::from(start) <= position);
    if let Some(&line_start) = starts[..lines_begun].last() {
        // A script may be a part of a larger file.
        let line_offset = heap.integer(function.script, fields.line_offset)?;
        let line = lines_begun as i64 + i64::from(line_offset);
        let mut column = position as i64 - i64::from(line_start) + 1;
        if lines_begun == 1 {
            column += i64::from(heap.integer(function.script, fields.column_offset)?);
        }
        _ = write!(text, ":{line}:{column}");
    }
    Some(printable(text.as_bytes()).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_end_as_in_javascript() {
        let mut finder = LineFinder::new(100);
        for unit in "a\nb\r\nc\rd\u{2028}\n".encode_utf16() {
            finder.add(unit);
        }
        assert_eq!(finder.starts, [0, 2, 5, 7, 9, 10]);
    }
}
