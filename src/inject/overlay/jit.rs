//! Gives each of a JIT's sampled functions a mapping of its own, from a symbol file in perf's cache.

use super::first_sample::Need;
use crate::base::addr::{Address, FileOffset, ProcessAddr, SpanMap};
use crate::base::error::Result;
use crate::base::id::{BuildId, Digest};
use crate::base::mapping::JIT;
use crate::base::text::Name;
use crate::inject::dso_names::DsoNames;
use crate::inject::plan::Plan;
use crate::inject::publish::Publisher;
use crate::perfdata::record::Mmap;
use crate::perfdata::recording::findings::{FoundJitCode, FoundJitFunction, JitOwner};
use crate::resolve::{Resolution, Resolutions, Resolver};
use crate::symbols::{Binary, JitFunction};
use rustc_hash::FxHashMap;
use rustc_hash::FxHashSet;
use std::rc::Rc;

/// Where a function is in one of our symbol files.
#[derive(Clone)]
struct CachedFunction {
    file_name: Name,
    entry: BuildId,
    offset: FileOffset,
}

impl CachedFunction {
    /// Makes `record` a mapping of this function, from `distance` bytes into it.
    fn map(&self, record: &Mmap, distance: u64) -> Mmap {
        let offset = self.offset.plus(distance);
        record.of_file(record.span, offset, self.file_name.clone(), self.entry)
    }
}

/// What a JIT had at the addresses of one record.
#[derive(Clone)]
enum JitContent {
    /// A function from a log, with the hash of its content.
    Logged(Rc<Resolutions>, Digest),
    /// A function for which an earlier run has made this entry.
    Cached(Rc<Resolutions>, BuildId),
    Contested,
    /// Code that must lose the name which an earlier record gave to its addresses.
    Nameless,
}

impl JitContent {
    fn of(resolutions: Rc<Resolutions>) -> Self {
        let Some(code) = resolutions.binaries().next() else {
            return Self::Contested;
        };
        if let Binary::Jit(function) = &*code.binary {
            let digest = content(function);
            return Self::Logged(resolutions, digest);
        }
        match code.binary.cached_as() {
            Some(entry) => Self::Cached(resolutions, entry),
            None => Self::Contested,
        }
    }
}

/// A record that waits for the entry that it is to refer to.
struct WaitingRecord {
    need: Need,
    nameless: Mmap,
    content: JitContent,
}

#[derive(Default)]
pub(in crate::inject) struct JitOverlays {
    waiting: Vec<WaitingRecord>,
    /// Whether one of those needs a symbol file that has not been made.
    pub needs_new_entry: bool,
    /// The addresses that have been given a name, in any process.
    covered: SpanMap<ProcessAddr, ()>,
    /// The functions that a symbol file has already, by their content.
    published: FxHashMap<Digest, CachedFunction>,
    /// The function that stands for code which several claim.
    contested_label: Option<CachedFunction>,
}

fn content(function: &JitFunction) -> Digest {
    let size = function.size.to_le_bytes();
    Digest::of(&[&size, function.name().as_bytes(), b"\0", &function.code].concat())
}

impl JitOverlays {
    /// Notes a record for each need that has a function, or that must lose an earlier one.
    pub(super) fn add(&mut self, needs: &[Need], resolver: &Resolver<'_>) {
        for need in needs.iter().filter(|need| need.mapping.is_jit()) {
            self.covered.insert(need.span, ());
        }
        let mut functions = FxHashMap::default();
        for &need in needs {
            let content = if need.mapping.is_jit() {
                let known = functions.entry(need.mapping);
                known
                    .or_insert_with(|| JitContent::of(resolver.resolutions(need.mapping)))
                    .clone()
            } else if self.has_stale_name(&need, resolver) {
                JitContent::Nameless
            } else {
                continue;
            };
            self.needs_new_entry |= match &content {
                JitContent::Logged(_, digest) => !self.published.contains_key(digest),
                JitContent::Contested => self.contested_label.is_none(),
                JitContent::Cached(..) | JitContent::Nameless => false,
            };
            self.waiting.push(WaitingRecord {
                need,
                nameless: need.nameless_record(resolver),
                content,
            });
        }
    }

    /// Makes one entry for all the new functions, adds the waiting records to the plan, and returns their code.
    pub fn finish(
        &mut self,
        publisher: &mut Publisher<'_>,
        dso_names: &mut DsoNames,
        plan: &mut Plan,
    ) -> Result<Vec<FoundJitCode>> {
        let waiting = std::mem::take(&mut self.waiting);
        if std::mem::take(&mut self.needs_new_entry) {
            let new = self.new_functions(&waiting);
            self.add_symbol_file(&new, publisher, dso_names)?;
        }
        let mut found = Vec::new();
        for WaitingRecord {
            need,
            nameless,
            content,
        } in waiting
        {
            let (record, owner) = match (content, &self.contested_label) {
                (JitContent::Logged(function, digest), _) => {
                    place(&function.0[0], &self.published[&digest], &nameless)
                }
                (JitContent::Cached(function, entry), _) => {
                    publisher.publish(function.binaries())?;
                    let cached = CachedFunction {
                        file_name: dso_names.unique(JIT, entry),
                        entry,
                        offset: function
                            .binaries()
                            .next()
                            .map_or(FileOffset(0), |code| code.offset),
                    };
                    place(&function.0[0], &cached, &nameless)
                }
                (JitContent::Contested, Some(label)) => {
                    (label.map(&nameless, 0), JitOwner::Contested)
                }
                (JitContent::Contested | JitContent::Nameless, _) => (nameless, JitOwner::Nothing),
            };
            plan.add_mapping(need.sample.origin, &record);
            found.push(FoundJitCode {
                pid: need.sample.pid,
                time: need.sample.time,
                span: need.span,
                owner,
            });
        }
        Ok(found)
    }

    /// Whether perf might go on using the name that an earlier record gave to code which has none any more.
    fn has_stale_name(&self, need: &Need, resolver: &Resolver<'_>) -> bool {
        if self.covered.within(need.span).next().is_none() {
            return false;
        }
        let resolutions = resolver.resolutions(need.mapping);
        resolutions.at(need.span.start).is_err()
    }

    /// The functions that no symbol file has yet, each once.
    fn new_functions<'a>(&self, waiting: &'a [WaitingRecord]) -> Vec<(Digest, &'a JitFunction)> {
        let mut new = Vec::new();
        let mut seen = FxHashSet::default();
        for record in waiting {
            if let JitContent::Logged(resolutions, digest) = &record.content
                && !self.published.contains_key(digest)
                && seen.insert(digest)
                && let Some(code) = resolutions.binaries().next()
                && let Binary::Jit(function) = &*code.binary
            {
                new.push((*digest, &**function));
            }
        }
        new
    }

    fn add_symbol_file(
        &mut self,
        new: &[(Digest, &JitFunction)],
        publisher: &mut Publisher<'_>,
        dso_names: &mut DsoNames,
    ) -> Result<()> {
        let functions: Vec<&JitFunction> = new.iter().map(|(_, function)| *function).collect();
        let file = publisher.publish_jit(&functions)?;
        let entry = file.entry.symbols.id;
        let file_name = dso_names.unique(JIT, entry);
        let function_at = |offset| CachedFunction {
            file_name: file_name.clone(),
            entry,
            offset,
        };
        for ((content, _), offset) in new.iter().zip(file.offsets) {
            self.published.insert(*content, function_at(offset));
        }
        self.contested_label.get_or_insert(function_at(file.label));
        Ok(())
    }
}

/// The record that maps a function at the addresses of `nameless`, and the same as the recording is to carry it.
fn place(resolution: &Resolution, cached: &CachedFunction, nameless: &Mmap) -> (Mmap, JitOwner) {
    let distance = nameless.span.start.since(resolution.span.start);
    (cached.map(nameless, distance), as_found(resolution, cached))
}

/// A JIT's function as the recording is to carry it.
fn as_found(resolution: &Resolution, cached: &CachedFunction) -> JitOwner {
    let Ok(code) = &resolution.outcome else {
        return JitOwner::Nothing;
    };
    let Ok(function) = code.function_at(0) else {
        return JitOwner::Nothing;
    };
    let entry = match &*code.binary {
        // The entry has nothing but the name, which the recording carries itself.
        Binary::Jit(function) if function.code.is_empty() => None,
        _ => Some((cached.entry, cached.offset)),
    };
    JitOwner::Function(FoundJitFunction {
        name: code.binary.table().name(function).to_owned(),
        span: resolution.span,
        entry,
    })
}
