//! Counts the useful names and the whole stacks in what stock perf prints for a recording.

use super::truth::Truth;
use crate::support::{Lab, MARK, parse_hex};
use std::collections::{BTreeMap, BTreeSet, HashMap};

struct Frame<'a> {
    offset: u64,
    name: &'a str,
    /// The binary's file name.
    library: &'a str,
}

impl<'a> Frame<'a> {
    /// Reads `OFFSET NAME (PATH)`.
    fn parse(line: &'a str) -> Option<Self> {
        let (offset, rest) = line.trim().split_once(' ')?;
        let (name, path) = rest.strip_suffix(')')?.rsplit_once(" (")?;
        Some(Self {
            offset: parse_hex(offset),
            name: name.trim(),
            library: path.rsplit('/').next()?,
        })
    }

    /// Whether it says more than where the code is, as `[unknown]` and `libz.so.1+0x1a40` do not.
    fn has_name(&self) -> bool {
        let is_address = self.name.starts_with("0x") || self.name.contains("+0x");
        !is_address && !matches!(self.name, "[unknown]" | "@plt")
    }
}

/// `truth` is that of the binary in which the stack ends.
fn is_whole(stack: &[Frame<'_>], truth: Option<&Truth>) -> bool {
    let (Some(truth), Some(outermost)) = (truth, stack.last()) else {
        return false;
    };
    for (inner, outer) in stack.iter().zip(&stack[1..]) {
        if [inner.library, outer.library] == [outermost.library; 2]
            && truth.skips_a_caller(inner.offset, outer.offset)
        {
            return false;
        }
    }
    truth.is_start(outermost.offset)
}

/// Counts of samples.
#[derive(Clone, Debug, Default)]
pub struct Score {
    pub samples: usize,
    /// They have a function's name, which the truth does not contradict.
    pub useful: usize,
    pub marked: usize,
    /// They have a name that the truth contradicts, with the mark or without it.
    pub wrong: usize,
    pub whole_stacks: usize,
    /// Those in the binaries whose names are to be had, and the useful ones among them.
    pub nameable: usize,
    pub nameable_and_useful: usize,
    /// The samples with no useful name in each binary.
    pub nameless: BTreeMap<String, usize>,
    /// The names that were wrong.
    pub wrong_names: BTreeSet<String>,
    /// The stacks that are not whole, by the binary that they end in.
    pub broken: BTreeMap<String, usize>,
}

pub fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

impl Score {
    /// `script` is the output of `perf script -F ip,sym,dso`, in which an empty line ends each stack.
    pub fn of(lab: &Lab, script: &str, truths: &mut HashMap<String, Truth>) -> Self {
        let mut stacks: Vec<Vec<Frame<'_>>> = Vec::new();
        for sample in script.split("\n\n").filter(|text| !text.is_empty()) {
            stacks.push(sample.lines().filter_map(Frame::parse).collect());
        }
        for (library, truth) in truths.iter_mut() {
            let mut offsets = BTreeSet::new();
            for frame in stacks.iter().flatten() {
                if frame.library == library {
                    offsets.insert(frame.offset);
                    offsets.extend(truth.go_callee(frame.offset));
                }
            }
            truth.learn(lab, &offsets);
        }
        let mut score = Self::default();
        for stack in &stacks {
            score.samples += 1;
            if let (Some(innermost), Some(outermost)) = (stack.first(), stack.last()) {
                score.add_name(innermost, truths.get(innermost.library));
                if is_whole(stack, truths.get(outermost.library)) {
                    score.whole_stacks += 1;
                } else {
                    *score.broken.entry(outermost.library.into()).or_default() += 1;
                }
            }
        }
        score
    }

    fn add_name(&mut self, frame: &Frame<'_>, truth: Option<&Truth>) {
        let name = frame.name.trim_end_matches(MARK);
        let is_wrong =
            frame.has_name() && truth.is_some_and(|truth| truth.contradicts(frame.offset, name));
        let is_useful = frame.has_name() && !is_wrong;
        let is_nameable = truth.is_some_and(|truth| truth.is_complete);
        self.useful += usize::from(is_useful);
        self.marked += usize::from(frame.name.ends_with(MARK));
        self.wrong += usize::from(is_wrong);
        self.nameable += usize::from(is_nameable);
        self.nameable_and_useful += usize::from(is_nameable && is_useful);
        if is_wrong {
            let place = format!("{name} at {:#x} in {}", frame.offset, frame.library);
            self.wrong_names.insert(place);
        }
        if !is_useful {
            *self.nameless.entry(frame.library.into()).or_default() += 1;
        }
    }

    pub fn share(&self, samples: usize) -> f64 {
        percent(samples, self.samples)
    }

    /// Two cells of a Markdown table.
    pub fn cells(&self) -> String {
        let names = self.share(self.useful);
        let stacks = self.share(self.whole_stacks);
        format!(" {names:.1}% | {stacks:.1}% |")
    }
}
