//! Node's memory, and the log of its walks.

use super::jit::{log_of_walks, read_page};
use crate::runtimes::v8::{CHUNK_SIZE, Exports, LOG_NAME, Walker};

/// Where the image of the memory is. It is one chunk of code, and has all the rest of the heap in it too.
pub(super) const BASE: u64 = CHUNK_SIZE;

/// What Node 24 exports, of all that a walk needs.
const CONSTANTS: &str = "
    TaggedSize 8  FirstNonstringType 128  CodeKindFieldMask 15  CodeKindBaseline 10  OneByteStringTag 8
    StringRepresentationMask 7  SeqStringTag 0  ConsStringTag 1  ExternalStringTag 2  SlicedStringTag 3  ThinStringTag 5
    DeoptimizationDataOptimizationIdIndex 6  DeoptimizationDataWrappedSharedFunctionInfoIndex 7
    scopeinfo_idx_ncontextlocals 2  scopeinfo_idx_first_vars 5
    class_Map__instance_type__ 12  class_FixedArrayBase__length__ 8  class_FixedArray__data__ 16
    class_InstructionStream__instruction_start__ 32  class_Code__instruction_stream__ 32
    class_Code__instruction_start__ 40  class_Code__flags__ 52  class_Code__instruction_size__ 56
    class_SharedFunctionInfoWrapper__shared_info__ 8  class_SharedFunctionInfo__name_or_scope_info__ 24
    class_SharedFunctionInfo__script__ 40  class_SharedFunctionInfo__flags__ 56
    class_Script__source__ 8  class_Script__name__ 16  class_Script__line_ends__ 56
    class_Script__wasm_weak_instance_list__ 88
    class_String__length__ 12  class_SeqOneByteString__chars__ 16  class_ExternalString__resource__ 16
    class_ConsString__first__ 16  class_ConsString__second__ 24  class_ThinString__actual__ 16
    class_SlicedString__parent__ 16  class_SlicedString__offset__ 24
    type___SCRIPT_TYPE 167  type___CODE_TYPE 187  type___INSTRUCTION_STREAM_TYPE 192
    type___PROTECTED_FIXED_ARRAY_TYPE 193  type___WEAK_FIXED_ARRAY_TYPE 256  type___MAP_TYPE 272
    type___SCOPE_INFO_TYPE 280  type___SHARED_FUNCTION_INFO_TYPE 282  type___WEAK_ARRAY_LIST_TYPE 295";

pub(super) fn exports() -> Exports {
    let words: Vec<_> = CONSTANTS.split_whitespace().collect();
    let mut exports = Exports {
        version: [13, 6],
        ..Exports::default()
    };
    for [name, value] in words.as_chunks().0 {
        let value = value.parse().expect("each name is followed by a number");
        exports.constants.insert((*name).into(), value);
    }
    exports
}

pub(super) fn walker() -> Walker {
    Walker::new(&exports()).expect("the constants are complete")
}

/// What a walk adds to the log.
pub(super) fn walk(walker: &mut Walker, image: &[u8]) -> Option<String> {
    let read = |addr: u64, page: &mut [u8]| read_page(image, addr.wrapping_sub(BASE), page);
    walker.walk(&read, &[BASE])
}

/// Walks the image twice, and then once more without its last quarter.
pub(super) fn memory(bytes: &[u8]) {
    let mut walker = walker();
    let Some(mut text) = walk(&mut walker, bytes) else {
        return;
    };
    text.extend(walk(&mut walker, bytes));
    text.extend(walk(&mut walker, &bytes[..bytes.len() / 4 * 3]));
    // A name cannot forge a line.
    for line in text.lines().skip(1) {
        assert!(line.starts_with(['+', '-', '=', '~', 'x']) && !line.contains('\r'));
    }
    log(text.as_bytes());
}

pub(super) fn log(bytes: &[u8]) {
    log_of_walks(LOG_NAME, bytes);
}
