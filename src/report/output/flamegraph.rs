//! A flame graph in SVG, which the `inferno` crate draws from folded stacks.
//!
//! The root is at the top. A browser opens a picture at its top, and with the root at the bottom, one deep stack would
//! leave nothing there but its own tip.

use super::folded;
use super::notes;
use super::view::View;
use crate::base::error::invalid;
use crate::report::profile::Profile;
use inferno::flamegraph::{Direction, Options, from_lines};
use std::io::{self, Write};

/// A frame with less than this percentage of the samples is too narrow to be drawn.
pub(super) const NARROWEST: f64 = 0.01;

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let mut stacks = Vec::new();
    folded::write(profile, view, &mut stacks)?;
    draw(&view.title, notes::coverage(profile), &stacks, out)
}

/// Draws folded stacks. If the lines have two counts, the second gives the width and their difference the colour.
pub(super) fn draw(
    title: &str,
    subtitle: Option<String>,
    stacks: &[u8],
    out: &mut dyn Write,
) -> io::Result<()> {
    let stacks = String::from_utf8_lossy(stacks);
    if stacks.lines().all(|line| line.ends_with(" 0")) {
        return Err(invalid("there are no samples to draw"));
    }
    let mut options = Options::default();
    options.title = title.into();
    options.subtitle = subtitle;
    options.direction = Direction::Inverted;
    options.min_width = NARROWEST;
    options.deterministic = true;
    from_lines(&mut options, stacks.lines(), out)
}
