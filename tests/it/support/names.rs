//! What perf calls the samples of a recording.

use std::collections::BTreeMap;

/// Samples by function and library.
#[derive(Debug, Default, PartialEq)]
pub struct Names(pub BTreeMap<(String, String), usize>);

/// Splits `function (library)`. Either part may have parentheses of its own.
fn function_and_library(text: &str) -> (String, String) {
    let end = text.find(" (/").or(text.rfind(" (")).unwrap_or(text.len());
    let (function, rest) = text.split_at(end);
    let library = rest
        .strip_prefix(" (")
        .and_then(|rest| rest.strip_suffix(')'));
    (function.trim().into(), library.unwrap_or_default().into())
}

impl Names {
    /// Reads `perf script -G -F ip,sym,dso`.
    pub fn parse(script: &str) -> Self {
        let mut names = Self::default();
        for line in script.lines() {
            let Some((_address, rest)) = line.trim().split_once(' ') else {
                continue;
            };
            *names.0.entry(function_and_library(rest)).or_default() += 1;
        }
        names
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    /// The number of samples whose function and library pass `test`.
    pub fn count_where(&self, test: impl Fn(&str, &str) -> bool) -> usize {
        let mut count = 0;
        for ((function, library), samples) in &self.0 {
            if test(function, library) {
                count += samples;
            }
        }
        count
    }

    /// The percentage of samples whose function and library pass `test`.
    #[track_caller]
    pub fn share_where(&self, test: impl Fn(&str, &str) -> bool) -> f64 {
        assert!(self.total() >= 100, "too few samples: {self:?}");
        100.0 * self.count_where(test) as f64 / self.total() as f64
    }

    #[track_caller]
    pub fn share(&self, function: &str) -> f64 {
        self.share_where(|name, _| name == function)
    }

    /// At least `least` percent of the samples have a name.
    #[track_caller]
    pub fn assert_named(&self, least: f64) -> &Self {
        assert!(
            100.0 - self.share("[unknown]") >= least,
            "less than {least}% named: {self:#?}"
        );
        self
    }

    /// Almost no sample has a name, as when stock perf is left alone with a hidden workload.
    #[track_caller]
    pub fn assert_unnamed(&self) {
        assert!(
            self.share("[unknown]") >= 95.0,
            "perf needs no help here: {self:#?}"
        );
    }

    #[track_caller]
    pub fn assert_share(&self, function: &str, least: f64) -> &Self {
        assert!(
            self.share(function) >= least,
            "less than {least}% in {function}: {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn assert_absent(&self, function: &str) -> &Self {
        assert!(
            self.share(function) == 0.0,
            "{function} is a wrong name: {self:#?}"
        );
        self
    }

    /// The two have at least `least` percent of the samples, split 75/25 within sampling error.
    #[track_caller]
    pub fn assert_split_of(&self, major: &str, minor: &str, least: f64) -> &Self {
        let major = self.share(major);
        let minor = self.share(minor);
        assert!(
            major + minor >= least && (major / (major + minor) - 0.75).abs() < 0.1,
            "not a 75/25 split: {self:#?}"
        );
        self
    }

    /// The samples are those of `split.c`, with plain names.
    #[track_caller]
    pub fn assert_split(&self) -> &Self {
        self.assert_split_of("three_quarters", "one_quarter", 98.0)
    }

    /// The same split, with the mark on each name.
    #[track_caller]
    pub fn assert_marked_split(&self) -> &Self {
        self.assert_split_of("three_quarters [unproven]", "one_quarter [unproven]", 98.0)
    }

    /// Every sample in `function` is in a library whose path ends with `library`.
    #[track_caller]
    pub fn assert_in(&self, function: &str, library: &str) -> &Self {
        let right = self.share_where(|name, path| name == function && path.ends_with(library));
        assert!(
            right > 0.0 && right == self.share(function),
            "{function} is not in {library}: {self:#?}"
        );
        self
    }
}
