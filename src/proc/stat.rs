//! The fields of /proc/PID/stat that we use.

use crate::base::text::Name;

// The numbers of the fields, as in proc_pid_stat(5).
const STATE: usize = 3;
const PARENT: usize = 4;
const FLAGS: usize = 9;
const MINOR_FAULTS: usize = 10;
const START_TIME: usize = 22;
const VIRTUAL_SIZE: usize = 23;
const START_OF_STACK: usize = 28;

pub(super) struct Stat {
    pub comm: Name,
    pub exited: bool,
    /// The parent's pid, as the same /proc numbers it.
    pub parent: u32,
    pub is_kernel_thread: bool,
    /// Whether it has run no program since its fork.
    pub is_forked_without_exec: bool,
    /// Clock ticks since boot.
    pub start: u64,
    pub virtual_size: u64,
    pub page_faults: u64,
    /// The address at which its stack starts, or 0 if that is hidden.
    pub stack: u64,
}

impl Stat {
    pub fn parse(text: &[u8]) -> Option<Self> {
        // The comm may hold anything, parentheses included.
        let open = memchr::memchr(b'(', text)?;
        let close = memchr::memrchr(b')', text)?;
        let after_comm = str::from_utf8(&text[close + 1..]).ok()?;
        let fields: Vec<_> = after_comm.split_whitespace().collect();
        let flags = number(&fields, FLAGS)?;
        Some(Self {
            comm: Name::new(text.get(open + 1..close)?),
            exited: matches!(*fields.first()?, "Z" | "X"),
            parent: number(&fields, PARENT)? as u32,
            is_kernel_thread: flags & libc::PF_KTHREAD as u64 != 0,
            is_forked_without_exec: flags & libc::PF_FORKNOEXEC as u64 != 0,
            start: number(&fields, START_TIME)?,
            virtual_size: number(&fields, VIRTUAL_SIZE)?,
            page_faults: number(&fields, MINOR_FAULTS)?,
            stack: number(&fields, START_OF_STACK).unwrap_or(0),
        })
    }
}

/// `fields` begin with the state.
fn number(fields: &[&str], field: usize) -> Option<u64> {
    fields.get(field - STATE)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comm_may_look_like_the_fields_after_it() {
        let line = b"7 (a) Z (b) S 4 5 6 7 8 2097216 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28";
        let stat = Stat::parse(line).unwrap();
        assert_eq!(stat.comm.to_string(), "a) Z (b");
        assert!(!stat.exited && stat.is_kernel_thread && stat.is_forked_without_exec);
        assert_eq!(stat.parent, 4);
        assert_eq!(
            [stat.page_faults, stat.start, stat.virtual_size, stat.stack],
            [10, 22, 23, 28]
        );
        assert!(Stat::parse(b"7 )a( S 4").is_none());
    }
}
