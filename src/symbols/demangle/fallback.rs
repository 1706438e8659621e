//! C++ names outside the fast demangler's grammar, through `cpp_demangle`.
//!
//! Its parser backtracks and cannot be interrupted: left alone, it spends seconds on some names
//! of under 100 bytes. The cost is exponential in nesting, so it only gets shallow names.
//! The limits come from searching for slow inputs, and need checking when the crate is upgraded.

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

use super::bounded::Bounded;

const MAX_INPUT_LEN: usize = 1024;
const MAX_PARSE_DEPTH: u32 = 44;
const MAX_PRINT_DEPTH: u32 = 64;
const MAX_DOUBLINGS: u32 = 8;

/// Appends `symbol` demangled, and returns whether that worked.
pub(super) fn write(symbol: &str, full: bool, out: &mut String) -> bool {
    if symbol.len() > MAX_INPUT_LEN || doublings(symbol) > MAX_DOUBLINGS {
        return false;
    }
    let limits = ParseOptions::default().recursion_limit(MAX_PARSE_DEPTH);
    // Leaving a clone suffix unparsed is the only way to keep it from being printed.
    let input = if full {
        symbol
    } else {
        symbol.split('.').next().unwrap_or(symbol)
    };
    let Ok(parsed) = Symbol::new_with_options(input, &limits) else {
        return false;
    };
    let mut options = DemangleOptions::new().recursion_limit(MAX_PRINT_DEPTH);
    if !full {
        options = options.no_params().no_return_type();
    }
    parsed
        .structured_demangle(&mut Bounded::new(symbol, out), &options)
        .is_ok()
}

/// About how many times the parser's work may double. Conversions, inheriting constructors, `new`
/// and `delete` multiply it too fast for the depth limit to contain. Their codes are counted
/// inside identifiers too, since only a parse can tell the two apart.
fn doublings(symbol: &str) -> u32 {
    symbol.as_bytes().windows(2).map(doublings_of_code).sum()
}

fn doublings_of_code(code: &[u8]) -> u32 {
    match code {
        b"cv" => 3,
        b"CI" => 2,
        b"nw" | b"na" | b"dl" | b"da" => 1,
        _ => 0,
    }
}
