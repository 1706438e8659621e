//! The program as its users run it, against real perf, runc and gVisor.
//!
//! Each module tests one topic. `support` has what they share, and begins with an example of a test.

mod agreement;
mod cache;
mod carried;
mod chains;
mod compatibility;
mod debuginfod;
mod differential;
mod durability;
mod engines;
mod evidence;
mod flat_costs;
mod go_lines;
mod gvisor;
mod hidden;
mod identity;
mod images;
mod jit;
mod jit_family;
mod jvm;
mod layout;
mod manual;
mod map;
mod map_harm;
mod node;
mod overnight;
mod packages;
mod profiler;
mod proof;
mod random;
mod real_runtimes;
mod recordings;
mod runtimes;
mod scoreboard;
mod selection;
mod shipped;
mod slices;
mod stacks;
mod store;
mod support;
mod symbols;
mod top;
mod watch;
mod wrapper;
