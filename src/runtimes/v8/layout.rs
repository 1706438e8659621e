//! Where this V8 keeps the fields that a walk reads.
//!
//! Most offsets are exported. The others are known for each [`Release`], and a walk checks them each time it uses them:
//! an object must have the type that is expected there, and must point back to where it was reached from.

use super::exports::Exports;

pub(super) const WORD: u64 = 8;

/// Where a chunk of memory has the address of the heap that owns it.
#[derive(Clone, Copy)]
pub(super) enum HeapPointer {
    InHeader(u64),
    /// The header's second word points to the chunk's metadata.
    InMetadata(u64),
}

/// What a version of V8 does not export.
#[derive(Clone, Copy)]
pub(super) struct Release {
    version: [u32; 2],
    pub heap_pointer: HeapPointer,
    /// The unit of a free block's size, in bytes.
    pub free_size_unit: u64,
    pub regexp_kind: u64,
    /// The flag of code that is specialized to one closure, if V8's own map shows that.
    pub specialized_flag: u64,
    /// Whether V8's own map shows that code was compiled for on-stack replacement.
    pub shows_osr: bool,
}

/// `tests/node-versions` checks each of these against Node's own map.
const RELEASES: [Release; 5] = [
    // Node 20
    Release {
        version: [11, 3],
        heap_pointer: HeapPointer::InHeader(16),
        free_size_unit: 1,
        regexp_kind: 3,
        specialized_flag: 0,
        shows_osr: false,
    },
    // Node 22
    Release {
        version: [12, 4],
        heap_pointer: HeapPointer::InMetadata(24),
        free_size_unit: 1,
        regexp_kind: 3,
        specialized_flag: 0,
        shows_osr: false,
    },
    // Node 24
    Release {
        version: [13, 6],
        heap_pointer: HeapPointer::InMetadata(64),
        free_size_unit: WORD,
        regexp_kind: 3,
        specialized_flag: 1 << 5,
        shows_osr: false,
    },
    // Node 25
    Release {
        version: [14, 1],
        heap_pointer: HeapPointer::InMetadata(64),
        free_size_unit: WORD,
        regexp_kind: 3,
        specialized_flag: 1 << 5,
        shows_osr: false,
    },
    // Node 26
    Release {
        version: [14, 6],
        heap_pointer: HeapPointer::InMetadata(64),
        free_size_unit: WORD,
        regexp_kind: 4,
        specialized_flag: 1 << 6,
        shows_osr: true,
    },
];

/// The instance types of the objects that a walk meets.
pub(super) struct Types {
    pub map: u64,
    pub code: u64,
    pub stream: u64,
    pub function: u64,
    pub scope: u64,
    pub script: u64,
    pub weak_list: u64,
    pub weak_array: u64,
    pub first_nonstring: u64,
    /// The kinds of array that deoptimization data has been, in one version or another.
    pub deoptimization_data: Vec<u64>,
    /// The types that are known not to be free memory. From Node 24 on, that type itself is not exported.
    pub occupied: Vec<u64>,
}

/// The fields of a `Code`, which describes the machine code in an `InstructionStream`.
pub(super) struct CodeFields {
    /// The size of a stream's header, which its instructions follow.
    pub stream_header: u64,
    pub stream: u64,
    pub start: u64,
    pub size: u64,
    pub flags: u64,
    pub kind_mask: u64,
    pub baseline_kind: u64,
    pub deoptimization_data: u64,
    /// These two are indexes into the deoptimization data.
    pub optimization_id: u64,
    pub function: u64,
    /// Where the function is in the object at that index, if that is only a wrapper.
    pub wrapped_function: Option<u64>,
}

/// The fields of a `SharedFunctionInfo`, which is a function of the source, and of its `ScopeInfo`.
pub(super) struct FunctionFields {
    /// Its bytecode, or its baseline code.
    pub data: u64,
    pub scope: u64,
    pub script: u64,
    /// Its index among the functions of its script.
    pub index: u64,
    pub scope_local_count: u64,
    pub scope_variables: u64,
}

pub(super) struct ScriptFields {
    pub source: u64,
    pub name: u64,
    pub line_offset: u64,
    pub column_offset: u64,
    pub id: u64,
    pub functions: u64,
}

pub(super) struct StringFields {
    pub length: u64,
    pub characters: u64,
    pub external_characters: u64,
    pub first: u64,
    pub second: u64,
    pub actual: u64,
    pub parent: u64,
    pub offset: u64,
    /// The rest are bits of a string's instance type.
    pub one_byte_tag: u64,
    pub shape_mask: u64,
    pub sequential_tag: u64,
    pub external_tag: u64,
    pub cons_tag: u64,
    pub thin_tag: u64,
    pub sliced_tag: u64,
}

pub(super) struct Layout {
    pub release: Release,
    pub instance_type: u64,
    pub array_length: u64,
    pub array_data: u64,
    pub types: Types,
    pub code: CodeFields,
    pub function: FunctionFields,
    pub script: ScriptFields,
    pub string: StringFields,
}

impl Layout {
    /// The error says why this V8 cannot be read.
    pub fn new(exports: &Exports) -> Result<Self, String> {
        let Some(&release) = RELEASES.iter().find(|it| it.version == exports.version) else {
            let [major, minor] = exports.version;
            return Err(format!("we do not know the layout of V8 {major}.{minor}"));
        };
        if exports.constant("TaggedSize") != Ok(WORD) {
            return Err("its V8 does not have pointers of 64 bits".into());
        }
        Self::of_release(release, exports)
            .map_err(|name| format!("its layout is not one that we know: it has no {name}"))
    }

    fn of_release(release: Release, exports: &Exports) -> Result<Self, String> {
        Ok(Self {
            release,
            instance_type: exports.field("Map__instance_type")?,
            array_length: exports.field("FixedArrayBase__length")?,
            array_data: exports.field("FixedArray__data")?,
            types: Types::new(exports)?,
            code: CodeFields::new(exports)?,
            function: FunctionFields::new(exports)?,
            script: ScriptFields::new(exports)?,
            string: StringFields::new(exports)?,
        })
    }
}

impl Types {
    fn new(exports: &Exports) -> Result<Self, String> {
        let arrays = [
            "FIXED_ARRAY_TYPE",
            "TRUSTED_FIXED_ARRAY_TYPE",
            "PROTECTED_FIXED_ARRAY_TYPE",
        ];
        let occupied = exports
            .types()
            .filter(|(name, _)| !name.ends_with("__FREE_SPACE_TYPE"));
        Ok(Self {
            map: exports.instance_type("MAP_TYPE")?,
            code: exports.instance_type("CODE_TYPE")?,
            stream: exports.instance_type("INSTRUCTION_STREAM_TYPE")?,
            function: exports.instance_type("SHARED_FUNCTION_INFO_TYPE")?,
            scope: exports.instance_type("SCOPE_INFO_TYPE")?,
            script: exports.instance_type("SCRIPT_TYPE")?,
            weak_list: exports.instance_type("WEAK_ARRAY_LIST_TYPE")?,
            weak_array: exports.instance_type("WEAK_FIXED_ARRAY_TYPE")?,
            first_nonstring: exports.constant("FirstNonstringType")?,
            deoptimization_data: arrays
                .iter()
                .flat_map(|name| exports.instance_type(name))
                .collect(),
            occupied: occupied.map(|(_, value)| value).collect(),
        })
    }
}

impl CodeFields {
    /// Node 20 exports only the last of the offsets, and later versions all but the last.
    fn new(exports: &Exports) -> Result<Self, String> {
        let function = exports
            .constant("DeoptimizationDataWrappedSharedFunctionInfoIndex")
            .or(exports.constant("DeoptimizationDataSharedFunctionInfoIndex"))?;
        Ok(Self {
            stream_header: exports.field("InstructionStream__instruction_start")?,
            stream: exports.field("Code__instruction_stream").unwrap_or(32),
            start: exports.field("Code__instruction_start").unwrap_or(40),
            flags: exports.field("Code__flags").unwrap_or(48),
            size: exports.field("Code__instruction_size").unwrap_or(56),
            deoptimization_data: exports.field("Code__deoptimization_data").unwrap_or(8),
            kind_mask: exports.constant("CodeKindFieldMask")?,
            baseline_kind: exports.constant("CodeKindBaseline")?,
            optimization_id: exports.constant("DeoptimizationDataOptimizationIdIndex")?,
            function,
            wrapped_function: exports.field("SharedFunctionInfoWrapper__shared_info").ok(),
        })
    }
}

impl FunctionFields {
    fn new(exports: &Exports) -> Result<Self, String> {
        let script = exports
            .field("SharedFunctionInfo__script_or_debug_info")
            .or(exports.field("SharedFunctionInfo__script"))?;
        Ok(Self {
            data: WORD,
            scope: exports.field("SharedFunctionInfo__name_or_scope_info")?,
            script,
            index: exports.field("SharedFunctionInfo__flags")? + 4,
            scope_local_count: WORD * (1 + exports.constant("scopeinfo_idx_ncontextlocals")?),
            scope_variables: WORD * (1 + exports.constant("scopeinfo_idx_first_vars")?),
        })
    }
}

impl ScriptFields {
    fn new(exports: &Exports) -> Result<Self, String> {
        let name = exports.field("Script__name")?;
        Ok(Self {
            source: exports.field("Script__source")?,
            name,
            line_offset: name + WORD,
            column_offset: name + 2 * WORD,
            id: exports.field("Script__line_ends")? + WORD,
            // A script of WebAssembly has that list in the place of its functions.
            functions: exports.field("Script__wasm_weak_instance_list")?,
        })
    }
}

impl StringFields {
    fn new(exports: &Exports) -> Result<Self, String> {
        Ok(Self {
            length: exports.field("String__length")?,
            characters: exports.field("SeqOneByteString__chars")?,
            external_characters: exports.field("ExternalString__resource")? + WORD,
            first: exports.field("ConsString__first")?,
            second: exports.field("ConsString__second")?,
            actual: exports.field("ThinString__actual")?,
            parent: exports.field("SlicedString__parent")?,
            offset: exports.field("SlicedString__offset")?,
            one_byte_tag: exports.constant("OneByteStringTag")?,
            shape_mask: exports.constant("StringRepresentationMask")?,
            sequential_tag: exports.constant("SeqStringTag")?,
            external_tag: exports.constant("ExternalStringTag")?,
            cons_tag: exports.constant("ConsStringTag")?,
            thin_tag: exports.constant("ThinStringTag")?,
            sliced_tag: exports.constant("SlicedStringTag")?,
        })
    }
}
