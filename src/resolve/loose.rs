//! Executable memory with no usable file: gVisor's pool, and text that was moved to huge pages.

use super::Placed;
use super::live::Look;
use crate::addr::{Address, FileOffset, PAGE, ProcessAddr, Span, SpanMap, overlapping};
use crate::locate::content::{self, Load, Puzzle};
use crate::process::maps::{Backing, Mapping};
use crate::reason::{Miss, Reason};
use crate::store::snapshot::{Placement, Proof, Region};
use crate::symbols::{Binary, DebugFiles};
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// Searches that may fail in one look. Each failure is most likely a JIT's code.
const FAILED_SEARCHES: usize = 16;

/// The ways in which `placed`, mapped as `mapping`, may be loaded. Segments can share a file page.
pub(super) fn loads(placed: &Placed, start: ProcessAddr, len: u64, executable: bool) -> Vec<Load> {
    let Some(elf) = &placed.binary.elf else { return Vec::new() };
    let segments = if executable { elf.code().collect::<Vec<_>>() } else { elf.loads().collect() };
    let mapped = segments.into_iter().filter(|segment| segment.in_file().overlaps(Span::sized(placed.offset, len)));
    mapped
        .map(|segment| Load { elf: elf.clone(), bias: start.0.wrapping_sub(segment.addr_of(placed.offset).0) })
        .collect()
}

struct Matcher<'a> {
    look: &'a Look<'a>,
    loose: Vec<Mapping>,
    /// Indexes into `placed`, with the address that each starts at.
    claimed: SpanMap<ProcessAddr, (usize, ProcessAddr)>,
    placed: Vec<Placed>,
    tried: FxHashSet<(*const Binary, u64)>,
}

impl Matcher<'_> {
    /// Claims the loose pages that equal what `load` would have there.
    fn claim(&mut self, source: &Placed, load: &Load) {
        if !self.tried.insert((Arc::as_ptr(&source.binary), load.bias)) {
            return;
        }
        for (pages, ..) in load.pages() {
            for mapping in overlapping(&self.loose, pages, |loose| loose.span) {
                for open in mapping.span.minus(self.claimed.within(mapping.span).map(|(span, _)| span)) {
                    for (run, offset) in content::compare(self.look.process, load, open, false).unwrap_or_default().runs
                    {
                        self.claimed.insert(run, (self.placed.len(), run.start));
                        self.placed.push(Placement {
                            proof: Proof::Content,
                            in_root: false,
                            ..source.with(source.binary.clone(), offset)
                        });
                    }
                }
            }
        }
    }

    fn open(&self, span: Span<ProcessAddr>) -> Vec<Span<ProcessAddr>> {
        span.minus(self.claimed.within(span).map(|(span, _)| span))
    }

    /// Tries the files that are mapped right before and after loose code, executable or not.
    fn claim_from_neighbours(&mut self) {
        let all = self.look.mappings;
        let open = self.loose.iter().filter(|loose| !self.open(loose.span).is_empty());
        let indexes = open.map(|loose| all.partition_point(|other| other.span.start < loose.span.start));
        let neighbours: std::collections::BTreeSet<_> =
            indexes.flat_map(|index| [index.wrapping_sub(1), index + 1]).collect();
        let files = neighbours
            .into_iter()
            .filter_map(|index| all.get(index))
            .filter(|other| other.backing() == Backing::File && !other.executable);
        for mapping in files.take(256) {
            if let Ok(placed) = self.look.file(mapping) {
                loads(&placed, mapping.span.start, mapping.span.len(), false)
                    .iter()
                    .for_each(|load| self.claim(&placed, load));
            }
        }
    }

    /// Looks for the binary of the page that starts `mapping`.
    fn search(&mut self, mapping: &Mapping) -> Result<(), Miss> {
        let Look { resolver, process, around, mappings } = *self.look;
        let placed = match self.look.vdso(mapping) {
            Ok(vdso) if mapping.backing() == Backing::Pool => {
                self.claimed.insert(mapping.span, (self.placed.len(), mapping.span.start));
                self.placed.push(vdso);
                return Ok(());
            }
            _ => resolver.locator.recognize(&Puzzle { process, around, mappings, mapping, loose: &self.loose })?,
        };
        let (offer, bias) = placed;
        let binary = resolver.locator.binary(offer.elf.clone(), &offer.name, around, DebugFiles::default());
        self.claim(
            &Placement::new(binary, FileOffset(0), offer.name, offer.place, Proof::Content),
            &Load { elf: offer.elf, bias },
        );
        Ok(())
    }
}

impl Look<'_> {
    /// Regions for all of `loose`: what could be placed, and the rest with its reason.
    pub(super) fn match_content(
        &self,
        known: &[Region<Arc<Binary>>],
        loose: Vec<(Mapping, Miss)>,
    ) -> Vec<Region<Arc<Binary>>> {
        let (loose, mut misses): (Vec<_>, Vec<_>) = loose.into_iter().unzip();
        let mut matcher = Matcher {
            look: self,
            loose: loose.clone(),
            claimed: SpanMap::default(),
            placed: Vec::new(),
            tried: FxHashSet::default(),
        };
        for (region, placed) in known
            .iter()
            .filter(|_| !loose.is_empty())
            .filter_map(|region| Some((region, region.outcome.as_ref().ok()?)))
        {
            loads(placed, region.mapping.span.start, region.mapping.span.len(), true)
                .iter()
                .for_each(|load| matcher.claim(placed, load));
        }
        matcher.claim_from_neighbours();
        let mut failures = 0;
        // Code that is still being written is a JIT's, and the vDSO is nobody else's.
        for (mapping, miss) in loose.iter().zip(&mut misses).filter(|(mapping, _)| mapping.backing() != Backing::Vdso) {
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
        for (mapping, miss) in loose.iter().zip(misses) {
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
