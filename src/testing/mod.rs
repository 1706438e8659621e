//! Tests that span several parts of the crate.
//!
//! [`fuzzing`] has one entry for each parser, which the fuzzers and the property tests share. `simulation` invents
//! histories of processes and files, and checks that the resolver never gives one of their samples a wrong name.

pub mod fuzzing;
#[cfg(test)]
mod simulation;
