//! A fast demangler for the commonly used part of the Itanium C++ ABI grammar.
//!
//! It prints what GNU c++filt prints, oddities included, so that our names match those that perf resolves by itself.
//! Where it cannot, it declines rather than guesses. [`parse`] turns a name into an [`ast::Tree`], and
//! [`print`](mod@print) writes that out.
//!
//! # Why not `cpp_demangle` alone
//!
//! With it, one C++ name in seven in libLLVM would differ from perf's: `SmallVector<T, (unsigned int)4>` for
//! `SmallVector<T, 4u>`, or `Manager<Function, >` for `Manager<Function>`. It would also add 0.6 s of CPU time to a map
//! of libLLVM, which takes 0.17 s on two cores.
//!
//! | Names | Style | Our time | `cpp_demangle`'s | Ours that differ | Its that differ |
//! |---|---|---|---|---|---|
//! | 66,001 in Node 20.20 | Short | 0.020 s | 0.17 s | 0 | 1,991 |
//! | | Full | 0.034 s | 0.23 s | 0 | 1,765 |
//! | 145,537 in libLLVM 22.1 | Short | 0.082 s | 0.69 s | 0 | 21,011 |
//! | | Full | 0.14 s | 0.76 s | 0 | 25,488 |
//!
//! The names are the distinct C++ functions in both symbol tables. A time is the user CPU time of one thread in a
//! release build, as the median of five passes. "Ours" includes the fallback, and `cpp_demangle` 0.6.0 runs within the
//! fallback's bounds; without them it has about the same time and nearly as many differences. Names are compared with
//! `c++filt -i --no-recurse-limit` of binutils 2.40, with `-p` for the short style. The few that c++filt leaves
//! mangled, at most 317, are not counted.

mod ast;
mod error;
mod operators;
mod parse;
mod print;

pub(super) use error::Declined;
use error::Result;

/// Buffers that are kept between names, so that demangling does not allocate.
#[derive(Default)]
pub(super) struct Itanium {
    tree: ast::Tree,
    parse: parse::ParserBuffers,
    print: print::PrinterBuffers,
}

impl Itanium {
    /// Appends `name` demangled, with its signature if `full`. An error may leave partial output.
    pub(super) fn write(&mut self, name: &str, full: bool, out: &mut String) -> Result<()> {
        let (root, rest) = parse::symbol(name, full, &mut self.tree, &mut self.parse)?;
        print::symbol(name, &self.tree, root, &mut self.print, out)?;
        if full {
            write_clone_suffixes(rest, out)?;
        }
        Ok(())
    }
}

/// Shows `.isra.0.cold` as ` [clone .isra.0] [clone .cold]`. A suffix is a word and any numbers after it.
fn write_clone_suffixes(mut rest: &str, out: &mut String) -> Result<()> {
    while !rest.is_empty() {
        let mut end = dotted_len(rest, is_word_byte).ok_or(Declined::Unsupported)?;
        while let Some(len) = dotted_len(&rest[end..], u8::is_ascii_digit) {
            end += len;
        }
        out.extend([" [clone ", &rest[..end], "]"]);
        rest = &rest[end..];
    }
    Ok(())
}

/// If `text` starts with a dot and one or more bytes of a class, their length with the dot.
fn dotted_len(text: &str, is_in_class: fn(&u8) -> bool) -> Option<usize> {
    let len = text
        .strip_prefix('.')?
        .bytes()
        .take_while(is_in_class)
        .count();
    (len > 0).then_some(len + 1)
}

fn is_word_byte(byte: &u8) -> bool {
    matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')
}
