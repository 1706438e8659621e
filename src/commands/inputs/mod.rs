//! Goes through the recordings that `-i` names: files, packs, and directories of either.
//!
//! [`Inputs`] is what the user has asked for. [`listing`] finds the files, and rules out those that are outside
//! `--since` and `--until` without reading them. [`Inputs::for_each`] opens the others one at a time, so that memory
//! does not grow with their number.

mod listing;

use super::temporary_directory;
use crate::base::error::{Error, Result};
use crate::base::log::{self, Progress};
use crate::base::text::{count, printable, shell_word};
use crate::capture::env::Env;
use crate::capture::evidence::{self, Resolvers};
use crate::inject::write::is_being_written;
use crate::perfdata::recording::{Recording, SampleKey, Session, stated_span};
use crate::report::clock::shown_span;
use crate::resolve::Resolver;
use crate::store::pack::Pack;
use listing::{InputFile, Listing};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// No message lists more paths than this.
const MOST_SHOWN: usize = 4;

#[derive(Clone)]
pub(super) struct Inputs {
    pub paths: Vec<PathBuf>,
    /// `--since` and `--until`, in nanoseconds since the epoch.
    pub span: Option<Range<i64>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The samples are added up, so a recording that is there twice must count once.
    Read,
    /// Each file is replaced, which cannot be done to a pack.
    Rewrite,
}

/// One recording, ready to be resolved.
pub(super) struct OpenInput<'a> {
    /// For a pack, its entries are in this one's cache.
    pub env: &'a Env,
    /// The file or the pack that it is in.
    pub path: &'a Path,
    /// The name of its own file.
    pub file_name: &'a str,
    pub recording: &'a Recording,
    pub resolver: &'a Resolver<'a>,
}

/// How it went, once all the recordings have had their turn.
pub(super) struct Tally {
    pub used: usize,
    /// Whether a file was skipped that may have had wanted samples.
    pub has_gaps: bool,
    /// The time that the recordings outside the span cover.
    passed_over: Option<Range<i64>>,
    /// An error unless each file that the user named with an option such as `--binary` was of use.
    pub named_files: Result<()>,
    /// An error if a stream was cut short, or a file could not be read. The others still give a result.
    pub all_were_whole: Result<()>,
}

pub(super) fn union(span: Option<Range<i64>>, more: Range<i64>) -> Range<i64> {
    match span {
        Some(span) => span.start.min(more.start)..span.end.max(more.end),
        None => more,
    }
}

impl Inputs {
    /// The one recording or pack that they are, unless they are several files or a directory of files.
    pub fn single(&self) -> Option<&Path> {
        match &self.paths[..] {
            [path] if !listing::is_collection(path) => Some(path),
            _ => None,
        }
    }

    /// What to call them in a title or a message.
    pub fn name(&self) -> String {
        let mut names = Vec::new();
        for path in self.paths.iter().take(MOST_SHOWN) {
            names.push(match path.to_str() {
                Some("-") => "standard input".into(),
                _ => printable(path.as_os_str().as_encoded_bytes()).into_owned(),
            });
        }
        match &names[..] {
            [first, ..] if self.paths.len() > MOST_SHOWN => {
                format!("{first} and {} more", self.paths.len() - 1)
            }
            _ => names.join(", "),
        }
    }

    /// The command that says why samples of theirs have no name.
    pub fn explain_command(&self) -> String {
        if self.paths.len() > MOST_SHOWN {
            return "`perfmap-gen explain` with the same -i".into();
        }
        let words: Vec<String> = self.paths.iter().map(shell_word).collect();
        format!("`perfmap-gen explain -i {}`", words.join(" "))
    }

    /// Whether writing `output` would replace one of the recordings.
    pub fn contain(&self, output: &Path) -> bool {
        self.paths
            .iter()
            .any(|path| listing::has_recording(path, output))
    }

    /// Calls `each` for every recording that has samples in the span, or for all if there is none.
    pub fn for_each(
        &self,
        env: &Env,
        purpose: Purpose,
        mut each: impl FnMut(OpenInput<'_>) -> Result<()>,
    ) -> Result<Tally> {
        let Listing { files, passed_over } = Listing::of(self)?;
        let mut walk = Walk {
            inputs: self,
            purpose,
            is_single: self.single().is_some(),
            each: &mut each,
            seen: FxHashMap::default(),
            without_clock: Vec::new(),
            latest_span: None,
            tally: Tally {
                used: 0,
                has_gaps: false,
                passed_over,
                named_files: Ok(()),
                all_were_whole: Ok(()),
            },
        };
        let mut progress = (files.len() > 1).then(|| Progress::new("files", files.len() as u64));
        let mut resolvers = Resolvers::new(env);
        let mut too_late: Vec<&InputFile> = Vec::new();
        for file in &files {
            if !too_late.iter().any(|late| file.follows(late)) {
                walk.visit(file, &mut resolvers)?;
                if walk.has_passed_the_span() {
                    too_late.push(file);
                }
            } else if let Some(rotated) = file.rotated {
                walk.pass_over(rotated..rotated);
            }
            if let Some(progress) = &mut progress {
                progress.advance(1);
            }
        }
        walk.finish()
    }

    /// Fails if there was no recording to use.
    pub fn check_some_were_used(&self, tally: &Tally) -> Result<()> {
        if tally.used > 0 {
            return Ok(());
        }
        tally.all_were_whole.clone()?;
        let name = self.name();
        let Some(span) = &self.span else {
            return Err(Error::new(format!("{name} has no finished recording"))
                .help("wait for perf to finish one"));
        };
        let mut error = Error::new(format!(
            "{name} has nothing that was recorded {}",
            shown_span(span)
        ));
        if let Some(others) = &tally.passed_over {
            error = error.detail(format!("it has recordings {}", shown_span(others)));
        }
        Err(error.help("a time with no date is today's; write another day's as 'yesterday 23:00' or '2026-12-29 23:00'"))
    }
}

/// The copy of a recording that has been used.
struct UsedCopy {
    name: String,
    samples: u64,
}

fn no_clock(name: &str) -> Error {
    Error::new(format!("{name} does not say how perf's clock relates to the time of day, so --since and --until cannot be used on it"))
        .help("inject a recording on its own machine before you copy it or reboot, or record with `perf record -k mono`; --time takes perf's own seconds")
}

struct Walk<'a> {
    inputs: &'a Inputs,
    purpose: Purpose,
    /// Any trouble with the only file is a failure at once.
    is_single: bool,
    each: &'a mut dyn FnMut(OpenInput<'_>) -> Result<()>,
    /// The recordings so far, by their first samples.
    seen: FxHashMap<(SampleKey, u64), UsedCopy>,
    /// The names of those that could not be placed in the span or out of it.
    without_clock: Vec<String>,
    /// The time that the latest file covers, if that was worked out.
    latest_span: Option<Range<i64>>,
    tally: Tally,
}

impl Walk<'_> {
    fn finish(mut self) -> Result<Tally> {
        let none_had_a_clock = self.tally.used == 0 && self.tally.passed_over.is_none();
        for name in &self.without_clock {
            if none_had_a_clock {
                return Err(no_clock(name));
            }
            log::warn_error(&no_clock(name).detail("it is skipped"));
            self.tally.has_gaps = true;
        }
        Ok(self.tally)
    }

    fn pass_over(&mut self, covered: Range<i64>) {
        self.tally.passed_over = Some(union(self.tally.passed_over.take(), covered));
    }

    fn has_passed_the_span(&self) -> bool {
        match (&self.latest_span, &self.inputs.span) {
            (Some(latest), Some(wanted)) => latest.start >= wanted.end,
            _ => false,
        }
    }

    fn visit(&mut self, file: &InputFile, resolvers: &mut Resolvers<'_>) -> Result<()> {
        let path = &file.path;
        self.latest_span = None;
        if !self.is_single && is_being_written(resolvers.env, path) {
            log::warn(format!(
                "{} is skipped, since it is still being written",
                path.display()
            ));
            return Ok(());
        }
        match (file.is_pack, self.purpose) {
            (true, Purpose::Read) => self.visit_pack(path, resolvers.env),
            (true, Purpose::Rewrite) => {
                log::warn(format!("{} is skipped, since it is a pack", path.display()));
                Ok(())
            }
            (false, _) => match Recording::open(path) {
                Ok((recording, session)) => {
                    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
                    self.use_recording(path, &file_name, &recording, session, resolvers)
                }
                Err(error) => self.skip_unreadable(path, error),
            },
        }
    }

    /// Each pack gets a cache of its own, since two boots of one kernel cannot have their symbols in one.
    fn visit_pack(&mut self, path: &Path, env: &Env) -> Result<()> {
        let pack = match Pack::open(path) {
            Ok(pack) => pack,
            Err(error) => return self.skip_unreadable(path, error),
        };
        let cache = temporary_directory()?;
        let env = env.with_cache(cache.path());
        pack.fill(&env.cache)?;
        let mut resolvers = Resolvers::new(&env);
        for packed in pack.recordings() {
            let span = packed.parts.first().and_then(|(_, main)| stated_span(main));
            if span.is_some_and(|span| !self.wants(span)) {
                continue;
            }
            let mut name = path.display().to_string();
            let mut file_name = path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            if !packed.name.is_empty() {
                name = format!("{} in {name}", packed.name);
                file_name = packed.name;
            }
            let (recording, mut session) = Recording::from_files(&name, packed.parts)?;
            session.findings.containers.extend(pack.containers.clone());
            self.use_recording(path, &file_name, &recording, session, &mut resolvers)?;
        }
        Ok(())
    }

    fn skip_unreadable(&mut self, path: &Path, error: Error) -> Result<()> {
        if self.is_single {
            return Err(error);
        }
        // Under --switch-max-files, perf removes its oldest file at any time.
        if path.exists() {
            log::warn_error(&error);
            let message = format!(
                "{} could not be read, so the result lacks it",
                path.display()
            );
            self.tally.all_were_whole =
                Err(Error::new(message).help("move it away, or leave it out of -i"));
        }
        Ok(())
    }

    /// Whether a recording that covers this time has any of the span.
    fn wants(&mut self, covered: Range<i64>) -> bool {
        if self
            .inputs
            .span
            .as_ref()
            .is_none_or(|span| listing::overlap(span, &covered))
        {
            return true;
        }
        self.pass_over(covered);
        false
    }

    fn is_in_span(&mut self, name: &str, resolver: &Resolver<'_>) -> bool {
        if self.inputs.span.is_none() {
            return true;
        }
        self.latest_span = resolver.wall_span();
        if let Some(covered) = self.latest_span.clone() {
            return self.wants(covered);
        }
        if resolver.session.samples > 0 {
            self.without_clock.push(name.into());
        }
        false
    }

    fn is_repeated(&mut self, name: &str, session: &Session) -> bool {
        // With no timestamps, two recordings may well start with the same sample.
        let (Some(first_sample), Some(_), Purpose::Read) =
            (session.first_sample, session.window, self.purpose)
        else {
            return false;
        };
        let samples = session.samples;
        let Some(used) = self.seen.get(&first_sample) else {
            let name = name.into();
            self.seen.insert(first_sample, UsedCopy { name, samples });
            return false;
        };
        log::warn(format!(
            "{name} is skipped, since it is a copy of {}",
            used.name
        ));
        if used.samples < samples {
            let message = format!(
                "{} has only {} of the {} in {name}",
                used.name,
                used.samples,
                count(samples, "sample")
            );
            self.tally.all_were_whole =
                Err(Error::new(message).help("move the shorter copy away, or leave it out of -i"));
        }
        true
    }

    fn use_recording(
        &mut self,
        path: &Path,
        file_name: &str,
        recording: &Recording,
        session: Session,
        resolvers: &mut Resolvers<'_>,
    ) -> Result<()> {
        let env = resolvers.env;
        let name = &recording.name;
        let resolver = resolvers.next(recording, session)?;
        if self.is_in_span(name, &resolver) && !self.is_repeated(name, &resolver.session) {
            (self.each)(OpenInput {
                env,
                path,
                file_name,
                recording,
                resolver: &resolver,
            })?;
            // A file that the user named may be meant for a later recording.
            if self.tally.used == 0 || self.tally.named_files.is_err() {
                self.tally.named_files = evidence::check_named_files(env, &resolver);
            }
            self.tally.used += 1;
            if let Err(error) = recording.check_stream_was_whole() {
                self.tally.all_were_whole = Err(error);
            }
        }
        resolvers.finish(resolver);
        Ok(())
    }
}
