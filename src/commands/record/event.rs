//! What the user asks to sample, and the `perf_event_attr` that says so to the kernel.

use crate::perfdata::attr::GENERIC;
use crate::perfdata::attr::field::{
    CALLCHAIN, IDENTIFIER, IP, PERIOD, REGS_USER, STACK_USER, TID, TIME,
};
use crate::sys::perf_event::Attr;
use perf_event_open_sys::bindings::{PERF_COUNT_SW_CPU_CLOCK, PERF_TYPE_SOFTWARE};
use std::str::FromStr;

/// The registers that are copied with the stack. Unwinding needs only BP, SP and IP, but perf's unwinders ask for the
/// others too.
const UNWIND_REGISTERS: u64 = if cfg!(target_arch = "aarch64") {
    (1 << 33) - 1
} else {
    0xff_0fff
};

/// The bits for BP, SP and IP in a mask of x86 registers.
const X86_FRAME_REGISTERS: u64 = 0b111 << 6;
/// How much of the stack comes with a call chain on x86. It is enough for the frames of most functions that call nothing.
const STACK_TOP_BYTES: u32 = 512;

/// The bit for x30 in a mask of AArch64 registers.
const AARCH64_LINK_REGISTER: u64 = 1 << 30;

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

/// One event of `-e`, such as `cycles:u`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EventSpec {
    pub(super) name: &'static str,
    kind: u32,
    config: u64,
    pub(super) user: bool,
    pub(super) kernel: bool,
}

impl EventSpec {
    /// `cpu-clock`, which every machine has, with the modifiers of this event.
    pub(super) fn as_cpu_clock(self) -> Self {
        Self {
            name: "cpu-clock",
            kind: PERF_TYPE_SOFTWARE,
            config: PERF_COUNT_SW_CPU_CLOCK.into(),
            ..self
        }
    }
}

impl FromStr for EventSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (name, modifiers) = text.split_once(':').unwrap_or((text, ""));
        let Some(mut event) = generic_event(name) else {
            let known: Vec<_> = GENERIC.iter().map(|(_, _, names)| names[0]).collect();
            return Err(format!(
                "the events are {}; for any other, use `perfmap-gen perf record`",
                known.join(", ")
            ));
        };
        if !modifiers.chars().all(|letter| matches!(letter, 'u' | 'k')) {
            return Err("the modifiers are :u (user space) and :k (kernel)".into());
        }
        if !modifiers.is_empty() {
            event.user = modifiers.contains('u');
            event.kernel = modifiers.contains('k');
        }
        Ok(event)
    }
}

/// The hardware or software event that perf knows by this name, in both user space and the kernel.
fn generic_event(name: &str) -> Option<EventSpec> {
    for (kind, config, names) in GENERIC {
        if names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            return Some(EventSpec {
                name: names[0],
                kind,
                config,
                user: true,
                kernel: true,
            });
        }
    }
    None
}

/// The events to sample, and how.
pub(crate) struct Sampling {
    pub events: Vec<EventSpec>,
    pub rate: Rate,
    pub call_graph: Option<CallGraph>,
    /// The size of each CPU's ring buffer.
    pub buffer_pages: Option<usize>,
}

impl Sampling {
    pub(super) fn copies_stacks(&self) -> bool {
        matches!(self.call_graph, Some(CallGraph::Dwarf(_)))
    }

    /// Whether each sample comes with the top of its stack, which is not for the file.
    pub(super) fn takes_stack_tops(&self) -> bool {
        self.call_graph == Some(CallGraph::FramePointers) && cfg!(target_arch = "x86_64")
    }

    /// The attributes for sampling `event` at `rate`, which may be what the kernel allows and not what was asked for.
    pub(super) fn attr(&self, event: EventSpec, rate: Rate) -> Attr {
        let mut attr = Attr::new(event.kind, event.config);
        let raw = &mut attr.0;
        raw.set_disabled(1);
        raw.set_exclude_user(u64::from(!event.user));
        raw.set_exclude_kernel(u64::from(!event.kernel));
        // Newer kernels refuse the kernel's part of a call chain separately.
        raw.set_exclude_callchain_kernel(u64::from(!event.kernel));
        raw.set_exclude_hv(u64::from(!event.kernel || !event.user));

        raw.sample_type = IP | TID | TIME;
        if self.events.len() > 1 {
            raw.sample_type |= IDENTIFIER;
        }
        match rate {
            Rate::Period(period) => raw.sample_period = period,
            Rate::Hertz(frequency) => {
                // The frequency and the period share one field.
                raw.sample_period = frequency;
                raw.set_freq(1);
                raw.sample_type |= PERIOD;
            }
        }
        match self.call_graph {
            None => {}
            Some(CallGraph::FramePointers) => {
                raw.sample_type |= CALLCHAIN;
                if self.takes_stack_tops() {
                    raw.sample_type |= REGS_USER | STACK_USER;
                    raw.sample_regs_user = X86_FRAME_REGISTERS;
                    raw.sample_stack_user = STACK_TOP_BYTES;
                } else if cfg!(target_arch = "aarch64") {
                    // A leaf function's caller is only in the link register.
                    raw.sample_type |= REGS_USER;
                    raw.sample_regs_user = AARCH64_LINK_REGISTER;
                }
            }
            Some(CallGraph::Dwarf(stack_bytes)) => {
                raw.sample_type |= CALLCHAIN | REGS_USER | STACK_USER;
                raw.sample_regs_user = UNWIND_REGISTERS;
                raw.sample_stack_user = stack_bytes;
                raw.set_exclude_callchain_user(1);
            }
        }
        attr
    }

    /// The attributes that describe the samples in the file, for those that the kernel was given.
    pub(super) fn attr_in_file(&self, mut attr: Attr) -> Attr {
        if self.takes_stack_tops() {
            attr.0.sample_type &= !(REGS_USER | STACK_USER);
            attr.0.sample_regs_user = 0;
            attr.0.sample_stack_user = 0;
        }
        attr
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modifiers_choose_user_space_or_the_kernel() {
        for (text, expected) in [
            ("cycles", Some(("cycles", true, true))),
            (" CPU-Cycles:u ", Some(("cycles", true, false))),
            ("cs:k", Some(("context-switches", false, true))),
            ("cpu-clock:ku", Some(("cpu-clock", true, true))),
            ("cycles:p", None),
            ("sched:sched_switch", None),
        ] {
            let event = EventSpec::from_str(text).ok();
            let found = event.map(|event| (event.name, event.user, event.kernel));
            assert_eq!(found, expected, "{text}");
        }
    }

    #[test]
    fn a_sample_has_only_the_fields_that_are_needed() {
        let event = EventSpec::from_str("cycles").unwrap();
        let dwarf = Some(CallGraph::Dwarf(64));
        for (event_count, rate, call_graph, extra_fields) in [
            (1, Rate::Period(9), None, 0),
            (1, Rate::Hertz(9), None, PERIOD),
            (2, Rate::Period(9), None, IDENTIFIER),
            (
                1,
                Rate::Period(9),
                dwarf,
                CALLCHAIN | REGS_USER | STACK_USER,
            ),
        ] {
            let sampling = Sampling {
                events: vec![event; event_count],
                rate,
                call_graph,
                buffer_pages: None,
            };
            let attr = sampling.attr(event, rate).0;
            assert_eq!(attr.sample_type, IP | TID | TIME | extra_fields);
        }
    }
}
