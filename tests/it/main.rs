//! The program as its users run it, against real perf, runc and gVisor.

mod agreement;
mod compatibility;
mod debuginfod;
mod differential;
mod durability;
mod engines;
mod evidence;
mod gvisor;
mod hidden;
mod identity;
mod jit;
mod jvm;
mod manual;
mod map;
mod profiler;
mod recordings;
mod runtimes;
mod scoreboard;
mod slices;
mod stacks;
mod store;
mod support;
mod symbols;
mod watch;
mod wrapper;
