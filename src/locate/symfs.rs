//! `--symfs`: a copy of the target's root, read on the host whether or not the process lives.

use super::{Candidate, Candidates, Search, Trust};
use crate::process::gvisor;

pub(super) fn candidates(search: Search<'_>) -> Candidates<'_> {
    let path = &search.wanted.path;
    let mut paths = vec![path.clone(), search.around.own_path(path), gvisor::guest_path(path)];
    paths.dedup();
    Box::new(search.locator.hints.symfs.iter().flat_map(move |(folder, root)| {
        let open = move |path: crate::text::Name| {
            Candidate::new(format!("--symfs {}", folder.display()), root.open(path.as_path()))
        };
        paths.clone().into_iter().map(move |path| open(path).trusted(Trust::Path))
    }))
}
