//! Turns mangled Rust, C++ and OCaml symbol names into the names people read.
//!
//! A [`Demangler`] picks the language by the name's form, and [`Demangle`] says how much of a name is shown. C++ goes
//! to our own [`itanium`] demangler, and what that declines goes to the [`fallback`].
//!
//! Names come from untrusted binaries, so every route bounds its stack, time and output, and a
//! name that exceeds a bound is shown mangled.

mod bounded;
mod fallback;
mod itanium;
mod ocaml;
mod rust;
#[cfg(test)]
mod tests;

use crate::base::text::{is_plain, printable};
use bounded::MAX_LEN;
use itanium::Declined;

/// How symbol names are shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Demangle {
    /// Names as perf shows them: no C++ parameters, no Rust hashes
    #[default]
    Short,
    /// Names with C++ signatures and Rust hashes
    Full,
    /// Mangled names, as they are in the symbol table
    None,
}

/// The buffers that demangling reuses from one name to the next. Each thread needs its own.
#[derive(Default)]
pub(crate) struct Demangler {
    itanium: itanium::Itanium,
}

impl Demangler {
    /// Appends the shown form of `name` to `out`; the name itself when it is not mangled or
    /// cannot be demangled.
    pub(crate) fn write(&mut self, name: &str, style: Demangle, out: &mut String) {
        let is_mangled =
            name.starts_with("_Z") || name.starts_with("_R") || name.starts_with("caml");
        if style == Demangle::None || !is_mangled || name.len() > MAX_LEN {
            out.push_str(name);
            return;
        }
        // A suffix such as `@plt` or `@@GLIBCXX_3.4` is not part of the mangling.
        let (symbol, suffix) = name.split_at(name.find('@').unwrap_or(name.len()));
        let start = out.len();
        let is_demangled = self.demangle(symbol, style == Demangle::Full, out);
        if !is_demangled || out.len() - start > MAX_LEN {
            out.truncate(start);
            out.push_str(symbol);
        }
        out.push_str(suffix);
    }

    /// Returns whether it succeeded. A failure may leave partial output.
    fn demangle(&mut self, symbol: &str, full: bool, out: &mut String) -> bool {
        if symbol.starts_with("caml") {
            ocaml::write(symbol, out)
        } else if rust::is_rust(symbol) {
            rust::write(symbol, full, out)
        } else {
            self.demangle_cpp(symbol, full, out)
        }
    }

    fn demangle_cpp(&mut self, symbol: &str, full: bool, out: &mut String) -> bool {
        let start = out.len();
        match self.itanium.write(symbol, full, out) {
            Ok(()) => true,
            Err(Declined::Limit) => false,
            Err(Declined::Unsupported) => {
                out.truncate(start);
                fallback::write(symbol, full, out)
            }
        }
    }
}

/// `name` as it is shown.
pub(crate) fn demangled(name: &str, style: Demangle) -> String {
    let mut shown = String::new();
    write_shown(&mut Demangler::default(), name, style, &mut shown);
    shown
}

/// Appends `name` demangled and made printable. Rust's escapes can spell any character, even in a printable name.
pub(crate) fn write_shown(
    demangler: &mut Demangler,
    name: &str,
    style: Demangle,
    out: &mut String,
) {
    let start = out.len();
    demangler.write(name, style, out);
    let written = &out.as_bytes()[start..];
    if !is_plain(written, b' ') {
        let escaped = printable(written).into_owned();
        out.replace_range(start.., &escaped);
    }
}
