//! The table's rows and the stacks as JSON, for programs. The manual lists the fields.

use super::key::SortKey;
use super::rank;
use super::view::View;
use crate::report::clock;
use crate::report::profile::{CallerTotals, CutTotal, Location, Profile, WeightedStack};
use serde_json::{Map, Value, json};
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let samples: u64 = profile
        .events
        .iter()
        .map(|event| event.weight.samples)
        .sum();
    let report = json!({
        "samples": samples,
        "lost": profile.lost,
    "recordings": profile.recordings,
    "span": span(profile),
        "events": events(profile, view),
        "frames": profile.locations.iter().map(frame).collect::<Vec<_>>(),
    });
    serde_json::to_writer(&mut *out, &report)?;
    writeln!(out)
}

/// When the profile was recorded, or null.
pub(super) fn span(profile: &Profile) -> Value {
    match &profile.span {
        Some(span) => {
            json!({ "since": clock::rfc3339(span.start), "until": clock::rfc3339(span.end) })
        }
        None => Value::Null,
    }
}

fn events(profile: &Profile, view: &View) -> Vec<Value> {
    let mut events = Vec::new();
    for &event in &view.events {
        let total = &profile.events[event];
        let stacks: Vec<_> = profile.stacks(event).map(stack).collect();
        events.push(json!({
            "name": total.name,
            "samples": total.weight.samples,
            "period": total.weight.period,
            "kept_samples": total.kept.samples,
            "kept_period": total.kept.period,
            "unproven_samples": profile.unproven(event).samples,
            "rows": rows(profile, view, event),
            "unknown": unknown(profile, event),
            "unknown_callers": unknown_callers(profile, event),
            "cut": cuts(profile, event),
            "stacks": stacks,
        }));
    }
    events
}

fn rows(profile: &Profile, view: &View, event: usize) -> Vec<Map<String, Value>> {
    let total = &profile.events[event];
    let mut rows = Vec::new();
    for row in rank::rows(profile, view, event) {
        let mut fields = key_fields(view, row.cells);
        fields.insert("samples".into(), json!(row.own.samples));
        fields.insert("self_percent".into(), json!(total.share(row.own)));
        if view.children {
            fields.insert("children_percent".into(), json!(total.share(row.total)));
        }
        rows.push(fields);
    }
    rows
}

/// A row's cells, each under the name of its sort key.
pub(super) fn key_fields(view: &View, cells: Vec<String>) -> Map<String, Value> {
    let mut fields = Map::new();
    for (key, cell) in view.sort.iter().zip(cells) {
        let value = match key {
            SortKey::Pid | SortKey::Tid => json!(cell.parse::<i32>().ok()),
            _ => json!(cell),
        };
        fields.insert(key.field().into(), value);
    }
    fields
}

fn unknown(profile: &Profile, event: usize) -> Vec<Value> {
    let mut causes = Vec::new();
    for (reason, library, next_step, weight) in profile.unknown(event) {
        causes.push(json!({
            "library": library,
            "reason": reason,
            "next_step": next_step,
            "samples": weight.samples,
            "percent": profile.events[event].share(weight),
        }));
    }
    causes
}

fn unknown_callers(profile: &Profile, event: usize) -> Vec<Value> {
    let callers = CallerTotals::of(profile, event);
    let mut causes = Vec::new();
    for &(reason, library, next_step, weight) in &callers.unknown {
        causes.push(json!({
            "library": library,
            "reason": reason,
            "next_step": next_step,
            "samples": weight.samples,
            "percent": callers.share(weight),
        }));
    }
    causes
}

fn cuts(profile: &Profile, event: usize) -> Vec<Value> {
    let mut causes = Vec::new();
    for CutTotal {
        cut,
        library,
        weight,
    } in profile.cuts(event)
    {
        causes.push(json!({
            "library": library,
            "reason": cut,
            "next_step": cut.next_step(),
            "samples": weight.samples,
            "percent": profile.events[event].share(weight),
        }));
    }
    causes
}

/// A stack's frames are indexes into the report's `frames`.
fn stack(stack: WeightedStack<'_>) -> Value {
    let context = stack.context;
    json!({
        "comm": context.comm,
        "pid": context.pid as i32,
        "tid": context.tid.map(|tid| tid as i32),
        "container": context.container_id(),
        "container_name": context.container_name(),
        "pod": context.pod(),
        "frames": stack.frames,
        "cut": stack.cut,
        "samples": stack.weight.samples,
        "period": stack.weight.period,
    })
}

fn frame(location: &Location) -> Value {
    json!({
        "symbol": location.frame.function,
        "library": location.library,
        "file": location.frame.file,
        "line": location.frame.line,
        "inlined": location.frame.inlined,
        "kernel": location.in_kernel,
        "unknown": location.reason(),
        "unproven": location.is_unproven(),
    })
}
