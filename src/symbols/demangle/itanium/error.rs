//! Why a name was not demangled.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::symbols::demangle) enum Declined {
    /// It is malformed, or outside the supported grammar. Another demangler may do better.
    Unsupported,
    /// It is too deep, too long or too slow to print.
    Limit,
}

pub(super) type Result<T> = std::result::Result<T, Declined>;
