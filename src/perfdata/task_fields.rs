//! The fields with which a tracepoint names tasks, such as `next_comm` and `next_pid` in `sched_switch`.
//!
//! Their pids are those of the first pid namespace, whereas a sample's own pid is as perf's namespace numbers it.

use super::fields::Fields;
use std::ops::Range;

/// The offset of `common_pid` in every tracepoint's data. That is the task that was running.
pub(crate) const RUNNING_TASK: usize = 4;

/// What stands for a comm that is left out. It fits wherever a comm did.
const NO_COMM: u8 = b'-';

/// Where a tracepoint's data has the pid and the comm of one task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TaskFields {
    pid: usize,
    comm: CommField,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum CommField {
    /// The string is at these offsets.
    Inline(Range<usize>),
    /// The string's offset and size, of 16 bits each, are at this offset.
    Indirect(usize),
}

impl TaskFields {
    pub fn pid(&self, data: &[u8]) -> Option<u32> {
        Fields(data).at(self.pid).u32()
    }

    /// Gives the task the pid 0, as the kernel does for one that is outside perf's pid namespace, and no comm.
    pub fn clear(&self, data: &mut [u8]) -> Option<()> {
        data.get_mut(self.pid..self.pid + 4)?.fill(0);
        let range = match &self.comm {
            CommField::Inline(range) => range.clone(),
            CommField::Indirect(offset) => {
                let mut location = Fields(data).at(*offset);
                let start = usize::from(location.u16()?);
                start..start + usize::from(location.u16()?)
            }
        };
        let comm = data.get_mut(range)?;
        comm.fill(0);
        if let [first, _, ..] = comm {
            *first = NO_COMM;
        }
        Some(())
    }
}

/// One line of a format, such as `field:char comm[16]; offset:8; size:16; signed:0;`.
struct Field<'a> {
    name: &'a str,
    is_indirect: bool,
    offset: usize,
    size: usize,
}

impl<'a> Field<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut parts = line.split(';').map(str::trim);
        let declaration = parts.next()?.strip_prefix("field:")?;
        let offset: u16 = parts.next()?.strip_prefix("offset:")?.parse().ok()?;
        let size: u16 = parts.next()?.strip_prefix("size:")?.parse().ok()?;
        let (_, declarator) = declaration.rsplit_once(' ')?;
        Some(Self {
            name: declarator.split('[').next()?,
            is_indirect: declaration.starts_with("__data_loc"),
            offset: offset.into(),
            size: size.into(),
        })
    }

    fn as_comm(&self) -> CommField {
        if self.is_indirect {
            CommField::Indirect(self.offset)
        } else {
            CommField::Inline(self.offset..self.offset + self.size)
        }
    }
}

/// The tasks that a tracepoint's data names. `format` is the text of its format file.
pub(super) fn task_fields(format: &[u8]) -> Vec<TaskFields> {
    let format = String::from_utf8_lossy(format);
    let fields: Vec<_> = format.lines().filter_map(Field::parse).collect();

    let mut tasks = Vec::new();
    for comm in &fields {
        let Some(prefix) = comm.name.strip_suffix("comm") else {
            continue;
        };
        let pid_name = format!("{prefix}pid");
        if let Some(pid) = fields.iter().find(|field| field.name == pid_name) {
            tasks.push(TaskFields {
                pid: pid.offset,
                comm: comm.as_comm(),
            });
        }
    }
    tasks
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: &[u8] = b"name: handover\nID: 7\nformat:\n\
        \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n\
        \tfield:char prev_comm[4];\toffset:8;\tsize:4;\tsigned:0;\n\
        \tfield:pid_t prev_pid;\toffset:12;\tsize:4;\tsigned:1;\n\
        \tfield:__data_loc char[] comm;\toffset:16;\tsize:4;\tsigned:0;\n\
        \tfield:pid_t pid;\toffset:20;\tsize:4;\tsigned:1;\n\n\
        print fmt: \"\"\n\xff";

    #[test]
    fn a_task_is_cleared_wherever_its_comm_is() {
        let tasks = task_fields(FORMAT);
        let mut data = *b"....\x01\0\0\0abc\0\x02\0\0\0\x18\0\x03\0\x03\0\0\0de\0.";
        assert_eq!(tasks[0].pid(&data), Some(2));
        assert_eq!(tasks[1].pid(&data), Some(3));
        for task in &tasks {
            task.clear(&mut data).unwrap();
        }
        assert_eq!(
            &data,
            b"....\x01\0\0\0-\0\0\0\0\0\0\0\x18\0\x03\0\0\0\0\0-\0\0."
        );
    }
}
