//! The library's entry point.

use crate::base::addr::{Address, ProcessAddr};
use crate::base::error::{Error, ErrorKind};
use crate::base::proof;
use crate::base::reason::Reason;
use crate::capture::env::{Env, Settings};
use crate::capture::follow::with_jit;
use crate::capture::map::{MapContent, MapState};
use crate::capture::scan::ProcessScan;
use crate::store::perf_map::{self, Access};
use crate::symbols::Frame;
use crate::symbols::demangle::Demangle;
use std::path::{Path, PathBuf};

/// Where to look beyond the process itself, and how to show names.
#[derive(Clone, Debug, Default)]
pub struct Options(Settings);

impl Options {
    /// Offers a copy of a binary, stripped or not, or a directory to search.
    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.flags.binaries.push(path.into());
        self
    }

    /// Offers a copy of the process's root.
    pub fn symfs(mut self, directory: impl Into<PathBuf>) -> Self {
        self.0.flags.symfs.push(directory.into());
        self
    }

    /// Offers the image of the process's container: the output of `docker save`, or an OCI layout.
    pub fn image(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.flags.images.push(path.into());
        self
    }

    /// Offers a directory of separate debug files.
    pub fn debug_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.0.flags.debug_dirs.push(directory.into());
        self
    }

    /// Sets how C++ and Rust names are shown.
    pub fn demangle(mut self, style: Demangle) -> Self {
        self.0.demangle = style;
        self
    }
}

/// What is at an address, as [`Symbolizer::resolve`] gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResolvedAddr {
    /// The function's name, as [`Symbolizer::function`] gives it. It ends in ` [unproven]` unless it is proven.
    pub name: String,
    /// The binary's path as the process knows it, or `/[JIT]` for a JIT's code. It is for showing: the file may be
    /// deleted, or in another mount namespace, so that opening this path gives another file or none.
    pub binary: PathBuf,
    /// How many bytes into the function's symbol the address is, as in perf's `main+0x1c`.
    pub offset: u64,
    /// Where in the binary's file the address is. `None` for code that has no ELF file, such as a JIT's.
    pub file_offset: Option<u64>,
    /// Whether the evidence shows that this code is the one at the address. If not, it is the only candidate and
    /// nothing contradicts it, as for a copy from [`Options::binary`] that could not be compared with memory.
    pub is_proven: bool,
}

/// Names the addresses of one process, as it was when this was made.
///
/// It holds the process's binaries open, so it keeps working after the process has exited.
pub struct Symbolizer {
    env: Env,
    scan: ProcessScan,
}

impl Symbolizer {
    /// Finds and verifies the binaries of a process, or of a thread's process. Symbols are read
    /// when they are first needed.
    ///
    /// # Errors
    /// [`ErrorKind::NoProcess`] if there is no such process, and [`ErrorKind::Denied`] if its mappings may not be
    /// read. It also fails if a path in `options` cannot be opened.
    pub fn for_process(pid: u32, options: &Options) -> Result<Self, Error> {
        let env = Env::new(&options.0)?;
        let process = env.proc.process(pid)?;
        let scan = with_jit(&env, ProcessScan::of(&env, &process)?);
        Ok(Self { env, scan })
    }

    /// The name of the function that holds `addr`.
    ///
    /// # Errors
    /// Why there is none. A name is never guessed.
    pub fn function(&self, addr: ProcessAddr) -> Result<String, Reason> {
        let (mapped, distance) = self.scan.at(addr)?;
        Ok(mapped.name_of(mapped.function_at(distance)?, self.env.demangle))
    }

    /// The function that holds `addr`, with its binary, the offset in each, and whether the name is proven.
    ///
    /// ```
    /// use perfmap_gen::{Options, ProcessAddr, Symbolizer};
    ///
    /// fn busy_loop() {}
    ///
    /// let symbolizer = Symbolizer::for_process(std::process::id(), &Options::default())?;
    /// let found = symbolizer.resolve(ProcessAddr(busy_loop as *const () as u64))?;
    /// println!("{}+{:#x} ({})", found.name, found.offset, found.binary.display());
    /// assert!(found.is_proven);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Self::function`].
    pub fn resolve(&self, addr: ProcessAddr) -> Result<ResolvedAddr, Reason> {
        let (mapped, distance) = self.scan.at(addr)?;
        let function = mapped.function_at(distance)?;
        let linked_addr = mapped.addr(distance).ok_or(Reason::NoSymbol)?;
        let name = mapped.name_of(function, self.env.demangle);
        Ok(ResolvedAddr {
            // A JIT's functions are proven one by one, so only the name's own mark says it for all code.
            is_proven: !proof::is_marked(&name),
            name,
            binary: mapped.name.as_path().to_owned(),
            offset: linked_addr.since(function.span.start),
            file_offset: mapped.elf().map(|_| mapped.offset.plus(distance).0),
        })
    }

    /// The calls that are inlined at `addr`, innermost first, and then the function that holds
    /// it, each with its source line where the binary has one. For a return address, subtract one first.
    ///
    /// # Errors
    /// As for [`Self::function`].
    pub fn frames(&self, addr: ProcessAddr) -> Result<Vec<Frame>, Reason> {
        let (mapped, distance) = self.scan.at(addr)?;
        mapped.frames(distance, self.env.demangle)
    }

    /// Where perf looks for this process's map: `/tmp/perf-PID.map`.
    pub fn map_path(&self) -> PathBuf {
        perf_map::path(self.scan.process.id.pid)
    }

    /// Writes every function that has a name to a map file in perf's format, as `perfmap-gen --pid PID -o PATH` does.
    ///
    /// The file appears whole or not at all, and only its owner may read it. A map that is up to date is left as it
    /// is. A pipe or a device is written to directly, and `-` is standard output.
    ///
    /// [`Self::map_path`] is a place that a JIT may want too, so a map there belongs to the process's user. A map that
    /// a dead JIT left there is first copied to `perfmap-gen`'s store, since a recording may need it. perf reads the
    /// map only for code that has no file; other code takes `perfmap-gen inject`.
    ///
    /// ```no_run
    /// use perfmap_gen::{ErrorKind, Options, Symbolizer};
    ///
    /// let symbolizer = Symbolizer::for_process(9512, &Options::default())?;
    /// match symbolizer.write_map(symbolizer.map_path()) {
    ///     Err(error) if error.kind() == ErrorKind::MapInUse => println!("its JIT writes the map"),
    ///     result => result?,
    /// }
    /// # Ok::<(), perfmap_gen::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`ErrorKind::MapInUse`] if the process has that file open, or another program writes the process's map there.
    /// - [`ErrorKind::NoProcess`] if `path` is the map of a pid that another process has taken since.
    /// - [`ErrorKind::Denied`] if the file may not be written, or not be given to the process's user.
    /// - Another kind if writing fails.
    pub fn write_map(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let process = &self.scan.process;
        let not_written = format!("{} is not written", path.display());
        if perf_map::is_place_for(path, process) && self.is_pid_reused() {
            let message = format!(
                "{not_written}: another process has taken pid {}",
                process.id.pid
            );
            return Err(Error::new(message)
                .with_kind(ErrorKind::NoProcess)
                .help("write the map elsewhere, since perf would take it for that process's"));
        }
        match MapContent::of(&self.scan).publish_at(
            &self.env,
            path,
            Some(process),
            Access::default(),
        )? {
            MapState::Written | MapState::Unchanged => Ok(()),
            MapState::LeftAlone => Err(Error::new(format!(
                "{not_written}: another program, such as a JIT, uses it"
            ))
            .with_kind(ErrorKind::MapInUse)
            .help("write the map elsewhere")),
            MapState::Withheld => Err(Error::new(format!(
                "{not_written}: it cannot be given to the process's user"
            ))
            .with_kind(ErrorKind::Denied)
            .help("run with CAP_CHOWN and CAP_FOWNER, or write the map elsewhere")),
        }
    }

    fn is_pid_reused(&self) -> bool {
        let id = self.scan.process.id;
        self.env
            .proc
            .process(id.pid)
            .is_ok_and(|owner| owner.id != id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{self, File};
    use std::hint::black_box;
    use std::os::unix::fs::FileExt;
    use std::sync::LazyLock;

    /// Sharing one also shows that a `Symbolizer` is `Send` and `Sync`.
    static OWN: LazyLock<Symbolizer> = LazyLock::new(own_process);

    fn own_process() -> Symbolizer {
        Symbolizer::for_process(std::process::id(), &Options::default()).unwrap()
    }

    #[inline(never)]
    fn landmark() -> u64 {
        black_box(0x1a2d_3a4c) * black_box(7)
    }

    fn landmark_addr() -> ProcessAddr {
        ProcessAddr(landmark as *const () as u64)
    }

    #[test]
    fn an_address_has_its_name_binary_offsets_and_proof() {
        let addr = landmark_addr().plus(4);
        let found = OWN.resolve(addr).unwrap();
        assert!(found.name.ends_with("::landmark"), "{found:?}");
        assert_eq!(OWN.function(addr).as_ref(), Ok(&found.name));
        assert_eq!(found.binary, std::env::current_exe().unwrap());
        assert_eq!(found.offset, 4);
        assert!(found.is_proven);

        let mut in_file = [0; 16];
        let mut in_memory = [0; 16];
        let binary = File::open(&found.binary).unwrap();
        binary
            .read_exact_at(&mut in_file, found.file_offset.unwrap())
            .unwrap();
        let memory = File::open("/proc/self/mem").unwrap();
        memory.read_exact_at(&mut in_memory, addr.0).unwrap();
        assert_eq!(in_file, in_memory);

        assert_eq!(OWN.resolve(ProcessAddr(0)), Err(Reason::NotMapped));
    }

    #[test]
    fn a_name_from_a_binary_that_could_not_be_verified_is_unproven() {
        let mut symbolizer = own_process();
        for region in &mut symbolizer.scan.regions {
            if let Ok(mapped) = &mut region.outcome {
                mapped.proof = proof::Proof::Unverified;
            }
        }
        let found = symbolizer.resolve(landmark_addr()).unwrap();
        assert!(found.name.ends_with("::landmark [unproven]"), "{found:?}");
        assert!(!found.is_proven);
    }

    #[test]
    fn a_missing_process_is_an_error_of_its_own_kind() {
        let beyond_pid_max = i32::MAX as u32;
        let error = Symbolizer::for_process(beyond_pid_max, &Options::default())
            .err()
            .unwrap();
        assert_eq!(error.kind(), ErrorKind::NoProcess);
    }

    #[test]
    fn a_map_has_each_function_at_its_address() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("own.map");
        // The second time, the map is up to date.
        OWN.write_map(&path).unwrap();
        OWN.write_map(&path).unwrap();
        let map = fs::read_to_string(&path).unwrap();
        let start = format!("{:x} ", landmark_addr().0);
        let line = map.lines().find(|line| line.starts_with(&start)).unwrap();
        assert!(
            line.ends_with(&OWN.function(landmark_addr()).unwrap()),
            "{line}"
        );
    }

    #[test]
    fn a_file_that_the_process_has_open_is_left_as_it_is() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = OWN.write_map(file.path()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::MapInUse);
        assert_eq!(fs::read(file.path()).unwrap(), b"");
    }

    #[test]
    fn the_map_of_a_pid_s_later_owner_is_not_written() {
        let mut symbolizer = own_process();
        let path = symbolizer.map_path();
        assert_eq!(
            path,
            Path::new(&format!("/tmp/perf-{}.map", std::process::id()))
        );
        // It is as if the scan had been of an earlier process with our pid.
        symbolizer.scan.process.id.start -= 1;
        let error = symbolizer.write_map(path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoProcess);
    }
}
