//! Messages for stderr. The library is silent until the command line asks otherwise.

use crate::base::error::Error;
use crate::base::sync::lock;
use crate::base::text::printable;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::collections::HashSet;
use std::io::{IsTerminal, Write, stderr};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, SystemTime};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Error,
    Warning,
    Info,
    Debug,
}

impl Level {
    fn label(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }
}

struct LogSettings {
    /// The least important level that is shown.
    most: Level,
    json: bool,
}

static SETTINGS: OnceLock<LogSettings> = OnceLock::new();
/// The messages that are not to be repeated.
static WRITTEN: Mutex<Option<HashSet<String>>> = Mutex::new(None);
const MOST_REMEMBERED: usize = 4096;

/// Shows messages up to the level `most`, as text or as a line of JSON each. Only the first call counts.
pub(crate) fn enable(most: Level, json: bool) {
    _ = SETTINGS.set(LogSettings { most, json });
}

pub(crate) fn error(error: &Error) {
    write(Level::Error, &error.to_string());
}

/// Warns of a failure that the command outlives.
pub(crate) fn warn_error(error: &Error) {
    write_once(Level::Warning, error.to_string());
}

pub(crate) fn warn(text: impl AsRef<str>) {
    write_once(
        Level::Warning,
        printable(text.as_ref().as_bytes()).into_owned(),
    );
}

/// Like [`info`], but written only once, for a step that may be repeated.
pub(crate) fn note(text: &'static str) {
    write_once(Level::Info, text.into());
}

pub(crate) fn info(text: impl AsRef<str>) {
    write(Level::Info, &printable(text.as_ref().as_bytes()));
}

pub(crate) fn debug(text: impl AsRef<str>) {
    write(Level::Debug, &printable(text.as_ref().as_bytes()));
}

/// One cause often hits many processes, and the user needs to hear of it only once.
fn write_once(level: Level, text: String) {
    let mut written = lock(&WRITTEN);
    let written = written.get_or_insert_default();
    if written.len() > MOST_REMEMBERED {
        written.clear();
    }
    if !written.contains(&text) {
        write(level, &text);
        written.insert(text);
    }
}

fn write(level: Level, text: &str) {
    let Some(settings) = SETTINGS.get() else {
        return;
    };
    if level > settings.most {
        return;
    }
    let label = level.label();
    let line = if settings.json {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        serde_json::json!({ "time": time, "level": label, "message": text }).to_string()
    } else if level == Level::Info {
        text.to_owned()
    } else {
        format!("{label}: {text}")
    };
    let write_line = || _ = stderr().write_all((line + "\n").as_bytes());
    match &*lock(&OUTERMOST_BAR) {
        Some(bar) => bar.suspend(write_line),
        None => write_line(),
    }
}

/// The only bar that may be shown. A step of its work has none of its own.
static OUTERMOST_BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// A bar over `bytes` of input that appears on a terminal once the work has taken a while.
pub(crate) struct Progress {
    bar: ProgressBar,
    /// Whether it is still hidden, and is to appear after [`Self::DELAY`].
    is_pending: bool,
    is_outermost: bool,
}

impl Progress {
    const DELAY: Duration = Duration::from_millis(300);

    pub fn new(what: &'static str, bytes: u64) -> Self {
        let shows_info_as_text = SETTINGS
            .get()
            .is_some_and(|settings| settings.most >= Level::Info && !settings.json);
        let bar = ProgressBar::hidden().with_message(what);
        bar.set_length(bytes);
        if let Ok(style) = ProgressStyle::with_template("{msg} {wide_bar} {percent}%") {
            bar.set_style(style);
        }
        let mut outermost = lock(&OUTERMOST_BAR);
        let is_outermost = outermost.is_none() && shows_info_as_text && stderr().is_terminal();
        if is_outermost {
            *outermost = Some(bar.clone());
        }
        Self {
            bar,
            is_pending: is_outermost,
            is_outermost,
        }
    }

    pub fn advance(&mut self, bytes: u64) {
        if self.is_pending && self.bar.elapsed() > Self::DELAY {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
            self.is_pending = false;
        }
        self.bar.inc(bytes);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        if self.is_outermost {
            *lock(&OUTERMOST_BAR) = None;
        }
    }
}
