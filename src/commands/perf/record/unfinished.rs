//! The files that perf has written, and that are yet to be injected.
//!
//! The user may interrupt that. The files then stay as perf left them, except that other processes are still taken out.

use super::output::files_written_since;
use super::sched::SchedSelection;
use crate::base::error::{Error, Result};
use crate::base::log;
use crate::base::sync::lock;
use crate::base::text::count;
use crate::capture::env::Env;
use crate::inject::{self, Selection};
use crate::sys::atomic::directory_of;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub(super) struct Unfinished<'a> {
    /// What perf's `-o` names, and the earliest time that a file from this perf can have.
    output: &'a Path,
    started: i64,
    pub selection: Option<&'a Selection>,
    /// What a recording of `sched record` is to be limited to, until that has been done.
    sched: Mutex<Option<SchedSelection>>,
    finished: Mutex<BTreeSet<PathBuf>>,
}

impl<'a> Unfinished<'a> {
    pub fn new(
        output: &'a Path,
        started: i64,
        selection: Option<&'a Selection>,
        sched: Option<SchedSelection>,
    ) -> Self {
        Self {
            output,
            started,
            selection,
            sched: Mutex::new(sched),
            finished: Mutex::default(),
        }
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let mut files = files_written_since(self.output, self.started);
        files.retain(|path| !lock(&self.finished).contains(path));
        files
    }

    pub fn note_finished(&self, path: &Path) {
        lock(&self.finished).insert(path.into());
    }

    /// Does the step that `sched record` needs, once. A second caller waits for the first.
    pub fn limit_to_selected_tasks(&self) -> Result<()> {
        let mut sched = lock(&self.sched);
        match sched.take() {
            Some(mut selection) => limit_files(&mut selection, &self.files()),
            None => Ok(()),
        }
    }

    /// Does what must be done even after Ctrl-C, and says how to do the rest.
    pub fn abandon(&self, env: &Env) {
        if let Err(error) = self.limit_to_selected_tasks() {
            log::error(&error);
        }
        let files = self.files();
        let input = match (&files[..], self.selection) {
            ([], _) => return,
            ([only], Some(selection)) => &selection.destination_of(only),
            ([only], None) => only,
            _ => directory_of(self.output),
        };
        let message = format!(
            "interrupted, with {} not injected",
            count(files.len(), "file")
        );
        let command = env.advisor_to_inject(input).rerun;
        log::warn_error(&Error::new(message).help(format!("run `perfmap-gen {command}`")));

        let Some(selection) = self.selection else {
            return;
        };
        log::info("taking the records of other processes out first");
        for path in &files {
            if let Err(error) = inject::only_remove_outsiders(path, selection) {
                log::error(&error);
            }
        }
    }
}

/// Takes the other processes out of the files of `sched record`. A file in which that fails is removed.
fn limit_files(selection: &mut SchedSelection, files: &[PathBuf]) -> Result<()> {
    let mut result = Ok(());
    for path in files {
        let Err(error) = selection.limit(path) else {
            continue;
        };
        let removal = if path.is_dir() {
            fs::remove_dir_all(path)
        } else {
            path.canonicalize().and_then(fs::remove_file)
        };
        let name = path.display();
        result = Err(error.detail(match removal {
            Ok(()) => {
                format!("{name} had the events of other processes, so it was removed; record again")
            }
            Err(_) => {
                format!("{name} has the events of other processes; remove it and record again")
            }
        }));
    }
    result
}
