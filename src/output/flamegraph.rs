//! A flame graph in SVG.

use super::{View, folded};
use crate::error::invalid;
use crate::profile::Profile;
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let mut stacks = Vec::new();
    folded::write(profile, view, &mut stacks)?;
    if stacks.is_empty() {
        return Err(invalid("there are no samples to draw"));
    }
    let mut options = inferno::flamegraph::Options::default();
    (options.title, options.deterministic) = (view.title.clone(), true);
    inferno::flamegraph::from_lines(&mut options, String::from_utf8_lossy(&stacks).lines(), out)
}
