//! The copy that `perf record` put in its cache.

use super::{Candidate, Candidates, Search};
use crate::store::perf_cache::{BINARY, PLACE};

pub(super) fn candidates(search: Search<'_>) -> Candidates<'_> {
    let recorded = search.wanted.live.is_none().then(|| search.wanted.build_id()).flatten();
    Box::new(recorded.into_iter().map(move |id| Candidate::new(PLACE, search.locator.cache.open(id, BINARY))))
}
