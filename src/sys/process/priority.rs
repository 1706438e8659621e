//! Gets a thread ahead of busy ones, for work that must be done while a process lives.

use crate::base::limits;
use crate::sys::deadline;
use rustix::process::{getpriority_process, setpriority_process};
use std::marker::PhantomData;

const RAISED_NICE: i32 = -10;
const SHORT_SLICE_NANOS: u64 = 100_000;
/// What `sched_setattr` takes for the usual time slice.
const DEFAULT_SLICE: u64 = 0;

/// While this lives, the thread that made it gets ahead of busy ones, as far as we may. So does the helper that makes
/// its blocking calls. Other threads and programs that it starts, such as perf and the workload, do not inherit that.
pub(crate) struct RaisedPriority {
    /// The thread's nice value from before, if its priority was raised.
    original_nice: Option<i32>,
    /// It must be dropped by the same thread.
    _thread: PhantomData<*const ()>,
}

impl RaisedPriority {
    pub fn new() -> Self {
        // A negative value is the user's own way to get ahead, and is meant for perf too.
        let original_nice = match getpriority_process(None) {
            Ok(nice) if nice >= 0 && keep_priority_from_children() => Some(nice),
            _ => None,
        };
        if let Some(nice) = original_nice {
            // Any other value than 0 was the user's choice.
            let raised = if nice == 0 { RAISED_NICE } else { nice };
            set_with_helper(nice, raised, SHORT_SLICE_NANOS);
        }
        Self {
            original_nice,
            _thread: PhantomData,
        }
    }
}

impl Drop for RaisedPriority {
    fn drop(&mut self) {
        if let Some(nice) = self.original_nice {
            set_with_helper(nice, nice, DEFAULT_SLICE);
        }
    }
}

/// Says whether it did. A thread with another policy than the usual one is left as the user has set it.
fn keep_priority_from_children() -> bool {
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    let static_priority: libc::c_int = 0;
    // SAFETY: the first call takes no pointer, and the second reads a `sched_param`, which to the kernel is one int.
    unsafe {
        let current = libc::syscall(libc::SYS_sched_getscheduler, 0) as i32;
        current | libc::SCHED_RESET_ON_FORK == policy
            && libc::syscall(
                libc::SYS_sched_setscheduler,
                0,
                policy,
                &raw const static_priority,
            ) == 0
    }
}

fn set_with_helper(original_nice: i32, nice: i32, slice_nanos: u64) {
    let set = move || {
        // The slice needs no privilege, so it is set by itself, with a nice value that needs none either.
        request_slice(original_nice, slice_nanos);
        Ok(setpriority_process(None, nice)?)
    };
    _ = set();
    _ = deadline::within(limits::ANSWER_TIME, set);
}

/// From Linux 6.12 anyone may ask for a short time slice, and so to run soon after waking.
fn request_slice(nice: i32, nanos: u64) {
    let wanted = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: 0,
        sched_flags: libc::SCHED_FLAG_KEEP_POLICY as u64,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: nanos,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel reads as many bytes as the struct says that it has.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) };
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    fn own_nice() -> i32 {
        getpriority_process(None).unwrap()
    }

    #[test]
    fn a_raised_priority_is_the_helper_s_too_but_no_child_s_and_it_ends() {
        let before = own_nice();
        let helper_s_nice = || deadline::within(limits::ANSWER_TIME, || Ok(own_nice())).unwrap();
        let raised = RaisedPriority::new();
        assert_eq!(helper_s_nice(), own_nice());
        let child = Command::new("nice").output().unwrap();
        assert_eq!(child.stdout, format!("{before}\n").as_bytes());
        drop(raised);
        assert_eq!([own_nice(), helper_s_nice()], [before; 2]);
    }
}
