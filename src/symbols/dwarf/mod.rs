//! What a binary's DWARF says about its code.
//!
//! - [`load`] reads the sections into a [`DebugInfo`](load::DebugInfo).
//! - [`functions`] finds the functions that the symbol tables lack.
//! - [`lines`] looks up source lines and inlined calls.
//! - [`split`] says which `.dwo` files a binary needs.
//!
//! All of them read through [`metered`], which bounds what a hostile file can cost.

pub(super) mod functions;
pub(super) mod lines;
mod load;
mod metered;
pub(super) mod split;
