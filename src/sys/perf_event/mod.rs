//! Receives events from the kernel through `perf_event_open`.
//!
//! An [`Attr`] describes an event, and opens it for a [`EventScope`]. The kernel writes the event's records to a [`Ring`], and
//! [`wait`] sleeps until there are some. `host` reads what this machine has and allows.

mod attr;
mod host;
mod ring;

pub(crate) use attr::{Attr, EventScope, enable, id, lost};
pub(crate) use host::{capability, online_cpus, setting};
pub(crate) use perf_event_open_sys::bindings as sys;
pub(crate) use ring::{Ring, wait};
