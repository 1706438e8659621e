//! The host's file at the same path, which is often another build.

use super::{Candidate, Candidates, Search};
use crate::sys::fs::Root;

pub(super) const PLACE: &str = "the host";

pub(super) fn candidates(search: Search<'_>) -> Candidates<'_> {
    let Search { locator, wanted, around } = search;
    let mut paths = vec![wanted.path.clone(), around.own_path(&wanted.path)];
    paths.dedup();
    // Where the process sees what we see, the path leads into the same silent mount.
    let reachable = around.is_foreign() || !locator.is_stalled(wanted.inode);
    paths.retain(|path| reachable && path.starts_with(b"/"));
    Box::new(paths.into_iter().map(|path| Candidate::new(PLACE, Root::HOST.open(path.as_path()))))
}
