//! Folded stacks: `comm;outermost;…;innermost COUNT`.

use super::View;
use crate::profile::{Cut, Profile};
use rayon::prelude::*;
use std::io::{self, Write};

/// The format has no escapes. Readers split at `;`, skip lines that start with `#`, and take a
/// number at the end of a name for a second count.
fn frame(name: &str) -> String {
    let mut name = name.replace(';', ":");
    if let Some(at) =
        name.rfind(' ').filter(|&at| name[at + 1..].bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'))
    {
        name.replace_range(at..=at, "_");
    }
    if name.is_empty() || name.starts_with(['#', ' ']) { format!("_{name}") } else { name }
}

/// Gives `each` the names and the samples of every distinct line, in order.
pub(super) fn for_each(
    profile: &Profile,
    event: usize,
    mut each: impl FnMut(&[&str], u64) -> io::Result<()>,
) -> io::Result<()> {
    let comms = profile.contexts.iter().map(|context| frame(&context.comm)).chain([Cut::LABEL.into()]);
    let names: Vec<_> = profile.locations.iter().map(|location| frame(&location.label())).chain(comms).collect();
    // Stacks are merged and sorted as lists of ranks, which are much shorter than their text.
    let mut sorted: Vec<_> = names.iter().collect();
    sorted.sort_unstable();
    sorted.dedup();
    let ranks: Vec<_> = names.iter().map(|name| sorted.partition_point(|other| *other < name) as u32).collect();
    let size = profile.stacks(event).map(|stack| stack.frames.len() + 2).sum();
    let (mut paths, mut ends) = (Vec::with_capacity(size), Vec::new());
    for stack in profile.stacks(event) {
        paths.push(ranks[profile.locations.len() + stack.context_id]);
        paths.extend(stack.cut.and(ranks.last()));
        paths.extend(stack.frames.iter().rev().map(|&id| ranks[id as usize]));
        ends.push((paths.len(), stack.weight.samples));
    }
    let mut start = 0;
    let line = |(end, samples)| (&paths[std::mem::replace(&mut start, end)..end], samples);
    let mut lines: Vec<_> = ends.into_iter().map(line).collect();
    lines.par_sort_unstable_by_key(|(path, _)| *path);
    let mut path = Vec::new();
    for alike in lines.chunk_by(|a, b| a.0 == b.0) {
        path.clear();
        path.extend(alike[0].0.iter().map(|&rank| sorted[rank as usize].as_str()));
        each(&path, alike.iter().map(|(_, samples)| samples).sum())?;
    }
    Ok(())
}

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let Some(&event) = view.events.first() else { return Ok(()) };
    let mut text = Vec::new();
    for_each(profile, event, |names, samples| {
        text.clear();
        for name in names {
            text.extend_from_slice(name.as_bytes());
            text.push(b';');
        }
        text.pop();
        writeln!(text, " {samples}")?;
        out.write_all(&text)
    })
}
