//! A fast demangler for the commonly used part of the Itanium C++ ABI grammar.
//!
//! It prints what GNU c++filt prints, oddities included, so that our names match those perf
//! resolves by itself. Where it cannot, it declines rather than guesses.

mod ast;
mod operators;
mod parse;
mod print;

/// Why a name was not demangled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Error {
    /// Malformed, or outside the supported grammar.
    Unsupported,
    /// Too deep, too long or too slow to print.
    Limit,
}

type Result<T> = std::result::Result<T, Error>;

/// Buffers kept between names, so that demangling does not allocate.
#[derive(Default)]
pub(super) struct Itanium {
    tree: ast::Tree,
    parse: parse::Scratch,
    print: print::Scratch,
}

impl Itanium {
    /// Appends `name` demangled, with its signature if `full`. An error may leave partial output.
    pub(super) fn write(&mut self, name: &str, full: bool, out: &mut String) -> Result<()> {
        let (root, rest) = parse::symbol(name, full, &mut self.tree, &mut self.parse)?;
        print::symbol(name, &self.tree, root, &mut self.print, out)?;
        if full { write_clone_suffixes(rest, out) } else { Ok(()) }
    }
}

/// Shows `.isra.0.cold` as ` [clone .isra.0] [clone .cold]`.
fn write_clone_suffixes(mut rest: &str, out: &mut String) -> Result<()> {
    let is_word = |b: &u8| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_');
    let dotted = |text: &str, class: fn(&u8) -> bool| {
        let len = text.strip_prefix('.')?.bytes().take_while(class).count();
        (len > 0).then_some(len + 1)
    };
    while !rest.is_empty() {
        let mut end = dotted(rest, is_word).ok_or(Error::Unsupported)?;
        while let Some(len) = dotted(&rest[end..], u8::is_ascii_digit) {
            end += len;
        }
        out.extend([" [clone ", &rest[..end], "]"]);
        rest = &rest[end..];
    }
    Ok(())
}
