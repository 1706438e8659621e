//! Executable memory with no usable file: gVisor's pool, and text that was moved to huge pages.

use super::Looking;
use crate::addr::{Address, FileOffset, PAGE, ProcessAddr, Span, SpanMap, overlapping};
use crate::elf::compare::{Extent, Load, compare};
use crate::history::Region;
use crate::locate::UnplacedPage;
use crate::mapping::{Backing, Mapping};
use crate::placement::Placement;
use crate::proof::Proof;
use crate::reason::{Miss, Reason};
use crate::symbols::{Binary, DebugFiles};
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// Searches that may fail in one look. Each failure is most likely a JIT's code.
const FAILED_SEARCHES: usize = 16;

struct Matcher<'a> {
    look: &'a Looking<'a>,
    unplaced: Vec<Mapping>,
    /// Indexes into `placed`, with the address that each starts at.
    claimed: SpanMap<ProcessAddr, (usize, ProcessAddr)>,
    placed: Vec<Placement>,
    tried: FxHashSet<(*const Binary, u64)>,
}

impl Matcher<'_> {
    /// Claims the unplaced pages that equal what `load` would have there.
    fn claim(&mut self, source: &Placement, load: &Load) {
        if !self.tried.insert((Arc::as_ptr(&source.binary), load.bias)) {
            return;
        }
        for (pages, ..) in load.pages() {
            for mapping in overlapping(&self.unplaced, pages, |unplaced| unplaced.span) {
                for open in self.open(mapping.span) {
                    for (run, offset) in compare(&|span| self.look.process.memory(span), load, open, Extent::All)
                        .unwrap_or_default()
                        .runs
                    {
                        self.claimed.insert(run, (self.placed.len(), run.start));
                        self.placed.push(Placement {
                            proof: Proof::Content,
                            in_root: false,
                            times: None,
                            ..source.at(offset)
                        });
                    }
                }
            }
        }
    }

    fn open(&self, span: Span<ProcessAddr>) -> Vec<Span<ProcessAddr>> {
        span.minus(self.claimed.within(span).map(|(span, _)| span))
    }

    /// Tries the files that are mapped right before and after unplaced code, executable or not.
    fn claim_from_neighbours(&mut self) {
        let all = self.look.mappings;
        let open = self.unplaced.iter().filter(|unplaced| !self.open(unplaced.span).is_empty());
        let indexes = open.map(|unplaced| all.partition_point(|other| other.span.start < unplaced.span.start));
        let neighbours: std::collections::BTreeSet<_> =
            indexes.flat_map(|index| [index.wrapping_sub(1), index + 1]).collect();
        let files = neighbours
            .into_iter()
            .filter_map(|index| all.get(index))
            .filter(|other| other.backing() == Backing::File && !other.executable);
        for mapping in files.take(256) {
            if let Ok(placed) = self.look.file(mapping) {
                let loads = placed.elf().into_iter().flat_map(|elf| Load::all(elf, placed.offset, mapping.span));
                loads.for_each(|load| self.claim(&placed, &load));
            }
        }
    }

    /// Looks for the binary of the page that starts `mapping`.
    fn search(&mut self, mapping: &Mapping) -> Result<(), Miss> {
        let Looking { env, process, around, mappings, .. } = *self.look;
        let placed = match self.look.vdso(mapping) {
            Ok(vdso) if mapping.backing() == Backing::Pool => {
                self.claimed.insert(mapping.span, (self.placed.len(), mapping.span.start));
                self.placed.push(vdso);
                return Ok(());
            }
            _ => env.locator.recognize(&UnplacedPage { process, around, mappings, mapping, all: &self.unplaced })?,
        };
        let (offer, bias) = placed;
        let binary = env.locator.binary(offer.elf.clone(), &offer.name, around, DebugFiles::default());
        self.claim(
            &Placement::new(binary, FileOffset(0), offer.name, offer.place, Proof::Content),
            &Load { elf: offer.elf, bias },
        );
        Ok(())
    }
}

impl Looking<'_> {
    /// Regions for all of `unplaced`: what could be placed, and the rest with its reason.
    pub(super) fn match_content(&self, known: &[Region], unplaced: Vec<(Mapping, Miss)>) -> Vec<Region> {
        let (unplaced, mut misses): (Vec<_>, Vec<_>) = unplaced.into_iter().unzip();
        let mut matcher = Matcher {
            look: self,
            unplaced: unplaced.clone(),
            claimed: SpanMap::default(),
            placed: Vec::new(),
            tried: FxHashSet::default(),
        };
        for Region { mapping, outcome } in if unplaced.is_empty() { &[] } else { known } {
            if let Ok(placed) = outcome
                && let Some(load) = placed.elf().and_then(|elf| Load::of_code(elf, placed.offset, mapping.span))
            {
                matcher.claim(placed, &load);
            }
        }
        matcher.claim_from_neighbours();
        let mut failures = 0;
        // Code that is still being written is a JIT's, and the vDSO is nobody else's.
        for (mapping, miss) in
            unplaced.iter().zip(&mut misses).filter(|(mapping, _)| mapping.backing() != Backing::Vdso)
        {
            if mapping.writable {
                *miss = Reason::Anonymous.into();
                continue;
            }
            // A first page can be too like others to tell, so the second gets a turn.
            for skip in [0, PAGE] {
                let open =
                    matcher.open(mapping.span).first().map(|open| Span { start: open.start.plus(skip), ..*open });
                let Some(open) = open.filter(|open| !open.is_empty() && failures < FAILED_SEARCHES) else { break };
                if let Err(failure) = matcher.search(&mapping.part(open)) {
                    failures += 1;
                    if skip == 0 && (mapping.backing() == Backing::Pool || failure.reason == Reason::Ambiguous) {
                        *miss = failure;
                    }
                }
            }
        }
        let mut regions = Vec::new();
        for (mapping, miss) in unplaced.iter().zip(misses) {
            regions.extend(
                matcher
                    .open(mapping.span)
                    .into_iter()
                    .map(|span| Region { mapping: mapping.part(span), outcome: Err(miss.clone()) }),
            );
            for (span, (index, start)) in matcher.claimed.within(mapping.span) {
                regions.push(Region {
                    mapping: mapping.part(span),
                    outcome: Ok(matcher.placed[index].advanced(span.start.since(start))),
                });
            }
        }
        regions
    }
}
