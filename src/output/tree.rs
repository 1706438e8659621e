//! A call tree, callers first.

use super::{View, table};
use crate::profile::{Cut, Profile, Weight};
use crate::text::percent;
use rustc_hash::FxHashMap;
use std::io::{self, Write};

#[derive(Default)]
struct Node<'a> {
    label: &'a str,
    own: Weight,
    total: Weight,
    children: Vec<usize>,
}

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let labels: Vec<_> = profile
        .locations
        .iter()
        .map(|location| location.label() + if location.frame.inlined { " (inlined)" } else { "" })
        .collect();
    for &event in &view.events {
        let (mut nodes, mut edges) = (vec![Node::default()], FxHashMap::default());
        for stack in profile.stacks(event) {
            let mut at = 0;
            let frames = stack.frames.iter().rev().map(|&id| &*labels[id as usize]);
            for label in [&*stack.context.comm].into_iter().chain(stack.cut.map(|_| Cut::LABEL)).chain(frames) {
                at = *edges.entry((at, label)).or_insert_with(|| {
                    let new = nodes.len();
                    nodes[at].children.push(new);
                    nodes.push(Node { label, ..Node::default() });
                    new
                });
                nodes[at].total += stack.weight;
            }
            nodes[at].own += stack.weight;
        }
        let share = |weight: Weight| percent(weight.period, profile.events[event].weight.period);
        table::heading(profile, event, out)?;
        writeln!(out, "# Children     Self")?;
        let mut pending = vec![(0, 0)];
        while let Some((at, depth)) = pending.pop() {
            let node = &nodes[at];
            if at != 0 {
                writeln!(
                    out,
                    "{:9.2}% {:7.2}%  {}{}",
                    share(node.total),
                    share(node.own),
                    "  ".repeat(depth - 1),
                    node.label
                )?;
            }
            let mut children: Vec<_> =
                node.children.iter().copied().filter(|&child| share(nodes[child].total) >= view.limit).collect();
            children.sort_by_key(|&child| (nodes[child].total, std::cmp::Reverse(nodes[child].label)));
            pending.extend(children.into_iter().map(|child| (child, depth + 1)));
        }
        table::footer(profile, view, event, out)?;
    }
    Ok(())
}
