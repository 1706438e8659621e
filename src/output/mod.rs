//! The formats of `report`. Names arrive printable; each format escapes what is special to it.

pub(crate) mod compare;
mod flamegraph;
mod folded;
mod json;
mod pprof;
mod rank;
mod table;
mod tree;

use crate::profile::Profile;
pub(crate) use rank::Key;
use std::io::{self, Write};
pub(crate) use table::cut_lines;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    /// One row for each function, like `perf report --stdio`
    #[default]
    Table,
    /// A call tree, callers first
    Tree,
    /// One line for each stack, for flame graph tools
    Folded,
    /// The table's rows and the stacks
    Json,
    /// An interactive SVG
    Flamegraph,
    /// Gzipped protobuf, for `go tool pprof`, Pyroscope and Parca
    Pprof,
}

/// What to show of a profile.
pub(crate) struct View {
    /// Indexes of events. The formats that hold one event take the first.
    pub events: Vec<usize>,
    pub sort: Vec<Key>,
    pub children: bool,
    /// Rows and branches below this percentage are left out.
    pub limit: f64,
    pub title: String,
    pub taken: crate::reason::Taken,
}

impl Format {
    /// The format that a file of this name would have.
    pub fn of_file(path: &std::path::Path) -> Option<Self> {
        let name = path.to_string_lossy().to_lowercase();
        let known = [(".svg", Self::Flamegraph), (".pb.gz", Self::Pprof)];
        known.into_iter().find(|(end, _)| name.ends_with(end)).map(|(_, format)| format)
    }

    pub fn write(self, profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
        let write = match self {
            Self::Table => table::write,
            Self::Tree => tree::write,
            Self::Folded => folded::write,
            Self::Json => json::write,
            Self::Flamegraph => flamegraph::write,
            Self::Pprof => pprof::write,
        };
        write(profile, view, out)
    }
}

/// Lines of cells in aligned columns. The first `numeric` columns are aligned to the right.
pub(crate) fn columns(lines: &[Vec<String>], numeric: usize) -> String {
    let width = |column: usize| {
        lines.iter().filter_map(|line| line.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0).min(60)
    };
    let widths: Vec<_> = (0..lines.first().map_or(0, Vec::len)).map(width).collect();
    let pad = |(column, (cell, width)): (usize, (&String, &usize))| {
        if column < numeric { format!("{cell:>width$}") } else { format!("{cell:width$}") }
    };
    lines
        .iter()
        .map(|line| {
            line.iter().zip(&widths).enumerate().map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
        })
        .collect()
}
