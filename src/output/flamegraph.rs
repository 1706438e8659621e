//! A flame graph in SVG.

use super::{View, folded};
use crate::error::invalid;
use crate::profile::Profile;
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    draw(&view.title, |lines| folded::write(profile, view, lines), out)
}

/// Draws the lines that `fold` writes. With two counts, the second gives the width and their difference the colour.
pub(super) fn draw(
    title: &str,
    fold: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut stacks = Vec::new();
    fold(&mut stacks)?;
    let stacks = String::from_utf8_lossy(&stacks);
    if stacks.lines().all(|line| line.ends_with(" 0")) {
        return Err(invalid("there are no samples to draw"));
    }
    let mut options = inferno::flamegraph::Options::default();
    (options.title, options.deterministic) = (title.into(), true);
    inferno::flamegraph::from_lines(&mut options, stacks.lines(), out)
}
