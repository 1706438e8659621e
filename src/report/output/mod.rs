//! The formats of `perfmap-gen report`, one file for each.
//!
//! A format is one function, `write(profile, view, out)`. The [`Profile`] has the named stacks and their weights, and
//! the [`View`] has the user's options. `out` is buffered, and the caller makes its file appear whole or not at all.
//!
//! # Adding a format
//!
//! 1. Write the function in a new file here, and declare that with `mod` below. This one lists each stack's leaf:
//!
//!    ```text
//!    pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
//!        for &event in &view.events {
//!            for stack in profile.stacks(event) {
//!                writeln!(out, "{} {}", stack.weight.samples, profile.leaf(&stack).name())?;
//!            }
//!        }
//!        Ok(())
//!    }
//!    ```
//!
//!    For one row for each function, sorted and limited as the user has asked, use `rank::rows` as `table.rs` does. For
//!    one line for each stack, use `folded::for_each_line`.
//! 2. Add a variant to [`Format`]. Its name is the value of `--format`, and its comment is the text in `--help`. The
//!    compiler then asks for an arm in each `match` on it. If a file's name should choose it, add that to
//!    [`EXTENSIONS`] and to the help of `--format`. If it can compare, add it to the error in `check_baseline`.
//! 3. Add a case to the test at the end of this file, and a row to the table of formats in docs/record-and-report.md.
//!    Then write the man pages again, with `UPDATE_MAN=1 cargo test manual`.
//!
//! A target chooses its own names. They have no control characters by the time they get here, but may have any other.
//! Leave escaping to the library that writes the format, as `json.rs` does. If there is none, see `folded.rs`.

mod columns;
pub(crate) mod compare;
mod flamegraph;
mod folded;
mod json;
mod key;
mod notes;
mod pprof;
mod rank;
mod table;
mod tree;
mod view;

use crate::base::error::{Error, Result};
use crate::report::profile::Profile;
pub(crate) use columns::columns;
pub(crate) use key::SortKey;
pub(crate) use notes::{DebugAdvice, stack_lines};
use std::io::{self, Write};
use std::path::Path;
pub(crate) use view::View;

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

/// The endings of a file's name that choose a format.
const EXTENSIONS: [(&str, Format); 8] = [
    (".svg", Format::Flamegraph),
    (".folded", Format::Folded),
    (".json", Format::Json),
    (".pprof", Format::Pprof),
    (".pb.gz", Format::Pprof),
    (".txt", Format::Table),
    (".log", Format::Table),
    (".out", Format::Table),
];

impl Format {
    pub fn write(self, profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Table => table::write(profile, view, out),
            Self::Tree => tree::write(profile, view, out),
            Self::Folded => folded::write(profile, view, out),
            Self::Json => json::write(profile, view, out),
            Self::Flamegraph => flamegraph::write(profile, view, out),
            Self::Pprof => pprof::write(profile, view, out),
        }
    }

    /// Whether it shows whole stacks even with `--no-children`. Finding the callers is most of a report's work.
    pub fn needs_callers(self) -> bool {
        match self {
            Self::Table => false,
            Self::Tree | Self::Folded | Self::Json | Self::Flamegraph | Self::Pprof => true,
        }
    }

    /// Whether it shows the source line of every frame.
    pub fn needs_source_lines(self) -> bool {
        match self {
            Self::Pprof => true,
            Self::Table | Self::Tree | Self::Folded | Self::Json | Self::Flamegraph => false,
        }
    }

    /// Whether it can show two profiles, for `--baseline`.
    pub fn can_compare(self) -> bool {
        match self {
            Self::Table | Self::Folded | Self::Json | Self::Flamegraph => true,
            Self::Tree | Self::Pprof => false,
        }
    }

    /// Whether it says how many samples are unknown or unproven. If not, the command says that on standard error.
    pub fn shows_unknown_samples(self) -> bool {
        match self {
            Self::Table | Self::Tree | Self::Json => true,
            Self::Folded | Self::Flamegraph | Self::Pprof => false,
        }
    }

    /// The format that the name of an output file implies, when `--format` is not given.
    /// It fails for an extension that promises some other content.
    pub fn of_file(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default();
        let name = name.to_string_lossy().to_lowercase();
        for (extension, format) in EXTENSIONS {
            if name.ends_with(extension) {
                return Ok(format);
            }
        }
        let Some(extension) = extension_of(&name) else {
            return Ok(Self::Table);
        };
        let mut error = Error::usage(format!(
            "no format has the extension .{extension}; these choose one:"
        ));
        for same_format in EXTENSIONS.chunk_by(|a, b| a.1 == b.1) {
            let extensions: Vec<_> = same_format.iter().map(|entry| entry.0).collect();
            let format = format!("{:?}", same_format[0].1).to_lowercase();
            error = error.detail(format!("{format}: {}", extensions.join(", ")));
        }
        Err(error.help("give -o one of those, or add --format to write this name anyway"))
    }
}

/// The end of a name after its last dot, unless that is something else, such as a date or the suffix from `mktemp`.
fn extension_of(name: &str) -> Option<&str> {
    const MKTEMP_SUFFIX_LENGTH: usize = 10;
    let (stem, extension) = name.rsplit_once('.')?;
    let is_word = extension.starts_with(|first: char| first.is_ascii_alphabetic())
        && extension.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let is_temporary = stem == "tmp" && extension.len() == MKTEMP_SUFFIX_LENGTH;
    (is_word && !stem.is_empty() && !is_temporary).then_some(extension)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "\
# 4 samples of event 'cycles', 0 lost
#
# Children    Self  Samples  Symbol
   100.00%  25.00%        1  [.] main
    75.00%  75.00%        3  [.] parse
#
# 0.00% unknown
";

    const TREE: &str = "\
# 4 samples of event 'cycles', 0 lost
#
# Children     Self
   100.00%    0.00%  app
   100.00%   25.00%    main
    75.00%   75.00%      parse
#
# 0.00% unknown
";

    const FOLDED: &str = "\
app;main 1
app;main;parse 3
";

    #[test]
    fn a_file_s_name_chooses_a_format_or_is_refused() {
        for (name, format) in [
            ("-", Format::Table),
            ("a.d/report", Format::Table),
            ("report.2026-01-31", Format::Table),
            ("/tmp/tmp.Xb3kQ9zLpa", Format::Table),
            ("report.txt", Format::Table),
            ("a.folded", Format::Folded),
            ("A.JSON", Format::Json),
            ("a.pprof", Format::Pprof),
            ("a.pb.gz", Format::Pprof),
        ] {
            assert_eq!(Format::of_file(name.as_ref()).unwrap(), format, "{name}");
        }
        for name in ["a.html", "a.png", "a.json.gz", "tmp.html"] {
            let error = Format::of_file(name.as_ref()).unwrap_err().to_string();
            assert!(error.contains("pprof: .pprof, .pb.gz"), "{error}");
        }
    }

    #[test]
    fn merged_threads_add_up_the_same_stacks() {
        let profile = Profile::of_stacks(&[("pool-1;run;parse", 3), ("pool-2;run;parse", 1)]);
        let view = View {
            merge_threads: true,
            ..View::by_symbol()
        };
        for (format, expected) in [
            (Format::Folded, "run;parse 4\n"),
            (Format::Tree, "100.00%  100.00%    parse\n"),
            (Format::Flamegraph, "<title>parse (4 samples, 100.00%)"),
        ] {
            let mut out = Vec::new();
            format.write(&profile, &view, &mut out).unwrap();
            let text = String::from_utf8(out).unwrap();
            assert!(text.contains(expected) && !text.contains("pool-"), "{text}");
        }
    }

    #[test]
    fn each_text_format_of_a_small_profile() {
        let profile = Profile::of_stacks(&[("app;main;parse", 3), ("app;main", 1)]);
        for (format, expected) in [
            (Format::Table, TABLE),
            (Format::Tree, TREE),
            (Format::Folded, FOLDED),
        ] {
            let mut out = Vec::new();
            format
                .write(&profile, &View::by_symbol(), &mut out)
                .unwrap();
            assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }
}
