//! The memory of a JVM with one stub and one method.

use crate::fuzzing::jit::{JVM_BASE, walks};
use crate::perfdata::words;

struct Image(Vec<u8>);

impl Image {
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

pub(super) fn image() -> Vec<u8> {
    let mut image = Image(vec![0; 96]);
    let [class, name, signature] = ["a/B", "run", "(I)V"].map(|text| image.symbol(text));
    let class = image.put(&words(&[class]));
    let pool = image.put(&words(&[2, class, name, signature]));
    let constant = image.put(&words(&[pool, 0, 1]));
    let method = image.put(&words(&[constant]));
    let [stub, compiled] = ["Interpreter", "nmethod"].map(|text| image.text(text));
    let low =
        image.put(&words(&[4, 1, stub, 40, 48, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 4, 1, compiled, 40, 48, 7, method, 0]));
    let heap = image.put(&words(&[low, low + 192, 4]));
    let heap = image.put(&words(&[heap]));
    let layout: [(&str, &[&str]); 11] = [
        ("CodeHeap", &["_memory", "", "_log2_segment_size"]),
        ("VirtualSpace", &["_low", "_high"]),
        ("HeapBlock::Header", &["_length", "_used"]),
        ("CodeBlob", &["_name", "_code_offset", "_data_offset"]),
        ("nmethod", &["", "", "", "_compile_id", "_method"]),
        ("Method", &["_constMethod"]),
        ("ConstMethod", &["_constants", "_name_index", "_signature_index"]),
        ("ConstantPool", &["_length", "_pool_holder"]),
        ("Klass", &["_name"]),
        ("Symbol", &["_length", "_body"]),
        ("CodeCache", &["_heap"]),
    ];
    let mut entries = Vec::new();
    for (owner, fields) in layout {
        let (is_static, owner) = (owner == "CodeCache", image.text(owner));
        for (index, field) in fields.iter().enumerate().filter(|(_, field)| !field.is_empty()) {
            entries.extend([
                owner,
                image.text(field),
                0,
                is_static.into(),
                if is_static { heap } else { 8 * index as u64 },
            ]);
        }
    }
    let types = [image.text("HeapBlock"), 16, image.text("ConstantPool"), 16, 0];
    let (structs, types) = (image.put(&words(&[&entries[..], &[0]].concat())), image.put(&words(&types)));
    image.0[..96].copy_from_slice(&words(&[structs, 40, 0, 8, 16, 24, 32, 32, types, 16, 0, 8]));
    image.put(&[0]);
    image.0
}

#[test]
fn the_walk_goes_by_the_tables_alone() {
    let [first, second] = walks(&image()).unwrap();
    let names: Vec<_> = first.lines().map(|line| line.splitn(3, ' ').last().unwrap()).collect();
    assert_eq!((names, &*second), (vec!["8 0 Interpreter", "8 7 a/B.run(I)V"], ""));
    // `fuzz/seeds` asks for it.
    std::env::var_os("JVM_IMAGE").into_iter().for_each(|path| std::fs::write(path, image()).unwrap());
}
