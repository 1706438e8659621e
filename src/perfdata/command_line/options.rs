//! What we know of perf's options: the names of those that we read or change, and which of all take a value.

/// One of perf's options, by its names without their dashes.
#[derive(Clone, Copy)]
pub(crate) struct PerfOption {
    short: Option<&'static str>,
    pub long: &'static str,
}

impl PerfOption {
    const fn new(short: &'static str, long: &'static str) -> Self {
        Self {
            short: Some(short),
            long,
        }
    }

    const fn long_only(long: &'static str) -> Self {
        Self { short: None, long }
    }

    pub fn is_called(self, name: &str) -> bool {
        self.short == Some(name) || self.long == name
    }
}

pub(crate) const ALL_CPUS: PerfOption = PerfOption::new("a", "all-cpus");
pub(crate) const BPF_PROGRAM: PerfOption = PerfOption::long_only("bpf-prog");
pub(crate) const BPF_SUMMARY: PerfOption = PerfOption::long_only("bpf-summary");
pub(crate) const CALL_GRAPH: PerfOption = PerfOption::long_only("call-graph");
pub(crate) const CGROUP: PerfOption = PerfOption::new("G", "cgroup");
pub(crate) const CONTROL: PerfOption = PerfOption::long_only("control");
pub(crate) const CPU: PerfOption = PerfOption::new("C", "cpu");
pub(crate) const EVENT: PerfOption = PerfOption::new("e", "event");
pub(crate) const EXCLUDE_PERF: PerfOption = PerfOption::long_only("exclude-perf");
pub(crate) const FILTER: PerfOption = PerfOption::long_only("filter");
pub(crate) const FOR_EACH_CGROUP: PerfOption = PerfOption::long_only("for-each-cgroup");
pub(crate) const HELP: PerfOption = PerfOption::new("h", "help");
pub(crate) const INPUT: PerfOption = PerfOption::new("i", "input");
pub(crate) const MAX_STACK: PerfOption = PerfOption::long_only("max-stack");
pub(crate) const MIN_STACK: PerfOption = PerfOption::long_only("min-stack");
pub(crate) const MMAP_PAGES: PerfOption = PerfOption::new("m", "mmap-pages");
pub(crate) const NO_INHERIT: PerfOption = PerfOption::new("i", "no-inherit");
pub(crate) const OUTPUT: PerfOption = PerfOption::new("o", "output");
pub(crate) const OVERWRITE: PerfOption = PerfOption::long_only("overwrite");
pub(crate) const PAGE_FAULTS: PerfOption = PerfOption::long_only("pf");
pub(crate) const PER_THREAD: PerfOption = PerfOption::long_only("per-thread");
pub(crate) const PFM_EVENTS: PerfOption = PerfOption::long_only("pfm-events");
pub(crate) const PID: PerfOption = PerfOption::new("p", "pid");
pub(crate) const QUIET: PerfOption = PerfOption::new("q", "quiet");
pub(crate) const SCRIPT_FILE: PerfOption = PerfOption::new("s", "script");
pub(crate) const SYMFS: PerfOption = PerfOption::long_only("symfs");
pub(crate) const SYNTH: PerfOption = PerfOption::long_only("synth");
pub(crate) const TAIL_SYNTHESIZE: PerfOption = PerfOption::long_only("tail-synthesize");
pub(crate) const TID: PerfOption = PerfOption::new("t", "tid");
pub(crate) const UID: PerfOption = PerfOption::new("u", "uid");

/// The options of one perf command that take a value. Without knowing them, a value could be taken for an option,
/// or for the start of the workload.
pub(crate) struct Grammar {
    /// The letters whose value is attached or is the next word.
    short: &'static str,
    /// The letters whose value is optional, and so must be attached.
    short_attached: &'static str,
    /// The long names, in lists with spaces between them.
    long: &'static [&'static str],
    /// The long options without a value that we read, and those whose name is the start of one that takes a value.
    flags: &'static str,
    /// The long names of the letters that mean something else to other commands.
    own_letters: &'static [(u8, &'static str)],
    /// Whether the first word that is no option starts the command line of a workload.
    pub takes_workload: bool,
}

impl Grammar {
    pub fn needs_value(&self, letter: u8) -> bool {
        self.short.as_bytes().contains(&letter)
    }

    pub fn may_have_value(&self, letter: u8) -> bool {
        self.needs_value(letter) || self.short_attached.as_bytes().contains(&letter)
    }

    /// The name by which a [`PerfOption`] would know this letter.
    pub fn name_of(&self, letter: u8) -> String {
        match self.own_letters.iter().find(|(own, _)| *own == letter) {
            Some(&(_, long)) => long.into(),
            None => char::from(letter).into(),
        }
    }

    /// The known long option that `typed` is, or is short for.
    pub fn full_name(&self, typed: &str) -> Option<&'static str> {
        self.long_with_values()
            .chain(self.flags.split_whitespace())
            .filter(|name| name.starts_with(typed))
            .min_by_key(|name| name.len())
    }

    pub fn long_needs_value(&self, name: &str) -> bool {
        self.long_with_values().any(|long| long == name)
    }

    fn long_with_values(&self) -> impl Iterator<Item = &'static str> {
        self.long.iter().flat_map(|list| list.split_whitespace())
    }
}

const RECORD_LONG: &str = "event filter pid tid realtime cpu count output freq mmap-pages mmap-flush call-graph \
    cgroup delay uid branch-filter clockid proc-map-timeout vmlinux switch-output-event switch-max-files affinity \
    max-size num-thread-synthesize control synth clang-path clang-opt setup-filter off-cpu-thresh pfm-events";

pub(crate) const RECORD: Grammar = Grammar {
    short: "eptrCcoFmGDujk",
    short_attached: "zIS",
    long: &[RECORD_LONG],
    flags: "switch-output off-cpu no-inherit overwrite per-thread tail-synthesize",
    own_letters: &[],
    takes_workload: true,
};

/// `mem record` takes its own options out, and passes the others on to `record`.
pub(crate) const MEM_RECORD: Grammar = Grammar {
    short: "etrCcoFmGDujk",
    long: &[RECORD_LONG, "type ldlat"],
    own_letters: &[(b'p', "phys-data"), (b't', "type")],
    ..RECORD
};

/// So does `c2c record`.
pub(crate) const C2C_RECORD: Grammar = Grammar {
    short: "eptrCcoFmGDjl",
    long: &[RECORD_LONG, "ldlat"],
    own_letters: &[(b'u', "all-user")],
    ..RECORD
};

/// The options of `sched`, `lock`, `mem` and `c2c` that come before a subcommand, which is read as a workload.
pub(crate) const SUITE: Grammar = Grammar {
    short: "itCx",
    short_attached: "",
    long: &["input output vmlinux kallsyms type cpu field-separator"],
    flags: "",
    own_letters: &[],
    takes_workload: true,
};

pub(crate) const TOP: Grammar = Grammar {
    short: "ecptCkmrdfFEsujGMw",
    short_attached: "",
    long: &[
        "pid tid event cgroup uid filter pfm-events addr2line branch-filter call-graph column-widths comms count \
         count-filter cpu delay disassembler-style dsos entries fields freq group-sort-idx ignore-callees kallsyms \
         max-stack mmap-pages num-thread-synthesize objdump percent-limit percentage prefix prefix-strip \
         proc-map-timeout realtime sort switch-off switch-on sym-annotate symbols vmlinux",
    ],
    flags: "group",
    own_letters: &[],
    takes_workload: false,
};

pub(crate) const STAT: Grammar = Grammar {
    short: "eptbCDGIMorx",
    short_attached: "",
    long: &[
        "event filter pid tid bpf-prog bpf-attr-map cgroup for-each-cgroup control cpu cputype delay field-separator \
         interval-count interval-print log-fd metrics output pfm-events pmu-filter post pre repeat td-level timeout \
         tpebs-mode",
    ],
    flags: "per-thread",
    own_letters: &[(b'b', "bpf-prog")],
    takes_workload: true,
};

pub(crate) const TRACE: Grammar = Grammar {
    short: "eptuCDFGimo",
    short_attached: "",
    long: &[
        "event expr filter filter-pids pid tid uid cgroup call-graph cpu delay duration input map-dump max-events \
         max-stack max-summary min-stack mmap-pages output pf proc-map-timeout summary-mode switch-off switch-on",
    ],
    flags: "summary bpf-summary",
    own_letters: &[(b'F', "pf")],
    takes_workload: true,
};

pub(crate) const SCRIPT: Grammar = Grammar {
    short: "sgikFSCc",
    short_attached: "",
    long: &[
        "script gen-script dlfilter dlarg input vmlinux kallsyms symfs fields dsos symbols addr-range graph-function \
           stop-bt cpu comms pid tid max-stack max-blocks addr2line time guestmount guestvmlinux guestkallsyms \
           guestmodules switch-on switch-off unwind-style",
    ],
    flags: "",
    own_letters: &[],
    takes_workload: false,
};

/// `report` and `annotate`. A letter that takes a value in only one of them is not given the next word, since
/// mistaking a value for an option is the rarer accident.
pub(crate) const READ: Grammar = Grammar {
    short: "isFkCS",
    short_attached: "gdcptwM",
    long: &["input symfs"],
    flags: "",
    own_letters: &[],
    takes_workload: false,
};
