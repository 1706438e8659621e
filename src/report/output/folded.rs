//! Folded stacks, which have one line for each stack: `comm;outermost;…;innermost COUNT`.
//! With threads merged, the comm is left out.

use super::view::View;
use crate::report::profile::{Cut, Profile, WeightedStack};
use rayon::prelude::*;
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let Some(&event) = view.events.first() else {
        return Ok(());
    };
    let mut line = Vec::new();
    for_each_line(profile, event, view.merge_threads, |names, samples| {
        line.clear();
        for name in names {
            line.extend_from_slice(name.as_bytes());
            line.push(b';');
        }
        line.pop();
        writeln!(line, " {samples}")?;
        out.write_all(&line)
    })
}

/// Calls `each` with the names and the number of samples of every distinct line, in sorted order. The first name is
/// the thread's unless threads are merged, and the last is that of the function that was running.
pub(super) fn for_each_line(
    profile: &Profile,
    event: usize,
    merge_threads: bool,
    mut each: impl FnMut(&[&str], u64) -> io::Result<()>,
) -> io::Result<()> {
    let names = RankedNames::of(profile);

    // The ranks of all the stacks share one allocation. Each stack has its frames, a comm and perhaps a cut.
    let capacity = profile
        .stacks(event)
        .map(|stack| stack.frames.len() + 2)
        .sum();
    let mut all_ranks = Vec::with_capacity(capacity);
    let mut ends = Vec::new();
    for stack in profile.stacks(event) {
        if !merge_threads {
            all_ranks.push(names.comms[stack.context_id]);
        }
        names.append_ranks(&stack, &mut all_ranks);
        ends.push((all_ranks.len(), stack.weight.samples));
    }
    let mut lines = Vec::with_capacity(ends.len());
    let mut start = 0;
    for (end, samples) in ends {
        let ranks = &all_ranks[start..end];
        lines.push(FoldedLine { ranks, samples });
        start = end;
    }
    lines.par_sort_unstable_by_key(|line| line.ranks);

    // Stacks that differ only in what is not shown, such as the pid, make one line.
    let mut line_names = Vec::new();
    for equal in lines.chunk_by(|a, b| a.ranks == b.ranks) {
        line_names.clear();
        line_names.extend(equal[0].ranks.iter().map(|&rank| names.name(rank)));
        each(&line_names, equal.iter().map(|line| line.samples).sum())?;
    }
    Ok(())
}

struct FoldedLine<'a> {
    ranks: &'a [u32],
    samples: u64,
}

/// Every name that a line can have. A name's rank is its index in sorted order, so lines can be sorted and merged as
/// lists of ranks, which are much shorter than their text.
struct RankedNames {
    sorted: Vec<String>,
    /// The rank for each of the profile's locations.
    locations: Vec<u32>,
    /// The rank for the comm of each of the profile's contexts.
    comms: Vec<u32>,
    cut: u32,
}

impl RankedNames {
    fn of(profile: &Profile) -> Self {
        let locations: Vec<_> = profile
            .locations
            .iter()
            .map(|location| safe_name(&location.label()))
            .collect();
        let comms: Vec<_> = profile
            .contexts
            .iter()
            .map(|context| safe_name(&context.comm))
            .collect();
        let mut sorted: Vec<&str> = locations.iter().chain(&comms).map(String::as_str).collect();
        sorted.push(Cut::LABEL);
        sorted.sort_unstable();
        sorted.dedup();
        Self {
            locations: locations
                .iter()
                .map(|name| rank_in(&sorted, name))
                .collect(),
            comms: comms.iter().map(|name| rank_in(&sorted, name)).collect(),
            cut: rank_in(&sorted, Cut::LABEL),
            sorted: sorted.into_iter().map(String::from).collect(),
        }
    }

    fn name(&self, rank: u32) -> &str {
        &self.sorted[rank as usize]
    }

    fn append_ranks(&self, stack: &WeightedStack<'_>, ranks: &mut Vec<u32>) {
        if stack.cut.is_some() {
            ranks.push(self.cut);
        }
        ranks.extend(
            stack
                .frames
                .iter()
                .rev()
                .map(|&id| self.locations[id as usize]),
        );
    }
}

fn rank_in(sorted: &[&str], name: &str) -> u32 {
    sorted.partition_point(|&other| other < name) as u32
}

/// Changes what a reader of folded stacks would misread in a name, since the format has no escapes.
fn safe_name(name: &str) -> String {
    // Readers split a line at each `;`.
    let mut name = name.replace(';', ":");
    // They take a number at the end of a name for a second count.
    if let Some(space) = name.rfind(' ')
        && name[space + 1..]
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.')
    {
        name.replace_range(space..=space, "_");
    }
    // They trim each line, and skip one that starts with `#`.
    if name.is_empty() || name.starts_with(['#', ' ']) {
        name.insert(0, '_');
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_be_misread() {
        for (name, safe) in [
            ("operator new", "operator new"),
            ("Ljava/util/List;::get", "Ljava/util/List:::get"),
            ("worker 1.5", "worker_1.5"),
            ("#private", "_#private"),
            ("", "_"),
        ] {
            assert_eq!(safe_name(name), safe);
        }
    }
}
