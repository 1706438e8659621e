//! The table's rows and the stacks, for programs. docs/record-and-report.md lists the fields.

use super::{Key, View, rank};
use crate::profile::{Profile, Weight};
use crate::text::percent;
use serde_json::{Map, Value, json};
use std::io::{self, Write};

/// A row's cells, each under the name of its sort key.
pub(super) fn keys(view: &View, cells: Vec<String>) -> Map<String, Value> {
    let value = |key: &Key, cell: String| match key {
        Key::Pid | Key::Tid => json!(cell.parse::<i32>().ok()),
        _ => json!(cell),
    };
    view.sort.iter().zip(cells).map(|(key, cell)| (key.field().into(), value(key, cell))).collect()
}

fn event(profile: &Profile, view: &View, index: usize) -> Value {
    let total = &profile.events[index];
    let share = |weight: Weight| percent(weight.period, total.weight.period);
    let rows = rank::rows(profile, view, index).into_iter().map(|row| {
        let mut fields = keys(view, row.cells);
        fields.extend([("samples".into(), json!(row.own.samples)), ("self_percent".into(), json!(share(row.own)))]);
        fields.extend(view.children.then(|| ("children_percent".into(), json!(share(row.total)))));
        fields
    });
    let unknown = profile.unknown(index).into_iter().map(|(reason, library, step, weight)| {
        json!({ "library": library, "reason": reason, "next_step": step, "samples": weight.samples, "percent": share(weight) })
    });
    let stacks = profile.stacks(index).map(|stack| {
        let (context, Weight { period, samples }) = (stack.context, stack.weight);
        let [container, name, pod] = context.container_fields();
        json!({ "comm": context.comm, "pid": context.pid as i32, "tid": context.tid.map(|tid| tid as i32), "container": container, "container_name": name, "pod": pod, "frames": stack.frames, "cut": stack.cut, "samples": samples, "period": period })
    });
    let cuts = profile.cuts(index).into_iter().map(|(cut, library, weight)| {
        json!({ "library": library, "reason": cut, "next_step": cut.words().1, "samples": weight.samples, "percent": share(weight) })
    });
    let (cuts, kept): (Vec<_>, _) = (cuts.collect(), profile.events[index].kept);
    let (rows, unknown, stacks): (Vec<_>, Vec<_>, Vec<_>) = (rows.collect(), unknown.collect(), stacks.collect());
    json!({ "name": total.name, "samples": total.weight.samples, "period": total.weight.period, "kept_samples": kept.samples, "kept_period": kept.period,
        "rows": rows, "unknown": unknown, "cut": cuts, "stacks": stacks })
}

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let frames = profile.locations.iter().map(|location| {
        let frame = &location.frame;
        json!({
            "symbol": frame.function, "library": location.library, "file": frame.file, "line": frame.line,
            "inlined": frame.inlined, "kernel": location.in_kernel, "unknown": location.reason(),
        })
    });
    let report = json!({
        "samples": profile.events.iter().map(|event| event.weight.samples).sum::<u64>(),
        "lost": profile.lost,
        "events": view.events.iter().map(|&index| event(profile, view, index)).collect::<Vec<_>>(),
        "frames": frames.collect::<Vec<_>>(),
    });
    serde_json::to_writer(&mut *out, &report)?;
    writeln!(out)
}
