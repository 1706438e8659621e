//! The operating system's sharp edges, and the only `unsafe` code.
#![allow(unsafe_code)]

pub(crate) mod atomic;
pub(crate) mod bpf;
pub(crate) mod clock;
pub(crate) mod deadline;
pub(crate) mod fs;
pub(crate) mod held;
pub(crate) mod namespace;
pub(crate) mod perf_event;
pub(crate) mod process;
pub(crate) mod query;
pub(crate) mod scratch;
