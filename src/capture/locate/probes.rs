//! A quick way to guess which page of a binary a page in memory is, before the two are compared in full.

use super::offer::Offer;
use crate::base::addr::{Address, ElfAddr, PAGE, ProcessAddr};
use crate::base::id::Digest;
use crate::base::sync::lock;
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::Load;
use crate::sys::blob::BlobKey;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Where a page is sampled. Several are near its start, since a segment's last page may be nearly empty.
const OFFSETS: [usize; 6] = [0, 24, 48, 320, 1536, 3072];
/// How many guesses are made for one binary.
const MOST_GUESSES: usize = 8;
const MOST_CACHED_FILES: usize = 256;
/// How long a failed search of whole directories is not repeated.
const FAILURE_MEMORY: Duration = Duration::from_secs(300);

/// A few words of one page.
#[derive(Clone, Copy)]
pub(super) struct Probes([u64; OFFSETS.len()]);

impl Probes {
    pub fn of(page: &[u8]) -> Self {
        Self(OFFSETS.map(|offset| {
            let word = page.get(offset..).and_then(<[u8]>::first_chunk);
            word.map_or(0, |bytes| u64::from_le_bytes(*bytes))
        }))
    }

    /// How many words the two have in common. Zeros are everywhere, so they do not count.
    fn votes_for(&self, other: &Self) -> usize {
        let pairs = self.0.iter().zip(&other.0);
        pairs
            .filter(|(ours, theirs)| ours == theirs && **ours != 0)
            .count()
    }
}

/// The probes of each page of a binary's code.
type FileProbes = Arc<[(ElfAddr, Probes)]>;

fn probe_code(elf: &Elf) -> FileProbes {
    let load = Load {
        elf: elf.clone(),
        bias: 0,
    };
    let mut all = Vec::new();
    for (pages, offset, _) in load.pages() {
        let mut addr = ElfAddr(pages.start.0);
        let code = elf.blob.slice(offset.0, pages.len());
        _ = code.for_each_chunk(|chunk| {
            for page in chunk.chunks(PAGE as usize) {
                all.push((addr, Probes::of(page)));
                addr = addr.plus(PAGE);
            }
            Ok(())
        });
    }
    all.into()
}

#[derive(Default)]
pub(super) struct ProbeCache {
    files: Mutex<FxHashMap<BlobKey, FileProbes>>,
    /// The pages for which a search of whole directories found no binary, and when that was.
    failures: Mutex<FxHashMap<Digest, Instant>>,
}

impl ProbeCache {
    /// The load biases that would put a similar page of `offer` at `addr`, the likeliest first.
    pub fn likely_biases(
        &self,
        offer: &Offer,
        addr: ProcessAddr,
        page: Probes,
    ) -> impl Iterator<Item = u64> + use<> {
        let mut guesses = Vec::new();
        for (linked, probes) in self.probes_of(offer).iter() {
            let votes = page.votes_for(probes);
            let bias = addr.0.wrapping_sub(linked.0);
            if votes > 0 && (bias == 0 || !offer.elf.has_fixed_address) {
                guesses.push((votes, bias));
            }
        }
        guesses.sort_unstable_by_key(|&guess| Reverse(guess));
        guesses.into_iter().take(MOST_GUESSES).map(|(_, bias)| bias)
    }

    fn probes_of(&self, offer: &Offer) -> FileProbes {
        if offer.is_embedded {
            return probe_code(&offer.elf);
        }
        if let Some(known) = lock(&self.files).get(&offer.elf.blob.key()) {
            return known.clone();
        }
        let probes = probe_code(&offer.elf);
        let mut files = lock(&self.files);
        if files.len() >= MOST_CACHED_FILES {
            files.clear();
        }
        files.entry(offer.elf.blob.key()).or_insert(probes).clone()
    }

    pub fn has_failed_lately(&self, page: Digest) -> bool {
        let failures = lock(&self.failures);
        failures
            .get(&page)
            .is_some_and(|when| when.elapsed() < FAILURE_MEMORY)
    }

    pub fn note_failure(&self, page: Digest) {
        let mut failures = lock(&self.failures);
        failures.retain(|_, when| when.elapsed() < FAILURE_MEMORY);
        failures.insert(page, Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equal_words_that_are_not_zero_vote() {
        let page = [7; PAGE as usize];
        let mut patched = page;
        patched[24] = 8;
        let cases: [(&[u8], &[u8], usize); 5] = [
            (&page, &page, 6),
            (&page, &patched, 5),
            (&page, &page[..60], 3),
            (&page, &[], 0),
            (&[0; 4096], &[0; 4096], 0),
        ];
        for (one, other, votes) in cases {
            assert_eq!(Probes::of(one).votes_for(&Probes::of(other)), votes);
        }
    }
}
