//! One frame of a stack, and the ways to show it.

use crate::base::proof::is_marked;
use crate::base::reason::Reason;
use crate::symbols::Frame;
use std::sync::Arc;

/// An index into a profile's locations.
pub(crate) type LocationId = u32;

/// A function, or a line in one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub frame: Frame,
    /// The path of its binary.
    pub library: String,
    pub in_kernel: bool,
    /// This is set if the function is not known.
    pub unknown: Option<WhyUnknown>,
    /// Whether the function has bounds but no symbol, so that it goes by its address, as in `app+0x1a40`.
    pub is_nameless: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct WhyUnknown {
    pub reason: Reason,
    /// What the user can do to get the name.
    pub next_step: Arc<str>,
}

impl Location {
    /// The function's name, for a format that does not show the library beside it. An unknown function goes by its
    /// library, as in `[libc.so.6]`.
    pub fn name(&self) -> String {
        let library = self.library_name();
        match self.reason() {
            None | Some(Reason::Contested) => self.frame.function.clone(),
            Some(_) if library.is_empty() => self.frame.function.clone(),
            Some(_) => format!("[{}]", library.trim_matches(['[', ']'])),
        }
    }

    /// The name, followed by the source line if there is one: `parse (main.c:12)`.
    pub fn label(&self) -> String {
        match self.source_line() {
            Some(line) => format!("{} ({line})", self.name()),
            None => self.name(),
        }
    }

    /// The binary's file name, without its directory.
    pub fn library_name(&self) -> &str {
        file_name(&self.library)
    }

    /// The source file's name and the line, as in `main.c:12`.
    pub fn source_line(&self) -> Option<String> {
        let file = file_name(self.frame.file.as_ref()?);
        let line = self.frame.line.unwrap_or(0);
        Some(format!("{file}:{line}"))
    }

    /// What perf puts after the name of a function that was inlined here. It is empty for any other.
    pub fn inlined_suffix(&self) -> &'static str {
        if self.frame.inlined { " (inlined)" } else { "" }
    }

    /// Whether it is in a program or library whose debug file would give it a name.
    pub fn lacks_symbol(&self) -> bool {
        self.is_nameless || (!self.in_kernel && self.reason() == Some(Reason::NoSymbol))
    }

    pub fn is_unproven(&self) -> bool {
        is_marked(&self.frame.function)
    }

    /// Why the function is unknown, if it is.
    pub fn reason(&self) -> Option<Reason> {
        Some(self.unknown.as_ref()?.reason)
    }

    #[cfg(test)]
    pub(super) fn in_app(function: &str) -> Self {
        Self {
            frame: Frame::named(function.into()),
            library: "/bin/app".into(),
            in_kernel: false,
            unknown: None,
            is_nameless: false,
        }
    }
}

/// The last component of a path.
pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_function_goes_by_its_library() {
        for (reason, library, name) in [
            (Reason::NoSymbol, "/lib/libc.so.6", "[libc.so.6]"),
            (Reason::NoSymbol, "[vdso]", "[vdso]"),
            (Reason::NoSymbol, "", "own"),
            (Reason::Contested, "/lib/libc.so.6", "own"),
        ] {
            let location = Location {
                library: library.into(),
                unknown: Some(WhyUnknown {
                    reason,
                    next_step: "".into(),
                }),
                ..Location::in_app("own")
            };
            assert_eq!(location.name(), name, "{library}");
        }
    }
}
