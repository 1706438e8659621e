//! Makes a layer out of each source of names: the files that went by one name, one after another.

use super::growing::{GrowingMaps, MapProgress};
use super::layer::Layer;
use super::load::{CodeLoad, NEVER};
use super::log::{LogFormat, Text};
use super::scope::LogScope;
use super::{dump, hotspot, map, v8};
use std::collections::BTreeMap;
use std::rc::Rc;

/// One layer for each file name, in the order of [`LogFormat`]. `texts` are oldest first.
///
/// The layers that can take in later lines are also added to `growing`.
pub(super) fn layers(
    texts: Vec<Text>,
    scope: &LogScope<'_>,
    growing: &mut GrowingMaps,
) -> Vec<Rc<Layer>> {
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
            LogFormat::Dump | LogFormat::Map => {
                let progress = MapProgress::of(&texts, scope);
                let layer = layer_of_files(kind, texts, scope);
                growing.add(progress, &layer);
                layer
            }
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
            map::loads(text, 0, scope, previous_held_at)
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
        for mut load in own {
            load.function.text = index as u32;
            load.until = load.until.min(whole_until);
            loads.extend(within_life(load, scope));
        }
    }
    if kind == LogFormat::Map {
        allow_for_unseen_files(&mut loads, &texts, scope);
    }
    let of_children: Vec<_> = loads.extract_if(.., |load| load.is_by_child).collect();
    let of_children = if of_children.is_empty() {
        None
    } else {
        Some(Rc::new(layer_of_loads(
            kind,
            texts.clone(),
            of_children,
            scope,
        )))
    };
    let mut layer = layer_of_loads(kind, texts, loads, scope);
    layer.of_children = of_children;
    Rc::new(layer)
}

fn layer_of_loads(
    kind: LogFormat,
    texts: Vec<Text>,
    loads: Vec<CodeLoad>,
    scope: &LogScope<'_>,
) -> Layer {
    let known_until = texts.iter().map(|text| scope.known_until(text)).collect();
    let mut layer = Layer::empty(kind);
    layer.since = scope.life.start;
    for text in &texts {
        layer.facts.add(text.facts.clone());
    }
    if kind == LogFormat::Map {
        layer.delivery = scope.delivery;
    }
    layer.extend(
        texts.into_iter().map(|text| text.bytes).collect(),
        known_until,
        loads,
    );
    layer
}

/// A runtime that writes its map anew may have written one that nobody saw. Its functions are then known only while
/// a watcher had one file in sight.
fn allow_for_unseen_files(loads: &mut [CodeLoad], texts: &[Text], scope: &LogScope<'_>) {
    let is_listed_by_runtime = |load: &CodeLoad| load.covered != NEVER;
    let mut listed = loads.iter().filter(|load| is_listed_by_runtime(load));
    let first_file = listed.next().map(|load| load.function.text);
    if listed.all(|load| Some(load.function.text) == first_file) {
        return;
    }
    let watched_until: Vec<u64> = texts.iter().map(|text| scope.watched_until(text)).collect();
    for load in loads {
        if is_listed_by_runtime(load) {
            load.may_follow_unseen_code = true;
            load.until = load.until.min(watched_until[load.function.text as usize]);
        }
    }
}

/// The load, unless it belongs to another program of the process.
pub(super) fn within_life(mut load: CodeLoad, scope: &LogScope<'_>) -> Option<CodeLoad> {
    // It may belong to the program that the process ran next.
    if load.by > scope.life.end {
        load.covered = NEVER;
    }
    (load.by >= scope.life.start && load.after < scope.life.end).then_some(load)
}

/// If a watcher saw more of a file than we have, the earliest that the missing part can have been written.
/// From then on, any function may have been replaced.
pub(super) fn whole_until(text: &Text, scope: &LogScope<'_>) -> u64 {
    let len = text.bytes.len();
    let mut arrivals = text.series.iter().flatten();
    if arrivals.any(|arrival| arrival.end > len as u64) {
        scope.written(text, len + 1, |_| true).start
    } else {
        u64::MAX
    }
}
