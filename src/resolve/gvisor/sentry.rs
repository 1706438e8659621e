//! Notices a recording that has a sentry and none of its guests, as `perf record -p SENTRY` makes.

use super::STUB_COMM;
use crate::base::error::Error;
use crate::base::id::Pid;
use crate::base::log;
use crate::base::mapping::Backing;
use crate::perfdata::recording::timeline::{AddressSpace, LATEST, Timeline};
use crate::resolve::Resolver;
use memchr::memmem;

/// What newer sentries are called on the host. Older ones are called as their stubs are.
const SENTRY_COMM: &[u8] = b"gvisor_sentry";

impl Resolver<'_> {
    /// Warns if this is such a recording. It goes by the records alone, so it needs no snapshot.
    pub fn warn_of_missing_guests(&self) {
        let Some(pid) = sentry_without_guests(self.timeline()) else {
            return;
        };
        let warning = Error::new(format!(
            "the recording has gVisor's sentry (pid {pid}) but none of its guests, which run in other processes"
        ));
        log::warn_error(&warning.help(format!(
            "record the whole sandbox with `perfmap-gen perf record -p {pid}`, or select it with --container"
        )));
    }
}

fn sentry_without_guests(timeline: &Timeline) -> Option<Pid> {
    // Every guest has its vDSO in the pool.
    if timeline.spaces().any(|space| space.has_pool) {
        return None;
    }
    let sentry = timeline.spaces().find(|space| is_sentry(timeline, space))?;
    Some(sentry.pid)
}

/// A sentry runs gVisor's program, as a gofer does. But only a sentry has a copy of the stubs' code, in anonymous
/// memory. On the platforms without stubs it has none, and there no recording could have the guests.
fn is_sentry(timeline: &Timeline, space: &AddressSpace) -> bool {
    let (Some(comm), _) = timeline.comm(space.pid, LATEST) else {
        return false;
    };
    if **comm != *STUB_COMM && **comm != *SENTRY_COMM {
        return false;
    }
    let mut runs_gvisor = false;
    let mut has_stub_code = false;
    for &id in &space.maps {
        let record = &timeline.map(id).record;
        match record.backing() {
            Backing::File => runs_gvisor |= is_gvisor_s_program(&record.name.base()),
            Backing::Anonymous => has_stub_code = true,
            _ => {}
        }
    }
    runs_gvisor && has_stub_code
}

fn is_gvisor_s_program(name: &[u8]) -> bool {
    memmem::find(name, b"runsc").is_some() || memmem::find(name, b"gvisor").is_some()
}
