//! The steps from an open recording to a rewritten copy, which `inject` and `perf report` share.

use super::print_json;
use crate::base::error::Result;
use crate::capture::env::Env;
use crate::capture::evidence;
use crate::inject::{self, Prepared, Route, Summary};
use crate::perfdata::recording::{Recording, Session};
use crate::sys::atomic::OutputFile;
use std::path::Path;

/// A recording whose mappings are resolved, with the rewrite that gives stock perf the names.
pub(super) struct PlannedRecording {
    pub prepared: Prepared,
    pub recording: Recording,
}

impl PlannedRecording {
    /// Resolves the recording, and writes the cache entries or map files that the rewrite refers to.
    ///
    /// It fails if the user named a file, as with `--binary`, that no sampled process has mapped.
    pub fn new(
        env: &Env,
        recording: Recording,
        session: Session,
        route: Route<'_>,
    ) -> Result<Self> {
        let resolver = evidence::resolver(env, &recording, session)?;
        let prepared = inject::prepare(env, &recording, &resolver, route, None)?;
        evidence::check_named_files(env, &resolver)?;
        Ok(Self {
            prepared,
            recording,
        })
    }

    pub fn write_copy(&self, path: &Path) -> Result<()> {
        inject::write::to(&self.recording, &self.prepared.rewrite, path)
    }
}

/// Says how many samples have names in the recording that was written to `output`.
pub(super) fn print_summary(summary: &Summary, output: &Path, json: bool) -> Result<()> {
    // JSON goes to standard output, so it would corrupt a recording that goes there too.
    if json && !OutputFile::is_stream(output) {
        return print_json(summary);
    }
    summary.tell(&output.display().to_string());
    Ok(())
}
