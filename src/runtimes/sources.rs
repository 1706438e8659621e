//! Makes a layer out of each source of names: the files that went by one name, one after another.

use super::layer::Layer;
use super::load::{CodeLoad, NEVER};
use super::log::{LogFormat, Text};
use super::scope::LogScope;
use super::{dump, hotspot, map, v8};
use std::collections::BTreeMap;
use std::rc::Rc;

/// One layer for each file name, in the order of [`LogFormat`]. `texts` are oldest first.
pub(super) fn layers(texts: Vec<Text>, scope: &LogScope<'_>) -> Vec<Rc<Layer>> {
    let mut sources = BTreeMap::<(LogFormat, String), Vec<Text>>::new();
    for text in texts {
        let source = (LogFormat::of(&text.name), text.name.clone());
        sources.entry(source).or_default().push(text);
    }
    let mut layers = Vec::new();
    for ((kind, _), texts) in sources {
        layers.push(match kind {
            LogFormat::HotSpot => hotspot::layer(&texts, scope),
            LogFormat::V8 => v8::layer(&texts, scope),
            LogFormat::Dump | LogFormat::Map => layer_of_files(kind, texts, scope),
        });
    }
    layers
}

/// The layer for jitdumps or perf maps, of which each has replaced the one before.
fn layer_of_files(kind: LogFormat, texts: Vec<Text>, scope: &LogScope<'_>) -> Rc<Layer> {
    let mut loads = Vec::<CodeLoad>::new();
    // Where the loads of the previous file begin in `loads`, and the last time at which it is known to have held.
    let mut previous_start = 0;
    let mut previous_held_at = 0;
    for (index, text) in texts.iter().enumerate() {
        let own = if kind == LogFormat::Dump {
            dump::loads(text, scope)
        } else {
            map::loads(text, scope, previous_held_at)
        };

        // What a new file does not list again has gone.
        let replaced = own.iter().map(|load| load.by).min().unwrap_or(u64::MAX);
        for load in &mut loads[previous_start..] {
            load.until = load.until.min(replaced);
        }
        if replaced != u64::MAX {
            previous_held_at = replaced;
        }
        previous_start = loads.len();

        let whole_until = whole_until(text, scope);
        let known_until = scope.known_until(text);
        for mut load in own {
            load.function.text = index as u32;
            load.until = load.until.min(whole_until);
            load.covered.end = load.covered.end.min(known_until);
            // It may belong to the program that the process ran next.
            if load.by > scope.life.end {
                load.covered = NEVER;
            }
            if load.by >= scope.life.start && load.after < scope.life.end {
                loads.push(load);
            }
        }
    }
    let texts = texts.into_iter().map(|text| text.bytes).collect();
    Layer::new(kind, texts, loads, None)
}

/// If a watcher saw more of a file than we have, the earliest that the missing part can have been written.
/// From then on, any function may have been replaced.
fn whole_until(text: &Text, scope: &LogScope<'_>) -> u64 {
    let len = text.bytes.len();
    let mut arrivals = text.series.iter().flatten();
    if arrivals.any(|arrival| arrival.end > len as u64) {
        scope.written(text, len + 1, |_| true).start
    } else {
        u64::MAX
    }
}
