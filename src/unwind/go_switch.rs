//! Finds the caller of `runtime.systemstack`, with which Go runs a closure on the thread's own stack.
//!
//! Before Go 1.21 that function makes no frame on x86-64, so a call chain skips its caller. The return address is on the
//! goroutine's stack, which no sample has. But the runtime of those versions gives `systemstack` a closure only where it
//! defines that closure, and the compiler names a closure after the function that it is in:
//!
//! ```text
//! the stack    goexit ─► gcBgMarkWorker ─► systemstack ─► gcBgMarkWorker.func2 ─► gcDrain
//! the chain    goexit ───────────────────► systemstack ─► gcBgMarkWorker.func2 ─► gcDrain
//! ```

use crate::base::addr::{Address, ElfAddr};

pub(super) const SYSTEMSTACK: &str = "runtime.systemstack";

/// The first byte of x86's direct call. A distance of four bytes follows.
const CALL: u8 = 0xe8;
const CALL_SIZE: usize = 5;

/// The name of the function that defines a closure. `None` if `closure` is another kind of function.
pub(super) fn enclosing_function(closure: &str) -> Option<&str> {
    let (function, number) = closure.rsplit_once(".func")?;
    number.parse::<u32>().is_ok().then_some(function)
}

/// The address after the call of `callee` in some code that is at `start`. `None` unless there is exactly one such call.
pub(super) fn after_only_call(code: &[u8], start: ElfAddr, callee: ElfAddr) -> Option<ElfAddr> {
    let mut return_addresses = Vec::new();
    for (offset, instruction) in code.windows(CALL_SIZE).enumerate() {
        let &[CALL, a, b, c, d] = instruction else {
            continue;
        };
        let after = start.plus((offset + CALL_SIZE) as u64);
        let distance = i32::from_le_bytes([a, b, c, d]);
        if after.0.wrapping_add_signed(distance.into()) == callee.0 {
            return_addresses.push(after);
        }
    }
    match return_addresses[..] {
        [only] => Some(only),
        _ => None,
    }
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
    fn the_place_of_a_call_is_known_only_if_there_is_no_other() {
        for (instructions, after) in [
            ("90 e80a000000 e800000000", Some(0x106)),
            ("90 e80a000000 e805000000", None),
            ("90 e90a000000", None),
        ] {
            let code = hex::decode(instructions.replace(' ', "")).unwrap();
            let found = after_only_call(&code, ElfAddr(0x100), ElfAddr(0x110));
            assert_eq!(found, after.map(ElfAddr), "{instructions}");
        }
    }
}
