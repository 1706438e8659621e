//! The runtimes that we know, and how each is made to list its code. docs/runtimes.md has the same table.

use crate::text::Name;

#[derive(PartialEq, Eq)]
pub(crate) struct Runtime {
    name: &'static str,
    /// How the name of its program or library starts.
    files: &'static [&'static str],
    /// What to do so that it lists its code.
    step: &'static str,
    /// What its command line or environment holds if that has been done.
    signs: &'static [&'static str],
}

const JVM: &str = "the JVM";
/// What is left to do where a JVM's code cache cannot be read.
pub(crate) const JVM_MAP: &str = "from JDK 17, have it write a map with `jcmd PID Compiler.perfmap` while it is recorded, or \
                                  start it with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";

static RUNTIMES: [Runtime; 8] = [
    Runtime {
        name: "OpenJ9",
        files: &["libj9vm", "libj9jit"],
        step: "start it with -Xjit:perfTool, since only HotSpot's code cache can be read",
        signs: &["perfTool", "-XX:+PerfTool"],
    },
    Runtime { name: JVM, files: &["libjvm.so"], step: JVM_MAP, signs: &["-XX:+DumpPerfMapAtExit"] },
    Runtime {
        name: ".NET",
        files: &["libcoreclr.so", "memfd:doublemapper"],
        step: "start it with DOTNET_PerfMapEnabled=3 in its environment",
        signs: &["_PerfMapEnabled=1", "_PerfMapEnabled=2", "_PerfMapEnabled=3"],
    },
    Runtime {
        name: "Node",
        files: &["node", "libnode.so"],
        step: "start it with --perf-basic-prof, which NODE_OPTIONS takes too",
        signs: &["--perf-basic-prof", "--perf-prof", "--perf_basic_prof", "--perf_prof"],
    },
    Runtime { name: "Erlang", files: &["beam.smp"], step: "start it with +JPperf true", signs: &["JPperf"] },
    Runtime {
        name: "wasmtime",
        files: &["wasmtime", "libwasmtime.so", "_libwasmtime.so"],
        step: "start it with --profile=perfmap",
        signs: &["--profile"],
    },
    Runtime { name: "Ruby", files: &["ruby", "libruby"], step: "start it with --yjit-perf", signs: &["--yjit-perf"] },
    Runtime {
        name: "CPython",
        files: &["python", "libpython"],
        step: "start it with -X perf, or with PYTHONPERFSUPPORT=1 in its environment",
        signs: &["-X perf", "-Xperf", "PYTHONPERFSUPPORT=1", "PYTHON_PERF_JIT_SUPPORT=1"],
    },
];

impl Runtime {
    /// Whether each frame of its code has the caller's frame pointer beside the return address.
    pub fn has_frames(&self) -> bool {
        [JVM, ".NET", "Node", "wasmtime"].contains(&self.name)
    }

    /// The runtime of a process that maps these files. One that others are embedded in comes last.
    pub fn of<'a>(paths: impl Iterator<Item = &'a Name>) -> Option<&'static Self> {
        let index = |path: &Name| {
            let base = path.rsplit(|&byte| byte == b'/').next()?;
            let is_it = |start: &&str| {
                base.strip_prefix(start.as_bytes())
                    .is_some_and(|rest| matches!(rest, [] | b"js" | [b'.' | b' ' | b'-' | b'#' | b'0'..=b'9', ..]))
            };
            RUNTIMES.iter().position(|runtime| runtime.files.iter().any(is_it))
        };
        paths.filter_map(index).min().map(|index| &RUNTIMES[index])
    }

    /// Whether it was asked to list its code. `settings` are its arguments and environment, with blanks between.
    pub fn is_asked(&self, settings: &[u8]) -> bool {
        self.signs.iter().any(|sign| memchr::memmem::find(settings, sign.as_bytes()).is_some())
    }
}

/// What is known of a process with code that no log names.
#[derive(Default)]
pub(crate) struct Situation<'a> {
    pub runtime: Option<&'static Runtime>,
    pub pid: crate::id::Pid,
    pub has_logs: bool,
    /// Whether the runtime was asked to list its code.
    pub is_asked: bool,
    pub was_watched: bool,
    /// Whether anything looked at the process.
    pub was_seen: bool,
    /// For a gVisor guest, the start of a command that runs in its sandbox.
    pub guest_command: Option<&'a str>,
}

impl Situation<'_> {
    pub fn advice(&self) -> String {
        const WATCH: &str = "record with `perfmap-gen perf record`, or run `perfmap-gen watch` beside perf";
        let Self { pid, runtime, .. } = *self;
        let name = runtime.map_or("the runtime", |runtime| runtime.name);
        let step = runtime.map_or("make it write a perf map or a jitdump", |runtime| runtime.step);
        match self.guest_command {
            _ if name == JVM && !self.has_logs && !self.was_seen => {
                format!("the JVM had gone before its code cache was read; {WATCH}")
            }
            _ if name == JVM && self.has_logs => {
                format!("the JVM had no code there when it was read; {WATCH}, and record for longer")
            }
            None if name == JVM => {
                format!("the JVM's code cache could not be read, and `perfmap-gen explain --pid` says why; {step}")
            }
            _ if self.has_logs && self.was_watched => format!("{name} does not list this code, so nothing can name it"),
            _ if self.has_logs => format!("the map of {name} does not list this code, and may be out of date; {WATCH}"),
            Some(exec) => {
                let first = if self.is_asked {
                    String::new()
                } else {
                    format!("if {name} does not list its code yet, {step}; ")
                };
                format!(
                    "{first}while the sandbox runs, copy the map out with `{exec} sh -c 'cat /tmp/perf-*.map' > guest.map`, \
                     and give inject or report `--merge {pid}:guest.map`; or make /tmp a volume"
                )
            }
            None if self.is_asked && self.was_watched => format!(
                "{name} was asked to list its code, but wrote no file that we could read; give a copy with `--merge {pid}:FILE`"
            ),
            None if self.is_asked => format!(
                "{name} listed its code, but the file is out of reach; {WATCH}, or give a copy with `--merge {pid}:FILE`"
            ),
            None if self.was_seen => format!("{name} does not list its code; {step}"),
            None => format!("if {name} does not list its code yet, {step}; in a container, also {WATCH}"),
        }
    }
}
