//! Finds the caller of `runtime.systemstack`, with which Go runs a closure on the thread's own stack.
//!
//! Before Go 1.21 that function makes no frame on x86-64, so a call chain skips its caller. The return address is on the
//! goroutine's stack, which no sample has. But the runtime of those versions gives `systemstack` a closure only on the
//! line where it defines that closure, and the compiler names a closure after the function that it is in:
//!
//! ```text
//! the stack    goexit ─► gcBgMarkWorker ─► systemstack ─► gcBgMarkWorker.func2 ─► gcDrain
//! the chain    goexit ───────────────────► systemstack ─► gcBgMarkWorker.func2 ─► gcDrain
//! ```

use super::binaries::code_at;
use crate::base::addr::{Address, ElfAddr};
use crate::symbols::{Binary, Entry};

pub(super) const SYSTEMSTACK: &str = "runtime.systemstack";

/// The first byte of x86's direct call. A distance of four bytes follows.
const CALL: u8 = 0xe8;
pub(super) const CALL_SIZE: usize = 5;

/// Where `systemstack` returns to once it has run `closure`, if the binary shows that.
pub(super) fn return_address(
    binary: &Binary,
    systemstack: &Entry,
    closure: &Entry,
) -> Option<ElfAddr> {
    let table = binary.any_table();
    let name = enclosing_function(table.name(closure))?;
    let mut functions = table.entries().iter();
    let caller = functions.find(|function| table.name(function) == name)?;
    let code = code_at(binary, caller.span.start, caller.span.len());
    let line = line_at(binary, closure.span.start)?;
    let mut calls = calls_of(systemstack.span.start, &code, caller.span.start);
    calls.retain(|&call| line_at(binary, call) == Some(line));
    match calls[..] {
        [only] => Some(only.plus(CALL_SIZE as u64)),
        _ => None,
    }
}

fn line_at(binary: &Binary, addr: ElfAddr) -> Option<u32> {
    binary.source_frames(addr).first()?.line
}

/// The name of the function that defines a closure. `None` if `closure` is another kind of function.
fn enclosing_function(closure: &str) -> Option<&str> {
    let (function, number) = closure.rsplit_once(".func")?;
    number.parse::<u32>().is_ok().then_some(function)
}

/// The direct calls of `callee` in some code that is at `start`.
fn calls_of(callee: ElfAddr, code: &[u8], start: ElfAddr) -> Vec<ElfAddr> {
    let mut calls = Vec::new();
    for (offset, instruction) in code.windows(CALL_SIZE).enumerate() {
        let &[CALL, a, b, c, d] = instruction else {
            continue;
        };
        let call = start.plus(offset as u64);
        let distance = i32::from_le_bytes([a, b, c, d]);
        let after = call.plus(CALL_SIZE as u64);
        if after.0.wrapping_add_signed(distance.into()) == callee.0 {
            calls.push(call);
        }
    }
    calls
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_closure_names_the_function_that_it_is_in() {
        for (closure, function) in [
            ("runtime.gcStart.func2", Some("runtime.gcStart")),
            (
                "runtime.(*mheap).alloc.func1",
                Some("runtime.(*mheap).alloc"),
            ),
            ("runtime.gcMarkDone.func1.1", None),
            ("runtime.funcname", None),
            ("runtime.stopTheWorldWithSema", None),
        ] {
            assert_eq!(enclosing_function(closure), function, "{closure}");
        }
    }

    #[test]
    fn a_call_counts_only_if_it_leads_to_the_callee() {
        for (instructions, calls) in [
            ("90 e80a000000 e800000000", &[0x101][..]),
            ("90 e80a000000 e805000000", &[0x101, 0x106]),
            ("90 e90a000000", &[]),
        ] {
            let code = hex::decode(instructions.replace(' ', "")).unwrap();
            let found = calls_of(ElfAddr(0x110), &code, ElfAddr(0x100));
            assert_eq!(Vec::from_iter(found.iter().map(|call| call.0)), calls);
        }
    }
}
