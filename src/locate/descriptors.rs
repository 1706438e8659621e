//! Files that the process, or its sentry, still has open.

use super::{Candidate, Candidates, Search};
use crate::process::maps::DELETED;

pub(super) fn candidates(search: Search<'_>) -> Candidates<'_> {
    let wanted = search.wanted.path.base();
    let alike =
        search.around.descriptors().iter().filter(move |open| open.path.without_suffix(DELETED).base() == wanted);
    Box::new(alike.map(|open| Candidate::new(open.place(), open.open())))
}
