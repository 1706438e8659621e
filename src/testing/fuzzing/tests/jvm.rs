//! The memory of a JVM with one stub and one method.

use crate::perfdata::words;
use crate::testing::fuzzing::jit::{JVM_BASE, walks};

/// Memory that starts at `JVM_BASE`. Each method appends a value, and returns its address.
struct JvmMemory(Vec<u8>);

impl JvmMemory {
    fn put(&mut self, bytes: &[u8]) -> u64 {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self.0.extend(bytes);
        JVM_BASE + (self.0.len() - bytes.len()) as u64
    }

    fn text(&mut self, text: &str) -> u64 {
        self.put(&[text.as_bytes(), &[0]].concat())
    }

    fn symbol(&mut self, text: &str) -> u64 {
        self.put(&[&words(&[text.len() as u64]), text.as_bytes()].concat())
    }
}

/// The size of the twelve exported variables at the start of the memory, which lead to the JVM's tables.
const EXPORTS_SIZE: usize = 96;

pub(super) fn image() -> Vec<u8> {
    let mut image = JvmMemory(vec![0; EXPORTS_SIZE]);
    let heap = put_code_heap(&mut image);
    put_tables(&mut image, heap);
    // The second walk changes the last byte, so that byte belongs to nothing.
    image.put(&[0]);
    image.0
}

/// Adds a code heap with the interpreter's stub and one method. It returns the address of the pointer to that heap.
fn put_code_heap(image: &mut JvmMemory) -> u64 {
    let [class, name, signature] = ["a/B", "run", "(I)V"].map(|text| image.symbol(text));
    let class = image.put(&words(&[class]));
    let pool = image.put(&words(&[2, class, name, signature]));
    let constant = image.put(&words(&[pool, 0, 1]));
    let method = image.put(&words(&[constant]));
    let [stub, compiled] = ["Interpreter", "nmethod"].map(|text| image.text(text));
    let low = image.put(&words(&[
        4, 1, stub, 40, 48, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 4, 1, compiled, 40, 48, 7, method, 0,
    ]));
    let heap = image.put(&words(&[low, low + 192, 4]));
    image.put(&words(&[heap]))
}

/// Adds the tables in which HotSpot describes its own structures. Each field here takes one word.
fn put_tables(image: &mut JvmMemory, heap: u64) {
    let layout: [(&str, &[&str]); 11] = [
        ("CodeHeap", &["_memory", "", "_log2_segment_size"]),
        ("VirtualSpace", &["_low", "_high"]),
        ("HeapBlock::Header", &["_length", "_used"]),
        ("CodeBlob", &["_name", "_code_offset", "_data_offset"]),
        ("nmethod", &["", "", "", "_compile_id", "_method"]),
        ("Method", &["_constMethod"]),
        (
            "ConstMethod",
            &["_constants", "_name_index", "_signature_index"],
        ),
        ("ConstantPool", &["_length", "_pool_holder"]),
        ("Klass", &["_name"]),
        ("Symbol", &["_length", "_body"]),
        ("CodeCache", &["_heap"]),
    ];
    let mut entries = Vec::new();
    for (owner, fields) in layout {
        let is_static = owner == "CodeCache";
        let owner = image.text(owner);
        for (index, field) in fields.iter().enumerate() {
            if field.is_empty() {
                continue;
            }
            entries.extend([
                owner,
                image.text(field),
                0,
                is_static.into(),
                if is_static { heap } else { 8 * index as u64 },
            ]);
        }
    }
    let types = [
        image.text("HeapBlock"),
        16,
        image.text("ConstantPool"),
        16,
        0,
    ];
    let structs = image.put(&words(&[&entries[..], &[0]].concat()));
    let types = image.put(&words(&types));
    image.0[..EXPORTS_SIZE].copy_from_slice(&words(&[
        structs, 40, 0, 8, 16, 24, 32, 32, types, 16, 0, 8,
    ]));
}

#[test]
fn the_walk_goes_by_the_tables_alone() {
    let [first, second] = walks(&image()).unwrap();
    let names: Vec<_> = first
        .lines()
        .map(|line| line.splitn(3, ' ').last().unwrap())
        .collect();
    assert_eq!(names, ["8 0 Interpreter", "8 7 a/B.run(I)V"]);
    assert_eq!(second, "");
    // `fuzz/seeds` asks for the image.
    if let Some(path) = std::env::var_os("JVM_IMAGE") {
        std::fs::write(path, image()).unwrap();
    }
}
