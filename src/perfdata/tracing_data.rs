//! The names of tracepoints, from the files that perf copies out of tracefs into a recording.

use super::fields::Fields;
use crate::base::text::{lines, printable};
use rustc_hash::FxHashMap;

const MAGIC: &[u8] = b"\x17\x08\x44tracing";
/// No real name or ID is this long.
const MAX_VALUE_SIZE: usize = 255;

/// `SYSTEM:NAME` for the ID of each tracepoint. `None` if any of the data is damaged.
pub(super) fn tracepoint_names(data: &[u8]) -> Option<FxHashMap<u64, String>> {
    let mut fields = Fields(data.strip_prefix(MAGIC)?);
    skip_to_systems(&mut fields)?;
    let mut names = FxHashMap::default();
    let system_count = fields.u32()?;
    for _ in 0..system_count {
        let system = fields.c_string()?;
        if system.len() > MAX_VALUE_SIZE {
            return None;
        }
        let tracepoint_count = fields.u32()?;
        for _ in 0..tracepoint_count {
            let mut format = lines(take_file(&mut fields)?);
            let name = value_of(format.next()?, b"name: ")?;
            let id = value_of(format.next()?, b"ID: ")?;
            let id = printable(id).parse().ok()?;
            names.insert(id, format!("{}:{}", printable(system), printable(name)));
        }
    }
    Some(names)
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

    #[test]
    fn a_tracepoint_is_named_after_its_system_unless_the_data_is_cut() {
        let one = 1u32.to_le_bytes();
        let data = [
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
        .concat();
        let names = Vec::from_iter(tracepoint_names(&data).unwrap());
        assert_eq!(names, [(316, "sched:sched_switch".to_owned())]);
        assert_eq!(tracepoint_names(&data[..data.len() - 1]), None);
    }
}
