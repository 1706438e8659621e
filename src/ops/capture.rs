//! The steps from a live process to its map file, which `--pid` and `watch` share.

use crate::addr::{ProcessAddr, Span};
use crate::error::{Context, Result};
use crate::id::{Digest, ProcessId};
use crate::process::Process;
use crate::process::gvisor::Sandbox;
use crate::resolve::{Observation, Placed, Resolver};
use crate::store::perf_map::{self, Access};
use crate::symbols::map_file;
use crate::sys::atomic::{Draft, Output};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::io::{self, Write};
use std::path::Path;

/// Looks at processes. Systrap's workers share their leader's memory, so that is looked at once.
#[derive(Default)]
pub(super) struct Observer {
    leaders: FxHashMap<ProcessId, Observation>,
}

impl Observer {
    /// The process, after its leader if it has one that is new to this observer.
    pub fn observe(&mut self, resolver: &Resolver, process: &Process) -> Result<Vec<Observation>> {
        let leader = Sandbox::of_stub(process).and_then(|sandbox| sandbox.leader_of(process));
        let subject = leader.as_ref().unwrap_or(process);
        let mut seen = Vec::new();
        if !self.leaders.contains_key(&subject.id) {
            seen.push(resolver.observe(subject)?);
            self.leaders.extend(
                seen.iter().filter(|seen| seen.identity.sentry.is_some()).map(|seen| (subject.id, seen.clone())),
            );
        }
        seen.extend(leader.and_then(|leader| Some(self.leaders.get(&leader.id)?.for_worker(process))));
        Ok(seen)
    }
}

/// What goes into one map: code that does not overlap, in address order.
pub(super) struct MapContent(pub Vec<(Span<ProcessAddr>, Placed)>);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum MapState {
    Written,
    Unchanged,
    /// Another program writes it.
    LeftAlone,
}

impl MapContent {
    pub fn of(seen: &Observation) -> Self {
        let code = seen.regions.iter().filter_map(|region| {
            let span = region.mapping.span;
            let in_jit_map = || Some(Placed::in_jit_map(seen.jit.as_ref()?, span.start, seen.identity.id.pid));
            Some((span, region.outcome.clone().ok().or_else(in_jit_map)?))
        });
        Self(code.collect())
    }

    /// A hash of all that decides the map's text, which is much cheaper than the text.
    fn recipe(&self, resolver: &Resolver) -> Option<Digest> {
        let parts = self.0.iter().map(|(span, placed)| {
            (span, placed.offset, &placed.name, placed.binary.blobs().map(|blob| blob.key()).collect::<Vec<_>>())
        });
        Some(Digest::of(&serde_json::to_vec(&(resolver.edition(), parts.collect::<Vec<_>>())).ok()?))
    }

    pub fn write(&self, resolver: &Resolver, out: &mut dyn Write) -> io::Result<()> {
        let mut text = Vec::with_capacity(320 << 10);
        let mut functions = self.0.iter().flat_map(|(span, placed)| resolver.functions(placed, *span)).peekable();
        while let Some((mut span, name)) = functions.next() {
            // A function may lie in two mappings, as around a page that gVisor has patched.
            let at_seam = |end: ProcessAddr| end.0.is_multiple_of(crate::addr::PAGE);
            while let Some((next, _)) =
                functions.next_if(|(next, same)| next.start == span.end && at_seam(span.end) && *same == name)
            {
                span.end = next.end;
            }
            map_file::write_line(&mut text, span, &name);
            if text.len() >= 256 << 10 {
                out.write_all(&text)?;
                text.clear();
            }
        }
        out.write_all(&text)
    }

    /// Writes the map, unless it is there already or is another program's map for `process`.
    pub fn publish(
        &self,
        resolver: &Resolver,
        path: &Path,
        process: Option<&Process>,
        access: Access,
    ) -> Result<MapState> {
        if Output::is_stream(path) {
            return super::write_output(path, |out| self.write(resolver, out)).map(|()| MapState::Written);
        }
        let is_foreign = || process.is_some_and(|process| perf_map::is_foreign(path, process));
        let recipe = self.recipe(resolver);
        if is_foreign() {
            return Ok(MapState::LeftAlone);
        } else if recipe.is_some_and(|recipe| perf_map::is_current(path, recipe, access)) {
            return Ok(MapState::Unchanged);
        }
        let attempt = || {
            let mut draft = Draft::beside(path)?;
            self.write(resolver, draft.file())?;
            // A JIT may have started its map while we were busy.
            if is_foreign() {
                Ok(MapState::LeftAlone)
            } else {
                perf_map::publish(draft, path, recipe, access).map(|()| MapState::Written)
            }
        };
        attempt().context(|| super::cannot_write(path))
    }
}

/// Whether there is more to name than gVisor's own code. Idle stubs wait in a pool.
pub(super) fn runs_code(seen: &Observation) -> bool {
    seen.regions.iter().any(|region| region.outcome.as_ref().map_or(true, |placed| placed.binary.elf.is_some()))
}
