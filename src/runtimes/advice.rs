//! What the user can do about a runtime's code that has no names. It never asks for what is known to be on.

use super::runtime::{CPYTHON, DOTNET, JVM, JVM_MAP, Listing, NODE, PHP, Runtime};
use crate::base::id::Pid;
use crate::base::reason::Reason;
use crate::base::text::Name;

/// The step for code that can be named only if we are there while it runs.
const WATCH: &str = "record again with `perfmap-gen perf record`, or run `perfmap-gen watch` beside perf and then inject";
/// The step for a JIT that we do not know.
const ANY_LISTING: &str = "make it write a perf map or a jitdump";

/// What is known of a process with code that no log names.
#[derive(Default)]
pub(crate) struct Situation {
    /// As [`Runtime::all_of`] gives them.
    pub runtimes: Vec<&'static Runtime>,
    pub pid: Pid,
    pub has_logs: bool,
    /// Whether the first runtime was asked to list its code.
    pub is_asked: bool,
    pub was_watched: bool,
    /// Whether anything scanned the process.
    pub was_seen: bool,
    /// For a gVisor guest, the start of a command that runs in its sandbox.
    pub guest_command: Option<String>,
}

impl Situation {
    /// Why the code in the mapping with this name has no names, and what the user can do about it.
    pub fn advice(&self, mapping: &Name, reason: Reason) -> String {
        if reason == Reason::Assembly {
            return self.advice_for_assembly().into();
        }
        let Some(runtime) = self.runtimes.first() else {
            return self.advice_to_list("the runtime", ANY_LISTING);
        };
        if runtime.name == JVM
            && let Some(advice) = self.advice_for_jvm()
        {
            return advice;
        }
        // PHP's own JIT has memory that the workers share, and which therefore has a name such as /dev/zero.
        if runtime.name == PHP && is_private_memory(mapping) {
            return "this is not the memory of PHP's JIT, and is most likely that of regular expressions, which nothing \
                    lists; start it with -d pcre.jit=0 to have them run in PCRE's own functions"
                .into();
        }
        let name = runtime.name;
        match runtime.listing {
            Listing::After(step) if name == NODE && !self.is_asked => self.advice_for_node(step),
            Listing::After(step) => self.advice_to_list(name, step),
            Listing::Never => {
                format!("{name} has no setting that lists its code, so nothing can name it")
            }
            Listing::Trampolines => self.advice_beside_trampolines(name),
        }
    }

    /// The advice for a runtime that lists its code after `step`.
    fn advice_to_list(&self, name: &str, step: &str) -> String {
        if self.has_logs && !self.is_asked && self.has_host_runtime() {
            return format!(
                "the process's logs may be another runtime's; if {name} does not list its code yet, {step}"
            );
        }
        if self.has_logs && self.was_watched {
            return format!("{name} does not list this code, so nothing can name it");
        }
        if self.has_logs {
            return format!(
                "the map of {name} does not list this code, and may be out of date; {WATCH}"
            );
        }
        if self.is_asked {
            return self.advice_to_fetch_log(name);
        }
        if self.guest_command.is_some() {
            let copy_out = self.advice_to_fetch_log(name);
            format!("if {name} does not list its code yet, {step}; {copy_out}")
        } else if self.was_seen {
            format!("{name} does not list its code; {step}")
        } else {
            format!("if {name} does not list its code yet, {step}; in a container, also {WATCH}")
        }
    }

    /// Whether the first runtime is embedded in a CPython, which may have logs of its own.
    fn has_host_runtime(&self) -> bool {
        matches!(self.runtimes[..], [_, .., host] if host.name == CPYTHON)
    }

    /// The advice for a log that was written, and that we do not have.
    fn advice_to_fetch_log(&self, name: &str) -> String {
        let pid = self.pid;
        if let Some(exec) = &self.guest_command {
            format!(
                "while the sandbox runs, copy the map out with `{exec} sh -c 'cat /tmp/perf-*.map' > guest.map`, \
                 and give inject or report `--merge {pid}:guest.map`; or make /tmp a volume"
            )
        } else if self.was_watched {
            format!(
                "{name} was asked to list its code, but wrote no file that we could read; give a copy with `--merge {pid}:FILE`"
            )
        } else {
            format!(
                "{name} listed its code, but the file is out of reach; {WATCH}, or give a copy with `--merge {pid}:FILE`"
            )
        }
    }

    /// The runtime's own flag names none of this code, so it is never the advice.
    fn advice_beside_trampolines(&self, name: &str) -> String {
        if self.is_asked && !self.has_logs {
            return self.advice_to_fetch_log(name);
        }
        let other_jit = format!("a library in {name} made this code; {ANY_LISTING}");
        if self.has_logs || (self.was_seen && self.guest_command.is_none()) {
            return other_jit;
        }
        let fetch = match self.guest_command {
            Some(_) => self.advice_to_fetch_log(name),
            None => WATCH.into(),
        };
        format!("if {name} wrote a map, {fetch}; if not, {other_jit}")
    }

    /// No map has the code that is precompiled in an assembly. The JIT must compile it again, and list that.
    fn advice_for_assembly(&self) -> &'static str {
        let is_dotnet = self.runtimes.iter().any(|runtime| runtime.name == DOTNET);
        if is_dotnet && (self.is_asked || self.has_logs) {
            "start it with DOTNET_ReadyToRun=0 too, so that the JIT compiles and lists that code"
        } else {
            Reason::Assembly.advice()
        }
    }

    /// Node needs its flag only for the code that we do not find in its memory.
    fn advice_for_node(&self, step: &str) -> String {
        const UNREAD: &str =
            "this is WebAssembly, or code that was gone when Node's memory was read";
        if self.has_logs && self.was_watched {
            format!("{UNREAD}; if Node does not list its code yet, {step}")
        } else if self.has_logs {
            format!(
                "{UNREAD}; {WATCH}; for WebAssembly, if Node does not list its code yet, {step}"
            )
        } else if self.guest_command.is_some() {
            self.advice_to_list(NODE, step)
        } else if self.was_seen {
            format!(
                "no code could be read from Node's memory, and `perfmap-gen explain --pid` says why; {step}"
            )
        } else {
            format!("Node had gone before its code was read from its memory; {WATCH}")
        }
    }

    /// The JVM needs no setting, since we read its code cache. Where that failed in a sandbox, the general advice
    /// applies, which is to copy a map out.
    fn advice_for_jvm(&self) -> Option<String> {
        if self.has_logs {
            Some(format!(
                "the JVM had no code there when it was read; {WATCH}, and record for longer"
            ))
        } else if !self.was_seen {
            Some(format!(
                "the JVM had gone before its code cache was read; {WATCH}"
            ))
        } else if self.guest_command.is_none() {
            Some(format!(
                "the JVM's code cache could not be read, and `perfmap-gen explain --pid` says why; {JVM_MAP}"
            ))
        } else {
            None
        }
    }
}

/// Whether a mapping with this name is anonymous memory that no other process shares.
fn is_private_memory(mapping: &Name) -> bool {
    mapping.is_empty() || mapping.starts_with(b"//anon")
}

/// The stacks that a recording has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stacks {
    None,
    FramePointers,
    Dwarf,
}

/// How a CPython is run and recorded. All its samples have names, but those are the interpreter's. Python's own
/// functions are the interpreter's callers, and only if it lists them.
pub(crate) struct PythonUse {
    /// The 11 of 3.11, if the names of its files tell.
    minor_version: Option<u32>,
    pub lists_functions: bool,
    /// `None` if there is no recording.
    pub stacks: Option<Stacks>,
}

impl PythonUse {
    /// The first version that can list its functions is 3.12.
    const FIRST_LISTING: u32 = 12;

    /// `None` unless the runtime of a process that maps these files is CPython.
    pub fn of<'a>(paths: impl Iterator<Item = &'a Name>) -> Option<Self> {
        let paths: Vec<&Name> = paths.collect();
        if Runtime::of(paths.iter().copied())?.name != CPYTHON {
            return None;
        }
        Some(Self {
            minor_version: paths.into_iter().find_map(minor_version),
            lists_functions: false,
            stacks: None,
        })
    }

    /// What is left to do in order to see Python's functions, if anything is.
    pub fn advice(&self) -> Option<String> {
        const FLAG: &str = "with -X perf, or with PYTHONPERFSUPPORT=1 in its environment";
        let mut steps = Vec::new();
        if !self.lists_functions {
            steps.push(match self.minor_version {
                Some(minor) if minor < Self::FIRST_LISTING => {
                    format!(
                        "run CPython 3.12 or later in place of this 3.{minor}, and start it {FLAG}"
                    )
                }
                _ => format!("start CPython (3.12 or later) {FLAG}"),
            });
        }
        match self.stacks {
            None | Some(Stacks::None) => steps.push(
                "record stacks with --call-graph dwarf, or with -g if CPython was built with frame pointers".into(),
            ),
            Some(Stacks::FramePointers) if !self.lists_functions => steps.push(
                "use --call-graph dwarf in place of -g, unless CPython was built with frame pointers".into(),
            ),
            Some(Stacks::FramePointers | Stacks::Dwarf) => {}
        }
        // A process that lists its functions has done its part, and nothing says how it will be recorded.
        if steps.is_empty() || (self.lists_functions && self.stacks.is_none()) {
            return None;
        }
        Some(format!(
            "to see Python's own functions, {}",
            steps.join("; and ")
        ))
    }
}

/// The 11 of `python3.11` or `libpython3.11.so.1.0`.
fn minor_version(path: &Name) -> Option<u32> {
    let name = path.base().to_string();
    let rest = name.trim_start_matches("lib").strip_prefix("python3.")?;
    rest.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(paths: &str) -> Vec<Name> {
        paths.split(' ').map(Name::new).collect()
    }

    fn watched(paths: &str) -> Situation {
        Situation {
            runtimes: Runtime::all_of(names(paths).iter()),
            was_watched: true,
            was_seen: true,
            ..Situation::default()
        }
    }

    #[test]
    fn the_advice_has_the_runtime_s_setting_until_that_is_on() {
        let shared = Name::new("/dev/zero (deleted)");
        for (paths, setting) in [
            ("/php8.2", "opcache.jit_debug=0x10"),
            ("/ruby", "--yjit-perf"),
            ("/ruby", "--zjit-perf"),
            ("/beam.smp", "+JPperf true"),
            ("/julia /libjulia.so.1", "ENABLE_JITPROFILING=1"),
            ("/deno", "--v8-flags=--perf-basic-prof"),
            ("/bun", "BUN_JSC_useJITDump=1"),
            ("/mono-sgen", "--jitmap"),
            ("/postgres", "jit_profiling_support=on"),
            ("/wasmtime", "--profile=perfmap"),
        ] {
            for (is_asked, has_logs) in [(false, false), (true, false), (false, true)] {
                let situation = Situation {
                    is_asked,
                    has_logs,
                    ..watched(paths)
                };
                let advice = situation.advice(&shared, Reason::Anonymous);
                assert_eq!(advice.contains(setting), !is_asked && !has_logs, "{advice}");
            }
        }
    }

    #[test]
    fn a_flag_is_not_advised_for_code_that_it_would_not_list() {
        for (paths, has_logs, expected, unwanted) in [
            ("/python3", false, "a library in CPython", "-X perf"),
            ("/python3 /libllvmlite.so", false, "Numba has no", "-X perf"),
            ("/python3 /_libwasmtime.so", true, "Config", "nothing can"),
            ("/php", false, "pcre.jit=0", "jit_debug"),
        ] {
            let situation = Situation {
                has_logs,
                ..watched(paths)
            };
            let advice = situation.advice(&Name::new("//anon"), Reason::Anonymous);
            assert!(
                advice.contains(expected) && !advice.contains(unwanted),
                "{advice}"
            );
        }
    }

    #[test]
    fn precompiled_code_needs_a_map_only_if_there_is_none() {
        for is_asked in [false, true] {
            let situation = Situation {
                is_asked,
                ..watched("/libcoreclr.so")
            };
            let advice = situation.advice(&Name::new("/a.dll"), Reason::Assembly);
            assert!(advice.contains("DOTNET_ReadyToRun=0"), "{advice}");
            assert_eq!(advice.contains("PerfMapEnabled"), !is_asked, "{advice}");
        }
    }

    #[test]
    fn python_s_functions_need_a_version_a_flag_and_stacks() {
        let steps = ["this 3.11", "-X perf", "--call-graph dwarf"];
        for (paths, lists_functions, stacks, expected) in [
            ("/python3.11", false, Some(Stacks::None), [true, true, true]),
            (
                "/python /libpython3.11.so.1.0",
                false,
                None,
                [true, true, true],
            ),
            (
                "/python3.13",
                false,
                Some(Stacks::FramePointers),
                [false, true, true],
            ),
            (
                "/python3.13",
                false,
                Some(Stacks::Dwarf),
                [false, true, false],
            ),
            (
                "/python3.13",
                true,
                Some(Stacks::None),
                [false, false, true],
            ),
            ("/python3.13", true, Some(Stacks::Dwarf), [false; 3]),
            ("/python3.13", true, None, [false; 3]),
        ] {
            let python = PythonUse {
                lists_functions,
                stacks,
                ..PythonUse::of(names(paths).iter()).unwrap()
            };
            let advice = python.advice().unwrap_or_default();
            assert_eq!(
                steps.map(|step| advice.contains(step)),
                expected,
                "{advice}"
            );
        }
        assert!(PythonUse::of(names("/python3 /libjvm.so").iter()).is_none());
    }
}
