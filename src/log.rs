//! Messages for stderr. The library is silent until the command line asks otherwise.

use crate::text::printable;
use std::collections::HashSet;
use std::io::{IsTerminal, Write};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, SystemTime};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Error,
    Warning,
    Info,
    Debug,
}

static SETTINGS: OnceLock<(Level, bool)> = OnceLock::new();
static SAID: Mutex<Option<HashSet<String>>> = Mutex::new(None);

pub(crate) fn enable(most: Level, json: bool) {
    _ = SETTINGS.set((most, json));
}

fn write(level: Level, text: &str) {
    let Some(&(_, json)) = SETTINGS.get().filter(|(most, _)| level <= *most) else { return };
    let label = ["error", "warning", "info", "debug"][level as usize];
    let line = if json {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        serde_json::json!({ "time": time, "level": label, "message": text }).to_string()
    } else if level == Level::Info {
        text.to_owned()
    } else {
        format!("{label}: {text}")
    };
    _ = std::io::stderr().write_all((line + "\n").as_bytes());
}

pub(crate) fn error(error: &crate::Error) {
    write(Level::Error, &error.to_string());
}

/// A failure that the command outlives.
pub(crate) fn setback(error: &crate::Error) {
    once(Level::Warning, error.to_string());
}

pub(crate) fn warn(text: impl AsRef<str>) {
    once(Level::Warning, printable(text.as_ref().as_bytes()).into_owned());
}

/// Like `info`, for a step that may be repeated.
pub(crate) fn note(text: &'static str) {
    once(Level::Info, text.into());
}

/// One cause often hits many processes; once is enough.
fn once(level: Level, text: String) {
    let mut said = crate::sync::lock(&SAID);
    let said = said.get_or_insert_default();
    if said.len() > 4096 {
        said.clear();
    }
    if !said.contains(&text) {
        write(level, &text);
        said.insert(text);
    }
}

pub(crate) fn info(text: impl AsRef<str>) {
    write(Level::Info, &printable(text.as_ref().as_bytes()));
}

pub(crate) fn debug(text: impl AsRef<str>) {
    write(Level::Debug, &printable(text.as_ref().as_bytes()));
}

/// A bar over `bytes` of input that appears on a terminal once the work has taken a while.
pub(crate) struct Progress {
    bar: indicatif::ProgressBar,
    wanted: bool,
}

impl Progress {
    pub fn new(what: &'static str, bytes: u64) -> Self {
        let chatty = SETTINGS.get().is_some_and(|&(most, json)| most >= Level::Info && !json);
        let bar = indicatif::ProgressBar::hidden().with_message(what);
        bar.set_length(bytes);
        if let Ok(style) = indicatif::ProgressStyle::with_template("{msg} {wide_bar} {percent}%") {
            bar.set_style(style);
        }
        Self { bar, wanted: chatty && std::io::stderr().is_terminal() }
    }

    pub fn advance(&mut self, bytes: u64) {
        if self.wanted && self.bar.elapsed() > Duration::from_millis(300) {
            self.bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
            self.wanted = false;
        }
        self.bar.inc(bytes);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
