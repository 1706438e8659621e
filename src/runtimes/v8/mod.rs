//! Names Node's compiled JavaScript by reading V8's heap from its memory, with no help from Node.
//!
//! Node's `exports` have the offsets of many of V8's fields, from which `layout` is made. With it, `heap` reads V8's objects.
//! From time to time a [`Walker`] takes these steps, and writes a log of our own that says what has changed.
//!
//! ```text
//! a chunk of executable memory --isolate--> the heap that owns it: its scripts, and its `counter` of full collections
//!                              --chunk----> the instruction streams in it
//!                              --code-----> the function that each was compiled from
//!                              --names----> `JS:*parse /app/index.js:12:15`
//! ```
//!
//! Between walks, `polls` adds to it when collections happen. `changes` reads that log, and `stays` works out from it
//! when each name is proven.

mod changes;
mod chunk;
mod code;
mod counter;
mod exports;
mod heap;
mod isolate;
mod layout;
mod names;
mod polls;
mod stays;
mod walk;

pub(crate) use super::log::V8_LOG_NAME as LOG_NAME;
pub(crate) use chunk::CHUNK_SIZE;
pub(crate) use counter::Counter;
pub(crate) use exports::{Exports, is_libnode, start_of_builtins};
pub(crate) use polls::Polls;
pub(super) use stays::layer;
pub(crate) use walk::Walker;
