//! jitdump files, as `jitdump-specification.txt` in perf's documentation describes them.
//!
//! After a header come records, each with a timestamp. They load code, move it, and give its source lines and
//! unwind table. `records` finds the loads and moves, and `clock` relates their timestamps to the recording's clock.
//! `lines` and `unwind` parse the details of one function, which is done only for those that are needed.

mod clock;
mod lines;
mod records;
mod unwind;

use super::load::CodeLoad;
use super::log::Text;
use super::scope::LogScope;
use crate::base::log;
use crate::base::text::count;
pub(super) use lines::lines;
use records::{HEADER_SIZE, ParsedDump};
pub(crate) use records::{is_one, writer};
pub(super) use unwind::unwinding;

pub(super) fn loads(text: &Text, scope: &LogScope<'_>) -> Vec<CodeLoad> {
    let ParsedDump {
        mut records,
        damage,
    } = records::parse(&text.bytes);
    if let Some(damage) = damage {
        let kept = count(records.len(), "function");
        log::warn(format!(
            "{} is damaged: {damage}; using the {kept} that can be read",
            text.name
        ));
    }

    let ends: Vec<usize> = records.iter().map(|record| record.end).collect();
    let is_between_records = |offset| offset <= HEADER_SIZE || ends.binary_search(&offset).is_ok();
    let skew = clock::skew(text, &records, scope);
    if skew.is_some() {
        records.sort_by_key(|record| record.timestamp);
    }

    let mut loads = Vec::with_capacity(records.len());
    for record in records {
        let mut time = scope.written(text, record.end, is_between_records);
        // A timestamp from after the record was seen is by some other clock.
        if let Some(skew) = &skew
            && let Some(stamped) = clock::stamped_time(&record, skew, text, scope)
            && stamped.start <= time.end
        {
            time = stamped.start..stamped.end.min(time.end);
        }
        loads.push(CodeLoad {
            is_by_child: record.is_by_child,
            ..CodeLoad::new(record.function, time)
        });
    }
    loads
}
