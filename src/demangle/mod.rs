//! Turns mangled Rust, C++ and OCaml symbol names into the names people read.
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

/// The longest name that is demangled, and the longest result, in bytes.
const MAX_LEN: usize = 64 * 1024;

/// How symbol names are shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Demangle {
    /// Names as perf shows them: no C++ parameters, no Rust hashes
    #[default]
    Short,
    /// Names with C++ signatures and Rust hashes
    Full,
    /// Mangled names, as they are in the symbol table
    None,
}

/// Reusable scratch state, one per thread.
#[derive(Default)]
pub(crate) struct Demangler {
    itanium: itanium::Itanium,
}

impl Demangler {
    /// Appends the shown form of `name` to `out`; the name itself when it is not mangled or
    /// cannot be demangled.
    pub(crate) fn write(&mut self, name: &str, style: Demangle, out: &mut String) {
        let is_mangled = name.starts_with("_Z") || name.starts_with("_R") || name.starts_with("caml");
        if style == Demangle::None || !is_mangled || name.len() > MAX_LEN {
            out.push_str(name);
            return;
        }
        let (symbol, version) = name.split_at(name.find('@').unwrap_or(name.len()));
        let start = out.len();
        if !self.demangle(symbol, style == Demangle::Full, out) || out.len() - start > MAX_LEN {
            out.truncate(start);
            out.push_str(symbol);
        }
        out.push_str(version);
    }

    /// Returns whether it succeeded. A failure may leave partial output.
    fn demangle(&mut self, symbol: &str, full: bool, out: &mut String) -> bool {
        if symbol.starts_with("caml") {
            return ocaml::demangled(symbol).inspect(|name| out.push_str(name)).is_some();
        } else if rust::is_rust(symbol) {
            return rust::write(symbol, full, out);
        }
        let start = out.len();
        match self.itanium.write(symbol, full, out) {
            Ok(()) => true,
            Err(itanium::Error::Limit) => false,
            Err(itanium::Error::Unsupported) => {
                out.truncate(start);
                fallback::write(symbol, full, out)
            }
        }
    }
}
