//! A call tree, callers first.

use super::notes;
use super::view::View;
use crate::report::profile::{Cut, EventTotal, Profile, Weight};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let labels: Vec<_> = profile
        .locations
        .iter()
        .map(|location| location.label() + location.inlined_suffix())
        .collect();
    for &event in &view.events {
        let tree = CallTree::of(profile, view, event, &labels);
        notes::write_heading(profile, event, out)?;
        tree.write(&profile.events[event], view.limit, out)?;
        notes::write_footer(profile, view, event, out)?;
    }
    Ok(())
}

/// The index of the node that is above all others. It is not shown.
const ROOT: usize = 0;

struct CallTree<'a> {
    nodes: Vec<CallNode<'a>>,
    /// The index of each node, by its parent's index and its own label.
    by_parent: FxHashMap<(usize, &'a str), usize>,
}

#[derive(Default)]
struct CallNode<'a> {
    label: &'a str,
    /// The stacks that end at this node.
    own: Weight,
    /// The stacks that end at this node or pass through it.
    total: Weight,
    children: Vec<usize>,
}

impl<'a> CallTree<'a> {
    /// `labels` has the text for each of the profile's locations.
    fn of(profile: &'a Profile, view: &View, event: usize, labels: &'a [String]) -> Self {
        let mut tree = Self {
            nodes: vec![CallNode::default()],
            by_parent: FxHashMap::default(),
        };
        for stack in profile.stacks(event) {
            let mut node = ROOT;
            if !view.merge_threads {
                node = tree.add_to_child(node, &stack.context.comm, stack.weight);
            }
            if stack.cut.is_some() {
                node = tree.add_to_child(node, Cut::LABEL, stack.weight);
            }
            for &id in stack.frames.iter().rev() {
                node = tree.add_to_child(node, &labels[id as usize], stack.weight);
            }
            tree.nodes[node].own += stack.weight;
        }
        tree
    }

    /// Adds `weight` to the child of `parent` that has this label, which is made if it is new. Returns that child.
    #[inline]
    fn add_to_child(&mut self, parent: usize, label: &'a str, weight: Weight) -> usize {
        let next_index = self.nodes.len();
        let child = *self.by_parent.entry((parent, label)).or_insert(next_index);
        if child == next_index {
            self.nodes[parent].children.push(child);
            self.nodes.push(CallNode {
                label,
                ..CallNode::default()
            });
        }
        self.nodes[child].total += weight;
        child
    }

    /// Writes the nodes that have at least `limit` percent, depth first.
    fn write(&self, event: &EventTotal, limit: f64, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "# Children     Self")?;
        let mut pending = vec![(ROOT, 0)];
        while let Some((index, depth)) = pending.pop() {
            let node = &self.nodes[index];
            if index != ROOT {
                let total = event.share(node.total);
                let own = event.share(node.own);
                let indent = "  ".repeat(depth - 1);
                writeln!(out, "{total:9.2}% {own:7.2}%  {indent}{}", node.label)?;
            }
            let mut children = node.children.clone();
            children.retain(|&child| event.share(self.nodes[child].total) >= limit);
            // The last to be pushed is the first to be written, so the heaviest goes last.
            children
                .sort_by_key(|&child| (self.nodes[child].total, Reverse(self.nodes[child].label)));
            for child in children {
                pending.push((child, depth + 1));
            }
        }
        Ok(())
    }
}
