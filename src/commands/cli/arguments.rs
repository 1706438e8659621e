//! The commands and their options.
//!
//! Each doc comment here is a text of `--help` and of the man pages. The structs that are flattened into a command
//! have none, since clap would take it for the description of that command.

use super::values::{self, UserAndGroup};
use crate::base::id::Pid;
use crate::capture::locate::{DebugServer, SiblingPath};
use crate::commands::inject::InjectMode;
use crate::commands::record::event::{CallGraph, EventSpec};
use crate::report::output::{Format, SortKey};
use crate::report::profile::times::Times;
use crate::symbols::demangle::Demangle;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// Make stock perf name code in containers, sandboxes and deleted binaries
///
/// The quickest way is to put perfmap-gen in front of perf: see `perfmap-gen perf --help`.
///
/// With no command, it finds the binaries of the running processes that you select, and writes
/// /tmp/perf-PID.map for each. perf reads that map only for anonymous memory. For code that has a
/// file, even a deleted one, also run `perfmap-gen inject` on the recording.
///
/// It also saves a snapshot of each process, which is its mappings and a copy of its binaries, so
/// that `inject` works after the process has exited.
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
    pub map: MapArgs,
    #[command(flatten)]
    pub common: CommonArgs,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Args)]
pub(super) struct SelectorArgs {
    /// Select a process or thread; the pid of a gVisor sentry selects its whole sandbox
    #[arg(short, long, value_delimiter = ',', value_parser = values::pid)]
    pub pid: Vec<Pid>,
    /// Select the processes in this cgroup and in those below it
    #[arg(short = 'G', long, value_name = "PATH")]
    pub cgroup: Vec<PathBuf>,
    /// Select the processes of a container, by its name or the start of its ID
    #[arg(long, value_name = "NAME", value_parser = values::container)]
    pub container: Vec<String>,
    /// Select the containers of a pod of Kubernetes or podman; add --container to select only some of them
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = values::pod)]
    pub pod: Vec<String>,
    /// Also look for containers in this state directory, as given to the --root option of runc, crun or runsc
    #[arg(long, value_name = "DIR")]
    pub runtime_root: Vec<PathBuf>,
    /// Select the processes whose comm or program name matches
    #[arg(long, value_name = "REGEX", value_parser = regex_lite::Regex::new)]
    pub name: Vec<regex_lite::Regex>,
    /// Select every process
    #[arg(short, long, alias = "all-cpus")]
    pub all: bool,
}

#[derive(Args)]
pub(super) struct MapAccessArgs {
    /// The permissions of the map files [default: 0600]
    #[arg(long, visible_alias = "mode", value_name = "OCTAL", value_parser = values::mode)]
    pub map_mode: Option<u32>,
    /// The owner of the map files [default: the process's user, so that a JIT in the process can still write there]
    #[arg(long, visible_alias = "owner", value_name = "USER[:GROUP]", value_parser = values::owner)]
    pub map_owner: Option<UserAndGroup>,
}

#[derive(Args)]
pub(super) struct MapArgs {
    #[command(flatten)]
    pub select: SelectorArgs,
    /// Write the map to this file instead of /tmp/perf-PID.map; - is standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Write the map of one --binary file instead of a process, adding this load bias (hexadecimal) to its addresses
    #[arg(long, value_name = "ADDR", value_parser = values::address, conflicts_with_all = ["pid", "cgroup", "container", "pod", "name", "all", "merge"])]
    pub base: Option<u64>,
    /// Add the names from a perf map or a jitdump that was written inside the sandbox
    #[arg(long, value_name = "FILE")]
    pub merge: Vec<PathBuf>,
    /// Write only the map, and save no snapshot for `inject`
    #[arg(long)]
    pub no_save: bool,
    #[command(flatten)]
    pub access: MapAccessArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub(super) struct CommonArgs {
    /// Take a binary from PATH in the mount namespace of the process NSPID; a directory is searched, and with no PATH its whole root is
    #[arg(long, global = true, value_name = "NSPID:PATH", value_parser = OsStringValueParser::new().try_map(values::sibling))]
    pub binary_ns: Vec<SiblingPath>,
    /// Use this copy of a binary, stripped or not, or search this directory for one
    #[arg(long, global = true, value_name = "PATH")]
    pub binary: Vec<PathBuf>,
    /// Look for binaries in this copy of the target's root, on the host; write DIR,flat if they are all directly in DIR
    #[arg(long, global = true, value_name = "DIR")]
    pub symfs: Vec<PathBuf>,
    /// Look for binaries in this container image, which is the output of `docker save` or an OCI layout; write FILE:NAME to choose one of several
    #[arg(long, global = true, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// Also look for separate debug files in this directory, .deb, .ddeb or tar file; a directory may hold such files too
    #[arg(long, global = true, value_name = "PATH")]
    pub debug_dir: Vec<PathBuf>,
    /// Download debug files from this debuginfod server, or with `distro` from the public server of each binary's distribution; this sends it build IDs
    #[arg(long, global = true, value_name = "distro|URL", value_parser = values::debug_server)]
    pub debuginfod: Vec<DebugServer>,
    /// Read this directory instead of /proc, as in a container that has the host's /proc mounted
    #[arg(long, global = true, value_name = "DIR")]
    pub proc: Option<PathBuf>,
    /// The directory for snapshots, which are the saved mappings and binaries of processes [default: $XDG_STATE_HOME/perfmap-gen]
    #[arg(long, global = true, value_name = "DIR")]
    pub store: Option<PathBuf>,
    /// Remove the oldest snapshots to keep the store within this size [default: 10G for `watch` and `gc`, and otherwise that of the last `watch`]
    #[arg(long, global = true, value_name = "SIZE", value_parser = values::size)]
    pub max_size: Option<u64>,
    /// perf's build-ID cache [default: the one that perf uses, usually ~/.debug]
    #[arg(long, global = true, value_name = "DIR")]
    pub buildid_dir: Option<PathBuf>,
    /// How to show C++, Rust and OCaml names
    #[arg(
        long,
        global = true,
        value_name = "STYLE",
        value_enum,
        default_value_t,
        ignore_case = true
    )]
    pub demangle: Demangle,
    /// Print the result as JSON, and messages as JSON lines
    #[arg(long, global = true)]
    pub json: bool,
    /// Exit with status 3 if a binary is missing or a name is unproven
    #[arg(long, global = true)]
    pub strict: bool,
    /// Print only warnings and errors
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// Also print details of each step
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
}

#[derive(Args)]
pub(super) struct InputArgs {
    /// The recordings: perf.data files, directories of them or from `perf record --threads`, or - for standard input
    #[arg(short, long, value_name = "FILE", default_value = "perf.data", num_args = 1..)]
    pub input: Vec<PathBuf>,
    #[command(flatten)]
    pub span: SpanArgs,
}

#[derive(Args)]
pub(super) struct SpanArgs {
    /// Leave out what was recorded before this local time, such as 02:00, '2026-12-29 02:00' or -10m; `report` leaves out samples, and other commands whole files
    #[arg(long, value_name = "TIME", value_parser = values::time, allow_hyphen_values = true)]
    pub since: Option<i64>,
    /// Leave out what was recorded from this local time on
    #[arg(long, value_name = "TIME", value_parser = values::time, allow_hyphen_values = true)]
    pub until: Option<i64>,
}

#[derive(Args)]
pub(super) struct MergeArgs {
    /// Add the names from a perf map or a jitdump to the process that has this pid in the recording
    #[arg(long, value_name = "PID:FILE", value_parser = OsStringValueParser::new().try_map(values::merge))]
    pub merge: Vec<(Pid, PathBuf)>,
}

#[derive(Args)]
pub(super) struct KernelArgs {
    /// Take kernel symbols from this uncompressed image; they are relocated to where the recorded kernel was loaded
    #[arg(short = 'k', long, value_name = "FILE")]
    pub vmlinux: Option<PathBuf>,
    /// Take kernel symbols from this copy of /proc/kallsyms or System.map; they are relocated to where the recorded kernel was loaded
    #[arg(long, value_name = "FILE", conflicts_with = "vmlinux")]
    pub kallsyms: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct RetentionArgs {
    /// Remove the snapshot of a process that has not been seen for this long
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = values::duration)]
    pub max_age: Duration,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Explain why code has no name, and what to do about it
    ///
    /// It lists each binary of the selected processes, or of a recording: where it was found, how it
    /// was verified to be the mapped file, and whether stock perf finds it too. Each binary that lacks
    /// names gets a reason and a next step.
    #[command(
        after_help = "Example:\n  perfmap-gen explain --pid 9512\n  perfmap-gen explain -i perf.data"
    )]
    Explain {
        #[command(flatten)]
        select: SelectorArgs,
        /// Explain these recordings, files from `pack` or directories of either, instead of running processes
        #[arg(short, long, value_name = "FILE", conflicts_with_all = ["pid", "cgroup", "container", "pod", "name", "all"], num_args = 1..)]
        input: Vec<PathBuf>,
        #[command(flatten)]
        span: SpanArgs,
    },
    /// Rewrite a recording so that stock perf finds the names
    ///
    /// Where perf would not find a binary, or would read the wrong one, this puts the right symbols in
    /// perf's build-ID cache and makes the recording's mmap records refer to them. It also stores the
    /// names of the sampled functions and a list of its changes in the recording, so that perfmap-gen
    /// can report on it or inject it again on any machine. Everything else stays as it is.
    #[command(
        after_help = "Example:\n  perfmap-gen inject -i perf.data --in-place\n  perf record -o - -p 9512 -- sleep 5 | perfmap-gen inject -i - -o - | perf report -i -"
    )]
    #[command(group = clap::ArgGroup::new("result").required(true))]
    Inject {
        #[command(flatten)]
        input: InputArgs,
        /// Write the result here; - is standard output
        #[arg(short, long, value_name = "FILE", group = "result")]
        output: Option<PathBuf>,
        /// Replace each recording with the result
        #[arg(long, group = "result")]
        in_place: bool,
        /// How perf gets the names
        #[arg(long, value_enum, default_value_t, ignore_case = true)]
        mode: InjectMode,
        /// Undo an earlier `inject`, and write the recording as perf made it
        #[arg(long, conflicts_with_all = ["mode", "merge"])]
        undo: bool,
        #[command(flatten)]
        merge: MergeArgs,
    },
    /// Run a perf command so that it shows the names
    ///
    /// `perf record` runs while perfmap-gen saves the binaries of the sampled processes, and its
    /// recording is then rewritten as by `inject`. `perf top` shows the names live. `perf report`,
    /// `script` and `annotate` read a rewritten copy of the recording.
    ///
    /// Selectors, such as --container, also work with `stat` and `trace`, and with the `record` of
    /// `sched`, `lock`, `mem`, `c2c` and `trace`.
    ///
    /// Options for perfmap-gen go before perf's command. It runs the perf that $PERF names, or else
    /// the one on PATH.
    #[command(
        after_help = "Example:\n  perfmap-gen perf --container web record -g -- sleep 10\n  perfmap-gen perf top -p 9512"
    )]
    Perf {
        #[command(flatten)]
        select: SelectorArgs,
        /// What you would type after `perf`: a command such as record, top, stat or report, with its arguments
        #[arg(
            value_name = "ARGS",
            required = true,
            trailing_var_arg = true,
            allow_hyphen_values = true
        )]
        arguments: Vec<OsString>,
    },
    /// Put recordings and their symbols in one tar file (a pack), to read on another machine
    #[command(after_help = "Example:\n  perfmap-gen pack -i perf.data -o profile.tar.zst")]
    Pack {
        #[command(flatten)]
        input: InputArgs,
        /// The tar file to write, compressed if its name ends in .tar.zst or .tar.gz; - is standard output
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Leave out the machine code: names and source lines still work, but annotate and DWARF stacks do not
        #[arg(long)]
        symbols_only: bool,
        #[command(flatten)]
        merge: MergeArgs,
    },
    /// Extract a file from `pack`, so that stock perf can read it on this machine
    ///
    /// It writes the recording to -o and its symbols to perf's build-ID cache, and nothing else.
    #[command(after_help = "Example:\n  perfmap-gen unpack profile.tar -o perf.data")]
    Unpack {
        /// The file that `pack` wrote; - is standard input
        pack: PathBuf,
        /// The recording to write, or the directory to make for a pack of several
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Save the binaries of running processes, so that their code has names after they exit
    ///
    /// It saves a snapshot of each selected process and its descendants, which is their mappings and a
    /// copy of their binaries, and keeps their map files up to date. `inject`, `explain`, `pack` and
    /// `report` use the snapshots later. On SIGTERM it exits with status 0.
    #[command(
        after_help = "Example:\n  perfmap-gen watch --container 3f9a --inject-dir /var/lib/perf\n  perfmap-gen watch --all --once -q"
    )]
    Watch(WatchArgs),
    /// Remove old snapshots, and the maps that perfmap-gen wrote for processes that have exited
    #[command(after_help = "Example:\n  perfmap-gen gc --max-age 3d --max-size 2G --dry-run")]
    Gc {
        #[command(flatten)]
        retention: RetentionArgs,
        /// Also remove perfmap-gen's entries in perf's build-ID cache that were not used within --max-age; a recording that needs them gets its names back from another `inject`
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
    Record(RecordArgs),
    /// Show recordings or packs as a table, a flame graph or a pprof file, without perf
    #[command(
        after_help = "Example:\n  perfmap-gen report --sort container,symbol\n  perfmap-gen report --time 10%-20% --focus parse -o flame.svg\n  perfmap-gen report -i new.data --baseline old.data\n  perfmap-gen report -i /var/lib/perf --since 02:00 --until 02:10 --container web"
    )]
    Report(Box<ReportArgs>),
    /// Compare perfmap-gen's name for each sample with the one that `perf script` prints
    #[command(after_help = "Example:\n  perfmap-gen parity -i perf.data")]
    Parity {
        /// The recording: a perf.data file, or a directory from `perf record --threads`
        #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
        input: PathBuf,
        /// Exit with status 3 if more than this percentage of samples have conflicting names, or are named only by perf
        #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = values::percentage)]
        threshold: f64,
        /// Compare each sample's callers too
        #[arg(long)]
        stacks: bool,
        #[command(flatten)]
        kernel: KernelArgs,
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
pub(super) struct WatchArgs {
    #[command(flatten)]
    pub select: SelectorArgs,
    /// Scan the processes once and exit, as for a cron job
    #[arg(long)]
    pub once: bool,
    /// How often to do periodic work, and to look for new processes if the kernel cannot report them
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::interval)]
    pub interval: Duration,
    /// Run `inject` on each file that `perf record --switch-output` finishes in this directory
    #[arg(long, value_name = "DIR")]
    pub inject_dir: Option<PathBuf>,
    /// Write counters to this file, for Prometheus's textfile collector
    #[arg(long, value_name = "FILE")]
    pub metrics_file: Option<PathBuf>,
    /// Save only snapshots, and write no /tmp/perf-PID.map files
    #[arg(long)]
    pub no_map: bool,
    /// Write a map for every process, as bpftrace needs, and not only for those with code in anonymous memory
    #[arg(long, conflicts_with = "no_map")]
    pub all_maps: bool,
    #[command(flatten)]
    pub access: MapAccessArgs,
    #[command(flatten)]
    pub retention: RetentionArgs,
}

#[derive(Args)]
pub(super) struct RecordArgs {
    #[command(flatten)]
    pub select: SelectorArgs,
    /// The hardware or software events to sample; add :u for user space only, or :k for the kernel only
    #[arg(short, long, value_delimiter = ',', default_value = "cycles")]
    pub event: Vec<EventSpec>,
    /// Take this many samples a second
    #[arg(short = 'F', long, value_name = "HZ", default_value = "4000", value_parser = values::positive)]
    pub freq: u64,
    /// Take one sample every N events, instead of at a frequency
    #[arg(short, long, value_name = "N", conflicts_with = "freq", value_parser = values::positive)]
    pub count: Option<u64>,
    /// Record call chains by frame pointers
    #[arg(short = 'g')]
    pub frame_pointers: bool,
    /// Record call chains by this method: fp, dwarf, or dwarf,BYTES to set how much of the stack is copied
    #[arg(long, value_name = "METHOD", value_parser = values::call_graph)]
    pub call_graph: Option<CallGraph>,
    /// The size of each CPU's ring buffer, in pages
    #[arg(short, long, value_name = "N", value_parser = values::pages)]
    pub mmap_pages: Option<usize>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub duration: Option<Duration>,
    /// The recording to write; an earlier one becomes FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    pub output: PathBuf,
    /// The command to run and record; with an option such as --pid, it only sets how long to record
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub(super) struct ReportArgs {
    #[command(flatten)]
    pub input: InputArgs,
    /// Show what has changed since these recordings, packs or directories, by function name
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub baseline: Vec<PathBuf>,
    /// Take the baseline from this time on, in place of --since and --until; with no --baseline, it is a part of -i
    #[arg(long, value_name = "TIME", value_parser = values::time, allow_hyphen_values = true)]
    pub baseline_since: Option<i64>,
    /// Take the baseline up to this time, in the same way
    #[arg(long, value_name = "TIME", value_parser = values::time, allow_hyphen_values = true)]
    pub baseline_until: Option<i64>,
    /// The output format [default: by the extension of -o, which is .svg, .folded, .json, .pprof or .pb.gz; otherwise table]
    #[arg(long, value_enum, ignore_case = true)]
    pub format: Option<Format>,
    /// Write here instead of standard output
    #[arg(
        short,
        long,
        value_name = "FILE",
        default_value = "-",
        hide_default_value = true
    )]
    pub output: PathBuf,
    /// Group the samples into rows by these keys [default: comm,dso,symbol, or symbol with --baseline]
    #[arg(
        short,
        long,
        value_name = "KEYS",
        value_enum,
        value_delimiter = ',',
        ignore_case = true
    )]
    pub sort: Vec<SortKey>,
    /// Show only this event
    #[arg(short, long, value_name = "NAME")]
    pub event: Option<String>,
    /// Show only threads with these comms
    #[arg(short, long, alias = "comm", value_name = "NAMES")]
    pub comms: Vec<String>,
    /// Show only these processes
    #[arg(long, value_delimiter = ',', value_parser = values::pid)]
    pub pid: Vec<Pid>,
    /// Show only these threads
    #[arg(long, value_delimiter = ',', value_parser = values::pid)]
    pub tid: Vec<Pid>,
    /// Show only these times, as in perf: START,STOP in seconds, 10%-20%, or 10%/2 for the second tenth
    #[arg(long, value_name = "RANGES")]
    pub time: Option<Times>,
    /// Show only samples whose stack has a function that matches
    #[arg(long, value_name = "REGEX", value_parser = regex_lite::Regex::new)]
    pub focus: Vec<regex_lite::Regex>,
    /// Leave out samples whose stack has a function that matches
    #[arg(long, value_name = "REGEX", value_parser = regex_lite::Regex::new)]
    pub ignore: Vec<regex_lite::Regex>,
    /// Show only this container, by its name or the start of its ID
    #[arg(long, value_name = "NAME", value_parser = values::container)]
    pub container: Vec<String>,
    /// Show only this pod of Kubernetes or podman
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = values::pod)]
    pub pod: Vec<String>,
    /// Show only samples in these binaries or libraries
    #[arg(short, long, aliases = ["dso", "library"], value_name = "NAMES")]
    pub dsos: Vec<String>,
    /// Show only samples in these functions
    #[arg(short = 'S', long, alias = "symbol", value_name = "NAMES")]
    pub symbols: Vec<String>,
    /// Include in each function's share the functions that it calls (the default with call chains and no --baseline)
    #[arg(long, overrides_with = "no_children")]
    pub children: bool,
    /// Show only each function's own share
    #[arg(long)]
    pub no_children: bool,
    /// Show inlined calls as frames
    #[arg(long)]
    pub inline: bool,
    /// Start each stack at its outermost function and not at its thread's name, in flame graphs, folded stacks and trees
    #[arg(long)]
    pub merge_threads: bool,
    /// Show source lines
    #[arg(long)]
    pub lines: bool,
    /// Leave out rows and branches below this share [default: 0, and 0.5 for the tree]
    #[arg(long, value_name = "PERCENT", value_parser = values::percentage)]
    pub percent_limit: Option<f64>,
    /// Accepted as in perf, and ignored: the output is always plain text
    #[arg(long, hide = true)]
    pub stdio: bool,
    #[command(flatten)]
    pub kernel: KernelArgs,
    #[command(flatten)]
    pub merge: MergeArgs,
}
