//! Opens the events. As perf does, it settles for less where the kernel refuses what was asked for.

use super::event::{EventSpec, Rate, Sampling};
use crate::base::error::{Error, Result, cause};
use crate::base::id::Pid;
use crate::base::log;
use crate::proc::events::EventRings;
use crate::sys::perf_event::{Attr, EventScope, capability, setting};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

/// The size of each CPU's ring buffer, unless `-m` is given.
const BUFFER_BYTES: usize = 2 << 20;
/// The same for samples that each have a copy of the stack.
const BUFFER_BYTES_WITH_STACKS: usize = 16 << 20;
/// A buffer wakes its reader when it is a quarter full.
const WAKE_UP_DIVISOR: usize = 4;

/// To `perf_event_open`, this pid is the calling thread.
const THIS_THREAD: Pid = 0;

/// What to sample.
pub(super) enum Target {
    /// The programs that this thread starts.
    Workload,
    Threads(Vec<Pid>),
    Cgroups(Vec<OwnedFd>),
    Everyone,
}

impl Target {
    /// Whether the events are on CPUs and not on threads, which takes more privileges.
    fn is_system_wide(&self) -> bool {
        matches!(self, Self::Everyone | Self::Cgroups(_))
    }
}

/// An event that the kernel has accepted.
pub(super) struct OpenedEvent {
    pub attr: Attr,
    pub attr_in_file: Attr,
    pub ids: Vec<u64>,
}

pub(super) struct Sampler {
    pub events: EventRings,
    pub opened: Vec<OpenedEvent>,
    /// Whether the kernel can report the BPF programs that are loaded. It is assumed until the kernel refuses.
    has_bpf_records: bool,
}

impl Sampler {
    pub fn open(sampling: &Sampling, target: &Target) -> Result<Self> {
        let rate = allowed_rate(sampling.rate);
        let events = EventRings::new(buffer_bytes(sampling), Some(WAKE_UP_DIVISOR))
            .map_err(|error| refusal("to sample", target, &error))?;
        let mut sampler = Self {
            events,
            opened: Vec::new(),
            has_bpf_records: true,
        };
        for &wanted in &sampling.events {
            let opened = sampler.open_with_fallbacks(sampling, wanted, rate, target)?;
            if wanted.kernel && !opened.kernel {
                log::note(
                    "sampling user space only: sampling the kernel needs CAP_PERFMON, or kernel.perf_event_paranoid at 1 or less",
                );
            }
        }
        if !sampler.has_bpf_records {
            log::note(
                "before Linux 5.1, a BPF program that is loaded during the recording gets no name",
            );
        }
        Ok(sampler)
    }

    pub fn samples_kernel(&self) -> bool {
        self.opened
            .iter()
            .any(|event| event.attr.0.exclude_kernel() == 0)
    }

    /// Opens `event` or the nearest thing to it that the kernel accepts, and returns which that was.
    fn open_with_fallbacks(
        &mut self,
        sampling: &Sampling,
        mut event: EventSpec,
        rate: Rate,
        target: &Target,
    ) -> Result<EventSpec> {
        loop {
            let mut attr = sampling.attr(event, rate);
            // Only the first event reports mappings, so that each is recorded once.
            if self.opened.is_empty() {
                attr.track_mappings();
                // perf's unwinders want the data mappings of each file too.
                attr.0.set_mmap_data(u64::from(sampling.copies_stacks()));
                attr.0
                    .set_ksymbol(u64::from(event.kernel && self.has_bpf_records));
            }
            let error = match self.add(&mut attr, target) {
                Ok(ids) => {
                    self.opened.push(OpenedEvent {
                        attr,
                        attr_in_file: sampling.attr_in_file(attr),
                        ids,
                    });
                    return Ok(event);
                }
                Err(error) => error,
            };
            let may_leave_out_kernel = event.kernel && event.user && !target.is_system_wide();
            match error.raw_os_error() {
                Some(libc::EACCES | libc::EPERM) if may_leave_out_kernel => event.kernel = false,
                Some(libc::ENOENT | libc::ENXIO | libc::EOPNOTSUPP) if event.name == "cycles" => {
                    log::note("this machine has no cycles event, so cpu-clock is used");
                    event = event.as_cpu_clock();
                }
                Some(libc::EINVAL) if attr.0.ksymbol() == 1 => self.has_bpf_records = false,
                _ => {
                    let what = format!("the event {}", event.name);
                    return Err(refusal(&what, target, &error));
                }
            }
        }
    }

    /// Opens an event, and returns its IDs.
    fn add(&mut self, attr: &mut Attr, target: &Target) -> io::Result<Vec<u64>> {
        match target {
            Target::Workload => {
                attr.start_at_exec();
                self.events.follow(*attr, [THIS_THREAD])
            }
            Target::Threads(threads) => self.events.follow(*attr, threads.iter().copied()),
            Target::Cgroups(directories) => self.add_to_cgroups(*attr, directories),
            Target::Everyone => self.events.add(*attr, EventScope::Everyone),
        }
    }

    /// A process that an engine starts in a container has mapped its files before it joins the cgroup. So the samples
    /// come from the cgroups, but the mappings from the whole machine.
    fn add_to_cgroups(&mut self, attr: Attr, directories: &[OwnedFd]) -> io::Result<Vec<u64>> {
        let (samples, mappings) = attr.split();
        let mut ids = Vec::new();
        for directory in directories {
            ids.extend(
                self.events
                    .add(samples, EventScope::Cgroup(directory.as_fd()))?,
            );
        }
        if let Some(mappings) = mappings {
            ids.extend(self.events.add(mappings, EventScope::Everyone)?);
        }
        Ok(ids)
    }
}

/// Lowers a frequency that is above the kernel's limit.
fn allowed_rate(rate: Rate) -> Rate {
    if let Rate::Hertz(wanted) = rate
        && let Some(most) = setting("perf_event_max_sample_rate")
        && wanted > most as u64
    {
        log::warn(format!(
            "sampling at {most} Hz, the most that kernel.perf_event_max_sample_rate allows"
        ));
        return Rate::Hertz(most as u64);
    }
    rate
}

fn buffer_bytes(sampling: &Sampling) -> usize {
    match sampling.buffer_pages {
        Some(pages) => pages.saturating_mul(rustix::param::page_size()),
        None if sampling.copies_stacks() => BUFFER_BYTES_WITH_STACKS,
        None => BUFFER_BYTES,
    }
}

/// The error for a failed `perf_event_open`, with what would make it succeed.
fn refusal(what: &str, target: &Target, error: &io::Error) -> Error {
    let paranoid = match setting("perf_event_paranoid") {
        Some(level) => level.to_string(),
        None => "unknown".into(),
    };
    let needed = capability();
    let help = match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) if target.is_system_wide() => format!(
            "this needs {needed}, or kernel.perf_event_paranoid at 0 or less (it is {paranoid})"
        ),
        Some(libc::EACCES | libc::EPERM) => format!(
            "this needs {needed}, or your own process and kernel.perf_event_paranoid at 2 or less, and at 1 or less for :k \
             (it is {paranoid}); in a container, seccomp must allow perf_event_open"
        ),
        Some(libc::ENOSYS | libc::ENODEV) => {
            "this kernel has no perf events; for a gVisor guest, record from the host".into()
        }
        Some(libc::EMFILE) => {
            "raise `ulimit -n`: each thread needs a descriptor for each CPU".into()
        }
        _ => {
            "this machine may lack the event, as virtual machines often do; try -e cpu-clock".into()
        }
    };
    Error::new(format!("the kernel refuses {what}: {}", cause(error))).help(help)
}
