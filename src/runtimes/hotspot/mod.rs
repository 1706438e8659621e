//! Names the JVM's compiled code by reading HotSpot's code cache from its memory, with no help from the JVM.
//!
//! `libjvm.so` exports tables that describe its own structures, which `tables` and `layout` read.
//! With that layout, a [`Walker`] goes through the code cache from time to time, and writes a log of our own that says
//! what changed from each walk to the next. `changes` turns that log into a layer, and `spelling` formats its names.

mod changes;
mod layout;
mod spelling;
mod tables;
mod walk;

pub(crate) use super::log::HOTSPOT_LOG_NAME as LOG_NAME;
pub(super) use changes::layer;
pub(crate) use tables::EXPORTS;
pub(crate) use walk::Walker;
