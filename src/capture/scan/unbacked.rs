//! Executable memory with no usable file behind it: gVisor's pool, and text that was moved to huge pages.
//!
//! Such *unbacked* code is compared with binaries, page by page. Those that the process has mapped elsewhere come
//! first, then the files that it has mapped right beside the code, and last a search by the code's bytes.

use super::files::FileFinder;
use crate::base::addr::{Address, FileOffset, PAGE, ProcessAddr, Span, SpanMap, overlapping};
use crate::base::mapping::{Backing, Mapping};
use crate::base::proof::Proof;
use crate::base::reason::{Miss, Reason};
use crate::capture::locate::Unrecognized;
use crate::capture::locate::{Recognized, UnbackedPage};
use crate::resolve::snapshot::Region;
use crate::runtimes::v8;
use crate::symbols::Binary;
use crate::symbols::elf::compare::{Extent, Load, compare};
use crate::symbols::mapped_binary::{MappedBinary, distinct};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;
use std::sync::Arc;

/// How many searches may fail in one scan. Each failure is most likely a JIT's code.
const MOST_FAILED_SEARCHES: usize = 16;
const MOST_NEIGHBOURS: usize = 256;
/// V8's builtins take more bytes than this.
const LEAST_BUILTINS: u64 = 512 << 10;
/// Comparing this many bytes takes longer than all the rest of a scan.
const LARGE_COPY: u64 = 4 << 20;

/// What a scan does with the code that takes long to recognize. That is a large piece of anonymous memory which may be
/// a copy of a binary's text, and a page for which whole directories or a sentry's memory must be searched.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum SlowWork {
    #[default]
    Do,
    /// It is left without a binary, and the scan is [partial](super::ProcessScan::is_partial).
    Skip,
}

#[derive(Default)]
pub(super) struct Matched {
    pub regions: Vec<Region>,
    /// Whether slow work was skipped.
    pub is_partial: bool,
}

/// Regions for all of `unbacked`: the parts that match a binary, and the rest with its reason.
pub(super) fn match_content(
    finder: &mut FileFinder<'_>,
    known: &[Region],
    unbacked: Vec<(Mapping, Miss)>,
    slow_work: SlowWork,
) -> Matched {
    if unbacked.is_empty() {
        return Matched::default();
    }
    let (unbacked, mut misses): (Vec<_>, Vec<_>) = unbacked.into_iter().unzip();
    let mut matcher = Matcher {
        finder,
        unbacked: &unbacked,
        matched: SpanMap::default(),
        binaries: Vec::new(),
        tried: FxHashSet::default(),
        failed_searches: 0,
        slow_work,
        is_partial: false,
    };
    matcher.try_known(known);
    matcher.try_builtins(known);
    matcher.try_neighbours();
    for (mapping, miss) in unbacked.iter().zip(&mut misses) {
        matcher.try_searching(mapping, miss);
    }
    let mut regions = Vec::new();
    for (mapping, miss) in unbacked.iter().zip(&misses) {
        matcher.add_regions(mapping, miss, &mut regions);
    }
    Matched {
        regions,
        is_partial: matcher.is_partial,
    }
}

struct Matcher<'a, 'scan> {
    finder: &'a mut FileFinder<'scan>,
    /// In address order.
    unbacked: &'a [Mapping],
    /// For each run of matched pages, an index into `binaries` and the address at which that binary's offset is.
    matched: SpanMap<ProcessAddr, (usize, ProcessAddr)>,
    binaries: Vec<MappedBinary>,
    /// Each binary that has been compared, with its load bias.
    tried: FxHashSet<(*const Binary, u64)>,
    failed_searches: usize,
    slow_work: SlowWork,
    is_partial: bool,
}

impl Matcher<'_, '_> {
    /// Tries the binaries of the process's other regions.
    fn try_known(&mut self, known: &[Region]) {
        for Region { mapping, outcome } in known {
            if let Ok(mapped) = outcome
                && let Some(elf) = mapped.elf()
                && let Some(load) = Load::of_code(elf, mapped.offset, mapping.span)
            {
                self.match_pages(mapped, &load);
            }
        }
    }

    /// V8 wants its builtins near the code that it compiles. If it cannot map them from its file again, it copies them.
    fn try_builtins(&mut self, known: &[Region]) {
        let mut copies = Vec::new();
        for mapping in self.unbacked {
            let is_unmatched = self.unmatched(mapping.span) == [mapping.span];
            if !mapping.writable && mapping.span.len() >= LEAST_BUILTINS && is_unmatched {
                copies.push(mapping.span);
            }
        }
        if copies.is_empty() {
            return;
        }
        let binaries = known.iter().flat_map(|region| &region.outcome);
        for mapped in distinct(binaries) {
            if let Some(elf) = mapped.elf()
                && let Some(start) = v8::start_of_builtins(&mapped.binary)
            {
                for &span in copies.iter().take(MOST_NEIGHBOURS) {
                    let load = Load {
                        elf: elf.clone(),
                        bias: span.start.0.wrapping_sub(start.0),
                    };
                    let read = |span| self.finder.process.memory(span);
                    let first_page = Span::sized(span.start, PAGE);
                    if compare(&read, &load, first_page, Extent::All).is_ok_and(|it| it.is_strong())
                    {
                        self.match_span(mapped, &load, span);
                    }
                }
            }
        }
    }

    /// Tries the files whose data is mapped right before or after code that is still unmatched.
    fn try_neighbours(&mut self) {
        let mappings = self.finder.mappings;
        let mut neighbours = BTreeSet::new();
        for code in self.unbacked {
            if !self.unmatched(code.span).is_empty() {
                let index = mappings.partition_point(|other| other.span.start < code.span.start);
                neighbours.extend(index.checked_sub(1));
                neighbours.insert(index + 1);
            }
        }
        let files = neighbours
            .into_iter()
            .filter_map(|index| mappings.get(index))
            .filter(|other| other.backing() == Backing::File && !other.executable);
        for mapping in files.take(MOST_NEIGHBOURS) {
            if let Ok(mapped) = self.finder.file(mapping)
                && let Some(elf) = mapped.elf()
            {
                for load in Load::all(elf, mapped.offset, mapping.span) {
                    self.match_pages(&mapped, &load);
                }
            }
        }
    }

    /// Searches for the binary of the mapping's unmatched code. `miss` is replaced if that gives a better reason.
    fn try_searching(&mut self, mapping: &Mapping, miss: &mut Miss) {
        // The vDSO is part of no other binary.
        if mapping.backing() == Backing::Vdso {
            return;
        }
        // Code that is still being written is a JIT's.
        if mapping.writable {
            *miss = Reason::Anonymous.into();
            return;
        }
        if self.skips(mapping, mapping.span) {
            return;
        }
        // A first page can be too like others to tell, so the second gets a turn.
        for skip in [0, PAGE] {
            let Some(mut span) = self.unmatched(mapping.span).first().copied() else {
                return;
            };
            span.start = span.start.plus(skip);
            if span.is_empty() || self.failed_searches >= MOST_FAILED_SEARCHES {
                return;
            }
            match self.search(&mapping.part(span)) {
                Ok(()) => {}
                Err(Unrecognized::PutOff) => {
                    self.is_partial = true;
                    // Until the whole scan has been made, no binary is known to be missing.
                    *miss = Reason::Anonymous.into();
                    return;
                }
                Err(Unrecognized::Missing(failure)) => {
                    self.failed_searches += 1;
                    let says_more =
                        mapping.backing() == Backing::Pool || failure.reason == Reason::Ambiguous;
                    if skip == 0 && says_more {
                        *miss = failure;
                    }
                }
            }
        }
    }

    /// Looks for the binary of the page that starts `mapping`.
    fn search(&mut self, mapping: &Mapping) -> Result<(), Unrecognized> {
        // gVisor keeps its guests' vDSO in the pool.
        if let Ok(vdso) = self.finder.vdso(mapping)
            && mapping.backing() == Backing::Pool
        {
            self.add_match(mapping.span, vdso);
            return Ok(());
        }
        let locator = &self.finder.env.locator;
        let around = self.finder.around;
        let Recognized { offer, bias } = locator.recognize(&UnbackedPage {
            process: self.finder.process,
            around,
            mappings: self.finder.mappings,
            mapping,
            unbacked: self.unbacked,
            may_search_widely: self.slow_work == SlowWork::Do,
        })?;
        let binary = locator.binary(offer.elf.clone(), &offer.name, around);
        let mapped = MappedBinary::new(
            binary,
            FileOffset(0),
            offer.name,
            offer.place,
            Proof::Content,
        );
        self.match_pages(
            &mapped,
            &Load {
                elf: offer.elf,
                bias,
            },
        );
        Ok(())
    }

    /// Gives `source` the unmatched pages that equal what `load` would have there.
    fn match_pages(&mut self, source: &MappedBinary, load: &Load) {
        if !self.tried.insert((Arc::as_ptr(&source.binary), load.bias)) {
            return;
        }
        for (pages, ..) in load.pages() {
            for mapping in overlapping(self.unbacked, pages, |code| code.span) {
                if self.skips(mapping, pages) {
                    continue;
                }
                for span in self.unmatched(mapping.span) {
                    self.match_span(source, load, span);
                }
            }
        }
    }

    /// Whether the part of `mapping` within `pages` is left for a later scan.
    fn skips(&mut self, mapping: &Mapping, pages: Span<ProcessAddr>) -> bool {
        let size = mapping.span.intersect(pages).map_or(0, |part| part.len());
        let skips = self.slow_work == SlowWork::Skip
            && mapping.backing() == Backing::Anonymous
            && size >= LARGE_COPY;
        self.is_partial |= skips;
        skips
    }

    fn match_span(&mut self, source: &MappedBinary, load: &Load, span: Span<ProcessAddr>) {
        let process = self.finder.process;
        let Ok(agreement) = compare(&|span| process.memory(span), load, span, Extent::All) else {
            return;
        };
        for (run, offset) in agreement.runs {
            let mapped = MappedBinary {
                proof: Proof::Content,
                in_root: false,
                times: None,
                ..source.at(offset)
            };
            self.add_match(run, mapped);
        }
    }

    fn add_match(&mut self, span: Span<ProcessAddr>, mapped: MappedBinary) {
        self.matched.insert(span, (self.binaries.len(), span.start));
        self.binaries.push(mapped);
    }

    /// The parts of `span` that have no binary so far.
    fn unmatched(&self, span: Span<ProcessAddr>) -> Vec<Span<ProcessAddr>> {
        span.minus(self.matched.within(span).map(|(span, _)| span))
    }

    fn add_regions(&self, mapping: &Mapping, miss: &Miss, regions: &mut Vec<Region>) {
        for span in self.unmatched(mapping.span) {
            regions.push(Region {
                mapping: mapping.part(span),
                outcome: Err(miss.clone()),
            });
        }
        for (span, (index, start)) in self.matched.within(mapping.span) {
            regions.push(Region {
                mapping: mapping.part(span),
                outcome: Ok(self.binaries[index].advanced(span.start.since(start))),
            });
        }
    }
}
