//! The runtimes that we know, and how each is made to list its code. docs/runtimes.md has the same table.

use crate::base::text::Name;
use memchr::memmem;
use std::collections::BTreeSet;

#[derive(PartialEq, Eq)]
pub(crate) struct Runtime {
    pub(super) name: &'static str,
    /// How the name of its program or library starts.
    files: &'static [&'static str],
    pub(super) listing: Listing,
    /// What its command line or environment holds if it has been asked to list its code.
    signs: &'static [&'static str],
}

/// How a runtime is made to list its code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Listing {
    /// By this step.
    After(&'static str),
    /// It has no setting for that.
    Never,
    /// It makes code only in order to list it, so any code that has no name is another JIT's.
    Trampolines,
}

pub(super) const JVM: &str = "the JVM";
pub(super) const NODE: &str = "Node";
pub(super) const DOTNET: &str = ".NET";
pub(super) const PHP: &str = "PHP";
pub(super) const CPYTHON: &str = "CPython";

/// What is left to do where a JVM's code cache cannot be read.
pub(crate) const JVM_MAP: &str = "from JDK 17, have it write a map with `jcmd PID Compiler.perfmap` while it is recorded, or \
                                  start it with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";

const V8_SIGNS: &[&str] = &[
    "--perf-basic-prof",
    "--perf-prof",
    "--perf_basic_prof",
    "--perf_prof",
];

const PYTHON_SIGNS: &[&str] = &[
    "-X perf",
    "-Xperf",
    "PYTHONPERFSUPPORT=1",
    "PYTHON_PERF_JIT_SUPPORT=1",
];

/// A process may match several, and then the first counts. So a runtime in which others are embedded comes last.
static RUNTIMES: [Runtime; 15] = [
    Runtime {
        name: "OpenJ9",
        files: &["libj9vm", "libj9jit"],
        listing: Listing::After(
            "start it with -Xjit:perfTool, since only HotSpot's code cache can be read",
        ),
        signs: &["perfTool", "-XX:+PerfTool"],
    },
    Runtime {
        name: JVM,
        files: &["libjvm.so"],
        listing: Listing::After(JVM_MAP),
        signs: &["-XX:+DumpPerfMapAtExit"],
    },
    Runtime {
        name: DOTNET,
        files: &["libcoreclr.so", "memfd:doublemapper"],
        listing: Listing::After("start it with DOTNET_PerfMapEnabled=3 in its environment"),
        signs: &[
            "_PerfMapEnabled=1",
            "_PerfMapEnabled=2",
            "_PerfMapEnabled=3",
        ],
    },
    Runtime {
        name: "Mono",
        files: &["mono", "libmonosgen", "libmonoboehm"],
        listing: Listing::After("start it with --jitmap, which MONO_ENV_OPTIONS takes too"),
        signs: &["--jitmap", "--jitdump"],
    },
    Runtime {
        name: NODE,
        files: &["node", "libnode.so"],
        listing: Listing::After("start it with --perf-basic-prof, which NODE_OPTIONS takes too"),
        signs: V8_SIGNS,
    },
    Runtime {
        name: "Deno",
        files: &["deno"],
        listing: Listing::After("start it with --v8-flags=--perf-basic-prof"),
        signs: V8_SIGNS,
    },
    Runtime {
        name: "Bun",
        files: &["bun"],
        listing: Listing::After("start it with BUN_JSC_useJITDump=1 in its environment"),
        signs: &["BUN_JSC_useJITDump=1", "BUN_JSC_useJITDump=true"],
    },
    Runtime {
        name: "Erlang",
        files: &["beam.smp"],
        listing: Listing::After("start it with +JPperf true, which ERL_FLAGS takes too"),
        // `JPperf fp` only turns frame pointers on.
        signs: &["JPperf true", "JPperf map", "JPperf dump"],
    },
    Runtime {
        name: "Julia",
        files: &["libjulia"],
        listing: Listing::After("start it with ENABLE_JITPROFILING=1 in its environment"),
        signs: &["ENABLE_JITPROFILING=1"],
    },
    Runtime {
        name: "wasmtime",
        files: &["wasmtime", "libwasmtime.so", "_libwasmtime.so"],
        listing: Listing::After(
            "start it with --profile=perfmap, or set the profiler in its Config to perfmap where it is a library",
        ),
        signs: &[
            "--profile=perfmap",
            "--profile perfmap",
            "--profile=jitdump",
            "--profile jitdump",
        ],
    },
    Runtime {
        name: "PostgreSQL",
        files: &["postgres"],
        listing: Listing::After(
            "set jit_profiling_support=on in postgresql.conf, reload it, and connect again",
        ),
        signs: &["jit_profiling_support=on"],
    },
    Runtime {
        name: PHP,
        files: &["php", "libphp"],
        listing: Listing::After(
            "start it with -d opcache.jit_debug=0x10, or put that setting in php.ini",
        ),
        signs: &["jit_debug=0x1", "jit_debug=0x2", "jit_debug=0x3"],
    },
    Runtime {
        name: "Ruby",
        files: &["ruby", "libruby"],
        // A server overwrites its command line, so that does not show which JIT it has.
        listing: Listing::After(
            "start it with --yjit-perf if it runs YJIT, or with --zjit-perf if it runs ZJIT; RUBYOPT takes them too",
        ),
        signs: &["--yjit-perf", "--zjit-perf"],
    },
    Runtime {
        name: "Numba",
        files: &["libllvmlite.so"],
        listing: Listing::Never,
        signs: PYTHON_SIGNS,
    },
    Runtime {
        name: CPYTHON,
        files: &["python", "libpython"],
        listing: Listing::Trampolines,
        signs: PYTHON_SIGNS,
    },
];

impl Runtime {
    /// Whether the lines in its process's map are its own, which it writes at once. CPython may have any JIT in it.
    pub fn lists_promptly(&self) -> bool {
        self.listing != Listing::Trampolines
    }

    /// Whether each frame of its code has the caller's frame pointer beside the return address.
    pub fn has_frames(&self) -> bool {
        [JVM, DOTNET, NODE, "Deno", "wasmtime"].contains(&self.name)
    }

    /// The runtime of a process that maps these files.
    pub fn of<'a>(paths: impl Iterator<Item = &'a Name>) -> Option<&'static Self> {
        Self::all_of(paths).first().copied()
    }

    /// All the runtimes in a process that maps these files. The first is the likeliest maker of its JIT code.
    pub fn all_of<'a>(paths: impl Iterator<Item = &'a Name>) -> Vec<&'static Self> {
        let indexes: BTreeSet<usize> = paths.filter_map(index_of_runtime).collect();
        indexes.into_iter().map(|index| &RUNTIMES[index]).collect()
    }

    fn has_file(&self, file_name: &[u8]) -> bool {
        self.files.iter().any(|stem| has_stem(file_name, stem))
    }

    /// Whether it was asked to list its code. `settings` are its arguments and environment, with blanks between.
    pub fn is_asked(&self, settings: &[u8]) -> bool {
        contains_any(settings, self.signs)
    }
}

/// The place in [`RUNTIMES`] of the runtime whose program or library is at `path`.
fn index_of_runtime(path: &Name) -> Option<usize> {
    let file_name = path.rsplit(|&byte| byte == b'/').next()?;
    RUNTIMES
        .iter()
        .position(|runtime| runtime.has_file(file_name))
}

/// Whether a file is called `stem`, perhaps with an ending as in `nodejs`, `python3.12` or `node (deleted)`.
fn has_stem(file_name: &[u8], stem: &str) -> bool {
    matches!(
        file_name.strip_prefix(stem.as_bytes()),
        Some([] | b"js" | [b'.' | b' ' | b'-' | b'#' | b'0'..=b'9', ..])
    )
}

fn contains_any(settings: &[u8], signs: &[&str]) -> bool {
    signs
        .iter()
        .any(|sign| memmem::find(settings, sign.as_bytes()).is_some())
}

/// Whether a process's arguments or environment make it leave some code out of its log. Node then lists no regular
/// expressions or stubs, and those take the place of functions that have been collected.
pub(crate) fn omits_code(settings: &[u8]) -> bool {
    contains_any(settings, &["prof-only-functions", "prof_only_functions"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_is_known_by_the_files_that_it_maps() {
        for (paths, expected) in [
            (&["/usr/bin/nodejs"][..], Some("Node")),
            (&["/usr/bin/node (deleted)"], Some("Node")),
            (&["/usr/bin/node_exporter", "/node/app"], None),
            (&["/usr/bin/python3.12"], Some("CPython")),
            (&["/usr/bin/python3", "/jdk/libjvm.so"], Some(JVM)),
            (&["/jdk/libjvm.so", "/jdk/libj9vm29.so"], Some("OpenJ9")),
            (&["/usr/sbin/php-fpm8.2"], Some("PHP")),
            (&["/usr/sbin/apache2", "/usr/lib/libphp8.2.so"], Some("PHP")),
            (
                &["/usr/bin/python3", "/lib/libjulia.so.1.12"],
                Some("Julia"),
            ),
            (&["/usr/bin/bundler", "/usr/bin/monolith"], None),
        ] {
            let names: Vec<_> = paths.iter().map(|path| Name::new(*path)).collect();
            let found = Runtime::of(names.iter()).map(|runtime| runtime.name);
            assert_eq!(found, expected, "{paths:?}");
        }
    }

    #[test]
    fn only_a_setting_that_lists_code_counts_as_asking() {
        for (path, settings, expected) in [
            ("/beam.smp", "beam.smp -JPperf true", true),
            ("/beam.smp", "beam.smp -JPperf fp", false),
            ("/wasmtime", "wasmtime run --profile jitdump a.wasm", true),
            ("/wasmtime", "wasmtime run --profile=guest a.wasm", false),
            ("/ruby", "ruby RUBYOPT=--zjit-perf", true),
            ("/ruby", "ruby --zjit", false),
        ] {
            let runtime = Runtime::of([Name::new(path)].iter()).unwrap();
            assert_eq!(
                runtime.is_asked(settings.as_bytes()),
                expected,
                "{settings}"
            );
        }
    }
}
