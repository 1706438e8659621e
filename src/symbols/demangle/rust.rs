//! Rust names, legacy and v0, through `rustc-demangle`.

use std::fmt::{self, Write};

use super::bounded::Bounded;

/// Whether `symbol` is a v0 name, or a legacy name that ends in a hash. `rustc-demangle` also
/// accepts legacy names without one, but those are C++.
pub(super) fn is_rust(symbol: &str) -> bool {
    symbol.starts_with("_R") || last_legacy_component(symbol).is_some_and(is_hash)
}

/// A legacy name is `_ZN`, then components that each follow their length, then `E` and perhaps a suffix.
fn last_legacy_component(symbol: &str) -> Option<&[u8]> {
    let mut rest = symbol.as_bytes().strip_prefix(b"_ZN")?;
    loop {
        let mut len = 0usize;
        while let [digit @ b'0'..=b'9', tail @ ..] = rest {
            len = len
                .checked_mul(10)?
                .checked_add(usize::from(digit - b'0'))?;
            rest = tail;
        }
        match rest.split_at_checked(len)? {
            ([], _) => return None,
            (component, [b'E'] | [b'E', b'.', ..]) => return Some(component),
            (_, tail) => rest = tail,
        }
    }
}

fn is_hash(component: &[u8]) -> bool {
    matches!(component, [b'h', hex @ ..] if hex.len() == 16 && hex.iter().all(u8::is_ascii_hexdigit))
}

/// Appends `symbol` demangled, and returns whether that worked.
pub(super) fn write(symbol: &str, full: bool, out: &mut String) -> bool {
    let Ok(name) = rustc_demangle::try_demangle(symbol) else {
        return false;
    };
    let mut sink = RejectErrors(Bounded::new(symbol, out));
    // The alternate form leaves out the hashes.
    let written = if full {
        write!(sink, "{name}")
    } else {
        write!(sink, "{name:#}")
    };
    written.is_ok()
}

/// `rustc-demangle` reports a bad back-reference in its output and carries on; this stops it.
struct RejectErrors<'a>(Bounded<'a>);

impl Write for RejectErrors<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        match text {
            "{invalid syntax}" | "{recursion limit reached}" => Err(fmt::Error),
            _ => self.0.write_str(text),
        }
    }
}
