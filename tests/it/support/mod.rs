//! Builds workloads, hides them, and asks stock perf for their names.
//!
//! A test begins with a [`Lab`], which is a temporary directory that runs shell scripts. A finished script gives an
//! [`Output`]. One in the background is a [`Running`] or a [`Container`], and is killed when that value is dropped.
//! [`Names`] counts what perf calls the samples, and [`Score`] compares those names with the truth.
//!
//! ```text
//! let lab = lab!("perf");                  // Skips the test if there is no perf.
//! let app = deleted(&lab, "");             // Builds split.c, starts it, and deletes the binary.
//! lab.record(app.pid, "");                 // Stock perf records it...
//! lab.names("perf.data").assert_unnamed(); // ...and has no names for it,
//! lab.injected("").assert_split();         // until `perfmap-gen inject` has run.
//! ```

mod container;
mod environment;
mod lab;
mod map_file;
mod names;
mod output;
mod perf;
pub mod records;
mod running;
mod score;
mod workloads;

pub use container::Container;
pub use environment::{gos, perfs, program, runscs, skip, tell};
pub use lab::Lab;
pub use map_file::{MapLine, has_function, name_at, parse_hex, parse_map, starts_at};
pub use names::Names;
pub use output::Output;
pub use running::{Running, wait_until};
pub use score::{MARK, Score};
pub use workloads::{BOXED, TWO_BUILDS, as_user, deleted, start_watch};

/// A new [`Lab`], or an early return if one of the programs, or `root`, is not available.
#[macro_export]
macro_rules! lab {
    ($($need:literal)*) => {
        match $crate::support::Lab::new(&[$($need),*]) {
            Some(lab) => lab,
            None => return,
        }
    };
}
