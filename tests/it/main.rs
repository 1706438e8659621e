//! The program as its users run it, against real perf, runc and gVisor.

mod differential;
mod gvisor;
mod hidden;
mod identity;
mod manual;
mod map;
mod profiler;
mod recordings;
mod store;
mod support;
mod symbols;
mod watch;
mod wrapper;
