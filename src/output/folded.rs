//! Folded stacks: `comm;outermost;…;innermost COUNT`.

use super::View;
use crate::profile::Profile;
use rustc_hash::FxHashMap;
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

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let comms = profile.contexts.iter().map(|context| frame(&context.comm));
    let names: Vec<_> = profile.locations.iter().map(|location| frame(&location.label())).chain(comms).collect();
    // Stacks are merged and sorted as lists of ranks, which are much shorter than their text.
    let mut sorted: Vec<_> = names.iter().collect();
    sorted.sort_unstable();
    sorted.dedup();
    let ranks: Vec<_> = names.iter().map(|name| sorted.partition_point(|other| *other < name) as u32).collect();
    let mut counts = FxHashMap::<Vec<u32>, u64>::default();
    for stack in view.events.iter().take(1).flat_map(|&event| profile.stacks(event)) {
        let frames = stack.frames.iter().rev().map(|&id| ranks[id as usize]);
        *counts
            .entry([ranks[profile.locations.len() + stack.context_id]].into_iter().chain(frames).collect())
            .or_default() += stack.weight.samples;
    }
    let mut lines: Vec<_> = counts.into_iter().collect();
    lines.sort_unstable();
    for (stack, count) in lines {
        for (depth, rank) in stack.into_iter().enumerate() {
            out.write_all(if depth == 0 { b"" } else { b";" })?;
            out.write_all(sorted[rank as usize].as_bytes())?;
        }
        writeln!(out, " {count}")?;
    }
    Ok(())
}
