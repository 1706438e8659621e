//! Follows the files in which runtimes list their code, and notes when each part arrives.
//!
//! A JIT reuses addresses, so a line of its log names a sample only if we know when the line was written.
//!
//! - [`Followers`] has a [`Follower`] for each process with a JIT, and one for each gVisor sandbox.
//! - A follower finds perf maps and jitdumps with [`places::Places`], and reads each with a [`tail::Tail`].
//! - A JVM or a Node needs no such file, since [`walks::Walks`] reads its [`engine::Engine`]'s code from its memory.
//! - What has been read waits in a [`pending::PendingLog`], until [`UnsavedLogs`] takes it to the store.
//! - [`guests`] works out which stub of a sandbox a log belongs to.

mod engine;
mod follower;
mod followers;
pub(crate) mod guests;
mod pending;
mod places;
mod position;
mod resident;
mod stdio;
mod tail;
mod turnover;
mod unsaved;
mod walks;

pub(crate) use follower::Follower;
pub(crate) use followers::{Followers, with_jit, with_lasting_jit};
pub(crate) use turnover::QUICK_POLL;
pub(crate) use unsaved::{LogPart, UnsavedLogs};
