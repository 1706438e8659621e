//! A quiet time starts with a scan, and lasts while the kernel reports no mapping in the place of a file's code.
//!
//! All that a scan saw in that time holds until its end. So it can vouch for a recording that began later, and for one
//! that has lost records of its own.

use crate::base::addr::{ProcessAddr, Span, SpanMap};
use crate::base::mapping::Backing;
use crate::capture::scan::ProcessScan;
use crate::resolve::snapshot::Identity;

pub(super) struct QuietTime {
    /// The process at its latest scan.
    pub process: Identity,
    pub since: i64,
    pub files: FileCode,
}

impl QuietTime {
    pub fn starting_with(scan: &ProcessScan) -> Self {
        let mut files = FileCode::default();
        for region in &scan.regions {
            files.add(region.mapping.span, region.mapping.backing());
        }
        Self {
            process: scan.identity.clone(),
            since: scan.scan.time,
            files,
        }
    }
}

/// The addresses that have had a file's code. The kernel does not report that a file is unmapped, so none is removed.
#[derive(Default)]
pub(super) struct FileCode(SpanMap<ProcessAddr, ()>);

impl FileCode {
    pub fn overlaps(&self, span: Span<ProcessAddr>) -> bool {
        self.0.within(span).next().is_some()
    }

    pub fn add(&mut self, span: Span<ProcessAddr>, backing: Backing) {
        if backing != Backing::Anonymous {
            self.0.insert(span, ());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_place_of_a_file_counts_as_taken() {
        let page = |number: u64| Span::sized(ProcessAddr(number << 12), 1 << 12);
        let mut files = FileCode::default();
        files.add(page(1), Backing::File);
        files.add(page(2), Backing::Anonymous);
        files.add(page(3), Backing::Pool);
        let taken = [0, 1, 2, 3, 4].map(|number| files.overlaps(page(number)));
        assert_eq!(taken, [false, true, false, true, false]);
    }
}
