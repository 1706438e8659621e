//! Go's function table (pclntab), which stripping leaves in place. docs/architecture.md has its layout.
//!
//! | Module | Job |
//! |---|---|
//! | [`table`] | Finds the table, and reads each function's bounds and name |
//! | [`pointers`] | Reads the pointers in and around it |
//! | [`pc_values`] | Decodes the lists that give a value for each instruction of a function |
//! | [`lines`] | Makes source lines and inlined calls of those lists |
//! | [`dwarf`] | Writes them as DWARF, for stock perf |
//! | [`unwind`] | Writes unwind tables, for stock perf |

pub(super) mod dwarf;
pub(super) mod lines;
mod pc_values;
mod pointers;
mod table;
pub(super) mod unwind;

use super::source::{ElfFunction, Inputs, NameSource};
use pointers::Pointers;
use table::Pclntab;

pub(super) fn functions(inputs: &Inputs<'_>) -> Vec<ElfFunction<'static>> {
    let Some(table) = Pclntab::find(&Pointers::new(inputs.elf)) else {
        return Vec::new();
    };
    let functions = table.functions.iter().map(|function| ElfFunction {
        span: function.span,
        name: table.name(function.name).to_vec().into(),
        source: NameSource::Pclntab,
    });
    functions.collect()
}
