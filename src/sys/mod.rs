//! System calls that need care, and the only `unsafe` code in the crate.
//!
//! We may run as root, and the processes that we look at may be hostile. The modules here make the safe way to read
//! their files and to write ours the easy one. Each `unsafe` block says why it is sound.
//!
//! | To | Use |
//! |---|---|
//! | Open a file whose path a target chose | [`fs::Root`], which gives up after a [`deadline`] |
//! | Read such a file, even once it is deleted | [`blob::Blob`], which keeps it [`held`] |
//! | Write a file that appears whole or not at all | [`atomic::AtomicFile`] |
//! | Keep unfinished work | [`scratch::Scratch`] |
//! | Create files in another user's directory, as root | [`owned::OwnedDirectory`] |
//! | Start a child, and handle signals | [`process`] |
//! | Change what a child sees and may open | [`namespace::PrivateMounts`] and [`open_gate::OpenGate`] |
//! | Receive perf's events | [`perf_event`] |
//! | Compare times from different clocks | [`clock`] |
//! | Ask the kernel about a file, a mapping or BPF programs | [`query`] and [`bpf`] |
#![allow(unsafe_code)]

pub(crate) mod atomic;
pub(crate) mod blob;
pub(crate) mod bpf;
pub(crate) mod clock;
pub(crate) mod deadline;
pub(crate) mod fs;
pub(crate) mod held;
pub(crate) mod namespace;
pub(crate) mod open_gate;
pub(crate) mod owned;
pub(crate) mod perf_event;
pub(crate) mod process;
pub(crate) mod query;
mod raw;
pub(crate) mod scratch;
