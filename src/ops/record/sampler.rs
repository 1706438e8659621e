//! The events to sample, and opening them.

use crate::error::{Error, Result, cause};
use crate::id::Pid;
use crate::log;
use crate::perfdata::attr::{GENERIC, field::*};
use crate::process::events::Events;
use crate::sys::perf_event::{Attr, Scope, capability, setting};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallGraph {
    FramePointers,
    /// Copies this many bytes of the stack, for `report` to unwind.
    Dwarf(u32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rate {
    Hertz(u64),
    /// One sample in this many events.
    Period(u64),
}

#[derive(Clone, Debug)]
pub(crate) struct EventSpec {
    name: &'static str,
    kind: u32,
    config: u64,
    user: bool,
    kernel: bool,
}

impl std::str::FromStr for EventSpec {
    type Err = String;
    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (name, modifiers) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
        let Some(&(kind, config, names)) =
            GENERIC.iter().find(|generic| generic.2.iter().any(|known| known.eq_ignore_ascii_case(name)))
        else {
            let known: Vec<_> = GENERIC.iter().map(|generic| generic.2[0]).collect();
            return Err(format!("the events are {}; for any other, use `perfmap-gen perf record`", known.join(", ")));
        };
        if !modifiers.chars().all(|letter| matches!(letter, 'u' | 'k')) {
            return Err("the modifiers are :u (user space) and :k (kernel)".into());
        }
        let wants = |letter| modifiers.is_empty() || modifiers.contains(letter);
        Ok(Self { name: names[0], kind, config, user: wants('u'), kernel: wants('k') })
    }
}

/// Whom to sample.
pub(super) enum Target {
    /// The programs that this thread starts.
    Children,
    Threads(Vec<Pid>),
    Cgroups(Vec<OwnedFd>),
    Everyone,
}

pub(super) struct Sampler {
    pub events: Events,
    /// Each event as it was opened, with its IDs.
    pub opened: Vec<(Attr, Vec<u64>)>,
}

fn attr(spec: &EventSpec, rate: Rate, call_graph: Option<CallGraph>, fields: u64) -> Attr {
    // BP, SP and IP are all that unwinding needs, but perf's unwinders ask for the others too.
    const REGISTERS: u64 = if cfg!(target_arch = "aarch64") { (1 << 33) - 1 } else { 0xff_0fff };
    let mut attr = Attr::new(spec.kind, spec.config);
    attr.0.set_disabled(1);
    attr.0.set_exclude_user(u64::from(!spec.user));
    attr.0.set_exclude_kernel(u64::from(!spec.kernel));
    // Newer kernels refuse the kernel's part of a call chain separately.
    attr.0.set_exclude_callchain_kernel(u64::from(!spec.kernel));
    attr.0.set_exclude_hv(u64::from(!spec.kernel || !spec.user));
    attr.0.sample_type = IP | TID | TIME | fields | if call_graph.is_some() { CALLCHAIN } else { 0 };
    let (Rate::Hertz(value) | Rate::Period(value)) = rate;
    attr.0.sample_period = value;
    if matches!(rate, Rate::Hertz(_)) {
        attr.0.set_freq(1);
        attr.0.sample_type |= PERIOD;
    }
    if let Some(CallGraph::Dwarf(size)) = call_graph {
        attr.0.sample_type |= REGS_USER | STACK_USER;
        (attr.0.sample_regs_user, attr.0.sample_stack_user) = (REGISTERS, size);
        attr.0.set_exclude_callchain_user(1);
    } else if call_graph.is_some() && cfg!(target_arch = "aarch64") {
        // A leaf function's caller is only in the link register.
        (attr.0.sample_type, attr.0.sample_regs_user) = (attr.0.sample_type | REGS_USER, 1 << 30);
    }
    attr
}

fn refusal(what: &str, target: &Target, error: &io::Error) -> Error {
    let paranoid = setting("perf_event_paranoid").map_or("unknown".into(), |level| level.to_string());
    let needed = capability();
    let help = match (error.raw_os_error(), target) {
        (Some(libc::EACCES | libc::EPERM), Target::Everyone | Target::Cgroups(_)) => {
            format!("this needs {needed}, or kernel.perf_event_paranoid at 0 or less (it is {paranoid})")
        }
        (Some(libc::EACCES | libc::EPERM), _) => format!(
            "this needs {needed}, or your own process and kernel.perf_event_paranoid at 2 or less, and at 1 or less for :k \
             (it is {paranoid}); in a container, seccomp must allow perf_event_open"
        ),
        (Some(libc::ENOSYS | libc::ENODEV), _) => {
            "this kernel has no perf events; for a gVisor guest, record from the host".into()
        }
        (Some(libc::EMFILE), _) => "raise `ulimit -n`: each thread needs a descriptor for each CPU".into(),
        _ => "this machine may lack the event, as virtual machines often do; try -e cpu-clock".into(),
    };
    Error::new(format!("the kernel refuses {what}: {}", cause(error))).help(help)
}

impl Sampler {
    pub fn open(
        specs: &[EventSpec],
        mut rate: Rate,
        call_graph: Option<CallGraph>,
        target: &Target,
        pages: Option<usize>,
    ) -> Result<Self> {
        if let (Rate::Hertz(wanted), Some(most)) = (rate, setting("perf_event_max_sample_rate"))
            && wanted > most as u64
        {
            log::warn(format!("sampling at {most} Hz, the most that kernel.perf_event_max_sample_rate allows"));
            rate = Rate::Hertz(most as u64);
        }
        let usual = if matches!(call_graph, Some(CallGraph::Dwarf(_))) { 16 << 20 } else { 2 << 20 };
        let size = pages.map_or(usual, |pages| pages.saturating_mul(rustix::param::page_size()));
        let events = Events::new(size, Some(4)).map_err(|error| refusal("to sample", target, &error))?;
        let mut sampler = Self { events, opened: Vec::new() };
        let fields = if specs.len() > 1 { IDENTIFIER } else { 0 };
        let mut has_bpf_records = true;
        for mut spec in specs.iter().cloned() {
            loop {
                let mut attr = attr(&spec, rate, call_graph, fields);
                if sampler.opened.is_empty() {
                    attr.track_mappings();
                    // perf's unwinders want the data mappings of each file too.
                    attr.0.set_mmap_data(u64::from(matches!(call_graph, Some(CallGraph::Dwarf(_)))));
                    attr.0.set_ksymbol(u64::from(spec.kernel && has_bpf_records));
                }
                match sampler.add(attr, target).map_err(|error| (error.raw_os_error().unwrap_or(0), error)) {
                    Ok(()) => break,
                    Err((libc::EACCES | libc::EPERM, _))
                        if spec.kernel && spec.user && !matches!(target, Target::Everyone | Target::Cgroups(_)) =>
                    {
                        spec.kernel = false
                    }
                    Err((libc::ENOENT | libc::ENXIO | libc::EOPNOTSUPP, _)) if spec.name == "cycles" => {
                        log::note("this machine has no cycles event, so cpu-clock is used");
                        spec = EventSpec { name: "cpu-clock", kind: 1, config: 0, ..spec };
                    }
                    Err((libc::EINVAL, _)) if attr.0.ksymbol() == 1 => has_bpf_records = false,
                    Err((_, error)) => return Err(refusal(&format!("the event {}", spec.name), target, &error)),
                }
            }
            if !spec.kernel && specs[sampler.opened.len() - 1].kernel {
                log::note(
                    "sampling user space only: the kernel needs CAP_PERFMON, or kernel.perf_event_paranoid at 1 or less",
                );
            }
        }
        if !has_bpf_records {
            log::note("before Linux 5.1, a BPF program that is loaded during the recording gets no name");
        }
        Ok(sampler)
    }

    fn add(&mut self, mut attr: Attr, target: &Target) -> io::Result<()> {
        let ids = match target {
            Target::Children => {
                attr.start_at_exec();
                self.events.follow(attr, [0])?
            }
            Target::Threads(threads) => self.events.follow(attr, threads.iter().copied())?,
            Target::Cgroups(folders) => {
                // A process that an engine starts into a container has mapped its files before it joins the cgroup.
                let (samples, mappings) = attr.split();
                let sampled = folders.iter().map(|folder| (samples, Scope::Cgroup(folder.as_fd())));
                let all = sampled.chain(mappings.map(|mappings| (mappings, Scope::Everyone)));
                all.map(|(attr, scope)| self.events.add(attr, scope)).collect::<io::Result<Vec<_>>>()?.concat()
            }
            Target::Everyone => self.events.add(attr, Scope::Everyone)?,
        };
        self.opened.push((attr, ids));
        Ok(())
    }
}
