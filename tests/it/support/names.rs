//! What perf calls the samples of a recording.

use std::collections::BTreeMap;

/// Samples by function and library.
#[derive(Debug, Default, PartialEq)]
pub struct Names(pub BTreeMap<(String, String), usize>);

impl Names {
    /// Reads `perf script -G -F ip,sym,dso`.
    pub fn parse(script: &str) -> Self {
        let mut names = Self::default();
        for (_, rest) in script.lines().filter_map(|line| line.trim().split_once(' ')) {
            let (function, library) = rest.split_at(rest.find(" (/").or(rest.rfind(" (")).unwrap_or(rest.len()));
            let library = library.strip_prefix(" (").and_then(|rest| rest.strip_suffix(')')).unwrap_or_default();
            *names.0.entry((function.trim().into(), library.into())).or_default() += 1;
        }
        names
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    /// The percentage of samples whose function and library pass `test`.
    #[track_caller]
    pub fn share_where(&self, test: impl Fn(&str, &str) -> bool) -> f64 {
        assert!(self.total() >= 100, "too few samples: {self:?}");
        let matching = self.0.iter().filter(|((function, library), _)| test(function, library));
        100.0 * matching.map(|(_, count)| *count).sum::<usize>() as f64 / self.total() as f64
    }

    #[track_caller]
    pub fn share(&self, function: &str) -> f64 {
        self.share_where(|name, _| name == function)
    }

    #[track_caller]
    pub fn assert_named(&self, least: f64) -> &Self {
        assert!(100.0 - self.share("[unknown]") >= least, "less than {least}% named: {self:#?}");
        self
    }

    /// Stock perf alone fails: the workload's functions are nowhere.
    #[track_caller]
    pub fn assert_unnamed(&self) {
        assert!(self.share("[unknown]") >= 95.0, "perf needs no help here: {self:#?}");
    }

    #[track_caller]
    pub fn assert_share(&self, function: &str, least: f64) -> &Self {
        assert!(self.share(function) >= least, "less than {least}% in {function}: {self:#?}");
        self
    }

    #[track_caller]
    pub fn assert_absent(&self, function: &str) -> &Self {
        assert!(self.share(function) == 0.0, "{function} is a wrong name: {self:#?}");
        self
    }

    /// The two have at least `least` percent of the samples, split 75/25 within sampling error.
    #[track_caller]
    pub fn assert_split_of(&self, major: &str, minor: &str, least: f64) -> &Self {
        let (major, minor) = (self.share(major), self.share(minor));
        assert!(major + minor >= least && (major / (major + minor) - 0.75).abs() < 0.1, "not a 75/25 split: {self:#?}");
        self
    }

    #[track_caller]
    pub fn assert_split(&self) -> &Self {
        self.assert_split_of("three_quarters", "one_quarter", 98.0)
    }

    /// Every sample in `function` is in a library whose path ends with `library`.
    #[track_caller]
    pub fn assert_in(&self, function: &str, library: &str) -> &Self {
        let right = self.share_where(|name, path| name == function && path.ends_with(library));
        assert!(right > 0.0 && right == self.share(function), "{function} is not in {library}: {self:#?}");
        self
    }
}
