//! Just enough of perf's command line to find its files and its targets.

use crate::id::Pid;
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The options of one perf command that take a value.
pub(super) struct Grammar {
    short: &'static str,
    /// Those whose value is optional, and must be attached.
    attached: &'static str,
    long: &'static str,
    /// Whether the first word that is no option starts a command line of its own.
    has_workload: bool,
}

impl Grammar {
    /// The long option that `typed` is, or is short for, if that takes a value.
    fn long_with_value(&self, typed: &[u8]) -> Option<&'static [u8]> {
        let known = self.long.split_whitespace().map(str::as_bytes);
        // These are whole options too, which take none.
        let is_flag = matches!(typed, b"switch-output" | b"off-cpu");
        known.filter(|known| known.starts_with(typed) && !is_flag).min_by_key(|known| known.len())
    }
}

pub(super) const RECORD: Grammar = Grammar {
    short: "eptrCcoFmGDujk",
    attached: "zIS",
    long: "event filter pid tid realtime cpu count output freq mmap-pages mmap-flush call-graph cgroup delay uid \
           branch-filter clockid proc-map-timeout vmlinux switch-output-event switch-max-files affinity max-size \
           num-thread-synthesize control synth clang-path clang-opt setup-filter off-cpu-thresh pfm-events",
    has_workload: true,
};
pub(super) const TOP: Grammar =
    Grammar { short: "ecptCkmrdfFEsujGMw", attached: "", long: "pid tid event cgroup uid", has_workload: false };
pub(super) const SCRIPT: Grammar = Grammar {
    short: "sgikFSCc",
    attached: "",
    long: "script gen-script dlfilter dlarg input vmlinux kallsyms symfs fields dsos symbols addr-range graph-function \
           stop-bt cpu comms pid tid max-stack max-blocks addr2line time guestmount guestvmlinux guestkallsyms \
           guestmodules switch-on switch-off unwind-style",
    has_workload: false,
};
/// `report` and `annotate`. The letters that take a value in only one are left out:
/// mistaking a value for an option is the rarer accident.
pub(super) const READ: Grammar =
    Grammar { short: "isFkCS", attached: "gdcptwM", long: "input symfs", has_workload: false };

/// What comes before perf's command.
#[derive(Default)]
pub(super) struct OwnOptions {
    pub words: Vec<OsString>,
    /// Its `--buildid-dir`, which is not among the words.
    pub cache: Option<PathBuf>,
}

impl OwnOptions {
    /// Takes them off the front of `words`, up to the first that is not known to lead on to a command.
    pub fn take(words: &mut Vec<OsString>) -> Self {
        let mut own = Self::default();
        loop {
            match (words.first().map(|word| word.as_bytes()), words.len()) {
                (Some(b"--buildid-dir"), 2..) => own.cache = words.drain(..2).next_back().map(Into::into),
                (Some(b"--debug" | b"--debug-file" | b"--debugfs-dir"), 2..) => own.words.extend(words.drain(..2)),
                (Some(b"-p" | b"--paginate" | b"--no-pager"), _) => own.words.push(words.remove(0)),
                (Some(word), _) if word.starts_with(b"--exec-path=") || word.starts_with(b"--debugfs-dir=") => {
                    own.words.push(words.remove(0));
                }
                _ => return own,
            }
        }
    }
}

struct Opt {
    name: String,
    value: Option<OsString>,
    /// The words that it takes up.
    words: Range<usize>,
    /// The letters before it in a cluster such as `-gp`.
    cluster: String,
}

pub(super) struct Arguments {
    words: Vec<OsString>,
    options: Vec<Opt>,
    grammar: &'static Grammar,
    pub has_workload: bool,
    /// The first word that is no option, unless it starts a workload.
    pub operand: Option<OsString>,
}

impl Arguments {
    pub fn parse(words: Vec<OsString>, grammar: &'static Grammar) -> Self {
        let (mut options, mut at, mut has_workload, mut operand) = (Vec::new(), 0, false, None);
        while let Some(word) = words.get(at).map(|word| word.as_bytes()) {
            let mut add = |name: &[u8], attached: Option<&[u8]>, separate: bool, cluster: &[u8]| {
                let next = words.get(at + 1).filter(|_| attached.is_none() && separate);
                let value = attached.map(|value| OsStr::from_bytes(value).into()).or(next.cloned());
                let (text, end) =
                    (|bytes| String::from_utf8_lossy(bytes).into_owned(), at + 1 + usize::from(next.is_some()));
                options.push(Opt { name: text(name), value, words: at..end, cluster: text(cluster) });
                end
            };
            at = match word {
                [b'-', b'-', long @ ..] if !long.is_empty() => {
                    let (name, value) = long
                        .iter()
                        .position(|&byte| byte == b'=')
                        .map_or((long, None), |at| (&long[..at], Some(&long[at + 1..])));
                    let full = grammar.long_with_value(name);
                    add(full.unwrap_or(name), value, full.is_some(), b"")
                }
                [b'-', letters @ ..] if !letters.is_empty() && letters != b"-" => {
                    let takes_value = |letter: &u8| {
                        grammar.short.as_bytes().contains(letter) || grammar.attached.as_bytes().contains(letter)
                    };
                    let (flags, rest) = letters.split_at(letters.iter().position(takes_value).unwrap_or(letters.len()));
                    flags.chunks(1).for_each(|flag| _ = add(flag, None, false, b""));
                    rest.split_first().map_or(at + 1, |(letter, value)| {
                        add(
                            &[*letter],
                            Some(value).filter(|value| !value.is_empty()),
                            grammar.short.as_bytes().contains(letter),
                            flags,
                        )
                    })
                }
                _ if grammar.has_workload || word == b"--" => {
                    has_workload = word != b"--" || at + 1 < words.len();
                    break;
                }
                _ => {
                    operand.get_or_insert_with(|| words[at].clone());
                    at + 1
                }
            };
        }
        Self { words, options, grammar, has_workload, operand }
    }

    fn find(&self, names: [&str; 2]) -> Option<&Opt> {
        self.options.iter().rfind(|option| names.contains(&&*option.name))
    }

    pub fn has(&self, names: [&str; 2]) -> bool {
        self.find(names).is_some()
    }

    pub fn value(&self, names: [&str; 2]) -> Option<&OsStr> {
        self.find(names)?.value.as_deref()
    }

    pub fn pids(&self, names: [&str; 2]) -> Vec<Pid> {
        self.value(names)
            .and_then(OsStr::to_str)
            .unwrap_or_default()
            .split(',')
            .filter_map(|pid| pid.trim().parse().ok())
            .collect()
    }

    /// Gives the option, by its short and long names, another value; `None` removes it.
    pub fn set(&mut self, names: [&str; 2], value: Option<&OsStr>) {
        let (words, cluster) = self.find(names).map_or((0..0, ""), |option| (option.words.clone(), &option.cluster));
        let kept = Some(format!("-{cluster}").into()).filter(|_| !cluster.is_empty());
        let new = value.into_iter().flat_map(|value| [format!("--{}", names[1]).into(), value.to_owned()]);
        let mut all = self.words.clone();
        all.splice(words, kept.into_iter().chain(new));
        *self = Self::parse(all, self.grammar);
    }

    /// Adds options after the others.
    pub fn add(&mut self, words: impl IntoIterator<Item = OsString>) {
        let (mut all, end) =
            (self.words.clone(), self.options.iter().map(|option| option.words.end).max().unwrap_or(0));
        all.splice(end..end, words);
        *self = Self::parse(all, self.grammar);
    }

    /// Samples these cgroups. perf takes one for each event, so several make it repeat the events.
    pub fn limit_to(&mut self, cgroups: &[PathBuf]) {
        let given = self.options.iter().filter(|option| matches!(&*option.name, "e" | "event"));
        let given: Vec<_> = given.filter_map(|option| option.value.clone()).collect();
        let events = if given.is_empty() { "cycles".into() } else { given.join(",".as_ref()) };
        // A comma between slashes parts an event's terms.
        let commas =
            events.as_bytes().split(|&byte| byte == b'/').step_by(2).flatten().filter(|&&byte| byte == b',').count();
        let each = if cgroups.len() > 1 { commas + 1 } else { 1 };
        let names: Vec<_> = cgroups.iter().flat_map(|cgroup| std::iter::repeat_n(cgroup.as_os_str(), each)).collect();
        let more = (usize::from(!given.is_empty())..cgroups.len()).flat_map(|_| ["--event".into(), events.clone()]);
        self.add(more.chain(["--all-cpus".into(), "--cgroup".into(), names.join(",".as_ref())]));
    }

    pub fn words(&self) -> &[OsString] {
        &self.words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, grammar: &'static Grammar) -> Arguments {
        Arguments::parse(line.split(' ').map(Into::into).collect(), grammar)
    }

    #[test]
    fn options_are_found_in_every_spelling_but_not_in_the_workload() {
        for line in [
            "-o out ls -o x",
            "-oout -- ls -o x",
            "-gzq -e cs --output=out ls",
            "--call-graph dwarf -go out ls",
            "-z --output out ls",
            "--switch-output --fre 99 --outp out ls",
        ] {
            let arguments = parse(line, &RECORD);
            assert_eq!(
                (arguments.value(["o", "output"]), arguments.has_workload),
                (Some("out".as_ref()), true),
                "{line}"
            );
        }
        assert!(!parse("-p 1 --", &RECORD).has_workload);
        assert!(!parse("-F 99 ls -a", &RECORD).has(["a", "all-cpus"]));
    }

    #[test]
    fn perf_s_own_options_end_at_its_command() {
        let mut words =
            "--no-pager --debug record --buildid-dir c --exec-path=x report -p".split(' ').map(Into::into).collect();
        let own = OwnOptions::take(&mut words);
        assert_eq!(own.words.join(" ".as_ref()), "--no-pager --debug record --exec-path=x");
        assert_eq!((own.cache, words.join(" ".as_ref())), (Some("c".into()), "report -p".into()));
        assert_eq!(parse("--comms report -F ip rep name", &SCRIPT).operand, Some("rep".into()));
    }

    #[test]
    fn each_cgroup_gets_every_event() {
        let limited = |line: &str, cgroups: &[&str]| {
            let mut arguments = parse(line, &RECORD);
            arguments.limit_to(&cgroups.iter().map(PathBuf::from).collect::<Vec<_>>());
            arguments.words().join(" ".as_ref())
        };
        assert_eq!(limited("-g -- sleep 1", &["a"]), "-g --event cycles --all-cpus --cgroup a -- sleep 1");
        assert_eq!(
            limited("-e cs -ecpu/x,y/ ls", &["a", "b"]),
            "-e cs -ecpu/x,y/ --event cs,cpu/x,y/ --all-cpus --cgroup a,a,b,b ls"
        );
    }

    #[test]
    fn a_changed_option_keeps_its_neighbours() {
        let mut arguments = parse("-gp 7 -F 99 -- sleep 1", &RECORD);
        arguments.set(["p", "pid"], Some("7,8".as_ref()));
        assert_eq!(arguments.words().join(" ".as_ref()), "-g --pid 7,8 -F 99 -- sleep 1");
        let mut arguments = parse("--stdio --symfs=/x -n", &READ);
        arguments.set(["", "symfs"], None);
        arguments.set(["i", "input"], Some("new".as_ref()));
        assert_eq!(arguments.words().join(" ".as_ref()), "--input new --stdio -n");
    }
}
