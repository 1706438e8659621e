//! Whether a file holds the code that we think it does.
//!
//! A [`Load`] is a guess that a binary is loaded at some address. [`compare`] checks it against a process's memory,
//! and gives an [`Agreement`]. [`same_program`] and [`same_code`] compare two files.

mod files;
mod load;
mod memory;

pub(crate) use files::{same_code, same_program};
pub(crate) use load::Load;
pub(crate) use memory::{Agreement, Extent, ReadMemory, compare, has_syscall, header_at};
