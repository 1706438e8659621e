//! Walks the code of each isolate, and says how it differs from the last walk.
//!
//! Each walk identifies all the code anew, since V8 sweeps away dead code at any time after a collection, and puts
//! other code in its place. A name is read only for code that is new. It counts if a second reading agrees.

use super::changes::HEADER;
use super::chunk::{Stream, streams_in};
use super::code::{Code, CodeId, Compiler, find_owners};
use super::counter::{Count, Counter};
use super::exports::Exports;
use super::heap::{Heap, Object};
use super::isolate::{Isolate, owner_of};
use super::layout::Layout;
use super::names::{Lines, REGEXP, ScriptId, name_of};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::limits;
use crate::runtimes::memory::ReadPage;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::fmt::Write;

/// How many chunks one walk may read, which is 1 GB of code.
const MAX_CHUNKS: usize = 4096;
/// How many instruction streams one walk may examine.
const MAX_STREAMS: usize = 1 << 20;
/// Baseline code that no function holds is either about to be installed, or dead. A search for its function is tried in
/// this many walks in a row, and after that only in one of each [`WALKS_PER_SEARCH`].
const EAGER_SEARCHES: u32 = 2;
const WALKS_PER_SEARCH: u64 = 16;

/// Code as the log has it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Entry {
    isolate: u64,
    span: Span<ProcessAddr>,
    id: CodeId,
}

/// Code that a walk has identified.
#[derive(Clone, Copy)]
struct Found {
    entry: Entry,
    stream: Stream,
    code: Code,
    /// For baseline code, the function that holds it.
    owner: Option<Object>,
}

#[derive(PartialEq, Eq)]
struct Named {
    name: String,
    script: Option<ScriptId>,
}

/// What an isolate's collections did during one walk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Collections {
    /// None ran, and this many had finished.
    Quiet(u32),
    /// Some ran, and this many had finished by the end.
    Changed(u32),
    /// One was running at the end.
    Running,
}

/// What is remembered from one walk to the next.
#[derive(Default)]
struct Known {
    /// Each isolate, by the address of its `Heap`.
    isolates: BTreeMap<u64, Isolate>,
    /// What the log says of the full collections of each, by its ID.
    collections: BTreeMap<u64, Collections>,
    /// What the log lists, and the script of each.
    listed: FxHashMap<Entry, Option<ScriptId>>,
    /// The function that held each piece of baseline code.
    owners: FxHashMap<Object, Object>,
    /// How many walks in a row have found no function for the baseline code at these addresses.
    ownerless: FxHashMap<Span<ProcessAddr>, u32>,
}

/// Follows the code of one process.
pub(crate) struct Walker {
    layout: Layout,
    known: Known,
    lines: Lines,
    /// How many walks have succeeded.
    walks: u64,
    met_collection: bool,
}

impl Walker {
    /// The error says why this V8 cannot be read.
    pub fn new(exports: &Exports) -> Result<Self, String> {
        Ok(Self {
            layout: Layout::new(exports)?,
            known: Known::default(),
            lines: Lines::default(),
            walks: 0,
            met_collection: false,
        })
    }

    /// The lines to add to the log, or `None` if no isolate is there: not yet, or no longer.
    ///
    /// `chunks` are the multiples of [`super::CHUNK_SIZE`] at which the process has executable memory in use.
    pub fn walk(&mut self, read: ReadPage<'_>, chunks: &[u64]) -> Option<String> {
        let mut walk = Walk {
            heap: Heap::new(&self.layout, read),
            lines: &mut self.lines,
            before: &self.known,
            now: Known::default(),
            searches_for_all: self.walks.is_multiple_of(WALKS_PER_SEARCH),
            streams_left: MAX_STREAMS,
            collecting: FxHashSet::default(),
        };
        let added = walk.run(chunks);
        self.met_collection = !walk.collecting.is_empty();
        let now = walk.now;
        let mut changes = None;
        if !now.collections.is_empty() {
            changes = Some(self.describe_changes(&now, &added));
            self.known = now;
            self.walks += 1;
        }
        let scripts: FxHashSet<_> = self.known.listed.values().flatten().collect();
        self.lines.retain(|script| scripts.contains(script));
        changes
    }

    /// The counters of the isolates that the last walk found.
    pub fn counters(&self) -> Vec<Counter> {
        let isolates = self.known.isolates.values();
        isolates.map(|isolate| isolate.counter).collect()
    }

    /// Whether the last walk left out new code, because a collection was running.
    pub fn met_collection(&self) -> bool {
        self.met_collection
    }

    fn describe_changes(&self, now: &Known, added: &[(Entry, String)]) -> String {
        let before = &self.known;
        let mut text = String::new();
        if self.walks == 0 {
            text.push_str(HEADER);
        }
        let listed = before.listed.keys();
        let mut gone: Vec<_> = listed.filter(|it| !now.listed.contains_key(it)).collect();
        gone.sort_unstable_by_key(|entry| entry.span);
        for entry in gone {
            _ = writeln!(text, "- {:x}", entry.span.start.0);
        }
        for isolate in before.collections.keys() {
            if !now.collections.contains_key(isolate) {
                _ = writeln!(text, "x {isolate:x}");
            }
        }
        for (isolate, collections) in &now.collections {
            if before.collections.get(isolate) == Some(collections) {
                continue;
            }
            _ = match collections {
                Collections::Quiet(count) => writeln!(text, "= {isolate:x} {count:x}"),
                Collections::Changed(count) => writeln!(text, "~ {isolate:x} {count:x}"),
                Collections::Running => writeln!(text, "~ {isolate:x}"),
            };
        }
        for (Entry { isolate, span, id }, name) in added {
            let size = span.len();
            _ = writeln!(
                text,
                "+ {:x} {size:x} {isolate:x} {id} {name}",
                span.start.0
            );
        }
        text
    }
}

struct Walk<'a> {
    heap: Heap<'a>,
    lines: &'a mut Lines,
    before: &'a Known,
    now: Known,
    /// Whether to search also for the functions of baseline code that seems to be dead.
    searches_for_all: bool,
    streams_left: usize,
    /// The isolates that were in a full collection when it ended.
    collecting: FxHashSet<u64>,
}

impl Walk<'_> {
    /// Fills in `now`, and returns the code that is new, in address order.
    fn run(&mut self, chunks: &[u64]) -> Vec<(Entry, String)> {
        let mut new = Vec::new();
        let mut counts_at_start = FxHashMap::default();
        for (addr, chunks) in self.chunks_by_heap(chunks) {
            let Some(isolate) = self.isolate_at(addr) else {
                continue;
            };
            if let Some(Count::Finished(count)) = isolate.collections(&mut self.heap) {
                counts_at_start.insert(isolate.id(), count);
            }
            for found in self.code_of(&isolate, &chunks) {
                if let Some(&script) = self.before.listed.get(&found.entry) {
                    self.now.listed.insert(found.entry, script);
                } else {
                    new.push(found);
                }
            }
            self.now.isolates.insert(addr, isolate);
        }
        let named = self.with_names(new);

        self.heap.memory.clear_cache();
        let mut added = Vec::new();
        for (found, named) in named {
            if self.is_still_there(&found) && self.name(&found).as_ref() == Some(&named) {
                self.now.listed.insert(found.entry, named.script);
                added.push((found.entry, named.name));
            }
        }
        self.count_collections(&counts_at_start);
        added.retain(|(entry, _)| self.now.listed.contains_key(entry));
        added.sort_unstable_by_key(|(entry, _)| entry.span);
        added
    }

    /// Reads the counts, and drops the code of each isolate that has gone. This comes last, so that a count that is as
    /// it was at an earlier walk shows that no collection began before this one ended.
    ///
    /// An isolate that is collecting has no count to go with its new code, so that waits for the next walk.
    fn count_collections(&mut self, counts_at_start: &FxHashMap<u64, u32>) {
        self.heap.memory.clear_cache();
        for isolate in self.now.isolates.values() {
            let id = isolate.id();
            let collections = match isolate.collections(&mut self.heap) {
                Some(Count::Finished(count)) if counts_at_start.get(&id) == Some(&count) => {
                    Collections::Quiet(count)
                }
                Some(Count::Finished(count)) => Collections::Changed(count),
                Some(Count::Collecting) => {
                    self.collecting.insert(id);
                    if !self.before.collections.contains_key(&id) {
                        continue;
                    }
                    Collections::Running
                }
                None => continue,
            };
            self.now.collections.insert(id, collections);
        }
        self.now.listed.retain(|entry, _| {
            let is_early =
                self.collecting.contains(&entry.isolate) && !self.before.listed.contains_key(entry);
            self.now.collections.contains_key(&entry.isolate) && !is_early
        });
    }

    fn chunks_by_heap(&mut self, chunks: &[u64]) -> BTreeMap<u64, Vec<u64>> {
        let mut by_heap = BTreeMap::<u64, Vec<u64>>::new();
        for &chunk in chunks.iter().take(MAX_CHUNKS) {
            if let Some(addr) = owner_of(&mut self.heap, chunk) {
                by_heap.entry(addr).or_default().push(chunk);
            }
        }
        by_heap
    }

    fn isolate_at(&mut self, addr: u64) -> Option<Isolate> {
        if let Some(known) = self.before.isolates.get(&addr)
            && known.collections(&mut self.heap).is_some()
        {
            return Some(known.clone());
        }
        Isolate::find(&mut self.heap, addr)
    }

    fn code_of(&mut self, isolate: &Isolate, chunks: &[u64]) -> Vec<Found> {
        let mut streams = Vec::new();
        for &chunk in chunks {
            let more = streams_in(&mut self.heap, isolate, chunk);
            let taken = more.len().min(self.streams_left);
            self.streams_left -= taken;
            streams.extend(&more[..taken]);
        }
        // In this order, most pages are read only once.
        streams.sort_unstable_by_key(|stream: &Stream| stream.code);

        let mut all = Vec::new();
        let mut ownerless = Vec::new();
        for stream in streams {
            let Some(code) = Code::read(&mut self.heap, stream) else {
                continue;
            };
            let owner = self.before.owners.get(&code.object).copied();
            match self.identify(isolate, stream, code, owner) {
                Some(found) => all.push(found),
                None if code.compiler == Compiler::Baseline => ownerless.push((stream, code)),
                None => {}
            }
        }
        all.extend(self.identify_by_search(isolate, &ownerless));
        self.without_impostors(all)
    }

    fn identify(
        &mut self,
        isolate: &Isolate,
        stream: Stream,
        code: Code,
        owner: Option<Object>,
    ) -> Option<Found> {
        let entry = Entry {
            isolate: isolate.id(),
            span: code.span,
            id: code.id(&mut self.heap, owner)?,
        };
        if let Some(owner) = owner {
            self.now.owners.insert(code.object, owner);
        }
        Some(Found {
            entry,
            stream,
            code,
            owner,
        })
    }

    /// Identifies baseline code that is new, or whose function has moved.
    fn identify_by_search(&mut self, isolate: &Isolate, codes: &[(Stream, Code)]) -> Vec<Found> {
        let mut wanted = FxHashSet::default();
        for (_, code) in codes {
            if self.searches_for_all || self.failed_searches(code) < EAGER_SEARCHES {
                wanted.insert(code.object);
            }
        }
        let mut owners = FxHashMap::default();
        if !wanted.is_empty() {
            owners = find_owners(&mut self.heap, isolate, &wanted);
        }
        let mut all = Vec::new();
        for &(stream, code) in codes {
            let owner = owners.get(&code.object).copied();
            if let Some(found) = self.identify(isolate, stream, code, owner) {
                all.push(found);
            } else {
                let failures = self.failed_searches(&code).saturating_add(1);
                self.now.ownerless.insert(code.span, failures);
            }
        }
        all
    }

    fn failed_searches(&self, code: &Code) -> u32 {
        self.before.ownerless.get(&code.span).copied().unwrap_or(0)
    }

    /// Dead code may point to memory that now holds the data of other code, and so seem to be that code too. Of several
    /// with one ID, only one that is listed already is kept.
    fn without_impostors(&self, mut all: Vec<Found>) -> Vec<Found> {
        let mut claims = FxHashMap::<CodeId, usize>::default();
        for found in &all {
            *claims.entry(found.entry.id).or_default() += 1;
        }
        all.retain(|found| {
            claims[&found.entry.id] == 1 || self.before.listed.contains_key(&found.entry)
        });
        all
    }

    /// The code whose names can be read, until those names have reached the limit on their total size.
    fn with_names(&mut self, new: Vec<Found>) -> Vec<(Found, Named)> {
        let mut all = Vec::new();
        let mut total_size = 0;
        for found in new {
            if total_size >= limits::WALKED_NAMES {
                break;
            }
            if let Some(named) = self.name(&found) {
                total_size += named.name.len();
                all.push((found, named));
            }
        }
        all
    }

    fn name(&mut self, found: &Found) -> Option<Named> {
        if found.code.compiler == Compiler::RegExp {
            return Some(Named {
                name: REGEXP.into(),
                script: None,
            });
        }
        let isolate = found.entry.isolate;
        let function = found.code.function(&mut self.heap, found.owner)?;
        Some(Named {
            name: name_of(&mut self.heap, self.lines, isolate, &found.code, &function)?,
            script: Some((isolate, function.script_id)),
        })
    }

    fn is_still_there(&mut self, found: &Found) -> bool {
        Code::read(&mut self.heap, found.stream) == Some(found.code)
            && found.code.id(&mut self.heap, found.owner) == Some(found.entry.id)
    }
}
