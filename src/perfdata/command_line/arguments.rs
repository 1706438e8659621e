//! Parses just enough of perf's command line to find and change its files and its targets.
//!
//! ```text
//! perf  --no-pager  record  -g -p 7  -- sleep 5
//!       GlobalOptions       Arguments
//! ```

use super::options::{EVENT, EXCLUDE_PERF, FILTER, Grammar, PFM_EVENTS, PID, PerfOption};
use crate::base::id::Pid;
use rustix::fs::FileType;
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The options that come before perf's command.
#[derive(Default)]
pub(crate) struct GlobalOptions {
    pub words: Vec<OsString>,
    /// The value of `--buildid-dir`, which is not among the words.
    pub buildid_dir: Option<PathBuf>,
}

impl GlobalOptions {
    /// Takes them off the front of `words`, up to the first word that is not known to be followed by a command.
    pub fn take(words: &mut Vec<OsString>) -> Self {
        let mut global = Self::default();
        while let Some(word) = words.first() {
            let has_next = words.len() > 1;
            match word.as_bytes() {
                b"--buildid-dir" if has_next => {
                    words.remove(0);
                    global.buildid_dir = Some(words.remove(0).into());
                }
                b"--debug" | b"--debug-file" | b"--debugfs-dir" if has_next => {
                    global.words.extend(words.drain(..2));
                }
                word if is_one_word_global_option(word) => global.words.push(words.remove(0)),
                _ => break,
            }
        }
        global
    }
}

fn is_one_word_global_option(word: &[u8]) -> bool {
    matches!(word, b"-p" | b"--paginate" | b"--no-pager")
        || word.starts_with(b"--exec-path=")
        || word.starts_with(b"--debugfs-dir=")
}

/// One option as it stands in the command line.
struct GivenOption {
    /// Its letter or its long name, without dashes.
    name: String,
    value: Option<OsString>,
    /// The positions of the words that it takes up.
    words: Range<usize>,
    /// The letters before it in a cluster, such as `g` for the `p` in `-gp 7`.
    preceding_letters: String,
}

impl GivenOption {
    /// An option with no value, in the word at `position`.
    fn new(name: String, position: usize) -> Self {
        Self {
            name,
            value: None,
            words: position..position + 1,
            preceding_letters: String::new(),
        }
    }

    fn take_next_word_as_value(&mut self, words: &[OsString]) {
        if let Some(next) = words.get(self.words.end) {
            self.value = Some(next.clone());
            self.words.end += 1;
        }
    }
}

/// The words that follow perf's command.
pub(crate) struct Arguments {
    words: Vec<OsString>,
    options: Vec<GivenOption>,
    grammar: &'static Grammar,
    /// The position of the `--` or the workload that ends the options, or else the number of words.
    options_end: usize,
    /// The position of the workload's first word.
    pub workload: Option<usize>,
    /// The first word that is no option, unless it starts a workload.
    pub operand: Option<OsString>,
}

impl Arguments {
    pub fn parse(words: Vec<OsString>, grammar: &'static Grammar) -> Self {
        let mut parsed = Self {
            words: Vec::new(),
            options: Vec::new(),
            grammar,
            options_end: 0,
            workload: None,
            operand: None,
        };
        let mut position = 0;
        while let Some(word) = words.get(position) {
            position = match word.as_bytes() {
                b"--" => {
                    if position + 1 < words.len() {
                        parsed.workload = Some(position + 1);
                    }
                    break;
                }
                [b'-', b'-', text @ ..] => parsed.parse_long(text, &words, position),
                [b'-', letters @ ..] if !letters.is_empty() => {
                    parsed.parse_cluster(letters, &words, position)
                }
                _ if grammar.takes_workload => {
                    parsed.workload = Some(position);
                    break;
                }
                _ => {
                    parsed.operand.get_or_insert_with(|| word.clone());
                    position + 1
                }
            };
        }
        Self {
            words,
            options_end: position,
            ..parsed
        }
    }

    /// Parses `--name`, `--name=value` or `--name value`, and returns the position of the word after that.
    /// `text` is the word at `position` without its dashes.
    fn parse_long(&mut self, text: &[u8], words: &[OsString], position: usize) -> usize {
        let mut parts = text.splitn(2, |&byte| byte == b'=');
        let typed_name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let name = self.grammar.full_name(&typed_name).unwrap_or(&typed_name);
        let mut option = GivenOption::new(name.into(), position);
        if let Some(attached) = parts.next() {
            option.value = Some(OsStr::from_bytes(attached).into());
        } else if self.grammar.long_needs_value(name) {
            option.take_next_word_as_value(words);
        }
        let end = option.words.end;
        self.options.push(option);
        end
    }

    /// Parses short options such as `-g`, `-gp7` or `-gp 7`, and returns the position of the word after them.
    /// `letters` is the word at `position` without its dash.
    fn parse_cluster(&mut self, letters: &[u8], words: &[OsString], position: usize) -> usize {
        for (index, &letter) in letters.iter().enumerate() {
            let mut option = GivenOption::new(self.grammar.name_of(letter), position);
            if !self.grammar.may_have_value(letter) {
                self.options.push(option);
                continue;
            }
            option.preceding_letters = String::from_utf8_lossy(&letters[..index]).into_owned();
            let attached = &letters[index + 1..];
            if !attached.is_empty() {
                option.value = Some(OsStr::from_bytes(attached).into());
            } else if self.grammar.needs_value(letter) {
                option.take_next_word_as_value(words);
            }
            let end = option.words.end;
            self.options.push(option);
            return end;
        }
        position + 1
    }

    pub fn words(&self) -> &[OsString] {
        &self.words
    }

    /// If an option is given twice, the last one counts.
    fn find(&self, option: PerfOption) -> Option<&GivenOption> {
        self.options
            .iter()
            .rfind(|given| option.is_called(&given.name))
    }

    pub fn has(&self, option: PerfOption) -> bool {
        self.find(option).is_some()
    }

    pub fn has_any(&self, options: &[PerfOption]) -> bool {
        options.iter().any(|&option| self.has(option))
    }

    pub fn value(&self, option: PerfOption) -> Option<&OsStr> {
        self.find(option)?.value.as_deref()
    }

    /// The items of an option that takes a list with commas.
    pub fn list(&self, option: PerfOption) -> impl Iterator<Item = &str> {
        let text = self.value(option).and_then(OsStr::to_str);
        let items = text.unwrap_or_default().split(',');
        items.filter(|item| !item.is_empty())
    }

    pub fn pids(&self, option: PerfOption) -> Vec<Pid> {
        self.list(option)
            .filter_map(|pid| pid.trim().parse().ok())
            .collect()
    }

    /// The recording that `option` names. Without the option, perf uses `stream` if that is a pipe.
    pub fn recording_path(&self, option: PerfOption, stream: BorrowedFd<'_>) -> PathBuf {
        match self.value(option) {
            Some(path) => path.into(),
            None if is_pipe(stream) => "-".into(),
            None => "perf.data".into(),
        }
    }

    /// The options that choose events, each with the options after it that apply to those events, in order.
    pub fn event_options(&self) -> Vec<OsString> {
        let mut words = Vec::new();
        for given in &self.options {
            for option in [EVENT, PFM_EVENTS, FILTER, EXCLUDE_PERF] {
                if option.is_called(&given.name) {
                    words.push(format!("--{}", option.long).into());
                    words.extend(given.value.clone());
                }
            }
        }
        words
    }

    /// Gives the option another value. If it is not there, it is added at the front.
    pub fn set(&mut self, option: PerfOption, value: &OsStr) {
        let name = format!("--{}", option.long);
        self.replace_option(option, vec![name.into(), value.to_owned()]);
    }

    pub fn set_pids(&mut self, pids: impl IntoIterator<Item = Pid>) {
        let pids: Vec<_> = pids.into_iter().map(|pid| pid.to_string()).collect();
        self.set(PID, pids.join(",").as_ref());
    }

    pub fn remove(&mut self, option: PerfOption) {
        self.replace_option(option, Vec::new());
    }

    /// Adds options after the others, and so before any workload.
    pub fn add(&mut self, words: impl IntoIterator<Item = OsString>) {
        self.replace_words(self.options_end..self.options_end, words);
    }

    /// Adds options before all others.
    pub fn add_first(&mut self, words: impl IntoIterator<Item = OsString>) {
        self.replace_words(0..0, words);
    }

    fn replace_option(&mut self, option: PerfOption, mut replacement: Vec<OsString>) {
        let mut old_words = 0..0;
        if let Some(given) = self.find(option) {
            old_words = given.words.clone();
            if !given.preceding_letters.is_empty() {
                replacement.insert(0, format!("-{}", given.preceding_letters).into());
            }
        }
        self.replace_words(old_words, replacement);
    }

    fn replace_words(&mut self, old: Range<usize>, new: impl IntoIterator<Item = OsString>) {
        let mut words = std::mem::take(&mut self.words);
        words.splice(old, new);
        *self = Self::parse(words, self.grammar);
    }
}

fn is_pipe(stream: BorrowedFd<'_>) -> bool {
    rustix::fs::fstat(stream).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_fifo())
}

#[cfg(test)]
mod tests {
    use super::super::options::*;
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
                (arguments.value(OUTPUT), arguments.workload.is_some()),
                (Some("out".as_ref()), true),
                "{line}"
            );
        }
        assert_eq!(parse("-p 1 --", &RECORD).workload, None);
        assert!(!parse("-F 99 ls -a", &RECORD).has(ALL_CPUS));
    }

    #[test]
    fn perf_s_own_options_end_at_its_command() {
        let mut words = "--no-pager --debug record --buildid-dir c --exec-path=x report -p"
            .split(' ')
            .map(Into::into)
            .collect();
        let global = GlobalOptions::take(&mut words);
        assert_eq!(
            global.words.join(" ".as_ref()),
            "--no-pager --debug record --exec-path=x"
        );
        assert_eq!(
            (global.buildid_dir, words.join(" ".as_ref())),
            (Some("c".into()), "report -p".into())
        );
        assert_eq!(
            parse("--comms report -F ip rep name", &SCRIPT).operand,
            Some("rep".into())
        );
    }

    #[test]
    fn events_keep_their_filters() {
        let arguments = parse(
            "-ge sched:* --filter=cpu==1 -F 9 --exclude-perf -ecs ls -e x",
            &RECORD,
        );
        let expected = "--event sched:* --filter cpu==1 --exclude-perf --event cs";
        assert_eq!(arguments.event_options().join(" ".as_ref()), expected);
    }

    #[test]
    fn added_options_come_between_no_option_and_its_value() {
        for (line, grammar, expected) in [
            ("--sort comm --group -g", &TOP, "--sort comm --group -g NEW"),
            ("--unheard-of 5", &TOP, "--unheard-of 5 NEW"),
            ("--summary ls", &TRACE, "--summary NEW ls"),
            (
                "--summary-m total -- ls",
                &TRACE,
                "--summary-m total NEW -- ls",
            ),
            ("--ldlat 50 -p ls", &MEM_RECORD, "--ldlat 50 -p NEW ls"),
        ] {
            let mut arguments = parse(line, grammar);
            arguments.add(["NEW".into()]);
            assert_eq!(arguments.words().join(" ".as_ref()), expected);
        }
    }

    #[test]
    fn a_changed_option_keeps_its_neighbours() {
        let mut arguments = parse("-gp 7 -F 99 -- sleep 1", &RECORD);
        arguments.set_pids([7, 8]);
        assert_eq!(
            arguments.words().join(" ".as_ref()),
            "-g --pid 7,8 -F 99 -- sleep 1"
        );
        let mut arguments = parse("--stdio --symfs=/x -n", &READ);
        arguments.remove(SYMFS);
        arguments.set(INPUT, "new".as_ref());
        assert_eq!(
            arguments.words().join(" ".as_ref()),
            "--input new --stdio -n"
        );
    }
}
