//! A process's map file.

use crate::addr::{ProcessAddr, Span};
use crate::env::Env;
use crate::error::{Context, Result};
use crate::id::Digest;
use crate::observe::Observation;
use crate::placement::{Placement, distinct};
use crate::process::Process;
use crate::store::perf_map::{self, Access};
use crate::symbols::{Binary, map_file};
use crate::sys::atomic::{Draft, Output, cannot_write, write_output};
use rayon::prelude::*;
use serde::Serialize;
use std::io::{self, Write};
use std::path::Path;

/// What goes into one map: code that does not overlap, in address order.
pub(crate) struct MapContent(pub Vec<(Span<ProcessAddr>, Placement)>);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum MapState {
    Written,
    Unchanged,
    /// Another program writes it.
    LeftAlone,
}

impl MapContent {
    pub fn of(seen: &Observation) -> Self {
        Self(seen.regions.iter().filter_map(|region| Some((region.mapping.span, seen.named(region).ok()?))).collect())
    }

    /// A hash of all that decides the map's text, which is much cheaper than the text.
    fn recipe(&self, env: &Env) -> Option<Digest> {
        let parts = self.0.iter().map(|(span, placed)| {
            let mut names = blake3::Hasher::new();
            if let Binary::Names(table) = &*placed.binary {
                _ = table.encode(&mut names);
            }
            let files: Vec<_> = placed.binary.blobs().map(|blob| blob.key()).collect();
            (span, placed.offset, &placed.name, files, Digest::from(names.finalize()))
        });
        Some(Digest::of(&serde_json::to_vec(&(env.edition(), parts.collect::<Vec<_>>())).ok()?))
    }

    pub fn write(&self, env: &Env, out: &mut dyn Write) -> io::Result<()> {
        let binaries = distinct(self.0.iter().map(|(_, placed)| placed));
        binaries.par_iter().for_each(|placed| _ = env.shown(&placed.binary));
        let mut text = Vec::with_capacity(320 << 10);
        let mut functions =
            self.0.iter().flat_map(|(span, placed)| placed.functions(env.shown(&placed.binary), *span)).peekable();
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
    pub fn publish(&self, env: &Env, path: &Path, process: Option<&Process>, access: Access) -> Result<MapState> {
        if Output::is_stream(path) {
            return write_output(path, |out| self.write(env, out)).map(|()| MapState::Written);
        }
        let is_foreign = || process.is_some_and(|process| perf_map::is_foreign(path, process));
        let recipe = self.recipe(env);
        if is_foreign() {
            return Ok(MapState::LeftAlone);
        } else if recipe.is_some_and(|recipe| perf_map::is_current(path, recipe, access)) {
            return Ok(MapState::Unchanged);
        }
        let attempt = || {
            let mut draft = Draft::beside(path)?;
            self.write(env, draft.file())?;
            // A JIT may have started its map while we were busy.
            if is_foreign() {
                Ok(MapState::LeftAlone)
            } else {
                perf_map::publish(draft, path, recipe, access).map(|()| MapState::Written)
            }
        };
        attempt().context(|| cannot_write(path))
    }
}
