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
use crate::perfdata::recording::timeline::MapId;
use crate::resolve::{Resolution, Resolutions, Resolver};
use crate::symbols::{Binary, JitFunction};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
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

#[derive(Default)]
pub(super) struct JitOverlays {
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
    /// Adds a record for each need that has a function, or that must lose an earlier one. Returns that code.
    pub fn finish(
        &mut self,
        needs: &[Need],
        resolver: &Resolver<'_>,
        publisher: &mut Publisher<'_>,
        dso_names: &mut DsoNames,
        plan: &mut Plan,
    ) -> Result<Vec<FoundJitCode>> {
        let mut functions = BTreeMap::new();
        for need in needs {
            if need.mapping.is_jit() {
                functions.insert(need.mapping, resolver.resolutions(need.mapping));
                self.covered.insert(need.span, ());
            }
        }
        let cached = self.publish(&functions, publisher, dso_names)?;

        let mut found = Vec::new();
        for need in needs {
            let mut record = need.nameless_record(resolver);
            let owner = if let Some(function) = cached.get(&need.mapping) {
                let resolution = &functions[&need.mapping].0[0];
                record = function.map(&record, need.span.start.since(resolution.span.start));
                as_found(resolution, function)
            } else if need.mapping.is_jit()
                && let Some(label) = &self.contested_label
            {
                record = label.map(&record, 0);
                JitOwner::Contested
            } else if self.has_stale_name(need, resolver) {
                JitOwner::Nothing
            } else {
                continue;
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

    /// Sees to it that perf's cache has these functions, and says where each is. Contested code is left out.
    fn publish(
        &mut self,
        functions: &BTreeMap<MapId, Rc<Resolutions>>,
        publisher: &mut Publisher<'_>,
        dso_names: &mut DsoNames,
    ) -> Result<FxHashMap<MapId, CachedFunction>> {
        let mut cached = FxHashMap::default();
        let mut from_logs = Vec::new();
        for (&id, resolutions) in functions {
            let Some(code) = resolutions.binaries().next() else {
                continue;
            };
            if let Binary::Jit(function) = &*code.binary {
                from_logs.push((id, content(function), &**function));
            } else if let Some(entry) = code.binary.cached_as() {
                // An earlier run has made an entry for it.
                publisher.publish([code].into_iter())?;
                let function = CachedFunction {
                    file_name: dso_names.unique(JIT, entry),
                    entry,
                    offset: code.offset,
                };
                cached.insert(id, function);
            }
        }
        if cached.len() == functions.len() {
            return Ok(cached);
        }
        let mut new = Vec::new();
        for &(_, content, function) in &from_logs {
            if !self.published.contains_key(&content) {
                new.push((content, function));
            }
        }
        if !new.is_empty() || self.contested_label.is_none() {
            self.add_symbol_file(&new, publisher, dso_names)?;
        }
        for (id, content, _) in from_logs {
            cached.insert(id, self.published[&content].clone());
        }
        Ok(cached)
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
