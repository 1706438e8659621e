//! The code in an instruction stream, and the function that it was compiled from.

use super::chunk::Stream;
use super::heap::{Heap, Object};
use super::isolate::Isolate;
use super::layout::WORD;
use crate::base::addr::{ProcessAddr, Span};
use rustc_hash::{FxHashMap, FxHashSet};
use std::fmt;

/// In Node 20, a function that is being debugged has its script within this many words of a `DebugInfo`.
const DEBUG_INFO_WORDS: u64 = 4;

/// Which of V8's compilers made some code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Compiler {
    Baseline,
    Maglev,
    Turbofan,
    RegExp,
}

/// A `Code` whose stream is whole, and points back to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Code {
    pub object: Object,
    pub span: Span<ProcessAddr>,
    pub compiler: Compiler,
    pub is_specialized: bool,
}

/// Tells code from other code that its isolate has at the same addresses at another time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum CodeId {
    /// An isolate numbers its optimizations.
    Optimized(u64),
    /// A function has at most one piece of baseline code.
    Baseline {
        script: u64,
        function: u64,
    },
    RegExp(Object),
}

impl CodeId {
    /// How the ID of optimized code starts in a log.
    pub const OPTIMIZED: &str = "o";
}

impl fmt::Display for CodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Optimized(number) => write!(f, "{}{number:x}", Self::OPTIMIZED),
            Self::Baseline { script, function } => write!(f, "b{script:x}.{function:x}"),
            Self::RegExp(code) => write!(f, "r{:x}", code.0),
        }
    }
}

/// A `SharedFunctionInfo` that its script lists.
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub object: Object,
    pub script: Object,
    pub script_id: u64,
    /// Its place among the functions of its script. The script's top level is the first.
    pub index: u64,
}

impl Code {
    /// `None` if the stream is stale, or holds no JavaScript or regular expression.
    pub fn read(heap: &mut Heap<'_>, stream: Stream) -> Option<Self> {
        let layout = heap.layout;
        let fields = &layout.code;
        let object = stream.code;
        let start = stream.object.0.checked_add(fields.stream_header)?;
        if heap.type_of(object)? != layout.types.code
            || heap.field(object, fields.stream)? != stream.object
            || heap.word(object.0, fields.start)? != start
        {
            return None;
        }
        let span = Span::sized(ProcessAddr(start), heap.number(object.0, fields.size, 4)?);
        if span.is_empty() || span.end.0 > stream.limit {
            return None;
        }
        let flags = heap.number(object.0, fields.flags, 4)?;
        let kind = flags & fields.kind_mask;
        let compiler = match kind.checked_sub(fields.baseline_kind) {
            Some(0) => Compiler::Baseline,
            Some(1) => Compiler::Maglev,
            Some(2) => Compiler::Turbofan,
            None if kind == layout.release.regexp_kind => Compiler::RegExp,
            _ => return None,
        };
        Some(Self {
            object,
            span,
            compiler,
            is_specialized: flags & layout.release.specialized_flag != 0,
        })
    }

    /// `owner` is the function that has been seen to hold it, which only baseline code needs.
    pub fn id(&self, heap: &mut Heap<'_>, owner: Option<Object>) -> Option<CodeId> {
        match self.compiler {
            Compiler::RegExp => Some(CodeId::RegExp(self.object)),
            Compiler::Baseline => {
                let function = self.function(heap, owner)?;
                Some(CodeId::Baseline {
                    script: function.script_id,
                    function: function.index,
                })
            }
            Compiler::Maglev | Compiler::Turbofan => {
                let (data, offset) = self.element(heap, heap.layout.code.optimization_id)?;
                Some(CodeId::Optimized(heap.count(data, offset)?))
            }
        }
    }

    /// The function that it was compiled from. `owner` is as for [`Self::id`].
    pub fn function(&self, heap: &mut Heap<'_>, owner: Option<Object>) -> Option<Function> {
        let layout = heap.layout;
        if self.compiler == Compiler::Baseline {
            if heap.field(owner?, layout.function.data)? != self.object {
                return None;
            }
            return Function::read(heap, owner?);
        }
        let (data, offset) = self.element(heap, layout.code.function)?;
        let mut function = heap.field(data, offset)?;
        if let Some(offset) = layout.code.wrapped_function {
            function = heap.field(function, offset)?;
        }
        Function::read(heap, function)
    }

    /// Whether optimized code was compiled to take over a loop that was running.
    pub fn is_osr(&self, heap: &mut Heap<'_>) -> Option<bool> {
        // The offset of such an entry comes just before the optimization's number, and is -1 in other code.
        let index = heap.layout.code.optimization_id.checked_sub(1)?;
        let (data, offset) = self.element(heap, index)?;
        Some(heap.integer(data, offset)? >= 0)
    }

    /// The deoptimization data of optimized code, and the offset of one element in it.
    fn element(&self, heap: &mut Heap<'_>, index: u64) -> Option<(Object, u64)> {
        let layout = heap.layout;
        let data = heap.field(self.object, layout.code.deoptimization_data)?;
        let kind = heap.type_of(data)?;
        if !layout.types.deoptimization_data.contains(&kind) {
            return None;
        }
        Some((data, heap.element(data, index)?))
    }
}

impl Function {
    fn read(heap: &mut Heap<'_>, object: Object) -> Option<Self> {
        let layout = heap.layout;
        if heap.type_of(object)? != layout.types.function {
            return None;
        }
        let mut script = heap.field(object, layout.function.script)?;
        if heap.type_of(script)? != layout.types.script {
            let debug_info = script;
            script = (1..=DEBUG_INFO_WORDS)
                .find_map(|word| heap.typed_field(debug_info, WORD * word, layout.types.script))?;
        }
        let index = heap.number(object.0, layout.function.index, 4)?;
        let functions = functions_of(heap, script)?;
        let offset = heap.element(functions, index)?;
        if heap.field(functions, offset)? != object {
            return None;
        }
        Some(Self {
            object,
            script,
            script_id: heap.count(script, layout.script.id)?,
            index,
        })
    }
}

fn functions_of(heap: &mut Heap<'_>, script: Object) -> Option<Object> {
    let layout = heap.layout;
    heap.typed_field(script, layout.script.functions, layout.types.weak_array)
}

/// The function that holds each of these pieces of baseline code, as far as any does.
///
/// Baseline code does not point to its function, so this goes through the functions of every script, newest first.
pub(super) fn find_owners(
    heap: &mut Heap<'_>,
    isolate: &Isolate,
    wanted: &FxHashSet<Object>,
) -> FxHashMap<Object, Object> {
    let mut owners = FxHashMap::default();
    for script in isolate.scripts(heap).into_iter().rev() {
        if owners.len() == wanted.len() {
            break;
        }
        add_owners_in(heap, script, wanted, &mut owners);
    }
    owners
}

fn add_owners_in(
    heap: &mut Heap<'_>,
    script: Object,
    wanted: &FxHashSet<Object>,
    owners: &mut FxHashMap<Object, Object>,
) -> Option<()> {
    let layout = heap.layout;
    let functions = functions_of(heap, script)?;
    for index in 0..heap.array_length(functions)? {
        let item = heap.word(functions.0, layout.array_data + WORD * index)?;
        if let Some(function) = Object::of_word(item)
            && let Some(data) = heap.field(function, layout.function.data)
            && wanted.contains(&data)
        {
            owners.insert(data, function);
        }
    }
    Some(())
}
