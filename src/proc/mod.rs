//! Live processes, containers and sandboxes, as /proc and the engines' files show them. No daemon is asked.
//!
//! - [`procfs::Proc`] is a mounted /proc, and a [`Process`] is one live process in it.
//! - [`container`] says which container a process is in, from what the engines have on disk.
//! - [`gvisor::Sandbox`] is the group of host processes that make up a gVisor sandbox.
//! - [`select::Selector`] turns `--pid`, `--container`, `--cgroup` and the like into processes.
//! - [`events::EventRings`] receives the kernel's records about processes as they happen.
//! - [`boot`] and [`modules`] describe the running kernel.

mod arguments;
pub(crate) mod boot;
pub(crate) mod cgroup;
pub(crate) mod container;
mod container_index;
mod descriptors;
mod engines;
pub(crate) mod events;
mod family;
pub(crate) mod gvisor;
pub(crate) mod modules;
mod podman;
mod process;
pub(crate) mod procfs;
pub(crate) mod select;
mod stat;
pub(crate) mod wanted;

pub(crate) use process::Process;
