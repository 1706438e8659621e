//! A recording: its files, its timeline, and where its samples are.

mod cursor;
mod deferred;
mod files;
mod outer;
mod outline;
mod session;
pub(crate) mod spots;
pub(crate) mod timeline;
mod usage;

pub(crate) use cursor::{Cursor, JitIndex};
pub(crate) use files::{Input, MAIN_PART, Recording, part_number, spool, switched_files, unreadable};
pub(crate) use outer::OuterFrames;
pub(crate) use outline::Outline;
pub(crate) use session::{Containers, Session};
pub(crate) use usage::{Counter, Usage};
