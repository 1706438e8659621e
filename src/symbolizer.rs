//! The library's entry point.

use crate::addr::ProcessAddr;
use crate::demangle::Demangle;
use crate::env::{Env, Settings};
use crate::error::Error;
use crate::observe::Observation;
use crate::reason::Reason;
use crate::symbols::Frame;
use std::path::PathBuf;

/// Where to look beyond the process itself, and how to show names.
#[derive(Clone, Debug, Default)]
pub struct Options(Settings);

impl Options {
    /// Offers a copy of a binary, stripped or not, or a folder to search.
    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.flags.binaries.push(path.into());
        self
    }

    /// Offers a copy of the process's root.
    pub fn symfs(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.flags.symfs.push(folder.into());
        self
    }

    /// Offers a folder of separate debug files.
    pub fn debug_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.flags.debug_dirs.push(folder.into());
        self
    }

    /// Sets how C++ and Rust names are shown.
    pub fn demangle(mut self, style: Demangle) -> Self {
        self.0.demangle = style;
        self
    }
}

/// Names the addresses of one process, as it was when this was made.
///
/// It holds the process's binaries open, so it keeps working after the process has exited.
pub struct Symbolizer {
    demangle: Demangle,
    seen: Observation,
}

impl Symbolizer {
    /// Finds and verifies the binaries of a process, or of a thread's process. Symbols are read
    /// when they are first needed.
    ///
    /// # Errors
    /// If there is no such process, its mappings may not be read, or a path in `options` cannot be opened.
    pub fn for_process(pid: u32, options: &Options) -> Result<Self, Error> {
        let env = Env::new(&options.0)?;
        let seen = crate::follow::with_jit(&env, Observation::of(&env, &env.proc.process(pid)?)?);
        Ok(Self { demangle: env.demangle, seen })
    }

    /// The name of the function that holds `addr`.
    ///
    /// # Errors
    /// Why there is none. A name is never guessed.
    pub fn function(&self, addr: ProcessAddr) -> Result<String, Reason> {
        let (placed, distance) = self.seen.at(addr)?;
        Ok(placed.name_of(placed.entry(distance)?, self.demangle))
    }

    /// The calls that are inlined at `addr`, innermost first, and then the function that holds
    /// it, each with its source line where DWARF has one. For a return address, subtract one first.
    ///
    /// # Errors
    /// As for [`Self::function`].
    pub fn frames(&self, addr: ProcessAddr) -> Result<Vec<Frame>, Reason> {
        let (placed, distance) = self.seen.at(addr)?;
        placed.frames(distance, self.demangle)
    }
}
