//! The options that every format gets.

use super::key::SortKey;
use super::notes::DebugAdvice;

/// What to show of a profile.
pub(crate) struct View {
    /// Indexes into the profile's events. A format that holds only one event takes the first.
    pub events: Vec<usize>,
    /// The columns that tell rows apart, from `--sort`.
    pub sort: Vec<SortKey>,
    /// Whether a function's row also counts the samples in the functions that it calls.
    pub children: bool,
    /// Rows and branches below this percentage are left out.
    pub limit: f64,
    /// Whether a stack starts with its outermost function, and not with the name of its thread.
    pub merge_threads: bool,
    pub title: String,
    pub debug_advice: DebugAdvice,
}

impl View {
    /// The first line of a table: the headings of its `numeric` columns, and then those of the sort keys.
    pub(super) fn headings_after(&self, numeric: &[&str]) -> Vec<String> {
        let keys = self.sort.iter().map(|key| key.heading());
        numeric
            .iter()
            .copied()
            .chain(keys)
            .map(String::from)
            .collect()
    }

    #[cfg(test)]
    pub(super) fn by_symbol() -> Self {
        Self {
            events: vec![0],
            sort: vec![SortKey::Symbol],
            children: true,
            limit: 0.0,
            merge_threads: false,
            title: String::new(),
            debug_advice: DebugAdvice::default(),
        }
    }
}
