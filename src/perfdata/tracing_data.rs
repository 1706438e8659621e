//! The files that perf copies out of tracefs into a recording: the formats of its tracepoints, and a list of comms.

use super::fields::Fields;
use super::task_fields::{TaskFields, task_fields};
use crate::base::text::{lines, printable};
use rustc_hash::FxHashMap;

const MAGIC: &[u8] = b"\x17\x08\x44tracing";
/// No real name or ID is this long.
const MAX_VALUE_SIZE: usize = 255;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Tracepoint {
    /// `SYSTEM:NAME`.
    pub name: String,
    pub named_tasks: Vec<TaskFields>,
}

/// The tracepoints by their IDs. `None` if any of their data is damaged.
pub(super) fn tracepoints(data: &[u8]) -> Option<FxHashMap<u64, Tracepoint>> {
    take_tracepoints(&mut Fields(data))
}

/// A copy with a blank list of comms, if that list has any. It is of the tasks that ftrace has seen on the whole machine.
pub(crate) fn without_comms(data: &[u8]) -> Option<Vec<u8>> {
    let mut fields = Fields(data);
    take_tracepoints(&mut fields)?;
    // These are the kernel's symbols and its `printk` formats.
    for _ in 0..2 {
        let size = fields.u32()?;
        fields.take(size.into())?;
    }
    let comms = take_file(&mut fields)?;
    if comms.trim_ascii().is_empty() {
        return None;
    }
    let end = data.len() - fields.0.len();
    let mut cleared = data.to_vec();
    cleared[end - comms.len()..end].fill(b'\n');
    Some(cleared)
}

fn take_tracepoints(fields: &mut Fields<'_>) -> Option<FxHashMap<u64, Tracepoint>> {
    fields.0 = fields.0.strip_prefix(MAGIC)?;
    skip_to_systems(fields)?;
    let mut tracepoints = FxHashMap::default();
    let system_count = fields.u32()?;
    for _ in 0..system_count {
        let system = fields.c_string()?;
        if system.len() > MAX_VALUE_SIZE {
            return None;
        }
        let tracepoint_count = fields.u32()?;
        for _ in 0..tracepoint_count {
            let file = take_file(fields)?;
            let mut format = lines(file);
            let name = value_of(format.next()?, b"name: ")?;
            let id = value_of(format.next()?, b"ID: ")?;
            let id = printable(id).parse().ok()?;
            let tracepoint = Tracepoint {
                name: format!("{}:{}", printable(system), printable(name)),
                named_tasks: task_fields(file),
            };
            tracepoints.insert(id, tracepoint);
        }
    }
    Some(tracepoints)
}

fn skip_to_systems(fields: &mut Fields<'_>) -> Option<()> {
    let _version = fields.c_string()?;
    let _byte_order_and_word_size = fields.take(2)?;
    let _page_size = fields.u32()?;
    // These are the files `header_page` and `header_event`, each after its name.
    for _ in 0..2 {
        fields.c_string()?;
        take_file(fields)?;
    }
    let ftrace_format_count = fields.u32()?;
    for _ in 0..ftrace_format_count {
        take_file(fields)?;
    }
    Some(())
}

fn take_file<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
    let size = fields.u64()?;
    fields.take(size)
}

fn value_of<'a>(line: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    let value = line.strip_prefix(key)?;
    (value.len() <= MAX_VALUE_SIZE).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(content: &str) -> Vec<u8> {
        [&(content.len() as u64).to_le_bytes(), content.as_bytes()].concat()
    }

    fn formats() -> Vec<u8> {
        let one = 1u32.to_le_bytes();
        [
            MAGIC,
            b"0.6\0\0\x08\0\x10\0\0header_page\0",
            &file("page"),
            b"header_event\0",
            &file("event"),
            &one,
            &file("name: function\nID: 1\n"),
            &one,
            b"sched\0",
            &one,
            &file("name: sched_switch\nID: 316\nformat:\n"),
        ]
        .concat()
    }

    #[test]
    fn a_tracepoint_is_named_after_its_system_unless_the_data_is_cut() {
        let data = formats();
        assert_eq!(tracepoints(&data).unwrap()[&316].name, "sched:sched_switch");
        assert_eq!(tracepoints(&data[..data.len() - 1]), None);
    }

    #[test]
    fn only_the_list_of_comms_is_cleared() {
        let with = |comms| {
            [
                &formats(),
                &b"\0\0\0\0\x02\0\0\0%s"[..],
                &file(comms),
                b"\0",
            ]
            .concat()
        };
        assert_eq!(without_comms(&with("7 db\n")), Some(with("\n\n\n\n\n")));
        assert_eq!(without_comms(&with("\n\n")), None);
    }
}
