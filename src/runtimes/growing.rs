//! Goes on with a perf map that has been read before, at the cost of only its new lines.
//!
//! A stream asks for a process's code again after each of perf's rounds, and so does each file of a long recording.
//! A map that has changed in any other way than by growing is read anew, and so is any other kind of log.

use super::layer::Layer;
use super::log::{Log, LogFormat, Text};
use super::map;
use super::scope::{Delivery, LogScope};
use super::sources::{whole_until, within_life};
use crate::base::limits;
use std::ops::Range;
use std::rc::Rc;

/// How much is compared at each end of a map, to tell that it has only grown.
const END_SIZE: usize = 1024;

/// How far a map has been read, and what else its layer follows from.
pub(super) struct MapProgress {
    name: String,
    end_of_lines: usize,
    stale: u64,
    life: Range<u64>,
    delivery: Delivery,
}

impl MapProgress {
    /// `None` unless `texts` is one whole map.
    pub fn of(texts: &[Text], scope: &LogScope<'_>) -> Option<Self> {
        let [text] = texts else { return None };
        if LogFormat::of(&text.name) != LogFormat::Map || whole_until(text, scope) != u64::MAX {
            return None;
        }
        Some(Self {
            name: text.name.clone(),
            end_of_lines: map::end_of_lines(text),
            stale: text.facts.stale,
            life: scope.life.clone(),
            delivery: scope.delivery,
        })
    }
}

/// The maps of one address space as they were last read. They can grow once the code that was made of them is dropped.
#[derive(Default)]
pub(crate) struct GrowingMaps(Vec<(MapProgress, Rc<Layer>)>);

impl GrowingMaps {
    pub(super) fn add(&mut self, progress: Option<MapProgress>, layer: &Rc<Layer>) {
        if let Some(progress) = progress {
            self.0.push((progress, layer.clone()));
        }
    }

    /// Whether some code that was made of them still exists.
    pub fn is_in_use(&self) -> bool {
        self.0.iter().any(|(_, layer)| Rc::strong_count(layer) > 1)
    }

    /// The layer of each map that has only grown, with the time until which it is known. Its logs leave `logs`.
    pub(super) fn resume(
        &mut self,
        logs: &mut Vec<Log>,
        scope: &LogScope<'_>,
    ) -> Vec<(Rc<Layer>, u64)> {
        let mut resumed = Vec::new();
        for (progress, layer) in std::mem::take(&mut self.0) {
            let Some(mut layer) = Rc::into_inner(layer) else {
                continue;
            };
            let known = layer.take_texts().pop().unwrap_or_default();
            let Some(text) = grown(&progress.name, known, logs) else {
                continue;
            };
            let Some(now) = MapProgress::of(std::slice::from_ref(&text), scope) else {
                continue;
            };
            if now.stale != progress.stale
                || now.life != progress.life
                || now.delivery != progress.delivery
            {
                continue;
            }

            let new_lines = map::loads(&text, progress.end_of_lines, scope, 0).into_iter();
            let loads = new_lines
                .filter_map(|load| within_life(load, scope))
                .collect();
            let known_until = scope.known_until(&text);
            layer.facts = text.facts;
            layer.extend(vec![text.bytes], vec![known_until], loads);

            let layer = Rc::new(layer);
            logs.retain(|log| log.name != progress.name);
            self.add(Some(now), &layer);
            resumed.push((layer, known_until));
        }
        resumed
    }
}

/// The map called `name`, if each of its copies among `logs` agrees with the `known` bytes and one has them all.
fn grown(name: &str, known: Vec<u8>, logs: &[Log]) -> Option<Text> {
    let copies = logs
        .iter()
        .filter(|log| log.name == name && log.bytes.len() > 0);
    let longest = &copies.clone().max_by_key(|log| log.bytes.len())?.bytes;
    if longest.len() > limits::TEXT_FILE {
        return None;
    }
    let known_size = known.len();
    let gained = longest.len().checked_sub(known_size as u64)?;
    let mut text = Text {
        name: name.into(),
        bytes: known,
        series: Vec::new(),
        facts: Default::default(),
    };
    text.bytes
        .extend(longest.read(known_size as u64, gained).ok()?);

    for log in copies {
        let size = log.bytes.len() as usize;
        let has_last =
            |end: usize| has_same_bytes(log, &text.bytes, end.saturating_sub(END_SIZE)..end);
        if !(has_last(size.min(END_SIZE)) && has_last(size.min(known_size)) && has_last(size)) {
            return None;
        }
        let series = log.series.iter().filter(|series| !series.is_empty());
        text.series.extend(series.cloned());
        text.facts.add(log.facts.clone());
    }
    Some(text)
}

fn has_same_bytes(log: &Log, bytes: &[u8], part: Range<usize>) -> bool {
    let own = log.bytes.read(part.start as u64, part.len() as u64);
    own.is_ok_and(|own| bytes.get(part) == Some(&own))
}
