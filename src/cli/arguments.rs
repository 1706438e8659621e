//! The command line. The man pages are made from this.

use super::values;
use crate::demangle::Demangle;
use crate::id::Pid;
use crate::locate::SiblingPath;
use crate::ops::inject::Mode;
use crate::ops::record::sampler::{CallGraph, EventSpec};
use crate::output::{Format, Key};
use crate::profile::times::Times;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// Make stock perf name code in containers, sandboxes and deleted binaries
///
/// With no command, it finds the binaries of running processes, writes /tmp/perf-PID.map, and saves
/// a snapshot for `inject`. perf reads that map only for anonymous memory; for code that has a
/// file, run `inject` on the recording.
#[derive(Parser)]
#[command(
    name = "perfmap-gen",
    version,
    arg_required_else_help = true,
    max_term_width = 100,
    disable_help_subcommand = true
)]
#[command(
    after_help = "Example:\n  perfmap-gen --pid 9512\n  perf record -p 9512 -- sleep 5\n  perfmap-gen inject -i perf.data --in-place\n  perf report\n\nExit status: 0 done, 1 failed, 2 bad usage, 3 incomplete under --strict or a parity mismatch."
)]
pub(super) struct Cli {
    #[command(flatten)]
    pub map: Map,
    #[command(flatten)]
    pub common: Common,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Args)]
pub(super) struct Select {
    /// A process or thread; a gVisor sentry stands for its whole sandbox
    #[arg(short, long, value_delimiter = ',', value_parser = values::pid)]
    pub pid: Vec<Pid>,
    /// The processes in a cgroup and below it
    #[arg(short = 'G', long, value_name = "PATH")]
    pub cgroup: Vec<PathBuf>,
    /// The processes of a container, by its name or the start of its ID
    #[arg(long, value_name = "NAME", value_parser = values::container)]
    pub container: Vec<String>,
    /// The containers of a Kubernetes pod, or with --container those of them
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = values::pod)]
    pub pod: Vec<String>,
    /// Another folder of runtime state to look for containers in (the runtime's --root)
    #[arg(long, value_name = "DIR")]
    pub runtime_root: Vec<PathBuf>,
    /// The processes whose comm or program name matches
    #[arg(long, value_name = "REGEX", value_parser = regex_lite::Regex::new)]
    pub name: Vec<regex_lite::Regex>,
    /// Every process
    #[arg(short, long, alias = "all-cpus")]
    pub all: bool,
}

#[derive(Args)]
pub(super) struct MapAccess {
    /// The mode of map files [default: 0600]
    #[arg(long, visible_alias = "mode", value_name = "OCTAL", value_parser = values::mode)]
    pub map_mode: Option<u32>,
    /// The owner of map files
    #[arg(long, visible_alias = "owner", value_name = "USER[:GROUP]", value_parser = values::owner)]
    pub map_owner: Option<(Option<u32>, Option<u32>)>,
}

#[derive(Args)]
pub(super) struct Map {
    #[command(flatten)]
    pub select: Select,
    /// Write the map here; - is standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Map the one --binary, with no process, at this load bias (hexadecimal)
    #[arg(long, value_name = "ADDR", value_parser = values::address, conflicts_with_all = ["pid", "cgroup", "container", "pod", "name", "all", "merge"])]
    pub base: Option<u64>,
    /// Fold in a perf map or a jitdump that was written inside the sandbox
    #[arg(long, value_name = "FILE")]
    pub merge: Vec<PathBuf>,
    /// Write the map only, with no snapshot
    #[arg(long)]
    pub no_save: bool,
    #[command(flatten)]
    pub access: MapAccess,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub(super) struct Common {
    /// A binary in another process's mount namespace; with a folder or no path, search there
    #[arg(long, global = true, value_name = "NSPID:PATH", value_parser = OsStringValueParser::new().try_map(values::sibling))]
    pub binary_ns: Vec<SiblingPath>,
    /// A copy of a binary, stripped or not, or a folder to search
    #[arg(long, global = true, value_name = "PATH")]
    pub binary: Vec<PathBuf>,
    /// A copy of the target's root, read on the host; with DIR,flat, its files all in one folder
    #[arg(long, global = true, value_name = "DIR")]
    pub symfs: Vec<PathBuf>,
    /// A folder of separate debug files
    #[arg(long, global = true, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
    /// The host's /proc, for a sidecar that has it mounted
    #[arg(long, global = true, value_name = "DIR")]
    pub proc: Option<PathBuf>,
    /// Where snapshots are kept [default: $XDG_STATE_HOME/perfmap-gen]
    #[arg(long, global = true, value_name = "DIR")]
    pub store: Option<PathBuf>,
    /// perf's build-ID cache [default: as perf has it, usually ~/.debug]
    #[arg(long, global = true, value_name = "DIR")]
    pub buildid_dir: Option<PathBuf>,
    /// How to show C++, Rust and OCaml names
    #[arg(long, global = true, value_name = "STYLE", value_enum, default_value_t, ignore_case = true)]
    pub demangle: Demangle,
    /// Print the result as JSON, and messages as JSON lines
    #[arg(long, global = true)]
    pub json: bool,
    /// Exit with 3 if some code has no name
    #[arg(long, global = true)]
    pub strict: bool,
    /// Print only warnings and errors
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// Print more
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
}

#[derive(Args)]
pub(super) struct Input {
    /// The recording: a file, a --threads folder, or - for standard input
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    pub input: PathBuf,
}

#[derive(Args)]
pub(super) struct Merge {
    /// A perf map or a jitdump for the process that has this pid in the recording
    #[arg(long, value_name = "PID:FILE", value_parser = OsStringValueParser::new().try_map(values::merge))]
    pub merge: Vec<(Pid, PathBuf)>,
}

#[derive(Args)]
pub(super) struct KernelFiles {
    /// The kernel's uncompressed image, shifted to the recorded base
    #[arg(short = 'k', long, value_name = "FILE")]
    pub vmlinux: Option<PathBuf>,
    /// A copy of /proc/kallsyms or a System.map, shifted to the recorded base
    #[arg(long, value_name = "FILE", conflicts_with = "vmlinux")]
    pub kallsyms: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Retention {
    /// Drop the snapshots of processes last seen longer ago than this
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = values::duration)]
    pub max_age: Duration,
    /// Drop the oldest snapshots until the store is this small
    #[arg(long, value_name = "SIZE", default_value = "10G", value_parser = values::size)]
    pub max_size: u64,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Say what was found where, what was not, and what to do
    #[command(after_help = "Example:\n  perfmap-gen explain --pid 9512\n  perfmap-gen explain -i perf.data")]
    Explain {
        #[command(flatten)]
        select: Select,
        /// A recording or a pack
        #[arg(short, long, value_name = "FILE", conflicts_with_all = ["pid", "cgroup", "container", "pod", "name", "all"])]
        input: Option<PathBuf>,
    },
    /// Rewrite a recording so that stock perf finds the names
    ///
    /// Each mapping that perf would miss or get wrong is pointed at an entry in perf's build-ID
    /// cache. Everything else is carried over unchanged.
    #[command(
        after_help = "Example:\n  perfmap-gen inject -i perf.data --in-place\n  perf record -o - -p 9512 -- sleep 5 | perfmap-gen inject -i - -o - | perf report -i -"
    )]
    #[command(group = clap::ArgGroup::new("result").required(true))]
    Inject {
        #[command(flatten)]
        input: Input,
        /// Write the result here; - is standard output
        #[arg(short, long, value_name = "FILE", group = "result")]
        output: Option<PathBuf>,
        /// Replace the recording
        #[arg(long, group = "result")]
        in_place: bool,
        /// How perf gets the names
        #[arg(long, value_enum, default_value_t, ignore_case = true)]
        mode: Mode,
        #[command(flatten)]
        merge: Merge,
    },
    /// Run stock perf, with names
    ///
    /// record keeps snapshots while perf runs, and then injects. top shows live names. report,
    /// script and annotate read a fixed copy of the recording. The perf is $PERF, or the one on
    /// PATH. Selectors, and other options for perfmap-gen, go before perf's command.
    #[command(
        after_help = "Example:\n  perfmap-gen perf --container web record -g -- sleep 10\n  perfmap-gen perf top -p 9512"
    )]
    Perf {
        #[command(flatten)]
        select: Select,
        /// perf's own options, then record, top, report, script or annotate, and its arguments
        #[arg(value_name = "ARGS", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Put a recording and all that it needs in one tar file
    #[command(after_help = "Example:\n  perfmap-gen pack -i perf.data -o profile.tar.zst")]
    Pack {
        #[command(flatten)]
        input: Input,
        /// The pack to write, compressed if it is NAME.tar.zst or NAME.tar.gz; - is standard output
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Leave out the code: names and lines still work, annotate and DWARF stacks do not
        #[arg(long)]
        symbols_only: bool,
        #[command(flatten)]
        merge: Merge,
    },
    /// Make a pack ready for stock perf on this machine
    ///
    /// It writes the recording to -o and its symbols to perf's build-ID cache, and nothing else.
    #[command(after_help = "Example:\n  perfmap-gen unpack profile.tar -o perf.data")]
    Unpack {
        /// The pack; - is standard input
        pack: PathBuf,
        /// The recording to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Keep snapshots and maps of processes, so that names outlive them
    ///
    /// It follows the descendants of each selected process, and stops with status 0 on SIGTERM.
    #[command(
        after_help = "Example:\n  perfmap-gen watch --container 3f9a --inject-dir /var/lib/perf\n  perfmap-gen watch --all --once -q"
    )]
    Watch(Watch),
    /// Prune the store, and our maps of dead processes
    #[command(after_help = "Example:\n  perfmap-gen gc --max-age 3d --max-size 2G --dry-run")]
    Gc {
        #[command(flatten)]
        retention: Retention,
        /// Also prune our entries in perf's cache by age; injected recordings then lose their names
        #[arg(long)]
        cache: bool,
        /// List what would be removed, and remove nothing
        #[arg(short = 'n', long)]
        dry_run: bool,
    },
    /// Record a profile without perf, as an ordinary perf.data
    #[command(
        after_help = "Example:\n  perfmap-gen record -g -p 9512 --duration 10s\n  perfmap-gen record --call-graph dwarf -- ./app"
    )]
    Record(Record),
    /// Show a recording or a pack without perf
    #[command(
        after_help = "Example:\n  perfmap-gen report --sort container,symbol\n  perfmap-gen report --time 10%-20% --focus parse -o flame.svg\n  perfmap-gen report -i new.data --baseline old.data"
    )]
    Report(Report),
    /// Compare our name for each sample with stock perf's
    #[command(after_help = "Example:\n  perfmap-gen parity -i perf.data")]
    Parity {
        #[command(flatten)]
        input: Input,
        /// Exit with 3 if more than this percentage is in conflict or named only by perf
        #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = values::percentage)]
        threshold: f64,
        /// Compare each sample's callers too
        #[arg(long)]
        stacks: bool,
        #[command(flatten)]
        kernel: KernelFiles,
    },
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  perfmap-gen completions bash > ~/.local/share/bash-completion/completions/perfmap-gen"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(super) struct Watch {
    #[command(flatten)]
    pub select: Select,
    /// Look once and exit, for cron
    #[arg(long)]
    pub once: bool,
    /// How often to poll, and to catch up on what is not urgent
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::interval)]
    pub interval: Duration,
    /// Inject each finished file of `perf record --switch-output` in this folder
    #[arg(long, value_name = "DIR")]
    pub inject_dir: Option<PathBuf>,
    /// Write counters to this file, for Prometheus's textfile collector
    #[arg(long, value_name = "FILE")]
    pub metrics_file: Option<PathBuf>,
    /// Keep snapshots only, and write no map files
    #[arg(long)]
    pub no_map: bool,
    #[command(flatten)]
    pub access: MapAccess,
    #[command(flatten)]
    pub retention: Retention,
}

#[derive(Args)]
pub(super) struct Record {
    #[command(flatten)]
    pub select: Select,
    /// A hardware or software event, with :u or :k for user space or the kernel alone
    #[arg(short, long, value_delimiter = ',', default_value = "cycles")]
    pub event: Vec<EventSpec>,
    /// Samples a second
    #[arg(short = 'F', long, value_name = "HZ", default_value = "4000", value_parser = values::positive)]
    pub freq: u64,
    /// One sample in this many events, instead of a frequency
    #[arg(short, long, value_name = "N", conflicts_with = "freq", value_parser = values::positive)]
    pub count: Option<u64>,
    /// Record call chains by frame pointers
    #[arg(short = 'g')]
    pub frame_pointers: bool,
    /// Record call chains: fp, dwarf, or dwarf,BYTES of stack
    #[arg(long, value_name = "METHOD", value_parser = values::call_graph)]
    pub call_graph: Option<CallGraph>,
    /// The pages in each CPU's buffer
    #[arg(short, long, value_name = "N", value_parser = values::pages)]
    pub mmap_pages: Option<usize>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub duration: Option<Duration>,
    /// The recording to write; an earlier one becomes FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    pub output: PathBuf,
    /// The command to record or, with a selector, to record for as long as it runs
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub(super) struct Report {
    #[command(flatten)]
    pub input: Input,
    /// Show what has changed since this recording or pack, by function name
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// What to write [default: flamegraph for -o NAME.svg, pprof for NAME.pb.gz, and else table]
    #[arg(long, value_enum, ignore_case = true)]
    pub format: Option<Format>,
    /// Write here instead of standard output
    #[arg(short, long, value_name = "FILE", default_value = "-", hide_default_value = true)]
    pub output: PathBuf,
    /// What tells rows apart [default: comm,dso,symbol, and symbol with --baseline]
    #[arg(short, long, value_name = "KEYS", value_enum, value_delimiter = ',', ignore_case = true)]
    pub sort: Vec<Key>,
    /// Only this event
    #[arg(short, long, value_name = "NAME")]
    pub event: Option<String>,
    /// Only these comms
    #[arg(short, long, alias = "comm", value_name = "NAMES")]
    pub comms: Vec<String>,
    /// Only these processes
    #[arg(long, value_delimiter = ',', value_parser = values::pid)]
    pub pid: Vec<Pid>,
    /// Only these threads
    #[arg(long, value_delimiter = ',', value_parser = values::pid)]
    pub tid: Vec<Pid>,
    /// Only these times, as for perf: START,STOP in seconds, 10%-20%, or 10%/2
    #[arg(long, value_name = "RANGES")]
    pub time: Option<Times>,
    /// Only stacks that have a function that matches
    #[arg(long, value_name = "REGEX", value_parser = regex_lite::Regex::new)]
    pub focus: Vec<regex_lite::Regex>,
    /// Leave out stacks that have a function that matches
    #[arg(long, value_name = "REGEX", value_parser = regex_lite::Regex::new)]
    pub ignore: Vec<regex_lite::Regex>,
    /// Only this container, by its name or the start of its ID
    #[arg(long, value_name = "NAME", value_parser = values::container)]
    pub container: Vec<String>,
    /// Only this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = values::pod)]
    pub pod: Vec<String>,
    /// Only samples in these libraries
    #[arg(short, long, aliases = ["dso", "library"], value_name = "NAMES")]
    pub dsos: Vec<String>,
    /// Only samples in these functions
    #[arg(short = 'S', long, alias = "symbol", value_name = "NAMES")]
    pub symbols: Vec<String>,
    /// Show each function's share with all that it calls (the default with call chains and no --baseline)
    #[arg(long, overrides_with = "no_children")]
    pub children: bool,
    /// Show only each function's own share
    #[arg(long)]
    pub no_children: bool,
    /// Show inlined calls as frames
    #[arg(long)]
    pub inline: bool,
    /// Show source lines
    #[arg(long)]
    pub lines: bool,
    /// Leave out rows and branches below this share [default: 0, and 0.5 for the tree]
    #[arg(long, value_name = "PERCENT", value_parser = values::percentage)]
    pub percent_limit: Option<f64>,
    /// Accepted for perf's sake: the output is always plain
    #[arg(long, hide = true)]
    pub stdio: bool,
    #[command(flatten)]
    pub kernel: KernelFiles,
    #[command(flatten)]
    pub merge: Merge,
}
