//! The memory of a Node with one script, and code of each kind.

use crate::perfdata::{pair, words};
use crate::runtimes::v8::Walker;
use crate::testing::fuzzing::jit::read_page;
use crate::testing::fuzzing::v8::{BASE, exports, walk, walker};
use std::cell::Cell;
use std::collections::BTreeSet;

const ONE_BYTE_STRING: u32 = 8;
const CONS_STRING: u32 = 9;
const SCRIPT: u32 = 167;
const CODE: u32 = 187;
const STREAM: u32 = 192;
const DEOPTIMIZATION_DATA: u32 = 193;
const WRAPPER: u32 = 195;
const WEAK_ARRAY: u32 = 256;
const FREE_SPACE: u32 = 268;
const MAP: u32 = 272;
const SCOPE: u32 = 280;
const FUNCTION: u32 = 282;
const WEAK_LIST: u32 = 295;

const REGEXP: u32 = 3;
const BASELINE: u32 = 10;
const TURBOFAN: u32 = 12;

/// The chunk's header and its metadata come first.
const MAP_OF_MAPS: u64 = BASE + 96 + 1;
const INSTRUCTIONS: usize = 64;

fn smi(value: i32) -> u64 {
    pair(0, value as u32)
}

/// Memory that starts at `BASE`. An object is known by its tagged address.
#[derive(Default)]
pub(super) struct Process {
    pub bytes: Vec<u8>,
    stream_map: u64,
    free_map: u64,
    /// The address of the `Heap`'s counts.
    counts: u64,
    script: u64,
    /// The wrapper of the function that has optimized code, and that code's data and stream.
    wrapper: u64,
    data: u64,
    optimized: u64,
}

impl Process {
    pub fn new() -> Self {
        let mut process = Self::default();
        process.put(&[0, BASE + 16]);
        process.put(&[0; 10]);
        process.put(&[MAP_OF_MAPS, pair(0, MAP)]);
        process.stream_map = process.map(STREAM);
        process.free_map = process.map(FREE_SPACE);

        let source = process.string("//\nfunction f(){}\n a.g = function(){}");
        let parts = [process.string("a"), process.string("\n.js")];
        let name = process.object(CONS_STRING, &[pair(0, 5), parts[0], parts[1]]);
        let functions = process.object(WEAK_ARRAY, &[smi(3), 0, 0, 0]);
        let fields = [source, name, 0, 0, 0, 0, 0, smi(7), 0, 0, functions];
        process.script = process.object(SCRIPT, &fields);
        let named = process.function(1, ["f", ""], 13);
        let anonymous = process.function(2, ["", "a.g"], 33);
        process.set(functions, 24, named | 2);
        process.set(functions, 32, anonymous | 2);
        process.put_isolate();

        let (baseline, _) = process.code(BASELINE, 0);
        process.set(named, 8, baseline);
        process.wrapper = process.object(WRAPPER, &[anonymous]);
        let fields = [smi(8), 0, 0, 0, 0, 0, smi(-1), smi(5), process.wrapper];
        process.data = process.object(DEOPTIMIZATION_DATA, &fields);
        process.code(REGEXP, 0);
        (_, process.optimized) = process.code(TURBOFAN, process.data);
        process
    }

    /// Appends some words at a multiple of 16, and returns their tagged address.
    fn put(&mut self, values: &[u64]) -> u64 {
        self.bytes.resize(self.bytes.len().next_multiple_of(16), 0);
        let addr = BASE + self.bytes.len() as u64;
        self.bytes.extend(words(values));
        addr + 1
    }

    fn set(&mut self, object: u64, offset: u64, value: u64) {
        let at = (object - 1 - BASE + offset) as usize;
        self.bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }

    fn map(&mut self, kind: u32) -> u64 {
        self.put(&[MAP_OF_MAPS, pair(0, kind)])
    }

    fn object(&mut self, kind: u32, fields: &[u64]) -> u64 {
        let map = self.map(kind);
        self.put(&[&[map], fields].concat())
    }

    fn string(&mut self, text: &str) -> u64 {
        let string = self.object(ONE_BYTE_STRING, &[pair(0, text.len() as u32)]);
        self.bytes.extend(text.as_bytes());
        string
    }

    /// `names` are its own name and the inferred one.
    fn function(&mut self, index: u32, names: [&str; 2], position: i32) -> u64 {
        let [name, inferred] = names.map(|name| self.string(name));
        let fields = [
            0,
            0,
            0,
            smi(position),
            smi(position + 4),
            name,
            smi(-1),
            inferred,
        ];
        let scope = self.object(SCOPE, &fields);
        self.object(FUNCTION, &[0, 0, scope, 0, self.script, 0, pair(0, index)])
    }

    fn put_isolate(&mut self) {
        let scripts = self.object(WEAK_LIST, &[smi(1), smi(1), self.script | 2]);
        self.put(&[0, self.stream_map, 0, self.free_map, scripts]);
        self.put(&[0; 4]);
        self.counts = self.put(&[pair(4, 9), 0, 0x2a << 32, 1, 0x1d1ed]);
        self.set(BASE + 1, 16 + 64, self.counts - 1);
    }

    /// Returns the `Code` and its stream.
    fn code(&mut self, kind: u32, data: u64) -> (u64, u64) {
        let fields = [data, 0, 0, 0, 0, pair(0, kind), INSTRUCTIONS as u64];
        let code = self.object(CODE, &fields);
        let stream = self.put(&[self.stream_map, code, 0, 0]);
        self.bytes.extend([0x90; INSTRUCTIONS]);
        self.set(code, 32, stream);
        self.set(code, 40, stream - 1 + 32);
        (code, stream)
    }

    /// The lines of a walk, without their addresses.
    fn changes(&self, walker: &mut Walker) -> Vec<String> {
        let text = walk(walker, &self.bytes).unwrap();
        let mut lines = Vec::new();
        for line in text.lines() {
            lines.push(match line.splitn(6, ' ').collect::<Vec<_>>()[..] {
                ["+", _, _, _, _, name] => format!("+ {name}"),
                ["=", _, collections] => format!("= {collections}"),
                [sign, ..] => sign.into(),
                [] => unreachable!(),
            });
        }
        lines
    }
}

const OPTIMIZED: &str = r"+ JS:*a.g a\x0a.js:3:16";

/// A process, and a walker that has listed its code.
fn walked() -> (Process, Walker) {
    let process = Process::new();
    let mut walker = walker();
    process.changes(&mut walker);
    (process, walker)
}

#[test]
fn each_kind_of_code_gets_v8_s_own_name() {
    let process = Process::new();
    let mut walker = walker();
    assert_eq!(
        process.changes(&mut walker),
        [
            "version",
            "= 4",
            r"+ JS:^f a\x0a.js:2:11",
            "+ RegExp",
            OPTIMIZED
        ]
    );
    assert_eq!(process.changes(&mut walker), [""; 0]);
    // `fuzz/seeds` asks for the image.
    if let Some(path) = std::env::var_os("V8_IMAGE") {
        std::fs::write(path, process.bytes).unwrap();
    }
}

#[test]
fn other_code_at_the_same_addresses_is_noticed_without_a_collection() {
    let (mut process, mut walker) = walked();
    process.set(process.data, 64, smi(6));
    assert_eq!(process.changes(&mut walker), ["-", OPTIMIZED]);
}

#[test]
fn dead_code_goes_when_it_is_written_over_or_lies_in_free_memory() {
    let (mut process, mut walker) = walked();
    process.set(process.optimized, 64, process.free_map);
    assert_eq!(process.changes(&mut walker), ["-"]);

    let (mut process, mut walker) = walked();
    process.set(process.wrapper, 16, process.free_map);
    process.set(process.wrapper, 24, smi(100));
    assert_eq!(process.changes(&mut walker), ["-", "-"]);
}

#[test]
fn dead_code_does_not_take_the_name_of_the_code_whose_data_it_points_to() {
    let (mut process, mut walker) = walked();
    process.code(TURBOFAN, process.data);
    assert_eq!(process.changes(&mut walker), [""; 0]);
}

#[test]
fn a_collection_and_a_new_isolate_are_told_apart() {
    let (mut process, mut walker) = walked();
    process.set(process.counts, 0, pair(5, 10));
    assert_eq!(process.changes(&mut walker), ["= 5"]);
    process.set(process.counts, 16, 0x2b << 32);
    assert_eq!(
        process.changes(&mut walker)[..5],
        ["-", "-", "-", "x", "= 5"]
    );
}

#[test]
fn new_code_and_a_new_count_wait_until_the_collection_has_ended() {
    let (mut process, mut walker) = walked();
    let state = process.counts - 24;
    process.set(state, 0, 2);
    process.set(process.counts, 0, pair(5, 10));
    process.code(REGEXP, 0);
    assert_eq!(process.changes(&mut walker), ["~"]);
    process.set(state, 0, 0);
    assert_eq!(process.changes(&mut walker), ["= 5", "+ RegExp"]);
}

#[test]
fn a_collection_that_comes_and_goes_during_a_walk_is_logged() {
    let (mut process, mut walker) = walked();
    let before = process.bytes.clone();
    process.set(process.counts, 0, pair(5, 10));
    // The walk reads the count in each of its steps, so the collection falls after each read in turn.
    let mut signs = BTreeSet::new();
    for reads_before in 0..40 {
        walk(&mut walker, &before);
        let reads = Cell::new(0);
        let read = |addr, page: &mut [u8]| {
            reads.set(reads.get() + 1);
            let is_before = reads.get() <= reads_before;
            let image = if is_before { &before } else { &process.bytes };
            read_page(image, u64::wrapping_sub(addr, BASE), page)
        };
        signs.extend(walker.walk(&read, &[BASE]).unwrap().chars().next());
    }
    assert_eq!(signs, ['=', '~'].into());
}

#[test]
fn a_heap_whose_counts_are_not_found_gives_no_names() {
    let mut process = Process::new();
    process.set(process.counts, 32, 0);
    assert_eq!(walk(&mut walker(), &process.bytes), None);
}

#[test]
fn an_unknown_layout_is_refused() {
    let mut newer = exports();
    newer.version = [99, 1];
    let mut compressed = exports();
    compressed.constants.insert("TaggedSize".into(), 4);
    let mut lacking = exports();
    lacking.constants.remove("class_Script__name__");
    for (exports, why) in [
        (newer, "V8 99.1"),
        (compressed, "64 bits"),
        (lacking, "Script__name"),
    ] {
        assert!(Walker::new(&exports).is_err_and(|error| error.contains(why)));
    }
}
