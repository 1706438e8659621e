//! What binutils and Go's own tool say about the binaries of a program.
//!
//! perf prints the frames of a call chain as offsets in their files, so everything here goes by those.

use crate::support::{Lab, parse_hex};
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

/// Every stack of a C program starts in one of these, or at the program's entry point.
const THREAD_STARTS: [&str; 4] = ["clone", "__clone", "clone3", "__clone3"];
/// A goroutine's stack starts in the first of these. The scheduler has a stack of its own for each thread, which Go
/// starts afresh in one of the others.
const GO_STARTS: [&str; 4] = [
    "runtime.goexit",
    "runtime.mstart",
    "runtime.mcall",
    "runtime.morestack",
];
/// These may make calls without a frame, and nothing calls them through a pointer.
const GO_CALLED_DIRECTLY: [&str; 2] = ["runtime.systemstack", "runtime.gcWriteBarrier"];
/// The C library's `_start` is no longer than this.
const START_SIZE: u64 = 0x30;
const PLT_ENTRY_SIZE: u64 = 16;
/// x86's direct call, which is followed by a distance of four bytes.
const CALL: u8 = 0xe8;
/// How a Go function with a frame starts: with a check of the stack's size, or by moving the stack pointer.
const GO_PROLOGUES: [&[u8]; 6] = [
    &[0x49, 0x3b, 0x66, 0x10],
    &[0x4c, 0x8d, 0x64, 0x24],
    &[0x4c, 0x8d, 0xa4, 0x24],
    &[0x48, 0x83, 0xec],
    &[0x48, 0x81, 0xec],
    &[0x55],
];

struct Function {
    offsets: Range<u64>,
    name: String,
}

/// What is known about one binary.
pub struct Truth {
    path: String,
    /// An address in its code, less that code's offset in the file.
    bias: u64,
    entry: u64,
    /// The whole file, if it is a Go program.
    go_code: Option<Vec<u8>>,
    functions: Vec<Function>,
    /// Whether its names are to be had: from a debug package, or from Go's own table.
    pub is_complete: bool,
}

impl Truth {
    /// `path` is in the lab, and so is `truth`, which has the debug files.
    fn of_file(lab: &Lab, path: &str) -> Self {
        let headers = lab.sh(&format!("readelf -hlnSW {path}")).stdout;
        let code: Vec<&str> = line_with(&headers, " R E ").split_whitespace().collect();
        let bias = hex(code[2]) - hex(code[1]);
        let entry = hex(last_word(line_with(&headers, "Entry point address")));
        let is_go = headers.contains("gopclntab");
        let mut truth = Self {
            path: path.into(),
            bias,
            entry: entry.wrapping_sub(bias),
            go_code: is_go.then(|| lab.read_bytes(path)),
            functions: Vec::new(),
            is_complete: is_go,
        };
        truth.add_symbols(lab, &format!("-D --synthetic {path}"));
        if let Some((_, id)) = headers.split_once("Build ID: ") {
            let (first, rest) = id.lines().next().unwrap().trim().split_at(2);
            let debug_file = format!("truth/usr/lib/debug/.build-id/{first}/{rest}.debug");
            if lab.path(&debug_file).exists() {
                truth.add_symbols(lab, &debug_file);
                truth.is_complete = true;
            }
        }
        truth
    }

    fn add_symbols(&mut self, lab: &Lab, arguments: &str) {
        let listing = lab.run(&format!("nm -S -C --defined-only {arguments}"));
        for line in listing.stdout.lines() {
            let (start, size, name) = match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
                [start, size, "t" | "T" | "w" | "W" | "i", name] => (start, hex(size), name),
                // nm has no name for a stub that leads to an indirect function.
                [start, _, name] if name.ends_with("@plt") && !name.starts_with("*ABS*") => {
                    (start, PLT_ENTRY_SIZE, name)
                }
                _ => continue,
            };
            let start = hex(start).wrapping_sub(self.bias);
            self.functions.push(Function {
                offsets: start..start.saturating_add(size),
                name: plain(name).into(),
            });
        }
    }

    /// Asks Go's tool about these offsets, if it is a Go program.
    pub fn learn(&mut self, lab: &Lab, offsets: &BTreeSet<u64>) {
        if self.go_code.is_none() {
            return;
        }
        let addresses = offsets
            .iter()
            .map(|offset| format!("{:x}\n", offset + self.bias));
        lab.write("addresses", addresses.collect::<String>());
        let answers = lab.sh(&format!("go tool addr2line {} < addresses", self.path));
        for (&offset, name) in offsets.iter().zip(answers.stdout.lines().step_by(2)) {
            if name != "?" {
                self.functions.push(Function {
                    offsets: offset..offset + 1,
                    name: plain(name).into(),
                });
            }
        }
    }

    fn names_at(&self, offset: u64) -> impl Iterator<Item = &str> {
        let functions = self.functions.iter();
        let covering = functions.filter(move |function| function.offsets.contains(&offset));
        covering.map(|function| function.name.as_str())
    }

    /// Whether the code at `offset` has only other names, or `name` is known to be elsewhere.
    pub fn contradicts(&self, offset: u64, name: &str) -> bool {
        let name = plain(name);
        let here: Vec<&str> = self.names_at(offset).collect();
        let is_known = self.functions.iter().any(|function| function.name == name);
        !here.contains(&name) && (is_known || !here.is_empty())
    }

    /// The Go code that the frame at `caller` has called, if the call is direct.
    pub fn go_callee(&self, caller: u64) -> Option<u64> {
        let code = self.go_code.as_ref()?;
        // perf gives a return address as it is in a call chain, and less one where it has unwound the stack itself.
        [caller, caller + 1].into_iter().find_map(|after| {
            let before = code.get(..after as usize)?;
            let &[CALL, a, b, c, d] = before.last_chunk()? else {
                return None;
            };
            let callee = after.checked_add_signed(i32::from_le_bytes([a, b, c, d]).into())?;
            (callee < code.len() as u64).then_some(callee)
        })
    }

    /// Whether a function is missing between two frames. Go keeps frame pointers, but some of its functions have no
    /// frame, and the caller of such a one is left out of a stack that looks whole.
    pub fn skips_a_caller(&self, inner: u64, outer: u64) -> bool {
        let Some(code) = &self.go_code else {
            return false;
        };
        let inner = self.names_at(inner).next();
        let Some(callee) = self.go_callee(outer) else {
            return inner.is_some_and(|name| {
                GO_CALLED_DIRECTLY
                    .iter()
                    .any(|start| name.starts_with(start))
            });
        };
        // A function with no frame may have jumped on to another.
        let start = &code[callee as usize..];
        let has_frame = GO_PROLOGUES.iter().any(|bytes| start.starts_with(bytes));
        has_frame && self.names_at(callee).next() != inner
    }

    /// Whether a stack whose outermost frame is at `offset` has reached the first function of its thread.
    pub fn is_start(&self, offset: u64) -> bool {
        let is_at_entry = self.entry != 0 && offset.wrapping_sub(self.entry) < START_SIZE;
        let mut names = self.names_at(offset);
        is_at_entry || names.any(|name| THREAD_STARTS.contains(&name) || GO_STARTS.contains(&name))
    }
}

/// The truth about each binary that these processes have mapped, by its file name.
pub fn of_processes(lab: &Lab, pids: &[u32]) -> HashMap<String, Truth> {
    let mut truths = HashMap::new();
    for pid in pids {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        for line in maps.lines().filter(|line| line.contains(" r-xp ")) {
            let path = last_word(line);
            if let Some((_, name)) = path.rsplit_once('/')
                && !truths.contains_key(name)
            {
                truths.insert(name.into(), Truth::of_file(lab, &format!("rootfs{path}")));
            }
        }
    }
    truths
}

/// A name without the version or the parameters that some tools add.
fn plain(name: &str) -> &str {
    let end = match name.find(['@', '(']) {
        Some(end) if !name.ends_with("@plt") && !name[..end].ends_with('.') => end,
        _ => name.len(),
    };
    &name[..end]
}

fn hex(word: &str) -> u64 {
    parse_hex(word.trim_start_matches("0x"))
}

fn line_with<'a>(text: &'a str, part: &str) -> &'a str {
    text.lines().find(|line| line.contains(part)).unwrap()
}

fn last_word(line: &str) -> &str {
    line.split_whitespace().last().unwrap()
}
